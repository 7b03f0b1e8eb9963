//! Reads all that a plan for one goal rests on. Nothing here writes to the cloud.

mod addresses;
mod attached;
mod last_request;
mod leaseweb;
mod members;
mod memory;
mod ownership;
mod reader;
mod search;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ccm_core::config::parse_bool;
use ccm_core::{Desired, Error, Link, Locked, Node, Read, Request, Result, Service, Store, ago};
use futures::future::try_join_all;
use tokio::time::Instant;

pub use self::members::Members;
pub use self::memory::Memory;
pub use self::ownership::Ownership;
pub use self::reader::{Depth, Frontend, Reader};
pub use self::search::{Held, Obstacle, Search};
use super::annotations::INTERNAL;
use super::desired::{PublicPort, Settings, Sources, protocol_of};
use super::marks::{address_name, owner};
use crate::api::{AclItem, Address, Api, Network, Rule, TAGGING, Version, acl_permission};
use crate::instances::Inventory;

/// From here on, a release takes an address's tags with it.
const RELEASE_DROPS_TAGS: Version = Version(4, 17, 1);
/// How old a listing of VMs may be if it has the VM of every Node, and if it lacks one that an
/// earlier listing lacked too.
const COMPLETE_LISTING_AGE: Duration = Duration::from_secs(300);
const INCOMPLETE_LISTING_AGE: Duration = Duration::from_secs(60);

/// What the cloud holds for one goal.
pub struct Observation {
    pub subject: Subject,
    /// What the core is told. The search follows the order of [`Link`], so the target is the
    /// address that the core chooses. A removal's addresses are in the order of [`Remains::held`].
    pub addresses: Vec<ccm_core::Address>,
    /// Addresses that a lost request may have acquired, and that are not going to be used.
    pub suspects: Vec<String>,
    pub tagging: Tagging,
}

pub enum Subject {
    Obstacle(Obstacle),
    Public(Box<Public>),
    Internal(Box<Internals>),
    Remains(Remains),
}

/// What the key may do with tags, and what the server does with them.
#[derive(Clone, Copy)]
pub struct Tagging {
    pub is_allowed: bool,
    /// A newer server drops them itself.
    pub outlives_release: bool,
}

pub struct Public {
    pub settings: Settings,
    pub members: Members,
    pub network: Arc<Network>,
    /// Its rules have their members, policies and certificates.
    pub target: Held,
    /// The address that the Service had last.
    pub former_ip: Option<String>,
    /// Other addresses with rules of the Service.
    pub strays: Vec<Frontend>,
    pub acl_items: Vec<AclItem>,
    pub may_edit_acl: bool,
    /// Known whenever a rule has or needs a `cidrlist`, or is to change its protocol.
    pub version: Option<Version>,
}

pub struct Internals {
    pub settings: Settings,
    pub members: Members,
    pub network: Arc<Network>,
    pub present: Vec<Rule>,
    /// `None` if no ACL list is known to filter the tier.
    pub acl_items: Option<Vec<AclItem>>,
    /// Known whenever a rule has to be applied again.
    pub version: Option<Version>,
}

/// What is left of a load balancer that is to go.
pub struct Remains {
    pub held: Vec<Held>,
    pub acl_items: Vec<AclItem>,
    pub internals: Vec<Rule>,
}

pub struct Balancers {
    pub(super) reader: Reader,
    pub(super) inventory: Arc<Inventory>,
    pub(super) memory: Arc<Memory>,
    nodes: Store<Node>,
    /// The Nodes that the last fresh listing had no VM for.
    unmatched: Mutex<HashSet<String>>,
}

impl Balancers {
    pub fn new(
        api: Arc<Api>,
        vms: Arc<Inventory>,
        memory: Arc<Memory>,
        nodes: Store<Node>,
    ) -> Self {
        Self {
            reader: Reader::new(api),
            inventory: vms,
            memory,
            nodes,
            unmatched: Mutex::default(),
        }
    }

    pub(super) async fn read(&self, request: &Request<'_>) -> Result<Observation> {
        let members = async {
            let Some(desired) = request.goal.desired() else { return Ok(None) };
            Ok(Some((desired, self.members_of(&desired.members, request.since).await?)))
        };
        let start = Search::start(&self.reader, &self.memory, *request);
        let (members, mut search) = tokio::try_join!(members, start)?;
        search.rules.extend(self.leasewebs_rules(request).await?);
        let subject = match (search.settle_request().await?, members) {
            (Some(obstacle), _) => Subject::Obstacle(obstacle),
            (None, Some((desired, members))) => self.served(desired, members, &mut search).await?,
            (None, None) => self.remains(&mut search).await?,
        };
        let may_release = match &subject {
            Subject::Remains(remains) => remains.held.iter().any(|it| it.ownership.may_release()),
            other => matches!(other, Subject::Obstacle(Obstacle::Useless(_))),
        };
        // The version is read only before a release, and one that cannot be read holds up none.
        let is_allowed = self.reader.api.permissions.allow(TAGGING);
        let outlives_release = may_release
            && is_allowed
            && self.reader.version().await.is_ok_and(|it| it < RELEASE_DROPS_TAGS);
        let (addresses, tagging) =
            (addresses(&subject, &search), Tagging { is_allowed, outlives_release });
        Ok(Observation { subject, addresses, suspects: search.suspects, tagging })
    }

