//! What is left in Cattle with no Service.

use std::collections::HashSet;
use std::sync::Arc;

use ccm_core::{Instance, Locked, Orphan, Result, Service};
use tokio::time::Instant;

use super::balancers::Balancers;
use super::{names, targets};
use crate::api::wire::{External, Metadata, Resource};

impl Balancers {
    pub(super) async fn find_orphans(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        let now = Instant::now();
        let (stack, externals) =
            tokio::try_join!(self.cattle.stack(names::STACK), self.externals(now))?;
        self.survey(now, &externals).await?;
        let wanted: HashSet<String> = services.iter().map(|it| names::balancer(it)).collect();
        let usage = self.shared.usage.locked();

        let mut abandoned = Vec::from_iter(usage.balancers().map(|(_, it)| it));
        abandoned.retain(|it| names::is_balancer(&it.name) && !wanted.contains(&it.name));
        abandoned.sort_by_key(|it| &it.name);
        let abandoned = abandoned
            .iter()
            .map(|it| orphan(format!("balancer {}", it.name), &it.name, &it.metadata));

        let is_unused = |external: &&Arc<External>| {
            stack.as_ref().is_some_and(|stack| stack.id == external.stack_id)
                && external.is_live()
                && stands_for_a_node(external)
                && usage.users(&external.id).next().is_none()
        };
        let unused = externals.rows.iter().filter(is_unused).map(|it| {
            orphan(format!("external service {} ({})", it.name, it.id), &it.id, &it.metadata)
        });
        Ok(abandoned.chain(unused).collect())
    }

    /// A host at the address of an external service that this cluster made or that its balancers use.
    pub(super) async fn find_live_member(
        &self,
        cluster_id: &str,
        machines: &[Instance],
    ) -> Result<Option<String>> {
        let now = Instant::now();
        let externals = self.externals(now).await?;
        self.survey(now, &externals).await?;
        let usage = self.shared.usage.locked();
        let is_its = |it: &&Arc<External>| {
            let is_used = || usage.users(&it.id).any(|user| user.metadata.is_of(cluster_id));
            it.is_live() && (it.metadata.is_of(cluster_id) || is_used())
        };
        let addresses =
            externals.rows.iter().filter(is_its).flat_map(|it| &it.external_ip_addresses);
        let mut addresses = addresses.filter_map(|address| address.parse().ok());
        let machine = addresses.find_map(|ip| machines.iter().find(|it| it.has_address(ip)));
        Ok(machine.map(|machine| machine.name.clone()))
    }
}

fn orphan(resource: String, name: &str, metadata: &Metadata) -> Orphan {
    let orphan = match &metadata.cluster_id {
        Some(id) => Orphan::marked(resource, id),
        None => Orphan::uncertain(resource, "it carries no cluster ID"),
    };
    orphan.in_cluster(metadata.cluster_name.as_deref().unwrap_or_default()).called(name)
}

/// Whether it has the shape that this provider or the Go one gives a node's external service.
fn stands_for_a_node(external: &External) -> bool {
    let is_bare = external.hostname.is_empty() && external.description.is_empty();
    targets::described_node(external).is_some()
        || (is_bare && external.external_ip_addresses.len() == 1)
}
