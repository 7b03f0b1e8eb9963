//! Reads what Cattle holds for a goal. It writes nothing.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ccm_core::{Address, Goal, Link, Locked, Neighbour, Read, Request, Result, ago, excerpt};
use tokio::time::Instant;

use super::balancers::{Balancers, Externals};
use super::spec::Spec;
use super::targets::{self, Target};
use super::usage::Rows;
use super::{members, names};
use crate::api::wire::{Balancer, Endpoint, External, Resource, Stack};
use crate::instances::hosts::Listing;

/// How old a shared listing may be for a Service that is new, or whose balancer is being polled.
const OLDEST_LISTING: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Observed {
    /// The balancer's name.
    pub name: String,
    pub balancer: Option<Balancer>,
    /// Our stack and the image of new balancers, which are read only if one may be created.
    pub stack: Option<Stack>,
    pub image: Option<String>,
    pub spec: Spec,
    pub targets: Vec<Target>,
    pub spares: Vec<Target>,
    /// Whether a spare is left out until its old external service has been removed.
    pub lacks_spare: bool,
    /// The links that the balancer shows although we have dropped them.
    pub dropped_links: BTreeSet<String>,
    /// The listing that `targets` come from.
    pub(super) externals: Option<Arc<Externals>>,
    /// The Nodes that have no host with an address, each with its reason.
    pub left_out: Vec<String>,
    /// All Nodes dropping out together is more likely a wrong key than a cluster with no machines,
    /// so the balancer then keeps its members.
    pub keeps_members: bool,
    /// When the listing that `targets` come from began.
    pub listed_at: Option<Instant>,
    /// Whether a sweep is deleting the external service of one of the targets.
    pub is_target_swept: bool,
    /// Those that have taken a new port of the Service on a host that runs the balancer.
    pub neighbours: Vec<Neighbour>,
    /// The external services that are ours to delete, and that nothing is known to use.
    pub unused: Rows,
}

impl Observed {
    pub fn address(&self) -> Option<Address> {
        let balancer = self.balancer.as_ref().filter(|it| it.is_live())?;
        let ip = balancer.public_endpoints.iter().find_map(|it| it.ip_address);
        let mut address =
            Address::new(ip.map(|it| it.to_string()).unwrap_or_default(), Link::Own, None);
        address.neighbours.clone_from(&self.neighbours);
        Some(address)
    }
}

impl Balancers {
    pub(super) async fn read(&self, request: &Request<'_>) -> Result<Observed> {
        let Goal::Serve(desired) = request.goal else { return self.read_remains(request).await };
        // Our own writes invalidate the listings, so a poll need not list again. Nor need a Service
        // that has no traffic to lose, since Cattle refuses a write that is outdated.
        let is_new = request.read != Read::Direct && desired.service.ingress().is_empty();
        let may_be_old = is_new || request.read == Read::Poll;
        let since = if may_be_old { request.since.min(ago(OLDEST_LISTING)) } else { request.since };
        // The listings come first, so that waiting for them does not age the read of the balancer.
        let (hosts, externals) = tokio::try_join!(self.hosts.since(since), self.externals(since))?;
        let (members, left_out) = members::resolve(&self.hosts, &hosts, desired).await?;
        let (name, listed_at) = (names::balancer(&desired.service), Some(externals.listed_at));
        // Ranges that cannot be read count as everyone, since the plan then widens none.
        let spec =
            Spec::new(&desired.service, desired.source_ranges.as_deref().unwrap_or_default());
        let listed = match request.read {
            Read::Routine => self.take_listed(&name, since, &externals).await?,
            _ => None,
        };
        let found = if listed.is_some() { listed } else { self.find(&name).await? };
        let mut observed = Observed { name, spec, left_out, listed_at, ..Observed::default() };
        observed.keeps_members =
            members.iter().all(|it| it.is_spare) && !desired.members.is_empty();
        let Some(mut balancer) = found else {
            if observed.spec.refusal.is_none() {
                let (image, stack) = tokio::try_join!(
                    self.cattle.clone().balancer_image(),
                    self.cattle.stack(names::STACK)
                )?;
                (observed.image, observed.stack) = (Some(image), stack);
            }
            return Ok(observed);
        };
        self.shared.usage.locked().adopt(&balancer);
        observed.dropped_links =
            self.shared.dropped_links.locked().among(&observed.name, &balancer.linked_services);
        let hosts = match may_predate_container(&hosts, &balancer) {
            true => self.hosts.since(Instant::now()).await?,
            false => hosts,
        };
        observed.neighbours = neighbours(&observed.spec, &balancer, &hosts);
        correct_endpoints(&mut balancer, &hosts);

        let (cluster_id, stack) = (request.cluster_id, &balancer.stack_id);
        let is_adopted = |it: &External| self.shared.usage.locked().is_adopted(&it.id);
        let assign =
            |it: &Externals| targets::assign(cluster_id, &members, &it.rows, stack, is_adopted);
        let (mut targets, mut externals) = (assign(&externals), externals);
        if targets::accepts_updates(&balancer) && targets.iter().any(Target::is_in_transition) {
            externals = self.externals(Instant::now()).await?;
            targets = assign(&externals);
        }
        // A spare must hold nothing up, so one whose old external service is being removed waits.
        let waits = |it: &Target| it.member.is_spare && it.existing.is_some() && it.id().is_none();
        observed.lacks_spare = targets.iter().any(waits);
        targets.retain(|it| !waits(it));
        let used: HashSet<&str> = balancer.consumed().collect();
        let unlinked = targets.iter().filter(|it| it.id().is_none_or(|id| !used.contains(id)));
        observed.is_target_swept =
            !self.shared.usage.locked().reserve(&observed.name, unlinked.map(|it| &*it.name));
        if targets.iter().all(|it| it.id().is_some_and(|id| used.contains(id))) {
            let is_spare = |it: &External| it.stack_id == *stack && !used.contains(&*it.id);
            observed.unused = self.unused(request, &observed.name, &externals, is_spare).await?;
        }
        let listed_at = Some(externals.listed_at);
        let spares = targets.extract_if(.., |it| it.member.is_spare).collect();
        let (balancer, externals) = (Some(balancer), Some(externals));
        Ok(Observed { balancer, targets, spares, listed_at, externals, ..observed })
    }

