//! What must hold, at every moment and once the faults have stopped.
//!
//! The oracle does no I/O and shares no code with the controller. It reads the objects as JSON, and
//! the cloud as the packets that it would forward. Each tolerance says why the design allows it.

mod addresses;
mod convergence;
mod exposure;
mod fencing;
mod gate;
mod members;
#[cfg(test)]
mod tests;
mod violation;
mod want;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sandbox::objects::{self, is_initialized, items, name, text, uid};
use sandbox::{Listener, Naming};
use serde_json::Value;
use tokio::time::Instant;

pub use convergence::wanted_routes;
pub use violation::{Kind, Violation};
pub use want::{is_ready, is_terminating, is_workload, shown_address};

use self::addresses::Addresses;
use self::exposure::Exposure;
use self::fencing::Fencing;
use self::members::Members;
use self::want::Want;
use crate::keys::{self, has_label, key_of};
use crate::provider::Provider;
use crate::script::{CLUSTERS, Families, Setup};

/// The manual promises that members follow the Nodes within 5 s. The rest is for the calls.
const TIME_TO_NOTICE: Duration = Duration::from_secs(10);

/// A machine as it really is.
pub struct Machine {
    pub cloud: sandbox::Machine,
    pub cluster: usize,
    pub number: u8,
    pub pod_families: Families,
    pub is_running: bool,
    /// Whether its kubelet reports.
    pub is_ready: bool,
}

pub type Machines = BTreeMap<String, Machine>;

/// The clusters and the cloud at one instant.
pub struct View<'a> {
    pub machines: &'a Machines,
    pub clusters: Vec<ClusterView>,
    pub listeners: Vec<Listener>,
    /// `None` if routes are off.
    pub routes: Option<Vec<(String, String)>>,
}

pub struct ClusterView {
    pub nodes: Vec<Arc<Value>>,
    /// Those of the workload.
    pub services: Vec<Arc<Value>>,
    pub slices: Vec<Arc<Value>>,
    /// Each lists the readiness gate.
    pub pods: Vec<Arc<Value>>,
}

impl View<'_> {
    fn members(&self, cluster: usize, service: &Value, want: &Want) -> Members<'_> {
        Members::of(want, self, cluster, service)
    }
}

/// Who stored an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Author {
    Controller,
    /// The workload, an operator or kube-vip.
    Other,
    /// It came from a backup.
    Restore,
}

pub struct Oracle<'a> {
    setup: &'a Setup,
    naming: Naming,
    pub addresses: Addresses,
    exposure: Exposure,
    pub fencing: [Fencing; 2],
    /// What each Service asks for, by UID, and since when.
    wants: BTreeMap<String, (Want, Instant)>,
    /// The UIDs of the Services that came from a backup.
    copies: BTreeSet<String>,
    /// When each cluster's Nodes or endpoints last changed.
    members_changed_at: [Instant; 2],
    nodes_changed_at: [Instant; 2],
    /// Until when the controller may have had a wrong picture, through no fault of its own.
    blind_until: Instant,
    /// Whether something has happened that leaves orphans by design, for `cleanup` to find.
    pub expects_orphans: bool,
    /// How many requests for an address have lost the only note of them. Each can leak one unreported.
    pub lost_requests: usize,
    pub violations: Vec<Violation>,
}

impl<'a> Oracle<'a> {
    pub fn new(setup: &'a Setup, naming: Naming) -> Self {
        Self {
            setup,
            naming,
            addresses: Addresses::default(),
            exposure: Exposure::default(),
            fencing: Default::default(),
            wants: BTreeMap::new(),
            copies: BTreeSet::new(),
            members_changed_at: [Instant::now(); 2],
            nodes_changed_at: [Instant::now(); 2],
            blind_until: Instant::now(),
            expects_orphans: false,
            lost_requests: 0,
            violations: Vec::new(),
        }
    }

    /// `node` is its new state, or its last one if it `is_deleted`.
    pub fn saw_node(
        &mut self,
        cluster: usize,
        node: &Value,
        is_deleted: bool,
        author: Author,
        machines: &Machines,
    ) {
        self.saw_members_change(cluster);
        self.nodes_changed_at[cluster] = Instant::now();
        let is_bare = text(&node["spec"]["providerID"]).is_empty()
            || objects::addresses(node, "InternalIP").is_empty();
        let (kind, problem) = match is_deleted {
            _ if author != Author::Controller => return,
            _ if is_foreign(node) => (Kind::ForeignTouched, "is not ours, but was changed"),
            true if machines.contains_key(name(node)) => {
                (Kind::NodeDeleted, "was deleted, though its machine exists")
            }
            false if is_initialized(node) && is_bare => {
                (Kind::NodeBare, "is untainted with no provider ID or address")
            }
            _ => return,
        };
        self.violations.push(kind.because(format!("Node {} {problem}", name(node))));
    }

    pub fn saw_members_change(&mut self, cluster: usize) {
        self.members_changed_at[cluster] = Instant::now();
    }

    pub fn saw_service(&mut self, cluster: usize, service: &Value, author: Author) {
        let (want, is_restored) = (Want::of(service, self.setup), author == Author::Restore);
        self.exposure.saw(&format!("{} {}", CLUSTERS[cluster], key_of(service)), &want);
        self.copies.extend(is_restored.then(|| uid(service).to_owned()));
        let violation = self.addresses.saw(cluster, service, &want, is_restored);
        self.report_on_address(violation);
        if self.wants.get(uid(service)).is_none_or(|(known, _)| *known != want) {
            self.wants.insert(uid(service).to_owned(), (want, Instant::now()));
        }
    }

