//! The state that all Services share, and the reads that make up an observation.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ccm_core::{Goal, Locked, Node, Read, Request, Result, Snapshot, ago};
use tokio::time::{Instant, timeout};

use super::annotations::STORED_LOGIN;
use super::desired::Wanted;
use super::observed::Observed;
use super::remote_write::RemoteWrite;
use super::security_groups::SecurityGroups;
use super::{health_check, names, public_ip, targets};
use crate::api::Project;
use crate::api::wire::{Credential, LoadBalancer, PublicIp, Summary, Target};
use crate::instances::{Listing, Servers};

/// How long a listing may stand for security groups that were in order.
const GROUPS_LIFETIME: Duration = Duration::from_secs(300);
/// Members must follow the Nodes even while the IaaS API hangs.
const GROUPS_DEADLINE: Duration = Duration::from_secs(5);

pub(crate) struct Balancers {
    pub(super) project: Arc<Project>,
    pub(super) remote_write: Result<Option<RemoteWrite>>,
    /// The load balancers that STACKIT would not update while their address is ephemeral.
    pub(super) barred: Mutex<HashSet<String>>,
    servers: Servers,
    balancers: Snapshot<Vec<Summary>>,
    credentials: Snapshot<Vec<Credential>>,
    /// Those of a routine check by name, each until its Service has taken it.
    listed: Snapshot<Mutex<HashMap<String, LoadBalancer>>>,
    public_ips: Snapshot<Vec<PublicIp>>,
    groups: Snapshot<SecurityGroups>,
}

impl Balancers {
    pub fn new(
        project: Arc<Project>,
        servers: Servers,
        login: Result<Option<RemoteWrite>>,
    ) -> Self {
        let (barred, balancers, credentials, listed, public_ips, groups) = Default::default();
        Self {
            project,
            remote_write: login,
            barred,
            servers,
            balancers,
            credentials,
            listed,
            public_ips,
            groups,
        }
    }

    /// While this fails, no load balancer is created.
    pub fn check_settings(&self) -> Result<()> {
        self.project.config.check_load_balancer_settings()?;
        self.remote_write.as_ref().map(drop).map_err(Clone::clone)
    }

