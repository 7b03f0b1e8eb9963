//! The writes that a plan can have.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::routing::Routing;
use crate::api::partial::Partial;
use crate::api::wire::{Actions, LbConfig, Links};
use crate::api::{BalancerUpdate, NewBalancer};
use crate::load_balancer::targets::{Repair, Target};

/// How soon after a write Cattle is first asked how far it has come.
pub const CHECK_IN: Duration = Duration::from_millis(200);

pub enum Operation {
    CreateStack {
        observed_at: Instant,
    },
    /// With no `stack`, it goes into the one that the plan creates.
    CreateBalancer {
        stack: Option<String>,
        balancer: NewBalancer,
    },
    Repair(Repairs),
    /// With the URL of the balancer's action.
    SetLinks(Option<String>, Arc<Routing>),
    /// The new rules may name external services that the plan creates, so they are put in last.
    Update {
        link: Option<String>,
        update: BalancerUpdate,
        rules: Option<(Partial<LbConfig>, Arc<Routing>)>,
    },
    Activate(Actions),
    Delete {
        name: String,
        links: Links,
    },
    /// Deletes external services. Their use by `balancer` does not count.
    Sweep {
        balancer: String,
        ids: BTreeSet<String>,
    },
}

/// One kind of write to any number of external services.
pub struct Repairs {
    pub repair: Repair,
    pub targets: Vec<Target>,
    pub stack: String,
    pub cluster_id: String,
    pub observed_at: Instant,
}
