//! What a Service asks for, validated as a whole before anything is written.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::net::Ipv4Addr;

use ccm_core::config::parse_bool;
use ccm_core::{
    Error, Exposure, Ingress, IpMode, Notice, Problems, Protocol, Result, Service, ServicePort,
};
use ipnet::IpNet;

use super::annotations::{ADDRESS, HOSTNAME, INTERNAL, PROXY_PROTOCOL, SOURCE_CIDRS, requested};
use super::extras::Extras;
use super::internal;
use super::sources::Sources;
use crate::api::Rule;

/// What the firewall sees of a protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Udp,
}

impl Transport {
    pub fn of(rule: &Rule) -> Self {
        if Self::Udp.is(&rule.protocol) { Self::Udp } else { Self::Tcp }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }

    pub fn is(self, protocol: &str) -> bool {
        protocol.eq_ignore_ascii_case(self.name())
    }
}

/// A port as clients and the firewall see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublicPort {
    pub transport: Transport,
    pub number: u16,
}

impl PublicPort {
    pub fn of(rule: &Rule) -> Self {
        Self { transport: Transport::of(rule), number: rule.public_port }
    }

    /// Whether a listed range of ports is just this one.
    pub fn is(self, protocol: &str, start: u16, end: u16) -> bool {
        self.transport.is(protocol) && (start, end) == (self.number, self.number)
    }
}

impl Display for PublicPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.transport.name(), self.number)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    pub transport: Transport,
    pub node_port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Desired {
    /// By public port, of which an address has one for TCP and UDP together.
    pub ports: BTreeMap<u16, Port>,
    pub algorithm: &'static str,
    /// `None` if the annotation says neither yes nor no.
    proxy_protocol: Option<bool>,
    pub source_ranges: Sources,
    pub source_cidrs: Sources,
    /// `spec.loadBalancerIP`.
    pub requested: Option<String>,
    hostname: Option<String>,
    pub is_internal: bool,
    exposure: Exposure,
    pub extras: Extras,
    pub warnings: Vec<String>,
}

impl Desired {
    pub fn of(service: &Service) -> Result<Self> {
        let (meta, spec) = (&service.metadata, &service.spec);
        let (mut problems, mut warnings) = (Problems::default(), Vec::new());

        let proxy_protocol =
            PROXY_PROTOCOL.get(meta).map_or(Some(false), |value| value.parse().ok());
        if proxy_protocol.is_none() {
            warnings.push(format!(
                "annotation {} must be true or false; existing rules keep their protocol, and new ones use plain TCP",
                PROXY_PROTOCOL.name()
            ));
        }
        if SOURCE_CIDRS.get(meta).is_some_and(|value| value.trim().is_empty()) {
            warnings.push(format!(
                "annotation {} is empty, which admits everyone rather than no one",
                SOURCE_CIDRS.name()
            ));
        }
        let desired = Self {
            ports: ports(&spec.ports, &mut problems),
            algorithm: problems.keep(algorithm(&spec.session_affinity)).unwrap_or_default(),
            proxy_protocol,
            source_ranges: Sources::new(problems.keep(service.source_ranges()).unwrap_or_default()),
            source_cidrs: Sources::new(
                problems.keep(SOURCE_CIDRS.parse(meta, cidrs)).flatten().unwrap_or_default(),
            ),
            requested: problems.keep(requested_address(service)).flatten(),
            hostname: problems.keep(HOSTNAME.parse(meta, hostname)).flatten().flatten(),
            is_internal: problems
                .keep(INTERNAL.parse(meta, |text| parse_bool(text.trim())))
                .flatten()
                == Some(true),
            exposure: Exposure::default(),
            extras: Extras::of(service, &mut problems),
            warnings,
        };
        if desired.is_internal {
            internal::refuse(service, &desired, &mut problems);
        }
        problems.finish().map(|()| desired)
    }

    /// Adds what other keys for "internal" ask, which depends on whether public rules exist.
    pub fn exposed(mut self, service: &Service, is_public: bool) -> Result<Self> {
        let mut problems = Problems::default();
        self.exposure = Exposure::of(service, &INTERNAL, is_public);
        if self.exposure.is_internal {
            self.is_internal = true;
            internal::refuse(service, &self, &mut problems);
        }
        problems.finish().map(|()| self)
    }

