use proptest::prelude::*;
use sandbox::objects::merged;
use serde_json::{Value, json};

use super::*;
use crate::testing::{node, service};

const PLAIN: Policy = Policy {
    uses_members: true,
    prepares_members: false,
    is_foreign: |provider_id| provider_id == "other://",
    selector: Selector::EVERYTHING,
    is_local: false,
    drains: false,
    follows: false,
    always_follows: false,
    health_check: HealthCheck::None,
    has_slow_jobs: false,
    limit: usize::MAX,
    refusals: Vec::new(),
};

fn ready(name: &str, patch: Value) -> Arc<Node> {
    let conditions = json!([{"type": "Ready", "status": "True"}]);
    node(merged(json!({"metadata": {"name": name}, "status": {"conditions": conditions}}), patch))
}

/// Node `c` is cordoned, `f` is another provider's, `u` is not Ready, the machine of `s` is
/// stopped, and the cloud cannot use `x`. Each letter is a name.
fn chosen(policy: &Policy, nodes: &str, endpoints: Option<&str>) -> Members {
    let node = |name: char| {
        let spec = match name {
            'c' => json!({"unschedulable": true}),
            'f' => json!({"providerID": "other://"}),
            'u' => return node(json!({"metadata": {"name": "u"}})),
            's' => json!({"taints": [{"key": Node::SHUTDOWN, "effect": "NoSchedule"}]}),
            _ => json!({}),
        };
        ready(&name.to_string(), json!({"spec": spec}))
    };
    let endpoints = endpoints.map(|names| names.chars().map(String::from).collect());
    let (pods, all) =
        (Placement { endpoints, ..Placement::default() }, || nodes.chars().map(node).collect());
    let usable = |mut nodes: Vec<Arc<Node>>| {
        nodes.retain(|node| node.name() != "x");
        nodes
    };
    policy.choose(&Service::default(), all, usable, &pods)
}

fn letters(nodes: &[Arc<Node>]) -> String {
    nodes.iter().map(|node| node.name()).collect()
}

fn narrowed(policy: &Policy, nodes: &str, endpoints: Option<&str>) -> String {
    letters(&chosen(policy, nodes, endpoints).nodes)
}

#[test]
fn the_reason_for_a_node_is_the_rule_that_left_it_out() {
    let policy = Policy { is_local: true, follows: true, drains: true, limit: 1, ..PLAIN };
    let members = chosen(&Policy { prepares_members: true, ..policy }, "abcfsux", Some("af"));
    let reasons = members.left_out.iter().map(|(why, nodes)| format!("{} {why}", letters(nodes)));
    let expected = [
        "s has a stopped machine",
        "bu has no ready pod",
        "c is being drained",
        "f is beyond the limit on members",
        "x is of no use to this cloud",
    ];
    assert_eq!(Vec::from_iter(reasons), expected);
    assert_eq!([letters(&members.nodes), letters(&members.spares)], ["a", "bu"]);
}

#[test]
fn a_new_node_is_said_to_wait_for_a_controller() {
    let key = "node.cloudprovider.kubernetes.io/uninitialized";
    let taints = serde_json::json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}});
    let why = why_unusable(&node(taints));
    assert_eq!(why, "waits for a controller to initialise it");
}

#[test]
fn draining_drops_cordoned_and_stopped_nodes_but_not_the_last() {
    assert_eq!(narrowed(&PLAIN, "acs", None), "acs");
    let cluster = Policy { drains: true, ..PLAIN };
    for (nodes, members) in [("acs", "a"), ("cs", "c"), ("s", "s"), ("", "")] {
        assert_eq!(narrowed(&cluster, nodes, None), members);
    }
    let local = Policy { is_local: true, ..cluster };
    for (endpoints, members) in [(Some("cs"), "ac"), (Some("a"), "a"), (None, "ac")] {
        assert_eq!(narrowed(&local, "acs", endpoints), members, "{endpoints:?}");
    }
}

#[test]
fn a_node_that_may_not_serve_displaces_none_that_can() {
    let draining = Policy { drains: true, ..PLAIN };
    for (nodes, members) in [("cu", "cu"), ("cf", "cf"), ("acfu", "afu")] {
        assert_eq!(narrowed(&draining, nodes, None), members);
    }
    for (limit, members) in [(2, "ab"), (3, "abf")] {
        assert_eq!(narrowed(&Policy { limit, ..PLAIN }, "abfu", None), members);
    }
    let following = Policy { is_local: true, follows: true, ..PLAIN };
    assert_eq!(narrowed(&following, "af", Some("f")), "f");
}

