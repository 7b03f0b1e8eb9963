//! A value that is read again when it is wanted and has grown old, so that an idle server does no work.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::Result;

/// The last good value from some source, such as a file that gets rotated.
pub(super) struct Reloaded<T> {
    max_age: Duration,
    state: Mutex<State<T>>,
}

struct State<T> {
    value: T,
    read_at: Instant,
    /// What was last logged, so that a lasting fault is reported once.
    complaint: Option<String>,
}

impl<T: Clone> Reloaded<T> {
    pub(super) fn new(value: T, max_age: Duration) -> Self {
        Self {
            max_age,
            state: Mutex::new(State { value, read_at: Instant::now(), complaint: None }),
        }
    }

    /// Awaits `reload` only if the value is old. A failure leaves the last good value in use.
    pub(super) async fn get(&self, reload: impl Future<Output = Result<T>>) -> T {
        let mut state = self.state.lock().await;
        if state.read_at.elapsed() >= self.max_age {
            match reload.await {
                Ok(value) => (state.value, state.complaint) = (value, None),
                Err(error) => {
                    let complaint = Some(error.to_string());
                    if state.complaint != complaint {
                        tracing::warn!("{error}; what was read before stays in use");
                        state.complaint = complaint;
                    }
                }
            }
            state.read_at = Instant::now();
        }
        state.value.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[tokio::test(start_paused = true)]
    async fn rereads_only_an_old_value_and_keeps_the_last_good_one() {
        let age = Duration::from_secs(5);
        let value = Reloaded::new(1, age);
        assert_eq!(value.get(async { Ok(2) }).await, 1);
        tokio::time::advance(age).await;
        assert_eq!(value.get(async { Err(Error::invalid("half written")) }).await, 1);
        assert_eq!(value.get(async { Ok(3) }).await, 1, "a failure is not retried at once");
        tokio::time::advance(age).await;
        assert_eq!(value.get(async { Ok(4) }).await, 4);
    }
}
