//! The slim Service.
#![allow(missing_docs, reason = "the fields are Kubernetes' own")]

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize};

use super::meta::{Meta, Object, Resource, exact_list, null_as_default};
use crate::config::Annotation;
use crate::text::Clipped;
use crate::{Error, Result};

pub(crate) const SOURCE_RANGES: Annotation = Annotation::new(
    "service.beta.kubernetes.io/load-balancer-source-ranges",
    "comma list of CIDRs",
    "everyone",
    "Clients that may connect, when `spec.loadBalancerSourceRanges` is empty. Harvester and darvaza refuse it, and take only that field",
)
.restricting_access();

/// The parts of a Service that controllers and providers read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Service {
    pub metadata: Meta,
    pub spec: ServiceSpec,
    pub status: ServiceStatus,
}

/// Absent text is empty, and an absent port is 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ServiceSpec {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(deserialize_with = "exact_list")]
    pub ports: Vec<ServicePort>,
    pub load_balancer_class: Option<String>,
    #[serde(rename = "loadBalancerIP")]
    pub load_balancer_ip: String,
    #[serde(deserialize_with = "exact_list")]
    pub load_balancer_source_ranges: Vec<String>,
    #[serde(rename = "externalIPs", deserialize_with = "exact_list")]
    pub external_ips: Vec<String>,
    pub external_traffic_policy: String,
    pub health_check_node_port: u16,
    pub session_affinity: String,
    pub session_affinity_config: Option<serde_json::Value>,
    /// Sorted by key. A map would take ten times the memory.
    #[serde(deserialize_with = "pairs")]
    pub selector: Vec<(String, String)>,
    #[serde(deserialize_with = "exact_list")]
    pub ip_families: Vec<String>,
    pub ip_family_policy: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ServicePort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: u16,
    pub target_port: serde_json::Value,
    pub app_protocol: Option<String>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize,
)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
    /// One that Kubernetes added after this release.
    #[serde(other)]
    Unknown,
}

impl Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ServiceStatus {
    pub load_balancer: LoadBalancerStatus,
    #[serde(deserialize_with = "exact_list")]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LoadBalancerStatus {
    #[serde(deserialize_with = "exact_list")]
    pub ingress: Vec<Ingress>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub observed_generation: i64,
    pub last_transition_time: Option<String>,
}

/// One address of a load balancer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Ingress {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip_mode: Option<IpMode>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "exact_list")]
    pub ports: Vec<IngressPort>,
}

/// How traffic to the address reaches a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[non_exhaustive]
pub enum IpMode {
    /// Through a proxy, so the service proxy must not take a short cut.
    Proxy,
    /// With the address as its destination.
    #[serde(rename = "VIP", other)]
    Vip,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct IngressPort {
    pub port: i32,
    pub protocol: Protocol,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl IngressPort {
    pub fn new(port: u16, protocol: Protocol) -> Self {
        Self { port: port.into(), protocol, error: None }
    }
}

impl Ingress {
    pub fn ip(ip: impl ToString) -> Self {
        Self { ip: Some(ip.to_string()), ..Self::default() }
    }

    pub fn hostname(hostname: impl ToString) -> Self {
        Self { hostname: Some(hostname.to_string()), ..Self::default() }
    }

    #[must_use]
    pub fn with_ip_mode(self, mode: IpMode) -> Self {
        Self { ip_mode: Some(mode), ..self }
    }

    /// As the API server would store it: a mode beside every IP, and none without one.
    pub(crate) fn defaulted(self) -> Self {
        Self { ip_mode: self.ip.as_ref().map(|_| self.ip_mode.unwrap_or(IpMode::Vip)), ..self }
    }
}

impl Display for Ingress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.ip.as_deref().or(self.hostname.as_deref()).unwrap_or_default())
    }
}

impl Object for Service {
    const RESOURCE: Resource = Resource::new("", "v1", "Service", "services");

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn is_same_as(&self, old: &Self) -> bool {
        self == old
    }
}

impl Service {
    /// Equal for two states of a Service in which its owner asks for the same.
    pub(crate) fn digest(&self) -> u64 {
        let Self { metadata: meta, spec, .. } = self;
        crate::hash::hash(&(
            &meta.uid,
            &meta.annotations,
            &meta.labels,
            meta.is_terminating(),
            spec,
        ))
    }

    /// `namespace/name`.
    pub fn key(&self) -> String {
        self.metadata.key()
    }

    pub fn is_load_balancer(&self) -> bool {
        self.spec.kind == "LoadBalancer"
    }

    /// Whether a Node leads only to its own pods: `externalTrafficPolicy: Local`.
    pub fn is_local(&self) -> bool {
        self.spec.external_traffic_policy == "Local"
    }