    pub fn saw_service_go(&mut self, service: &Value) {
        self.addresses.saw_gone(uid(service));
        self.exposure.saw_gone(&Want::of(service, self.setup));
    }

    /// This state of a Service is about to be lost, with no finalizer to hold it.
    pub fn saw_loss(&mut self, service: &Value) {
        self.exposure.saw_gone(&Want::of(service, self.setup));
        self.lost_requests +=
            usize::from(keys::annotation(service, keys::ACQUIRING_SINCE).is_some());
    }

    fn report_on_address(&mut self, violation: Option<Violation>) {
        let applies =
            |it: &Violation| self.setup.provider.owns_addresses() || it.kind == Kind::AddressMoved;
        self.violations.extend(violation.filter(applies));
    }

    /// A controller has just published Ready.
    pub fn saw_ready(&mut self, view: &View, cluster: usize, service: &Value) {
        let Some((want, edited_at)) = self.wants.get(uid(service)) else { return };
        let changed_at = self.members_changed_at[cluster].max(*edited_at);
        // The controller learns of a machine's change only from its Node.
        let mut nodes = view.clusters[cluster].nodes.iter();
        let knows_machines = nodes.all(|node| self.node_difference(view, node).is_none());
        let could_know = knows_machines
            && changed_at.elapsed() > TIME_TO_NOTICE
            && self.blind_until < changed_at;
        let members = view.members(cluster, service, want);
        let Some(address) = shown_address(service) else { return };
        if could_know && want.is_servable() && !self.is_starved(&members) {
            let problem = self.listener_difference(view, want, &members, address);
            // A choice of members that is wrong for good is found when the cluster has settled.
            if let Some((_, what)) = problem.filter(|(kind, _)| *kind != Kind::NoLiveMember) {
                let title = format!("{} {}", CLUSTERS[cluster], key_of(service));
                self.violations
                    .push(Kind::ReadyEarly.because(format!("{title} is Ready, but {what}")));
            }
        }
    }

    /// A fault has shown the controller an old or wrong state, or may do so for `length`.
    pub fn saw_blinding(&mut self, length: Duration) {
        self.blind_until = self.blind_until.max(Instant::now() + length);
    }

    /// Listings have lied more than once in a row, which no reader can tell from the truth.
    pub fn saw_deception(&mut self) {
        (self.addresses.is_misled, self.expects_orphans) = (true, true);
    }

    pub fn saw_write(&mut self, cluster: usize, replica: usize, at: Instant) {
        if self.setup.elects_leader && !self.fencing[cluster].may_write(replica, at) {
            let what = format!("replica {}/{replica} wrote without the Lease", CLUSTERS[cluster]);
            self.violations.push(Kind::Unfenced.because(what));
        }
    }

    /// etcd has gone back to `backup`, and holds `services` again.
    pub fn saw_restore(&mut self, cluster: usize, backup: Instant, services: &[Arc<Value>]) {
        self.addresses.rewind(cluster, backup);
        self.fencing[cluster].saw_restore();
        self.expects_orphans = true;
        services.iter().for_each(|service| self.saw_service(cluster, service, Author::Restore));
    }

    pub fn saw_listeners(&mut self, listeners: &[Listener]) {
        self.violations.extend(listeners.iter().find_map(|it| self.exposure.check(it)));
    }

    /// Nothing differs and nothing is under way, so older inputs excuse nothing from now on.
    pub fn settled(&mut self, view: &View) {
        for service in view.clusters.iter().flat_map(|cluster| &cluster.services) {
            let want = Want::of(service, self.setup);
            self.exposure.settled(&want, &view.listeners);
            if want.is_servable() {
                let violation = self.addresses.settled(service);
                self.report_on_address(violation);
            }
        }
        self.addresses.is_misled = false;
    }

    /// Whether every Service and Node of the cluster is served in full, so that `plan` has nothing to show.
    pub fn is_all_served(&self, view: &View, cluster: usize) -> bool {
        // No simulated machine has an IPv6 address, so such a pod network is rightly an error.
        let is_routable = |node: &Arc<Value>| items(&node["spec"]["podCIDRs"]).len() < 2;
        let ClusterView { nodes, services, .. } = &view.clusters[cluster];
        // A machine that stopped before its Node was initialised is an error too.
        nodes.iter().all(|node| is_routable(node) && is_initialized(node))
            && services.iter().all(|service| {
                let want = Want::of(service, self.setup);
                let is_starved = self.is_starved(&view.members(cluster, service, &want));
                want.is_servable() && is_ready(service) && !is_starved
            })
    }

    /// After a restore, or listings that lie, CloudStack can have an address that is only probably
    /// ours, or that has a firewall rule which nothing ties to us. The design is then to report it.
    pub fn may_leak_with_a_warning(&self) -> bool {
        self.setup.provider == Provider::Cloudstack && self.expects_orphans
    }
}

pub fn is_foreign(node: &Value) -> bool {
    text(&node["spec"]["providerID"]).starts_with(keys::FOREIGN_SCHEME)
        || has_label(node, keys::UNMANAGED)
}
