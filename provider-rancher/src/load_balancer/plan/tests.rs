//! The pure half: the choice of external services, and the edits to a balancer.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::sync::Arc;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::routing::Routing;
use super::state::{addresses, can_route, is_serving};
use super::*;
use crate::api::wire::{Balancer, External, PortRule, Route, fixture};
use crate::load_balancer::members::Member;
use crate::load_balancer::targets::{self, Repair, Target, description};

const STACK: &str = "1st1";
const WEB: Port = Port { port: 80, node_port: 30080 };

/// The targets when every external service is one that our balancers use.
fn assign(members: &[Member], externals: &[Arc<External>], stack: &str) -> Vec<Target> {
    targets::assign("blue", members, externals, stack, |_| true)
}

pub(super) fn update(ports: &[Port], targets: Vec<Target>, balancer: Balancer) -> Update<'static> {
    let mut observed = Observed { name: "lb".to_owned(), targets, ..Observed::default() };
    observed.spec.ports = ports.to_vec();
    Update { observed, balancer, cluster_id: "blue", marks_existing: false, is_restricted: false }
}

fn steps(update: Update) -> Vec<String> {
    let plan = update.plan(Duration::MAX, None).unwrap();
    plan.steps().map(|step| step.description.clone()).collect()
}

fn edit(external: &mut Arc<External>) -> &mut External {
    Arc::get_mut(external).unwrap()
}

pub(super) fn member(node: &str, last_octet: u8) -> Member {
    Member {
        node: node.to_owned(),
        address: Ipv4Addr::new(192, 0, 2, last_octet).into(),
        is_spare: false,
    }
}

/// An active external service as the Go provider leaves it. Its id is its name.
fn external(name: &str, last_octet: u8) -> Arc<External> {
    let address = format!("192.0.2.{last_octet}");
    let fields = json!({"id": name, "name": name, "stackId": STACK, "state": "active", "externalIpAddresses": [address]});
    Arc::new(fixture(fields))
}

fn described(name: &str, last_octet: u8, node: &str) -> Arc<External> {
    let mut external = external(name, last_octet);
    edit(&mut external).description = description(node);
    external
}

fn names(members: &[Member], externals: &[Arc<External>]) -> Vec<String> {
    assign(members, externals, STACK).into_iter().map(|target| target.name).collect()
}

/// A balancer that serves [`WEB`] from these external services.
fn serving(ids: &[&str]) -> Balancer {
    let rule =
        |id| json!({"sourcePort": 80, "targetPort": 30080, "protocol": "tcp", "serviceId": id});
    let endpoint = |address| json!({"ipAddress": address, "port": 80});
    fixture(json!({
        "id": "1s1", "name": "lb", "state": "active", "launchConfig": {"ports": ["80:80/tcp"]},
        "lbConfig": {"portRules": ids.iter().map(rule).collect::<Value>()},
        "linkedServices": ids.iter().map(|id| (*id, *id)).collect::<Value>(),
        "publicEndpoints": (["192.0.2.10", "", "192.0.2.9", "192.0.2.10"].map(endpoint)),
    }))
}

#[test]
fn a_balancer_serves_only_once_its_container_has_passed_a_health_check() {
    let targets = assign(&[member("a", 1)], &[external("a", 1)], STACK);
    for (health, serves) in [("initializing", false), ("healthy", true), ("degraded", true)] {
        let mut balancer = serving(&["a"]);
        balancer.health_state = Some(health.to_owned());
        assert_eq!(is_serving(&[WEB], &targets, &balancer), serves, "{health}");
    }
}

#[test]
fn a_spare_is_linked_gets_no_rule_and_holds_nothing_up() {
    let planned = |members: &[Member], keeps_members, linked: &[&str]| {
        let mut targets = assign(members, &[external("a", 1), external("b", 2)], STACK);
        let (spares, mut balancer) = (targets.split_off(1), serving(&["a"]));
        balancer.linked_services.extend(linked.iter().map(|id| (*id).to_owned()));
        let mut update = update(&[WEB], targets, balancer);
        (update.observed.spares, update.observed.keeps_members) = (spares, keeps_members);
        steps(update)
    };
    let (a, b, c) = (|| member("a", 1), || member("b", 2), || member("c", 3));
    assert_eq!(
        planned(&[a(), b()], false, &[]),
        ["set the service links of lb: 1 added, 0 dropped"]
    );
    assert_eq!(planned(&[a(), b()], false, &["b"]), [""; 0]);
    assert_eq!(planned(&[a(), b()], true, &["b"]), [""; 0]);
    let moved = planned(&[b(), a(), c()], false, &["b"]);
    assert_eq!(moved.last().unwrap(), "set the port rules of lb: 1 added, 1 dropped", "{moved:?}");
}

#[test]
fn of_two_colliding_nodes_the_one_at_the_services_address_keeps_it() {
    let members = [member("a-b", 1), member("a.b", 2)];
    let names = names(&members, &[external("a-b", 2)]);
    assert!(names[0].starts_with("a-b-"), "{names:?}");
    assert_eq!(names[1], "a-b");
}

