//! The last check before a write. It reads the clock itself, so a leader that was paused past its
//! Lease starts no write in the moment before the election notices.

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

    /// Fails for a leader that should have stopped long ago and has not.
    pub fn health(&self) -> Result<(), String> {
        match *self.0.locked() {
            State::OpenUntil(deadline) if deadline.elapsed().as_secs() > 20 => {
                Err("the Lease has lapsed".into())
            }
            _ => Ok(()),
        }
    }

    pub fn check(&self) -> Result<()> {
        match *self.0.locked() {
            State::Open => Ok(()),
            State::OpenUntil(deadline) if Instant::now() < deadline => Ok(()),
            _ => {
                Err(Error::transient("a write was withheld, since this process is not the leader"))
            }
        }
    }
}
