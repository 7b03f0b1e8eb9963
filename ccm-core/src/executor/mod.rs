//! The one place where a plan runs: for Services, routes, `cleanup` and the test harness.
//!
//! It sends one write at a time for each lock, and begins nothing more once the goal has changed. A
//! write that has started is always awaited, since a plan made before it ends would be wrong.

mod handle;
mod job;
pub(crate) mod locks;
mod run;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::iter;
use tokio::time::Instant;

pub use self::handle::ServiceHandle;
pub(crate) use self::job::AWAITED_POLL;
pub use self::job::await_job;
use self::locks::Locks;
use self::run::Findings;
pub use self::run::Run;
use crate::error::Result;
use crate::plan::{Outcome, Plan, Sequence, Write};
use crate::sync::Locked;

const SEQUENCES_AT_ONCE: usize = 32;
/// A plan that takes longer gives up its worker, and with it the queue's deadline. Each call and
/// each job has a deadline of its own.
const LONGEST_ON_WORKER: Duration = Duration::from_secs(60);

/// A provider's operation, bound to the provider that executes it.
pub(crate) type Action =
    Box<dyn for<'a> FnOnce(&'a mut Run) -> BoxFuture<'a, Result<()>> + Send + Sync>;

/// How a plan's execution ended, if no write failed.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Executed {
    pub outcome: Outcome,
    /// False if writes were dropped, because the goal changed or the cloud postponed one.
    pub is_complete: bool,
}

/// The circumstances in which one key's plans run.
#[derive(Clone)]
pub(crate) struct Executor {
    /// What the cloud locks. All executors of a controller share them.
    pub locks: Arc<Locks>,
    /// An edit of this Service changes the goal.
    pub service: Option<Arc<ServiceHandle>>,
    /// Whether the goal has changed in any other way.
    pub is_outdated: Arc<dyn Fn() -> bool + Send + Sync>,
    /// Lets the queue work on another key while this one waits.
    pub free_worker: Arc<dyn Fn() + Send + Sync>,
    /// Whether a pod's readiness gate waits for the plan, so that its jobs are polled often.
    pub is_awaited: bool,
    /// How long the slowest job has taken, of those that have ended well.
    pub longest_job: Arc<Mutex<Option<Duration>>>,
}

impl Default for Executor {
    fn default() -> Self {
        let (is_outdated, free_worker) = (Arc::new(|| false), Arc::new(|| ()));
        let (locks, service, is_awaited, longest_job) = Default::default();
        Self { locks, service, is_outdated, free_worker, is_awaited, longest_job }
    }
}

impl Executor {
    /// Does all that it can of a phase, and then returns the first failure.
    pub async fn execute(&self, plan: Plan<Action>) -> Result<Executed> {
        let (findings, start) = (Arc::new(Mutex::new(Findings::default())), Instant::now());
        for phase in plan.phases {
            let sequences =
                Vec::from_iter(phase.into_iter().map(|it| self.run(it, &findings, start)));
            let results: Vec<_> = iter(sequences).buffered(SEQUENCES_AT_ONCE).collect().await;
            if results.into_iter().collect::<Result<Vec<_>>>()?.contains(&false) {
                let reported = findings.locked().outcome.take().filter(Outcome::is_pending);
                let outcome =
                    reported.unwrap_or(Outcome::pending(Duration::ZERO, "The goal has changed"));
                return Ok(Executed { outcome, is_complete: false });
            }
        }
        let outcome = findings.locked().outcome.take().unwrap_or(plan.outcome);
        Ok(Executed { outcome, is_complete: true })
    }

    pub async fn has_goal_changed(&self) -> bool {
        match &self.service {
            Some(service) if service.is_edited().await => true,
            _ => (self.is_outdated)(),
        }
    }

    /// Returns whether every write of the sequence was made.
    async fn run(
        &self,
        sequence: Sequence<Action>,
        findings: &Arc<Mutex<Findings>>,
        start: Instant,
    ) -> Result<bool> {
        let Self { service, free_worker, is_awaited, longest_job, .. } = self.clone();
        let mut run = Run {
            service,
            free_worker,
            is_awaited,
            longest_job,
            findings: findings.clone(),
            lock: None,
        };
        for Write { operation, step, lock, is_finishing, .. } in sequence {
            // A sequence keeps its lock, so that no other comes between a rule's deletion and its
            // replacement.
            if run.lock.as_ref().map(|(name, _)| name) != lock.as_ref() {
                run.unlock();
                if let Some(name) = lock {
                    let guard = self.locks.lock(&name, &*self.free_worker).await;
                    run.lock = Some((name, guard));
                }
            }
            let is_dropped = !is_finishing && self.has_goal_changed().await;
            if is_dropped || findings.locked().is_postponed {
                return Ok(false);
            }
            if start.elapsed() > LONGEST_ON_WORKER {
                (self.free_worker)();
            }
            operation(&mut run).await.map_err(|error| match step {
                Some(step) => error.context(format_args!("cannot {}", step.description)),
                None => error,
            })?;
        }
        Ok(!findings.locked().is_postponed)
    }
}