#[test]
fn a_name_that_is_described_as_a_node_outside_this_balancer_is_not_taken() {
    assert_ne!(names(&[member("a.b", 2)], &[described("a-b", 1, "a-b")]), ["a-b"]);
}

#[test]
fn a_node_keeps_its_suffix_when_the_plain_name_comes_free() {
    let members = [member("a.b", 2)];
    let suffixed = names(&members, &[described("a-b", 1, "a-b")]).remove(0);
    assert_eq!(names(&members, &[described(&suffixed, 2, "a.b")]), [suffixed]);
}

#[test]
fn an_operators_alias_and_other_stacks_are_not_adopted() {
    let (mut alias, mut elsewhere) = (external("db", 1), external("web", 2));
    edit(&mut alias).hostname = "db.example.test".to_owned();
    edit(&mut alias).external_ip_addresses.clear();
    edit(&mut elsewhere).stack_id = "1st2".to_owned();
    let (members, externals) = ([member("db", 1), member("web", 2)], [alias, elsewhere]);
    assert!(assign(&members, &externals, STACK).iter().all(|target| target.existing.is_none()));
}

#[test]
fn what_may_be_another_clusters_is_never_repointed() {
    // The last octet of the node's address is 1.
    for (cluster_id, last_octet, is_adopted, is_used) in [
        (Some("blue"), 9, false, true),
        (Some("green"), 1, false, false),
        (Some("green"), 1, true, true),
        (Some("green"), 9, true, false),
        (None, 1, false, true),
        (None, 9, false, false),
        (None, 9, true, true),
    ] {
        let (members, mut externals) = ([member("a", 1)], [described("a", last_octet, "a")]);
        edit(&mut externals[0]).metadata = fixture(json!({"ccm.k8s.rs/cluster-id": cluster_id}));
        let targets = targets::assign("blue", &members, &externals, STACK, |_| is_adopted);
        assert_eq!(
            targets[0].existing.is_some(),
            is_used,
            "{cluster_id:?} {last_octet} {is_adopted}"
        );
    }
}

#[test]
fn a_target_is_repaired_only_in_a_state_that_allows_it() {
    for (state, last_octet, expected) in [
        ("active", 1, "none"),
        ("active", 9, "readdress"),
        ("activating", 9, "readdress"),
        ("inactive", 1, "activate"),
        ("activating", 1, "none"),
        ("updating-active", 1, "none"),
        ("registering", 9, "none"),
        ("removing", 9, "none"),
    ] {
        let (members, mut externals) = ([member("a", 1)], [external("A", last_octet)]);
        edit(&mut externals[0]).state = state.to_owned();
        let repair = match assign(&members, &externals, STACK)[0].repair(false) {
            Some(Repair::Create) => "create",
            Some(Repair::Readdress) => "readdress",
            Some(Repair::Activate) => "activate",
            Some(Repair::Mark) => "mark",
            None => "none",
        };
        assert_eq!(repair, expected, "{state}");
    }
}

#[test]
fn a_balancer_that_is_right_in_another_order_is_ready_with_distinct_sorted_addresses() {
    let (members, externals) =
        ([member("a", 1), member("b", 2)], [external("a", 1), external("b", 2)]);
    let (targets, balancer) = (assign(&members, &externals, STACK), serving(&["b", "a"]));
    assert!(is_serving(&[WEB], &targets, &balancer));
    assert_eq!(steps(update(&[WEB], targets, serving(&["b", "a"]))), [""; 0]);
    assert_eq!(
        addresses(&balancer).iter().map(ToString::to_string).collect::<Vec<_>>(),
        ["192.0.2.9", "192.0.2.10"]
    );
}

#[test]
fn an_active_balancer_is_not_ready_until_every_port_has_an_endpoint() {
    let mut balancer = serving(&[]);
    balancer.public_endpoints.iter_mut().for_each(|endpoint| endpoint.port = 81);
    assert!(!is_serving(&[WEB], &[], &balancer));
}

#[test]
fn rules_stay_until_one_new_target_can_take_over() {
    let (members, mut externals) = ([member("b", 2)], [external("b", 2)]);
    assert!(can_route(&assign(&members, &externals, STACK), &serving(&["a"])));
    edit(&mut externals[0]).state = "registering".to_owned();
    assert!(!can_route(&assign(&members, &externals, STACK), &serving(&["a"])));
    assert!(can_route(&assign(&members, &externals, STACK), &serving(&[])));
}

