//! A plan is the writes themselves, as data. `plan` prints them, and the executor runs them.

mod diagnosis;
mod notice;
mod outcome;
pub(crate) mod step;
mod write;

use std::time::Duration;

pub(crate) use self::diagnosis::INVALID_CONFIGURATION;
pub use self::diagnosis::{Diagnosis, Hop};
pub use self::notice::Notice;
pub use self::outcome::Outcome;
pub use self::step::{Step, StepAction};
pub use self::write::{Effect, Write};
use crate::error::Error;
use crate::object::Ingress;

/// Writes that run in order. A failure ends the sequence.
pub(crate) type Sequence<O> = Vec<Write<O>>;

/// What would bring the cloud in line with a goal. `O` is the provider's own operation.
///
/// Its phases run one after another, and the next starts only if all went well. The sequences of
/// one phase run side by side, so a port that the cloud refuses holds up no other.
#[derive(Debug)]
#[must_use]
pub struct Plan<O> {
    pub(crate) phases: Vec<Vec<Sequence<O>>>,
    pub(crate) outcome: Outcome,
    pub(crate) refusals: Vec<Error>,
    pub(crate) outages: Vec<Diagnosis>,
    pub(crate) announcer: Option<String>,
    /// See [`LoadBalancers::observed_members`](crate::LoadBalancers::observed_members).
    pub(crate) members: Option<Vec<(String, String)>>,
    pub(crate) notices: Vec<Notice>,
    pub(crate) serving_at: Vec<Ingress>,
    pub(crate) later_steps: Vec<Step>,
    pub(crate) locks: Vec<String>,
    /// The stage that the cloud is in, and how long one stage may last.
    pub(crate) transition: Option<(String, Duration)>,
    pub(crate) is_provisional: bool,
}

impl<O> Plan<O> {
    /// A plan with no writes yet. `outcome` is how things stand once all of its writes have run.
    pub fn new(outcome: Outcome) -> Self {
        let (phases, refusals, notices, serving_at, later_steps, locks, transition) =
            Default::default();
        let (outages, announcer, members, is_provisional) = Default::default();
        Self {
            phases,
            outcome,
            refusals,
            outages,
            announcer,
            members,
            notices,
            serving_at,
            later_steps,
            locks,
            transition,
            is_provisional,
        }
    }

    /// Adds a phase of writes that run in order.
    pub fn then(self, writes: impl IntoIterator<Item = Write<O>>) -> Self {
        self.then_each([Vec::from_iter(writes)])
    }

    /// Adds a phase of sequences that run side by side.
    pub fn then_each(mut self, sequences: impl IntoIterator<Item = Vec<Write<O>>>) -> Self {
        let phase = Vec::from_iter(sequences.into_iter().filter(|sequence| !sequence.is_empty()));
        self.phases.extend((!phase.is_empty()).then_some(phase));
        self
    }

    /// Names what the Service asks for in vain, and what the plan therefore leaves as it is. The
    /// writes still run, unless they would create the load balancer. The Service is not Ready.
    pub fn refusing(mut self, refusals: impl IntoIterator<Item = Error>) -> Self {
        for refusal in refusals {
            if !self.refusals.contains(&refusal) {
                self.refusals.push(refusal);
            }
        }
        self
    }

    /// Says that the cloud shows that traffic cannot flow, even once the writes have run. They all
    /// still run, and the addresses are published. The Service is not Ready, and is planned again
    /// every 5 s to 2 minutes. An error in place of the plan would mean that the cloud cannot be
    /// read, which leaves the Service Ready.
    pub fn with_outages(mut self, outages: impl IntoIterator<Item = Diagnosis>) -> Self {
        self.outages.extend(outages);
        self.outages.sort_by_key(|outage| outage.hop);
        self
    }

    /// Says whether the plan leaves out something that the cloud cannot do or show just now. The
    /// Service may be Ready all the same, and is planned again every 5 s to 2 minutes.
    pub fn provisional(self, is_provisional: bool) -> Self {
        Self { is_provisional, ..self }
    }

    /// Names the Node that announces the address, on a cloud that carries no traffic.
    pub fn announced_by(self, node: Option<String>) -> Self {
        Self { announcer: node, ..self }
    }

    /// Adds things to tell the Service's owner.
    pub fn with_notices(mut self, notices: impl IntoIterator<Item = Notice>) -> Self {
        self.notices.extend(notices);
        self
    }

