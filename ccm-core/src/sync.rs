//! Locking without a poison check, and waiting for a value to change.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;
use tokio::sync::futures::Notified;

/// A lock for a [`Mutex`] that needs no `unwrap`.
pub trait Locked<T> {
    /// A panic ends the process, so a poisoned lock has nobody left to mislead.
    fn locked(&self) -> MutexGuard<'_, T>;
}

impl<T> Locked<T> for Mutex<T> {
    fn locked(&self) -> MutexGuard<'_, T> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A value that tasks can wait on. They wake in the order in which they began to wait, whereas
/// tokio's `watch` wakes them in a random order, which no simulation could repeat.
#[derive(Default)]
pub(crate) struct Watched<T> {
    value: Mutex<T>,
    changed: Notify,
}

impl<T> Watched<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), changed: Notify::new() }
    }

    /// A change through this guard wakes nobody.
    pub fn locked(&self) -> MutexGuard<'_, T> {
        self.value.locked()
    }

    pub fn set(&self, value: T) {
        self.update(|old| *old = value);
    }

    pub fn update(&self, change: impl FnOnce(&mut T)) {
        change(&mut self.locked());
        self.changed.notify_waiters();
    }

    /// Completes at the first update after this call, even if that precedes the first poll.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    pub async fn wait_for(&self, condition: impl Fn(&T) -> bool) {
        loop {
            let changed = self.changed();
            if condition(&self.locked()) {
                return;
            }
            changed.await;
        }
    }
}

impl<T> Watched<Arc<T>> {
    pub fn get(&self) -> Arc<T> {
        self.locked().clone()
    }
}
