//! Compares the route table with the Nodes. It does no I/O.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ipnet::IpNet;

use crate::text::Clipped;
use crate::{Error, Node, Result, Route, Step};

pub(super) const NETWORK_UNAVAILABLE: &str = "NetworkUnavailable";

/// A state of a Node's `NetworkUnavailable` condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Reachability {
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
        let mut conditions = node.status.conditions.iter();
        conditions.any(|has| {
            has.kind == NETWORK_UNAVAILABLE
                && has.status == self.status
                && has.reason == self.reason
        })
    }
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    /// Deleted first, since a missing route may need the same destination.
    pub stale: Vec<Route>,
    /// The Nodes that lack a route or show the wrong condition.
    pub nodes: Vec<NodePlan>,
}

#[derive(Debug)]
pub(super) struct NodePlan {
    pub node: Arc<Node>,
    pub missing: Vec<Route>,
    /// What it should show once those exist.
    pub goal: Reachability,
}

impl Plan {
    pub fn steps(&self) -> Vec<Step> {
        let resource = |route: &Route| format!("route {}", route.destination);
        let missing = || self.nodes.iter().flat_map(|node| &node.missing);
        let delete = |route: &Route| {
            // Its pods are cut off until the route that replaces it is there.
            let is_replaced =
                missing().any(|new| is_same_network(&new.destination, &route.destination));
            Step::delete(resource(route), format!("delete the route for {}", route.destination))
                .disruptive(is_replaced)
        };
        let mut steps: Vec<_> = self.stale.iter().map(delete).collect();
        for NodePlan { node, missing, goal } in &self.nodes {
            let node_name = format!("Node {}", node.name());
            steps.extend(missing.iter().map(|route| {
                Step::create(resource(route), format!("route {} to {node_name}", route.destination))
            }));
            if !goal.is_shown_by(node) {
                steps.push(Step::update(
                    &node_name,
                    format!("set {NETWORK_UNAVAILABLE}={} on {node_name}", goal.status),
                ));
            }
        }
        steps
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

fn network(text: &str) -> Option<IpNet> {
    text.trim().parse().ok().as_ref().map(IpNet::trunc)
}

/// Clouds spell IPv6 networks in their own ways.
pub(super) fn is_same_network(one: &str, other: &str) -> bool {
    network(one).is_some_and(|one| Some(one) == network(other))
}

pub(super) fn plan(ours: &[IpNet], nodes: &[Arc<Node>], listed: Vec<Route>) -> Plan {
    let by_name: HashMap<&str, &Node> = nodes.iter().map(|node| (node.name(), &**node)).collect();
    let (mut plan, mut served, mut targets) = (Plan::default(), HashSet::new(), HashSet::new());
    for route in listed {
        let node = by_name.get(route.node.as_str()).copied();
        targets.extend(node.map(Node::name));
        let Some(destination) = network(&route.destination) else { continue };
        match node {
            Some(node) if node.is_unmanaged() || serves(&route, node) => {
                served.insert((node.name(), destination));
            }
            // Go also deletes a wider route that starts or ends inside the cluster's network.
            _ if ours.iter().any(|cidr| cidr.contains(&destination)) => plan.stale.push(route),
            _ => {}
        }
    }
    for node in nodes.iter().filter(|node| !node.is_unmanaged()) {
        let goal = match node.spec.pod_cidrs[..] {
            [] if targets.contains(node.name()) => Reachability::UNROUTED,
            [] => continue,
            _ => Reachability::ROUTED,
        };
        let is_missing = |cidr: &&String| {
            network(cidr).is_some_and(|cidr| !served.contains(&(node.name(), cidr)))
        };
        let missing: Vec<_> = node
            .spec
            .pod_cidrs
            .iter()
            .filter(is_missing)
            .map(|cidr| route_to(node, cidr))
            .collect();
        if !missing.is_empty() || !goal.is_shown_by(node) {
            plan.nodes.push(NodePlan { node: node.clone(), missing, goal });
        }
    }
    plan
}

fn serves(route: &Route, node: &Node) -> bool {
    let is_current = |listed: &Vec<_>| {
        HashSet::<_>::from_iter(listed) == HashSet::from_iter(&node.status.addresses)
    };
    !route.is_blackhole
        && node.spec.pod_cidrs.iter().any(|cidr| is_same_network(cidr, &route.destination))
        && route.node_addresses.as_ref().is_none_or(is_current)
}

fn route_to(node: &Node, cidr: &str) -> Route {
    Route {
        node_addresses: Some(node.status.addresses.clone()),
        ..Route::new(&node.metadata.uid, cidr, node.name())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::NodeAddress;

    impl Plan {
        fn descriptions(&self) -> Vec<String> {
            self.steps().into_iter().map(|step| step.description).collect()
        }
    }

    /// A Node that already shows the condition of a routed one.
    fn node(name: &str, cidrs: &[&str]) -> Node {
        let status = json!({
            "addresses": [NodeAddress::internal("10.0.0.1"), NodeAddress::hostname(name)],
            "conditions": [{"type": NETWORK_UNAVAILABLE, "status": "False", "reason": "RouteCreated"}],
        });
        let node =
            json!({"metadata": {"name": name}, "spec": {"podCIDRs": cidrs}, "status": status});
        Arc::unwrap_or_clone(crate::testing::node(node))
    }

    fn route(destination: &str, node: &str) -> Route {
        Route::new("id", destination, node)
    }

    fn make(nodes: &[Node], routes: &[Route]) -> Plan {
        let nodes: Vec<_> = nodes.iter().cloned().map(Arc::new).collect();
        plan(&cluster_cidrs("10.244.0.0/14, fd00::/48").unwrap(), &nodes, routes.to_vec())
    }

    #[test]
    fn the_cluster_cidr_is_one_network_or_one_of_each_family() {
        for bad in [
            "",
            "10.244.0.0",
            "10.0.0.0/8,11.0.0.0/8",
            "10.0.0.0/8,",
            "10.0.0.0/8,fd00::/8,fe00::/8",
        ] {
            assert!(
                cluster_cidrs(bad).unwrap_err().to_string().contains("--cluster-cidr"),
                "{bad}"
            );
        }
    }

    #[test]
    fn only_routes_inside_the_cluster_cidr_are_ours() {
        let destinations = [
            "10.247.255.0/24",
            "10.248.0.0/24",
            "10.243.255.0/24",
            "0.0.0.0/0",
            "10.240.0.0/13",
            "pl-1",
        ];
        let routes =
            destinations.map(|destination| Route { is_blackhole: true, ..route(destination, "") });
        assert_eq!(make(&[], &routes).descriptions(), ["delete the route for 10.247.255.0/24"]);
    }

    #[test]
    fn each_pod_cidr_gets_one_route_and_wrong_ones_go_first() {
        let nodes = [
            node("a", &["10.244.1.0/24", "fd00:0:0:1::/64"]),
            node("b", &["10.244.2.0/24"]),
            node("c", &[]),
        ];
        let routes = [
            route("FD00:0:0:1:0::/64", "a"),
            route("10.244.9.0/24", "a"),
            route("10.244.2.0/24", "vanished"),
        ];
        assert_eq!(
            make(&nodes, &routes).descriptions(),
            [
                "delete the route for 10.244.9.0/24",
                "delete the route for 10.244.2.0/24",
                "route 10.244.1.0/24 to Node a",
                "route 10.244.2.0/24 to Node b",
            ]
        );
    }

    #[test]
    fn a_route_by_address_is_replaced_when_the_addresses_change_but_not_their_order() {
        let steps = |ip| {
            let node_addresses = Some(vec![NodeAddress::hostname("a"), NodeAddress::internal(ip)]);
            make(
                &[node("a", &["10.244.1.0/24"])],
                &[Route { node_addresses, ..route("10.244.1.0/24", "a") }],
            )
            .descriptions()
        };
        assert!(steps("10.0.0.1").is_empty());
        assert_eq!(
            steps("10.0.0.2"),
            ["delete the route for 10.244.1.0/24", "route 10.244.1.0/24 to Node a"]
        );
    }

    #[test]
    fn the_condition_is_rewritten_for_a_foreign_reason_or_a_route_to_no_pod_network() {
        let mut calico = node("a", &["10.244.1.0/24"]);
        calico.status.conditions[0].reason = "CalicoIsUp".into();
        assert_eq!(
            make(&[calico], &[route("10.244.1.0/24", "a")]).descriptions(),
            ["set NetworkUnavailable=False on Node a"]
        );
        assert_eq!(
            make(&[node("b", &[])], &[route("10.244.2.0/24", "b")]).nodes[0].goal,
            Reachability::UNROUTED
        );
    }

    #[test]
    fn an_unmanaged_node_and_its_routes_are_left_alone() {
        let mut edge = node("edge", &["10.244.1.0/24"]);
        edge.metadata.labels.insert(Node::UNMANAGED.into(), "true".into());
        assert!(make(&[edge], &[route("10.244.7.0/24", "edge")]).descriptions().is_empty());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(20), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn one_pass_converges_and_spares_foreign_routes(
            cidrs in proptest::collection::vec("10\\.24[38]\\.[0-2]\\.0/24|10\\.244\\.[0-2]\\.0/24", 0..4),
            table in proptest::collection::vec(("10\\.24[348]\\.[0-2]\\.0/24", "[0-4]?", any::<(bool, bool)>()), 0..8),
        ) {
            let nodes: Vec<_> = cidrs.iter().enumerate().map(|(name, cidr)| node(&name.to_string(), &[cidr])).collect();
            let listed = |(cidr, node, (is_blackhole, is_outdated)): (String, String, (bool, bool))| {
                Route { is_blackhole, node_addresses: is_outdated.then(Vec::new), ..route(&cidr, &node) }
            };
            let mut routes: Vec<_> = table.into_iter().map(listed).collect();
            let plan = make(&nodes, &routes);
            prop_assert!(plan.stale.iter().all(|route| route.destination.starts_with("10.244.")));
            routes.retain(|route| !plan.stale.contains(route));
            routes.extend(plan.nodes.into_iter().flat_map(|node| node.missing));
            prop_assert_eq!(make(&nodes, &routes).descriptions(), Vec::<String>::new());
        }
    }
}
