//! One Service's way from an event to its status.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::time::Instant;

use super::attempt::{Attempt, Guarded, History};
use super::gate::Gates;
use super::members::{self, Members};
use super::memory::{Cause, Difference};
use super::ownership::{self, Duty};
use super::planner::Planner;
use super::report::{BRIEF_WAIT, LONG_PAUSE, Report};
use super::status;
use crate::backoff::Backoff;
use crate::cloud::next_check;
use crate::cluster::endpoints::NodeNames;
use crate::executor::locks::Held;
use crate::executor::{AWAITED_POLL, Executor};
use crate::{Diagnosis, Error, Goal, Ingress, Locked, Outcome, Read, Requeue, Result, Service};

/// Keeps a provider that asks for no pause from spinning.
const SHORTEST_POLL: Duration = Duration::from_millis(10);
const LONGEST_POLL: Duration = Duration::from_secs(12);
/// How soon a load balancer that carries no traffic is looked at again.
const OUTAGE_POLL: Backoff =
    Backoff { first: Duration::from_secs(5), longest: Duration::from_secs(120) };
const WORKING: &str = "The cloud is carrying out the changes";

/// How a reconcile ends, unless it fails.
pub(super) enum Next {
    Requeue(Requeue),
    /// Nothing was done, and what has changed on the Service is left for the next reconcile.
    Skip(Requeue),
    /// Something is refused. That is retried as an error is, and has been reported.
    Refused(Error),
    /// Nothing of the Service is left.
    Forget,
}

/// What planning found to be wrong, which is reported once the plan has run.
struct Findings {
    /// Whether a guard has held the plan back, and has said why.
    is_held_back: bool,
    refusal: Option<Error>,
    diagnosis: Option<Diagnosis>,
}

impl Findings {
    fn of(Guarded { plan, problem }: &Guarded) -> Self {
        Self {
            is_held_back: problem.is_some(),
            refusal: plan.refusal(),
            diagnosis: plan.diagnosis(),
        }
    }

    fn is_sound(&self) -> bool {
        !self.is_held_back && self.diagnosis.is_none()
    }
}

pub(super) struct Reconcile<'a> {
    pub planner: &'a Planner<'a>,
    pub executor: &'a Executor,
    pub history: &'a mut History,
    pub held: &'a mut Held,
    pub gates: &'a Gates,
    pub member_changes: &'a AtomicU64,
    pub report: Report<'a>,
}

