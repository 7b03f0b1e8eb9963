//! Sets of client ranges, compared as CloudStack means them.

use std::fmt::{self, Display};

use ipnet::{IpNet, Ipv4Net};

/// Who may connect. Sorted, merged as far as can be, and never empty: to CloudStack an empty list
/// admits everyone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sources(Vec<IpNet>);

impl Sources {
    pub fn everyone() -> Self {
        Self(vec![Ipv4Net::default().into()])
    }

    pub fn new(ranges: impl IntoIterator<Item = IpNet>) -> Self {
        let ranges = IpNet::aggregate(&ranges.into_iter().collect());
        let is_open = ranges.is_empty() || ranges.contains(&Ipv4Net::default().into());
        if is_open { Self::everyone() } else { Self(ranges) }
    }

    /// A listed `cidrlist`; `None` if it cannot be read.
    pub fn listed(cidrs: &str) -> Option<Self> {
        entries(cidrs).map(|entry| entry.parse().ok()).collect::<Option<Vec<_>>>().map(Self::new)
    }

    pub fn ranges(&self) -> &[IpNet] {
        &self.0
    }

    pub fn is_everyone(&self) -> bool {
        *self == Self::everyone()
    }

    pub fn equals(&self, cidrs: &str) -> bool {
        Self::listed(cidrs).as_ref() == Some(self)
    }

    fn contains(&self, range: &IpNet) -> bool {
        self.is_everyone() || self.0.iter().any(|outer| outer.contains(range))
    }

    /// Whether each range of `other` lies in one of these.
    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|range| self.contains(range))
    }

    /// The clients in both; `None` if there are none. Two CIDRs are either nested or disjoint.
    pub fn intersection(&self, other: &Self) -> Option<Self> {
        let all = self.0.iter().chain(&other.0).copied();
        let both = Vec::from_iter(all.filter(|it| self.contains(it) && other.contains(it)));
        (!both.is_empty()).then(|| Self::new(both))
    }
}

impl Display for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&cidr_list(&self.0))
    }
}

/// The form of the parameter `cidrlist`.
pub fn cidr_list(ranges: &[IpNet]) -> String {
    ranges.iter().map(IpNet::to_string).collect::<Vec<_>>().join(",")
}

/// The entries of a listed `cidrlist`, which commas or blanks separate.
pub fn entries(cidrs: &str) -> impl Iterator<Item = &str> {
    cidrs.split([',', ' ']).filter(|entry| !entry.is_empty())
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn lists_compare_as_sets() {
        for open in ["", " ", "0.0.0.0/0", "10.0.0.0/8,0.0.0.0/0"] {
            assert!(Sources::everyone().equals(open), "{open:?}");
        }
        let two = Sources::listed("10.0.0.0/8,192.0.2.0/24").unwrap();
        for same in ["192.0.2.0/24 10.0.0.0/8", "192.0.2.9/24, 10.0.0.0/8,10.0.0.0/8"] {
            assert!(two.equals(same), "{same}");
        }
        for other in ["", "10.0.0.0/8", "10.0.0.0/8,192.0.2.0/24,nonsense"] {
            assert!(!two.equals(other), "{other}");
        }
    }

    fn sources() -> impl Strategy<Value = Sources> {
        let range = (any::<u8>(), 0..=8_u8).prop_map(|(first, bits)| {
            IpNet::new(Ipv4Addr::new(first, 0, 0, 0).into(), bits).unwrap()
        });
        prop::collection::vec(range, 0..4).prop_map(Sources::new)
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn merging_admits_exactly_those_who_were_listed(listed in prop::collection::vec((any::<u8>(), 24..=32_u8), 1..20), last: u8) {
            let range = |&(last, bits)| IpNet::new(Ipv4Addr::new(192, 0, 2, last).into(), bits).unwrap();
            let (listed, client) = (Vec::from_iter(listed.iter().map(range)), IpAddr::from([192, 0, 2, last]));
            let merged = Sources::new(listed.clone());
            prop_assert_eq!(merged.0.iter().any(|it| it.contains(&client)), listed.iter().any(|it| it.contains(&client)));
            prop_assert!(merged.equals(&merged.to_string()));
        }

        #[test]
        fn an_intersection_admits_exactly_those_whom_both_admit(a in sources(), b in sources(), first: u8) {
            let client = IpAddr::from([first, 0, 0, 1]);
            let admits = |sources: &Sources| sources.0.iter().any(|range| range.contains(&client));
            prop_assert_eq!(a.intersection(&b).as_ref().is_some_and(admits), admits(&a) && admits(&b));
        }
    }
}