    /// The rules of leaseweb's fork that send traffic to this cluster, or to nobody.
    async fn leasewebs_rules(&self, request: &Request<'_>) -> Result<Vec<Rule>> {
        let rules = leaseweb::rules(&self.reader, request).await?;
        if rules.is_empty() {
            return Ok(rules);
        }
        self.nodes.synced().await?;
        let mut nodes = self.nodes.all();
        nodes.extend(request.goal.desired().iter().flat_map(|it| &it.members).cloned());
        let ours = self.members_of(&nodes, request.since).await?;
        let members = Vec::from_iter(rules.iter().flat_map(|rule| &rule.members).cloned());
        let is_ours = members.is_empty() || ours.surplus(&members).len() < members.len();
        Ok(if is_ours { rules } else { Vec::new() })
    }

    async fn served(
        &self,
        desired: &Desired,
        mut members: Members,
        search: &mut Search<'_>,
    ) -> Result<Subject> {
        let (reader, is_public) = (&self.reader, !search.rules.is_empty());
        let ranges = desired.source_ranges.as_deref().unwrap_or_default();
        let mut settings = Settings::of(&desired.service, ranges, &search.rules);
        settings.unmet_restriction =
            settings.unmet_restriction.or(desired.unread_restriction.clone());
        let network = reader.network(&self.network(search, &members, &mut settings).await?).await?;
        let internals = match network.has_scheme("Internal") {
            true => reader.own_internals(&search.base, settings.is_internal).await?,
            false => Vec::new(),
        };
        let is_internal = !is_public && (settings.is_internal || !internals.is_empty());
        if is_internal != settings.is_internal || (is_public && !internals.is_empty()) {
            let remedy =
                format!("restore the annotation {}, or create the Service anew", INTERNAL.name());
            let problem = "a load balancer cannot change between public and internal";
            settings.refuse_restriction(Error::invalid(problem).remedy(remedy));
        }
        check_offered(&network, is_internal)?;
        if is_internal {
            settings.make_internal();
            members.confine(&network.id, &internals);
            let acl_items = reader.filtering_items(&network).await?;
            let needs_version = internals.iter().any(Rule::is_unapplied);
            let version = if needs_version { Some(reader.version().await?) } else { None };
            let present = internals;
            let internals = Internals { settings, members, network, present, acl_items, version };
            return Ok(Subject::Internal(Box::new(internals)));
        }
        let mut target = match search.target(&settings, &network).await? {
            Ok(target) => target,
            Err(obstacle) => return Ok(Subject::Obstacle(obstacle)),
        };
        let Frontend { address, rules, .. } = &mut target.frontend;
        let needs_cidrs = rules.iter().any(|rule| !Sources::everyone().equals(&rule.cidrs))
            || !settings.source_cidrs.is_everyone()
            || !(network.has_firewall() || settings.source_ranges.is_everyone());
        let changes_protocol =
            |rule: &Rule| settings.protocol(PublicPort::of(rule), Some(rule)) != protocol_of(rule);
        let needs_version = needs_cidrs || rules.iter().any(changes_protocol);
        let version = if needs_version { Some(reader.version().await?) } else { None };
        attached::read(&reader.api, &mut settings.extras, &network, rules).await?;
        let (strays, acl_items, ()) = tokio::try_join!(
            search.strays(address),
            reader.acl_items(&network),
            reader.add_members(rules)
        )?;
        members.confine(&network.id, rules);
        if is_public && strays.is_empty() {
            self.memory.record_served(&search.base, &address.ip);
        }
        let may_edit = |list: &String| reader.api.permissions.allow(&acl_permission(list));
        Ok(Subject::Public(Box::new(Public {
            may_edit_acl: network.acl.as_ref().is_some_and(may_edit),
            former_ip: search.former_ip().map(str::to_owned),
            settings,
            members,
            network,
            target,
            strays,
            acl_items,
            version,
        })))
    }

    /// The id of the members' network. A load balancer that exists stays on its own, even if the
    /// members give none or another, which is then a refusal.
    async fn network(
        &self,
        search: &Search<'_>,
        members: &Members,
        settings: &mut Settings,
    ) -> Result<String> {
        let (refusal, served) = match (members.network(), search.served_rule()) {
            (Ok(id), Some(rule)) if id != rule.network && !rule.network.is_empty() => {
                (on_another_network(&rule.ip), rule.network.clone())
            }
            (Ok(id), _) => return Ok(id.to_owned()),
            (Err(error), Some(rule)) => (error, rule.network.clone()),
            (Err(error), None) if settings.is_internal => {
                let internal = self.reader.own_internals(&search.base, true).await?.pop();
                (error, internal.map(|it| it.network).unwrap_or_default())
            }
            (Err(error), None) => return Err(error),
        };
        settings.refusals.push(refusal.clone());
        if served.is_empty() { Err(refusal) } else { Ok(served) }
    }