#[test]
fn following_lists_the_nodes_with_an_endpoint_and_never_none() {
    let policy = Policy { is_local: true, follows: true, ..PLAIN };
    for (endpoints, members) in [(Some("bc"), "bc"), (Some("x"), "abc"), (Some(""), "abc")] {
        assert_eq!(narrowed(&policy, "abc", endpoints), members);
    }
    assert_eq!(narrowed(&policy, "abc", None), "abc");
}

#[test]
fn a_local_service_is_cut_to_the_limit_only_when_its_endpoints_are_followed() {
    let local = Policy { is_local: true, limit: 2, ..PLAIN };
    assert_eq!(narrowed(&local, "abde", Some("abd")), "abde");
    let following = Policy { follows: true, ..local };
    assert_eq!(narrowed(&following, "abde", None), "abde");
    let members = narrowed(&following, "abde", Some("abd"));
    assert!(members.len() == 2 && !members.contains('e'), "{members}");
}

#[test]
fn every_node_is_listed_where_a_health_check_loses_less_unless_following_was_asked_for() {
    let following = || Policy { is_local: true, follows: true, drains: true, ..PLAIN };
    for (health_check, has_slow_jobs, members) in [
        (HealthCheck::None, true, "a"),
        (HealthCheck::NodePort, false, "a"),
        (HealthCheck::NodePort, true, "abc"),
        (HealthCheck::Endpoints, false, "abc"),
    ] {
        let policy = || Policy { health_check, has_slow_jobs, ..following() };
        assert_eq!(narrowed(&policy(), "abc", Some("a")), members, "{health_check:?}");
        assert_eq!(narrowed(&Policy { always_follows: true, ..policy() }, "abc", Some("a")), "a");
        assert_eq!(narrowed(&Policy { limit: 2, ..policy() }, "abc", Some("a")), "a");
    }
}

fn policy(arguments: &[&str], patch: Value, max_members: Option<usize>) -> Policy {
    let sections = crate::flags::sections(&crate::Profile::default(), &[]).unwrap();
    let (flags, _) = crate::flags::parser::parse(&sections, arguments).unwrap();
    Policy::of(&service(patch), &flags, Traits { max_members, ..Traits::default() })
}

fn annotated(annotation: Annotation, value: &str) -> Value {
    json!({"metadata": {"annotations": {annotation.name(): value}}})
}

#[test]
fn an_annotation_beats_the_flag_which_beats_the_clouds_limit() {
    let limit = |arguments, patch| policy(arguments, patch, Some(250)).limit;
    assert_eq!(limit(&[], json!({})), 250);
    assert_eq!(limit(&["--max-members=1000"], json!({})), 1000);
    assert_eq!(limit(&["--max-members=25"], annotated(MAX_MEMBERS, " 3 ")), 3);
    assert_eq!(limit(&["--max-members=25"], annotated(MAX_MEMBERS, "0")), 250);
    let local = json!({"spec": {"externalTrafficPolicy": "Local"}});
    assert_eq!(limit(&["--max-members=25"], local), 250);

    let drains = |arguments, patch| policy(arguments, patch, None).drains;
    assert!(drains(&[], json!({})) && !drains(&[], annotated(DRAIN, "false")));
    assert!(drains(&["--drain-cordoned-nodes=false"], annotated(DRAIN, "true")));
    for (annotation, value) in [(DRAIN, "yes"), (FOLLOW, ""), (MAX_MEMBERS, "-1")] {
        let Policy { refusals, limit, .. } =
            policy(&["--max-members=25"], annotated(annotation, value), None);
        assert!(refusals[0].to_string().contains(annotation.name()), "{refusals:?}");
        assert_eq!(limit, 25);
    }
}

fn zoned(count: usize, zones: usize) -> Vec<Arc<Node>> {
    let zoned = |index: usize| {
        let labels = json!({"topology.kubernetes.io/zone": format!("z{}", index % zones)});
        ready(&format!("w{index:04}"), json!({"metadata": {"labels": labels}}))
    };
    (0..count).map(zoned).collect()
}

