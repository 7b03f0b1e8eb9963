//! What the simulated cloud holds. Everything is public, so that a test can play the operator at the console.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use crate::Role;
use crate::fault::Response;
use crate::locks::Locks;
use crate::records::*;
use crate::throttle::Throttle;

/// Public addresses come from 198.18.0.0/15, which is reserved for benchmarks.
const FIRST_PUBLIC_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const GUEST_GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 1, 0, 1);
const PUBLIC_ADDRESSES: u32 = 2048;

/// The management server's version and settings, and the caller's account.
#[derive(Clone, Debug)]
pub struct Settings {
    /// As `listCapabilities` reports it.
    pub version: String,
    /// The valid API keys, with their secrets.
    pub keys: BTreeMap<String, String>,
    /// The role of the keys' account.
    pub role: Role,
    /// More commands that it lacks, as a custom role may.
    pub denied: BTreeSet<String>,
    /// Whether all resources belong to the project [`Cloud::project`], and so are hidden without `projectid`.
    pub in_project: bool,
    /// `default.page.size`.
    pub page_size: usize,
    /// `api.throttling.max`.
    pub throttle: Option<u32>,
    /// `api.throttling.interval`.
    pub throttle_interval: Duration,
    /// Whether the keys' account is a member of the projects.
    pub is_project_member: bool,
    /// Whether a VPC's offering has the service `Firewall`, as it can from 4.23. A tier need not show it.
    pub vpc_firewall: bool,
    /// Whether a VPC's offering is in conserve mode, as it can be from 4.23.
    pub vpc_conserve_mode: bool,
    /// The account's limit on public addresses.
    pub address_limit: usize,
    /// How long a job takes.
    pub job_time: Duration,
    /// How long a call holds its lock on the account or an address. With zero nothing is locked.
    pub lock_time: Duration,
    /// Whether the jobs of one network wait for each other, as on a real server.
    pub serial_jobs: bool,
    /// Whether the router takes UDP rules. The stock virtual router does not.
    pub udp: bool,
    /// Whether the controller is launched to route the pod networks.
    pub routes_pods: bool,
    /// How far the server's clock is behind this machine's.
    pub clock_behind: SignedDuration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            version: "4.22.0.0".into(),
            keys: BTreeMap::from([key_pair(0)]),
            role: Role::RootAdmin,
            denied: BTreeSet::new(),
            in_project: false,
            page_size: 500,
            throttle: None,
            throttle_interval: Duration::from_secs(1),
            is_project_member: true,
            vpc_firewall: false,
            vpc_conserve_mode: false,
            address_limit: usize::MAX,
            job_time: Duration::ZERO,
            lock_time: Duration::ZERO,
            serial_jobs: false,
            udp: false,
            routes_pods: false,
            clock_behind: SignedDuration::ZERO,
        }
    }
}

type Effect = Box<dyn FnOnce(&mut Cloud) -> Response + Send>;

/// An unfinished job.
pub(crate) struct Queued {
    pub id: String,
    pub command: String,
    pub due: Instant,
    /// The network in whose queue it waits.
    pub network: Option<String>,
    /// The record that the command wrote before it responded, which a failure takes back.
    pub created: Option<String>,
    /// The entity in the parameter `id`.
    pub subject: Option<String>,
    pub effect: Effect,
}

#[derive(Default)]
pub(crate) struct Jobs {
    pub queue: Vec<Queued>,
    pub finished: HashMap<String, Response>,
    pub cancelled: Vec<String>,
    /// When each job was created, and the record that its command wrote.
    pub origins: HashMap<String, (Timestamp, Option<String>)>,
}