    pub fn notices(&self) -> Vec<Notice> {
        let unclear = self.warnings.iter().map(|text| Notice::warning("AmbiguousAnnotation", text));
        unclear.chain(self.exposure.warning.clone()).collect()
    }

    /// The `protocol` for a port, given the rule that serves it now.
    pub fn protocol(&self, port: Port, present: Option<&Rule>) -> &'static str {
        let is_proxied = self
            .proxy_protocol
            .unwrap_or_else(|| present.is_some_and(|rule| protocol_of(rule) == "tcp-proxy"));
        if is_proxied && port.transport == Transport::Tcp {
            "tcp-proxy"
        } else {
            port.transport.name()
        }
    }

    pub fn public_ports(&self) -> impl Iterator<Item = PublicPort> {
        self.ports.iter().map(|(&number, port)| PublicPort { transport: port.transport, number })
    }

    /// With the PROXY protocol, kube-proxy must not send pods' connections past the load balancer.
    pub fn ingress(&self, ip: &str, is_proxied: bool) -> Ingress {
        match &self.hostname {
            Some(name) => Ingress::hostname(name),
            None if is_proxied => Ingress::ip(ip).with_ip_mode(IpMode::Proxy),
            None => Ingress::ip(ip),
        }
    }
}

/// A rule's protocol as it would be written today.
pub fn protocol_of(rule: &Rule) -> String {
    if rule.protocol.is_empty() { "tcp".to_owned() } else { rule.protocol.to_ascii_lowercase() }
}

fn ports(asked: &[ServicePort], problems: &mut Problems) -> BTreeMap<u16, Port> {
    if asked.is_empty() {
        problems.add("the Service has no ports");
    }
    let mut ports = BTreeMap::new();
    for &ServicePort { port, node_port, protocol, .. } in asked {
        let transport = match protocol {
            Protocol::Tcp => Transport::Tcp,
            Protocol::Udp => Transport::Udp,
            _ => {
                problems.add(format_args!(
                    "port {port} uses {protocol}, but CloudStack balances only TCP and UDP"
                ));
                continue;
            }
        };
        if node_port == 0 {
            problems.add(format_args!("port {port} has no node port to forward to; set allocateLoadBalancerNodePorts to true"));
        }
        if ports.insert(port, Port { transport, node_port }).is_some() {
            problems.add(format_args!(
                "port {port} is listed for both TCP and UDP, but CloudStack allows one rule per port of an address; \
                 use two Services"
            ));
        }
    }
    ports
}

fn algorithm(affinity: &str) -> Result<&'static str> {
    match affinity {
        "" | "None" => Ok("roundrobin"),
        "ClientIP" => Ok("source"),
        other => {
            Err(Error::invalid(format!("sessionAffinity {other:.40} is neither None nor ClientIP")))
        }
    }
}

fn cidrs(text: &str) -> Result<Vec<IpNet>> {
    ccm_core::parse_source_ranges(text.split(',').filter(|entry| !entry.trim().is_empty()))
}

fn requested_address(service: &Service) -> Result<Option<String>, String> {
    let place = match service.spec.load_balancer_ip.is_empty() {
        true => ADDRESS.name(),
        false => "spec.loadBalancerIP",
    };
    match requested(service) {
        "" => Ok(None),
        text if text.parse::<Ipv4Addr>().is_ok() => Ok(Some(text.to_owned())),
        text => Err(format!("{place} \"{text:.60}\" is not an IPv4 address")),
    }
}

