//! Load balancers. CloudStack has no such object: a Service is one public address, one rule per
//! port, and the firewall rules or ACL items that open those ports.
//!
//! `desired` reads the Service, `addresses` and `observe` read the cloud, `plan` and `removal`
//! compare the two, and `apply` and `work` carry the operations out over several rounds.

mod access;
mod addresses;
pub mod annotations;
mod apply;
mod commands;
mod desired;
mod extras;
mod firewall;
mod internal;
mod marks;
mod members;
mod names;
mod naming;
mod notices;
mod observe;
mod operation;
mod orphans;
mod ownership;
mod plan;
mod removal;
mod sources;
mod state;
mod stickiness;
mod work;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ccm_core::{
    Error, Instance, LoadBalancers, Locked, Node, Notice, Orphan, Outcome, Plan, Request, Result,
    Service, ServiceHandle, Store, ago, async_trait,
};
use tokio::time::Instant;

use self::access::Filters;
use self::addresses::{Found, Search, Target};
use self::annotations::{ACQUIRING_SINCE, APPLIED};
pub use self::apply::Tasks;
use self::apply::{Change, Ending, Goal, Task};
use self::desired::Desired;
use self::marks::Owner;
use self::members::Members;
use self::names::BaseName;
use self::observe::{Observer, TAGGING, acl_permission};
use self::operation::{Operation, Phases};
use self::ownership::Ownership;
use self::removal::Tagging;
use self::sources::Sources;
use crate::api::{Allocation, Api, Internal, Network, Rule, Version};
use crate::instances::Inventory;
use crate::instances::provider_id::Reference;

/// From here on, a release takes an address's tags with it.
const RELEASE_DROPS_TAGS: Version = Version(4, 17, 1);
const ADDRESS_POLL: Duration = Duration::from_secs(1);
/// How old a listing of VMs may be if it has the VM of every Node, and if it lacks one that an
/// earlier listing lacked too.
const COMPLETE_LISTING_AGE: Duration = Duration::from_secs(300);
const INCOMPLETE_LISTING_AGE: Duration = Duration::from_secs(60);

pub struct Balancers {
    observer: Observer,
    inventory: Arc<Inventory>,
    tasks: Arc<Tasks>,
    nodes: Store<Node>,
    /// The Nodes that the last fresh listing had no VM for.
    unmatched: Mutex<HashSet<String>>,
}

#[async_trait]
impl LoadBalancers for Balancers {
    type Change = Change;

