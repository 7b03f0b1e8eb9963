//! What a Service asks of CloudStack. A port that is refused is left out, and a setting that is
//! refused keeps what the cloud has.

mod extras;
mod port;
mod sources;
mod stickiness;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ccm_core::config::{Annotation, parse_bool};
use ccm_core::{
    Error, Exposure, Ingress, IpMode, Notice, Problems, Protocol, Result, Service, ServicePort,
};
use ipnet::IpNet;

pub use self::extras::Extras;
pub use self::port::{PublicPort, SSL, protocol_of};
pub use self::sources::{Sources, cidr_list, entries};
pub use self::stickiness::Stickiness;
use super::annotations::{ADDRESS, HOSTNAME, INTERNAL, PROXY_PROTOCOL, SOURCE_CIDRS, requested};
use crate::api::Rule;

/// By public port, of which an address has one for TCP and UDP together.
type Ports = BTreeMap<u16, ServicePort>;

#[derive(Debug)]
pub struct Settings {
    pub ports: Ports,
    pub algorithm: &'static str,
    /// `None` if the annotation says neither yes nor no.
    proxy_protocol: Option<bool>,
    /// Everyone if the ranges cannot be read. The plan then widens nothing, so the cloud's stay.
    pub source_ranges: Sources,
    pub source_cidrs: Sources,
    /// `spec.loadBalancerIP`.
    pub requested: Option<String>,
    hostname: Option<String>,
    pub is_internal: bool,
    pub extras: Extras,
    pub notices: Vec<Notice>,
    pub refusals: Vec<Error>,
    /// Set if a restriction cannot be read or enforced, so that nothing may open or widen.
    pub unmet_restriction: Option<Error>,
}

impl Settings {
    /// `rules` are the public rules that serve the Service now.
    pub fn of(service: &Service, source_ranges: &[IpNet], rules: &[Rule]) -> Self {
        let (meta, mut problems) = (&service.metadata, Problems::default());
        let proxy_protocol =
            PROXY_PROTOCOL.get(meta).map_or(Some(false), |value| value.parse().ok());
        let mut notices = Vec::new();
        let mut warn = |key: Annotation, text| {
            let text = format!("annotation {} {text}", key.name());
            notices.push(Notice::warning("AmbiguousAnnotation", text));
        };
        if proxy_protocol.is_none() {
            let text = "must be true or false; existing rules keep their protocol, and new ones use plain TCP";
            warn(PROXY_PROTOCOL, text);
        }
        if SOURCE_CIDRS.get(meta).is_some_and(|value| value.trim().is_empty()) {
            warn(SOURCE_CIDRS, "is empty, which admits everyone rather than no one");
        }
        let exposure = Exposure::of(service, &INTERNAL, !rules.is_empty());
        let mut unread = Problems::default();
        let is_internal = unread.keep(INTERNAL.parse(meta, |text| parse_bool(text.trim())));
        let source_cidrs = unread.keep(SOURCE_CIDRS.parse(meta, cidrs)).flatten();
        let published = || service.ingress().first()?.hostname.clone();
        let mut settings = Self {
            ports: ports(&service.spec.ports, rules, &mut problems),
            algorithm: problems.keep(algorithm(service)).unwrap_or("roundrobin"),
            proxy_protocol,
            source_ranges: Sources::new(source_ranges.iter().copied()),
            source_cidrs: Sources::new(source_cidrs.unwrap_or_default()),
            requested: problems.keep(requested_address(service)).flatten(),
            hostname: problems
                .keep(HOSTNAME.parse(meta, hostname))
                .map_or_else(published, Option::flatten),
            is_internal: is_internal.flatten() == Some(true) || exposure.is_internal,
            extras: Extras::of(service),
            notices: notices.into_iter().chain(exposure.warning).collect(),
            refusals: Vec::from_iter(problems.finish().err()),
            unmet_restriction: None,
        };
        unread.finish().unwrap_or_else(|error| settings.refuse_restriction(error));
        settings
    }

    pub fn refuse_restriction(&mut self, error: Error) {
        self.refusals.push(error.clone());
        self.unmet_restriction.get_or_insert(error);
    }

    /// Refuses what an internal load balancer cannot do.
    pub fn make_internal(&mut self) {
        let cannot = |what| Error::invalid(format!("an internal load balancer cannot {what}"));
        if !(self.source_ranges.is_everyone() && self.source_cidrs.is_everyone()) {
            self.refuse_restriction(cannot("restrict its sources"));
        }
        let features = [
            (self.public_ports().any(|port| port.is_udp), "carry UDP"),
            (self.proxy_protocol == Some(true), "send the PROXY protocol"),
            (!self.extras.is_empty(), "end TLS or have a stickiness policy"),
        ];
        let asked = features.into_iter().filter(|(is_asked, _)| *is_asked);
        self.refusals.extend(asked.map(|(_, what)| cannot(what)));
        self.ports.retain(|_, port| port.protocol == Protocol::Tcp);
    }

    pub fn refusals(&self) -> impl Iterator<Item = Error> {
        let Extras { stickiness_refusal, tls_refusal, .. } = &self.extras;
        self.refusals.iter().chain(stickiness_refusal).chain(tls_refusal).cloned()
    }