#[test]
fn steps_read_well() {
    let members = Vec::from_iter(["a", "b", "c"].iter().zip(1..).map(|(node, n)| member(node, n)));
    let targets = assign(&members, &[external("a", 1), external("b", 9)], STACK);
    assert_eq!(
        steps(update(&[Port { port: 8080, ..WEB }], targets, serving(&["a", "b", "gone"]))),
        [
            "create and activate external service c (192.0.2.3)",
            "change the address of external service b (192.0.2.2)",
            "set the service links of lb: 1 added, 1 dropped",
            "set the port rules of lb: 3 added, 3 dropped, and publish 8080:8080/tcp on lb",
        ]
    );
    let many: Vec<_> = (1..=7).map(|n| external(&format!("n\n{n}"), n)).collect();
    assert_eq!(
        writes::sweep("lb", &many).unwrap().step.unwrap().description,
        "delete unused external services n 1, n 2, n 3, n 4, n 5 and 2 more"
    );
}

#[test]
fn a_balancer_that_carries_no_traffic_yet_starts_before_it_gets_more_members() {
    let members = [member("a", 1), member("b", 2)];
    let targets = assign(&members, &[external("a", 1), external("b", 2)], STACK);
    let in_state = |state: &str, ports: &[Port]| {
        let mut balancer = serving(&["a"]);
        (balancer.state, balancer.public_endpoints) = (state.to_owned(), Vec::new());
        steps(update(ports, targets.clone(), balancer))
    };
    assert_eq!(in_state("inactive", &[WEB]), ["activate balancer lb"]);
    assert_eq!(in_state("activating", &[WEB]), [""; 0]);
    assert_eq!(
        in_state("activating", &[Port { port: 81, ..WEB }]).len(),
        2,
        "an edit does not wait"
    );
}

#[test]
fn under_a_restriction_nothing_opens_while_members_follow_and_ports_close() {
    let targets = assign(&[member("b", 2)], &[external("b", 2)], STACK);
    let restricted = |ports: &[Port], state: &str| {
        let mut balancer = serving(&["a"]);
        balancer.state = state.to_owned();
        steps(Update { is_restricted: true, ..update(ports, targets.clone(), balancer) })
    };
    let (links, new) =
        ("set the service links of lb: 1 added, 1 dropped", Port { port: 81, ..WEB });
    for state in ["active", "inactive"] {
        let followed = [links, "set the port rules of lb: 1 added, 1 dropped"];
        assert_eq!(restricted(&[WEB, new], state), followed);
        assert_eq!(
            restricted(&[new], state),
            [links, "set the port rules of lb: 0 added, 1 dropped"]
        );
    }
}

/// Few letters and many separators, so that names collide.
fn any_members() -> impl Strategy<Value = Vec<Member>> {
    let nodes = prop::collection::btree_set("(a{62})?[ab]([.-][ab]){0,2}", 0..8);
    nodes.prop_map(|nodes| nodes.iter().zip(1..).map(|(node, n)| member(node, n)).collect())
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    /// Services with different members take turns, and each run stops after some of its creates.
    #[test]
    fn every_node_ends_with_one_external_service_whatever_the_order(
        members in any_members(),
        runs in prop::collection::vec((any::<u8>(), 0..8usize), 0..4),
    ) {
        let mut externals = Vec::new();
        for (selector, budget) in runs.into_iter().chain([(u8::MAX, usize::MAX)]) {
            let chosen = members.iter().enumerate().filter(|(index, _)| selector & (1 << index) != 0);
            let chosen: Vec<Member> = chosen.map(|(_, member)| member.clone()).collect();
            let mut created = Vec::new();
            for target in assign(&chosen, &externals, STACK).iter().filter(|target| !target.is_serving()).take(budget) {
                prop_assert!(matches!(target.repair(false), Some(Repair::Create)), "{target:?}");
                let mut external = described(&target.name, 0, &target.member.node);
                edit(&mut external).external_ip_addresses = vec![target.member.address.to_string()];
                created.push(external);
            }
            externals.extend(created);
        }
        prop_assert_eq!(externals.iter().map(|external| &external.name).collect::<HashSet<_>>().len(), members.len());
        prop_assert_eq!(externals.len(), members.len());
        prop_assert!(assign(&members, &externals, STACK).iter().all(Target::is_serving));
    }

    #[test]
    fn after_one_write_the_rules_are_exactly_the_wanted_ones(
        present in prop::collection::vec((80..83u32, 1..3u32, "tcp|http", "[a-d]"), 0..12),
        ports in prop::collection::btree_map(80..83u16, 1..3u16, 1..3),
    ) {
        let ports = ports.into_iter().map(|(port, node_port)| Port { port, node_port }).collect();
        let targets = assign(&[member("a", 1), member("b", 2)], &[external("a", 1), external("b", 2)], STACK);
        let routing = Routing::new(ports, &targets);
        let present = present.into_iter().map(|(source_port, target_port, protocol, service_id)| {
            PortRule::from(Route { source_port, target_port, protocol, service_id })
        });
        let mut balancer = serving(&[]);
        balancer.lb_config = fixture(json!({"portRules": routing.port_rules(present.collect())}));

        let routes: HashSet<&Route> = balancer.lb_config.port_rules.iter().collect();
        prop_assert_eq!(routes.len(), 2 * routing.ports.len());
        prop_assert!(!routing.compare_rules(&balancer).is_change());
    }
}
