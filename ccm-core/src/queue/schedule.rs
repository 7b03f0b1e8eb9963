//! The queue's bookkeeping: which key runs next, and when each one returns. It does no I/O.
//!
//! A key is in at most one line and with at most one worker. Requests that arrive meanwhile merge
//! into one, which keeps the highest priority and the latest time.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::backoff::Backoff;
use crate::{Error, ErrorKind};

type Key = Arc<str>;

/// How far a timer's ticket may look back for a listing to share.
const LONGEST_LOOK_BACK: Duration = Duration::from_secs(60);
/// A key that has failed this often stops competing with real changes.
const PROMPT_RETRIES: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// Somebody is waiting for this object.
    Urgent,
    /// Something changed that concerns many objects.
    Bulk,
    /// Start-up and periodic checks.
    Routine,
}

/// One turn of work on a key.
#[derive(Clone, Debug)]
pub(crate) struct Ticket {
    pub key: Key,
    /// What the cloud said at or after this time is recent enough.
    pub since: Instant,
    /// False if only hints led here, so that the work may be skipped when nothing changed.
    pub is_forced: bool,
    /// Failures since the key last came to rest or to a timer of its own choosing.
    pub failures: u32,
    pub queued_at: Instant,
}

/// What becomes of a key after its turn.
#[derive(Clone, Debug)]
pub(crate) enum Next {
    /// Nothing, until it is added again.
    Rest,
    /// The turn was skipped, so an earlier timer stands.
    Unchanged,
    /// Again after this long.
    After(Duration, Priority),
    /// Again after this long, to go on with work that has neither failed nor succeeded yet.
    Resume(Duration),
    /// Again soon, and less often for as long as every turn ends this way.
    Poll(Backoff, Priority),
    /// Again after a pause that suits the error.
    Retry(Error),
}

#[derive(Clone, Copy)]
struct Demand {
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
    demand: Option<Demand>,
    timer: Option<Timer>,
    failures: u32,
    polls: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub workers: usize,
    /// Of those, how many may do work that is not urgent.
    pub patient_workers: usize,
    /// Of those, how many may do routine work.
    pub routine_workers: usize,
    pub longest_backoff: Duration,
}

impl Limits {
    /// A quarter of the workers are kept for urgent keys, so that a slow backlog never delays one.
    pub fn new(workers: usize, longest_backoff: Duration) -> Self {
        let patient_workers = (workers - workers.div_ceil(4)).max(1);
        Self { workers, patient_workers, routine_workers: patient_workers, longest_backoff }
    }
}

pub(super) struct Schedule {
    pub limits: Limits,
    entries: HashMap<Key, Entry>,
    line: BTreeSet<(Priority, u64, Key)>,
    timers: BTreeSet<(Instant, Key)>,
    active: HashMap<Key, (Priority, Instant)>,
    demands: u64,
}

impl Schedule {
    pub fn new(limits: Limits) -> Self {
        let (line, timers) = (BTreeSet::new(), BTreeSet::new());
        Self { limits, entries: HashMap::new(), line, timers, active: HashMap::new(), demands: 0 }
    }

    /// Returns whether the key was not waiting already.
    pub fn add(&mut self, key: Key, priority: Priority, since: Instant, is_forced: bool) -> bool {
        self.demands += 1;
        let entry = self.entries.entry(key.clone()).or_default();
        let mut demand =
            Demand { priority, order: self.demands, since, is_forced, queued_at: Instant::now() };
        let earlier = entry.demand;
        if let Some(earlier) = earlier {
            self.line.remove(&(earlier.priority, earlier.order, key.clone()));
            demand = Demand {
                priority: priority.min(earlier.priority),
                since: since.max(earlier.since),
                is_forced: is_forced || earlier.is_forced,
                ..earlier
            };
        }
        entry.demand = Some(demand);
        if !self.active.contains_key(&key) {
            self.line.insert((demand.priority, demand.order, key));
        }
        earlier.is_none()
    }

    /// The next key to work on, if a worker is free for it.
    pub fn take(&mut self, now: Instant) -> Option<Ticket> {
        while let Some((_, key)) = self.timers.first().filter(|(at, _)| *at <= now).cloned() {
            let timer = self.clear_timer(&key)?;
            self.add(key, timer.priority, now.checked_sub(timer.look_back).unwrap_or(now), true);
        }
        let (priority, ..) = *self.line.first()?;
        let Limits { workers, patient_workers, routine_workers, .. } = self.limits;
        let is_full = |(class, limit): (Priority, usize)| {
            let busy = self.active.values().filter(|(active, _)| *active >= class);
            priority >= class && busy.count() >= limit
        };
        let classes = [
            (Priority::Urgent, workers),
            (Priority::Bulk, patient_workers),
            (Priority::Routine, routine_workers),
        ];
        if classes.into_iter().any(is_full) {
            return None;
        }
        let (_, _, key) = self.line.pop_first()?;
        let entry = self.entries.get_mut(&key)?;
        let Demand { since, is_forced, queued_at, .. } = entry.demand.take()?;
        self.active.insert(key.clone(), (priority, now));
        Some(Ticket { key, since, is_forced, failures: entry.failures, queued_at })
    }

    pub fn finish(&mut self, key: &Key, next: &Next, now: Instant) {
        self.active.remove(key);
        if !matches!(next, Next::Unchanged) {
            self.clear_timer(key);
        }
        let Some(entry) = self.entries.get_mut(key) else { return };
        let (failures, polls) = (entry.failures.saturating_add(1), entry.polls.saturating_add(1));
        let (timer, counts) = match next {
            Next::Unchanged => (None, (entry.failures, entry.polls)),
            Next::Rest => (None, (0, 0)),
            Next::After(delay, priority) => (Some((*delay, *priority)), (0, 0)),
            Next::Poll(backoff, priority) => {
                (Some((backoff.doubled(entry.polls), *priority)), (entry.failures, polls))
            }
            Next::Resume(delay) => (Some((*delay, Priority::Urgent)), (entry.failures, 0)),
            Next::Retry(error) => {
                let priority =
                    if failures <= PROMPT_RETRIES { Priority::Urgent } else { Priority::Bulk };
                (
                    Some((retry_delay(error, failures, self.limits.longest_backoff), priority)),
                    (failures, 0),
                )
            }
        };
        (entry.failures, entry.polls) = counts;
        if let Some((delay, priority)) = timer
            && let Some(at) = now.checked_add(delay)
        {
            entry.timer =
                Some(Timer { at, look_back: (delay / 2).min(LONGEST_LOOK_BACK), priority });
            self.timers.insert((at, key.clone()));
        }
        match (entry.demand, entry.timer) {
            (Some(demand), _) => {
                self.line.insert((demand.priority, demand.order, key.clone()));
            }
            (None, None) => drop(self.entries.remove(key)),
            (None, Some(_)) => {}
        }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    pub fn depth(&self) -> usize {
        self.line.len()
    }

    /// How long each key in progress has been so.
    pub fn active_ages(&self) -> impl Iterator<Item = Duration> {
        self.active.values().map(|(_, started)| started.elapsed())
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
            && self.line.is_empty()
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
