//! A keyed work queue with priorities, per-key backoff and a bounded number of workers.

mod request;
mod schedule;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use request::Priority;
use request::When;
pub use request::{ReconcileRequest, Requeue};
pub(crate) use schedule::Limits;
use schedule::Schedule;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::metrics::names::*;
use crate::sync::Locked;
use crate::{Error, Metrics, Result};

/// A reconcile that keeps its worker for longer is cut off and retried.
const DEADLINE: Duration = Duration::from_secs(180);
/// A reconcile that outlives its deadline by this much shows that the queue itself has stopped.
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
    pub fn new(metrics: &Metrics, names: Names, limits: Limits) -> Self {
        let schedule = Mutex::new(Schedule::new(limits));
        let shared = Shared { names, metrics: metrics.clone(), schedule, added: Notify::new() };
        let queue = Self(Arc::new(shared));
        let measured = queue.clone();
        metrics.before_render(move |metrics| measured.measure(metrics));
        queue
    }

    /// Reconciles in progress go on, even if they are now too many.
    pub fn set_limits(&self, limits: Limits) {
        self.0.schedule.locked().limits = limits;
        self.0.added.notify_one();
    }

    /// Has the key worked on.
    pub fn add(&self, key: &str, priority: Priority) {
        self.push(key, priority, true);
    }

    /// Has the key looked at, in case something changed: see [`ReconcileRequest::is_forced`].
    pub fn hint(&self, key: &str, priority: Priority) {
        self.push(key, priority, false);
    }

    /// Says that the key's reconcile only waits from here on, so that another key can have its worker.
    pub fn free_worker(&self, key: &str) {
        if self.0.schedule.locked().free_worker(key) {
            self.0.added.notify_one();
        }
    }

    /// Ends every backoff, once the cause of the failures is known to have passed.
    pub fn retry_now(&self) {
        self.0.schedule.locked().retry_now(Instant::now());
        self.0.added.notify_one();
    }

    /// Works until `stop`, then takes no more keys and waits for the reconciles in progress.
    pub async fn run<F>(&self, stop: &CancellationToken, work: impl Fn(ReconcileRequest) -> F)
    where
        F: Future<Output = Result<Requeue>> + Send + 'static,
    {
        let mut workers = JoinSet::new();
        while !stop.is_cancelled() {
            while let Some(request) = self.take() {
                let worker = self.clone().process(request.clone(), work(request));
                workers.spawn(crate::host::in_this_process(worker));
            }
            let next_timer = self.0.schedule.locked().next_timer();
            tokio::select! {
                biased;
                Some(ended) = workers.join_next() => resume_panic(ended),
                () = self.0.added.notified() => {}
                () = sleep_until(next_timer.unwrap_or_else(Instant::now)), if next_timer.is_some() => {}
                () = stop.cancelled() => {}
            }
        }
        while let Some(ended) = workers.join_next().await {
            resume_panic(ended);
        }
    }

    fn push(&self, key: &str, priority: Priority, is_forced: bool) {
        let is_new = self.0.schedule.locked().add(key.into(), priority, Instant::now(), is_forced);
        if is_new {
            self.0.metrics.increment(&QUEUE_ADDS, &[self.0.names.queue]);
        }
        self.0.added.notify_one();
    }

    fn take(&self) -> Option<ReconcileRequest> {
        self.0.schedule.locked().take(Instant::now())
    }

    async fn process(self, request: ReconcileRequest, work: impl Future<Output = Result<Requeue>>) {
        let (Shared { names, metrics, schedule, .. }, start) = (&*self.0, Instant::now());
        let mut work = std::pin::pin!(work);
        let result = match timeout(DEADLINE, &mut work).await {
            Ok(result) => result,
            Err(_) if !schedule.locked().free_worker(&request.key) => work.await,
            Err(_) => {
                let object = &*request.key;
                tracing::warn!(object, "work was cut off after {DEADLINE:?}; trying again");
                Err(Error::transient("cut off"))
            }
        };
        schedule.locked().finish(&request.key, &result, Instant::now());
        metrics.observe(&QUEUE_WAIT, &[names.queue], start - request.queued_at);
        metrics.observe(&QUEUE_WORK, &[names.queue], start.elapsed());
        let result = match result.map(|requeue| requeue.0) {
            Ok(When::AsBefore) => return,
            Ok(When::Never | When::After(_) | When::Round(_) | When::Recheck(_)) => "ok",
            Ok(When::Resume(_) | When::Poll(_)) => "waiting",
            Err(error) => {
                metrics.increment(&QUEUE_RETRIES, &[names.queue]);
                error.kind().label()
            }
        };
        metrics.increment(&RECONCILES, &[names.controller, result]);
        metrics.observe(&RECONCILE_DURATION, &[names.controller], start.elapsed());
    }

    pub fn health(&self) -> Result<(), String> {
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
fn resume_panic(ended: Result<(), tokio::task::JoinError>) {
    if let Some(panic) = ended.err().and_then(|error| error.try_into_panic().ok()) {
        std::panic::resume_unwind(panic);
    }
}