    /// The addresses in its status.
    pub fn ingress(&self) -> &[Ingress] {
        &self.status.load_balancer.ingress
    }

    /// Whether its status has one of these addresses, which commas separate.
    pub fn is_at(&self, addresses: &str) -> bool {
        let mut published = self.ingress().iter().filter_map(|it| it.ip.as_deref());
        published.any(|ip| addresses.split(',').any(|it| it == ip))
    }

    /// Whether its status has an address, and none of these.
    pub(crate) fn is_elsewhere_than(&self, addresses: &str) -> bool {
        self.ingress().iter().any(|it| it.ip.is_some()) && !self.is_at(addresses)
    }

    /// Upstream's name for a load balancer. Clouds hold resources under it, so it never changes.
    pub fn default_load_balancer_name(&self) -> String {
        "a".chars().chain(self.metadata.uid.chars().filter(|&c| c != '-')).take(32).collect()
    }

    /// The node port that serves `/healthz` under `externalTrafficPolicy: Local`.
    pub fn health_check_node_port(&self) -> Option<u16> {
        let is_local = self.is_load_balancer() && self.is_local();
        Some(self.spec.health_check_node_port).filter(|&port| is_local && port != 0)
    }

    /// The clients that may connect: the field, else the standard annotation. Entries are masked and
    /// deduplicated, in the order written. An empty list means that nothing was asked for.
    pub fn source_ranges(&self) -> Result<Vec<IpNet>> {
        if self.spec.load_balancer_source_ranges.is_empty() {
            let parse = |text: &str| match text.trim() {
                "" => Ok(Vec::new()),
                text => parse_source_ranges(text.split(',')),
            };
            return Ok(SOURCE_RANGES.parse(&self.metadata, parse)?.unwrap_or_default());
        }
        parse_source_ranges(self.spec.load_balancer_source_ranges.iter().map(String::as_str))
            .map_err(|error| error.context("spec.loadBalancerSourceRanges"))
    }
}

/// Reads CIDRs as [`Service::source_ranges`] does, for a provider's own annotation.
pub fn parse_source_ranges<'a>(entries: impl Iterator<Item = &'a str>) -> Result<Vec<IpNet>> {
    let mut seen = std::collections::HashSet::new();
    let mut ranges = Vec::new();
    for entry in entries.map(str::trim) {
        let range = entry.parse::<IpNet>().map(|range| range.trunc()).map_err(|_| {
            Error::invalid(format!(
                "\"{}\" is not a CIDR; write one such as 192.0.2.0/24",
                Clipped(entry, 60)
            ))
        })?;
        if seen.insert(range) {
            ranges.push(range);
        }
    }
    Ok(ranges)
}

fn pairs<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<(String, String)>, D::Error> {
    let mut pairs = Vec::from_iter(null_as_default::<_, BTreeMap<_, _>>(input)?);
    pairs.shrink_to_fit();
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::service;

    fn ranges(field: &[&str], annotation: &str) -> Result<Vec<String>> {
        let service = service(json!({
            "metadata": {"annotations": {SOURCE_RANGES.name(): annotation}},
            "spec": {"loadBalancerSourceRanges": field},
        }));
        Ok(service.source_ranges()?.iter().map(ToString::to_string).collect())
    }

    #[test]
    fn source_ranges_come_from_the_field_then_the_annotation() {
        assert_eq!(ranges(&[" 10.0.0.1/8 ", "10.0.0.0/8"], "junk").unwrap(), ["10.0.0.0/8"]);
        assert_eq!(ranges(&[], "192.168.0.0/0, fd00::1/64").unwrap(), ["0.0.0.0/0", "fd00::/64"]);
        assert!(ranges(&[], " ").unwrap().is_empty());
        for bad in ["10.0.0.1/33", "10.0.0.1", "foo.bar", "10.0.0.0/8,"] {
            assert!(
                ranges(&[], bad).unwrap_err().to_string().contains(SOURCE_RANGES.name()),
                "{bad}"
            );
        }
    }

    #[test]
    fn the_default_name_is_upstreams() {
        let service = service(json!({"metadata": {"uid": "d4b50d98-39ec-4d88-8098-36579de5db4a"}}));
        assert_eq!(service.default_load_balancer_name(), "ad4b50d9839ec4d88809836579de5db4");
    }

    #[test]
    fn only_an_ip_carries_a_mode() {
        assert_eq!(Ingress::ip("203.0.113.9").defaulted().ip_mode, Some(IpMode::Vip));
        assert_eq!(
            Ingress::ip("203.0.113.9").with_ip_mode(IpMode::Proxy).defaulted().ip_mode,
            Some(IpMode::Proxy)
        );
        assert_eq!(Ingress::hostname("lb").with_ip_mode(IpMode::Proxy).defaulted().ip_mode, None);
    }
}