    async fn remains(&self, search: &mut Search<'_>) -> Result<Subject> {
        let (reader, Request { goal, since, .. }) = (&self.reader, search.request);
        let held = match search.all(self.networks_of_nodes(since)).await? {
            Ok(held) => held,
            Err(obstacle) => return Ok(Subject::Obstacle(obstacle)),
        };
        let acl_items = match held.iter().find_map(|it| it.frontend.network()) {
            Some(network) => reader.acl_items(&*reader.network(network).await?).await?,
            None => Vec::new(),
        };
        // A Service has one kind or the other.
        let is_needed = goal.service().is_some_and(may_have_been_internal);
        let internals = match held.is_empty() {
            true => reader.own_internals(&search.base, is_needed).await?,
            false => Vec::new(),
        };
        Ok(Subject::Remains(Remains { held, acl_items, internals }))
    }

    /// A deletion has no members, so it goes by all of the cluster's Nodes.
    async fn networks_of_nodes(&self, since: Instant) -> Result<Vec<Arc<Network>>> {
        self.nodes.synced().await?;
        let members = Members::of(&self.nodes.all(), &*self.inventory.since(since).await?);
        try_join_all(members.networks().into_iter().map(|id| self.reader.network(id))).await
    }

    /// A VM's id and network hardly ever change, so only a Node without a VM is worth a new listing.
    async fn members_of(&self, nodes: &[Arc<Node>], since: Instant) -> Result<Members> {
        let listed =
            async |since| self.inventory.since(since).await.map(|vms| Members::of(nodes, &vms));
        let members = listed(ago(COMPLETE_LISTING_AGE)).await?;
        let is_usable = members.network().is_ok();
        if is_usable && members.unmatched.is_empty() {
            return Ok(members);
        }
        let known = self.unmatched.locked().clone();
        if is_usable && members.unmatched.iter().all(|node| known.contains(node.name())) {
            return listed(ago(INCOMPLETE_LISTING_AGE)).await;
        }
        let members = listed(since).await?;
        *self.unmatched.locked() =
            members.unmatched.iter().map(|node| node.name().to_owned()).collect();
        Ok(members)
    }
}

/// The addresses as the core's rules need them.
fn addresses(subject: &Subject, search: &Search<'_>) -> Vec<ccm_core::Address> {
    let report = |address: &Address, link| {
        let mark = address_name::mark_on(address, search.request.address);
        ccm_core::Address::new(&address.ip, link, mark)
    };
    let of_held = |Held { frontend, ownership, link }: &Held| {
        let mut address = report(&frontend.address, *link);
        address.is_borrowed = !ownership.may_release();
        address.is_anothers =
            address.is_borrowed && owner::is_anothers(&frontend.address, &search.base);
        address.neighbours.clone_from(&frontend.neighbours);
        address
    };
    let public = match subject {
        Subject::Public(public) => public,
        Subject::Obstacle(_) => return Vec::new(),
        Subject::Remains(remains) => return remains.held.iter().map(of_held).collect(),
        Subject::Internal(internals) => {
            let own = |rule: &Rule| ccm_core::Address::new(&rule.ip, Link::Own, None);
            return Vec::from_iter(internals.present.first().map(own));
        }
    };
    let ip = &public.target.frontend.address.ip;
    let target = (!ip.is_empty()).then(|| of_held(&public.target));
    let named = search.named.as_ref().filter(|it| it.ip != *ip);
    // A Service may have shared it, and its rules be missing from one listing, so that takes two looks.
    let foreign = search.foreign.as_ref().filter(|_| search.request.read == Read::Direct);
    let mut foreign = foreign.map(|it| report(it, Link::Remembered));
    foreign.iter_mut().for_each(|it| it.is_anothers = true);
    target.into_iter().chain(named.map(|it| report(it, Link::Named))).chain(foreign).collect()
}

pub fn on_another_network(ip: &str) -> Error {
    Error::invalid(format!("address {ip} belongs to another network than the Nodes"))
}

fn check_offered(network: &Network, is_internal: bool) -> Result<()> {
    let lacks = |what| Error::invalid(format!("the Nodes' network {what}"));
    if !network.offers("Lb") {
        Err(lacks(format!("{} does not offer the Lb service", network.id))
            .remedy("give it a network offering with load balancing"))
    } else if is_internal && !network.has_scheme("Internal") {
        Err(lacks("offers no internal load balancers".into()).remedy(
            "use a VPC tier that does, or set the annotation that makes the Service internal to \"false\"",
        ))
    } else if !is_internal && !network.has_scheme("Public") {
        Err(lacks("offers no public load balancers".into())
            .remedy(format_args!("set the annotation {} to \"true\"", INTERNAL.name())))
    } else {
        Ok(())
    }
}

/// Whether a deletion has to see the internal load balancers, which not every role may list. A
/// change of type clears the status, so only a Service that keeps its type shows that it had none.
fn may_have_been_internal(service: &Service) -> bool {
    let is_internal =
        INTERNAL.get(&service.metadata).is_some_and(|text| parse_bool(text.trim()) != Ok(false));
    is_internal && !(service.is_load_balancer() && service.ingress().is_empty())
}
