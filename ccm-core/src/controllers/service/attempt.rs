//! One attempt to reach a goal: plan, pass the guards, execute.
//!
//! Every guard on a plan is here, so no provider can leave one out.

use std::time::Duration;

use tokio::time::Instant;

use super::damper::Damper;
use super::planner::Planner;
use super::status::{self, ADDRESS_LOST, NOT_CONVERGING};
use crate::executor::locks::Held;
use crate::executor::{Action, Executor};
use crate::hash::hash;
use crate::plan::step;
use crate::{Assignment, Effect, Error, Goal, Notice, Outcome, Plan, Read, Result, Service};

/// The time between two looks that must agree that something is absent, where reads may lag.
const SECOND_LOOK: Duration = Duration::from_secs(1);
const LONGEST_HOLD: Duration = Duration::from_secs(5);

/// Something that the cloud does not show, and whose absence a plan rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Absent {
    /// Anything of a deleted Service, so that its finalizer would go.
    Remains,
    /// The address of a load balancer that is to go, so that it would be left behind with no mark.
    LeftAddress,
    /// The address in the Service's status, so that it would get another.
    OwnAddress,
    /// The named address that another Service has in its status, so that the name would get another.
    SharedAddress,
    /// The address in the status of a refused Service, so that it would be left with none.
    RefusedAddress,
    /// An address with the Service's name, or the load balancer of a Service that has a status.
    Resource,
}

/// What earlier attempts for one key leave to the next. Losing it only restarts a delay.
#[derive(Debug, Default)]
pub(crate) struct History {
    /// When we last wrote in order to serve the Service.
    written_at: Option<Instant>,
    /// An observation that began earlier will not do for the next plan.
    observe_from: Option<Instant>,
    absent_since: Option<(Absent, Instant)>,
    /// The stage of the last plan's transition, and since when it has made no progress.
    transition: Option<(String, Instant)>,
    /// When we last wrote, if that was for a deletion. It explains why nothing is left.
    deleted_at: Option<Instant>,
    /// Whether the last plan's mark has the Service's UID in the place of a keeper's name.
    found_it_kept: bool,
    /// When to plan again, because the last plan may rest on a read that lagged.
    pub recheck_at: Option<Instant>,
    /// Whether the last plan was [provisional](Plan::provisional), or has turned out to be.
    pub is_provisional: bool,
    /// A plan may come twice, since the second may rest on a read that lags the first's writes.
    plans: Damper<2>,
}

impl History {
    /// Says that the inputs have changed, so that earlier plans are not held against the next. If
    /// a read could still miss our last write, the next plan is checked once it cannot.
    pub fn start_over(&mut self, since: Instant, read_lag: Duration) {
        let written_at = self.written_at.max(self.deleted_at);
        let visible_at = written_at.map(|at| at + read_lag).filter(|at| *at > since);
        self.recheck_at = self.recheck_at.max(visible_at.filter(|_| !read_lag.is_zero()));
        self.plans = Damper::default();
    }

    /// Says that the last plan rested on what another Service asked for then.
    pub fn outdate(&mut self) {
        (self.is_provisional, self.plans) = (true, Damper::default());
    }

    /// Says that nobody watches the cloud for a while, so that an absence must be proved anew.
    pub fn pause(&mut self) {
        self.absent_since = None;
    }
}

/// A plan that has passed the guards. If one of them holds it back, it has no writes.
pub(crate) struct Guarded {
    pub plan: Plan<Action>,
    /// What is wrong, if a guard has found something that the Service's owner must know.
    pub problem: Option<Notice>,
}

pub(crate) struct Attempt<'a> {
    planner: &'a Planner<'a>,
    executor: &'a Executor,
    history: &'a mut History,
    held: &'a mut Held,
    goal: Goal<'a>,
    /// No read of the last observation began before this.
    since: Instant,
    /// Whether a guard or a write has set the time of the next plan, so that it is not a poll.
    pub is_timed: bool,
    is_damped: bool,
}