/// The API server would refuse any other name in the status, after the address had been paid for.
fn hostname(text: &str) -> Result<Option<String>, String> {
    let is_label = |label: &str| {
        let is_allowed =
            |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        !label.is_empty() && label.trim_matches('-') == label && label.bytes().all(is_allowed)
    };
    match text.trim() {
        "" => Ok(None),
        name if name.len() <= 253
            && name.split('.').all(is_label)
            && name.parse::<Ipv4Addr>().is_err() =>
        {
            Ok(Some(name.to_owned()))
        }
        name => Err(format!("\"{name:.60}\" is not a DNS name in lower case")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::tests::service;

    fn annotated(annotation: ccm_core::config::Annotation, value: &str) -> Value {
        json!({"metadata": {"annotations": {annotation.name(): value}}})
    }

    fn desired(patch: Value) -> Result<Desired> {
        Desired::of(&service(patch))
    }

    #[test]
    fn the_proxy_protocol_needs_exactly_true_and_tcp() {
        let proxied = Rule { protocol: "tcp-proxy".into(), ..Rule::default() };
        for (value, transport, present, protocol) in [
            ("true", Transport::Tcp, None, "tcp-proxy"),
            ("true", Transport::Udp, None, "udp"),
            ("false", Transport::Tcp, Some(&proxied), "tcp"),
            ("enabled", Transport::Tcp, Some(&proxied), "tcp-proxy"),
            ("enabled", Transport::Tcp, None, "tcp"),
            ("", Transport::Tcp, None, "tcp"),
        ] {
            let desired = desired(annotated(PROXY_PROTOCOL, value)).unwrap();
            assert_eq!(
                desired.protocol(Port { transport, node_port: 1 }, present),
                protocol,
                "{value}"
            );
            assert_eq!(desired.warnings.is_empty(), ["true", "false"].contains(&value), "{value}");
        }
    }

    #[test]
    fn source_cidrs_are_trimmed_and_an_empty_list_warns() {
        assert!(desired(json!({})).unwrap().source_cidrs.is_everyone());
        let listed = desired(annotated(SOURCE_CIDRS, " 192.0.2.0/24 , 10.0.0.0/8,")).unwrap();
        assert_eq!(listed.source_cidrs.to_string(), "10.0.0.0/8,192.0.2.0/24");
        let empty = desired(annotated(SOURCE_CIDRS, "")).unwrap();
        assert!(empty.source_cidrs.is_everyone() && empty.warnings[0].contains("admits everyone"));
    }

    #[test]
    fn a_hostname_replaces_the_address() {
        let ingress =
            |name| desired(annotated(HOSTNAME, name)).unwrap().ingress("192.0.2.1", false);
        assert_eq!(ingress("web.example.com"), Ingress::hostname("web.example.com"));
        assert_eq!(ingress(""), Ingress::ip("192.0.2.1"));
    }

    #[test]
    fn every_problem_is_reported_at_once() {
        let error = desired(json!({
            "metadata": {"annotations": {SOURCE_CIDRS.name(): "10.0.0.0/8,10.1.1.1", HOSTNAME.name(): "Web_1"}},
            "spec": {
                "sessionAffinity": "Cookie",
                "loadBalancerIP": "2001:db8::1",
                "loadBalancerSourceRanges": ["everyone"],
                "ports": [
                    {"port": 1, "nodePort": 30001, "protocol": "SCTP"},
                    {"port": 2},
                    {"port": 53, "nodePort": 30053},
                    {"port": 53, "nodePort": 30053, "protocol": "UDP"},
                ],
            },
        }));
        let error = error.unwrap_err().to_string();
        for cause in [
            "SCTP",
            "port 2 has no node port",
            "both TCP and UDP",
            "Cookie",
            "2001:db8::1",
            "\"everyone\"",
            "\"10.1.1.1\"",
            "Web_1",
        ] {
            assert!(error.contains(cause), "{cause}: {error}");
        }
        assert!(
            desired(json!({"spec": {"ports": []}})).unwrap_err().to_string().contains("no ports")
        );
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn fuzz_an_annotation_is_read_or_refused_by_name(index in 0..3_usize, value in r"([0-9./, :\n-]|true|10\.0\.0\.0/8|::/0|255\.255\.255\.255/32|ffff:ffff::/32|.){0,40}") {
            let annotation = [PROXY_PROTOCOL, SOURCE_CIDRS, HOSTNAME][index];
            if let Err(error) = desired(annotated(annotation, &value)) {
                prop_assert!(error.to_string().contains(annotation.name()) && !error.to_string().contains('\n'));
            }
        }
    }
}
