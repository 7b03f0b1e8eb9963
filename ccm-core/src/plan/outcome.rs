//! Where a load balancer stands once a plan has run.

use std::time::Duration;

use crate::object::Ingress;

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
    /// Another plan has to follow. This earns no Warning.
    Pending {
        /// When to plan again. While plans have no writes, it doubles up to 12 s.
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

    /// Whether another plan has to follow.
    pub fn is_pending(&self) -> bool {
        matches!(self, Self::Pending { .. })
    }
}
