//! What one Cattle project (an "environment" in the UI) holds.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use serde_json::{Map, Value};
use tokio::time::Instant;

/// The id of the simulated project.
pub const PROJECT_ID: &str = "1a5";
pub const OTHER_PROJECT_ID: &str = "1a7";

/// A host's row in Cattle. Tests edit it freely.
#[derive(Clone, Debug)]
pub struct Host {
    /// What provider IDs are made of.
    pub uuid: String,
    /// The machine's own name.
    pub hostname: String,
    /// The display name, if an operator gave one.
    pub name: Option<String>,
    /// The stored state. While it is `active`, the API shows `agent_state` in its place.
    pub state: String,
    /// The state of the link to the host's agent.
    pub agent_state: String,
    /// The mirror of the host's address.
    pub agent_ip: Option<String>,
    /// The rows behind the `ipAddresses` link, each with its state.
    pub addresses: Vec<(String, String)>,
    /// Host labels.
    pub labels: BTreeMap<String, String>,
    /// The ports that containers other than balancers publish on it.
    pub ports: Vec<u16>,
}

impl Host {
    /// An active host with one address.
    pub fn new(hostname: &str, address: &str) -> Self {
        let mut host = Self {
            uuid: sandbox::uuid().to_string(),
            hostname: hostname.to_owned(),
            name: None,
            state: "active".to_owned(),
            agent_state: "active".to_owned(),
            agent_ip: None,
            addresses: Vec::new(),
            labels: BTreeMap::new(),
            ports: Vec::new(),
        };
        host.set_address(Some(address));
        host
    }

    /// Changes the address in both places, as the agent does.
    pub fn set_address(&mut self, address: Option<&str>) {
        self.agent_ip = address.map(str::to_owned);
        self.addresses =
            address.map(|address| (address.to_owned(), "active".to_owned())).into_iter().collect();
    }

    /// The provider ID of this host's Node.
    pub fn provider_id(&self) -> String {
        format!("rancher://{}", self.uuid)
    }

    /// Whether removal has finished, which is when `removed` gets its timestamp.
    pub(crate) fn is_removed(&self) -> bool {
        matches!(self.state.as_str(), "removed" | "purging" | "purged")
    }

    pub(crate) fn is_leaving_or_removed(&self) -> bool {
        self.state == "removing" || self.is_removed()
    }
}

pub struct Stack {
    pub name: String,
    pub external_id: Option<String>,
    pub state: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Balancer,
    External,
}

impl Kind {
    pub fn schema(self) -> &'static str {
        match self {
            Self::Balancer => "loadBalancerService",
            Self::External => "externalService",
        }
    }

    pub fn collection(self) -> &'static str {
        match self {
            Self::Balancer => "loadbalancerservices",
            Self::External => "externalservices",
        }
    }
}

/// A service of either kind. They share one id space, and one name space per stack.
pub struct Service {
    pub kind: Kind,
    pub name: String,
    pub stack: u64,
    pub state: &'static str,
    /// Why the service cannot finish its transition.
    pub message: Option<String>,
    /// Whether its containers fail their health check.
    pub is_unhealthy: bool,
    /// Whether activation follows creation, with no request for it.
    pub starts_on_create: bool,
    /// The writable fields other than `name` and the port rules, as last sent.
    pub fields: Map<String, Value>,
    pub rules: Vec<Rule>,
    pub links: BTreeSet<u64>,
    /// Links that `setservicelinks` dropped and that still show.
    pub fading_links: BTreeSet<u64>,
    /// The services of the rules that an update has replaced, until its process has run.
    pub formerly_ruled: BTreeSet<u64>,
    /// The hosts that run the balancer's containers.
    pub placed_on: Vec<u64>,
    /// The address that each of those hosts had when the container started. The balancer's own
    /// `publicEndpoints` keep it, and only the host's follow a change.
    pub started_at: BTreeMap<u64, Option<String>>,
    /// The ports in `publicEndpoints`, which trail the launch config.
    pub published: Vec<u16>,
    /// Counts the processes started, so that one that was overtaken does not finish.
    pub epoch: u64,
}

