//! A Service's load balancer: an HAProxy service in Cattle, with one port rule per port and node.
//!
//! Rules point at external services, one per node, which all of a cluster's balancers share.
//! [`observe`] reads Cattle, [`plan`] and [`targets`] are pure, and [`apply`] and [`sweep`] write.

mod apply;
mod balancers;
mod change;
mod desired;
mod members;
mod moves;
mod names;
mod observe;
mod orphans;
mod plan;
mod round;
mod sweep;
mod targets;
mod usage;
mod waits;

use std::sync::Arc;

use async_trait::async_trait;
use ccm_core::{
    Instance, LoadBalancers, Node, Notice, Orphan, Outcome, Plan, Request, Result, Service,
    ServiceHandle,
};

pub use self::balancers::{Balancers, Shared};
use self::change::Change;
pub use self::moves::follow_moves;

#[async_trait]
impl LoadBalancers for Balancers {
    type Change = Change;

    async fn plan_ensure(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        self.observe(request).await
    }

    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        self.observe_deletion(request).await
    }

    async fn apply(&self, service: &mut ServiceHandle, change: Change) -> Result<Outcome> {
        self.carry_out(service.service(), change).await
    }

    async fn live_member(&self, cluster_id: &str, machines: &[Instance]) -> Result<Option<String>> {
        self.find_live_member(cluster_id, machines).await
    }

    async fn orphans(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        self.find_orphans(services).await
    }

    async fn probe(&self) -> Option<Result<()>> {
        Some(self.cattle.stack(names::STACK).await.map(drop))
    }

    fn lists_for_routine(&self) -> bool {
        true
    }

    fn members(&self, _: &Service, nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>> {
        members::choose(nodes)
    }
}

/// For `check -f`.
pub fn check(service: &Service) -> Result<Vec<Notice>> {
    desired::ports(service).map(|_| Vec::new())
}
