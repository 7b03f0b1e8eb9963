//! What a Service asks to have on its rules beside members: a stickiness policy and a certificate.

use std::collections::BTreeSet;

use ccm_core::{Error, Problems, Protocol, Service, ServicePort};

use super::port::{PublicPort, REPLACING, SSL, protocol_of};
use super::stickiness::Stickiness;
use crate::api::{Rule, is_uuid};
use crate::load_balancer::annotations::{self, CERTIFICATE, PROXY_PROTOCOL, STICKINESS, TLS_PORTS};

/// The entries of the annotation [`annotations::APPLIED`]. The port follows the second.
const STICKY: &str = "stickiness";
const TLS: &str = "tls:";

#[derive(Debug, Default)]
pub struct Extras {
    pub stickiness: Option<Stickiness>,
    pub certificate: String,
    pub tls_ports: BTreeSet<u16>,
    /// With a refusal, each rule keeps the policy or the certificate that it has.
    pub stickiness_refusal: Option<Error>,
    pub tls_refusal: Option<Error>,
    /// What earlier plans have set.
    applied: BTreeSet<String>,
}

impl Extras {
    pub fn of(service: &Service) -> Self {
        let (meta, ports) = (&service.metadata, &service.spec.ports);
        let mut problems = Problems::default();
        let id = |text: &str| {
            let id = text.trim().to_ascii_lowercase();
            if is_uuid(&id) { Ok(id) } else { Err("it is not the UUID of a certificate") }
        };
        let certificate = problems.keep(CERTIFICATE.parse(meta, id)).flatten().unwrap_or_default();
        let tls_ports = tls_ports(service, &mut problems);
        let tls_refusal = std::mem::take(&mut problems).finish().err();
        let stickiness = problems.keep(Stickiness::of(meta)).flatten();
        if stickiness.is_some() && ports.iter().any(|port| port.protocol != Protocol::Tcp) {
            problems.add(format_args!("annotation {} is for TCP ports only", STICKINESS.name()));
        }
        let has_http = !tls_ports.is_empty() || ports.iter().any(is_http);
        if stickiness.as_ref().is_some_and(Stickiness::needs_http) && !has_http {
            let problem = "a cookie needs a port that has appProtocol: http, or on which TLS ends";
            problems.add(format_args!("annotation {}: {problem}", STICKINESS.name()));
        }
        let stickiness_refusal = problems.finish().err();
        let applied = annotations::applied(service).map(str::to_owned).collect();
        Self { stickiness, certificate, tls_ports, stickiness_refusal, tls_refusal, applied }
    }

    pub fn is_empty(&self) -> bool {
        self.stickiness.is_none() && self.tls_ports.is_empty()
    }

    /// Whether the rules may have a policy of ours.
    pub fn may_be_sticky(&self) -> bool {
        self.stickiness.is_some() || self.applied.contains(STICKY)
    }

    /// The policy that the Service wants on a port, whose rule may end TLS.
    pub fn stickiness_for(&self, port: &ServicePort, ends_tls: bool) -> Option<&Stickiness> {
        self.stickiness.as_ref().filter(|it| !it.needs_http() || ends_tls || is_http(port))
    }

    /// The certificate that the Service wants on this port, unless that is refused.
    pub fn certificate_for(&self, port: u16) -> Option<&String> {
        (self.tls_refusal.is_none() && self.tls_ports.contains(&port)).then_some(&self.certificate)
    }

    /// Whether the Service wants TLS on this port in vain.
    pub fn refuses(&self, port: u16) -> bool {
        self.tls_refusal.is_some() && self.tls_ports.contains(&port)
    }

    /// Whether a port's rule is to end TLS, given the rule that serves the port now.
    pub fn ends_tls(&self, port: u16, present: Option<&Rule>) -> bool {
        let stays = |rule| {
            self.is_set_by_hand(rule) || (self.tls_refusal.is_some() && protocol_of(rule) == SSL)
        };
        self.certificate_for(port).is_some() || present.is_some_and(stays)
    }

    /// Whether a person has switched the rule to TLS, which we then leave so.
    pub fn is_set_by_hand(&self, rule: &Rule) -> bool {
        protocol_of(rule) == SSL
            && !self.tls_ports.contains(&rule.public_port)
            && !self.applied.contains(&format!("{TLS}{}", rule.public_port))
    }

    /// The value of [`annotations::APPLIED`]. While the rules are being changed, it keeps its earlier entries too.
    pub fn applied(&self, is_changing: bool, replaced: &[PublicPort]) -> Option<String> {
        let is_refused = |entry: &String| match entry == STICKY {
            true => self.stickiness_refusal.is_some(),
            false => self.tls_refusal.is_some() && entry.starts_with(TLS),
        };
        let sticky = self.stickiness.iter().map(|_| STICKY.to_owned());
        let asked = sticky.chain(self.tls_ports.iter().map(|port| format!("{TLS}{port}")));
        let earlier = self.applied.iter().filter(|it| is_changing || is_refused(it)).cloned();
        let mut entries = BTreeSet::from_iter(asked.filter(|it| !is_refused(it)).chain(earlier));
        entries.extend(replaced.iter().map(|port| format!("{REPLACING}{port}")));
        Some(Vec::from_iter(entries).join(",")).filter(|value| !value.is_empty())
    }
}

fn is_http(port: &ServicePort) -> bool {
    port.app_protocol.as_ref().is_some_and(|name| name.eq_ignore_ascii_case("http"))
}

fn tls_ports(service: &Service, problems: &mut Problems) -> BTreeSet<u16> {
    let (meta, listed) = (&service.metadata, TLS_PORTS.get(&service.metadata));
    let [ports, certificate, proxy] = [TLS_PORTS, CERTIFICATE, PROXY_PROTOCOL].map(|it| it.name());
    if CERTIFICATE.get(meta).is_none() {
        if listed.is_some() {
            problems.add(format_args!("annotation {ports} needs {certificate}"));
        }
        return BTreeSet::new();
    }
    if PROXY_PROTOCOL.get(meta) == Some("true") {
        problems
            .add(format!("a rule that ends TLS cannot send the PROXY protocol; remove {proxy}"));
    }
    let find = |entry: &str| {
        let mut tcp = service.spec.ports.iter().filter(|port| port.protocol == Protocol::Tcp);
        let port =
            tcp.find(|it| entry.parse() == Ok(it.port) || (it.name == entry && !entry.is_empty()));
        port.map(|it| it.port).ok_or(format!(
            "the Service has no TCP port \"{entry:.20}\" to end TLS on; correct {ports}"
        ))
    };
    let entries = listed.unwrap_or("443").split(',');
    entries.filter_map(|entry| problems.keep(find(entry.trim()))).collect()
}