fn limited(uid: &str, nodes: Vec<Arc<Node>>, limit: usize) -> Vec<Arc<Node>> {
    let mut choice = Choice { nodes, ..Choice::default() };
    Policy { limit, ..PLAIN }.narrow(&mut choice, uid, &Placement::default());
    choice.nodes
}

fn names(nodes: &[Arc<Node>]) -> NodeNames {
    nodes.iter().map(|node| node.name().to_owned()).collect()
}

/// Another choice would rewrite every limited load balancer at an upgrade.
#[test]
fn the_subset_is_the_same_in_every_release() {
    let chosen = limited("3f2b8c01-7d4a-4e6b-9c05-1a2b3c4d5e6f", zoned(100, 3), 4);
    assert_eq!(Vec::from_iter(names(&chosen)), ["w0007", "w0040", "w0095", "w0096"]);
}

#[test]
fn services_spread_over_the_nodes_and_few_notice_one_that_joins() {
    let (nodes, mut used, mut changed) = (zoned(1001, 3), NodeNames::new(), 0);
    for uid in (0..200).map(|number| format!("service-{number}")) {
        let before = names(&limited(&uid, nodes[..1000].to_vec(), 25));
        changed += usize::from(before != names(&limited(&uid, nodes.clone(), 25)));
        used.extend(before);
    }
    assert!((1..=10).contains(&changed) && used.len() > 980, "{changed}, {}", used.len());
}

#[test]
fn a_subset_takes_a_node_that_is_not_ready_last() {
    let mut nodes = zoned(2, 1);
    nodes.extend((0..20).map(|index| node(json!({"metadata": {"name": format!("x{index:02}")}}))));
    let chosen = names(&limited("uid", nodes, 3));
    assert!(chosen.len() == 3 && chosen.is_superset(&names(&zoned(2, 1))), "{chosen:?}");
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    #[test]
    fn a_subset_is_even_over_zones_and_a_new_node_displaces_at_most_one(
        uid in "[a-f]{8}", count in 1..40_usize, zones in 1..5_usize, limit in 1..20_usize,
    ) {
        let nodes = zoned(count + 1, zones);
        let chosen = limited(&uid, nodes[..count].to_vec(), limit);
        prop_assert_eq!(chosen.len(), limit.min(count));
        prop_assert!(chosen.is_sorted_by_key(|node| node.name()));
        let in_zone = |zone| {
            let label = format!("z{zone}");
            chosen.iter().filter(|node| node.metadata.labels.iter().any(|(_, it)| it == label)).count()
        };
        let sizes: Vec<usize> = (0..zones).map(in_zone).collect();
        prop_assert!(sizes.iter().max().unwrap() - sizes.iter().min().unwrap() <= 1, "{sizes:?}");
        let after = names(&limited(&uid, nodes, limit));
        prop_assert!(names(&chosen).difference(&after).count() <= 1);
    }
}

#[test]
fn only_exclusion_and_removal_end_a_membership() {
    let labelled = |value: &str| json!({"metadata": {"labels": {"node.kubernetes.io/exclude-from-external-load-balancers": value}}});
    let is_member = |json: Value| node(json).may_be_member();
    assert_eq!(
        ["", "true", "foo", "false"].map(labelled).map(is_member),
        [false, false, false, true]
    );
    assert!(!is_member(json!({"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler"}]}})));
    assert!(!is_member(json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}})));
    assert!(is_member(json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}})));
}

/// Upstream misses the changed address, and so leaves a stale member behind.
#[test]
fn an_address_or_provider_id_changes_the_set_and_readiness_does_not() {
    let set = |id: &str, address: &str, ready: &str| {
        let member = node(json!({
            "spec": {"providerID": id},
            "status": {
                "addresses": [{"type": "InternalIP", "address": address}],
                "conditions": [{"type": "Ready", "status": ready}],
            },
        }));
        Members { nodes: vec![member], ..Members::default() }.digest()
    };
    assert_eq!(set("a", "10.0.0.1", "True"), set("a", "10.0.0.1", "False"));
    assert_ne!(set("a", "10.0.0.1", "True"), set("a", "10.0.0.2", "True"));
    assert_ne!(set("a", "10.0.0.1", "True"), set("", "10.0.0.1", "True"));
}

#[test]
fn a_heartbeat_is_no_difference() {
    let beat = |time: &str| {
        node(json!({
            "metadata": {"resourceVersion": time},
            "status": {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": time}]},
        }))
    };
    assert!(!may_differ(&beat("1"), &beat("2")));
}
