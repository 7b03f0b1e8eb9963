//! Spaces out writes that keep being needed again.

use std::time::Duration;

use tokio::time::Instant;

use crate::backoff::Backoff;

const PAUSES: Backoff =
    Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(300) };
/// A write that holds for this long after its pause has worked.
const CALM: Duration = Duration::from_secs(60);
/// One goal may take several plans, so this many different attempts count as one repetition.
const DIFFERENT_ATTEMPTS: usize = 6;

/// An attempt may come `FREE` times with no pause, whatever other attempts come between.
#[derive(Clone, Debug, Default)]
pub(super) struct Damper<const FREE: usize> {
    /// A digest of each attempt since things last held.
    attempts: Vec<u64>,
    attempted_at: Option<Instant>,
    has_warned: bool,
}

impl<const FREE: usize> Damper<FREE> {
    /// How long this attempt must wait, or `None` if it has not come too often.
    pub fn wait(&self, digest: u64) -> Option<Duration> {
        Some((self.attempted_at? + self.pause(digest)?).duration_since(Instant::now()))
    }

    pub fn record_attempt(&mut self, digest: u64) {
        self.attempts.push(digest);
        self.attempted_at = Some(Instant::now());
    }

    /// Says that the last attempt has held until now.
    pub fn record_holding(&mut self) {
        let pause = self.attempts.last().and_then(|last| self.pause(*last)).unwrap_or_default();
        if self.attempted_at.is_some_and(|at| at.elapsed() >= pause + CALM) {
            *self = Self::default();
        }
    }

    /// True only the first time, until things have held again.
    pub fn take_warning(&mut self) -> bool {
        !std::mem::replace(&mut self.has_warned, true)
    }

    fn pause(&self, digest: u64) -> Option<Duration> {
        let same = self.attempts.iter().filter(|it| **it == digest).count();
        let beyond = same.max(self.attempts.len() / DIFFERENT_ATTEMPTS).checked_sub(FREE)?;
        Some(PAUSES.doubled(u32::try_from(beyond).unwrap_or(u32::MAX)))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    /// Makes each attempt as soon as it may, and returns the seconds that each had to wait.
    async fn pauses(damper: &mut Damper<2>, digests: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let mut pauses = Vec::new();
        for digest in digests {
            let pause = damper.wait(digest).unwrap_or_default();
            sleep(pause).await;
            damper.record_attempt(digest);
            pauses.push(pause.as_secs());
        }
        pauses
    }

    #[tokio::test(start_paused = true)]
    async fn attempts_that_repeat_alternate_or_never_end_slow_down() {
        let same = pauses(&mut Damper::default(), [1; 13]).await;
        assert_eq!(same, [0, 0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        let alternating = pauses(&mut Damper::default(), [1, 2].repeat(4)).await;
        assert_eq!(alternating, [0, 0, 0, 0, 1, 1, 2, 2]);
        let different = pauses(&mut Damper::default(), 0..19).await;
        assert_eq!(different, [&[0; 12][..], &[1; 6], &[2]].concat());
    }

    #[tokio::test(start_paused = true)]
    async fn only_an_attempt_that_holds_for_a_minute_beyond_its_pause_ends_the_damping() {
        let mut damper = Damper::default();
        pauses(&mut damper, [1; 4]).await;
        assert!(damper.take_warning() && !damper.take_warning());
        sleep(CALM).await;
        damper.record_holding();
        assert_eq!(damper.wait(1), Some(Duration::ZERO));
        sleep(Duration::from_secs(4)).await;
        damper.record_holding();
        assert!(damper.wait(1).is_none() && damper.take_warning());
    }
}
