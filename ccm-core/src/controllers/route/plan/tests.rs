use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::NodeAddress;
use crate::controllers::route::tests::Table;
use crate::controllers::route::writes::{Change, changes};

impl Difference {
    fn descriptions(self) -> Vec<String> {
        let changes = changes(&(Arc::new(Table::default()) as _), self);
        changes.iter().flat_map(Change::steps).map(|step| step.description).collect()
    }
}

/// A Node that already shows the condition of a routed one.
fn node(name: &str, cidrs: &[&str]) -> Node {
    let status = json!({
        "addresses": [NodeAddress::internal("10.0.0.1"), NodeAddress::hostname(name)],
        "conditions": [{"type": NETWORK_UNAVAILABLE, "status": "False", "reason": "RouteCreated"}],
    });
    let node = json!({"metadata": {"name": name}, "spec": {"podCIDRs": cidrs}, "status": status});
    Arc::unwrap_or_clone(crate::testing::node(node))
}

fn route(destination: &str, node: &str) -> Route {
    Route::new("id", destination, node)
}

fn make(nodes: &[Node], routes: &[Route]) -> Difference {
    let nodes: Vec<_> = nodes.iter().cloned().map(Arc::new).collect();
    unshared(&cluster_cidrs("10.244.0.0/14, fd00::/48").unwrap(), &nodes, routes.to_vec())
}

#[test]
fn the_cluster_cidr_is_one_network_or_one_of_each_family() {
    for bad in
        ["", "10.244.0.0", "10.0.0.0/8,11.0.0.0/8", "10.0.0.0/8,", "10.0.0.0/8,fd00::/8,fe00::/8"]
    {
        assert!(cluster_cidrs(bad).unwrap_err().to_string().contains("--cluster-cidr"), "{bad}");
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
            "route 10.244.1.0/24 to Node a",
            "delete the route for 10.244.2.0/24",
            "route 10.244.2.0/24 to Node b",
        ]
    );
}

#[test]
fn a_route_by_address_is_replaced_when_the_node_loses_that_address() {
    let steps = |ip: &str| {
        let next_hop = ip.parse().ok();
        make(&[node("a", &["10.244.1.0/24"])], &[Route { next_hop, ..route("10.244.1.0/24", "a") }])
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
fn only_the_families_of_the_cluster_cidr_count() {
    let nodes = [node("a", &["fd00:0:0:1::/64", "10.244.1.0/24"]), node("b", &["fd00:0:0:2::/64"])];
    let ours = cluster_cidrs("10.244.0.0/16").unwrap();
    let difference = plan(&ours, &nodes.map(Arc::new), Vec::new(), Some("ours"));
    assert_eq!(difference.nodes[0].obstacle, None);
    assert_eq!(difference.descriptions(), ["route 10.244.1.0/24 to Node a"]);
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
            Route { is_blackhole, next_hop: is_outdated.then(|| [10, 0, 0, 9].into()), ..route(&cidr, &node) }
        };
        let mut routes: Vec<_> = table.into_iter().map(listed).collect();
        let plan = make(&nodes, &routes);
        prop_assert!(plan.stale.iter().all(|route| route.destination.starts_with("10.244.")));
        routes.retain(|route| !plan.stale.contains(route));
        routes.extend(plan.nodes.into_iter().flat_map(|node| node.missing));
        prop_assert_eq!(make(&nodes, &routes).descriptions(), Vec::<String>::new());
    }
}

fn unshared(ours: &[IpNet], nodes: &[Arc<Node>], listed: Vec<Route>) -> Difference {
    plan(ours, nodes, listed, None)
}

#[test]
fn in_a_shared_table_a_route_goes_by_its_next_hop_and_only_ours_are_deleted() {
    let addresses = json!([{"type": "InternalIP", "address": "10.0.0.1"}, {"type": "InternalIP", "address": "10.0.0.2"}]);
    let conditions =
        json!([{"type": NETWORK_UNAVAILABLE, "status": "False", "reason": "RouteCreated"}]);
    let node = crate::testing::node(json!({
        "metadata": {"name": "w"},
        "spec": {"podCIDRs": ["10.244.1.0/24"]},
        "status": {"addresses": addresses, "conditions": conditions},
    }));
    let route = |subnet: u8, hop: u8, id: &str| Route {
        next_hop: Some([10, 0, 0, hop].into()),
        cluster_id: id.to_owned(),
        ..Route::new("r", format!("10.244.{subnet}.0/24"), "")
    };
    // The counts of routes to delete, mark, report and create, and whether something is in the way.
    for (listed, expected) in [
        (vec![route(1, 2, "ours")], ([0, 0, 0, 0], false)),
        (vec![route(1, 1, "before-a-restore"), route(2, 9, "theirs")], ([0, 0, 0, 0], false)),
        (
            vec![route(1, 1, "ours"), route(1, 1, "ours"), route(2, 9, "ours")],
            ([2, 0, 0, 0], false),
        ),
        (vec![route(1, 9, "ours")], ([1, 0, 0, 1], false)),
        (vec![route(1, 1, ""), route(2, 9, "")], ([0, 1, 1, 0], false)),
        (vec![route(1, 9, "theirs")], ([0, 0, 0, 0], true)),
    ] {
        let plan = plan(
            &cluster_cidrs("10.244.0.0/16").unwrap(),
            std::slice::from_ref(&node),
            listed.clone(),
            Some("ours"),
        );
        let missing = plan.nodes.iter().map(|it| it.missing.len()).sum();
        let counts = [plan.stale.len(), plan.unmarked.len(), plan.suspect.len(), missing];
        assert_eq!(
            (counts, plan.nodes.iter().any(|it| it.obstacle.is_some())),
            expected,
            "{listed:?}"
        );
    }
}
