//! The slim Node.
#![allow(missing_docs, reason = "the fields are Kubernetes' own")]

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::meta::{Meta, Object, Resource, exact_list};
use crate::config::parse_bool;
use crate::{Error, Result};

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const AUTOSCALER: &str = "ToBeDeletedByClusterAutoscaler";
/// The second is the taint of releases before 1.0.
const KARPENTER: [&str; 2] = ["karpenter.sh/disrupted", "karpenter.sh/disruption"];

/// The parts of a Node that controllers and providers read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Node {
    pub metadata: Meta,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NodeSpec {
    /// Empty until the Node is initialised.
    #[serde(rename = "providerID")]
    pub provider_id: String,
    #[serde(rename = "podCIDRs", deserialize_with = "exact_list")]
    pub pod_cidrs: Vec<String>,
    #[serde(deserialize_with = "exact_list")]
    pub taints: Vec<Taint>,
    /// Whether it is cordoned.
    pub unschedulable: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NodeStatus {
    #[serde(deserialize_with = "exact_list")]
    pub addresses: Vec<NodeAddress>,
    #[serde(deserialize_with = "exact_list")]
    pub conditions: Vec<NodeCondition>,
}

/// A condition without its timestamps, so that a heartbeat changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NodeCondition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
}

/// A whole taint, since the list can only be written back as a whole.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Taint {
    pub key: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub value: String,
    pub effect: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_added: Option<String>,
}

/// The `type` of a Node address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[non_exhaustive]
pub enum AddressKind {
    #[serde(rename = "InternalIP")]
    InternalIp,
    #[serde(rename = "ExternalIP")]
    ExternalIp,
    #[serde(rename = "InternalDNS")]
    InternalDns,
    #[serde(rename = "ExternalDNS")]
    ExternalDns,
    Hostname,
    /// The API server accepts any word here.
    #[serde(untagged)]
    Other(String),
}

/// One entry of `status.addresses`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[non_exhaustive]
pub struct NodeAddress {
    #[serde(rename = "type")]
    pub kind: AddressKind,
    pub address: String,
}

impl NodeAddress {
    pub fn new(kind: AddressKind, address: impl ToString) -> Self {
        Self { kind, address: address.to_string() }
    }

    pub fn internal(address: impl ToString) -> Self {
        Self::new(AddressKind::InternalIp, address)
    }

    pub fn external(address: impl ToString) -> Self {
        Self::new(AddressKind::ExternalIp, address)
    }

    pub fn hostname(name: impl ToString) -> Self {
        Self::new(AddressKind::Hostname, name)
    }

    /// The address as an IP, unless it is a name.
    pub fn ip(&self) -> Option<IpAddr> {
        parse_ip(&self.address)
    }
}

/// Kubernetes has always read leading zeros in an IPv4 address as decimal.
fn parse_ip(text: &str) -> Option<IpAddr> {
    let octet = |part: &str| part.parse::<u8>().ok().filter(|_| !part.starts_with('+'));
    match text.split('.').map(octet).collect::<Option<Vec<u8>>>() {
        Some(octets) => <[u8; 4]>::try_from(octets).ok().map(IpAddr::from),
        None => text.parse::<IpAddr>().ok().map(|ip| ip.to_canonical()),
    }
}

impl Object for Node {
    const RESOURCE: Resource = Resource::new("", "v1", "Node", "nodes");

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    /// A heartbeat changes only the resource version, of all that is kept.
    fn is_same_as(&self, old: &Self) -> bool {
        let resource_version = self.metadata.resource_version.clone();
        self.status == old.status
            && self.spec == old.spec
            && self.metadata == Meta { resource_version, ..old.metadata.clone() }
    }
}

