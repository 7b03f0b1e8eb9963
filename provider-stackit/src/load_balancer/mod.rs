//! Network load balancers. This module observes; [`plan`] decides and [`apply`] writes.

pub(crate) mod annotations;
mod apply;
mod change;
mod desired;
mod difference;
mod flavors;
mod health_check;
mod labels;
mod names;
mod orphans;
mod plan;
mod public_ip;
mod remote_write;
mod status;
mod targets;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use ccm_core::{
    Instance, LoadBalancers, Locked, Node, Notice, Orphan, Outcome, Plan, Request, Result, Service,
    ServiceHandle, Snapshot, async_trait,
};
use tokio::time::Instant;

use self::annotations::NAMED_ADDRESS;
use self::change::Change;
use self::desired::Desired;
use self::labels::Mark;
use self::plan::Observed;
use self::public_ip::{PublicIps, is_involved, is_static};
pub(crate) use self::remote_write::RemoteWrite;
use crate::api::wire::{Credential, LoadBalancer, PublicIp, Summary, Target};
use crate::api::{Iaas, Nlb};
use crate::config::Config;
use crate::instances::{Listing, Servers};

pub(crate) struct Balancers {
    api: Arc<Nlb>,
    iaas: Arc<Iaas>,
    servers: Servers,
    config: Arc<Config>,
    remote_write: Result<Option<RemoteWrite>>,
    balancers: Snapshot<Vec<Summary>>,
    credentials: Snapshot<Vec<Credential>>,
    /// Those of a routine check by name, each until its Service has taken it.
    listed: Snapshot<Mutex<HashMap<String, LoadBalancer>>>,
    public_ips: Snapshot<Vec<PublicIp>>,
}

impl Balancers {
    pub fn new(
        api: Arc<Nlb>,
        iaas: Arc<Iaas>,
        servers: Servers,
        config: Arc<Config>,
        remote_write: Result<Option<RemoteWrite>>,
    ) -> Self {
        let (balancers, credentials, listed, public_ips) = Default::default();
        Self {
            api,
            iaas,
            servers,
            config,
            remote_write,
            balancers,
            credentials,
            listed,
            public_ips,
        }
    }

    /// While this fails, load balancers only follow the Nodes and are deleted.
    pub fn check_settings(&self) -> Result<()> {
        self.config.check_load_balancer_settings()?;
        self.remote_write.as_ref().map(drop).map_err(Clone::clone)
    }

    fn remote_write(&self) -> Option<&RemoteWrite> {
        self.remote_write.as_ref().ok()?.as_ref()
    }

    /// One read, unless credentials play a part.
    async fn observe(&self, request: &Request<'_>) -> Result<Observed> {
        let metadata = &request.service.metadata;
        let name = names::load_balancer(&metadata.uid, &metadata.name);
        let list = async {
            let all = self.api.whole_load_balancers().await?.into_iter();
            Ok(Mutex::new(all.map(|it| (it.name.clone(), it)).collect()))
        };
        let listed = match request.is_routine {
            true => self.listed.since(request.since, list).await?.locked().remove(&name),
            false => None,
        };
        let balancer =
            if listed.is_some() { listed } else { self.api.load_balancer(&name).await? };
        let ships_metrics =
            |it: &LoadBalancer| !it.options.observability.metrics.credentials_ref.is_empty();
        let may_have_credentials = self.remote_write().is_some()
            || balancer.as_ref().is_some_and(ships_metrics)
            || annotations::STORED_LOGIN.get(metadata).is_some();
        let mut credentials = Ok(Vec::new());
        if may_have_credentials && balancer.as_ref().is_none_or(|it| !it.is_terminating()) {
            let all = self.all_credentials(request.since).await?;
            let is_own = |it: &&Credential| it.display_name == name;
            credentials = all.map(|all| all.iter().filter(is_own).cloned().collect());
        }
        Ok(Observed { name, balancer, credentials })
    }

    /// A 404 may be a gateway's. So before it costs an address or a finalizer, a listing has to agree.
    /// Returns what to wait for if it does not.
    async fn doubt_absence(&self, observed: &Observed) -> Result<Option<Plan<Change>>> {
        if observed.balancer.is_some() {
            return Ok(None);
        }
        let is_listed = match self.all_balancers().await {
            // The Go controller needs no right to list. A refusal shows that the path exists.
            Err(error) if error.status() == Some(403) => false,
            listing => listing?.iter().any(|it| it.name == observed.name),
        };
        let why = "STACKIT lists the load balancer, but responds with 404 when it is read";
        Ok(is_listed.then(|| Plan::settled(status::waiting(why))))
    }

