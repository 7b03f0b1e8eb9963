//! Which of a VM's addresses its Node gets, and of which type.

use std::net::IpAddr;

use ccm_core::config::Annotation;
use ccm_core::{Error, Node, NodeAddress, Result};
use ipnet::IpNet;

use crate::api::{Nic, Vmi};
use crate::settings::Settings;

/// Despite its name, it makes nothing internal.
pub const HIDDEN_IPS: Annotation = Annotation::new(
    "cloudprovider.harvesterhci.io/additional-internal-ips",
    "JSON array of IPs",
    "none",
    "On a Node: addresses of its NIC that are not to be reported as `ExternalIP`",
);

/// The Node's addresses, ending with its name. An error says why there are none for now.
///
/// The Go controller answers with the name alone in those cases, which wipes the addresses of a Node
/// whose guest agent restarts. Only a VM that can never have an address gets that answer here.
pub fn node_addresses(vmi: &Vmi, node: &Node, settings: &Settings) -> Result<Vec<NodeAddress>> {
    let mut addresses = ip_addresses(vmi, node, settings)?;
    addresses.push(NodeAddress::hostname(node.name()));
    Ok(addresses)
}

/// As [`node_addresses`], without the name.
pub fn ip_addresses(vmi: &Vmi, node: &Node, settings: &Settings) -> Result<Vec<NodeAddress>> {
    let Some(nic) = choose_nic(vmi, settings)? else { return Ok(Vec::new()) };
    let rule = Rule::for_node(node, settings);
    let mut family_has_internal = [false; 2];
    let classify = |ip: IpAddr| {
        let has_internal = &mut family_has_internal[usize::from(ip.is_ipv6())];
        if !*has_internal && rule.internal.as_deref().is_none_or(|ranges| holds(ranges, ip)) {
            *has_internal = true;
            return Some(NodeAddress::internal(ip));
        }
        (!holds(&rule.hidden, ip)).then(|| NodeAddress::external(ip))
    };
    Ok(usable_ips(nic)?.into_iter().filter_map(classify).collect())
}

/// Whether other machines could reach a Node at `ip`.
pub fn is_node_address(ip: IpAddr) -> bool {
    let is_for_one_link = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(is_for_one_link || ip.is_loopback() || ip.is_multicast() || ip.is_unspecified())
}

fn choose_nic<'a>(vmi: &'a Vmi, settings: &Settings) -> Result<Option<&'a Nic>> {
    let Some(wanted) = &settings.management_network else { return Ok(vmi.nics.first()) };
    vmi.nics.iter().find(|nic| nic.network == *wanted).map(Some).ok_or_else(|| {
        let networks = Vec::from_iter(vmi.nics.iter().map(|nic| &nic.network));
        Error::invalid(format!("it has no NIC on {wanted}, only on {networks:?}"))
            .remedy("give --management-network the network's name as the VM spells it")
    })
}

fn usable_ips(nic: &Nic) -> Result<Vec<IpAddr>> {
    let mut ips = Vec::new();
    for text in &nic.ips {
        let ip = parse_ip(text).ok_or_else(|| {
            Error::transient(format!(
                "its NIC on {} reports {text:?}, which is not an IP",
                nic.network
            ))
        })?;
        if is_node_address(ip) && !ips.contains(&ip) {
            ips.push(ip);
        }
    }
    if ips.is_empty() {
        let error = Error::transient(format!("its NIC on {} reports no address yet", nic.network));
        return Err(error.remedy("if this lasts, check that qemu-guest-agent runs in it"));
    }
    Ok(ips)
}

/// Guest agents may add the interface to an IPv6 address, as in `fe80::1%4`.
fn parse_ip(text: &str) -> Option<IpAddr> {
    let address = text.split('%').next()?.trim();
    address.parse::<IpAddr>().ok().map(|ip| ip.to_canonical())
}

fn holds(ranges: &[IpNet], ip: IpAddr) -> bool {
    ranges.iter().any(|range| range.contains(&ip))
}

struct Rule {
    /// Each family's first address in these ranges is the `InternalIP`; `None` admits any.
    internal: Option<Vec<IpNet>>,
    /// Any other address is an `ExternalIP`, unless it is in these.
    hidden: Vec<IpNet>,
}

impl Rule {
    fn for_node(node: &Node, settings: &Settings) -> Self {
        let reads_annotations = !settings.ignores_node_annotations;
        let listed = || if reads_annotations { listed_as_hidden(node) } else { Vec::new() };
        if reads_annotations && node.metadata.annotation(Node::PROVIDED_IP).is_some() {
            // A value that does not parse matches nothing here, and the node controller reports it.
            let provided = node.provided_ips().unwrap_or_default();
            Self {
                internal: Some(provided.into_iter().map(IpNet::from).collect()),
                hidden: listed(),
            }
        } else if settings.node_ranges.is_empty() {
            Self { internal: None, hidden: listed() }
        } else {
            Self {
                internal: Some(settings.node_ranges.clone()),
                hidden: settings.excluded_ranges.clone(),
            }
        }
    }
}

fn listed_as_hidden(node: &Node) -> Vec<IpNet> {
    let listed = HIDDEN_IPS.parse(&node.metadata, |text| serde_json::from_str::<Vec<String>>(text));
    let listed = listed.unwrap_or_else(|error| {
        tracing::warn!(
            node = node.name(),
            "{error}; it is ignored until it reads like [\"192.0.2.7\"]"
        );
        None
    });
    listed.into_iter().flatten().filter_map(|text| parse_ip(&text)).map(IpNet::from).collect()
}

#[cfg(test)]
mod tests;