impl<'a> Attempt<'a> {
    pub fn new(
        planner: &'a Planner<'a>,
        executor: &'a Executor,
        history: &'a mut History,
        held: &'a mut Held,
        goal: Goal<'a>,
        since: Instant,
    ) -> Self {
        Self { planner, executor, history, held, goal, since, is_timed: false, is_damped: false }
    }

    /// Plans until it has a plan that rests on a recent enough observation, or one that must wait.
    pub async fn plan(&mut self, mut read: Read) -> Result<Guarded> {
        let transition = self.history.transition.take();
        if transition.is_some() {
            read = Read::Poll;
        }
        loop {
            let History { observe_from, recheck_at, found_it_kept, .. } = *self.history;
            let recheck = recheck_at.filter(|at| *at <= Instant::now());
            let floor = observe_from.max(recheck).max(self.held.written_by_another(self.writer()));
            self.since = floor.map_or(self.since, |at| at.min(Instant::now()).max(self.since));
            if self.history.absent_since.is_some() {
                read = Read::Direct;
            }
            let planner = Planner { found_it_kept, ..self.planner.clone() };
            let (plan, assignment) = planner.plan(self.goal, self.since, read).await?;
            self.history.found_it_kept =
                assignment.mark.as_ref().is_some_and(|it| it.service == self.writer());
            if plan.has_writes() {
                let (locks, on_wait) = (&self.planner.names.locks, &*self.executor.free_worker);
                self.held.add(locks, &plan.locks, on_wait).await;
                if self.held.written_by_another(self.writer()) > Some(self.since) {
                    continue;
                }
            }
            let due = self.confirm(&plan, &assignment).await?;
            self.history.is_provisional = plan.is_provisional;
            self.history.observe_from = due.or(observe_from);
            self.history.recheck_at = recheck_at.filter(|at| *at > self.since);
            match due.map(|due| due.duration_since(Instant::now())) {
                None => {
                    let plan = self.time_transition(plan, transition);
                    return Ok(self.damp(plan));
                }
                Some(Duration::ZERO) => {}
                Some(wait) => return Ok(self.await_confirmation(plan, wait)),
            }
        }
    }

    /// Whether another Service has just written to something that the plan rests on.
    pub fn follows_another(&self) -> bool {
        self.held.written_by_another(self.writer()).is_some_and(|at| at.elapsed() < LONGEST_HOLD)
    }

    /// Executes the plan. Its outcome is `Removed` only once a plan has confirmed that.
    pub async fn execute(&mut self, plan: Plan<Action>) -> Result<Outcome> {
        if !plan.has_writes() {
            if !plan.outcome.is_pending() {
                self.history.plans.record_holding();
            }
            return Ok(plan.outcome);
        }
        let (digest, has_steps) = (digest(&plan), plan.has_steps());
        let is_confirmed = !has_steps && plan.outcome == Outcome::Removed;
        let executed = self.executor.execute(plan).await;
        let (now, writer) = (Instant::now(), self.writer().to_owned());
        self.held.record_write(&writer);
        self.history.observe_from = Some(now);
        if has_steps {
            self.history.deleted_at = self.goal.desired().is_none().then_some(now);
        }
        if has_steps && self.goal.desired().is_some() {
            self.history.written_at = Some(now);
            self.history.recheck_at = self.history.recheck_at.map(|_| now + self.planner.read_lag);
        }
        // A failure explains why the same plan comes again, and has a backoff of its own.
        let executed = executed?;
        if !executed.is_complete {
            return Ok(executed.outcome);
        }
        self.history.plans.record_attempt(digest);
        self.history.transition.iter_mut().for_each(|(_, since)| *since = now);
        (self.history.absent_since, self.is_timed) = (None, true);
        let wait = self.history.plans.wait(digest).filter(|_| self.is_damped);
        Ok(match (executed.outcome, wait) {
            (Outcome::Removed, _) if !is_confirmed && self.goal.desired().is_none() => {
                self.history.absent_since = Some((Absent::Remains, now));
                self.history.observe_from = Some(now + self.second_look());
                Outcome::pending(self.second_look(), "Checking that nothing is left")
            }
            (Outcome::Ready(_) | Outcome::Delegated { .. }, Some(wait)) => {
                Outcome::pending(wait, "Checking that the change has held")
            }
            (outcome, _) => outcome,
        })
    }