impl Node {
    /// The annotation in which the kubelet reports its `--node-ip`.
    pub const PROVIDED_IP: &'static str = "alpha.kubernetes.io/provided-node-ip";
    pub(crate) const UNINITIALIZED: &'static str = "node.cloudprovider.kubernetes.io/uninitialized";
    pub(crate) const SHUTDOWN: &'static str = "node.cloudprovider.kubernetes.io/shutdown";
    pub(crate) const UNMANAGED: &'static str = "ccm.k8s.rs/unmanaged";

    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    /// The provider ID, once there is one.
    pub fn provider_id(&self) -> Option<&str> {
        Some(self.spec.provider_id.as_str()).filter(|id| !id.is_empty())
    }

    /// Whether the condition of this type is `True`.
    pub fn has_condition(&self, kind: &str) -> bool {
        self.status
            .conditions
            .iter()
            .any(|condition| condition.kind == kind && condition.status == "True")
    }

    pub fn is_ready(&self) -> bool {
        self.has_condition("Ready")
    }

    pub(crate) fn has_taint(&self, key: &str) -> bool {
        self.spec.taints.iter().any(|taint| taint.key == key)
    }

    /// Whether it still waits for a cloud controller manager.
    pub fn is_uninitialized(&self) -> bool {
        self.has_taint(Self::UNINITIALIZED)
    }

    /// Whether the operator marked it as not ours. Any value but a plain "false" counts, since
    /// leaving a Node alone is the safe reading of a typo.
    pub fn is_unmanaged(&self) -> bool {
        self.has_label_switch(Self::UNMANAGED)
    }

    /// Upstream's rule for load balancer members, in which readiness plays no part.
    pub fn may_be_member(&self) -> bool {
        !self.is_excluded_from_load_balancers() && !self.metadata.is_terminating()
    }

    /// Whether the standard label or the autoscaler's taint keeps it out of load balancers.
    pub fn is_excluded_from_load_balancers(&self) -> bool {
        self.has_exclusion_label() || self.has_taint(AUTOSCALER)
    }

    pub(crate) fn has_exclusion_label(&self) -> bool {
        self.has_label_switch(EXCLUDED)
    }

    /// Whether someone is taking it out of service. `kubectl drain`, kured and Cluster API cordon a
    /// Node, while the cluster autoscaler and Karpenter taint it.
    pub(crate) fn is_leaving(&self) -> bool {
        let is_removal =
            |taint: &Taint| taint.key == AUTOSCALER || KARPENTER.contains(&&*taint.key);
        self.spec.unschedulable
            || self.metadata.is_terminating()
            || self.spec.taints.iter().any(is_removal)
    }

    /// A copy without the signs that keep a Node out of load balancers.
    pub(crate) fn readmitted(&self) -> Self {
        let mut node = self.clone();
        node.metadata.labels.remove(EXCLUDED);
        node.metadata.deletion_timestamp = None;
        node.spec.taints.retain(|taint| taint.key != AUTOSCALER);
        node
    }

    /// The kubelet's `--node-ip`: nothing, one address, or one of each family.
    pub fn provided_ips(&self) -> Result<Vec<IpAddr>> {
        let Some(text) = self.metadata.annotation(Self::PROVIDED_IP) else { return Ok(Vec::new()) };
        let is_valid = |ips: &Vec<IpAddr>| match ips[..] {
            [_] => true,
            [first, second] => {
                first.is_ipv4() != second.is_ipv4() && !ips.iter().any(IpAddr::is_unspecified)
            }
            _ => false,
        };
        text.split(',').map(parse_ip).collect::<Option<Vec<_>>>().filter(is_valid).ok_or_else(|| {
            Error::invalid(format!("annotation {}: \"{}\" is not usable", Self::PROVIDED_IP, crate::text::Clipped(text, 100)))
                .remedy("give the kubelet's --node-ip one address, or one of each family joined by a comma")
        })
    }

    fn has_label_switch(&self, name: &str) -> bool {
        self.metadata.label(name).is_some_and(|value| !matches!(parse_bool(value), Ok(false)))
    }
}
