//! The writes that a plan can have.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::routing::Routing;
use crate::api::Fields;
use crate::api::partial::Partial;
use crate::api::wire::{LbConfig, Links};
use crate::load_balancer::targets::{Repair, Target};

/// How soon after a write Cattle is first asked how far it has come.
pub const CHECK_IN: Duration = Duration::from_millis(200);

pub enum Operation {
    /// With the time at which the stack was seen to be missing.
    CreateStack(Instant),
    /// The stack's ID and the balancer. With no ID, it goes into the stack that the plan creates.
    CreateBalancer(Option<String>, Value),
    Repair(Repairs),
    /// `action` is the URL of the balancer's action, and `dropped` has the links that are to go.
    SetLinks {
        balancer: String,
        action: Option<String>,
        routing: Routing,
        dropped: BTreeSet<String>,
    },
    /// The new rules may name external services that the plan creates, so they are put in last.
    /// Beside them is the custom `haproxy.cfg`, if that changes.
    Update(Links, Fields, Option<(Partial<LbConfig>, Routing, Option<String>)>),
    /// With the URL of the balancer's action.
    Activate(Option<String>),
    /// Deletes the balancer of this name.
    Delete(String, Links),
    /// Deletes the external services with these IDs. Their use by the named balancer does not count.
    Sweep(String, BTreeSet<String>),
}

/// One kind of write to any number of external services.
pub struct Repairs {
    pub repair: Repair,
    pub targets: Vec<Target>,
    pub stack: String,
    pub cluster_id: String,
    pub observed_at: Instant,
}
