//! Network load balancers. This module observes; [`plan`] decides and [`apply`] writes.

mod annotations;
mod apply;
mod desired;
mod difference;
mod flavors;
mod health_check;
mod names;
mod plan;
mod remote_write;
mod targets;

use std::collections::HashSet;
use std::sync::Arc;

use ccm_core::{
    LoadBalancers, Node, Orphan, Outcome, Plan, Request, Result, Service, ServiceHandle, Snapshot,
    async_trait,
};
use tokio::time::Instant;

pub(crate) use self::annotations::ALL as ANNOTATIONS;
use self::desired::Desired;
use self::plan::{Change, Observed};
pub(crate) use self::remote_write::RemoteWrite;
use crate::api::Nlb;
use crate::api::wire::{Credential, LoadBalancer, Target};
use crate::config::Config;
use crate::instances::{Listing, Servers};

pub(crate) struct Balancers {
    api: Arc<Nlb>,
    servers: Servers,
    config: Arc<Config>,
    remote_write: Option<RemoteWrite>,
    credentials: Snapshot<Vec<Credential>>,
}

impl Balancers {
    pub fn new(
        api: Arc<Nlb>,
        servers: Servers,
        config: Arc<Config>,
        remote_write: Option<RemoteWrite>,
    ) -> Self {
        Self { api, servers, config, remote_write, credentials: Snapshot::default() }
    }

    /// One read, unless credentials play a part.
    async fn observe(&self, request: &Request<'_>) -> Result<Observed> {
        let metadata = &request.service.metadata;
        let name = names::load_balancer(&metadata.uid, &metadata.name);
        let balancer = self.api.load_balancer(&name).await?;
        let ships_metrics =
            |it: &LoadBalancer| !it.options.observability.metrics.credentials_ref.is_empty();
        let may_have_credentials = self.remote_write.is_some()
            || balancer.as_ref().is_some_and(ships_metrics)
            || annotations::STORED_LOGIN.get(metadata).is_some();
        let mut credentials = Vec::new();
        if may_have_credentials && balancer.as_ref().is_none_or(|it| !it.is_terminating()) {
            let all = self.all_credentials(request.since).await?;
            credentials.extend(all.iter().filter(|it| it.display_name == name).cloned());
        }
        Ok(Observed { name, balancer, credentials })
    }

    /// With remote write off, a service account needs no right to credentials.
    async fn all_credentials(&self, since: Instant) -> Result<Arc<Vec<Credential>>> {
        match self.credentials.since(since, self.api.credentials()).await {
            Err(error) if error.status() == Some(403) && self.remote_write.is_none() => {
                tracing::debug!("leaving credentials as they are: {error}");
                Ok(Arc::default())
            }
            listing => listing,
        }
    }

    /// A node with several addresses is reached on the load balancer's own network, unless the
    /// operator has named the network that comes first.
    async fn targets(&self, request: &Request<'_>) -> Result<Vec<Target>> {
        let has_choice = |node: &&Arc<Node>| {
            targets::internal_ips(node).filter(|ip| ip.is_ipv4()).nth(1).is_some()
        };
        let undecided = || request.members.iter().filter(has_choice);
        let knows_all = |listing: &Arc<Listing>| {
            let is_known = |ip| listing.on_target_network.contains(&ip);
            undecided().all(|node| targets::internal_ips(node).any(is_known))
        };
        let listing = if self.config.default_network.is_some() || undecided().next().is_none() {
            Arc::default()
        } else if let Some(listing) = self.servers.latest().filter(knows_all) {
            listing
        } else {
            match self.servers.listing(request.since).await {
                // A controller that runs only for Services needs no right to servers.
                Err(error) if error.status() == Some(403) => Arc::default(),
                listing => listing?,
            }
        };
        Ok(targets::select(request.members, &listing.on_target_network))
    }
}

#[async_trait]
impl LoadBalancers for Balancers {
    type Change = Change;

    async fn plan_ensure(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        let observed = self.observe(request).await?;
        let targets = self.targets(request).await?;
        let desired = Desired::new(request.service, &self.config);
        plan::ensure(request.service, desired, targets, self.remote_write.as_ref(), observed)
    }

    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        let observed = self.observe(request).await?;
        if observed.balancer.is_none() {
            self.api.confirm_endpoint().await?;
        }
        plan::delete(request.service, observed)
    }

    async fn apply(&self, service: &mut ServiceHandle, change: Change) -> Result<Outcome> {
        apply::apply(&self.api, self.remote_write.as_ref(), service, change).await
    }

    async fn orphans(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        let uids: HashSet<_> = services.iter().map(|it| it.metadata.uid.as_str()).collect();
        let is_stray = |name: &str| names::service_uid(name).is_some_and(|uid| !uids.contains(uid));
        let balancers = self.api.load_balancer_names().await?;
        let balancers = balancers.iter().filter(|name| is_stray(name));
        let credentials = self.all_credentials(Instant::now()).await?;
        let credentials = credentials.iter().filter(|it| is_stray(&it.display_name));
        let resources = balancers.map(|name| format!("load balancer {name}")).chain(
            credentials
                .map(|it| format!("credential {} ({})", it.display_name, it.credentials_ref)),
        );
        let doubt = "the name tells no cluster, so another one in this project may own it";
        Ok(resources.map(|resource| Orphan::uncertain(resource, doubt)).collect())
    }

    fn members(&self, service: &Service, nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>> {
        targets::members(service, nodes)
    }
}
