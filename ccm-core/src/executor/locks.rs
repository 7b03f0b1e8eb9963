//! Locks by name, each of which remembers the last write made under it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

use crate::sync::Locked;

/// An observation is cut off sooner than this, so none can be older than a write that is forgotten.
const MEMORY: Duration = Duration::from_secs(300);

/// When a write under the lock last ended, and for whom it was.
pub(crate) type LastWrite = Option<(Instant, String)>;

#[derive(Default)]
pub(crate) struct Locks(Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<LastWrite>>>>);

impl Locks {
    /// Waiters are served in order. `on_wait` is called first if the lock is taken.
    pub async fn lock(&self, name: &str, on_wait: impl Fn()) -> OwnedMutexGuard<LastWrite> {
        let lock = {
            let mut locks = self.0.locked();
            if locks.len().is_power_of_two() {
                locks.retain(|_, lock| Arc::strong_count(lock) > 1 || is_recent(lock));
            }
            locks.entry(name.to_owned()).or_default().clone()
        };
        match lock.clone().try_lock_owned() {
            Ok(guard) => guard,
            Err(_) => {
                on_wait();
                lock.lock_owned().await
            }
        }
    }
}

fn is_recent(lock: &tokio::sync::Mutex<LastWrite>) -> bool {
    lock.try_lock().is_ok_and(|last| last.as_ref().is_some_and(|(at, _)| at.elapsed() < MEMORY))
}

/// The locks that one plan holds, from before its observation until its status is written.
#[derive(Default)]
pub(crate) struct Held(BTreeMap<String, OwnedMutexGuard<LastWrite>>);

impl Held {
    /// Adds locks. All are taken anew in the order of their names, so that no two plans deadlock.
    pub async fn add(&mut self, locks: &Locks, names: &[String], on_wait: impl Fn()) {
        if names.iter().all(|name| self.0.contains_key(name)) {
            return;
        }
        let mut all = Vec::from_iter(std::mem::take(&mut self.0).into_keys().chain(names.to_vec()));
        all.sort();
        all.dedup();
        for name in all {
            let guard = locks.lock(&name, &on_wait).await;
            self.0.insert(name, guard);
        }
    }

    /// When a plan for another than `writer` last wrote under one of them.
    pub fn written_by_another(&self, writer: &str) -> Option<Instant> {
        let writes = self.0.values().filter_map(|last| last.as_ref());
        writes.filter(|(_, other)| other != writer).map(|(at, _)| *at).max()
    }

    pub fn record_write(&mut self, writer: &str) {
        self.0.values_mut().for_each(|last| **last = Some((Instant::now(), writer.to_owned())));
    }
}
