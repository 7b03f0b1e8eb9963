//! Which nodes a load balancer forwards to, and at which address. Pure.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::{AddressKind, Node, Service};

use super::names;
use crate::api::wire::Target;
use crate::instances::Interfaces;

/// The rule of STACKIT's fork of the Go framework, which live pools follow: unlike upstream it
/// drops nodes that are not Ready, and keeps a node that has only a deletion timestamp.
pub(super) fn members(service: &Service, mut members: Vec<Arc<Node>>) -> Vec<Arc<Node>> {
    let is_local = service.spec.external_traffic_policy == "Local";
    // Gardener sets this condition before it drains a node, whose local pods still need traffic.
    let is_leaving = |node: &Node| !is_local && node.has_condition("Terminating");
    members.retain(|node| !node.is_excluded_from_load_balancers() && !is_leaving(node));
    members.retain(|node| internal_ips(node).next().is_some());
    // When no node is Ready, the API server is a likelier cause than every node at once.
    if members.iter().any(|node| node.is_ready()) {
        members.retain(|node| node.is_ready());
    }
    members
}

pub(super) fn internal_ips(node: &Node) -> impl Iterator<Item = IpAddr> {
    let internal = node.status.addresses.iter().filter(|it| it.kind == AddressKind::InternalIp);
    internal.filter_map(|address| address.ip())
}

/// One target for each member: its first IPv4 address that is `preferred`, else its first.
/// IPv6 is used only in a cluster that has nothing else.
pub(super) fn select(members: &[Arc<Node>], preferred: &Interfaces) -> Vec<Target> {
    let has_ipv4 = members.iter().any(|node| internal_ips(node).any(|ip| ip.is_ipv4()));
    let target = |node: &Arc<Node>| {
        let usable = internal_ips(node).filter(|ip| ip.is_ipv4() == has_ipv4);
        let ip = usable.min_by_key(|ip| !preferred.contains_key(ip))?;
        Some(Target { display_name: names::target(node.name()), ip })
    };
    let mut targets: Vec<_> = members.iter().filter_map(target).collect();
    targets.sort_unstable();
    // A replaced machine's Node can linger with the address that its successor now has.
    let mut seen = HashSet::new();
    targets.retain(|target| seen.insert(target.ip));
    targets
}
