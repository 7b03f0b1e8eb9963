//! The provider's flags, checked once and turned into types.

use std::net::IpAddr;

use ccm_core::{Flag, Problems, Result, Setup};
use ipnet::IpNet;

const MANAGEMENT_NETWORK: &str = "management-network";
const NODE_RANGES: &str = "node-ip-cidr";
const EXCLUDED_RANGES: &str = "node-exclude-ip-ranges";
const IGNORE_ANNOTATIONS: &str = "disable-annotation-alpha-provided-ip-addr";
const NO_VMI_CONTROLLER: &str = "disable-vmi-controller";

pub const FLAGS: &[Flag] = &[
    Flag::text(
        MANAGEMENT_NETWORK,
        "",
        "VM network, as namespace/name, that gives Node addresses; also the default for load balancers",
    )
    .inherited(),
    Flag::text(
        NODE_RANGES,
        "",
        "Ranges that hold each Node's InternalIP; at most one per IP family",
    )
    .inherited(),
    Flag::list(EXCLUDED_RANGES, "", "With --node-ip-cidr, ranges that never become an ExternalIP").inherited(),
    Flag::boolean(
        IGNORE_ANNOTATIONS,
        "false",
        "Choose addresses without regard to Node annotations",
    )
    .inherited(),
    Flag::boolean(
        NO_VMI_CONTROLLER,
        "false",
        "Turn off hostname discovery, topology updates and the network mapping",
    )
    .inherited(),
];

#[derive(Debug, Default)]
pub struct Config {
    pub cluster_name: String,
    /// As `namespace/name`.
    pub management_network: Option<String>,
    pub node_ranges: Vec<IpNet>,
    pub excluded_ranges: Vec<IpNet>,
    pub ignores_node_annotations: bool,
    pub has_vmi_controller: bool,
}

impl Config {
    pub fn from_setup(setup: &Setup) -> Result<Self> {
        let (flags, mut problems) = (setup.flags(), Problems::default());
        let blame = |flag| move |why| format!("--{flag}: {why}");
        let network = network(flags.text(MANAGEMENT_NETWORK)).map_err(blame(MANAGEMENT_NETWORK));
        let node_ranges = node_ranges(flags.text(NODE_RANGES)).map_err(blame(NODE_RANGES));
        let excluded =
            ranges(&flags.list(EXCLUDED_RANGES).join(",")).map_err(blame(EXCLUDED_RANGES));
        let config = Self {
            cluster_name: unquoted(setup.cluster_name()).to_owned(),
            management_network: problems.keep(network).flatten(),
            node_ranges: problems.keep(node_ranges).unwrap_or_default(),
            excluded_ranges: problems.keep(excluded).unwrap_or_default(),
            ignores_node_annotations: flags.boolean(IGNORE_ANNOTATIONS),
            has_vmi_controller: !flags.boolean(NO_VMI_CONTROLLER),
        };
        problems.finish()?;
        config.warn();
        Ok(config)
    }

    /// Whether the name can tell this cluster from others in the same Harvester namespace.
    pub fn has_own_cluster_name(&self) -> bool {
        !matches!(self.cluster_name.as_str(), "" | "kubernetes")
    }

    fn warn(&self) {
        if !self.has_own_cluster_name() {
            tracing::warn!(
                "--cluster-name is not set, so this cluster's VMs cannot be told from others in \
                 Harvester, and the network mapping is not kept"
            );
        } else if !is_rfc1123_label(&self.cluster_name) {
            tracing::warn!(
                "--cluster-name {:?} is not a DNS label, so Harvester may refuse its load balancers",
                self.cluster_name
            );
        }
        if self.node_ranges.is_empty() && !self.excluded_ranges.is_empty() {
            tracing::warn!("--{EXCLUDED_RANGES} has no effect without --{NODE_RANGES}");
        }
    }
}

pub fn is_rfc1123_label(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && !text.starts_with('-')
        && !text.ends_with('-')
}

