//! What a reconcile tells the cluster: the condition, the addresses, the events and the metrics.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::attempt::Guarded;
use super::lint::is_about_exposure;
use super::members;
use super::memory::{Cause, Difference, Memory};
use super::outage::{self, MEMBERS_MISSING};
use super::ownership::{Duty, PAUSED};
use super::status::{self, DELETING, PROVISIONING};
use crate::cloud::visibility::HIDDEN_REASON;
use crate::controllers::context::Context;
use crate::metrics::names::{
    MEMBER_UPDATE_DELAY, MEMBER_UPDATE_DURATION, MEMBER_UPDATE_ERRORS, MEMBER_UPDATES,
};
use crate::plan::step;
use crate::{
    Diagnosis, Error, ErrorKind, Ingress, Notice, Outcome, ReconcileRequest, Result, ServiceHandle,
    Traits,
};

/// A wait shorter than this is not worth a write to the condition.
pub(super) const BRIEF_WAIT: Duration = Duration::from_secs(2);
/// Routine work or a retry must take this long before it hides what the condition said.
const LONG_WAIT: Duration = Duration::from_secs(30);
/// A pause of this length earns a Warning, which is repeated as often.
pub(super) const LONG_PAUSE: Duration = Duration::from_secs(3600);
/// Failures in a row after which one is no longer taken for a passing one.
const PERSISTENT: u32 = 3;
const UNAVAILABLE: &str = "UnAvailableLoadBalancer";

pub(super) struct Report<'a> {
    pub context: &'a Context,
    pub request: &'a ReconcileRequest,
    pub handle: &'a ServiceHandle,
    pub memory: &'a mut Memory,
    pub duty: Duty,
    pub difference: Difference,
}

