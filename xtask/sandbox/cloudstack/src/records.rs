//! The entities of the simulated cloud.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::Timestamp;

/// A virtual machine.
#[derive(Clone, Debug, Default)]
pub struct Vm {
    /// Its host name, which need not be unique.
    pub name: String,
    /// `Running`, `Stopped`, `Destroyed` and so on.
    pub state: String,
    /// The zone's name.
    pub zone: String,
    /// The service offering's name.
    pub offering: String,
    /// The network id and address of each NIC.
    pub nics: Vec<(String, String)>,
    /// The IPv6 address of its first NIC.
    pub ipv6: Option<String>,
    /// Its static NAT address.
    pub public_ip: Option<String>,
}

/// An isolated network, or a tier of a VPC.
#[derive(Clone, Debug)]
pub struct Network {
    /// The VPC of a tier.
    pub vpc: Option<String>,
    /// The id of a tier's ACL list.
    pub acl: Option<String>,
    /// Service names, such as `Lb` and `Firewall`.
    pub services: Vec<String>,
    /// What provides them, such as `VirtualRouter` or `Netris`.
    pub provider: String,
    /// Its `LbSchemes`: `Public`, `Internal` or both.
    pub schemes: &'static str,
}

/// Where a public address is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AddressState {
    /// In the pool.
    #[default]
    Free,
    /// The account has it, and a job has yet to give it to a network.
    Allocating,
    /// Ready for rules.
    Allocated,
    /// Set aside for the account, in no network.
    Reserved,
    /// On its way back to the pool.
    Releasing,
}

/// A public address, free or allocated.
#[derive(Clone, Debug, Default)]
pub struct Address {
    /// The address itself.
    pub ip: String,
    /// See [`AddressState`].
    pub state: AddressState,
    /// When the account acquired it; `None` while it is free.
    pub allocated: Option<Timestamp>,
    /// Its guest network. An address of a VPC has none until its first rule.
    pub network: Option<String>,
    /// Its VPC.
    pub vpc: Option<String>,
    /// Whether the network's outbound traffic uses it.
    pub source_nat: bool,
    /// Whether it is mapped whole to one VM.
    pub static_nat: bool,
    /// Public ports with a port-forwarding rule.
    pub forwarded_ports: Vec<u16>,
    /// Resource tags.
    pub tags: BTreeMap<String, String>,
}

/// A load balancer rule.
#[derive(Clone, Debug, Default)]
pub struct Rule {
    /// Not unique.
    pub name: String,
    /// Searched by `keyword`, like the name.
    pub description: Option<String>,
    /// The id of its public address.
    pub address: String,
    /// The id of its guest network.
    pub network: String,
    /// `roundrobin`, `leastconn` or `source`.
    pub algorithm: String,
    /// As it was sent, if it was.
    pub protocol: Option<String>,
    /// The port that clients use.
    pub public_port: u16,
    /// The port on the members.
    pub private_port: u16,
    /// The stored list, split at blanks as HAProxy does; everyone if empty.
    pub cidrs: Vec<String>,
    /// The list that the router still has, if the server died during an update. The state is `Add`.
    pub programmed_cidrs: Option<Vec<String>>,
    /// VM ids.
    pub members: BTreeSet<String>,
    /// For an internal load balancer, its address on the tier. It then has no public one.
    pub internal_ip: Option<String>,
    /// Its stickiness policy.
    pub policy: Option<Policy>,
    /// The id of the certificate with which it ends TLS.
    pub certificate: Option<String>,
}

/// A stickiness policy.
#[derive(Clone, Debug)]
pub struct Policy {
    /// Its UUID.
    pub id: String,
    /// Any text.
    pub name: String,
    /// Any text.
    pub description: Option<String>,
    /// `LbCookie`, `AppCookie` or `SourceBased`.
    pub method: String,
    /// As they were sent, up to 255 characters in all.
    pub parameters: BTreeMap<String, String>,
}

/// A static route of a VPC.
#[derive(Clone, Debug)]
pub struct StaticRoute {
    /// The id of its VPC.
    pub vpc: String,
    /// Its destination.
    pub cidr: String,
    /// The address that it leads to.
    pub next_hop: String,
    /// Resource tags.
    pub tags: BTreeMap<String, String>,
}

/// A firewall rule.
#[derive(Clone, Debug)]
pub struct FirewallRule {
    /// The id of its public address.
    pub address: String,
    /// `tcp`, `udp` or `icmp`.
    pub protocol: String,
    /// The first and last port, if it has ports.
    pub ports: Option<(u16, u16)>,
    /// Who is admitted.
    pub cidrs: Vec<String>,
}

/// An item of a network ACL list.
#[derive(Clone, Debug)]
pub struct AclItem {
    /// The id of its list.
    pub list: String,
    /// Its place in the list.
    pub number: u32,
    /// `tcp`, `udp`, `icmp`, `all` or a number.
    pub protocol: String,
    /// The first and last port, if it has ports.
    pub ports: Option<(u16, u16)>,
    /// `Allow` or `Deny`.
    pub action: String,
    /// `Ingress` or `Egress`.
    pub traffic: String,
    /// Whom it concerns.
    pub cidrs: Vec<String>,
    /// Free text.
    pub reason: Option<String>,
}
