//! How fast one client may send: a cap on calls in flight, an optional rate, and a pause that one
//! caller's 429 imposes on all.

use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until};

use crate::sync::Locked;

pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// After a 429 calls go one at a time, this far apart at first. Each success narrows the gap.
const FIRST_GAP: Duration = Duration::from_millis(250);
const WIDEST_GAP: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rate {
    pub interval: Duration,
    pub burst: u32,
}

struct Schedule {
    not_before: Instant,
    gap: Duration,
    /// When the token bucket will be full again.
    refilled_at: Instant,
}

pub(super) struct RateLimiter {
    slots: Semaphore,
    capacity: usize,
    rate: Option<Rate>,
    schedule: Mutex<Schedule>,
}

impl RateLimiter {
    pub fn new(in_flight: usize, rate: Option<Rate>) -> Self {
        let schedule = Schedule {
            not_before: Instant::now(),
            gap: Duration::ZERO,
            refilled_at: Instant::now(),
        };
        Self {
            slots: Semaphore::new(in_flight),
            capacity: in_flight,
            rate,
            schedule: Mutex::new(schedule),
        }
    }

    /// Waits for a permit, which lasts until the result is dropped.
    pub async fn acquire(&self) -> Option<SemaphorePermit<'_>> {
        let slot = self.slots.acquire().await.ok();
        while let Err(later) = self.try_acquire() {
            sleep_until(later).await;
        }
        slot
    }

    fn try_acquire(&self) -> Result<(), Instant> {
        let (now, mut schedule) = (Instant::now(), self.schedule.locked());
        if now < schedule.not_before {
            return Err(schedule.not_before);
        }
        if let Some(Rate { interval, burst }) = self.rate {
            let debt = schedule.refilled_at.saturating_duration_since(now);
            let wait = debt.saturating_sub(interval.saturating_mul(burst.saturating_sub(1)));
            if !wait.is_zero() {
                return Err(now + wait);
            }
            schedule.refilled_at = now + debt + interval;
        }
        schedule.not_before = now + schedule.gap;
        Ok(())
    }

    /// Slows every caller after a refusal, and returns how long the pause is.
    pub fn throttle(&self, asked: Option<Duration>) -> Duration {
        let (now, mut schedule) = (Instant::now(), self.schedule.locked());
        // A burst of calls that were refused together counts once.
        if schedule.not_before <= now + schedule.gap {
            schedule.gap = (schedule.gap * 2).clamp(FIRST_GAP, WIDEST_GAP);
        }
        let pause = asked.unwrap_or(Duration::from_secs(1)).clamp(schedule.gap * 2, LONGEST_PAUSE);
        schedule.not_before = schedule.not_before.max(now + pause);
        pause
    }

    pub fn succeed(&self) {
        let mut schedule = self.schedule.locked();
        schedule.gap = (schedule.gap * 7 / 8).saturating_sub(Duration::from_millis(1));
    }

    pub fn in_flight(&self) -> usize {
        self.capacity - self.slots.available_permits()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn time_for(limiter: &RateLimiter, calls: usize) -> Duration {
        let start = Instant::now();
        for _ in 0..calls {
            drop(limiter.acquire().await);
            limiter.succeed();
        }
        start.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_rate_allows_its_burst_and_then_one_call_per_interval() {
        let limiter =
            RateLimiter::new(8, Some(Rate { interval: Duration::from_millis(100), burst: 3 }));
        assert_eq!(time_for(&limiter, 3).await, Duration::ZERO);
        assert_eq!(time_for(&limiter, 5).await, Duration::from_millis(500));
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_pauses_everyone_and_speed_returns_by_degrees() {
        let limiter = RateLimiter::new(8, None);
        assert_eq!(limiter.throttle(Some(Duration::from_secs(3))), Duration::from_secs(3));
        assert_eq!(time_for(&limiter, 1).await, Duration::from_secs(3));
        assert!(time_for(&limiter, 3).await > Duration::from_millis(500));
        time_for(&limiter, 40).await;
        assert_eq!(time_for(&limiter, 100).await, Duration::ZERO);
        assert_eq!(limiter.throttle(Some(Duration::MAX)), LONGEST_PAUSE);
    }
}
