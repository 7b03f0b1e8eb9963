//! Ports and protocols, as CloudStack sees them.

use std::fmt::{self, Display};

use ccm_core::Service;

use crate::api::{FirewallRule, Rule};
use crate::load_balancer::annotations::APPLIED;

/// The entry of [`APPLIED`] for a port whose rule is being replaced. The port follows it.
pub const REPLACING: &str = "replacing:";

/// The protocol of a rule that ends TLS.
pub const SSL: &str = "ssl";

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

    /// The ports whose rule an unfinished plan was replacing. Between the old rule and the new
    /// one, only this record shows whose the port's firewall rules are.
    pub fn being_replaced(service: &Service) -> Vec<Self> {
        let parse = |entry: &str| {
            let (name, number) = entry.strip_prefix(REPLACING)?.split_once('/')?;
            let transport = [Transport::Tcp, Transport::Udp].into_iter().find(|it| it.is(name))?;
            Some(Self { transport, number: number.parse().ok()? })
        };
        APPLIED.get(&service.metadata).unwrap_or_default().split(',').filter_map(parse).collect()
    }

    /// The firewall rules for exactly this port. A rule for a range of ports is the operator's.
    pub fn rules_in(self, firewall: &[FirewallRule]) -> impl Iterator<Item = &FirewallRule> {
        firewall.iter().filter(move |rule| self.is(&rule.protocol, rule.start_port, rule.end_port))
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

/// A rule's protocol as it would be written today.
pub fn protocol_of(rule: &Rule) -> String {
    if rule.protocol.is_empty() { "tcp".to_owned() } else { rule.protocol.to_ascii_lowercase() }
}
