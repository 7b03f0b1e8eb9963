//! Ports and protocols, as CloudStack sees them.

use std::fmt::{self, Display};

use ccm_core::{Protocol, Service, ServicePort};

use crate::api::{FirewallRule, Rule};
use crate::load_balancer::annotations;

/// The entry of [`annotations::APPLIED`] for a port whose rule is being replaced. The port follows it.
pub const REPLACING: &str = "replacing:";

/// The protocol of a rule that ends TLS.
pub const SSL: &str = "ssl";

/// A port as clients and the firewall see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PublicPort {
    pub is_udp: bool,
    pub number: u16,
}

impl PublicPort {
    pub fn of(rule: &Rule) -> Self {
        Self { is_udp: protocol_of(rule) == "udp", number: rule.public_port }
    }

    pub fn asked(port: &ServicePort) -> Self {
        Self { is_udp: port.protocol == Protocol::Udp, number: port.port }
    }

    /// The ports whose rule an unfinished plan was replacing. Between the old rule and the new
    /// one, only this record shows whose the port's firewall rules are.
    pub fn being_replaced(service: &Service) -> Vec<Self> {
        let parse = |entry: &str| {
            let (transport, number) = entry.strip_prefix(REPLACING)?.split_once('/')?;
            Some(Self { is_udp: transport == "udp", number: number.parse().ok()? })
        };
        annotations::applied(service).filter_map(parse).collect()
    }

    pub fn transport(self) -> &'static str {
        if self.is_udp { "udp" } else { "tcp" }
    }

    /// The firewall rules for exactly this port. A rule for a range of ports is the operator's.
    pub fn rules_in(self, firewall: &[FirewallRule]) -> impl Iterator<Item = &FirewallRule> {
        firewall.iter().filter(move |rule| self.is(&rule.protocol, rule.start_port, rule.end_port))
    }

    /// Whether a listed range of ports is just this one.
    pub fn is(self, protocol: &str, start: u16, end: u16) -> bool {
        protocol.eq_ignore_ascii_case(self.transport()) && [start, end] == [self.number; 2]
    }
}

impl Display for PublicPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.transport(), self.number)
    }
}

/// A rule's protocol as it would be written today.
pub fn protocol_of(rule: &Rule) -> String {
    if rule.protocol.is_empty() { "tcp".to_owned() } else { rule.protocol.to_ascii_lowercase() }
}
