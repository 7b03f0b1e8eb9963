//! Every decision about a Service, as one function that does no I/O and reads no clock.

#[cfg(test)]
mod tests;

use std::time::Duration;

use super::fingerprint::Fingerprint;
use super::lint::is_about_exposure;
use super::ownership::{self, Goal, PAUSED};
use super::state::{
    Action, Decision, Difference, Facts, MemberUpdate, Memory, Next, Observation, Operation, State,
};
use super::status::{self, ADDRESS_LOST, DELETING, NOT_CONVERGING, PROVISIONING, Readiness};
use crate::backoff::Backoff;
use crate::cloud::plan::Summary;
use crate::cloud::{step, visibility};
use crate::hash::hash;
use crate::queue::Requeue;
use crate::{Error, ErrorKind, Ingress, NewAddress, Notice, Outcome};

/// Keeps a provider that asks for no pause from spinning.
const SHORTEST_POLL: Duration = Duration::from_millis(10);
const LONGEST_POLL: Duration = Duration::from_secs(12);
/// A wait shorter than this is not worth a write to the condition.
const BRIEF_WAIT: Duration = Duration::from_secs(2);
/// Routine work or a retry must take this long before it hides what the condition said.
const LONG_WAIT: Duration = Duration::from_secs(30);
/// The time between two looks that must agree that something is missing.
const SECOND_LOOK: Duration = Duration::from_secs(1);
const MISSING_ADDRESS_POLL: Duration = Duration::from_secs(5);
/// Failures in a row after which one is no longer taken for a passing one.
const PERSISTENT: u32 = 3;

/// From what is remembered of a Service and one observation, to what must be done.
pub(super) fn reconcile(memory: Memory, facts: Facts<'_>, observation: Observation) -> Decision {
    let mut it = Reconcile { memory, facts, actions: Vec::new() };
    if facts.goal == Goal::Ensure && matches!(it.memory.state, State::Applying { .. }) {
        it.memory.changed_at = Some(facts.now);
    }
    let next = match observation {
        Observation::Requested { is_forced, has_new_members } => {
            it.begin(is_forced, has_new_members)
        }
        Observation::Planned { plan, members } => it.review(plan, members),
        Observation::Finished { outcome, was_applied } => it.conclude(outcome, was_applied),
        Observation::Failed { error, is_superseded: true, .. } => Next::End(Err(error)),
        Observation::Failed { error, is_cloud_down, .. } => it.fail(error, is_cloud_down),
    };
    let repairs =
        |action: &Action| matches!(action, Action::AddFinalizer | Action::WriteStatus(..));
    if facts.difference == Difference::Overwritten && it.actions.iter().any(repairs) {
        it.memory.status_repairs.record_attempt(facts.now);
    }
    Decision { memory: it.memory, actions: it.actions, next }
}

struct Reconcile<'a> {
    memory: Memory,
    facts: Facts<'a>,
    actions: Vec<Action>,
}

