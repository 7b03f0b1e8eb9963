//! Acme's load balancers. They carry TCP, and let everyone in.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ccm_core::tokio::time::Instant;
use ccm_core::{
    Address, Assignment, Desired, Effect, Error, Goal, Ingress, Link, LoadBalancers, Node,
    NodeAddress, Orphan, Outcome, Plan, Protocol, Request, Result, Run, Service, Step, Write,
    async_trait,
};

use super::api::{Api, Balancer, Spec};

/// Each names its load balancer.
pub enum Operation {
    Put(String, Spec),
    Delete(String),
}

#[async_trait]
impl LoadBalancers for Api {
    type Observed = Option<Balancer>;
    type Operation = Operation;

    async fn observe(&self, request: &Request<'_>) -> Result<Option<Balancer>> {
        Ok(self.balancers(request.since).await?.get(&name(request.goal)).cloned())
    }

    fn addresses(&self, _: &Request<'_>, found: &Option<Balancer>) -> Vec<Address> {
        found.iter().map(|balancer| Address::new(&balancer.address, Link::Own, None)).collect()
    }

    fn plan(
        &self,
        request: &Request<'_>,
        found: Option<Balancer>,
        _: &Assignment,
    ) -> Result<Plan<Operation>> {
        let Goal::Serve(desired) = request.goal else {
            let step = Step::delete(resource(request.goal), "delete the load balancer");
            let delete = Write::new(Effect::Releases, step, Operation::Delete(name(request.goal)));
            return Ok(Plan::new(Outcome::Removed).then(found.map(|_| delete)));
        };
        let plan = match found {
            Some(found) => update(request, desired, found),
            None => create(request, desired),
        };
        let has_other_protocol =
            desired.service.spec.ports.iter().any(|port| port.protocol != Protocol::Tcp);
        let not_tcp = has_other_protocol.then(|| Error::invalid("Acme carries only TCP"));
        Ok(plan.refusing(not_tcp).refusing(unenforced_restriction(desired)))
    }

    async fn execute(&self, operation: Operation, run: &mut Run) -> Result<()> {
        match operation {
            Operation::Put(name, spec) => {
                let stored = self.put_balancer(&name, &spec).await?;
                run.report(Outcome::Ready(vec![Ingress::ip(stored.address)]));
                Ok(())
            }
            Operation::Delete(name) => self.delete_balancer(&name).await,
        }
    }

    async fn inventory(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        let live = BTreeSet::from_iter(services.iter().map(|it| it.default_load_balancer_name()));
        let listing = self.balancers(Instant::now()).await?;
        let orphans = listing.iter().filter(|(name, _)| !live.contains(*name));
        Ok(orphans.map(|(name, it)| Orphan::marked(name, &it.spec.cluster).called(name)).collect())
    }

    async fn probe(&self) -> Option<Result<()>> {
        Some(self.balancers(Instant::now()).await.map(drop))
    }
}

/// The core holds this plan back if the Service is refused.
fn create(request: &Request<'_>, desired: &Desired) -> Plan<Operation> {
    let step = Step::create(resource(request.goal), "create the load balancer");
    let put = Operation::Put(name(request.goal), spec(request, desired));
    let outcome = Outcome::pending(Duration::from_secs(1), "Acme is choosing an address");
    Plan::new(outcome).then([Write::new(Effect::Acquires, step, put)])
}

fn update(request: &Request<'_>, desired: &Desired, found: Balancer) -> Plan<Operation> {
    let (mut wanted, mut changes) = (spec(request, desired), Vec::new());
    let is_open = |&(port, _): &(u16, u16)| found.spec.ports.iter().any(|it| it.0 == port);
    // No port opens while a restriction is not enforced. The members still follow the Nodes.
    if unenforced_restriction(desired).is_some() {
        wanted.ports.retain(is_open);
    }
    if found.spec.ports != wanted.ports {
        changes.push(format!("set the ports to {:?}", wanted.ports));
    }
    if found.spec.backends != wanted.backends {
        changes.push(format!("set {} backends", wanted.backends.len()));
    }
    if request.marks_existing && found.spec.cluster != wanted.cluster {
        changes.push("mark it with the cluster's ID".to_owned());
    }
    let effect = if wanted.ports.iter().all(is_open) { Effect::Other } else { Effect::Opens };
    let step = Step::update(resource(request.goal), changes.join(", and "));
    let put = Write::new(effect, step, Operation::Put(name(request.goal), wanted));
    let ingress = vec![Ingress::ip(found.address)];
    Plan::new(Outcome::Ready(ingress.clone()))
        .serving_at(ingress)
        .then((!changes.is_empty()).then_some(put))
}

/// It leaves out the ports that Acme cannot carry.
fn spec(request: &Request<'_>, desired: &Desired) -> Spec {
    let ports = desired.service.spec.ports.iter().filter(|port| port.protocol == Protocol::Tcp);
    let address = |node: &Arc<Node>| node.status.addresses.iter().find_map(NodeAddress::ip);
    Spec {
        cluster: request.cluster_id.to_owned(),
        ports: ports.map(|port| (port.port, port.node_port)).collect(),
        backends: desired.members.iter().filter_map(address).map(|ip| ip.to_string()).collect(),
    }
}

fn unenforced_restriction(desired: &Desired) -> Option<Error> {
    let restricts = desired.source_ranges.iter().flatten().any(|range| range.prefix_len() > 0);
    let refusal = || Error::invalid("Acme cannot enforce source ranges").remedy("remove them");
    desired.unread_restriction.clone().or(restricts.then(refusal))
}

fn name(goal: Goal<'_>) -> String {
    match goal {
        Goal::Serve(desired) => desired.service.default_load_balancer_name(),
        Goal::Delete(service) => service.default_load_balancer_name(),
        Goal::Discard(orphan) => orphan.id.clone(),
    }
}

fn resource(goal: Goal<'_>) -> String {
    format!("load balancer {}", name(goal))
}