    /// The one rule for absence and lag. It returns `None` if the plan may run, and otherwise the
    /// time from which an observation could confirm it.
    ///
    /// A plan that rests on an absence needs two observations that agree, while the cloud shows
    /// our machines. A plan that can cost an address also needs one that shows our recent writes.
    async fn confirm(
        &mut self,
        plan: &Plan<Action>,
        assignment: &Assignment,
    ) -> Result<Option<Instant>> {
        let Planner { cloud, cluster, read_lag, address_change_delay, .. } = *self.planner;
        let absent = self.absence(plan, assignment);
        let first_seen = self.history.absent_since.take().filter(|(what, _)| Some(*what) == absent);
        let own =
            self.history.written_at.filter(|_| absent.is_some() || plan.has(Effect::gives_address));
        let is_costly = plan.has(|effect| effect.gives_address() || effect == Effect::Releases);
        let others =
            self.held.written_by_another(self.writer()).filter(|_| absent.is_some() || is_costly);
        let visible_at = own.max(others).map(|at| at + read_lag);
        let Some(absent) = absent else {
            if plan.has_steps() {
                cloud.before_write(cluster).await?;
            }
            return Ok(visible_at.filter(|at| *at > self.since));
        };
        // If this fails, what seemed absent so far proves nothing, and the count starts anew.
        let is_explained = self.history.deleted_at.is_some() && absent == Absent::Remains;
        let service = self.goal.service().filter(|_| !is_explained);
        self.planner.before_loss(service, self.since).await?;
        let since =
            self.history.absent_since.insert(first_seen.unwrap_or((absent, Instant::now()))).1;
        let patience = match absent {
            Absent::OwnAddress | Absent::SharedAddress | Absent::RefusedAddress => {
                address_change_delay
            }
            Absent::LeftAddress => address_change_delay.max(read_lag),
            Absent::Remains | Absent::Resource => Duration::ZERO,
        };
        let due = visible_at.unwrap_or(since).max(since + patience.max(self.second_look()));
        Ok((first_seen.is_none() || due > self.since).then_some(due))
    }

    fn absence(&self, plan: &Plan<Action>, assignment: &Assignment) -> Option<Absent> {
        let Goal::Serve(desired) = self.goal else {
            if assignment.has_unlisted && plan.has(|effect| effect == Effect::Releases) {
                return Some(Absent::LeftAddress);
            }
            return (plan.outcome == Outcome::Removed && !plan.has_steps())
                .then_some(Absent::Remains);
        };
        let (service, names) = (&desired.service, self.planner.names);
        let has_address = |it: &Service| !it.ingress().is_empty();
        let had_address = has_address(service) && !assignment.is_status_foreign;
        let others = || names.of(service).into_iter().flat_map(|key| names.services(&key));
        // After a restore of etcd, all that share a name can be at an address that is another's now.
        let is_displaced = |it: &Service| {
            assignment.is_status_foreign && !status::loses_address(it, service.ingress())
        };
        let is_served = |it: &Service| status::is_ready(it) && !is_displaced(it);
        let is_shared = || others().any(|it| it.key() != service.key() && is_served(&it));
        match plan.has(|effect| effect == Effect::Acquires) {
            _ if plan.outcome == Outcome::Removed => {
                Some(if had_address { Absent::RefusedAddress } else { Absent::Resource })
            }
            _ if !plan.has_steps() => None,
            true if had_address => Some(Absent::OwnAddress),
            _ if assignment.gives_name && assignment.chosen.is_none() && is_shared() => {
                Some(Absent::SharedAddress)
            }
            _ if assignment.gives_name || (has_address(service) && !assignment.is_served) => {
                Some(Absent::Resource)
            }
            _ => None,
        }
    }