/// Whether other machines could reach a Node at `ip`.
pub fn is_node_address(ip: IpAddr) -> bool {
    let is_for_one_link = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(is_for_one_link || ip.is_loopback() || ip.is_multicast() || ip.is_unspecified())
}

/// Templates often leave quotes around the name.
fn unquoted(text: &str) -> &str {
    text.trim_matches([' ', '\t', '\r', '\n', '"', '\'', '`'])
}

fn network(text: &str) -> Result<Option<String>, String> {
    match text.split('/').map(str::trim).collect::<Vec<_>>()[..] {
        [""] => Ok(None),
        [name] => Ok(Some(format!("default/{name}"))),
        [namespace, name] if !namespace.is_empty() && !name.is_empty() => {
            Ok(Some(format!("{namespace}/{name}")))
        }
        _ => {
            Err(format!("{text:?} is not a network; write namespace/name, such as default/vlan100"))
        }
    }
}

fn ranges(list: &str) -> Result<Vec<IpNet>, String> {
    let parse = |entry: &str| {
        entry.parse().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from)).map_err(|_| {
            format!("{entry:?} is not a CIDR or an IP; write one such as 192.0.2.0/24")
        })
    };
    list.split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(parse).collect()
}

fn node_ranges(list: &str) -> Result<Vec<IpNet>, String> {
    let ranges = ranges(list)?;
    if let Some(range) = ranges.iter().find(|range| !is_node_address(range.addr())) {
        return Err(format!(
            "no Node can have the address {}; give the Nodes' own subnet",
            range.addr()
        ));
    }
    let ipv4 = ranges.iter().filter(|range| range.addr().is_ipv4()).count();
    if ipv4 > 1 || ranges.len() - ipv4 > 1 {
        return Err("two ranges are of one family; give at most one IPv4 and one IPv6 range".into());
    }
    Ok(ranges)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn node_ranges_are_at_most_one_usable_range_per_family() {
        let parsed =
            |text| Vec::from_iter(node_ranges(text).unwrap().iter().map(ToString::to_string));
        assert_eq!(parsed("  192.168.0.0/24,   "), ["192.168.0.0/24"]);
        assert_eq!(parsed("192.168.0.7/24, 2001:db8::1"), ["192.168.0.7/24", "2001:db8::1/128"]);
        assert!(parsed("").is_empty());
        for (text, cause) in [
            ("127.0.0.0/8", "no Node"),
            ("fe80::/10", "no Node"),
            ("0.0.0.0/0", "no Node"),
            ("224.0.0.0/4", "no Node"),
            ("255.255.255.255", "no Node"),
            ("2001:db8::/129", "not a CIDR"),
            ("192.168.1.0/24-x", "not a CIDR"),
            ("10.0.0.0/8,192.168.0.0/16", "one family"),
            ("fd00::/8,2001:db8::/32", "one family"),
        ] {
            assert!(node_ranges(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn a_bare_network_name_is_in_the_default_namespace() {
        assert_eq!(network("vlan100"), Ok(Some("default/vlan100".into())));
        assert_eq!(network("infra/vlan100"), Ok(Some("infra/vlan100".into())));
        assert_eq!(network(""), Ok(None));
        for text in ["a/b/c", "ns/", "/name", "/"] {
            assert!(network(text).is_err(), "{text}");
        }
    }

    #[test]
    fn quotes_around_the_cluster_name_are_dropped_and_nothing_else_is() {
        assert_eq!(unquoted(" \"`prod`\"\r\n"), "prod");
        assert_eq!(unquoted("'' \"\""), "");
        assert_eq!(unquoted("Invalid.Cluster.Name"), "Invalid.Cluster.Name");
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn fuzz_flags_that_parse_read_back_the_same(text in "[0-9a-f:./, ]{0,30}|.{0,20}") {
            if let Ok(Some(name)) = network(&text) {
                prop_assert_eq!(network(&name), Ok(Some(name)));
            }
            if let Ok(parsed) = node_ranges(&text) {
                let written = Vec::from_iter(parsed.iter().map(ToString::to_string)).join(",");
                prop_assert_eq!(node_ranges(&written), Ok(parsed));
            }
        }
    }
}
