//! Network load balancers. This module observes, [`plan`] and [`deletion`] decide, and [`execute`]
//! writes.

pub(crate) mod annotations;
mod deletion;
mod desired;
mod difference;
mod execute;
mod flavors;
mod health_check;
mod labels;
mod names;
mod observed;
mod operation;
mod orphans;
mod plan;
mod public_ip;
mod remote_write;
mod status;
mod targets;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use ccm_core::{
    Address, Assignment, Goal, Instance, LoadBalancers, Locked, Node, Notice, Orphan, Plan, Read,
    Request, Result, Run, Service, Snapshot, Traits, async_trait,
};
use tokio::time::Instant;

use self::annotations::STORED_LOGIN;
use self::desired::Wanted;
use self::execute::Project;
use self::observed::Observed;
use self::operation::Operation;
use self::plan::Serving;
pub(crate) use self::remote_write::RemoteWrite;
use crate::api::wire::{Credential, LoadBalancer, PublicIp, Summary, Target};
use crate::api::{Iaas, Nlb};
use crate::config::Config;
use crate::instances::{Listing, Servers, provider_id};

pub(crate) struct Balancers {
    project: Project,
    servers: Servers,
    config: Arc<Config>,
    balancers: Snapshot<Vec<Summary>>,
    credentials: Snapshot<Vec<Credential>>,
    /// Those of a routine check by name, each until its Service has taken it.
    listed: Snapshot<Mutex<HashMap<String, LoadBalancer>>>,
    public_ips: Snapshot<Vec<PublicIp>>,
}

impl Balancers {
    pub fn new(
        nlb: Arc<Nlb>,
        iaas: Arc<Iaas>,
        servers: Servers,
        config: Arc<Config>,
        remote_write: Result<Option<RemoteWrite>>,
    ) -> Self {
        let (balancers, credentials, listed, public_ips, barred) = Default::default();
        let project = Project { nlb, iaas, remote_write, barred };
        Self { project, servers, config, balancers, credentials, listed, public_ips }
    }

    /// While this fails, no load balancer is created.
    pub fn check_settings(&self) -> Result<()> {
        self.config.check_load_balancer_settings()?;
        self.project.remote_write.as_ref().map(drop).map_err(Clone::clone)
    }

    fn ships_metrics(&self) -> bool {
        matches!(self.project.remote_write, Ok(Some(_)))
    }

    async fn balancer(&self, request: &Request<'_>, name: &str) -> Result<Option<LoadBalancer>> {
        let list = async {
            let all = self.project.nlb.whole_load_balancers().await?.into_iter();
            Ok(Mutex::new(all.map(|it| (it.name.clone(), it)).collect()))
        };
        let listed = match request.read {
            Read::Routine => self.listed.since(request.since, list).await?.locked().remove(name),
            _ => None,
        };
        if listed.is_some() { Ok(listed) } else { self.project.nlb.load_balancer(name).await }
    }

    /// `None` if we may not list. The Go controller needs no right to, and a 403 shows that the
    /// path exists.
    async fn is_listed(&self, name: &str) -> Result<Option<bool>> {
        match self.all_balancers().await {
            Err(error) if error.is_forbidden() => Ok(None),
            listing => Ok(Some(listing?.iter().any(|it| it.name == name))),
        }
    }

    async fn all_balancers(&self) -> Result<Arc<Vec<Summary>>> {
        self.balancers.since(Instant::now(), self.project.nlb.load_balancers()).await
    }

    /// With remote write off, a service account needs no right to credentials. That 403 is the
    /// inner error.
    async fn all_credentials(&self, since: Instant) -> Result<Result<Arc<Vec<Credential>>>> {
        match self.credentials.since(since, self.project.nlb.credentials()).await {
            Err(error) if error.is_forbidden() && !self.ships_metrics() => Ok(Err(error)),
            listing => listing.map(Ok),
        }
    }

