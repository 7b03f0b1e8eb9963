//! What the process takes from its machine: the time, entropy, the environment and threads.
//!
//! A simulation replays a run from its seed, so it must supply all of these itself. `clippy.toml`
//! lists the calls that would bypass it.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use tokio::task::JoinError;
use uuid::Uuid;

/// Returns this result if the caller is part of a simulated process. The shipped build has none.
macro_rules! if_simulated {
    ($process:pat => $result:expr) => {
        #[cfg(any(test, feature = "testing"))]
        if let Some($process) = $crate::testing::current_process() {
            return $result;
        }
    };
}
pub(crate) use if_simulated;

/// The time of day, for a timestamp that others read. Durations are measured on tokio's clock.
#[expect(clippy::disallowed_methods, reason = "this is the one reading of the wall clock")]
pub fn now() -> Timestamp {
    if_simulated!(process => process.now());
    Timestamp::now()
}

/// A random UUID, from the system's entropy.
#[expect(clippy::disallowed_methods, reason = "this is the one source of UUIDs")]
pub fn random_uuid() -> Uuid {
    if_simulated!(_ => uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid());
    Uuid::new_v4()
}

/// The environment variables that are text.
pub(crate) fn environment() -> BTreeMap<String, String> {
    if_simulated!(process => process.environment());
    std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        .collect()
}

/// Every task is wrapped in this before it is spawned, so that it ends with a simulated process.
pub(crate) fn in_this_process<F: Future>(task: F) -> impl Future<Output = F::Output> {
    #[cfg(any(test, feature = "testing"))]
    let task = crate::testing::run_as(crate::testing::current_process(), task);
    task
}

/// Runs blocking work on another thread.
#[expect(clippy::disallowed_methods, reason = "this is the one use of another thread")]
pub(crate) async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, JoinError> {
    if_simulated!(_ => Ok(work()));
    tokio::task::spawn_blocking(work).await
}
