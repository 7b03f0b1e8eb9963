//! The entities as the server lists them, with only the fields that are used.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::str::FromStr;

use ccm_core::{Error, Result, excerpt};
use k8s_openapi::jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

/// An entity with a listing command.
pub trait Listed: DeserializeOwned {
    const COMMAND: &'static str;
    /// The key of the items in the response.
    const KEY: &'static str;
    /// Whether the command takes `projectid` and `listall`.
    const SCOPED: bool;

    fn id(&self) -> &str;
}

macro_rules! listed {
    ($($kind:ty: $command:literal, $key:literal, scoped: $scoped:literal;)*) => {$(
        impl Listed for $kind {
            const COMMAND: &'static str = $command;
            const KEY: &'static str = $key;
            const SCOPED: bool = $scoped;

            fn id(&self) -> &str {
                &self.id
            }
        }
    )*};
}

listed! {
    Project: "listProjects", "project", scoped: false;
    Vm: "listVirtualMachines", "virtualmachine", scoped: true;
    Network: "listNetworks", "network", scoped: true;
    Vpc: "listVPCs", "vpc", scoped: true;
    Address: "listPublicIpAddresses", "publicipaddress", scoped: true;
    Rule: "listLoadBalancerRules", "loadbalancerrule", scoped: true;
    Member: "listLoadBalancerRuleInstances", "loadbalancerruleinstance", scoped: false;
    PortForward: "listPortForwardingRules", "portforwardingrule", scoped: true;
    FirewallRule: "listFirewallRules", "firewallrule", scoped: true;
    AclList: "listNetworkACLLists", "networkacllist", scoped: true;
    AclItem: "listNetworkACLs", "networkacl", scoped: true;
    StaticRoute: "listStaticRoutes", "staticroute", scoped: true;
    Internal: "listLoadBalancers", "loadbalancer", scoped: true;
    Policies: "listLBStickinessPolicies", "stickinesspolicies", scoped: false;
    Certificate: "listSslCerts", "sslcert", scoped: false;
}

#[derive(Clone, Debug, Deserialize)]
pub struct Project {
    pub id: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Vm {
    pub id: String,
    pub name: String,
    pub state: String,
    #[serde(rename = "zonename")]
    pub zone: String,
    #[serde(rename = "serviceofferingname")]
    pub offering: String,
    /// Its static NAT address.
    #[serde(rename = "publicip")]
    pub public_ip: Option<String>,
    /// Shown only to an admin.
    #[serde(rename = "hostname")]
    pub hypervisor: Option<String>,
    #[serde(rename = "nic")]
    pub nics: Box<[Nic]>,
}

impl Vm {
    pub fn is_destroyed(&self) -> bool {
        matches!(self.state.as_str(), "Destroyed" | "Expunging")
    }

