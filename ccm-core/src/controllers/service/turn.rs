//! One turn of work on one Service: plan, apply, then say how it went.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::roster::{Choice, Members};
use super::status::{self, DELETING, PROVISIONING, Standing};
use super::{Worker, duty, members};
use crate::backoff::{Backoff, jitter};
use crate::cloud::load_balancers::{AnyChange, AnyLoadBalancers};
use crate::cloud::plan::Work;
use crate::metrics::names::{
    MEMBER_UPDATE_DELAY, MEMBER_UPDATE_DURATION, MEMBER_UPDATE_ERRORS, MEMBER_UPDATES,
};
use crate::queue::{Next, Priority, Ticket};
use crate::{Error, ErrorKind, Notice, Outcome, Plan, Request, Result, Service, ServiceHandle};

const LONGEST_POLL: Duration = Duration::from_secs(12);
/// Keeps a provider that asks for no pause from spinning.
const SHORTEST_POLL: Duration = Duration::from_millis(10);

/// Why the cloud is being changed, which picks the events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Task {
    Ensure,
    UpdateMembers,
    CleanUp,
    /// The Service vanished, or stopped being ours, with no finalizer to hold it.
    CleanUpDeparted,
}

/// What is remembered of a Service between turns. Losing it costs a plan, and nothing else.
#[derive(Default)]
pub(super) struct Record {
    /// The last copy that may have a load balancer, in case the finalizer is stripped.
    pub owner: Option<Arc<Service>>,
    /// The Service as the last turn left it, by which the echo of our own writes is known.
    digest: Option<u64>,
    members: Option<u64>,
    /// The [roster's](super::Roster::epoch), at the last turn.
    epoch: u64,
    /// Kept only between two checks on the cloud, since it holds on to old copies of the Nodes.
    choice: Option<Choice>,
    /// Whether the Service has changed since its load balancer was last in order.
    is_edited: bool,
    /// The task that has begun and has not succeeded yet.
    open_task: Option<(Task, Instant)>,
    applied_at: Option<Instant>,
    /// When the condition last said what we wait for, or else when the wait began.
    explained_at: Option<Instant>,
    notices: Vec<Notice>,
}

impl Record {
    pub fn of(owner: Arc<Service>) -> Self {
        Self { owner: Some(owner), ..Self::default() }
    }
}

pub(super) struct Turn<'a> {
    pub worker: &'a Worker,
    pub load_balancers: &'a dyn AnyLoadBalancers,
    pub ticket: &'a Ticket,
    pub record: &'a mut Record,
    pub handle: ServiceHandle,
    pub has_applied: bool,
}

