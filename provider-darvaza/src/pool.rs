//! Address pools. They are kept as ranges, so a /64 costs no more than a /24.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ccm_core::{Meta, Problems, Selector};
use ipnet::{IpAddrRange, IpNet, Ipv4AddrRange, Ipv6AddrRange};

use crate::quote::quote;

/// Addresses for LoadBalancer Services.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pool {
    pub(crate) name: String,
    pub(crate) ranges: Vec<Range>,
    /// Empty for those that no pool names.
    pub(crate) namespaces: BTreeSet<String>,
    /// A Service must match one, if there are any.
    pub(crate) selectors: Vec<Selector>,
    /// Whether it serves Services that do not ask for it or for one of its addresses.
    pub(crate) auto_assign: bool,
    /// The lowest is drawn from first, and those with none last.
    pub(crate) priority: Option<u32>,
}

impl Pool {
    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.addresses().contains(&address))
    }
}

/// The pools that a Service may use, in the order to draw from them. A namespace that has pools of
/// its own never spills into the shared ones, which may be public.
pub(crate) fn serving<'a>(pools: &'a [Pool], service: &Meta) -> Vec<&'a Pool> {
    let names_it = |pool: &Pool| pool.namespaces.contains(&service.namespace);
    let has_its_own = pools.iter().any(names_it);
    let serves = |pool: &&Pool| {
        (if has_its_own { names_it(pool) } else { pool.namespaces.is_empty() })
            && (pool.selectors.is_empty() || pool.selectors.iter().any(|it| it.matches(service)))
    };
    let mut serving: Vec<_> = pools.iter().filter(serves).collect();
    serving.sort_by_key(|pool| (pool.priority.is_none(), pool.priority, pool.selectors.is_empty()));
    serving
}

pub(crate) fn family_of(address: &IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

/// Consecutive addresses of one family, both ends included.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Range {
    first: IpAddr,
    last: IpAddr,
    /// As the operator wrote it but for spaces, for messages.
    text: String,
}

impl Range {
    pub(crate) fn addresses(&self) -> RangeInclusive<IpAddr> {
        self.first..=self.last
    }

    pub(crate) fn family(&self) -> &'static str {
        family_of(&self.first)
    }

    /// How many addresses it has. No range holds the unspecified address, so this cannot overflow.
    pub(crate) fn size(&self) -> u128 {
        let bits = |address| match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        bits(self.last) - bits(self.first) + 1
    }

    /// The lowest free address from `floor` on.
    pub(crate) fn first_free(
        &self,
        floor: IpAddr,
        is_taken: impl Fn(IpAddr) -> bool,
    ) -> Option<IpAddr> {
        let mut candidates: IpAddrRange = match (floor, self.last) {
            (IpAddr::V4(floor), IpAddr::V4(last)) => Ipv4AddrRange::new(floor, last).into(),
            (IpAddr::V6(floor), IpAddr::V6(last)) => Ipv6AddrRange::new(floor, last).into(),
            _ => return None,
        };
        candidates.find(|address| !is_taken(*address))
    }
}

impl FromStr for Range {
    type Err = String;

    /// Reads a CIDR, `first-last`, or one address.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let malformed = || {
            format!(
                "{} is not a CIDR (192.0.2.0/28), a range (192.0.2.10-192.0.2.20) or an address",
                quote(text)
            )
        };
        let (first, last) = if text.contains('/') {
            let network: IpNet = text.parse().map_err(|_| malformed())?;
            if network != network.trunc() {
                return Err(format!(
                    "{text} does not start its network; write {}, or a range",
                    network.trunc()
                ));
            }
            hosts(network).ok_or_else(malformed)?
        } else {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            let address = |text: &str| text.trim().parse::<IpAddr>().map_err(|_| malformed());
            (address(first)?, address(last)?)
        };
        let text: String = text.split_whitespace().collect();
        if first.is_ipv4() != last.is_ipv4() {
            Err(format!("the range {text} mixes IPv4 and IPv6"))
        } else if first > last {
            Err(format!("the range {text} is reversed; write {last}-{first}"))
        } else if [first, last].iter().any(|end| end.is_unspecified() || end.is_multicast()) {
            // To kube-vip, an unspecified address is the order to ask DHCP.
            Err(format!("{text} holds addresses that no Service can have"))
        } else {
            Ok(Self { first, last, text })
        }
    }
}

