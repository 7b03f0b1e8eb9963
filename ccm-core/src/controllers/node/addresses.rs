//! The addresses that a Node should have, given its machine's.

use crate::{AddressKind, Error, Node, NodeAddress, Result};

/// The cloud's addresses with the kubelet's hostname, narrowed to the kubelet's `--node-ip`.
pub(super) fn desired(node: &Node, from_cloud: &[NodeAddress]) -> Result<Vec<NodeAddress>> {
    let is_hostname = |address: &&NodeAddress| address.kind == AddressKind::Hostname;
    let mut addresses = from_cloud.to_vec();
    if !from_cloud.iter().any(|address| is_hostname(&address)) {
        addresses.extend(node.status.addresses.iter().filter(is_hostname).cloned());
    }
    let mut provided = Vec::new();
    for ip in node.provided_ips()? {
        let before = provided.len();
        provided.extend(addresses.iter().filter(|address| address.ip() == Some(ip)).cloned());
        if provided.len() == before {
            let problem = format!(
                "the kubelet's --node-ip {ip} is not among the machine's addresses ({})",
                list(from_cloud)
            );
            return Err(Error::invalid(problem)
                .remedy("correct that flag, or give the machine that address"));
        }
    }
    addresses.retain(|address| provided.iter().all(|chosen| chosen.kind != address.kind));
    // The API server refuses a list with a repeated entry.
    let mut seen = std::collections::HashSet::new();
    Ok(provided.into_iter().chain(addresses).filter(|it| seen.insert(it.clone())).collect())
}

/// The first InternalIP, by which the cluster reaches the Node.
pub(super) fn primary(addresses: &[NodeAddress]) -> Option<&NodeAddress> {
    addresses.iter().find(|address| address.kind == AddressKind::InternalIp)
}

/// Keeps the present first InternalIP first, and that of the other family first in its family, for as
/// long as the machine has them.
pub(super) fn keep_primary(present: &[NodeAddress], from_cloud: &mut [NodeAddress]) {
    for families in [&[true][..], &[false], &[true, false]] {
        let is_peer = |address: &NodeAddress| {
            internal_family(address).is_some_and(|it| families.contains(&it))
        };
        let kept = present.iter().find(|address| is_peer(address));
        let kept = from_cloud.iter().position(|address| Some(address) == kept);
        if let Some((first, kept)) = from_cloud.iter().position(is_peer).zip(kept) {
            from_cloud[first..=kept].rotate_right(1);
        }
    }
}

/// Whether `new` has no InternalIP of a family that `old` has.
pub(super) fn loses_family(old: &[NodeAddress], new: &[NodeAddress]) -> bool {
    let has = |family| new.iter().any(|address| internal_family(address) == Some(family));
    !old.iter().filter_map(internal_family).all(has)
}

/// For an InternalIP, whether it is IPv4.
fn internal_family(address: &NodeAddress) -> Option<bool> {
    address.ip().filter(|_| address.kind == AddressKind::InternalIp).map(|ip| ip.is_ipv4())
}

pub(crate) fn list(addresses: &[NodeAddress]) -> String {
    addresses.iter().map(|address| address.address.as_str()).collect::<Vec<_>>().join(", ")
}
