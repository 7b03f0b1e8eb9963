//! Compares the route table with the Nodes. It does no I/O.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::text::Clipped;
use crate::{AddressKind, Error, Node, NodeCondition, Result, Route};

pub(super) const NETWORK_UNAVAILABLE: &str = "NetworkUnavailable";

/// A state of a Node's `NetworkUnavailable` condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reachability {
    pub status: &'static str,
    pub reason: &'static str,
    pub message: &'static str,
}

impl Reachability {
    pub const ROUTED: Self = Self {
        status: "False",
        reason: "RouteCreated",
        message: "The cloud routes this Node's pod network",
    };
    pub const UNROUTED: Self = Self {
        status: "True",
        reason: "NoRouteCreated",
        message: "The cloud lacks a route to this Node's pod network",
    };

    pub fn is_shown_by(self, node: &Node) -> bool {
        condition(node).is_some_and(|it| it.status == self.status && it.reason == self.reason)
    }
}

fn condition(node: &Node) -> Option<&NodeCondition> {
    node.status.conditions.iter().find(|it| it.kind == NETWORK_UNAVAILABLE)
}

/// Whether a routed Node has fallen back to an earlier state, as after a restore of etcd. What a
/// CNI writes does not count, so that we never race with one.
pub(super) fn loses_condition(old: &Node, new: &Node) -> bool {
    Reachability::ROUTED.is_shown_by(old)
        && (condition(new).is_none() || Reachability::UNROUTED.is_shown_by(new))
}

#[derive(Debug, Default)]
pub(super) struct Difference {
    /// Ours, and of no use to any Node.
    pub stale: Vec<Route>,
    /// Right, but with no cluster's mark, without which they could never be deleted.
    pub unmarked: Vec<Route>,
    /// Wrong, but with no cluster's mark, so they are only reported.
    pub suspect: Vec<Route>,
    /// The Nodes that lack a route or show the wrong condition.
    pub nodes: Vec<NodePlan>,
}

#[derive(Debug)]
pub(crate) struct NodePlan {
    pub node: Arc<Node>,
    pub missing: Vec<Route>,
    /// Why it cannot have one of its routes.
    pub obstacle: Option<Error>,
    /// What it should show once those exist.
    pub goal: Reachability,
}

impl NodePlan {
    /// Its obstacle, with the Node's name.
    pub fn blame(&self) -> Option<Error> {
        Some(self.obstacle.clone()?.context(format_args!("Node {}", self.node.name())))
    }
}

impl Difference {
    /// Leaves out what concerns these destinations or their Nodes.
    pub fn skip(&mut self, mut busy: HashSet<IpNet>) {
        let is_busy = |it: &mut NodePlan| networks(&it.node).any(|network| busy.contains(&network));
        let skipped = Vec::from_iter(self.nodes.extract_if(.., is_busy));
        busy.extend(skipped.iter().flat_map(|it| networks(&it.node)));
        for routes in [&mut self.stale, &mut self.unmarked] {
            routes.retain(|route| network(&route.destination).is_none_or(|it| !busy.contains(&it)));
        }
    }
}

/// Reads `--cluster-cidr`.
pub(super) fn cluster_cidrs(text: &str) -> Result<Vec<IpNet>> {
    let is_valid = |cidrs: &Vec<IpNet>| match cidrs[..] {
        [first, second] => first.addr().is_ipv4() != second.addr().is_ipv4(),
        _ => cidrs.len() == 1,
    };
    text.split(',').map(network).collect::<Option<_>>().filter(is_valid).ok_or_else(|| {
        Error::invalid(format!(
            "--cluster-cidr: \"{}\" is not one CIDR, or one of each family",
            Clipped(text, 100)
        ))
        .remedy(
            "give the pod network, such as 10.244.0.0/16, or pass --configure-cloud-routes=false",
        )
    })
}

/// Clouds spell IPv6 networks in their own ways, so destinations are compared as networks.
pub(super) fn network(text: &str) -> Option<IpNet> {
    text.trim().parse().ok().as_ref().map(IpNet::trunc)
}