impl Reconcile<'_> {
    pub async fn run(&mut self) -> Result<Next> {
        let Report { context, request, handle, .. } = self.report;
        let (planner, executor) = (self.planner, self.executor);

        // Find out what has changed, if anything has, and choose the members.
        let members = match self.begin().await? {
            Break(next) => return Ok(next),
            Continue(members) => members,
        };
        let gated = members.as_ref().map(|it| it.gated.clone());

        // Observe and plan. The attempt's guards may hold the plan back.
        let service = handle.service().await;
        let desired = members.map(|members| planner.desired(service.clone(), members));
        let goal = desired.as_ref().map_or(Goal::Delete(&service), Goal::Serve);
        let is_recheck = self.history.recheck_at.is_some() || self.history.is_provisional;
        let read = self.read(&service);
        let mut attempt =
            Attempt::new(planner, executor, self.history, self.held, goal, request.since);
        let guarded = context.breakers.load_balancers.call(attempt.plan(read)).await?;
        self.report.planned(&guarded, is_recheck || attempt.follows_another()).await?;

        // Execute. An edit ends that between two writes.
        let findings = Findings::of(&guarded);
        let why = (guarded.plan.has_steps() && findings.is_sound()).then_some(WORKING);
        let outcome = self.report.during(why, attempt.execute(guarded.plan)).await?;
        let is_timed = attempt.is_timed;
        if executor.has_goal_changed().await {
            return Ok(Next::Requeue(Requeue::resume(Duration::ZERO)));
        }
        if !outcome.is_pending() || findings.refusal.is_some() {
            self.note_applied_members(gated);
        }
        if self.learn_speed().await? {
            return Ok(Next::Requeue(Requeue::resume(Duration::ZERO)));
        }

        // Write the status.
        self.end(outcome, findings, is_timed).await
    }

    /// Breaks if nothing is to be planned. Otherwise it gives the members, which a deletion lacks.
    async fn begin(&mut self) -> Result<ControlFlow<Next, Option<Members>>> {
        let Report { handle, duty, .. } = self.report;
        let planner = self.planner;
        if self.report.difference == Difference::None && !self.is_due() && self.has_same_nodes() {
            return Ok(Break(Next::Skip(Requeue::AS_BEFORE)));
        }
        if duty == Duty::Serve && !ownership::is_paused(&*handle.service().await) {
            planner.defaults().write(handle).await?;
        }
        let service = handle.service().await;
        // The members of a paused Service are not those that are chosen, so any Node may be its last.
        let may_have_none = ownership::is_paused(&service) && !self.has_same_nodes();
        self.report.memory.members_as_of = self.member_changes.load(Ordering::Relaxed);
        let members = OptionFuture::from((duty == Duty::Serve).then(|| planner.members(&service)));
        let members = members.await.transpose();
        let chosen = members.iter().flatten().next();
        let (earlier, digest) = (self.report.memory.members, chosen.map(Members::digest));
        self.report.memory.outage = chosen.and_then(|it| it.outage.clone()).map(Box::new);
        self.update_gate(digest, chosen.map(|it| it.gated.clone()));
        if let Some(requeue) = self.find_cause(&service, digest).await.filter(|_| !may_have_none) {
            return Ok(Break(Next::Skip(requeue)));
        }
        if ownership::is_paused(&service) {
            let has_new_members = earlier.zip(digest).is_some_and(|(old, new)| old != new);
            return self.pause(members.ok().flatten(), has_new_members).await.map(Break);
        }
        let traits = planner.load_balancers.traits();
        self.report.add_finalizer(traits).await?;
        if duty == Duty::Serve && traits.uses_members {
            members::record_selector(handle).await?;
        }
        members.map(Continue)
    }

    /// Reports on a paused Service. The cloud is read, since a pause can outlast every member.
    async fn pause(&mut self, members: Option<Members>, has_new_members: bool) -> Result<Next> {
        let (planner, service) = (self.planner, self.report.handle.service().await);
        self.history.pause();
        let uses_members = planner.load_balancers.traits().uses_members;
        let members = members.filter(|_| uses_members && !service.ingress().is_empty());
        let lacks_members = match members.map(|it| planner.desired(service, it)) {
            Some(desired) => planner.lacks_members(&desired, self.report.request.since).await.ok(),
            None => Some(false),
        };
        self.report.paused(has_new_members, lacks_members).await?;
        let wait = if lacks_members.is_some() { LONG_PAUSE } else { OUTAGE_POLL.longest };
        Ok(Next::Requeue(Requeue::after(wait)))
    }

    /// Reports how things stand now that the plan has run, and says when to come back.
    async fn end(&mut self, outcome: Outcome, findings: Findings, is_timed: bool) -> Result<Next> {
        let is_sound = findings.is_sound();
        let is_out = findings.diagnosis.as_ref().is_some_and(|it| it.is_outage);
        if let Some(diagnosis) = findings.diagnosis.filter(|_| !findings.is_held_back) {
            self.report.diagnosed(diagnosis, &outcome).await?;
        }
        match (outcome, findings.refusal) {
            (Outcome::Pending { check_in, why }, _) => {
                self.wait(is_sound.then_some(why), check_in, is_timed).await.map(Next::Requeue)
            }
            (_, Some(refusal)) => Ok(self.recheck().map_or(Next::Refused(refusal), Next::Requeue)),
            _ if is_out => {
                Ok(Next::Requeue(self.recheck().unwrap_or(Requeue::recheck(OUTAGE_POLL))))
            }
            (outcome, None) => self.conclude(outcome).await,
        }
    }

    /// Publishes the outcome of a plan that was made for the Service as it still is.
    async fn conclude(&mut self, outcome: Outcome) -> Result<Next> {
        let requeue = match (self.report.duty, outcome) {
            (Duty::Serve, Outcome::Ready(ingress)) => self.publish(Some(ingress)).await?,
            (Duty::Serve, Outcome::Delegated { to }) => self.delegate(to).await?,
            (Duty::Delete | Duty::DeleteDeparted, Outcome::Removed) => {
                self.report.removed().await?;
                self.planner.load_balancers.forget(&*self.report.handle.service().await);
                return Ok(Next::Forget);
            }
            (duty, outcome) => {
                let problem = format!("the provider responded to {duty:?} with {outcome:?}");
                return Err(Error::transient(problem));
            }
        };
        Ok(Next::Requeue(requeue))
    }

    fn note_applied_members(&mut self, gated: Option<NodeNames>) {
        let memory = &mut *self.report.memory;
        let members = memory.members;
        // A plan with no step may rest on a read that lags our last write.
        let is_certain = memory.began_at.is_some() || self.history.recheck_at.is_none();
        memory.applied_members = members.filter(|_| is_certain);
        self.update_gate(members, gated);
    }

    /// Lets the gated pods on these Nodes become Ready, if the cloud has the members that were
    /// chosen for them.
    fn update_gate(&mut self, members: Option<u64>, gated: Option<NodeNames>) {
        let Report { request, memory, .. } = &mut self.report;
        memory.applied_members.take_if(|applied| Some(*applied) != members);
        match memory.applied_members {
            Some(_) => self.gates.open(&request.key, gated.unwrap_or_default()),
            None => self.gates.close_all_but(&request.key, &gated.unwrap_or_default()),
        }
    }

    /// Whether the jobs that were awaited show the cloud to need another choice of members.
    async fn learn_speed(&self) -> Result<bool> {
        let (Report { handle, duty, .. }, job) =
            (&self.report, *self.executor.longest_job.locked());
        let Some(job) = job.filter(|_| *duty == Duty::Serve) else { return Ok(false) };
        self.planner.policy(&*handle.service().await).record_speed(handle, job).await
    }

    fn read(&self, service: &Service) -> Read {
        let is_routine = self.report.memory.cause.is_none() && status::is_served(service);
        if is_routine { Read::Routine } else { Read::Normal }
    }

    /// Whether nothing that bears on members has happened since they were last chosen.
    fn has_same_nodes(&self) -> bool {
        self.report.memory.members_as_of == self.member_changes.load(Ordering::Relaxed)
    }

    /// A Service that has departed looks just as it did when it was last reconciled.
    fn has_new_duty(&self) -> bool {
        (self.report.memory.cause == Some(Cause::Deletion)) == (self.report.duty == Duty::Serve)
    }

    /// Whether there must be a plan even if the Service and its members are as they were.
    fn is_due(&self) -> bool {
        self.report.request.is_forced || self.has_new_duty()
    }

    /// Notes why there may be work to do. If there is none now, it returns when to come back.
    async fn find_cause(&mut self, service: &Service, members: Option<u64>) -> Option<Requeue> {
        let Report { request, duty, difference, .. } = self.report;
        let has_new_members =
            std::mem::replace(&mut self.report.memory.members, members) != members;
        let is_on_node = service.ingress().iter().any(|it| self.planner.is_on_node(it));
        let has_new_mode =
            std::mem::replace(&mut self.report.memory.is_on_node, is_on_node) != is_on_node;
        let has_new_duty = self.has_new_duty();
        let must_plan = self.is_due() || has_new_members || has_new_mode;
        let skip = match difference {
            Difference::None => Some(Requeue::AS_BEFORE),
            Difference::Overwritten => self.damp_status_repairs().await,
            _ => None,
        };
        if skip.is_some() && !must_plan {
            return skip;
        }
        let (memory, is_edited) = (&mut *self.report.memory, difference == Difference::Edited);
        if difference == Difference::Unseen && status::has_finalizer(service) {
            let (at, lag) =
                (*memory.inherited_at.get_or_insert_with(Instant::now), self.planner.read_lag);
            // The earlier leader's last job ends before ours do, so a read after ours shows its effect.
            if !status::is_served(service) && !lag.is_zero() {
                self.history.recheck_at.get_or_insert(at + lag);
            }
        }
        if is_edited {
            memory.explain_at = Some(Instant::now() + BRIEF_WAIT);
            memory.status_repairs = Default::default();
        }
        if is_edited || has_new_members || has_new_duty {
            self.history.start_over(request.since, self.planner.read_lag);
        }
        let was_in_order =
            memory.cause.is_none() && memory.notices.is_some() && status::is_ready(service);
        match duty {
            Duty::Delete | Duty::DeleteDeparted => memory.set_cause(Cause::Deletion),
            Duty::Serve if is_edited || has_new_duty => memory.set_cause(Cause::Edit),
            Duty::Serve if has_new_members && was_in_order => memory.set_cause(Cause::Members),
            Duty::Serve => {}
        }
        None
    }

    /// When to try again, if restoring the status has to wait.
    async fn damp_status_repairs(&mut self) -> Option<Requeue> {
        self.report.memory.status_repairs.record_holding();
        let wait = self.report.memory.status_repairs.wait(0)?;
        if self.report.memory.status_repairs.take_warning() {
            let message = "Another program keeps changing the Service's status, so it is restored less \
                 and less often; stop that program, or give the Service its loadBalancerClass";
            self.report.warn("StatusOverwritten", message).await;
        }
        // Work in progress has a timer of its own.
        let is_idle = self.report.memory.cause.is_none();
        (!wait.is_zero()).then(|| if is_idle { Requeue::resume(wait) } else { Requeue::AS_BEFORE })
    }

    /// Says Ready, unless the plan's members or its observation may be out of date.
    async fn publish(&mut self, ingress: Option<Vec<Ingress>>) -> Result<Requeue> {
        let (service, lag) = (self.report.handle.service().await, self.planner.read_lag);
        // If the Nodes changed but no plan had a step, the read may not show their machines yet.
        let memory = &mut *self.report.memory;
        if !lag.is_zero() && memory.cause == Some(Cause::Members) && memory.began_at.is_none() {
            (memory.cause, self.history.recheck_at) = (None, Some(Instant::now() + lag));
        }
        // A change of type erases the addresses, and leaves the condition as it was.
        if !status::is_ready(&service) || service.ingress().is_empty() {
            let is_outdated = !self.has_same_nodes()
                && Some(self.planner.members(&service).await?.digest())
                    != self.report.memory.members;
            let later = is_outdated.then(|| Requeue::resume(members::LONGEST_DELAY));
            if let Some(requeue) = self.recheck().or(later) {
                self.report.catching_up(ingress).await?;
                return Ok(requeue);
            }
        }
        self.report.ready(ingress).await?;
        Ok(self.recheck().unwrap_or(self.drift_check()))
    }

    async fn delegate(&mut self, to: &str) -> Result<Requeue> {
        if !self.report.handle.service().await.ingress().is_empty() {
            return self.publish(None).await;
        }
        let (memory, soon) = (&mut *self.report.memory, Instant::now() + BRIEF_WAIT);
        memory.writes_addresses = false;
        // The plan has succeeded, so a problem that the condition still names is over.
        memory.explain_at = Some(memory.explain_at.map_or(soon, |at| at.min(soon)));
        let explain_in =
            self.report.waiting(format!("Waiting for {to} to announce the address")).await?;
        Ok(explain_in.map_or(self.drift_check(), Requeue::resume))
    }

    /// With no `why`, the condition tells of a problem, and stays as it is.
    async fn wait(
        &mut self,
        why: Option<String>,
        check_in: Duration,
        is_timed: bool,
    ) -> Result<Requeue> {
        let first = check_in.max(SHORTEST_POLL);
        let explain_in = match why {
            Some(why) => self.report.waiting(why).await?,
            None => None,
        };
        Ok(match explain_in.filter(|time| *time < first) {
            Some(time) => Requeue::resume(time),
            None if is_timed => Requeue::resume(first),
            None if self.executor.is_awaited => Requeue::resume(first.min(AWAITED_POLL)),
            None => Requeue::poll(Backoff { first, longest: first.max(LONGEST_POLL) }),
        })
    }

    fn recheck(&self) -> Option<Requeue> {
        self.history.recheck_at.map(|at| Requeue::resume(at.duration_since(Instant::now())))
    }

    fn drift_check(&self) -> Requeue {
        // A cloud whose reads cannot lag queues no jobs.
        let inherited_at =
            self.report.memory.inherited_at.filter(|_| !self.planner.read_lag.is_zero());
        match next_check(self.planner.flags.duration("drift-check-period"), inherited_at) {
            _ if self.history.is_provisional => Requeue::recheck(OUTAGE_POLL),
            Duration::ZERO => Requeue::NEVER,
            period => Requeue::next_round(period),
        }
    }
}
