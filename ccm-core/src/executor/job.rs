//! Waiting for a job that the cloud runs by itself.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::error::{Error, Result};

/// A job is polled after a third of the time that it has run so far, within these bounds. A short job
/// ends in about 100 ms on CloudStack's real server, and the next write may wait for its lock.
const SOONEST_POLL: Duration = Duration::from_millis(120);
const LATEST_POLL: Duration = Duration::from_secs(15);
/// A new member loses requests until its pod is Ready. Clients send a lost first packet again after
/// a second, so the pod must learn of the job's end sooner than that.
pub(crate) const AWAITED_POLL: Duration = Duration::from_millis(400);
/// A cloud may queue the jobs of one network, so a job can wait long before it starts.
const DEADLINE: Duration = Duration::from_secs(600);
const MOST_FAILED_POLLS: u8 = 3;

/// Calls `poll` less and less often until it gives the job's result. It fails after three failed
/// polls in a row, or after ten minutes.
pub async fn await_job<T, F>(poll: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<Option<T>>>,
{
    poll_job(false, poll).await
}

pub(super) async fn poll_job<T, F>(is_awaited: bool, poll: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<Option<T>>>,
{
    let latest = if is_awaited { AWAITED_POLL } else { LATEST_POLL };
    let (start, mut failures) = (Instant::now(), 0);
    while start.elapsed() < DEADLINE {
        sleep((start.elapsed() / 3).clamp(SOONEST_POLL, latest)).await;
        match poll().await {
            Ok(Some(result)) => return Ok(result),
            Ok(None) => failures = 0,
            Err(error) if failures + 1 == MOST_FAILED_POLLS => return Err(error),
            Err(_) => failures += 1,
        }
    }
    Err(Error::transient(format!("its job has not finished after {DEADLINE:?}")))
}