/// Leaves out what a LAN reserves: IPv4's network and broadcast addresses, and IPv6's subnet-router address.
fn hosts(network: IpNet) -> Option<(IpAddr, IpAddr)> {
    let has_subnet_router = network.addr().is_ipv6() && network.prefix_len() < 127;
    network.hosts().nth(has_subnet_router.into()).zip(network.hosts().next_back())
}

/// Names each range that shares an address with one that starts no later.
pub(crate) fn check_overlaps(pools: &[Pool], problems: &mut Problems) {
    let mut ranges: Vec<_> = pools
        .iter()
        .flat_map(|pool| pool.ranges.iter().map(move |range| (&pool.name, range)))
        .collect();
    ranges.sort_by_key(|(_, range)| range.first);
    let mut furthest: Option<(&String, &Range)> = None;
    for (pool, range) in ranges {
        if let Some((other_pool, other)) = furthest.filter(|(_, other)| range.first <= other.last) {
            let (pool, other_pool) = (quote(pool), quote(other_pool));
            problems.add(format_args!(
                "{} of pool {pool} overlaps {} of pool {other_pool}; narrow one",
                range.text, other.text
            ));
        }
        if furthest.is_none_or(|(_, other)| range.last > other.last) {
            furthest = Some((pool, range));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends(text: &str) -> String {
        let range: Range = text.parse().unwrap();
        format!("{} {}", range.first, range.last)
    }

    #[test]
    fn a_cidr_leaves_out_what_a_lan_reserves_and_a_range_leaves_out_nothing() {
        assert_eq!(ends("192.0.2.0/24"), "192.0.2.1 192.0.2.254");
        assert_eq!(ends("192.0.2.8/31"), "192.0.2.8 192.0.2.9");
        assert_eq!(ends("192.0.2.8/32"), "192.0.2.8 192.0.2.8");
        assert_eq!(ends("2001:DB8::/64"), "2001:db8::1 2001:db8::ffff:ffff:ffff:ffff");
        assert_eq!(ends(" 192.0.2.0 - 192.0.2.255 "), "192.0.2.0 192.0.2.255");
        assert_eq!(ends("2001:db8::5"), "2001:db8::5 2001:db8::5");
    }

    #[test]
    fn a_bad_range_is_named_with_its_remedy() {
        for (text, message) in [
            ("192.0.2.9-192.0.2.1", "is reversed; write 192.0.2.1-192.0.2.9"),
            ("192.0.2.1-2001:db8::1", "mixes IPv4 and IPv6"),
            ("192.0.2.7/24", "write 192.0.2.0/24, or a range"),
            ("192.0.2.1-20", "is not a CIDR"),
            ("192.0.2.0/33", "is not a CIDR"),
            ("0.0.0.0-0.0.0.9", "no Service can have"),
        ] {
            let error = text.parse::<Range>().unwrap_err();
            assert!(error.contains(text) && error.contains(message), "{error}");
        }
    }

    #[test]
    fn the_first_free_address_is_the_first_gap() {
        let free = |range: &str, taken: &[&str]| {
            let range: Range = range.parse().unwrap();
            let is_taken = |address: IpAddr| taken.contains(&&*address.to_string());
            range.first_free(range.first, is_taken).map(|address| address.to_string())
        };
        assert_eq!(
            free("2001:db8::/64", &["2001:db8::1", "2001:db8::3"]).as_deref(),
            Some("2001:db8::2")
        );
        assert_eq!(free("192.0.2.1-192.0.2.2", &["192.0.2.1", "192.0.2.2", "192.0.2.3"]), None);
        assert_eq!(free("255.255.255.255", &["255.255.255.255"]), None);
    }
}