    async fn all_balancers(&self) -> Result<Arc<Vec<Summary>>> {
        self.balancers.since(Instant::now(), self.api.load_balancers()).await
    }

    /// With remote write off, a service account needs no right to credentials. That refusal is the
    /// inner error.
    async fn all_credentials(&self, since: Instant) -> Result<Result<Arc<Vec<Credential>>>> {
        match self.credentials.since(since, self.api.credentials()).await {
            Err(error) if error.status() == Some(403) && self.remote_write().is_none() => {
                tracing::debug!("leaving credentials as they are: {error}");
                Ok(Err(error))
            }
            listing => listing.map(Ok),
        }
    }

    /// The Go controller needs no right to them, so a refusal counts as none unless `is_needed`.
    async fn all_public_ips(&self, since: Instant, is_needed: bool) -> Result<Arc<Vec<PublicIp>>> {
        match self.public_ips.since(since, self.iaas.public_ips()).await {
            Err(error) if error.status() == Some(403) && !is_needed => Ok(Arc::default()),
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
        } else if let Err(error) = &self.config.network_id {
            return Err(error.clone());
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
        let (service, observed) = (request.service, self.observe(request).await?);
        // With no address to lose, a create is its own proof: a duplicate is refused.
        if !service.ingress().is_empty()
            && let Some(wait) = self.doubt_absence(&observed).await?
        {
            return Ok(wait);
        }
        let targets = self.targets(request).await?;
        let desired = self.check_settings();
        let desired =
            desired.and_then(|()| Desired::new(service, &self.config, observed.balancer.as_ref()));
        let is_involved = is_involved(service, request.address);
        // A static address that no annotation explains may be a named one, and so may one that is asked for.
        let may_be_named = desired.as_ref().is_ok_and(|it| {
            is_static(&it.balancer) != observed.balancer.as_ref().is_some_and(is_static)
        });
        let listing = match is_involved || may_be_named {
            true => self.all_public_ips(request.since, is_involved).await,
            false => Ok(Arc::default()),
        };
        let (desired, all) = (listing.clone().and(desired), listing.unwrap_or_default());
        let ips = PublicIps { service, claim: request.address, all: &all };
        plan::ensure(ips, desired, targets, Mark::of(request), self.remote_write(), observed)
    }

    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        let (service, observed) = (request.service, self.observe(request).await?);
        if let Some(wait) = self.doubt_absence(&observed).await? {
            return Ok(wait);
        }
        // The load balancer goes in any case, but the finalizer waits until its address can be read.
        let is_left = observed.balancer.is_none() && NAMED_ADDRESS.get(&service.metadata).is_some();
        let all = match is_involved(service, request.address)
            || observed.balancer.as_ref().is_some_and(is_static)
        {
            true if is_left => {
                let listing = self.all_public_ips(request.since, true).await;
                listing.map_err(|error| plan::may_leak(error, "a public IP", &NAMED_ADDRESS))?
            }
            true => self.all_public_ips(request.since, false).await?,
            false => Arc::default(),
        };
        let ips = PublicIps { service, claim: request.address, all: &all };
        plan::delete(ips, Mark::of(request), observed)
    }

    async fn apply(&self, service: &mut ServiceHandle, change: Change) -> Result<Outcome> {
        apply::apply(&self.api, &self.iaas, self.remote_write(), service, change).await
    }

    async fn live_member(&self, cluster_id: &str, machines: &[Instance]) -> Result<Option<String>> {
        Ok(orphans::live_member(&self.api.whole_load_balancers().await?, cluster_id, machines))
    }

    async fn orphans(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        let (now, balancers) = (Instant::now(), self.all_balancers().await?);
        let (credentials, ips) = (
            self.all_credentials(now).await?.unwrap_or_default(),
            self.all_public_ips(now, false).await?,
        );
        Ok(orphans::find(services, &balancers, &credentials, &ips))
    }

    /// The settings count, so that a reload which breaks them is refused.
    async fn probe(&self) -> Option<Result<()>> {
        Some(self.api.probe().await.and_then(|()| self.check_settings()))
    }

    fn lists_for_routine(&self) -> bool {
        true
    }

    /// What STACKIT's specification says of a pool. There are reports of 1,000.
    fn max_members(&self) -> Option<usize> {
        Some(250)
    }

    fn members(&self, service: &Service, nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>> {
        targets::members(service, nodes)
    }
}

/// For `check -f`.
pub(crate) fn check(service: &Service) -> Result<Vec<Notice>> {
    let Desired { objection, notices, .. } = Desired::new(service, &Config::placeholder()?, None)?;
    objection.map_or(Ok(notices), Err)
}