    /// They are listed only if the load balancer may have one.
    async fn credentials(
        &self,
        request: &Request<'_>,
        name: &str,
        present: Option<&LoadBalancer>,
    ) -> Result<Result<Vec<Credential>>> {
        let may_have_one = self.ships_metrics()
            || present
                .is_some_and(|it| !it.options.observability.metrics.credentials_ref.is_empty())
            || request.goal.service().is_none_or(|it| STORED_LOGIN.get(&it.metadata).is_some());
        if !may_have_one || present.is_some_and(LoadBalancer::is_terminating) {
            return Ok(Ok(Vec::new()));
        }
        let all = self.all_credentials(request.since).await?;
        Ok(all.map(|all| all.iter().filter(|it| it.display_name == name).cloned().collect()))
    }

    async fn all_public_ips(&self, since: Instant) -> Result<Arc<Vec<PublicIp>>> {
        self.public_ips.since(since, self.project.iaas.public_ips()).await
    }

    /// They are listed only if one may be named: the Service says so, it asks for a new one by
    /// number, or it has a static one that it does not ask for.
    async fn public_ips(
        &self,
        request: &Request<'_>,
        name: &str,
        present: Option<&LoadBalancer>,
        requested: &str,
    ) -> Result<Vec<PublicIp>> {
        let held = present.filter(|it| it.is_static()).map_or("", |it| &it.external_address);
        let is_orphan = request.goal.service().is_none();
        if !public_ip::are_needed(request) && held.is_empty() == requested.is_empty() && !is_orphan
        {
            return Ok(Vec::new());
        }
        let matters = |it: &&PublicIp| {
            it.ip == held || it.ip == requested || public_ip::link(request, name, it).is_some()
        };
        Ok(self.all_public_ips(request.since).await?.iter().filter(matters).cloned().collect())
    }

    /// A node with several addresses is reached on the load balancer's own network, unless the
    /// operator has named the network that comes first.
    async fn targets(&self, members: &[Arc<Node>], since: Instant) -> Result<Vec<Target>> {
        let has_choice = |node: &&Arc<Node>| {
            targets::internal_ips(node).filter(|ip| ip.is_ipv4()).nth(1).is_some()
        };
        let undecided = || members.iter().filter(has_choice);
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
            match self.servers.listing(since).await {
                // A controller that runs only for Services needs no right to servers.
                Err(error) if error.is_forbidden() => Arc::default(),
                listing => listing?,
            }
        };
        Ok(targets::select(members, &listing.on_target_network))
    }
}

#[async_trait]
impl LoadBalancers for Balancers {
    /// With what the Service asks for, unless the goal is a deletion.
    type Observed = (Observed, Option<Wanted>);
    type Operation = Operation;

    /// One read, unless credentials or a static address play a part.
    async fn observe(&self, request: &Request<'_>) -> Result<Self::Observed> {
        let (desired, is_direct) = (request.goal.desired(), request.read == Read::Direct);
        let name = match request.goal {
            Goal::Serve(desired) => name_for(&desired.service),
            Goal::Delete(service) => name_for(service),
            Goal::Discard(orphan) => orphan.id.clone(),
        };
        // A 404 may be a gateway's, so a listing has to agree before it costs anything. A deletion
        // that is being confirmed has had its 404 already.
        let is_address = matches!(request.goal, Goal::Discard(orphan) if orphan.named.is_some());
        let mut is_listed = match desired {
            _ if is_address => Some(false),
            None if is_direct => self.is_listed(&name).await?,
            _ => None,
        };
        let balancer = match is_listed {
            Some(false) => None,
            _ => self.balancer(request, &name).await?,
        };
        let present = balancer.as_ref();
        let wanted = desired
            .map(|it| Wanted::new(&it.service, it.source_ranges.as_deref(), &self.config, present));
        let credentials = self.credentials(request, &name, present).await?;
        let public_ips = self.public_ips(request, &name, present, requested(&wanted)).await;
        // A deletion goes on under the Go controller's role, which has no right to public IPs.
        if let (None, Err(error)) = (desired, &public_ips)
            && (is_address || !error.is_forbidden())
        {
            return Err(error.clone());
        }
        let has_remains =
            credentials.iter().flatten().count() + public_ips.iter().flatten().count() > 0;
        let is_costly = match desired {
            // With no address to lose, a create is its own proof, since a duplicate is refused.
            Some(desired) => !desired.service.ingress().is_empty(),
            None => has_remains && !is_direct && !is_address,
        };
        if balancer.is_none() && is_costly {
            is_listed = self.is_listed(&name).await?;
        }
        let observed = Observed {
            targets: self.targets(desired.map_or(&[], |it| &it.members), request.since).await?,
            is_only_listed: balancer.is_none() && is_listed == Some(true),
            bars_ephemeral_updates: self.project.barred.locked().contains(&name),
            name,
            balancer,
            credentials,
            public_ips,
        };
        Ok((observed, wanted))
    }

