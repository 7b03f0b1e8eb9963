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
    Address, Assignment, Error, Instance, LoadBalancers, Node, Notice, Orphan, Plan, Request,
    Result, Run, Service, Store, Traits, async_trait,
};

use self::desired::Settings;
use self::marks::BaseName;
pub use self::observe::Memory;
use self::observe::{Observation, Observer, Reader};
use self::write::{Operation, Writer};
use crate::api::{Api, Rule, Version};
use crate::instances::Inventory;
use crate::instances::provider_id::Reference;

pub struct Balancers(Observer);

impl Balancers {
    pub fn new(
        api: Arc<Api>,
        version: Option<Version>,
        inventory: Arc<Inventory>,
        memory: Arc<Memory>,
        nodes: Store<Node>,
    ) -> Self {
        let reader = Reader::new(api, version);
        Self(Observer { reader, inventory, memory, nodes, unmatched: Default::default() })
    }
}

#[async_trait]
impl LoadBalancers for Balancers {
    type Observed = Observation;
    type Operation = Operation;

    async fn observe(&self, request: &Request<'_>) -> Result<Observation> {
        self.0.observe(request).await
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
        let Observer { reader, inventory, memory, .. } = &self.0;
        Writer { api: &reader.api, reader, inventory, memory, run }.execute(operation).await
    }

    async fn inventory(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        inventory::find(&self.0.reader, services).await
    }

    fn traits(&self) -> Traits {
        Traits { is_foreign: |id| Reference::parse(id) == Reference::Foreign, ..Traits::default() }
    }

    async fn live_member(&self, cluster_id: &str, _: &[Instance]) -> Result<Option<String>> {
        inventory::live_member(&self.0.reader, cluster_id).await
    }

    async fn probe(&self) -> Option<Result<()>> {
        Some(self.0.reader.api.probe::<Rule>().await)
    }

    fn forget(&self, service: &Service) {
        self.0.memory.forget(&BaseName::of(service));
    }
}

/// For `check -f`. The core reports source ranges that cannot be read.
pub fn check(service: &Service) -> Result<Vec<Notice>> {
    let mut settings = Settings::of(service, &service.source_ranges().unwrap_or_default(), &[]);
    if settings.is_internal {
        settings.make_internal();
    }
    let refusal = settings.refusals().reduce(Error::remedy);
    refusal.map_or(Ok(settings.notices), Err)
}
