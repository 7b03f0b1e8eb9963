//! Locking without a poison check.

use std::sync::{Mutex, MutexGuard, PoisonError};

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