    /// Says where the load balancer serves before the writes. These addresses are published even
    /// if the writes never take effect, and at once if the status has one that is not among them.
    pub fn serving_at(self, ingress: Vec<Ingress>) -> Self {
        Self { serving_at: ingress, ..self }
    }

    /// For a pending plan on a cloud that never gives up a change, and so never reports a failure.
    /// If plans name the same `stage` for `limit`, and none of them completes its writes, the
    /// Service gets a Warning. Meanwhile the next read is a [poll](crate::Read::Poll), and a Service
    /// with no address gets those of [`serving_at`](Self::serving_at).
    pub fn in_transition(self, stage: impl Into<String>, limit: Duration) -> Self {
        Self { transition: Some((stage.into(), limit)), ..self }
    }

    /// Names something that the plan rests on and that other Services' plans change too, such as
    /// a shared address. One such plan runs at a time, and a plan is made again if another ran
    /// after its observation began. The core does this by itself for a named address.
    pub fn holding(mut self, lock: impl Into<String>) -> Self {
        self.locks.push(lock.into());
        self
    }

    /// Names the steps of a deletion that later plans will have. `plan` and `cleanup` show them
    /// beforehand, and `cleanup` runs no step that it has not shown.
    pub fn followed_by(mut self, steps: impl IntoIterator<Item = Step>) -> Self {
        self.later_steps.extend(steps);
        self
    }

    /// Its writes, in the order of their phases and sequences.
    pub fn writes(&self) -> impl Iterator<Item = &Write<O>> {
        self.phases.iter().flatten().flatten()
    }

    /// Its writes as people see them.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.writes().filter_map(|write| write.step.as_ref())
    }

    /// How things stand once the writes have run.
    pub fn outcome(&self) -> &Outcome {
        &self.outcome
    }

    /// What it tells the Service's owner.
    pub fn notices(&self) -> &[Notice] {
        &self.notices
    }

    /// All that it refuses, as one error of the kind of the first.
    pub fn refusal(&self) -> Option<Error> {
        self.refusals.iter().cloned().reduce(Error::remedy)
    }

    /// Why traffic cannot flow, from the client inward.
    pub fn outages(&self) -> &[Diagnosis] {
        &self.outages
    }

    /// All that keeps the Service from being Ready once the writes have run. A refusal gives the
    /// reason, since other Services' plans go by that. An outage of the same reason replaces it.
    pub(crate) fn diagnosis(&self) -> Option<Diagnosis> {
        let is_news =
            |it: &&Error| !self.outages.iter().any(|outage| it.has_reason(&outage.reason));
        let refusals = self.refusals.iter().filter(is_news).map(Diagnosis::of);
        refusals.chain(self.outages.iter().cloned()).reduce(Diagnosis::and)
    }

    /// The addresses to publish before the writes run, if the Service's status cannot wait.
    pub(crate) fn early_ingress(&self, shown: &[Ingress]) -> Option<Vec<Ingress>> {
        let stays =
            |old: &Ingress| self.serving_at.iter().any(|it| it.to_string() == old.to_string());
        let is_urgent = !shown.iter().all(stays) || (shown.is_empty() && self.transition.is_some());
        (is_urgent && !self.serving_at.is_empty()).then(|| self.serving_at.clone())
    }

    pub(crate) fn has_writes(&self) -> bool {
        self.writes().next().is_some()
    }

    pub(crate) fn has_steps(&self) -> bool {
        self.steps().next().is_some()
    }

    pub(crate) fn has(&self, is_effect: impl Fn(Effect) -> bool) -> bool {
        self.writes().any(|write| is_effect(write.effect))
    }

    pub(crate) fn map<P>(self, convert: impl Fn(O) -> P) -> Plan<P> {
        let write = |Write { operation, effect, step, lock, is_finishing }| Write {
            operation: convert(operation),
            effect,
            step,
            lock,
            is_finishing,
        };
        let sequence = |writes: Sequence<O>| writes.into_iter().map(write).collect();
        let phases =
            self.phases.into_iter().map(|it| it.into_iter().map(sequence).collect()).collect();
        Plan {
            phases,
            outcome: self.outcome,
            refusals: self.refusals,
            outages: self.outages,
            announcer: self.announcer,
            members: self.members,
            notices: self.notices,
            serving_at: self.serving_at,
            later_steps: self.later_steps,
            locks: self.locks,
            transition: self.transition,
            is_provisional: self.is_provisional,
        }
    }
}
