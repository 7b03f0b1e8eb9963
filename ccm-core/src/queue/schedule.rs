//! The queue's bookkeeping: which key runs next, and when each one returns. It does no I/O.
//!
//! A key is queued at most once and is with at most one worker. Requests that arrive meanwhile merge
//! into one item, which keeps the highest priority and the latest time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::request::{Priority, ReconcileRequest, Requeue, When};
use crate::backoff::{Backoff, jitter};
use crate::{Error, ErrorKind, Result};

type Key = Arc<str>;

/// How far a timer's request may look back for a listing to share.
const LONGEST_LOOK_BACK: Duration = Duration::from_secs(60);
/// A key that has failed this often stops competing with real changes.
const PROMPT_RETRIES: u32 = 3;

#[derive(Clone, Copy)]
struct Item {
    priority: Priority,
    order: u64,
    since: Instant,
    is_forced: bool,
    queued_at: Instant,
}

#[derive(Clone, Copy)]
struct Timer {
    at: Instant,
    look_back: Duration,
    priority: Priority,
}

#[derive(Default)]
struct Entry {
    item: Option<Item>,
    timer: Option<Timer>,
    failures: u32,
    polls: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub workers: usize,
    /// Of those, how many may do work that is not urgent.
    pub bulk_workers: usize,
    /// Of those, how many may do routine work.
    pub routine_workers: usize,
    pub longest_backoff: Duration,
}

impl Limits {
    /// A quarter of the workers are kept for urgent keys, so that a slow backlog never delays one.
    pub fn new(workers: usize, longest_backoff: Duration) -> Self {
        let bulk_workers = (workers - workers.div_ceil(4)).max(1);
        Self { workers, bulk_workers, routine_workers: bulk_workers, longest_backoff }
    }
}

#[derive(Default)]
pub(super) struct Schedule {
    pub limits: Limits,
    entries: BTreeMap<Key, Entry>,
    queued: BTreeSet<(Priority, u64, Key)>,
    timers: BTreeSet<(Instant, Key)>,
    /// The keys being reconciled, each with the time at which it got its worker, while it has one.
    active: BTreeMap<Key, (Priority, Option<Instant>)>,
    items_added: u64,
    first_round: Option<Instant>,
}

impl Schedule {
    pub fn new(limits: Limits) -> Self {
        Self { limits, ..Self::default() }
    }

    /// Returns whether the key was not waiting already.
    pub fn add(&mut self, key: Key, priority: Priority, since: Instant, is_forced: bool) -> bool {
        self.items_added += 1;
        let entry = self.entries.entry(key.clone()).or_default();
        let mut item =
            Item { priority, order: self.items_added, since, is_forced, queued_at: Instant::now() };
        let earlier = entry.item;
        if let Some(earlier) = earlier {
            self.queued.remove(&(earlier.priority, earlier.order, key.clone()));
            item = Item {
                priority: priority.min(earlier.priority),
                since: since.max(earlier.since),
                is_forced: is_forced || earlier.is_forced,
                ..earlier
            };
        }
        entry.item = Some(item);
        if !self.active.contains_key(&key) {
            self.queued.insert((item.priority, item.order, key));
        }
        earlier.is_none()
    }

    /// The next key to work on, if a worker is free for it.
    pub fn take(&mut self, now: Instant) -> Option<ReconcileRequest> {
        while let Some((_, key)) = self.timers.first().filter(|(at, _)| *at <= now).cloned() {
            let timer = self.clear_timer(&key)?;
            self.add(key, timer.priority, now.checked_sub(timer.look_back).unwrap_or(now), true);
        }
        let (priority, ..) = *self.queued.first()?;
        let Limits { workers, bulk_workers, routine_workers, .. } = self.limits;
        let is_full = |(class, limit): (Priority, usize)| {
            let busy = self.active.values().filter(|(active, at)| *active >= class && at.is_some());
            priority >= class && busy.count() >= limit
        };
        let classes = [
            (Priority::Urgent, workers),
            (Priority::Bulk, bulk_workers),
            (Priority::Routine, routine_workers),
        ];
        if classes.into_iter().any(is_full) {
            return None;
        }
        let (_, _, key) = self.queued.pop_first()?;
        let entry = self.entries.get_mut(&key)?;
        let Item { since, is_forced, queued_at, .. } = entry.item.take()?;
        self.active.insert(key.clone(), (priority, Some(now)));
        Some(ReconcileRequest { key, since, is_forced, failures: entry.failures, queued_at })
    }