impl Reconcile<'_> {
    fn begin(&mut self, is_forced: bool, has_new_members: bool) -> Next {
        let Facts { settings, service, goal, difference, queued_at, now, .. } = self.facts;
        let is_deleting = self.operation() == Some(Operation::Delete);
        // A Service that has departed looks just as it did when it was last reconciled.
        let must_plan = is_forced || has_new_members || (goal != Goal::Ensure && !is_deleting);
        match difference {
            Difference::None if !must_plan => return Next::Skip(Requeue::AS_BEFORE),
            Difference::Edited => {
                self.memory.explain_at = Some(now + BRIEF_WAIT);
                self.memory.status_repairs = Default::default();
            }
            Difference::Overwritten => match self.damp_status_repairs() {
                Some(requeue) if !must_plan => return Next::Skip(requeue),
                _ => {}
            },
            _ => {}
        }
        if ownership::is_paused(service) {
            return self.pause();
        }
        let (state, is_edited) = (self.memory.state, difference == Difference::Edited);
        self.memory.doubts_plan |= settings.reads_may_lag
            && (is_edited || has_new_members)
            && self.memory.visible_after(queued_at).is_some();
        self.memory.state = match (goal, state) {
            (Goal::Ensure, _) if is_deleting => State::Due(Operation::Ensure),
            (Goal::Ensure, State::AddressMissing { .. }) => state,
            (Goal::Ensure, State::Applying { operation, began_at, is_midway }) if is_edited => {
                match operation {
                    Operation::UpdateMembers => State::Due(Operation::Ensure),
                    Operation::Move => state,
                    _ => State::Applying { operation: Operation::Ensure, began_at, is_midway },
                }
            }
            (Goal::Ensure, _) if is_edited => State::Due(Operation::Ensure),
            (Goal::Ensure, State::Synced | State::Delegated)
                if has_new_members && status::is_ready(service) =>
            {
                State::Due(Operation::UpdateMembers)
            }
            (Goal::Ensure, _) => state,
            (_, State::Absent { confirm_at }) if now < confirm_at => {
                return Next::Skip(Requeue::resume(confirm_at - now));
            }
            _ if is_deleting => state,
            _ => State::Due(Operation::Delete),
        };
        if goal == Goal::Ensure && !status::has_finalizer(service) {
            self.actions.push(Action::AddFinalizer);
            self.open(Operation::Ensure);
        }
        Next::Plan
    }

    fn pause(&mut self) -> Next {
        let waits = match self.facts.goal {
            Goal::DeleteDeparted => return Next::Forget,
            Goal::Delete => ", so its deletion waits",
            Goal::Ensure => "",
        };
        let name = PAUSED.name();
        let message =
            format!("Nothing is written to the cloud while it has the annotation {name}{waits}");
        self.write_status(Readiness { reason: status::PAUSED, message }, None);
        (self.memory.state, self.memory.plans) = (State::Paused, Default::default());
        Next::End(Ok(Requeue::NEVER))
    }

    /// When to try again, if a repair has to wait.
    fn damp_status_repairs(&mut self) -> Option<Requeue> {
        let repairs = &mut self.memory.status_repairs;
        repairs.record_holding(self.facts.now);
        let wait = repairs.wait(self.facts.now);
        if repairs.take_warning() {
            self.warn(
                "StatusOverwritten",
                "Another program keeps changing the Service's status, so it is restored less and \
                 less often; stop that program, or give the Service its loadBalancerClass",
            );
        }
        // Work in progress has a timer of its own.
        let is_idle = matches!(self.memory.state, State::Synced | State::Delegated);
        (!wait.is_zero()).then(|| if is_idle { Requeue::resume(wait) } else { Requeue::AS_BEFORE })
    }

    fn review(&mut self, plan: Summary, members: u64) -> Next {
        if let Some(held) = self.guard_address(&plan).or_else(|| self.damp_plan(&plan, members)) {
            return held;
        }
        // The change may be refused or take long, and a dead address must not wait for it.
        if !plan.serving_at.is_empty()
            && status::loses_address(self.facts.service, &plan.serving_at)
        {
            let message = format!("The load balancer is now at {}", status::list(&plan.serving_at));
            self.write_status(
                Readiness { reason: PROVISIONING, message },
                Some(plan.serving_at.clone()),
            );
        }
        // The Nodes may know of a change to their machines that this read did not show yet.
        if plan.steps.is_empty()
            && self.memory.state == State::Due(Operation::UpdateMembers)
            && self.facts.settings.reads_may_lag
        {
            (self.memory.changed_at, self.memory.doubts_plan) = (Some(self.facts.now), true);
        }
        // An earlier process has published the notices of a Service that is in order.
        let is_old_news = self.memory.state == State::Unknown
            && plan.steps.is_empty()
            && status::is_ready(self.facts.service);
        if !plan.steps.is_empty() && self.memory.state != State::NotConverging {
            let has_drifted = status::is_ready(self.facts.service) && !self.memory.doubts_plan;
            let unprompted = if has_drifted { Operation::Repair } else { Operation::Ensure };
            let operation = self.operation().unwrap_or(unprompted);
            if self.open(operation) && operation == Operation::Repair {
                self.warn_of_drift(&plan);
            }
        }
        let told = std::mem::replace(&mut self.memory.notices, plan.notices);
        // The earlier process may have been a release that did not notice the exposure.
        let is_news = |it: &&Notice| (!is_old_news || is_about_exposure(it)) && !told.contains(it);
        let news = self.memory.notices.iter().filter(is_news);
        self.actions.extend(news.cloned().map(Action::Publish));
        Next::Apply
    }

    fn warn_of_drift(&mut self, plan: &Summary) {
        let cause = match self.facts.difference {
            Difference::Unseen => "by hand, or while no controller ran",
            _ => "outside Kubernetes",
        };
        let message = format!(
            "The load balancer no longer matches the Service, as after a change {cause}. To keep \
             such a change, set the annotation {} to \"true\". The repair: {}",
            PAUSED.name(),
            step::describe(&plan.steps)
        );
        self.warn("DriftDetected", &message);
    }

    /// Holds back a plan that would move a served Service, until the address has stayed missing.
    fn guard_address(&mut self, plan: &Summary) -> Option<Next> {
        let Facts { service, settings, now, .. } = self.facts;
        let is_missing =
            plan.new_address == Some(NewAddress::Missing) && !service.ingress().is_empty();
        let since = match (self.memory.state, is_missing) {
            (State::AddressMissing { .. }, false) => {
                self.memory.state = State::Due(Operation::Repair);
                return None;
            }
            (_, false) | (State::Applying { operation: Operation::Move, .. }, _) => return None,
            (State::AddressMissing { since }, true) => since,
            (_, true) => now,
        };
        self.memory.state = State::AddressMissing { since };
        let remaining = settings.address_change_delay.saturating_sub(now - since);
        // One bad response is no news.
        if now - since < SECOND_LOOK && !remaining.is_zero() {
            return Some(Next::End(Ok(Requeue::resume(remaining.min(SECOND_LOOK)))));
        }
        let message = format!(
            "The cloud no longer shows address {} for this Service; if that lasts for {:?} \
             (--address-change-delay), the Service gets another",
            status::list(service.ingress()),
            settings.address_change_delay,
        );
        if status::condition(service).is_none_or(|condition| condition.reason != ADDRESS_LOST) {
            self.warn(ADDRESS_LOST, &message);
        }
        self.write_status(Readiness { reason: ADDRESS_LOST, message }, None);
        if remaining.is_zero() {
            self.open(Operation::Move);
            return None;
        }
        Some(Next::End(Ok(Requeue::resume(remaining.min(MISSING_ADDRESS_POLL)))))
    }

    /// Slows down steps that have been applied before, to no effect.
    fn damp_plan(&mut self, plan: &Summary, members: u64) -> Option<Next> {
        let (Facts { service, now, .. }, plans) = (self.facts, &mut self.memory.plans);
        if plan.steps.is_empty() {
            return None;
        }
        plans.follow(hash(&(&plan.steps, Fingerprint::of(service).request, members)));
        let (is_damping, wait) = (plans.is_damping(), plans.wait(now));
        let is_news = plans.take_warning();
        if wait.is_zero() {
            plans.record_attempt(now);
        }
        if !is_damping {
            return None;
        }
        let message = format!(
            "The cloud accepts a change but does not keep it, so it is tried less and less often: {}",
            step::describe(&plan.steps)
        );
        if is_news {
            self.warn(NOT_CONVERGING, &message);
        }
        let serving_at = Some(plan.serving_at.clone()).filter(|ingress| !ingress.is_empty());
        self.write_status(
            Readiness { reason: NOT_CONVERGING, message: message.clone() },
            serving_at,
        );
        self.memory.explain_at = None;
        if !matches!(self.operation(), Some(Operation::Delete | Operation::Move)) {
            self.memory.state = State::NotConverging;
        }
        (!wait.is_zero()).then(|| Next::End(Err(Error::transient(message).with_retry_after(wait))))
    }

    fn conclude(&mut self, outcome: Outcome, was_applied: bool) -> Next {
        let (Facts { service, goal, now, .. }, state) = (self.facts, self.memory.state);
        let goes_on = was_applied && matches!(outcome, Outcome::Pending { .. });
        match &mut self.memory.state {
            State::Applying { is_midway, .. } => *is_midway = goes_on,
            State::Absent { .. } if outcome != Outcome::Removed => {
                self.memory.state = State::Due(Operation::Delete);
            }
            _ => {}
        }
        if let Outcome::Busy { .. } = outcome {
            self.memory.plans.discount_attempt();
        }
        let (ingress, state) = match (goal, outcome) {
            (_, Outcome::Pending { check_in, why } | Outcome::Busy { check_in, why }) => {
                let first = check_in.max(SHORTEST_POLL);
                let poll = Requeue::poll(Backoff { first, longest: first.max(LONGEST_POLL) });
                return self.wait(
                    why,
                    first,
                    if was_applied { Requeue::resume(first) } else { poll },
                );
            }
            (Goal::Delete | Goal::DeleteDeparted, Outcome::Removed) => return self.release(),
            (Goal::Ensure, Outcome::Ready(_) | Outcome::Delegated { .. })
                if state == State::NotConverging && was_applied =>
            {
                // Only the next plan can show that it held this time.
                return Next::End(Ok(Requeue::resume(self.memory.plans.wait(now))));
            }
            (Goal::Ensure, Outcome::Ready(ingress)) => (Some(ingress), State::Synced),
            (Goal::Ensure, Outcome::Delegated { to }) if service.ingress().is_empty() => {
                self.close(State::Delegated);
                let why = format!("Waiting for {to} to announce the address");
                return self.wait(why, Duration::MAX, self.drift_check());
            }
            (Goal::Ensure, Outcome::Delegated { .. }) => (None, State::Delegated),
            (_, outcome) => {
                let error = format!("the provider responded to {goal:?} with {outcome:?}");
                return self.fail(Error::transient(error), false);
            }
        };
        self.write_status(
            Readiness::ready(service, ingress.as_deref().unwrap_or(service.ingress())),
            ingress,
        );
        self.close(state);
        self.memory.explain_at = None;
        if !was_applied {
            self.memory.plans.record_holding(now);
        }
        let visible_at = self.memory.visible_after(self.facts.queued_at);
        let plan_again_at = visible_at.filter(|_| self.memory.doubts_plan);
        self.memory.doubts_plan = plan_again_at.is_some();
        Next::End(Ok(plan_again_at.map_or(self.drift_check(), |at| Requeue::resume(at - now))))
    }

    /// One empty response may be a gateway's, or may lag a write, so the finalizer waits for two.
    fn release(&mut self) -> Next {
        let Facts { settings, now, .. } = self.facts;
        if settings.reads_may_lag && !matches!(self.memory.state, State::Absent { .. }) {
            let soonest = now + SECOND_LOOK;
            let confirm_at = self.memory.visible_after(soonest).unwrap_or(soonest);
            self.memory.state = State::Absent { confirm_at };
            return Next::End(Ok(Requeue::resume(confirm_at - now)));
        }
        self.actions.push(Action::RemoveFinalizer);
        self.inform("DeletedLoadBalancer", "Deleted the load balancer");
        Next::Forget
    }

    /// `requeue` comes after `check_in` at the soonest.
    fn wait(&mut self, why: String, check_in: Duration, requeue: Requeue) -> Next {
        let Facts { service, goal, now, .. } = self.facts;
        let reason = if goal == Goal::Ensure { PROVISIONING } else { DELETING };
        let says_otherwise = status::condition(service).is_some_and(|it| it.reason != reason);
        let patience = if says_otherwise { LONG_WAIT } else { BRIEF_WAIT };
        let remaining = self.memory.explain_at.get_or_insert(now + patience).duration_since(now);
        let readiness = Readiness { reason, message: why };
        if !readiness.is_shown_by(service) {
            if remaining.is_zero() {
                self.write_status(readiness, None);
                self.memory.explain_at = Some(now + BRIEF_WAIT);
            } else if remaining < check_in {
                return Next::End(Ok(Requeue::resume(remaining)));
            }
        }
        Next::End(Ok(requeue))
    }

    fn fail(&mut self, error: Error, is_cloud_down: bool) -> Next {
        let (Facts { service, goal, failures, .. }, operation) = (self.facts, self.operation());
        let (is_hidden, is_persistent) = (error == visibility::hidden(), failures >= PERSISTENT);
        let is_applying = matches!(self.memory.state, State::Applying { .. });
        let updates_members = operation == Some(Operation::UpdateMembers);
        let was_in_order =
            status::is_served(service) && matches!(operation, None | Some(Operation::Repair));
        let is_serving = updates_members || was_in_order;
        // A cloud that cannot be read says nothing about a load balancer that was in order.
        let (warns, is_unready) = match error.kind() {
            _ if is_hidden => (true, !is_serving),
            ErrorKind::Invalid => (true, true),
            ErrorKind::Conflict if !is_persistent => (false, false),
            _ if !is_serving || (is_applying && is_persistent) => (true, true),
            _ => (!is_cloud_down && (is_persistent || updates_members), false),
        };
        if warns {
            let reason = match goal {
                _ if is_hidden => visibility::HIDDEN_REASON,
                _ if updates_members => "UpdateLoadBalancerFailed",
                Goal::DeleteDeparted => "DeleteLoadBalancerFailed",
                Goal::Ensure | Goal::Delete => "SyncLoadBalancerFailed",
            };
            self.warn(reason, &error.to_string());
        }
        if is_unready {
            self.write_status(Readiness::failed(&error), None);
            self.memory.explain_at = None;
        }
        if updates_members {
            self.actions.push(Action::RecordMemberUpdate(MemberUpdate::Failed));
        }
        // The failure explains why the same steps come again, and has a backoff of its own.
        self.memory.plans = Default::default();
        // What was missing from a cloud that hides our machines proves nothing.
        match &mut self.memory.state {
            State::Applying { is_midway, .. } => *is_midway = false,
            state @ State::AddressMissing { .. } if is_hidden => {
                *state = State::Due(Operation::Repair)
            }
            state @ State::Absent { .. } if is_hidden => *state = State::Due(Operation::Delete),
            _ => {}
        }
        Next::End(Err(error))
    }

    fn operation(&self) -> Option<Operation> {
        match self.memory.state {
            State::Due(operation) | State::Applying { operation, .. } => Some(operation),
            State::Absent { .. } => Some(Operation::Delete),
            _ => None,
        }
    }

    /// False if it is under way already.
    fn open(&mut self, operation: Operation) -> bool {
        if matches!(self.memory.state, State::Applying { operation: open, .. } if open == operation)
        {
            return false;
        }
        let began_at = self.facts.queued_at;
        self.memory.state = State::Applying { operation, began_at, is_midway: false };
        match operation {
            Operation::UpdateMembers => {
                self.actions.push(Action::RecordMemberUpdate(MemberUpdate::Began))
            }
            Operation::Delete => self.inform("DeletingLoadBalancer", "Deleting the load balancer"),
            _ => self.inform("EnsuringLoadBalancer", "Ensuring the load balancer"),
        }
        true
    }

    fn close(&mut self, state: State) {
        match std::mem::replace(&mut self.memory.state, state) {
            State::Applying { operation: Operation::UpdateMembers, began_at, .. } => {
                let took = MemberUpdate::Took(self.facts.now - began_at);
                self.actions.push(Action::RecordMemberUpdate(took));
                self.inform("UpdatedLoadBalancer", "Updated the load balancer's members");
            }
            State::Applying { .. } | State::NotConverging => {
                self.inform("EnsuredLoadBalancer", "Ensured the load balancer");
            }
            _ => {}
        }
    }

    fn drift_check(&self) -> Requeue {
        match self.facts.settings.drift_check_period {
            Duration::ZERO => Requeue::NEVER,
            period => Requeue::next_round(period),
        }
    }

    fn write_status(&mut self, readiness: Readiness, ingress: Option<Vec<Ingress>>) {
        let Facts { service, difference, .. } = self.facts;
        let ingress = ingress.and_then(|ingress| status::changed_ingress(service, &ingress));
        // An address that another program wrote was never the Service's.
        let moved_to = ingress.as_deref().filter(|new| {
            difference != Difference::Overwritten && status::loses_address(service, new)
        });
        let moved = moved_to.map(|new| {
            format!(
                "The address changed from {} to {}",
                status::list(service.ingress()),
                status::list(new)
            )
        });
        if ingress.is_some() || !readiness.is_shown_by(service) {
            self.actions.push(Action::WriteStatus(readiness, ingress));
        }
        if let Some(message) = moved {
            self.warn("AddressChanged", &message);
        }
    }

    fn inform(&mut self, reason: &'static str, message: &str) {
        self.actions.push(Action::Publish(Notice::normal(reason, message)));
    }

    fn warn(&mut self, reason: &'static str, message: &str) {
        self.actions.push(Action::Publish(Notice::warning(reason, message)));
    }
}
