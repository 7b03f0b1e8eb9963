//! A plan is data: steps that a person can read, and what the provider needs to carry them out.

use std::time::Duration;

use super::step::Step;
use crate::error::Error;
use crate::object::Ingress;
use crate::text::one_line;

/// Where a Service's load balancer stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It serves at these addresses, which go into the Service's status.
    Ready(Vec<Ingress>),
    /// Our part is done, and another program writes the status.
    Delegated {
        /// That program's name, for the condition's message.
        to: &'static str,
    },
    /// The cloud is still working. This earns no Warning and leaves the status as it is.
    Pending {
        /// When to plan again. After an [`apply`](crate::LoadBalancers::apply) it is obeyed as
        /// given; while plans only report waiting, it doubles up to 12 s.
        check_in: Duration,
        /// What is being waited for.
        why: String,
    },
    /// An [`apply`](crate::LoadBalancers::apply) wrote nothing, since the cloud takes no change now.
    /// It is treated as [`Pending`](Self::Pending), except that the same plan may come again.
    Busy {
        /// When to plan again.
        check_in: Duration,
        /// What is being waited for.
        why: String,
    },
    /// Nothing of it is left.
    Removed,
}

impl Outcome {
    /// An [`Outcome::Pending`].
    pub fn pending(check_in: Duration, why: impl Into<String>) -> Self {
        Self::Pending { check_in, why: why.into() }
    }

    /// An [`Outcome::Busy`].
    pub fn busy(check_in: Duration, why: impl Into<String>) -> Self {
        Self::Busy { check_in, why: why.into() }
    }
}

/// Something to tell the Service's owner that fails nothing. It becomes an event when it first
/// appears; a restart or a drift check that changes nothing does not repeat it. Only the core's
/// Warnings that a load balancer is more open than its Service asks come again after a restart.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Notice {
    /// Whether the event is a Warning.
    pub is_warning: bool,
    /// The event's reason, in UpperCamelCase.
    pub reason: &'static str,
    /// The event's message.
    pub message: String,
}

impl Notice {
    /// A Normal event.
    pub fn normal(reason: &'static str, message: impl Into<String>) -> Self {
        Self { is_warning: false, reason, message: one_line(message.into()) }
    }

    /// A Warning event.
    pub fn warning(reason: &'static str, message: impl Into<String>) -> Self {
        Self { is_warning: true, reason, message: one_line(message.into()) }
    }
}

#[derive(Debug)]
pub(crate) enum Work<C> {
    Settled(Outcome),
    Change(C),
}

/// Why a plan gives a Service an address that it does not have now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NewAddress {
    /// The cloud shows no address of the Service's. If its status has one, the controller holds the
    /// plan back until it has stood for `--address-change-delay`.
    Missing,
    /// The Service's owner asked for another address.
    Requested,
}

/// What would bring the cloud in line with a Service.
#[derive(Debug)]
pub struct Plan<C> {
    pub(crate) work: Work<C>,
    pub(crate) summary: Summary,
}

/// All of a plan that the controller decides by.
#[derive(Clone, Debug, Default)]
pub(crate) struct Summary {
    pub steps: Vec<Step>,
    pub later_steps: Vec<Step>,
    pub notices: Vec<Notice>,
    pub refusal: Option<Error>,
    pub serving_at: Vec<Ingress>,
    pub new_address: Option<NewAddress>,
}

impl<C> Plan<C> {
    /// Nothing to write: this is how things stand.
    pub fn settled(outcome: Outcome) -> Self {
        Self { work: Work::Settled(outcome), summary: Summary::default() }
    }

    /// A change, with one step for each of its writes. A change with no steps is our own
    /// bookkeeping: it is applied, but raises no event and `plan` does not count it.
    ///
    /// Steps that come again unchanged after they were applied are a failure, and are slowed down.
    pub fn new(change: C, steps: impl IntoIterator<Item = Step>) -> Self {
        let summary = Summary { steps: steps.into_iter().collect(), ..Summary::default() };
        Self { work: Work::Change(change), summary }
    }

    /// As [`new`](Self::new), from descriptions alone. Each counts as an update of the load
    /// balancer that disrupts nothing.
    pub fn change(change: C, steps: impl IntoIterator<Item = impl ToString>) -> Self {
        let step = |description: String| Step::update("load balancer", description);
        Self::new(change, steps.into_iter().map(|description| step(description.to_string())))
    }

    /// Names the steps of a deletion that later plans will have. `cleanup` shows them beforehand,
    /// and runs no step that it has not shown.
    #[must_use]
    pub fn followed_by(mut self, steps: impl IntoIterator<Item = Step>) -> Self {
        self.summary.later_steps.extend(steps);
        self
    }

    /// Adds things to tell the Service's owner.
    #[must_use]
    pub fn with_notices(mut self, notices: impl IntoIterator<Item = Notice>) -> Self {
        self.summary.notices.extend(notices);
        self
    }

    /// Carries the plan out and then fails with `error`. It lets the load balancer of a Service
    /// with a bad setting keep following the Nodes.
    #[must_use]
    pub fn refusing(mut self, error: Error) -> Self {
        self.summary.refusal = Some(error);
        self
    }

    /// Says where the load balancer serves before the change. These addresses are published even
    /// if the change never takes effect, and at once if the status has one that is not among them.
    #[must_use]
    pub fn serving_at(mut self, ingress: Vec<Ingress>) -> Self {
        self.summary.serving_at = ingress;
        self
    }

    /// Says that the change gives the Service an address that it does not have now, its first one
    /// too. A change that takes back the address in its status does not.
    #[must_use]
    pub fn with_new_address(mut self, why: NewAddress) -> Self {
        self.summary.new_address = Some(why);
        self
    }

    /// The same plan around another change type.
    pub fn map<D>(self, convert: impl FnOnce(C) -> D) -> Plan<D> {
        let work = match self.work {
            Work::Settled(outcome) => Work::Settled(outcome),
            Work::Change(change) => Work::Change(convert(change)),
        };
        Plan { work, summary: self.summary }
    }

    /// Its writes.
    pub fn steps(&self) -> &[Step] {
        &self.summary.steps
    }

    /// What it tells the Service's owner.
    pub fn notices(&self) -> &[Notice] {
        &self.summary.notices
    }

    /// The error given to [`refusing`](Self::refusing).
    pub fn refusal(&self) -> Option<&Error> {
        self.summary.refusal.as_ref()
    }

    /// What was given to [`with_new_address`](Self::with_new_address).
    pub fn new_address(&self) -> Option<NewAddress> {
        self.summary.new_address
    }

    /// How things stand, if it is [`settled`](Self::settled).
    pub fn outcome(&self) -> Option<&Outcome> {
        match &self.work {
            Work::Settled(outcome) => Some(outcome),
            Work::Change(_) => None,
        }
    }

    /// What `apply` would be given, unless it is settled.
    pub fn as_change(&self) -> Option<&C> {
        match &self.work {
            Work::Settled(_) => None,
            Work::Change(change) => Some(change),
        }
    }
}
