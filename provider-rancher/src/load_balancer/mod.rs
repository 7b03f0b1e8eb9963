//! A Service's load balancer: an HAProxy service in Cattle, with one port rule per port and node.
//!
//! Rules point at external services, one per node, which all of a cluster's balancers share.
//! [`observe`] reads Cattle, [`plan`] is pure, and [`execute`] and [`sweep`] write.

mod balancers;
mod dropped_links;
mod execute;
mod inventory;
mod members;
mod moves;
mod names;
mod observe;
mod plan;
mod ranges;
mod shared_writes;
mod spec;
mod sweep;
mod targets;
mod usage;

use std::collections::BTreeSet;
use std::sync::Arc;

use ccm_core::{
    Address, Assignment, ErrorKind, Instance, LoadBalancers, Node, Orphan, Plan, Request, Result,
    Run, Service, Traits, async_trait,
};

pub use self::balancers::{Balancers, Shared};
pub use self::moves::follow_moves;
use self::observe::Observed;
use self::plan::operation::{CHECK_IN, Operation};
pub use self::spec::check;
use crate::instances::identity;

#[async_trait]
impl LoadBalancers for Balancers {
    type Observed = Observed;
    type Operation = Operation;

    async fn observe(&self, request: &Request<'_>) -> Result<Observed> {
        self.read(request).await
    }

    fn addresses(&self, _: &Request<'_>, observed: &Observed) -> Vec<Address> {
        Vec::from_iter(observed.address())
    }

    fn plan(
        &self,
        request: &Request<'_>,
        observed: Observed,
        assignment: &Assignment,
    ) -> Result<Plan<Operation>> {
        plan::plan(request, observed, &assignment.taken_ports, self.config.balancer_timeout)
    }

    async fn execute(&self, operation: Operation, run: &mut Run) -> Result<()> {
        match self.write(operation, run).await {
            // The plan rested on something which has changed, so another follows.
            Err(error) if error.kind() == ErrorKind::Conflict => {
                run.postpone(CHECK_IN, error.to_string())
            }
            outcome => return outcome,
        }
        self.shared.externals.invalidate();
        Ok(())
    }

    async fn inventory(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        self.find_orphans(services).await
    }

    fn traits(&self) -> Traits {
        let is_foreign = |id: &str| !id.is_empty() && matches!(identity::uuid(id), Ok(None));
        Traits { is_foreign, prepares_members: true, ..Traits::default() }
    }

    fn members(&self, _: &Service, nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>> {
        members::choose(nodes)
    }

    fn observed_members(&self, observed: &Observed) -> Option<Vec<(String, String)>> {
        let rules = observed.balancer.iter().flat_map(|it| &it.lb_config.port_rules);
        let ids = BTreeSet::from_iter(rules.map(|rule| &rule.service_id));
        let rows = observed.externals.iter().flat_map(|it| &it.rows);
        let members = rows.filter(|it| ids.contains(&it.id));
        Some(members.map(|it| (it.name.clone(), it.external_ip_addresses.join(","))).collect())
    }

    async fn live_member(&self, cluster_id: &str, machines: &[Instance]) -> Result<Option<String>> {
        self.find_live_member(cluster_id, machines).await
    }

    async fn probe(&self) -> Option<Result<()>> {
        Some(self.cattle.stack(names::STACK).await.map(drop))
    }
}