    async fn plan_ensure(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        let (service, desired) = (request.service, Desired::of(request.service));
        self.tasks.states.of(service, |state| state.absent_at = None);
        let goal = desired.clone().map(|desired| Goal::Serve(Box::new(desired)));
        if let Some(notices) = self.tasks.notices(service) {
            return Ok(resume(goal.ok(), notices));
        }
        let (desired, goal) = (desired?, goal?);

        let (members, mut search) = tokio::try_join!(self.members(request), self.search(request))?;
        let desired = desired.exposed(service, search.has_rules())?;
        let topology = self.observer.topology(members.network()?).await?;
        if !topology.network.offers("Lb") {
            let problem =
                format!("the Nodes' network {} does not offer the Lb service", topology.network.id);
            return Err(
                Error::invalid(problem).remedy("give it a network offering with load balancing")
            );
        }
        internal::check_scheme(&topology.network, desired.is_internal)?;
        let internals = match internal::offers(&topology.network, "Internal") {
            true => self.observer.own_internals(&BaseName::of(service)).await?,
            false => Vec::new(),
        };
        match desired.is_internal {
            true if !search.has_rules() => {
                let network = &topology.network;
                return plan_internal(request, goal, &desired, &members, network, &internals);
            }
            false if internals.is_empty() => {}
            _ => return Err(internal::cannot_switch()),
        }
        let target = match self
            .resolve(request, &goal, search.target(&desired, &topology.network).await?)
            .await
        {
            Ok(target) => target,
            Err(first) => return Ok(*first),
        };
        let rules = target.frontend().map_or(&[][..], |frontend| &frontend.rules);
        let has_cidrs = rules.iter().any(|rule| !Sources::everyone().equals(&rule.cidrs));
        let version = if has_cidrs || Filters::depend_on_version(&desired, &topology) {
            Some(self.observer.version().await?)
        } else {
            None
        };
        let (attached, strays, present, acl_items) = tokio::try_join!(
            desired.extras.observe(&self.observer.api, service, &topology.network, rules),
            search.strays(target.frontend()),
            self.observer.members(rules),
            self.observer.acl_items(&topology)
        )?;

        let permissions = &self.observer.api.permissions;
        let ensure = plan::Ensure {
            request,
            base: BaseName::of(service),
            desired: &desired,
            filters: Filters::of(&desired, &topology, version)?,
            members: &members,
            topology: &topology,
            target: &target,
            strays: &strays,
            present: &present,
            attached: &attached,
            acl_items: &acl_items,
            version,
            naming: search.naming(),
            may_edit_acl: topology
                .acl
                .as_ref()
                .is_some_and(|list| permissions.allow(&acl_permission(list))),
        };
        let (phases, mut notices, is_proxied) =
            (ensure.phases()?, ensure.notices(), ensure.is_proxied());
        notices.extend(search.suspects.iter().map(|ip| notices::suspect(ip)));
        let has_right_notes = ACQUIRING_SINCE.get(&service.metadata).is_none()
            && APPLIED.get(&service.metadata) == desired.extras.note(None).as_deref();
        if phases.0.is_empty() && has_right_notes {
            self.tasks.states.record_served(service, target.ip());
            let ready = Outcome::Ready(vec![desired.ingress(target.ip(), is_proxied)]);
            return Ok(Plan::settled(ready).with_notices(notices));
        }
        let address = match &target {
            Target::Held(frontend, _) => frontend.address.allocation().unwrap_or_default(),
            Target::Missing(_) => {
                Allocation { ip: target.ip().to_owned(), ..Allocation::default() }
            }
        };
        let task =
            Task::new(request, goal, Ending::Served { is_proxied }, address, ensure.owns_address())
                .naming(ensure.mark().0);
        let plan = task.into_plan(phases, notices).serving_at(ensure.serving_at());
        Ok(search.new_address(&target, &desired).into_iter().fold(plan, Plan::with_new_address))
    }

    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        if let Some(notices) = self.tasks.notices(request.service) {
            return Ok(resume(Some(Goal::Remove), notices));
        }
        let mut search = self.search(request).await?;
        let found = search.all(self.networks_of_nodes(request.since)).await?;
        let frontends = match self.resolve(request, &Goal::Remove, found).await {
            Ok(frontends) => frontends,
            Err(first) => return Ok(*first),
        };
        let acl_items = match frontends.iter().find_map(|(frontend, _)| frontend.network()) {
            Some(network) => {
                self.observer.acl_items(&*self.observer.topology(network).await?).await?
            }
            None => Vec::new(),
        };
        let releases = frontends.iter().any(|(_, ownership)| ownership.may_release());
        let (phases, mut notices) = removal::plan(
            request,
            &frontends,
            &acl_items,
            search.naming(),
            self.tagging(releases).await,
        );
        notices.extend(search.suspects.iter().map(|ip| notices::suspect(ip)));
        // A Service has one kind or the other.
        let base = BaseName::of(request.service);
        let listing = self.observer.own_internals(&base);
        let internals = match frontends.is_empty() {
            true if internal::may_have_been_served(request.service) => listing.await?,
            true => self.observer.optional(listing).await?,
            false => Vec::new(),
        };
        let phases = phases.then(internals.iter().map(|it| vec![internal::delete(it)]));
        let ending = if phases.0.is_empty() { Ending::Absent } else { Ending::Removed };
        if ending == Ending::Absent && !request.service.ingress().is_empty() {
            self.check_foreign_nodes_are_visible(request.since).await?;
        }
        let first = frontends.first();
        let address =
            first.and_then(|(frontend, _)| frontend.address.allocation()).unwrap_or_default();
        let owns_address = first.is_some_and(|(_, ownership)| *ownership == Ownership::Ours);
        Ok(Task::new(request, Goal::Remove, ending, address, owns_address)
            .into_plan(phases, notices))
    }

    async fn apply(&self, handle: &mut ServiceHandle, change: Change) -> Result<Outcome> {
        self.tasks.apply(&self.observer, &self.inventory, handle, change).await
    }

    async fn live_member(&self, cluster_id: &str, _: &[Instance]) -> Result<Option<String>> {
        orphans::live_member(&self.observer, cluster_id).await
    }

    async fn orphans(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        orphans::find(&self.observer, services).await
    }

    fn lists_for_routine(&self) -> bool {
        true
    }

    async fn probe(&self) -> Option<Result<()>> {
        Some(self.observer.api.probe::<Rule>().await)
    }
}

impl Balancers {
    pub fn new(
        api: Arc<Api>,
        version: Option<Version>,
        inventory: Arc<Inventory>,
        tasks: Arc<Tasks>,
        nodes: Store<Node>,
    ) -> Self {
        Self {
            observer: Observer::new(api, version),
            inventory,
            tasks,
            nodes,
            unmatched: Mutex::default(),
        }
    }

    async fn search<'a>(&'a self, request: &Request<'a>) -> Result<Search<'a>> {
        Search::start(&self.observer, &self.tasks.states, request).await
    }