/// `cluster_id` is given for a shared table.
pub(super) fn plan(
    ours: &[IpNet],
    nodes: &[Arc<Node>],
    listed: Vec<Route>,
    cluster_id: Option<&str>,
) -> Difference {
    let by_name: HashMap<&str, &Node> = nodes.iter().map(|node| (node.name(), &**node)).collect();
    let mut by_network: HashMap<IpNet, Vec<&Node>> = HashMap::new();
    for node in nodes {
        networks(node).for_each(|network| by_network.entry(network).or_default().push(node));
    }
    let (mut plan, mut served, mut targets) =
        (Difference::default(), HashSet::new(), HashSet::new());
    let mut foreign = HashMap::new();
    for route in listed {
        let Some(destination) = network(&route.destination) else { continue };
        let named = by_name.get(route.node.as_str()).copied();
        // Two Nodes can have one network, as when the old object of a renamed machine stays.
        let holders = route.next_hop.and(by_network.get(&destination)).into_iter().flatten();
        let mut candidates = named.into_iter().chain(holders.copied());
        let node = candidates.clone().find(|node| serves(&route, node)).or(candidates.next());
        targets.extend(node.map(Node::name));
        let is_inside = ours.iter().any(|cidr| cidr.contains(&destination));
        // Go also deletes a wider route that starts or ends inside the cluster's network.
        let is_ours = cluster_id.map_or(is_inside, |id| route.cluster_id == id);
        let unmarked = cluster_id.filter(|_| route.cluster_id.is_empty());
        match node {
            Some(node) if node.is_unmanaged() => {}
            // A create that was repeated can leave a shared table with two.
            Some(node)
                if serves(&route, node)
                    && (served.insert((node.name(), destination))
                        || cluster_id.is_none()
                        || !is_ours) =>
            {
                let marked = |id: &str| Route {
                    cluster_id: id.to_owned(),
                    node: node.name().to_owned(),
                    ..route
                };
                plan.unmarked.extend(unmarked.map(marked));
            }
            _ if is_ours => plan.stale.push(route),
            _ if cluster_id.is_some() => {
                foreign.insert(destination, route.name.clone());
                plan.suspect.extend((unmarked.is_some() && is_inside).then_some(route));
            }
            _ => {}
        }
    }
    // A Node gets its addresses as it is initialised.
    let is_due = |node: &&Arc<Node>| {
        !node.is_unmanaged() && (cluster_id.is_none() || !node.is_uninitialized())
    };
    for node in nodes.iter().filter(is_due) {
        // A family that `--cluster-cidr` lacks is left to the CNI.
        let is_given =
            |pods: &IpNet| ours.iter().any(|it| it.addr().is_ipv4() == pods.addr().is_ipv4());
        let wanted = Vec::from_iter(networks(node).filter(is_given));
        let goal = match wanted[..] {
            [] if node.spec.pod_cidrs.is_empty() && targets.contains(node.name()) => {
                Reachability::UNROUTED
            }
            [] => continue,
            _ => Reachability::ROUTED,
        };
        let mut lacks = NodePlan { node: node.clone(), missing: Vec::new(), obstacle: None, goal };
        for cidr in wanted.into_iter().filter(|cidr| !served.contains(&(node.name(), *cidr))) {
            let route = route_to(node, cidr, cluster_id.unwrap_or_default());
            let obstacle = match foreign.get(&cidr) {
                Some(other) => Error::invalid(format!(
                    "route {} for {cidr} is not this cluster's",
                    Clipped(other, 80)
                ))
                .remedy(
                    "delete it, or give the clusters that share the table different pod networks",
                ),
                None if cluster_id.is_some() && route.next_hop.is_none() => Error::invalid(
                    format!("the Node has no InternalIP of the family of {cidr} to route it to"),
                ),
                None => {
                    lacks.missing.push(route);
                    continue;
                }
            };
            (lacks.obstacle, lacks.goal) = (Some(obstacle), Reachability::UNROUTED);
        }
        if !lacks.missing.is_empty() || lacks.obstacle.is_some() || !goal.is_shown_by(node) {
            plan.nodes.push(lacks);
        }
    }
    plan
}

fn networks(node: &Node) -> impl Iterator<Item = IpNet> {
    node.spec.pod_cidrs.iter().filter_map(|cidr| network(cidr))
}

fn serves(route: &Route, node: &Node) -> bool {
    let is_its =
        |hop: IpAddr| node.status.addresses.iter().any(|address| address.ip() == Some(hop));
    !route.is_blackhole
        && networks(node).any(|pods| Some(pods) == network(&route.destination))
        && route.next_hop.is_none_or(is_its)
}

fn route_to(node: &Node, cidr: IpNet, cluster_id: &str) -> Route {
    let internal =
        node.status.addresses.iter().filter(|address| address.kind == AddressKind::InternalIp);
    Route {
        next_hop: internal
            .filter_map(|address| address.ip())
            .find(|ip| ip.is_ipv4() == cidr.addr().is_ipv4()),
        cluster_id: cluster_id.to_owned(),
        ..Route::new(&node.metadata.uid, cidr.to_string(), node.name())
    }
}

#[cfg(test)]
mod tests;