    fn ships_metrics(&self) -> bool {
        matches!(self.remote_write, Ok(Some(_)))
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
    async fn listing(&self) -> Result<Option<Arc<Vec<Summary>>>> {
        match self.all_balancers().await {
            Err(error) if error.is_forbidden() => Ok(None),
            listing => listing.map(Some),
        }
    }

    pub(super) async fn all_balancers(&self) -> Result<Arc<Vec<Summary>>> {
        self.balancers.since(Instant::now(), self.project.nlb.load_balancers()).await
    }

    /// With remote write off, a service account needs no right to credentials. That 403 is the
    /// inner error.
    pub(super) async fn all_credentials(
        &self,
        since: Instant,
    ) -> Result<Result<Arc<Vec<Credential>>>> {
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

    pub(super) async fn all_public_ips(&self, since: Instant) -> Result<Arc<Vec<PublicIp>>> {
        self.public_ips.since(since, self.project.iaas.public_ips()).await
    }

    /// They are listed only if one may be named: the Service says so, it asks for a new one by
    /// number, or it has a static one that it does not ask for.
    async fn public_ips(
        &self,
        request: &Request<'_>,
        name: &str,
        present: Option<&LoadBalancer>,
        wanted: Option<&Wanted>,
    ) -> Result<Vec<PublicIp>> {
        let requested = wanted.map_or("", |it| &it.balancer.external_address);
        let held = present.filter(|it| it.is_static()).map_or("", |it| &it.external_address);
        let may_be_named =
            held.is_empty() != requested.is_empty() || public_ip::are_needed(request);
        if !may_be_named && request.goal.service().is_some() {
            return Ok(Vec::new());
        }
        let matters = |it: &&PublicIp| {
            it.ip == held || it.ip == requested || public_ip::link(request, name, it).is_some()
        };
        Ok(self.all_public_ips(request.since).await?.iter().filter(matters).cloned().collect())
    }

    /// The Go controller needs no right to these, so after a 403 we only know less. After any other
    /// failure, what we knew before stands.
    async fn all_security_groups(&self, since: Instant) -> Result<Arc<SecurityGroups>> {
        // These calls take kilobytes, and each layer above would hold another copy.
        let list = Box::pin(async {
            let servers = match self.servers.listing(since).await {
                Err(error) if error.is_forbidden() => return Some(SecurityGroups::default()),
                listing => listing.ok()?,
            };
            let interfaces = servers.on_target_network.clone();
            // An empty listing counts as a failure, since our servers and their groups must exist.
            #[expect(clippy::disallowed_methods, reason = "the order cannot change the result")]
            let has_groups = interfaces.values().flatten().any(|groups| !groups.is_empty());
            let groups = match self.project.iaas.security_groups().await {
                Err(error) if error.is_forbidden() => Vec::new(),
                groups => groups.ok().filter(|it| !it.is_empty() || !has_groups)?,
            };
            servers.has_servers().then(|| SecurityGroups::new(interfaces, groups))
        });
        let fetch = async {
            let listed = timeout(GROUPS_DEADLINE, list).await.ok().flatten();
            Ok(listed
                .unwrap_or_else(|| SecurityGroups::after_failure(self.groups.latest().as_deref())))
        };
        self.groups.since(since, fetch).await
    }

    /// An older listing will do, unless it shows a fault or lacks a target of a new load balancer
    /// or health check.
    async fn security_groups(
        &self,
        wanted: &LoadBalancer,
        present: Option<&LoadBalancer>,
        targets: &[Target],
    ) -> Result<Arc<SecurityGroups>> {
        let (now, groups) = (Instant::now(), self.all_security_groups(ago(GROUPS_LIFETIME)).await?);
        let is_new = present.is_none_or(|it| health_check::new_port(wanted, it).is_some());
        let is_in_doubt = (is_new && (groups.has_failed || groups.lack_some(targets)))
            || present.is_some_and(|it| groups.keep_out(it));
        if is_in_doubt { self.all_security_groups(now).await } else { Ok(groups) }
    }

    /// A node with several addresses is reached on the load balancer's own network, unless the
    /// operator has named the network that comes first.
    async fn targets(&self, members: &[Arc<Node>], since: Instant) -> Result<Vec<Target>> {
        let has_choice = |node: &&Arc<Node>| {
            targets::internal_ips(node).filter(|ip| ip.is_ipv4()).nth(1).is_some()
        };
        let undecided = || members.iter().filter(has_choice);
        let knows_all = |listing: &Arc<Listing>| {
            let is_known = |ip| listing.on_target_network.contains_key(&ip);
            undecided().all(|node| targets::internal_ips(node).any(is_known))
        };
        let listing =
            if self.project.config.default_network.is_some() || undecided().next().is_none() {
                Arc::default()
            } else if let Err(error) = &self.project.config.network_id {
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

    /// One read, unless credentials or a static address play a part.
    pub(super) async fn read(&self, request: &Request<'_>) -> Result<Observed> {
        let (desired, is_direct) = (request.goal.desired(), request.read == Read::Direct);
        let name = match request.goal {
            Goal::Discard(orphan) => orphan.id.clone(),
            goal => goal.service().map(names::of_service).unwrap_or_default(),
        };
        // A 404 may be a gateway's, so a listing has to agree before it costs anything. A deletion
        // that is being confirmed has had its 404 already.
        let is_address = matches!(request.goal, Goal::Discard(orphan) if orphan.named.is_some());
        let mut listing = match desired {
            _ if is_address => Some(Arc::default()),
            None if is_direct => self.listing().await?,
            _ => None,
        };
        let has_it = |all: &Arc<Vec<Summary>>| all.iter().any(|it| it.name == name);
        let balancer = match listing.as_ref().map(has_it) {
            Some(false) => None,
            _ => self.balancer(request, &name).await?,
        };
        let present = balancer.as_ref();
        let wanted = desired.map(|it| {
            Wanted::new(&it.service, it.source_ranges.as_deref(), &self.project.config, present)
        });
        let credentials = self.credentials(request, &name, present).await?;
        let public_ips = self.public_ips(request, &name, present, wanted.as_ref()).await;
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
            listing = self.listing().await?;
        }
        let others = listing.iter().flat_map(|all| all.iter()).filter(|it| it.name != name);
        let mut taken = Vec::from_iter(others.map(|it| it.external_address.clone()));
        taken.retain(|address| desired.is_some_and(|it| it.service.is_at(address)));
        let targets = self.targets(desired.map_or(&[], |it| &it.members), request.since).await?;
        Ok(Observed {
            security_groups: match &wanted {
                Some(it) => self.security_groups(&it.balancer, present, &targets).await?,
                None => Arc::default(),
            },
            targets,
            is_only_listed: balancer.is_none() && listing.as_ref().is_some_and(has_it),
            taken,
            bars_ephemeral_updates: self.barred.locked().contains(&name),
            name,
            balancer,
            wanted,
            credentials,
            public_ips,
        })
    }
}
