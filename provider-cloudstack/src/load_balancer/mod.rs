//! Load balancers. CloudStack has no such object: a Service is one public address, one rule per
//! port, and the firewall rules or ACL items that open those ports.
//!
//! `desired` reads the Service, `addresses` and `observe` read the cloud, `plan` compares the two,
//! and `apply` and `work` carry the resulting script out over several rounds.

mod addresses;
mod annotations;
mod apply;
mod commands;
mod desired;
mod members;
mod memory;
mod names;
mod notices;
mod observe;
mod openings;
mod orphans;
mod ownership;
mod plan;
mod sources;
mod step;
mod work;

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ccm_core::{
    LoadBalancers, Locked, Node, Notice, Orphan, Outcome, Plan, Request, Result, Service,
    ServiceHandle, ago, async_trait,
};

use self::addresses::{Search, Target};
use self::annotations::ACQUIRING_SINCE;
pub use self::annotations::ALL as ANNOTATIONS;
use self::apply::Change;
use self::desired::Desired;
use self::members::Members;
pub use self::memory::Memories;
use self::observe::Observer;
use self::openings::Filters;
use self::sources::Sources;
use self::step::{Held, Script, Step};
use self::work::{Goal, Work};
use crate::api::Api;
use crate::instances::Inventory;

/// How old a listing of VMs may be if it has the VM of every Node, and if it lacks one that an
/// earlier listing lacked too.
const COMPLETE_LISTING_AGE: Duration = Duration::from_secs(300);
const INCOMPLETE_LISTING_AGE: Duration = Duration::from_secs(60);

pub struct Balancers {
    observer: Observer,
    inventory: Arc<Inventory>,
    memories: Arc<Memories>,
    /// The Nodes that the last fresh listing had no VM for.
    unmatched: Mutex<HashSet<String>>,
}

#[async_trait]
impl LoadBalancers for Balancers {
    type Change = Change;

    async fn plan_ensure(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        let service = request.service;
        let desired = Desired::of(service);
        let goal =
            |desired: &Desired| Goal::Serve(Box::new(desired.clone()), digest(request.members));
        if let Some(notices) = self.notices_of_running_work(service) {
            return Ok(resume(desired.as_ref().ok().map(goal), notices));
        }
        let desired = desired?;

        let (members, mut search) = tokio::try_join!(self.members(request), self.search(service))?;
        let topology = self.observer.topology(members.network()?).await?;
        let target = search.target(&desired, &topology.network).await?;
        let rules = target.site().map_or(&[][..], |site| &site.rules);
        let has_cidrs = rules.iter().any(|rule| !Sources::everyone().equals(&rule.cidrs));
        let version = if has_cidrs || Filters::depend_on_version(&desired, &topology) {
            Some(self.observer.version().await?)
        } else {
            None
        };
        let (strays, present, acl_items) = tokio::try_join!(
            search.strays(target.site()),
            self.observer.members(rules),
            self.observer.acl_items(&topology)
        )?;

        let (desired, members, target) = (&desired, &members, &target);
        let ensure = plan::Ensure {
            service,
            desired,
            members,
            topology: &topology,
            target,
            strays: &strays,
            present: &present,
            acl_items: &acl_items,
            version,
        };
        let (script, mut notices) = ensure.plan()?;
        notices.extend(search.suspects.iter().map(notices::suspect));
        let address = match target {
            Target::Held(site, _) | Target::Recovered(site) => Held::from(&site.address),
            Target::Missing(wish) => {
                Held { id: String::new(), ip: wish.ip().unwrap_or_default().to_owned() }
            }
        };
        if script.phases.is_empty() && ACQUIRING_SINCE.get(&service.metadata).is_none() {
            self.memories.served(service, &address.ip);
            return Ok(Plan::settled(Outcome::Ready(vec![desired.ingress(&address.ip)]))
                .with_notices(notices));
        }
        Ok(start(goal(desired), address, script, notices))
    }

    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        let service = request.service;
        if let Some(notices) = self.notices_of_running_work(service) {
            return Ok(resume(Some(Goal::Remove), notices));
        }
        let mut search = self.search(service).await?;
        let sites = search.all().await?;
        let acl_items = match sites.iter().find_map(|(site, _)| site.network()) {
            Some(network) => {
                self.observer.acl_items(&*self.observer.topology(network).await?).await?
            }
            None => Vec::new(),
        };
        let (script, mut notices) = plan::removal(service, &sites, &acl_items);
        notices.extend(search.suspects.iter().map(notices::suspect));
        let address = sites.first().map(|(site, _)| Held::from(&site.address)).unwrap_or_default();
        Ok(start(Goal::Remove, address, script, notices))
    }

    async fn apply(&self, handle: &mut ServiceHandle, change: Change) -> Result<Outcome> {
        self.apply_round(handle, change).await
    }

    async fn orphans(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        orphans::find(&self.observer.api, services).await
    }
}

impl Balancers {
    pub fn new(api: Arc<Api>, inventory: Arc<Inventory>, memories: Arc<Memories>) -> Self {
        Self { observer: Observer::new(api), inventory, memories, unmatched: Mutex::default() }
    }

    fn notices_of_running_work(&self, service: &Service) -> Option<Vec<Notice>> {
        self.memories.of(service, |memory| memory.work.as_ref().map(|work| work.notices.clone()))
    }

    async fn search<'a>(&'a self, service: &'a Service) -> Result<Search<'a>> {
        Search::start(&self.observer, service, self.memories.recall(service)).await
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

fn start(goal: Goal, address: Held, script: Script, notices: Vec<Notice>) -> Plan<Change> {
    let steps: Vec<String> = script.steps().map(Step::to_string).collect();
    Plan::change(Change::Start(Box::new(Work::new(goal, address, script, notices.clone()))), steps)
        .with_notices(notices)
}

/// Its steps were shown when the work began.
fn resume(goal: Option<Goal>, notices: Vec<Notice>) -> Plan<Change> {
    Plan::change(Change::Resume(goal), [""; 0]).with_notices(notices)
}

fn digest(nodes: &[Arc<Node>]) -> u64 {
    let mut hasher = DefaultHasher::new();
    nodes.iter().for_each(|node| (node.name(), node.provider_id()).hash(&mut hasher));
    hasher.finish()
}
