//! The one thread that everything runs on.

use tokio::runtime::{Builder, Runtime};

use crate::{Error, Result};

/// The work is waiting on sockets, which one thread does with the least memory and CPU.
///
/// Timers are looked at after every task, and not after every 61st. The election runs in the main
/// future, so a leader that wakes past its Lease stops before any connection's task can send a
/// request that it was handed before the pause.
pub(crate) fn build() -> Result<Runtime> {
    let runtime = Builder::new_current_thread().enable_all().event_interval(1).build();
    runtime.map_err(|cause| Error::from_cause(&cause))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::time::Duration;

    #[test]
    fn no_task_runs_between_a_pause_and_the_deadline_that_it_passed() {
        const LEASE: Duration = Duration::from_millis(20);
        let sent = Arc::new(AtomicBool::new(false));
        let connection = sent.clone();
        super::build().unwrap().block_on(async {
            tokio::spawn(async {
                tokio::spawn(async move { connection.store(true, Ordering::Relaxed) });
                std::thread::sleep(LEASE * 2);
            });
            tokio::time::sleep(LEASE).await;
        });
        assert!(!sent.load(Ordering::Relaxed));
    }
}
