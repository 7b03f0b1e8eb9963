//! The last check before a write. It reads the clock itself, so a leader that was paused past its
//! Lease starts no write in the moment before the election notices. What it had handed to a
//! connection by then is held back by the [runtime](crate::app::runtime).

use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use crate::sync::Locked;
use crate::{Error, Result};

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Closed,
    OpenUntil(Instant),
    Open,
}

/// Closed until someone opens it, which `check`, `plan` and a standby never do.
#[derive(Clone, Default)]
pub(crate) struct Fence(Arc<Mutex<State>>);

impl Fence {
    pub fn opened() -> Self {
        Self(Arc::new(Mutex::new(State::Open)))
    }

    pub fn open(&self) {
        *self.0.locked() = State::Open;
    }

    pub fn open_until(&self, deadline: Instant) {
        *self.0.locked() = State::OpenUntil(deadline);
    }

    pub fn close(&self) {
        *self.0.locked() = State::Closed;
    }

    pub fn is_open(&self) -> bool {
        self.check().is_ok()
    }

    /// Fails for a leader that should have stopped long ago and has not.
    pub fn health(&self) -> Result<(), String> {
        match *self.0.locked() {
            State::OpenUntil(deadline) if deadline.elapsed().as_secs() > 20 => {
                Err("the Lease has lapsed".into())
            }
            _ => Ok(()),
        }
    }

    /// Runs a call. A write is checked each time it moves on, since it may wait a long time for its
    /// connection before anything is sent.
    pub async fn guard<T>(
        &self,
        is_write: bool,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut call = std::pin::pin!(call);
        std::future::poll_fn(|context| {
            if is_write {
                self.check()?;
            }
            call.as_mut().poll(context)
        })
        .await
    }

    fn check(&self) -> Result<()> {
        match *self.0.locked() {
            State::Open => Ok(()),
            State::OpenUntil(deadline) if Instant::now() < deadline => Ok(()),
            _ => {
                Err(Error::transient("a write was withheld, since this process is not the leader"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_write_that_is_still_connecting_when_the_lease_lapses_is_withheld() {
        let fence = Fence::default();
        fence.open_until(Instant::now() + Duration::from_secs(3));
        let slow_call = async || {
            tokio::time::sleep(Duration::from_secs(2)).await;
            Ok(())
        };
        assert!(fence.guard(true, slow_call()).await.is_ok());
        assert!(fence.guard(true, slow_call()).await.is_err());
        assert!(fence.guard(false, slow_call()).await.is_ok());
    }
}