    fn addresses(
        &self,
        request: &Request<'_>,
        (observed, wanted): &Self::Observed,
    ) -> Vec<Address> {
        public_ip::report(request, observed, requested(wanted))
    }

    fn plan(
        &self,
        request: &Request<'_>,
        both: Self::Observed,
        assignment: &Assignment,
    ) -> Result<Plan<Operation>> {
        let addresses = self.addresses(request, &both);
        let (observed, wanted) = (&both.0, both.1);
        if observed.is_only_listed {
            let why = "STACKIT lists the load balancer, but responds with 404 when it is read";
            return Ok(Plan::new(status::waiting(why)));
        }
        let Some((desired, wanted)) = request.goal.desired().zip(wanted) else {
            return match observed.balancer.as_ref().zip(assignment.fates.first()) {
                Some((present, fate)) => {
                    Ok(deletion::of_balancer(request, observed, present, fate))
                }
                None => {
                    deletion::of_remains(request, observed, addresses.iter().zip(&assignment.fates))
                }
            };
        };
        let remote_write = &self.project.remote_write;
        let serving = Serving { request, desired, observed, assignment, remote_write };
        let chosen = assignment.chosen.and_then(|position| addresses.get(position));
        let plan = match &observed.balancer {
            Some(present) if present.is_terminating() => Plan::new(status::terminating()),
            Some(present) => serving.update(wanted, present),
            None => serving.create(wanted, chosen.map(|it| it.ip.as_str())),
        };
        Ok(plan.refusing(remote_write.as_ref().err().cloned()))
    }

    async fn execute(&self, operation: Operation, run: &mut Run) -> Result<()> {
        self.project.execute(operation, run).await
    }

    async fn inventory(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        let (now, balancers) = (Instant::now(), self.all_balancers().await?);
        let credentials = self.all_credentials(now).await?.unwrap_or_default();
        let (ips, unlisted) = match self.all_public_ips(now).await {
            Err(error) if error.is_forbidden() => {
                (Arc::default(), Some(Orphan::unlisted("public IPs", &error)))
            }
            listing => (listing?, None),
        };
        let found = orphans::find(services, &balancers, &credentials, &ips);
        Ok(found.into_iter().chain(unlisted).collect())
    }

    async fn live_member(&self, cluster_id: &str, machines: &[Instance]) -> Result<Option<String>> {
        let balancers = self.project.nlb.whole_load_balancers().await?;
        Ok(orphans::live_member(&balancers, cluster_id, machines))
    }

    /// The settings count, so that a reload which breaks them is refused.
    async fn probe(&self) -> Option<Result<()>> {
        Some(self.project.nlb.probe().await.and_then(|()| self.check_settings()))
    }

    /// STACKIT's specification allows 250 targets in a pool. There are reports of 1,000.
    fn traits(&self) -> Traits {
        Traits { max_members: Some(250), is_foreign: provider_id::is_foreign, ..Traits::default() }
    }

    fn forget(&self, service: &Service) {
        self.project.barred.locked().remove(&name_for(service));
    }

    fn members(&self, service: &Service, nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>> {
        targets::members(service, nodes)
    }
}

fn name_for(service: &Service) -> String {
    names::load_balancer(&service.metadata.uid, &service.metadata.name)
}

/// The address that the Service asks for by number, or nothing.
fn requested(wanted: &Option<Wanted>) -> &str {
    wanted.as_ref().map_or("", |it| &it.balancer.external_address)
}

/// For `check -f`.
pub(crate) fn check(service: &Service) -> Result<Vec<Notice>> {
    let wanted =
        Wanted::new(service, Some(&service.source_ranges()?), &Config::placeholder()?, None);
    wanted.refusal.or(wanted.objection).map_or(Ok(wanted.notices), Err)
}