impl Service {
    pub fn is_live(&self) -> bool {
        !matches!(self.state, "removing" | "removed")
    }

    pub fn all_links(&self) -> impl Iterator<Item = u64> + '_ {
        self.links.union(&self.fading_links).copied()
    }

    /// The process of an update links each service that has a rule, and unlinks each that has lost its last.
    pub fn link_as_ruled(&mut self) {
        let unruled = std::mem::take(&mut self.formerly_ruled);
        self.links.retain(|link| !unruled.contains(link));
        self.links.extend(self.rules.iter().map(|rule| rule.service));
    }

    pub fn links_to(&self, target: u64) -> bool {
        self.links.contains(&target) || self.fading_links.contains(&target)
    }

    /// The entries of `launchConfig.ports`.
    pub fn port_specs(&self) -> Vec<String> {
        strings(self.fields.get("launchConfig").and_then(|config| config.get("ports")))
    }

    pub fn external_addresses(&self) -> Vec<String> {
        strings(self.fields.get("externalIpAddresses"))
    }
}

fn strings(list: Option<&Value>) -> Vec<String> {
    list.and_then(Value::as_array)
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .map(str::to_owned)
        .collect()
}

#[derive(Clone, PartialEq, Eq)]
pub struct Rule {
    pub source_port: u16,
    pub target_port: u16,
    pub protocol: &'static str,
    pub service: u64,
    pub backend_name: Option<Box<str>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Process {
    ActivateStack(u64),
    /// Ends the transition of a service, unless a later one has replaced it.
    Transition {
        service: u64,
        epoch: u64,
    },
    Publish(u64),
    DropLinks(u64),
}

pub struct Project {
    pub hosts: BTreeMap<u64, Host>,
    pub stacks: BTreeMap<u64, Stack>,
    pub services: BTreeMap<u64, Service>,
    /// The stack and lower-case name of every service that has not finished its removal.
    pub service_names: HashMap<(u64, String), u64>,
    pub settings: BTreeMap<String, String>,
    /// How long a process takes.
    pub process_time: Duration,
    /// How much longer a balancer's activation takes.
    pub start_up_time: Duration,
    /// Whether processes finish only when told to.
    pub paused: bool,
    /// By the time at which they are due.
    pub(super) running: BTreeSet<(Instant, Process)>,
    pub(super) last_id: u64,
}

impl Default for Project {
    fn default() -> Self {
        let settings =
            [("api.host", ""), ("lb.instance.image", "rancher/lb-service-haproxy:v0.9.14")];
        Self {
            hosts: BTreeMap::new(),
            stacks: BTreeMap::new(),
            services: BTreeMap::new(),
            service_names: HashMap::new(),
            settings: settings
                .into_iter()
                .map(|(name, value)| (name.to_owned(), value.to_owned()))
                .collect(),
            process_time: Duration::ZERO,
            start_up_time: Duration::ZERO,
            paused: false,
            running: BTreeSet::new(),
            last_id: 0,
        }
    }
}

impl Project {
    pub fn add_host(&mut self, host: Host) {
        let id = self.next_id();
        self.hosts.insert(id, host);
    }

    pub(super) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

/// The prefix that turns a row number into an id of the API.
#[derive(Clone, Copy)]
pub struct IdPrefix(&'static str);

pub const HOST: IdPrefix = IdPrefix("1h");
pub const STACK: IdPrefix = IdPrefix("1st");
pub const SERVICE: IdPrefix = IdPrefix("1s");

impl IdPrefix {
    pub fn format(self, row: u64) -> String {
        format!("{}{row}", self.0)
    }

    pub fn parse(self, id: &str) -> Option<u64> {
        id.strip_prefix(self.0)?.parse().ok()
    }
}