    pub fn finish(&mut self, key: &Key, result: &Result<Requeue>, now: Instant) {
        let Some((priority, _)) = self.active.remove(key) else { return };
        if !matches!(result, Ok(Requeue::AS_BEFORE)) {
            self.clear_timer(key);
        }
        let Some(entry) = self.entries.get_mut(key) else { return };
        let Entry { failures, polls, .. } = *entry;
        let when = result.as_ref().map(|requeue| requeue.0);
        (entry.failures, entry.polls) = match when {
            Ok(When::AsBefore) => (failures, polls),
            Ok(When::Never | When::After(_) | When::Round(_)) => (0, 0),
            Ok(When::Recheck(_)) => (0, polls.saturating_add(1)),
            Ok(When::Resume(_)) => (failures, 0),
            Ok(When::Poll(_)) => (failures, polls.saturating_add(1)),
            Err(_) => (failures.saturating_add(1), 0),
        };
        let timer = match when {
            Ok(When::AsBefore | When::Never) => None,
            Ok(When::After(period)) => Some((jitter(period), Priority::Routine)),
            Ok(When::Round(period)) => {
                let elapsed = now - *self.first_round.get_or_insert(now);
                let passed = elapsed.as_nanos().checked_rem(period.as_nanos()).unwrap_or(0);
                Some((period - Duration::from_nanos_u128(passed), Priority::Routine))
            }
            Ok(When::Recheck(backoff)) => Some((backoff.doubled(polls), Priority::Routine)),
            Ok(When::Resume(delay)) => Some((delay, priority)),
            Ok(When::Poll(backoff)) => Some((backoff.doubled(polls), priority)),
            Err(error) => {
                let delay = retry_delay(error, entry.failures, self.limits.longest_backoff);
                let is_prompt = entry.failures <= PROMPT_RETRIES;
                Some((delay, if is_prompt { priority } else { priority.max(Priority::Bulk) }))
            }
        };
        if let Some((delay, priority)) = timer
            && let Some(at) = now.checked_add(delay)
        {
            entry.timer =
                Some(Timer { at, look_back: (delay / 2).min(LONGEST_LOOK_BACK), priority });
            self.timers.insert((at, key.clone()));
        }
        match (entry.item, entry.timer) {
            (Some(item), _) => {
                self.queued.insert((item.priority, item.order, key.clone()));
            }
            (None, None) => drop(self.entries.remove(key)),
            (None, Some(_)) => {}
        }
    }

    /// Queues every key that waits to be retried, and forgets its failures.
    pub fn retry_now(&mut self, now: Instant) {
        let mut failed = Vec::new();
        for (key, entry) in self.entries.iter_mut().filter(|(_, entry)| entry.failures > 0) {
            entry.failures = 0;
            failed.push(key.clone());
        }
        for key in failed {
            if let Some(timer) = self.clear_timer(&key) {
                self.add(key, timer.priority, now, true);
            }
        }
    }

    /// Returns whether the key had a worker until now.
    pub fn free_worker(&mut self, key: &str) -> bool {
        self.active.get_mut(key).is_some_and(|(_, started)| started.take().is_some())
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    pub fn depth(&self) -> usize {
        self.queued.len()
    }

    /// How long each key in progress has been so.
    pub fn active_ages(&self) -> impl Iterator<Item = Duration> {
        self.active.values().filter_map(|(_, started)| Some(started.as_ref()?.elapsed()))
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
            && self.queued.is_empty()
            && self.timers.is_empty()
            && self.active.is_empty()
    }

    fn clear_timer(&mut self, key: &Key) -> Option<Timer> {
        let timer = self.entries.get_mut(key)?.timer.take()?;
        self.timers.remove(&(timer.at, key.clone()));
        Some(timer)
    }
}

fn retry_delay(error: &Error, failures: u32, longest: Duration) -> Duration {
    let (first, kind_longest) = match error.kind() {
        ErrorKind::Conflict => (Duration::from_millis(20), Duration::from_secs(60)),
        ErrorKind::Transient | ErrorKind::Throttled => {
            (Duration::from_millis(250), Duration::from_secs(60))
        }
        ErrorKind::Denied | ErrorKind::Invalid => (Duration::from_secs(5), Duration::MAX),
    };
    let delay = Backoff { first, longest: longest.min(kind_longest) }.after(failures);
    delay.max(error.retry_after().unwrap_or_default().min(Duration::from_secs(3600)))
}
