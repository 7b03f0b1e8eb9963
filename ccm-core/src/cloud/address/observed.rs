//! What a provider reports of an address.

use std::ops::RangeInclusive;

use super::mark::AddressMark;
use crate::error::Error;
use crate::object::{Protocol, ServicePort};

pub(crate) const PORT_CONFLICT: &str = "PortConflict";

/// Why an address concerns a Service. The first that is true is the one to report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Link {
    /// The cloud shows that the Service is served there, or that it was acquired for the Service.
    Own,
    /// The Service asks for it by number.
    Requested,
    /// The Service's status or one of our notes points at it. Those can be copied, and prove nothing.
    #[default]
    Remembered,
    /// It has the name that the Service asks for.
    Named,
}

/// An address that concerns a Service or an orphan.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Address {
    /// Empty while the cloud has not chosen it yet.
    pub ip: String,
    /// Why it concerns the Service.
    pub link: Link,
    /// The mark of a named address.
    pub mark: Option<AddressMark>,
    /// True if nothing shows that it was acquired for a Service, so that no Service may release it.
    pub is_borrowed: bool,
    /// True if the cloud shows that it was acquired for another Service.
    pub is_anothers: bool,
    /// True if a listing should have shown it and did not, so that a deletion would lose track of it.
    pub is_unlisted: bool,
    /// Others' use of it.
    pub neighbours: Vec<Neighbour>,
}

impl Address {
    /// One that nobody else has or uses; set the other fields afterwards.
    pub fn new(ip: impl Into<String>, link: Link, mark: Option<AddressMark>) -> Self {
        Self { ip: ip.into(), link, mark, ..Self::default() }
    }
}

/// Someone else's use of some ports of an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Neighbour {
    /// Who uses them, in words: `Service shop/web`, or `port forwarding rule 7`.
    pub name: String,
    /// The ports.
    pub ports: RangeInclusive<u16>,
    /// `None` if it takes them for every protocol.
    pub protocol: Option<Protocol>,
}

impl Neighbour {
    /// Whether it takes this port of a Service.
    pub fn has(&self, port: &ServicePort) -> bool {
        self.ports.contains(&port.port) && self.protocol.is_none_or(|it| it == port.protocol)
    }

    /// The refusal of a port that it takes. Nothing tells us when it lets go, so that is retried.
    pub fn conflict(&self, ip: &str, ServicePort { port, protocol, .. }: &ServicePort) -> Error {
        let problem = format!("port {port}/{protocol} of address {ip} is taken by {}", self.name);
        let has_every_port = self.ports == (0..=u16::MAX) && self.protocol.is_none();
        let other = if has_every_port { "address" } else { "port or address" };
        Error::transient(problem)
            .remedy(format!("choose another {other}"))
            .with_reason(PORT_CONFLICT)
    }
}
