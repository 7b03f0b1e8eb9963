//! Counts a write that keeps being needed again, and spaces out the attempts.

use std::time::Duration;

use tokio::time::Instant;

use crate::backoff::Backoff;

const PAUSES: Backoff =
    Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(300) };
/// A write that holds for this long after its pause has worked.
const CALM: Duration = Duration::from_secs(60);

/// `FREE` attempts need no pause.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Damper<const FREE: u32> {
    digest: u64,
    attempts: u32,
    attempted_at: Option<Instant>,
    has_warned: bool,
}

impl<const FREE: u32> Damper<FREE> {
    /// Says which write is needed now. Another than before starts the count anew.
    pub fn follow(&mut self, digest: u64) {
        if self.digest != digest {
            *self = Self { digest, ..Self::default() };
        }
    }

    pub fn record_attempt(&mut self, now: Instant) {
        (self.attempts, self.attempted_at) = (self.attempts.saturating_add(1), Some(now));
    }

    pub fn discount_attempt(&mut self) {
        self.attempts = self.attempts.saturating_sub(1);
    }

    /// Says that the last attempt has held until now.
    pub fn record_holding(&mut self, now: Instant) {
        if self.attempted_at.is_some_and(|at| now >= at + self.pause() + CALM) {
            *self = Self::default();
        }
    }

    pub fn is_damping(&self) -> bool {
        self.attempts >= FREE
    }

    /// True the first time that it is asked while damping.
    pub fn take_warning(&mut self) -> bool {
        self.is_damping() && !std::mem::replace(&mut self.has_warned, true)
    }

    /// How long the next attempt must wait.
    pub fn wait(&self, now: Instant) -> Duration {
        self.attempted_at.map_or(Duration::ZERO, |at| (at + self.pause()).duration_since(now))
    }

    fn pause(&self) -> Duration {
        self.attempts.checked_sub(FREE).map_or(Duration::ZERO, |beyond| PAUSES.doubled(beyond))
    }
}