    /// What is left of a Service or an orphan.
    async fn read_remains(&self, request: &Request<'_>) -> Result<Observed> {
        let name = match request.goal {
            Goal::Discard(orphan) => orphan.id.clone(),
            goal => goal.service().map(names::balancer).unwrap_or_default(),
        };
        let balancer = self.find(&name).await?;
        self.shared.usage.locked().reserve(&name, [].into_iter());
        balancer.iter().for_each(|it| self.shared.usage.locked().adopt(it));
        let (stack, externals) =
            tokio::try_join!(self.cattle.stack(names::STACK), self.externals(request.since))?;
        let stacks = [balancer.as_ref().map(|it| &it.stack_id), stack.as_ref().map(|it| &it.id)];
        let is_near = |it: &External| stacks.contains(&Some(&it.stack_id));
        let unused = self.unused(request, &name, &externals, is_near).await?;
        Ok(Observed { name, balancer, unused, ..Observed::default() })
    }
}

/// Whether a host is at another address than the balancer's endpoint on it, and the listing has no
/// endpoint that could correct that.
fn may_predate_container(hosts: &Listing, balancer: &Balancer) -> bool {
    balancer.public_endpoints.iter().any(|endpoint| {
        hosts.with_id(&endpoint.host_id).is_some_and(|host| {
            host.agent_ip_address.is_some_and(|ip| Some(ip) != endpoint.ip_address)
                && host.public_endpoints.iter().all(|it| it.service_id != balancer.id)
        })
    })
}

/// When a host changes its address, Cattle updates the host's endpoints and not the balancer's.
fn correct_endpoints(balancer: &mut Balancer, hosts: &Listing) {
    for endpoint in &mut balancer.public_endpoints {
        let Some(host) = hosts.with_id(&endpoint.host_id) else { continue };
        let own = host.public_endpoints.iter().find(|it| it.service_id == balancer.id);
        endpoint.ip_address = own.and_then(|it| it.ip_address).or(endpoint.ip_address);
    }
}

/// Cattle would accept a new port that is taken on a host which runs the balancer, and then try
/// for ever, since it never moves a container because of a port.
fn neighbours(spec: &Spec, balancer: &Balancer, hosts: &Listing) -> Vec<Neighbour> {
    let new =
        spec.ports.iter().filter(|it| !balancer.launch_config.ports.contains(&it.published()));
    let taken = |port: u16| {
        let mut carriers =
            balancer.public_endpoints.iter().filter_map(|it| hosts.with_id(&it.host_id));
        let is_anothers =
            |it: &Endpoint| it.port == u32::from(port) && it.service_id != balancer.id;
        let host = carriers.find(|host| host.public_endpoints.iter().any(is_anothers))?;
        let name = format!("another container on host {}", excerpt(&host.hostname));
        Some(Neighbour { name, ports: port..=port, protocol: None })
    };
    new.filter_map(|it| taken(it.port)).collect()
}
