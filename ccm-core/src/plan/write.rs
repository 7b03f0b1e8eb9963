//! One write of a plan, as data.

use super::step::Step;

/// What a write can cost. The core picks its guards by this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effect {
    /// It gives the Service an address because the cloud shows none of the Service's. If the
    /// status has an address, the write waits for `--address-change-delay`.
    Acquires,
    /// It gives the Service the address that its owner asked for.
    Moves,
    /// It lets in traffic that was kept out: a new load balancer, a new port or a wider range.
    Opens,
    /// It gives an address back to the cloud.
    Releases,
    /// None of those. It changes members, marks or settings, closes a port or narrows a range.
    Other,
}

impl Effect {
    pub(crate) fn gives_address(self) -> bool {
        matches!(self, Self::Acquires | Self::Moves)
    }

    pub(crate) fn lets_traffic_in(self) -> bool {
        self.gives_address() || self == Self::Opens
    }
}

/// One write: what the provider needs in order to make it, and what the core must know of it.
#[derive(Debug)]
#[must_use]
pub struct Write<O> {
    /// What [`execute`](crate::LoadBalancers::execute) is given.
    pub operation: O,
    /// What it can cost.
    pub effect: Effect,
    /// What `plan` prints for it, unless it is bookkeeping.
    pub step: Option<Step>,
    /// What the cloud locks for it.
    pub lock: Option<String>,
    /// Whether it is made even if the goal has changed since the write before it.
    pub is_finishing: bool,
}

impl<O> Write<O> {
    /// A write that people see as `step`.
    pub fn new(effect: Effect, step: Step, operation: O) -> Self {
        Self { operation, effect, step: Some(step), lock: None, is_finishing: false }
    }

    /// A note on the Service, or a read that checks an earlier write. It raises no event, and
    /// `plan` does not count it.
    pub fn bookkeeping(operation: O) -> Self {
        Self { operation, effect: Effect::Other, step: None, lock: None, is_finishing: false }
    }

    /// Names what the cloud locks for it, such as `address 192.0.2.1`. Of all Services' writes with
    /// one lock, the executor sends one at a time.
    pub fn locking(self, lock: impl Into<String>) -> Self {
        Self { lock: Some(lock.into()), ..self }
    }

    /// Says that it finishes the write before it, as a tag does for what cannot be created with
    /// one. A change of the goal does not come between the two.
    pub fn finishing(self) -> Self {
        Self { is_finishing: true, ..self }
    }
}
