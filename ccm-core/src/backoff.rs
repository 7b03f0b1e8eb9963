//! Pauses that grow with each failure, with jitter so that keys that failed together part ways.

use std::time::Duration;

/// Pauses that double, up to a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    /// The first pause.
    pub first: Duration,
    /// The limit.
    pub longest: Duration,
}

impl Backoff {
    /// The pause after this many failures in a row, give or take a quarter.
    pub fn after(self, failures: u32) -> Duration {
        jitter(self.doubled(failures.saturating_sub(1)))
    }

    /// The first pause doubled this many times, with no jitter.
    pub fn doubled(self, times: u32) -> Duration {
        self.first.saturating_mul(2u32.saturating_pow(times)).min(self.longest)
    }
}

/// Between three and five quarters of `period`.
pub(crate) fn jitter(period: Duration) -> Duration {
    Duration::try_from_secs_f64(period.as_secs_f64() * (0.75 + fastrand::f64() / 2.0))
        .unwrap_or(period)
}