    /// What a search found, or else the plan that has to come first.
    async fn resolve<T>(
        &self,
        request: &Request<'_>,
        goal: &Goal,
        found: Found<T>,
    ) -> Result<T, Box<Plan<Change>>> {
        let (address, sequence, ending) = match found {
            Found::Ready(found) => return Ok(found),
            Found::Waiting(why) => {
                return Err(Box::new(Plan::settled(Outcome::pending(ADDRESS_POLL, why))));
            }
            Found::Stuck(address) => {
                let release =
                    removal::release(&address, marks::tags_on(&address), self.tagging(true).await);
                (address, release, Ending::GivenUp)
            }
            Found::Recovered(address) => {
                let base = BaseName::of(request.service);
                let owner = Owner { is_proven: false, ..Owner::new(&base, request.cluster_id) };
                let may_tag = self.tagging(false).await.is_allowed;
                let claim = if may_tag { Operation::retag(&address, owner) } else { Vec::new() };
                (address, claim, Ending::Recovered)
            }
        };
        let (address, owns_address) =
            (address.allocation().unwrap_or_default(), ending == Ending::GivenUp);
        let task = Task::new(request, goal.clone(), ending, address, owns_address);
        Err(Box::new(task.into_plan(Phases::default().then([sequence]), Vec::new())))
    }

    /// The version is read only before a release, and one that cannot be read holds up none.
    async fn tagging(&self, releases: bool) -> Tagging {
        let is_allowed = self.observer.api.permissions.allow(TAGGING);
        let outlives_release = releases
            && is_allowed
            && self.observer.version().await.is_ok_and(|it| it < RELEASE_DROPS_TAGS);
        Tagging { is_allowed, outlives_release }
    }

    /// A deletion has no members, so it goes by all of the cluster's Nodes.
    async fn networks_of_nodes(&self, since: Instant) -> Result<Vec<Network>> {
        self.nodes.synced().await?;
        let (members, mut networks) =
            (Members::of(&self.nodes.all(), &*self.inventory.since(since).await?), Vec::new());
        for id in members.networks() {
            networks.push(Network::clone(&self.observer.topology(id).await?.network));
        }
        Ok(networks)
    }

    /// The controller's own test of sight passes over Nodes with another provider's ID, such as
    /// RKE2's. In a cluster of only those, the wrong keys would make any load balancer look gone.
    async fn check_foreign_nodes_are_visible(&self, since: Instant) -> Result<()> {
        self.nodes.synced().await?;
        let nodes = self.nodes.all();
        let is_foreign =
            |node: &Arc<Node>| Reference::parse(&node.spec.provider_id) == Reference::Foreign;
        if !nodes.is_empty()
            && nodes.iter().all(is_foreign)
            && self.networks_of_nodes(since).await?.is_empty()
        {
            return Err(Error::transient(
                "no VM is named like a Node, so the load balancer may only be out of sight",
            )
            .remedy("check that the credentials are for the right project"));
        }
        Ok(())
    }

    /// A VM's id and network hardly ever change, so only a Node without a VM is worth a new listing.
    async fn members(&self, request: &Request<'_>) -> Result<Members> {
        let listed = async |since| {
            self.inventory.since(since).await.map(|vms| Members::of(request.members, &vms))
        };
        let members = listed(ago(COMPLETE_LISTING_AGE)).await?;
        let is_usable = members.network().is_ok();
        if is_usable && members.unmatched.is_empty() {
            return Ok(members);
        }
        let known = self.unmatched.locked().clone();
        if is_usable && members.unmatched.iter().all(|node| known.contains(node.name())) {
            return listed(ago(INCOMPLETE_LISTING_AGE)).await;
        }
        let members = listed(request.since).await?;
        *self.unmatched.locked() =
            members.unmatched.iter().map(|node| node.name().to_owned()).collect();
        Ok(members)
    }
}

fn plan_internal(
    request: &Request<'_>,
    goal: Goal,
    desired: &Desired,
    members: &Members,
    network: &Network,
    present: &[Internal],
) -> Result<Plan<Change>> {
    let internal::Planned { phases, ip, new_address } =
        internal::plan(request, desired, members, network, present)?;
    let other = desired.requested.as_ref().filter(|requested| !ip.is_empty() && **requested != ip);
    let notices = Vec::from_iter(
        desired.notices().into_iter().chain(other.map(|it| notices::request_ignored(&ip, it))),
    );
    if phases.0.is_empty() {
        return Ok(
            Plan::settled(Outcome::Ready(vec![desired.ingress(&ip, false)])).with_notices(notices)
        );
    }
    let ending =
        if ip.is_empty() { Ending::Abandoned } else { Ending::Served { is_proxied: false } };
    let task = Task::new(request, goal, ending, Allocation { ip, ..Allocation::default() }, false);
    Ok(new_address.into_iter().fold(task.into_plan(phases, notices), Plan::with_new_address))
}

/// For `check -f`.
pub fn check(service: &Service) -> Result<Vec<Notice>> {
    Ok(Desired::of(service)?.exposed(service, false)?.notices())
}

/// Its steps were shown when the task began.
fn resume(goal: Option<Goal>, notices: Vec<Notice>) -> Plan<Change> {
    Plan::new(Change::Resume(goal), []).with_notices(notices)
}
