//! Waiting for a condition, which is the only way in which tests wait.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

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
    let start = Instant::now();
    loop {
        let cause = match condition().await {
            Ok(true) => return Ok(()),
            Ok(false) => anyhow!("it never happened"),
            Err(error) => error,
        };
        if start.elapsed() > limit {
            return Err(cause.context(format!("waited {limit:?} until {what}")));
        }
        tokio::time::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(250)),
        )
        .await;
    }
}