    /// Holds a plan back until another observation can confirm it.
    fn await_confirmation(&mut self, plan: Plan<Action>, wait: Duration) -> Guarded {
        let missing_for = self.history.absent_since.map(|(what, since)| (what, since.elapsed()));
        // One bad response is no news, so the Warning waits for the second look.
        let (Some((Absent::OwnAddress, time)), Some(service)) = (missing_for, self.goal.service())
        else {
            let why = "Checking again what the cloud holds";
            return self.hold(plan, wait.min(LONGEST_HOLD), why.to_owned(), None);
        };
        let message = format!(
            "The cloud no longer shows address {} for this Service; if that lasts for {:?} \
             (--address-change-delay), the Service gets another",
            status::list(service.ingress()),
            self.planner.address_change_delay,
        );
        match time < SECOND_LOOK {
            true => self.hold(plan, wait.min(SECOND_LOOK), message, None),
            false => self.hold(plan, wait.min(LONGEST_HOLD), message, Some(ADDRESS_LOST)),
        }
    }

    /// Makes a failure of a transition that has been in one stage for too long.
    fn time_transition(
        &mut self,
        plan: Plan<Action>,
        last: Option<(String, Instant)>,
    ) -> Plan<Action> {
        let (Some((stage, limit)), Outcome::Pending { why, .. }) =
            (&plan.transition, &plan.outcome)
        else {
            return plan;
        };
        let since = last.filter(|(last, _)| last == stage).map_or_else(Instant::now, |(_, at)| at);
        self.history.transition = Some((stage.clone(), since));
        let overdue = (since.elapsed() >= *limit)
            .then(|| Error::transient(format!("not ready after {limit:?}: {why}")));
        plan.refusing(overdue)
    }

    /// Slows down a plan that has run before, to no effect.
    fn damp(&mut self, plan: Plan<Action>) -> Guarded {
        let Some(wait) = self.history.plans.wait(digest(&plan)).filter(|_| plan.has_writes())
        else {
            return Guarded { plan, problem: None };
        };
        let change = match plan.has_steps() {
            true => step::describe(plan.steps()),
            false => "the provider's bookkeeping".to_owned(),
        };
        let message = format!(
            "The cloud accepts a change but does not keep it, so it is tried less and less often: {change}"
        );
        self.is_damped = true;
        match wait {
            Duration::ZERO => {
                Guarded { plan, problem: Some(Notice::warning(NOT_CONVERGING, message)) }
            }
            wait => self.hold(plan, wait, message, Some(NOT_CONVERGING)),
        }
    }

    fn hold(
        &mut self,
        mut plan: Plan<Action>,
        wait: Duration,
        why: String,
        reason: Option<&'static str>,
    ) -> Guarded {
        let problem = reason.map(|reason| Notice::warning(reason, &why));
        (plan.phases, plan.outcome) = (Vec::new(), Outcome::pending(wait, why));
        self.is_timed = true;
        Guarded { plan, problem }
    }

    fn second_look(&self) -> Duration {
        SECOND_LOOK.min(self.planner.read_lag)
    }

    fn writer(&self) -> &'a str {
        match self.goal {
            Goal::Serve(desired) => &desired.service.metadata.uid,
            Goal::Delete(service) => &service.metadata.uid,
            Goal::Discard(orphan) => &orphan.id,
        }
    }
}

fn digest(plan: &Plan<Action>) -> u64 {
    hash(&Vec::from_iter(plan.writes().map(|write| &write.step)))
}
