//! What a write can use while it is being executed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

use super::handle::ServiceHandle;
use super::job::poll_job;
use super::locks::LastWrite;
use crate::error::{Error, Result};
use crate::plan::Outcome;
use crate::sync::Locked;

/// What the writes of one plan have found out.
#[derive(Default)]
pub(super) struct Findings {
    ids: BTreeMap<String, String>,
    pub outcome: Option<Outcome>,
    pub is_postponed: bool,
}

/// One execution of a plan, as a write sees it.
pub struct Run {
    pub(super) service: Option<Arc<ServiceHandle>>,
    pub(super) free_worker: Arc<dyn Fn() + Send + Sync>,
    pub(super) is_awaited: bool,
    pub(super) longest_job: Arc<Mutex<Option<Duration>>>,
    pub(super) findings: Arc<Mutex<Findings>>,
    pub(super) lock: Option<(String, OwnedMutexGuard<LastWrite>)>,
}

impl Run {
    /// The Service that the plan is for. A plan for an orphan has none.
    pub fn service(&self) -> Result<&ServiceHandle> {
        self.service.as_deref().ok_or_else(|| Error::invalid("the plan is for no Service"))
    }

    /// Keeps the ID of something that this write made, for the later writes of the plan.
    pub fn set_id(&self, of: impl Into<String>, id: impl Into<String>) {
        self.findings.locked().ids.insert(of.into(), id.into());
    }

    /// What an earlier write gave to [`set_id`](Self::set_id).
    pub fn id(&self, of: &str) -> Result<String> {
        let id = self.findings.locked().ids.get(of).cloned();
        id.ok_or_else(|| Error::transient(format!("no earlier write has made {of}")))
    }

    /// As [`await_job`](crate::await_job), and another Service gets this worker meanwhile.
    pub async fn await_job<T, F>(&self, poll: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<Option<T>>>,
    {
        (self.free_worker)();
        let start = Instant::now();
        let result = poll_job(self.is_awaited, poll).await?;
        let mut longest = self.longest_job.locked();
        *longest = longest.max(Some(start.elapsed()));
        Ok(result)
    }

    /// Lets the next write with the same lock go, since the cloud has released its own lock.
    pub fn unlock(&mut self) {
        self.lock = None;
    }

    /// Replaces the plan's outcome, as when the response names the new address. Once a write has
    /// reported that another plan must follow, that stands.
    pub fn report(&self, outcome: Outcome) {
        let reported = &mut self.findings.locked().outcome;
        if !reported.as_ref().is_some_and(Outcome::is_pending) {
            *reported = Some(outcome);
        }
    }

    /// Says that the cloud takes no such write for now. The rest of the plan is dropped with no
    /// Warning, and the same plan may come again.
    pub fn postpone(&self, check_in: Duration, why: impl Into<String>) {
        let mut findings = self.findings.locked();
        (findings.outcome, findings.is_postponed) = (Some(Outcome::pending(check_in, why)), true);
    }
}
