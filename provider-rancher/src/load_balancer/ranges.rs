//! The clients that a port admits.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use ccm_core::first_few;
use ccm_core::ipnet::{IpNet, Ipv4Net};

/// With no range, it admits nobody. The default admits everyone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ranges(BTreeSet<Ipv4Net>);

impl Ranges {
    /// A Service's source ranges. A host's address is IPv4, so IPv6 ranges are left out. HAProxy
    /// would let `::/0` match IPv4 clients too.
    pub fn of_service(ranges: &[IpNet]) -> Self {
        let v4 = |range: &IpNet| if let IpNet::V4(range) = range { Some(*range) } else { None };
        if ranges.is_empty() { Self::default() } else { ranges.iter().filter_map(v4).collect() }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Ipv4Net> {
        self.0.iter()
    }

    pub fn is_everyone(&self) -> bool {
        *self == Self::default()
    }

    pub fn is_nobody(&self) -> bool {
        self.0.is_empty()
    }

    fn has(&self, range: &Ipv4Net) -> bool {
        self.iter().any(|wider| wider.contains(range))
    }

    pub fn covers(&self, other: &Self) -> bool {
        self == other || other.iter().all(|range| self.has(range))
    }

    /// The clients that both admit.
    pub fn intersection(&self, other: &Self) -> Self {
        let own = self.iter().filter(|range| other.has(range));
        own.chain(other.iter().filter(|range| self.has(range))).copied().collect()
    }
}

impl Default for Ranges {
    fn default() -> Self {
        Self([Ipv4Net::default()].into())
    }
}

impl FromIterator<Ipv4Net> for Ranges {
    fn from_iter<T: IntoIterator<Item = Ipv4Net>>(ranges: T) -> Self {
        let ranges = Self(ranges.into_iter().map(|range| range.trunc()).collect());
        if ranges.has(&Ipv4Net::default()) { Self::default() } else { ranges }
    }
}

impl Display for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.is_everyone(), self.is_nobody()) {
            (true, _) => f.write_str("everyone"),
            (_, true) => f.write_str("nobody"),
            _ => write!(f, "only {}", first_few(self.iter())),
        }
    }
}
