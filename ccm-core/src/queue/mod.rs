//! A keyed work queue with priorities, per-key backoff and a bounded number of workers.

mod schedule;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use schedule::Schedule;
pub(crate) use schedule::{Limits, Next, Priority, Ticket};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::metrics::names::*;
use crate::sync::Locked;
use crate::{Context, Error, Metrics};

/// A turn that takes longer is cut off and retried.
const TURN_DEADLINE: Duration = Duration::from_secs(180);
/// A turn that outlives its deadline by this much shows that the queue itself has stopped.
const STUCK_AFTER: Duration = Duration::from_secs(240);

/// Upstream's name for the queue, and the controller's short name; both label metrics.
#[derive(Clone, Copy)]
pub(crate) struct Names {
    pub queue: &'static str,
    pub controller: &'static str,
}

struct Shared {
    names: Names,
    metrics: Metrics,
    schedule: Mutex<Schedule>,
    added: Notify,
}

#[derive(Clone)]
pub(crate) struct Queue(Arc<Shared>);

impl Queue {
    /// A queue that reports to the controller's health check and metrics.
    pub fn new(context: &Context, names: Names, limits: Limits) -> Self {
        let queue = Self::unobserved(context.metrics(), names, limits);
        let (probed, measured) = (queue.clone(), queue.clone());
        context.add_health_check(move || probed.health());
        context.metrics().before_render(move |metrics| measured.measure(metrics));
        queue
    }

    fn unobserved(metrics: &Metrics, names: Names, limits: Limits) -> Self {
        let schedule = Mutex::new(Schedule::new(limits));
        Self(Arc::new(Shared { names, metrics: metrics.clone(), schedule, added: Notify::new() }))
    }

    /// Turns in progress go on, even if they are now too many.
    pub fn set_limits(&self, limits: Limits) {
        self.0.schedule.locked().limits = limits;
        self.0.added.notify_one();
    }

    /// Has the key worked on.
    pub fn add(&self, key: &str, priority: Priority) {
        self.push(key, priority, true);
    }

    /// Has the key looked at, in case something changed: see [`Ticket::is_forced`].
    pub fn hint(&self, key: &str, priority: Priority) {
        self.push(key, priority, false);
    }

    /// Works until `stop`, then takes no more keys and waits for the turns in progress.
    pub async fn run<F>(&self, stop: &CancellationToken, work: impl Fn(Ticket) -> F)
    where
        F: Future<Output = Next> + Send + 'static,
    {
        let mut workers = JoinSet::new();
        while !stop.is_cancelled() {
            while let Some(ticket) = self.take() {
                workers.spawn(self.clone().turn(ticket.clone(), work(ticket)));
            }
            let next_timer = self.0.schedule.locked().next_timer();
            tokio::select! {
                Some(turn) = workers.join_next() => resume_panic(turn),
                () = self.0.added.notified() => {}
                () = sleep_until(next_timer.unwrap_or_else(Instant::now)), if next_timer.is_some() => {}
                () = stop.cancelled() => {}
            }
        }
        while let Some(turn) = workers.join_next().await {
            resume_panic(turn);
        }
    }

    fn push(&self, key: &str, priority: Priority, is_forced: bool) {
        let is_new = self.0.schedule.locked().add(key.into(), priority, Instant::now(), is_forced);
        if is_new {
            self.0.metrics.increment(&QUEUE_ADDS, &[self.0.names.queue]);
        }
        self.0.added.notify_one();
    }

    fn take(&self) -> Option<Ticket> {
        self.0.schedule.locked().take(Instant::now())
    }

    async fn turn(self, ticket: Ticket, work: impl Future<Output = Next>) {
        let (Shared { names, metrics, schedule, .. }, start) = (&*self.0, Instant::now());
        let next = timeout(TURN_DEADLINE, work).await.unwrap_or_else(|_| {
            tracing::warn!(
                object = &*ticket.key,
                "work was cut off after {TURN_DEADLINE:?}; trying again"
            );
            Next::Retry(Error::transient("cut off"))
        });
        schedule.locked().finish(&ticket.key, &next, Instant::now());
        metrics.observe(&QUEUE_WAIT, &[names.queue], start - ticket.queued_at);
        metrics.observe(&QUEUE_WORK, &[names.queue], start.elapsed());
        let result = match &next {
            Next::Unchanged => return,
            Next::Rest | Next::After(_, Priority::Routine) => "ok",
            Next::After(..) | Next::Resume(_) | Next::Poll(..) => "waiting",
            Next::Retry(error) => {
                metrics.increment(&QUEUE_RETRIES, &[names.queue]);
                error.kind().label()
            }
        };
        metrics.increment(&RECONCILES, &[names.controller, result]);
        metrics.observe(&RECONCILE_DURATION, &[names.controller], start.elapsed());
    }

    fn health(&self) -> Result<(), String> {
        match self.0.schedule.locked().active_ages().max() {
            Some(age) if age > STUCK_AFTER => {
                Err(format!("work has been stuck for {} s", age.as_secs()))
            }
            _ => Ok(()),
        }
    }

    fn measure(&self, metrics: &Metrics) {
        let (schedule, name) = (self.0.schedule.locked(), [self.0.names.queue]);
        let ages = || schedule.active_ages().map(|age| age.as_secs_f64());
        metrics.set(&QUEUE_DEPTH, &name, schedule.depth() as f64);
        metrics.set(&QUEUE_UNFINISHED, &name, ages().fold(0.0, |sum, age| sum + age));
        metrics.set(&QUEUE_LONGEST, &name, ages().fold(0.0, f64::max));
    }
}

/// A key whose worker died would never run again, so the panic must end the process.
fn resume_panic(turn: Result<(), tokio::task::JoinError>) {
    if let Some(panic) = turn.err().and_then(|error| error.try_into_panic().ok()) {
        std::panic::resume_unwind(panic);
    }
}