    /// The `protocol` for a port, given the rule that serves it now.
    pub fn protocol(&self, port: PublicPort, present: Option<&Rule>) -> &'static str {
        let was_proxied = present.is_some_and(|rule| protocol_of(rule) == "tcp-proxy");
        match port.transport() {
            "tcp" if self.extras.ends_tls(port.number, present) => SSL,
            "tcp" if self.proxy_protocol.unwrap_or(was_proxied) => "tcp-proxy",
            plain => plain,
        }
    }

    pub fn public_ports(&self) -> impl Iterator<Item = PublicPort> {
        self.ports.values().map(PublicPort::asked)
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

/// Of TCP and UDP on one port, the one that has a rule stays, or else TCP.
fn ports(asked: &[ServicePort], rules: &[Rule], problems: &mut Problems) -> Ports {
    if asked.is_empty() {
        problems.add("the Service has no ports");
    }
    let mut ports = Ports::new();
    for asked @ &ServicePort { port, node_port, protocol, .. } in asked {
        if !matches!(protocol, Protocol::Tcp | Protocol::Udp) {
            problems.add(format_args!(
                "port {port} uses {protocol}, but CloudStack balances only TCP and UDP"
            ));
        } else if node_port == 0 {
            problems.add(format_args!("port {port} has no node port to forward to; set allocateLoadBalancerNodePorts to true"));
        } else if let Some(other) = ports.insert(port, asked.clone()) {
            let served = rules.iter().find(|rule| rule.public_port == port).map(PublicPort::of);
            if PublicPort::asked(&other).is_udp == served.is_some_and(|it| it.is_udp) {
                ports.insert(port, other);
            }
            problems.add(format_args!(
                "port {port} is listed for both TCP and UDP, but CloudStack allows one rule per port of an address; \
                 use two Services"
            ));
        }
    }
    ports
}

fn algorithm(service: &Service) -> Result<&'static str, String> {
    match service.spec.session_affinity.as_str() {
        "" | "None" => Ok("roundrobin"),
        "ClientIP" => Ok("source"),
        other => Err(format!("sessionAffinity {other:.40} is neither None nor ClientIP")),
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
    let is_name = |name: &str| name.len() <= 253 && name.split('.').all(is_label);
    match text.trim() {
        "" => Ok(None),
        name if is_name(name) && name.parse::<Ipv4Addr>().is_err() => Ok(Some(name.to_owned())),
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

    fn desired(patch: Value) -> Result<Settings> {
        let settings = Settings::of(&service(patch), &[], &[]);
        let refusal = settings.refusals().reduce(Error::remedy);
        refusal.map_or(Ok(settings), Err)
    }

    #[test]
    fn the_proxy_protocol_needs_exactly_true_and_tcp() {
        let proxied = Rule { protocol: "tcp-proxy".into(), ..Rule::default() };
        for (value, is_udp, present, protocol) in [
            ("true", false, None, "tcp-proxy"),
            ("true", true, None, "udp"),
            ("false", false, Some(&proxied), "tcp"),
            ("enabled", false, Some(&proxied), "tcp-proxy"),
            ("enabled", false, None, "tcp"),
            ("", false, None, "tcp"),
        ] {
            let desired = desired(annotated(PROXY_PROTOCOL, value)).unwrap();
            assert_eq!(
                desired.protocol(PublicPort { is_udp, number: 80 }, present),
                protocol,
                "{value}"
            );
            assert_eq!(desired.notices.is_empty(), ["true", "false"].contains(&value), "{value}");
        }
    }

    #[test]
    fn source_cidrs_are_trimmed_and_an_empty_list_warns() {
        assert!(desired(json!({})).unwrap().source_cidrs.is_everyone());
        let listed = desired(annotated(SOURCE_CIDRS, " 192.0.2.0/24 , 10.0.0.0/8,")).unwrap();
        assert_eq!(listed.source_cidrs.to_string(), "10.0.0.0/8,192.0.2.0/24");
        let empty = desired(annotated(SOURCE_CIDRS, "")).unwrap();
        assert!(
            empty.source_cidrs.is_everyone()
                && empty.notices[0].message.contains("admits everyone")
        );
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
            "\"10.1.1.1\"",
            "Web_1",
        ] {
            assert!(error.contains(cause), "{cause}: {error}");
        }
        assert!(
            desired(json!({"spec": {"ports": []}})).unwrap_err().to_string().contains("no ports")
        );
    }

    #[test]
    fn of_two_protocols_on_one_port_the_served_one_stays() {
        let ports = ["UDP", "TCP"].map(|it| json!({"port": 53, "nodePort": 30053, "protocol": it}));
        let both = service(json!({"spec": {"ports": ports}}));
        let udp = Rule { protocol: "udp".into(), public_port: 53, ..Rule::default() };
        let kept = |rules: &[Rule]| Settings::of(&both, &[], rules).ports[&53].protocol;
        assert_eq!((kept(&[]), kept(&[udp])), (Protocol::Tcp, Protocol::Udp));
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