/// One account's part of a CloudStack installation. Maps are keyed by id, and ids sort oldest first.
pub struct Cloud {
    /// See [`Settings`].
    pub settings: Settings,
    /// The id of the project `cluster`.
    pub project: String,
    /// The id of the project `empty`, which never holds anything.
    pub empty_project: String,
    /// The id of the network that new VMs join.
    pub network: String,
    /// Virtual machines.
    pub vms: BTreeMap<String, Vm>,
    /// Guest networks.
    pub networks: BTreeMap<String, Network>,
    /// The pool of public addresses.
    pub addresses: BTreeMap<String, Address>,
    /// Load balancer rules.
    pub rules: BTreeMap<String, Rule>,
    /// The static routes of all VPCs.
    pub routes: BTreeMap<String, StaticRoute>,
    /// The ids of the uploaded certificates.
    pub certificates: BTreeSet<String>,
    /// The ids of the certificates that other accounts have uploaded.
    pub foreign_certificates: BTreeSet<String>,
    /// The ids of the rules and routes whose job was cancelled, and that the router has not been given.
    pub(crate) unapplied: BTreeSet<String>,
    /// Firewall rules.
    pub firewall: BTreeMap<String, FirewallRule>,
    /// The names of ACL lists.
    pub acl_lists: BTreeMap<String, String>,
    /// The ids of the lists that belong to no VPC, which only a root admin may edit.
    pub global_acl_lists: BTreeSet<String>,
    /// The items of all ACL lists.
    pub acl_items: BTreeMap<String, AclItem>,
    /// The next job of each of these commands fails with code 530.
    pub failing_jobs: Vec<String>,
    /// Jobs of these commands do not finish while they are named here.
    pub held_jobs: Vec<String>,
    /// The ids of the rules and ACL items whose deletion has begun.
    pub revoked: BTreeSet<String>,
    /// Each list's highest number, as the present call read it.
    pub(crate) acl_numbers_read: BTreeMap<String, u32>,
    /// How often a call has found its lock taken.
    pub lock_waits: usize,
    pub(crate) locks: Locks,
    pub(crate) jobs: Jobs,
    pub(crate) throttle: Throttle,
    pub(crate) issued: HashSet<String>,
    nics_made: u32,
}

impl Default for Cloud {
    /// An isolated network with its source NAT address, and a pool of free addresses.
    fn default() -> Self {
        let mut cloud = Self {
            settings: Settings::default(),
            project: String::new(),
            empty_project: String::new(),
            network: String::new(),
            vms: BTreeMap::new(),
            networks: BTreeMap::new(),
            addresses: BTreeMap::new(),
            rules: BTreeMap::new(),
            routes: BTreeMap::new(),
            certificates: BTreeSet::new(),
            foreign_certificates: BTreeSet::new(),
            unapplied: BTreeSet::new(),
            firewall: BTreeMap::new(),
            acl_lists: BTreeMap::new(),
            acl_items: BTreeMap::new(),
            failing_jobs: Vec::new(),
            held_jobs: Vec::new(),
            revoked: BTreeSet::new(),
            global_acl_lists: BTreeSet::new(),
            acl_numbers_read: BTreeMap::new(),
            lock_waits: 0,
            locks: Locks::new(),
            jobs: Jobs::default(),
            throttle: Throttle::default(),
            issued: HashSet::new(),
            nics_made: 0,
        };
        cloud.project = cloud.new_id();
        cloud.empty_project = cloud.new_id();
        for offset in 0..PUBLIC_ADDRESSES {
            let id = cloud.new_id();
            let ip = Ipv4Addr::from_bits(FIRST_PUBLIC_ADDRESS.to_bits() + offset).to_string();
            cloud.addresses.insert(id, Address { ip, ..Address::default() });
        }
        cloud.use_network(Network {
            vpc: None,
            acl: None,
            services: names(&["Dns", "Firewall", "Lb", "SourceNat"]),
            provider: "VirtualRouter".into(),
            schemes: "Public",
        });
        cloud
    }
}

impl Cloud {
    /// A UUID that the server knows from now on.
    pub fn new_id(&mut self) -> String {
        let id = format!("c10d57ac-0000-4000-8000-{:012x}", self.issued.len());
        self.issued.insert(id.clone());
        id
    }

    /// Makes a VPC tier whose ACL list has the given name, and lets new VMs join it.
    pub fn use_vpc(&mut self, acl_list: &str) {
        let (vpc, acl) = (self.new_id(), self.new_id());
        self.acl_lists.insert(acl.clone(), acl_list.into());
        let services = names(&["Dns", "Lb", "NetworkACL", "SourceNat"]);
        self.use_network(Network {
            vpc: Some(vpc),
            acl: Some(acl),
            services,
            provider: "VpcVirtualRouter".into(),
            schemes: "Public",
        });
    }

    fn use_network(&mut self, network: Network) {
        self.network = self.new_id();
        self.networks.insert(self.network.clone(), network);
        if let Some(address) = self.reserve_address().and_then(|id| self.addresses.get_mut(&id)) {
            address.source_nat = true;
        }
    }

    /// Uploads a certificate and gives its id.
    pub fn add_certificate(&mut self) -> String {
        let id = self.new_id();
        self.certificates.insert(id.clone());
        id
    }

    /// The VPC of the network that new VMs join.
    pub fn vpc(&self) -> Option<&str> {
        self.networks.get(&self.network)?.vpc.as_deref()
    }

