//! Waiting for a condition, which is the only way in which tests wait.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::Instant;

/// Generous, since a deadline only decides how soon a broken test fails.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `condition` gives `Ok(true)`. An error counts as "not yet", and the last one is
/// reported if time runs out, so `ensure!` makes a good message.
pub async fn until<F: Future<Output = Result<bool>>>(
    what: &str,
    condition: impl FnMut() -> F,
) -> Result<()> {
    until_within(PATIENCE, what, condition).await
}

/// [`until`] with a deadline of the caller's.
pub async fn until_within<F: Future<Output = Result<bool>>>(
    limit: Duration,
    what: &str,
    mut condition: impl FnMut() -> F,
) -> Result<()> {
    until_ok_within(limit, what, || {
        let holds = condition();
        async { holds.await?.then_some(()).context("it never happened") }
    })
    .await
}

/// Repeats `attempt` until it succeeds, and returns what it gave.
pub async fn until_ok<T, F: Future<Output = Result<T>>>(
    what: &str,
    attempt: impl FnMut() -> F,
) -> Result<T> {
    until_ok_within(PATIENCE, what, attempt).await
}

/// [`until_ok`] with a deadline of the caller's.
pub async fn until_ok_within<T, F: Future<Output = Result<T>>>(
    limit: Duration,
    what: &str,
    mut attempt: impl FnMut() -> F,
) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(_) if start.elapsed() < limit => {}
            outcome => return outcome.with_context(|| format!("waited {limit:?} until {what}")),
        }
        tokio::time::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(500)),
        )
        .await;
    }
}