    /// The id of its first NIC's network.
    pub fn network(&self) -> Option<&str> {
        self.nics.first().map(|nic| nic.network.as_str())
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Nic {
    #[serde(rename = "ipaddress")]
    pub ip: Option<String>,
    #[serde(rename = "ip6address")]
    pub ipv6: Option<String>,
    #[serde(rename = "networkid")]
    pub network: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Network {
    pub id: String,
    pub cidr: String,
    #[serde(rename = "vpcid")]
    pub vpc: Option<String>,
    #[serde(rename = "aclid")]
    pub acl: Option<String>,
    /// Absent on older servers.
    #[serde(rename = "aclname")]
    pub acl_name: Option<String>,
    #[serde(rename = "service")]
    pub services: Vec<NetworkService>,
    /// The VPC of a tier, which takes a call of its own.
    #[serde(skip)]
    pub parent: Vpc,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Vpc {
    id: String,
    #[serde(rename = "service")]
    services: Vec<NetworkService>,
    #[serde(rename = "vpcofferingconservemode")]
    is_in_conserve_mode: bool,
}

impl Network {
    pub fn offers(&self, service: &str) -> bool {
        self.services.iter().any(|offered| offered.name == service)
    }

    /// From 4.23 a VPC can have a firewall, which its tiers need not show.
    pub fn has_firewall(&self) -> bool {
        self.offers("Firewall") || self.parent.services.iter().any(|it| it.name == "Firewall")
    }

    /// Whether the server refuses a new rule on an address that has any firewall rule.
    pub fn needs_rules_first(&self) -> bool {
        self.vpc.is_some() && self.has_firewall() && !self.parent.is_in_conserve_mode
    }

    /// A capability of the service `Lb`, as the provider words it; empty if it has none of this name.
    pub fn lb_capability(&self, name: &str) -> &str {
        let mut all = self.lb().flat_map(|it| &it.capabilities);
        all.find(|capability| capability.name == name).map_or("", |capability| &capability.value)
    }

    /// Whether it has load balancers of the scheme `Internal` or `Public`. An older server names none.
    pub fn has_scheme(&self, scheme: &str) -> bool {
        match self.lb_capability("LbSchemes") {
            "" => scheme == "Public",
            schemes => schemes.split(',').any(|it| it.trim().eq_ignore_ascii_case(scheme)),
        }
    }

    /// The names of what provides the service `Lb`, such as `VirtualRouter`.
    pub fn lb_providers(&self) -> Vec<&str> {
        self.lb().flat_map(|it| &it.providers).map(|it| it.name.as_str()).collect()
    }

    fn lb(&self) -> impl Iterator<Item = &NetworkService> {
        self.services.iter().filter(|service| service.name == "Lb")
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NetworkService {
    pub name: String,
    #[serde(rename = "provider")]
    providers: Vec<Property>,
    #[serde(rename = "capability")]
    capabilities: Vec<Property>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Property {
    name: String,
    value: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum AddressState {
    Free,
    /// The account has it, and a job has yet to give it to a network.
    Allocating,
    Allocated,
    /// Set aside for the account, in no network.
    Reserved,
    Releasing,
    #[default]
    #[serde(other)]
    Unknown,
}

/// One holding of an address. The next holder gets the same id, and another time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allocation {
    pub id: String,
    /// In UTC, whatever the server's time zone.
    pub time: String,
}

/// A public address.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Address {
    pub id: String,
    #[serde(rename = "ipaddress")]
    pub ip: String,
    /// When it was acquired; absent while it is free.
    pub allocated: Option<String>,
    pub state: AddressState,
    #[serde(rename = "issourcenat")]
    pub is_source_nat: bool,
    #[serde(rename = "isstaticnat")]
    pub is_static_nat: bool,
    #[serde(rename = "issystem")]
    pub is_system: bool,
    /// The guest network. In a VPC there is none before the first rule.
    #[serde(rename = "associatednetworkid")]
    pub network: Option<String>,
    #[serde(rename = "vpcid")]
    pub vpc: Option<String>,
    pub tags: Vec<Tag>,
    /// 0 while a job on it is under way.
    #[serde(rename = "jobstatus")]
    pub job_status: Option<u8>,
}

impl Address {
    pub fn allocated_at(&self) -> Option<Timestamp> {
        self.allocated.as_ref()?.parse().ok()
    }

    /// `None` while it is free.
    pub fn allocation(&self) -> Option<Allocation> {
        let time =
            self.allocated_at().map(|at| at.to_string()).or_else(|| self.allocated.clone())?;
        Some(Allocation { id: self.id.clone(), time })
    }

    /// Whether it takes rules.
    pub fn is_usable(&self) -> bool {
        self.state == AddressState::Allocated
    }

    /// Whether it can be asked for by number.
    pub fn is_available(&self) -> bool {
        matches!(self.state, AddressState::Free | AddressState::Reserved)
    }

    /// Whether it is in a state that only a job ends.
    pub fn is_in_transition(&self) -> bool {
        matches!(self.state, AddressState::Allocating | AddressState::Releasing)
    }

    pub fn has_job(&self) -> bool {
        self.job_status == Some(0)
    }

    /// Whether it has been given to another network or VPC.
    pub fn is_outside(&self, network: &Network) -> bool {
        self.network.as_ref().is_some_and(|id| *id != network.id)
            || (self.vpc.is_some() && self.vpc != network.vpc)
    }

    pub fn tag(&self, key: &str) -> Option<&str> {
        self.tags.iter().find(|tag| tag.key == key).map(|tag| tag.value.as_str())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Tag {
    pub key: String,
    pub value: String,
}

/// A load balancer rule, public or internal.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Rule {
    pub id: String,
    pub name: String,
    pub description: String,
    pub algorithm: String,
    /// In any case, and empty for TCP.
    pub protocol: String,
    #[serde(rename = "publicip", alias = "sourceipaddress")]
    pub ip: String,
    #[serde(rename = "publicipid")]
    pub address: String,
    #[serde(rename = "publicport", deserialize_with = "port")]
    pub public_port: u16,
    #[serde(rename = "privateport", deserialize_with = "port")]
    pub private_port: u16,
    #[serde(rename = "networkid")]
    pub network: String,
    #[serde(rename = "cidrlist")]
    pub cidrs: String,
    pub state: String,
    /// For a public rule, this and the next two each take a call of their own.
    #[serde(rename = "loadbalancerinstance")]
    pub members: Vec<Member>,
    #[serde(skip)]
    pub policies: Vec<Policy>,
    #[serde(skip)]
    pub certificate: Option<String>,
}

/// A VM behind a rule.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Member {
    pub id: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PortForward {
    pub id: String,
    #[serde(rename = "publicport", deserialize_with = "port")]
    pub start_port: u16,
    #[serde(rename = "publicendport", deserialize_with = "port")]
    pub end_port: u16,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct FirewallRule {
    pub id: String,
    #[serde(rename = "ipaddressid")]
    pub address: String,
    pub protocol: String,
    /// 0 if the rule has no ports.
    #[serde(rename = "startport", deserialize_with = "port")]
    pub start_port: u16,
    #[serde(rename = "endport", deserialize_with = "port")]
    pub end_port: u16,
    #[serde(rename = "cidrlist")]
    pub cidrs: String,
    pub state: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct AclList {
    pub id: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct AclItem {
    pub id: String,
    pub protocol: String,
    #[serde(rename = "startport", deserialize_with = "port")]
    pub start_port: u16,
    #[serde(rename = "endport", deserialize_with = "port")]
    pub end_port: u16,
    pub action: String,
    #[serde(rename = "traffictype")]
    pub traffic: String,
    pub reason: String,
    pub state: String,
}

/// A route of a VPC. One that leads to a private gateway has no next hop.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct StaticRoute {
    pub id: String,
    pub cidr: String,
    pub nexthop: String,
    pub state: String,
    pub tags: Vec<Tag>,
}

/// One port of an internal load balancer, which is listed in a shape of its own.
#[derive(Clone, Debug, Deserialize)]
pub struct Internal {
    id: String,
    #[serde(flatten)]
    rule: Rule,
    #[serde(default, rename = "loadbalancerrule")]
    ports: Vec<InternalPort>,
}

impl Rule {
    /// Whether the server died, or lost the router, between storing the rule and applying it.
    pub fn is_unapplied(&self) -> bool {
        self.state == UNAPPLIED && !self.members.is_empty()
    }
}

impl From<Internal> for Rule {
    fn from(Internal { id, rule, mut ports }: Internal) -> Self {
        let InternalPort { source, instance, state } = ports.pop().unwrap_or_default();
        Self { id, public_port: source, private_port: instance, state, ..rule }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct InternalPort {
    #[serde(rename = "sourceport", deserialize_with = "port")]
    source: u16,
    #[serde(rename = "instanceport", deserialize_with = "port")]
    instance: u16,
    state: String,
}

/// The stickiness policies of a rule.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Policies {
    #[serde(rename = "lbruleid")]
    pub id: String,
    #[serde(rename = "stickinesspolicy")]
    pub policies: Vec<Policy>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Policy {
    pub id: String,
    pub name: String,
    pub description: String,
    #[serde(rename = "methodname")]
    pub method: String,
    pub params: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Certificate {
    pub id: String,
}

/// The `state` of a rule or ACL item whose deletion has begun.
pub const DELETING: &str = "Deleting";
/// The `state` of a rule that is stored, and that the router has not been given.
pub const UNAPPLIED: &str = "Add";

/// Ports come as numbers or as text, by command and by version.
fn port<'de, D: Deserializer<'de>>(input: D) -> Result<u16, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Port {
        Number(u16),
        Text(String),
    }
    match Port::deserialize(input)? {
        Port::Number(port) => Ok(port),
        Port::Text(text) if text.is_empty() => Ok(0),
        Port::Text(text) => text.parse().map_err(serde::de::Error::custom),
    }
}

/// The first three numbers of the server's version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut numbers = text.split(['.', '-']).map_while(|part| part.parse().ok());
        let invalid = || format!("\"{:.40}\" is not a CloudStack version", excerpt(text));
        let (major, minor) =
            numbers.next().zip(numbers.next()).ok_or_else(|| Error::transient(invalid()))?;
        Ok(Self(major, minor, numbers.next().unwrap_or(0)))
    }
}

impl Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// Whether `text` has the shape of an entity's id.
pub fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}
