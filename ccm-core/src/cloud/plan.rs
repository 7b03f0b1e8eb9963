//! A plan is data: steps that a person can read, and what the provider needs to carry them out.

use std::time::Duration;

use crate::{Error, Ingress};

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
    /// Nothing of it is left.
    Removed,
}

impl Outcome {
    /// An [`Outcome::Pending`].
    pub fn pending(check_in: Duration, why: impl Into<String>) -> Self {
        Self::Pending { check_in, why: why.into() }
    }
}

/// Something to tell the Service's owner that fails nothing. It becomes an event when it first
/// appears; a restart or a drift check that changes nothing does not repeat it.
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
        Self { is_warning: false, reason, message: message.into() }
    }

    /// A Warning event.
    pub fn warning(reason: &'static str, message: impl Into<String>) -> Self {
        Self { is_warning: true, reason, message: message.into() }
    }
}

#[derive(Debug)]
pub(crate) enum Action<C> {
    Settled(Outcome),
    Change(C),
}

/// What would bring the cloud in line with a Service.
#[derive(Debug)]
pub struct Plan<C> {
    pub(crate) action: Action<C>,
    pub(crate) steps: Vec<String>,
    pub(crate) notices: Vec<Notice>,
    pub(crate) refusal: Option<Error>,
}

impl<C> Plan<C> {
    /// Nothing to write: this is how things stand.
    pub fn settled(outcome: Outcome) -> Self {
        Self {
            action: Action::Settled(outcome),
            steps: Vec::new(),
            notices: Vec::new(),
            refusal: None,
        }
    }

    /// A change, with one line for each of its writes, such as `add rule 80/TCP`. A change with no
    /// steps is our own bookkeeping: it is applied, but raises no event and `plan` does not count it.
    pub fn change(change: C, steps: impl IntoIterator<Item = impl ToString>) -> Self {
        let steps = steps.into_iter().map(|step| step.to_string()).collect();
        Self { action: Action::Change(change), steps, notices: Vec::new(), refusal: None }
    }

    /// Adds things to tell the Service's owner.
    #[must_use]
    pub fn with_notices(mut self, notices: impl IntoIterator<Item = Notice>) -> Self {
        self.notices.extend(notices);
        self
    }

    /// Carries the plan out and then fails with `error`. It lets the load balancer of a Service
    /// with a bad setting keep following the Nodes.
    #[must_use]
    pub fn refusing(self, error: Error) -> Self {
        Self { refusal: Some(error), ..self }
    }

    /// The same plan around another change type.
    pub fn map<D>(self, convert: impl FnOnce(C) -> D) -> Plan<D> {
        let action = match self.action {
            Action::Settled(outcome) => Action::Settled(outcome),
            Action::Change(change) => Action::Change(convert(change)),
        };
        Plan { action, steps: self.steps, notices: self.notices, refusal: self.refusal }
    }
}