impl Report<'_> {
    /// A pause is easily forgotten, so there is a Warning if it lasts or the members would change.
    /// `lacks_members` is `None` if the cloud could not be read, which changes nothing.
    pub async fn paused(
        &mut self,
        has_new_members: bool,
        lacks_members: Option<bool>,
    ) -> Result<()> {
        let (name, service) = (PAUSED.name(), self.handle.service().await);
        let showed = |reason| status::condition(&service).is_some_and(|it| it.reason == reason);
        if showed(status::PAUSED)
            && (has_new_members || status::unready_for(&service) >= LONG_PAUSE)
        {
            self.warn("StillPaused", &status::pause_reminder(&service)).await;
        }
        if lacks_members.unwrap_or(showed(MEMBERS_MISSING)) {
            let remedy = format!("it is paused, so remove the annotation {name}");
            return self.show(UNAVAILABLE, outage::members_missing(&remedy), None).await;
        }
        let waits = if self.duty == Duty::Serve { "" } else { ", so its deletion waits" };
        let message =
            format!("Nothing is written to the cloud while it has the annotation {name}{waits}");
        self.write_status(Diagnosis::new(status::PAUSED, message), None).await
    }

    pub async fn add_finalizer(&mut self, traits: Traits) -> Result<()> {
        if self.duty == Duty::Serve && !status::has_finalizer(&*self.handle.service().await) {
            self.record_repair();
            status::add_finalizer(self.handle, traits).await?;
            self.begin(Cause::Edit).await;
        }
        Ok(())
    }

    /// Tells of a plan before it runs. `is_recheck` says that the last plan was not final.
    pub async fn planned(&mut self, guarded: &Guarded, is_recheck: bool) -> Result<()> {
        let (Guarded { plan, problem }, service) = (guarded, self.handle.service().await);
        self.memory.announcer.clone_from(&plan.announcer);
        let serving_at = Some(plan.serving_at.clone()).filter(|ingress| !ingress.is_empty());
        let is_settled =
            !plan.has_writes() && plan.outcome == Outcome::Ready(plan.serving_at.clone());
        if let Some(problem) = problem {
            self.memory.cause.get_or_insert(Cause::Edit);
            self.show(problem.reason, Diagnosis::new(problem.reason, &problem.message), serving_at)
                .await?;
        } else if let Some(ingress) = plan.early_ingress(service.ingress()).filter(|_| !is_settled)
        {
            // The writes may be refused or take long, and a dead address must not wait for them.
            let message = format!("The load balancer is now at {}", status::list(&ingress));
            self.write_status(Diagnosis::new(PROVISIONING, message), Some(ingress)).await?;
        }
        if plan.has_steps() {
            let steps = step::describe(plan.steps());
            tracing::info!(object = service.key(), "{steps}");
            let has_drifted = status::is_ready(&service) && !is_recheck;
            let cause =
                self.memory.cause.unwrap_or(if has_drifted { Cause::Drift } else { Cause::Edit });
            if self.begin(cause).await && cause == Cause::Drift && self.memory.has_matched {
                self.warn_of_drift(&steps).await;
            }
        }
        // An earlier process has published the notices of a Service that is in order, but it may
        // have been a release that did not notice an exposure.
        let told = self.memory.notices.replace(plan.notices.clone()).unwrap_or_else(|| {
            let is_in_order =
                self.duty == Duty::Serve && !plan.has_steps() && status::is_ready(&service);
            plan.notices
                .iter()
                .filter(|it| is_in_order && !is_about_exposure(it))
                .cloned()
                .collect()
        });
        for notice in plan.notices.iter().filter(|notice| !told.contains(notice)) {
            self.context.publish(&*service, notice.clone());
        }
        Ok(())
    }

    /// Awaits `work`. If that takes long, the condition says `why` meanwhile. The time that the
    /// Service has spent in the queue does not count, or a backlog would cost a write for each plan.
    pub async fn during<T>(&mut self, why: Option<&str>, work: impl Future<Output = T>) -> T {
        let Some(why) = why else { return work.await };
        let due = self.explain_at().await.max(Instant::now() + BRIEF_WAIT);
        let done = CancellationToken::new();
        let explain = async {
            if done.run_until_cancelled(sleep_until(due)).await.is_some()
                && let Err(error) = self.waiting(why.to_owned()).await
            {
                self.context.log.failure(self.context.name, &self.request.key, &error);
            }
        };
        let work = async {
            let _guard = done.drop_guard_ref();
            work.await
        };
        futures::future::join(work, explain).await.0
    }

    /// Has the condition say what we wait for, unless the wait is still short. In that case it
    /// returns how long it is until then.
    pub async fn waiting(&mut self, why: String) -> Result<Option<Duration>> {
        let diagnosis = Diagnosis::new(self.waiting_reason(), why);
        let remaining = self.explain_at().await.duration_since(Instant::now());
        if status::shows(&*self.handle.service().await, &diagnosis) {
            return Ok(None);
        } else if !remaining.is_zero() {
            return Ok(Some(remaining));
        }
        self.write_status(diagnosis, None).await?;
        self.memory.explain_at = Some(Instant::now() + BRIEF_WAIT);
        Ok(None)
    }

    /// The load balancer serves, but was made for inputs that may not be the latest.
    pub async fn catching_up(&mut self, ingress: Option<Vec<Ingress>>) -> Result<()> {
        let message = "The load balancer is catching up with a change".to_owned();
        self.write_status(Diagnosis::new(PROVISIONING, message), ingress).await
    }

    /// With `None`, another program has written the addresses.
    pub async fn ready(&mut self, ingress: Option<Vec<Ingress>>) -> Result<()> {
        let service = self.handle.service().await;
        let announcer = status::announcer(&service, self.memory.announcer.as_deref());
        let diagnosis = status::ready(ingress.as_deref().unwrap_or(service.ingress()), announcer);
        (self.memory.has_matched, self.memory.writes_addresses) = (true, ingress.is_some());
        self.write_status(diagnosis, ingress).await?;
        self.memory.explain_at = None;
        self.end().await;
        Ok(())
    }

    /// Says that the work for the present cause is done.
    async fn end(&mut self) {
        match (self.memory.cause.take(), self.memory.began_at.take()) {
            (Some(Cause::Members), Some(began_at)) => {
                let (metrics, time) = (self.context.metrics(), began_at.elapsed());
                metrics.observe(&MEMBER_UPDATE_DELAY, &[], time + members::QUIET);
                metrics.observe(&MEMBER_UPDATE_DURATION, &[], time);
                self.inform("UpdatedLoadBalancer", "Updated the load balancer's members").await;
            }
            (_, Some(_)) => self.inform("EnsuredLoadBalancer", "Ensured the load balancer").await,
            (_, None) => {}
        }
    }

    pub async fn removed(&mut self) -> Result<()> {
        let (service, classes) = (self.handle.service().await, &self.context.cluster().classes);
        let is_anothers = service.is_load_balancer() && !classes.covers(&service);
        status::remove_finalizer(self.handle, is_anothers).await?;
        self.inform("DeletedLoadBalancer", "Deleted the load balancer").await;
        Ok(())
    }

    /// Says what is refused or broken. The Warning comes again only if something else was shown
    /// meanwhile.
    pub async fn diagnosed(&mut self, diagnosis: Diagnosis, outcome: &Outcome) -> Result<()> {
        let ingress = match outcome {
            Outcome::Ready(ingress) if !ingress.is_empty() => Some(ingress.clone()),
            Outcome::Removed if self.duty == Duty::Serve => Some(Vec::new()),
            _ => None,
        };
        let event = if diagnosis.is_outage { UNAVAILABLE } else { "SyncLoadBalancerFailed" };
        self.show(event, diagnosis, ingress).await
    }

    pub async fn failed(&mut self, error: &Error) -> Result<()> {
        let (service, cause) = (self.handle.service().await, self.memory.cause);
        let (is_hidden, updates_members) =
            (error.has_reason(HIDDEN_REASON), cause == Some(Cause::Members));
        let is_persistent = self.request.failures >= PERSISTENT;
        let is_serving = updates_members
            || (status::is_served(&service) && matches!(cause, None | Some(Cause::Drift)));
        // A cloud that cannot be read says nothing about a load balancer that was in order.
        let (warns, is_unready) = match error.kind() {
            _ if is_hidden => (true, !is_serving),
            ErrorKind::Invalid => (true, true),
            ErrorKind::Conflict if !is_persistent => (false, false),
            _ if !is_serving || (self.memory.began_at.is_some() && is_persistent) => (true, true),
            _ if self.context.breakers.load_balancers.is_open() => (false, false),
            _ => (is_persistent || updates_members, false),
        };
        if warns {
            let reason = match self.duty {
                _ if is_hidden => HIDDEN_REASON,
                _ if updates_members => "UpdateLoadBalancerFailed",
                Duty::DeleteDeparted => "DeleteLoadBalancerFailed",
                Duty::Serve | Duty::Delete => "SyncLoadBalancerFailed",
            };
            self.warn(reason, &error.to_string()).await;
        }
        if updates_members {
            self.context.metrics().increment(&MEMBER_UPDATE_ERRORS, &[]);
        }
        let outage = self.memory.outage.as_deref().filter(|_| is_serving).cloned();
        if let Some(diagnosis) = is_unready.then(|| Diagnosis::of(error)).or(outage) {
            self.memory.explain_at = None;
            self.write_status(diagnosis, None).await?;
        }
        Ok(())
    }

    pub async fn warn(&self, reason: &'static str, message: &str) {
        self.context.publish(&*self.handle.service().await, Notice::warning(reason, message));
    }

    async fn inform(&self, reason: &'static str, message: &str) {
        self.context.publish(&*self.handle.service().await, Notice::normal(reason, message));
    }

    /// Says that work for this cause has begun. False if that has been said already.
    async fn begin(&mut self, cause: Cause) -> bool {
        self.memory.set_cause(cause);
        if self.memory.began_at.is_some() {
            return false;
        }
        self.memory.began_at = Some(self.request.queued_at);
        match cause {
            Cause::Members => self.context.metrics().increment(&MEMBER_UPDATES, &[]),
            Cause::Deletion => {
                self.inform("DeletingLoadBalancer", "Deleting the load balancer").await
            }
            Cause::Edit | Cause::Drift => {
                self.inform("EnsuringLoadBalancer", "Ensuring the load balancer").await;
            }
        }
        true
    }

    async fn warn_of_drift(&self, steps: &str) {
        let message = format!(
            "The load balancer no longer matches the Service, as after a change outside Kubernetes. \
             To keep such a change, set the annotation {} to \"true\". The repair: {steps}",
            PAUSED.name(),
        );
        self.warn("DriftDetected", &message).await;
    }

    /// Puts a problem into the condition, with a Warning unless the condition has it already.
    async fn show(
        &mut self,
        event: &'static str,
        diagnosis: Diagnosis,
        ingress: Option<Vec<Ingress>>,
    ) -> Result<()> {
        if !status::shows(&*self.handle.service().await, &diagnosis) {
            self.warn(event, &diagnosis.message).await;
        }
        self.memory.explain_at = None;
        self.write_status(diagnosis, ingress).await
    }

    fn waiting_reason(&self) -> &'static str {
        if self.duty == Duty::Serve { PROVISIONING } else { DELETING }
    }

    async fn explain_at(&mut self) -> Instant {
        let (service, reason) = (self.handle.service().await, self.waiting_reason());
        let says_otherwise = status::condition(&service).is_some_and(|it| it.reason != reason);
        let patience = if says_otherwise { LONG_WAIT } else { BRIEF_WAIT };
        *self.memory.explain_at.get_or_insert(Instant::now() + patience)
    }

    /// Writes nothing if the Service shows this already. With `None`, the addresses stay.
    async fn write_status(
        &mut self,
        diagnosis: Diagnosis,
        ingress: Option<Vec<Ingress>>,
    ) -> Result<()> {
        let service = self.handle.service().await;
        let ingress = ingress.and_then(|ingress| status::changed_ingress(&service, &ingress));
        if ingress.is_none() && status::shows(&service, &diagnosis) {
            return Ok(());
        }
        self.record_repair();
        status::publish(self.handle, &diagnosis, ingress.clone(), self.duty == Duty::Serve).await?;
        // An address that another program wrote was never the Service's.
        if let Some(new) = ingress.filter(|new| status::loses_address(&service, new))
            && self.difference != Difference::Overwritten
        {
            let old = status::list(service.ingress());
            let new = if new.is_empty() { "none".to_owned() } else { status::list(&new) };
            self.warn("AddressChanged", &format!("The address changed from {old} to {new}")).await;
        }
        Ok(())
    }

    fn record_repair(&mut self) {
        if self.difference == Difference::Overwritten {
            self.memory.status_repairs.record_attempt(0);
        }
    }
}
