//! Which of a VM's addresses its Node gets, and of which type.

use std::collections::HashSet;
use std::net::IpAddr;

use ccm_core::config::Annotation;
use ccm_core::{
    AddressKind, Error, Node, NodeAddress, Result, Service, excerpt, first_few, kube_vip,
};
use ipnet::IpNet;

use crate::api::{Nic, Vmi};
use crate::config::{Config, is_node_address};

/// Despite its name, it makes nothing internal.
pub const HIDDEN_IPS: Annotation = Annotation::new(
    "cloudprovider.harvesterhci.io/additional-internal-ips",
    "JSON array of IPs",
    "none",
    "On a Node: addresses of its NIC that are not to be reported as `ExternalIP`",
);

/// Far more than kube-vip binds for one Service. It keeps a long annotation from filling the index.
const MAX_SERVICE_IPS: usize = 16;

/// The Node's addresses, ending with its name. An error says why there are none for now.
///
/// The Go controller gives the name alone in those cases, which wipes the addresses of a Node whose
/// guest agent restarts. Only a VM that can never have an address gets that here.
pub fn node_addresses(
    vmi: &Vmi,
    node: &Node,
    config: &Config,
    is_services: impl Fn(IpAddr) -> bool,
) -> Result<Vec<NodeAddress>> {
    let mut addresses = ip_addresses(vmi, node, config, is_services)?;
    addresses.push(NodeAddress::hostname(node.name()));
    Ok(addresses)
}

/// As [`node_addresses`], without the name.
///
/// kube-vip binds Services' addresses to the same NIC, and the guest agent lists them in any order.
/// So an `InternalIP` stays while it is listed, and one that `is_services` never takes its place.
pub fn ip_addresses(
    vmi: &Vmi,
    node: &Node,
    config: &Config,
    is_services: impl Fn(IpAddr) -> bool,
) -> Result<Vec<NodeAddress>> {
    let Some(nic) = choose_nic(vmi, config)? else { return Ok(Vec::new()) };
    let (rule, ips) = (Rule::for_node(node, config), usable_ips(nic)?);
    let present = node.status.addresses.iter().filter(|it| it.kind == AddressKind::InternalIp);
    let kept = Vec::from_iter(present.filter_map(NodeAddress::ip).filter(|ip| ips.contains(ip)));
    let others = ips.iter().filter(|ip| rule.is_exact || !is_services(**ip));
    let candidates = Vec::from_iter(kept.iter().chain(others).copied());
    if candidates.is_empty() {
        let network = excerpt(&nic.network);
        return Err(Error::transient(format!(
            "its NIC on {network} reports only Services' addresses"
        )));
    }
    let admitted = candidates.iter().filter(|ip| rule.admits(**ip));
    let internal = [true, false].map(|ipv4| admitted.clone().find(|ip| ip.is_ipv4() == ipv4));
    let classify = |ip: &IpAddr| match internal.contains(&Some(ip)) {
        true => Some(NodeAddress::internal(ip)),
        false => (!holds(&rule.hidden, *ip)).then(|| NodeAddress::external(ip)),
    };
    let mut addresses = Vec::from_iter(ips.iter().filter_map(classify));
    // The family that is first stays first too.
    let first = addresses.iter().position(|it| it.kind == AddressKind::InternalIp);
    let was_first = node.status.addresses.iter().find(|it| it.kind == AddressKind::InternalIp);
    if let Some((first, kept)) = first.zip(addresses.iter().position(|it| Some(it) == was_first)) {
        addresses.swap(first, kept);
    }
    Ok(addresses)
}

/// The addresses that kube-vip binds for a Service, or is about to, each spelt in one way.
pub fn service_ips(service: &Service) -> Vec<String> {
    let asked = [kube_vip::told(service), service.metadata.annotation(kube_vip::FROM_DHCP)];
    let asked = asked.into_iter().flatten().flat_map(|list| list.split(','));
    let ips = asked.filter_map(parse_ip).chain(kube_vip::published(service));
    let ips = ips.filter(|_| service.is_load_balancer());
    ips.take(MAX_SERVICE_IPS).map(|ip| ip.to_string()).collect()
}

fn choose_nic<'a>(vmi: &'a Vmi, config: &Config) -> Result<Option<&'a Nic>> {
    let Some(wanted) = &config.management_network else { return Ok(vmi.nics.first()) };
    vmi.nics.iter().find(|nic| nic.network == *wanted).map(Some).ok_or_else(|| {
        let networks = excerpt(&first_few(vmi.nics.iter().map(|nic| &nic.network)));
        Error::invalid(format!("it has no NIC on {wanted}, only on [{networks}]"))
            .remedy("give --management-network the network's name as the VM spells it")
    })
}

fn usable_ips(nic: &Nic) -> Result<Vec<IpAddr>> {
    let (mut ips, mut seen, network) = (Vec::new(), HashSet::new(), || excerpt(&nic.network));
    for text in &nic.ips {
        let ip = parse_ip(text).ok_or_else(|| {
            Error::transient(format!(
                "its NIC on {} reports {:?}, which is not an IP",
                network(),
                excerpt(text)
            ))
        })?;
        if is_node_address(ip) && seen.insert(ip) {
            ips.push(ip);
        }
    }
    if ips.is_empty() {
        let error = Error::transient(format!("its NIC on {} reports no address yet", network()));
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
    /// Whether the operator named the very addresses.
    is_exact: bool,
    /// Any other address is an `ExternalIP`, unless it is in these.
    hidden: Vec<IpNet>,
}

impl Rule {
    fn admits(&self, ip: IpAddr) -> bool {
        self.internal.as_deref().is_none_or(|ranges| holds(ranges, ip))
    }

    fn for_node(node: &Node, config: &Config) -> Self {
        let reads_annotations = !config.ignores_node_annotations;
        let listed = || if reads_annotations { listed_as_hidden(node) } else { Vec::new() };
        if reads_annotations && node.metadata.annotation(Node::PROVIDED_IP).is_some() {
            // A value that does not parse matches nothing here, and the node controller reports it.
            let provided = node.provided_ips().unwrap_or_default();
            Self {
                internal: Some(provided.into_iter().map(IpNet::from).collect()),
                is_exact: true,
                hidden: listed(),
            }
        } else if config.node_ranges.is_empty() {
            Self { internal: None, is_exact: false, hidden: listed() }
        } else {
            Self {
                internal: Some(config.node_ranges.clone()),
                is_exact: false,
                hidden: config.excluded_ranges.clone(),
            }
        }
    }
}

fn listed_as_hidden(node: &Node) -> Vec<IpNet> {
    let listed = HIDDEN_IPS.parse(&node.metadata, |text| serde_json::from_str::<Vec<String>>(text));
    let listed = listed.unwrap_or_else(|error| {
        tracing::warn!(
            object = node.name(),
            "{error}; it is ignored until it reads like [\"192.0.2.7\"]"
        );
        None
    });
    listed.into_iter().flatten().filter_map(|text| parse_ip(&text)).map(IpNet::from).collect()
}

#[cfg(test)]
mod tests;