impl Turn<'_> {
    pub async fn ensure(mut self) -> Next {
        let (has_reason, epoch) = (self.begin(), self.worker.roster.epoch());
        if std::mem::replace(&mut self.record.epoch, epoch) == epoch && !has_reason {
            return Next::Unchanged;
        }
        let (nodes, service) = (self.worker.context.cluster().nodes(), &self.handle.service);
        let choose = || members::choose(self.load_balancers, service, || nodes.all());
        let mut choice = self.record.choice.take();
        let members = self.worker.roster.members(service, &mut choice, choose);
        let members_digest = members.as_ref().ok().map(|members| members.digest);
        let has_new_members =
            std::mem::replace(&mut self.record.members, members_digest) != members_digest;
        if !has_reason && !has_new_members {
            return Next::Unchanged;
        }
        let follows_nodes = has_new_members && self.record.digest.is_some() && self.is_in_order();
        let task = if follows_nodes { Task::UpdateMembers } else { Task::Ensure };
        let result = async {
            let outcome = self.converge(task, members).await?;
            self.conclude(outcome).await
        };
        let result = result.await;
        if let Ok(Next::Resume(_) | Next::Poll(..)) = result {
            self.record.choice = choice;
        }
        self.end(task, result).await
    }

    /// `None` when nothing of the Service is left.
    pub async fn clean_up(mut self, task: Task) -> Option<Next> {
        if !self.begin() && self.record.open_task.is_some_and(|(open, _)| open == task) {
            return Some(Next::Unchanged);
        }
        let result = match self.remove(task).await {
            Ok(Outcome::Removed) => return None,
            Ok(Outcome::Pending { check_in, why } | Outcome::Busy { check_in, why }) => {
                self.wait(DELETING, why, Some(check_in)).await
            }
            Ok(other) => {
                Err(Error::transient(format!("the provider answered a deletion with {other:?}")))
            }
            Err(error) => Err(error),
        };
        self.record.open_task = Some((task, self.ticket.queued_at));
        Some(self.end(task, result).await)
    }

    /// Returns whether there is a reason to work, members aside.
    fn begin(&mut self) -> bool {
        let service = &self.handle.service;
        let is_changed = self.record.digest != Some(duty::digest(service));
        self.record.is_edited |= is_changed && self.record.digest.is_some();
        is_changed || self.ticket.is_forced
    }

    async fn end(mut self, task: Task, result: Result<Next>) -> Next {
        let next = match result {
            Ok(next) => next,
            Err(error) => self.fail(task, error).await,
        };
        self.record.digest = Some(duty::digest(&self.handle.service));
        if duty::has_finalizer(&self.handle.service) {
            self.record.owner = Some(Arc::new(self.handle.service));
        }
        next
    }

    async fn converge(&mut self, task: Task, members: Result<Arc<Members>>) -> Result<Outcome> {
        if !duty::has_finalizer(&self.handle.service) {
            status::claim(&mut self.handle).await?;
            self.record.is_edited = true;
            self.open(Task::Ensure);
        }
        let members = &members?.nodes;
        let request = Request {
            service: &self.handle.service,
            members,
            since: self.since(),
            cluster_id: &self.worker.context.cluster().id()?,
            marks_existing: self.worker.context.flags().boolean("mark-existing"),
        };
        let mut plan = self.load_balancers.plan_ensure(&request).await?;
        if members.is_empty() && self.load_balancers.uses_members() {
            plan.summary.notices.push(Notice::warning(
                "UnAvailableLoadBalancer",
                "No Node is eligible to receive its traffic",
            ));
        }
        self.carry_out(task, plan).await
    }

    async fn remove(&mut self, task: Task) -> Result<Outcome> {
        let request = Request {
            service: &self.handle.service,
            members: &[],
            since: self.since(),
            cluster_id: &self.worker.context.cluster().id()?,
            marks_existing: false,
        };
        let plan = self.load_balancers.plan_delete(&request).await?;
        let outcome = self.carry_out(task, plan).await?;
        if outcome == Outcome::Removed {
            status::release(&self.handle).await?;
            if task == Task::CleanUp || self.has_applied {
                self.publish(Notice::normal("DeletedLoadBalancer", "Deleted the load balancer"));
            }
        }
        Ok(outcome)
    }

    fn since(&self) -> Instant {
        self.record
            .applied_at
            .map_or(self.ticket.since, |applied_at| applied_at.max(self.ticket.since))
    }

    async fn carry_out(&mut self, task: Task, plan: Plan<AnyChange>) -> Result<Outcome> {
        if !plan.steps().is_empty() {
            tracing::info!(
                service = &*self.ticket.key,
                "{}",
                crate::cloud::step::describe(plan.steps())
            );
            self.open(task);
        }
        self.tell(plan.summary.notices);
        let outcome = match plan.work {
            Work::Settled(outcome) => outcome,
            Work::Change(change) => {
                let outcome = self.load_balancers.apply(&mut self.handle, change).await;
                (self.has_applied, self.record.applied_at) = (true, Some(Instant::now()));
                outcome?
            }
        };
        match plan.summary.refusal {
            // The rest of the plan must not wait out the refusal's long backoff.
            Some(refusal) if !(self.has_applied && matches!(outcome, Outcome::Pending { .. })) => {
                Err(refusal)
            }
            _ => Ok(outcome),
        }
    }

    fn open(&mut self, task: Task) {
        let open = self.record.open_task.map(|(open, _)| open);
        // Further rounds of a task look like a fresh ensure, and members are part of one anyway.
        let continues = match (open, task) {
            (Some(Task::Ensure), Task::UpdateMembers) => true,
            (Some(Task::UpdateMembers), Task::Ensure) => !self.record.is_edited,
            _ => open == Some(task),
        };
        if continues {
            return;
        }
        self.record.open_task = Some((task, self.ticket.queued_at));
        match task {
            Task::Ensure => {
                self.publish(Notice::normal("EnsuringLoadBalancer", "Ensuring the load balancer"))
            }
            Task::UpdateMembers => self.worker.context.metrics().increment(&MEMBER_UPDATES, &[]),
            Task::CleanUp | Task::CleanUpDeparted => {
                self.publish(Notice::normal("DeletingLoadBalancer", "Deleting the load balancer"));
            }
        }
    }

    /// Publishes the notices that are new. An earlier process has told those of a Service that is in order.
    fn tell(&mut self, notices: Vec<Notice>) {
        let record = &*self.record;
        let was_told = record.digest.is_none()
            && record.open_task.is_none()
            && status::is_ready(&self.handle.service);
        for notice in notices.iter().filter(|notice| !was_told && !record.notices.contains(notice))
        {
            self.publish(notice.clone());
        }
        self.record.notices = notices;
    }

    async fn conclude(&mut self, outcome: Outcome) -> Result<Next> {
        let (standing, ingress) = match outcome {
            Outcome::Ready(ingress) => (Standing::ready(&ingress), Some(ingress)),
            Outcome::Delegated { to } if self.handle.service.ingress().is_empty() => {
                self.close();
                return self
                    .wait(PROVISIONING, format!("Waiting for {to} to announce the address"), None)
                    .await;
            }
            Outcome::Delegated { .. } => (Standing::ready(self.handle.service.ingress()), None),
            Outcome::Pending { check_in, why } | Outcome::Busy { check_in, why } => {
                return self.wait(PROVISIONING, why, Some(check_in)).await;
            }
            Outcome::Removed => {
                return Err(Error::transient(
                    "the provider removed the load balancer that it should ensure",
                ));
            }
        };
        status::publish(&mut self.handle, &standing, ingress.as_deref()).await?;
        self.close();
        (self.record.is_edited, self.record.explained_at) = (false, None);
        Ok(self.until_drift_check())
    }

    fn close(&mut self) {
        match self.record.open_task.take() {
            Some((Task::UpdateMembers, asked_at)) => {
                let metrics = self.worker.context.metrics();
                metrics.observe(&MEMBER_UPDATE_DELAY, &[], asked_at.elapsed() + super::NODE_QUIET);
                metrics.observe(&MEMBER_UPDATE_DURATION, &[], asked_at.elapsed());
                self.publish(Notice::normal(
                    "UpdatedLoadBalancer",
                    "Updated the load balancer's members",
                ));
            }
            Some(_) => {
                self.publish(Notice::normal("EnsuredLoadBalancer", "Ensured the load balancer"))
            }
            None => {}
        }
    }

    fn until_drift_check(&self) -> Next {
        match self.worker.context.flags().duration("drift-check-period") {
            Duration::ZERO => Next::Rest,
            period => Next::After(jitter(period), Priority::Routine),
        }
    }

    /// A short wait writes nothing. A longer one is explained in the condition, but not so eagerly
    /// that routine work on a serving load balancer, or a retry, hides what the condition said.
    async fn wait(
        &mut self,
        reason: &'static str,
        message: String,
        check_in: Option<Duration>,
    ) -> Result<Next> {
        let standing = Standing { reason, message };
        let says_otherwise = status::condition(&self.handle.service)
            .is_some_and(|condition| condition.reason != reason);
        let patience =
            Duration::from_secs(if says_otherwise && !self.record.is_edited { 30 } else { 2 });
        let remaining = patience
            .saturating_sub(self.record.explained_at.get_or_insert_with(Instant::now).elapsed());
        if standing.news_for(&self.handle.service).is_some() {
            if remaining.is_zero() {
                status::publish(&mut self.handle, &standing, None).await?;
                self.record.explained_at = Some(Instant::now());
            } else if check_in.is_none_or(|check_in| remaining < check_in) {
                return Ok(Next::Resume(remaining));
            }
        }
        Ok(match check_in.map(|check_in| check_in.max(SHORTEST_POLL)) {
            Some(check_in) if self.has_applied => Next::Resume(check_in),
            Some(first) => {
                Next::Poll(Backoff { first, longest: first.max(LONGEST_POLL) }, Priority::Urgent)
            }
            None => self.until_drift_check(),
        })
    }

    async fn fail(&mut self, task: Task, error: Error) -> Next {
        let task = match (self.record.open_task, task) {
            (Some((Task::UpdateMembers, _)), Task::Ensure) if !self.record.is_edited => {
                Task::UpdateMembers
            }
            _ => task,
        };
        self.worker.complaints.log("syncing the load balancer", &self.ticket.key, &error);
        if task == Task::UpdateMembers {
            self.worker.context.metrics().increment(&MEMBER_UPDATE_ERRORS, &[]);
        }
        let is_serving = task == Task::UpdateMembers || self.is_in_order();
        let is_persistent = self.ticket.failures >= 3;
        // A cloud that cannot be read says nothing about a load balancer that was in order.
        let (warns, is_unready) = match error.kind() {
            _ if self.is_superseded() => (false, false),
            ErrorKind::Invalid => (true, true),
            ErrorKind::Conflict if !is_persistent => (false, false),
            _ if is_serving => (
                is_persistent || task == Task::UpdateMembers,
                is_persistent && self.record.open_task.is_some(),
            ),
            _ => (true, true),
        };
        if warns {
            let reason = match task {
                Task::Ensure | Task::CleanUp => "SyncLoadBalancerFailed",
                Task::UpdateMembers => "UpdateLoadBalancerFailed",
                Task::CleanUpDeparted => "DeleteLoadBalancerFailed",
            };
            self.publish(Notice::warning(reason, error.to_string()));
        }
        if is_unready {
            (self.record.is_edited, self.record.explained_at) = (false, None);
            if let Err(error) =
                status::publish(&mut self.handle, &Standing::failed(&error), None).await
            {
                self.worker.complaints.log("reporting a failure", &self.ticket.key, &error);
            }
        }
        Next::Retry(error)
    }

    /// Whether the load balancer was last seen to match the Service as it is now.
    fn is_in_order(&self) -> bool {
        status::is_ready(&self.handle.service) && !self.record.is_edited
    }

    /// Whether the Service was edited or deleted during this turn, which then failed for a stale reason.
    fn is_superseded(&self) -> bool {
        let Some(store) = &self.handle.store else { return false };
        let ours = duty::request_digest(&self.handle.service);
        store.get(&self.ticket.key).is_none_or(|latest| duty::request_digest(&latest) != ours)
    }

    fn publish(&self, notice: Notice) {
        self.worker.context.publish(&self.handle.service, notice);
    }
}
