//! Load balancers. CloudStack has no such object: a Service is one public address, one rule per
//! port, and the firewall rules or ACL items that open those ports.
//!
//! `desired` reads the Service, `observe` reads the cloud, `plan` compares the two, and `write` has
//! what a plan is made of. `marks` says whose a resource is.

pub mod annotations;
mod desired;
mod inventory;
mod marks;
mod observe;
mod plan;
mod write;

use std::sync::Arc;

use ccm_core::{
    Address, Assignment, Error, Instance, LoadBalancers, Notice, Orphan, Plan, Protocol, Request,
    Result, Run, Service, Traits, async_trait,
};

use self::desired::Settings;
use self::marks::BaseName;
pub use self::observe::{Balancers, Memory};
use self::observe::{Observation, Subject};
use self::write::{Operation, Writer};
use crate::api::Rule;
use crate::instances::provider_id;

#[async_trait]
impl LoadBalancers for Balancers {
    type Observed = Observation;
    type Operation = Operation;

    async fn observe(&self, request: &Request<'_>) -> Result<Observation> {
        self.read(request).await
    }

    fn addresses(&self, _: &Request<'_>, observed: &Observation) -> Vec<Address> {
        observed.addresses.clone()
    }

    fn plan(
        &self,
        request: &Request<'_>,
        observed: Observation,
        assignment: &Assignment,
    ) -> Result<Plan<Operation>> {
        plan::plan(request, observed, assignment)
    }

    async fn execute(&self, operation: Operation, run: &mut Run) -> Result<()> {
        let Self { reader, inventory, memory, .. } = self;
        Writer { api: &reader.api, reader, inventory, memory, run }.execute(operation).await
    }

    async fn inventory(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        inventory::find(&self.reader, services).await
    }

    fn traits(&self) -> Traits {
        let health_check = |_: &_| ccm_core::HealthCheck::NodePort;
        Traits { is_foreign: provider_id::is_foreign, health_check, ..Traits::default() }
    }

    fn observed_members(&self, observed: &Observation) -> Option<Vec<(String, String)>> {
        let rules = match &observed.subject {
            Subject::Public(public) => &public.target.frontend.rules,
            Subject::Internal(internals) => &internals.present,
            Subject::Obstacle(_) | Subject::Remains(_) => return None,
        };
        let members = rules.iter().flat_map(|rule| &rule.members);
        Some(members.map(|it| (it.name.clone(), it.id.clone())).collect())
    }

    async fn live_member(&self, cluster_id: &str, _: &[Instance]) -> Result<Option<String>> {
        inventory::live_member(&self.reader, cluster_id).await
    }

    async fn probe(&self) -> Option<Result<()>> {
        Some(self.reader.api.probe::<Rule>().await)
    }

    fn forget(&self, service: &Service) {
        self.memory.forget(&BaseName::of(service));
    }
}

/// For `check -f`. The core reports source ranges that cannot be read.
pub fn check(service: &Service) -> Result<Vec<Notice>> {
    let mut settings = Settings::of(service, &service.source_ranges().unwrap_or_default(), &[]);
    if settings.is_internal {
        settings.make_internal();
    }
    let refusal = settings.refusals().reduce(Error::remedy);
    // A manifest does not tell what balances the Nodes' network, and others may take these ports.
    for it in service.spec.ports.iter().filter(|_| !settings.is_internal) {
        if it.protocol == Protocol::Udp || it.port == 8081 {
            let (port, protocol) = (it.port, it.protocol);
            let message = format!(
                "Port {port}/{protocol} is refused if the virtual router balances the Nodes' network"
            );
            settings.notices.push(Notice::warning("PortMayBeRefused", message));
        }
    }
    refusal.map_or(Ok(settings.notices), Err)
}