    /// Starts a VM and gives its id.
    pub fn add_vm(&mut self, name: &str) -> String {
        let id = self.new_id();
        let vm = Vm {
            name: name.into(),
            state: "Running".into(),
            zone: "zone-1".into(),
            offering: "Medium Instance".into(),
            nics: vec![self.new_nic()],
            ipv6: None,
            public_ip: None,
        };
        self.vms.insert(id.clone(), vm);
        id
    }

    pub(crate) fn new_nic(&mut self) -> (String, String) {
        self.nics_made += 1;
        (
            self.network.clone(),
            Ipv4Addr::from_bits(GUEST_GATEWAY.to_bits() + self.nics_made).to_string(),
        )
    }

    /// Expunges a VM, which also takes it out of every rule.
    pub fn remove_vm(&mut self, id: &str) {
        self.vms.remove(id);
        for rule in self.rules.values_mut() {
            rule.members.remove(id);
        }
    }

    /// The id of an address that an operator acquired for the current network long ago; `None` if none was free.
    pub fn reserve_address(&mut self) -> Option<String> {
        let vpc = self.networks.get(&self.network)?.vpc.clone();
        let (id, address) =
            self.addresses.iter_mut().find(|(_, address)| address.allocated.is_none())?;
        (address.state, address.allocated) = (AddressState::Allocated, Some(Timestamp::UNIX_EPOCH));
        address.network = vpc.is_none().then(|| self.network.clone());
        address.vpc = vpc;
        Some(id.clone())
    }

    /// Releases an address, with every rule on it. Up to 4.17.0 its tags stay.
    pub fn release_address(&mut self, id: &str) {
        let drops_tags = self.version() >= (17, 1);
        self.free_address(id);
        if let Some(address) = self.addresses.get_mut(id).filter(|_| drops_tags) {
            address.tags.clear();
        }
    }

    /// Every other way back to the pool, such as a failed acquisition, leaves the tags.
    pub(crate) fn free_address(&mut self, id: &str) {
        if let Some(address) = self.addresses.get_mut(id) {
            let Address { ip, tags, .. } = std::mem::take(address);
            *address = Address { ip, tags, ..Address::default() };
        }
        self.rules.retain(|_, rule| rule.address != id);
        self.firewall.retain(|_, rule| rule.address != id);
    }

    /// The allocated addresses other than those for source NAT, by id.
    pub fn acquired(&self) -> impl Iterator<Item = (&String, &Address)> {
        self.addresses
            .iter()
            .filter(|(_, address)| address.allocated.is_some() && !address.source_nat)
    }

    /// The numbers after the 4.
    fn version(&self) -> (u32, u32) {
        let mut numbers = self.settings.version.split('.').skip(1);
        let mut next = || numbers.next().and_then(|text| text.parse().ok()).unwrap_or(0);
        (next(), next())
    }

    pub(crate) fn is_at_least(&self, minor: u32) -> bool {
        self.version().0 >= minor
    }

    pub(crate) fn now(&self) -> Timestamp {
        sandbox::now() - self.settings.clock_behind
    }

    pub(crate) fn highest_acl_numbers(&self) -> BTreeMap<String, u32> {
        let highest = |list: &String| {
            let items = self.acl_items.values().filter(|item| item.list == *list);
            (list.clone(), items.map(|item| item.number).max().unwrap_or(0))
        };
        self.acl_lists.keys().map(highest).collect()
    }

    /// The `state` of a rule, route or ACL item. The server's own word, `Revoke`, is never listed.
    pub(crate) fn state_of(&self, id: &str, otherwise: &'static str) -> &'static str {
        match self.revoked.contains(id) {
            true => "Deleting",
            false if self.unapplied.contains(id) => "Add",
            false if self.firewall.contains_key(id) && self.job_on(id).is_some() => "Add",
            false => otherwise,
        }
    }

    pub(crate) fn has_firewall(&self, network: Option<&String>) -> bool {
        let is_tier = network.and_then(|id| self.networks.get(id)?.vpc.as_ref()).is_some();
        self.has_service(network, "Firewall") || (is_tier && self.settings.vpc_firewall)
    }

    pub(crate) fn has_service(&self, network: Option<&String>, service: &str) -> bool {
        network
            .and_then(|id| self.networks.get(id))
            .is_some_and(|network| network.services.iter().any(|s| s == service))
    }
}

/// The API key and secret that the given number of rotations leads to.
pub(crate) fn key_pair(rotations: usize) -> (String, String) {
    (format!("sandbox-api-key-{rotations}"), format!("sandbox-secret-key-{rotations}"))
}

fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.to_owned()).collect()
}
