use proptest::prelude::*;
use serde_json::{Value, json};

use super::plan::{Refresh, Update, initialize, maintain};

use super::*;
use crate::testing::node;
use crate::{AddressKind, NodeAddress};
use crate::{ErrorKind, Instance};

/// Reads `I:10.0.0.1 E:192.0.2.1 D:name H:name`.
fn parse(text: &str) -> Vec<NodeAddress> {
    let address = |entry: &str| {
        let kinds = [
            AddressKind::InternalIp,
            AddressKind::ExternalIp,
            AddressKind::InternalDns,
            AddressKind::Hostname,
        ];
        NodeAddress::new(kinds["IEDH".find(&entry[..1]).unwrap()].clone(), &entry[2..])
    };
    text.split_whitespace().map(address).collect()
}

fn with_addresses(present: &str, provided: Option<&str>) -> Arc<Node> {
    let annotations = provided.map(|ips| json!({Node::PROVIDED_IP: ips}));
    node(json!({"metadata": {"annotations": annotations}, "status": {"addresses": parse(present)}}))
}

fn machine(addresses: &str) -> Instance {
    Instance { addresses: parse(addresses), ..Instance::new("cloud://12345", "machine") }
}

fn labelled(labels: Value) -> Arc<Node> {
    node(json!({"metadata": {"labels": labels}}))
}

#[test]
fn addresses_follow_upstreams_rules() {
    for (provided, from_cloud, expected) in [
        (None, "I:10.0.0.1 H:cloud", "I:10.0.0.1 H:cloud"),
        (None, "I:10.0.0.1 I:10.0.0.1", "I:10.0.0.1 H:kubelet"),
        (
            Some("10.0.0.2"),
            "I:10.0.0.1 I:10.0.0.2 I:10.0.0.3 E:192.0.2.1 D:dns",
            "I:10.0.0.2 E:192.0.2.1 D:dns H:kubelet",
        ),
        (Some("192.0.2.1"), "I:10.0.0.1 E:192.0.2.1", "E:192.0.2.1 I:10.0.0.1 H:kubelet"),
        (
            Some("10.0.0.1"),
            "I:10.0.0.2 I:10.0.0.1 E:10.0.0.1 E:192.0.2.1",
            "I:10.0.0.1 E:10.0.0.1 H:kubelet",
        ),
        (Some("010.0.0.001"), "I:10.0.0.1", "I:10.0.0.1 H:kubelet"),
        (Some("fd00::1"), "I:10.0.0.1 I:fd00:0:0:0:0:0:0:1", "I:fd00:0:0:0:0:0:0:1 H:kubelet"),
        (Some("fd00::1,10.0.0.1"), "I:10.0.0.1 I:fd00::1", "I:fd00::1 I:10.0.0.1 H:kubelet"),
        (
            Some("192.0.2.1,fd00::1"),
            "I:10.0.0.1 I:fd00::1 E:192.0.2.1 E:192.0.2.2",
            "E:192.0.2.1 I:fd00::1 H:kubelet",
        ),
    ] {
        let node = with_addresses("I:10.9.9.9 H:kubelet", provided);
        assert_eq!(
            addresses::desired(&node, &parse(from_cloud)),
            Ok(parse(expected)),
            "{provided:?} {from_cloud}"
        );
    }
}

#[test]
fn a_provided_ip_that_is_malformed_or_foreign_keeps_the_taint() {
    for provided in [
        "invalid-ip",
        "",
        "10.0.0.9",
        "10.0.0.1,fd00::1",
        "10.0.0.1,10.0.0.2",
        "10.0.0.1, fd00::1",
        "10.0.0.1,::",
    ] {
        let update = initialize(
            &with_addresses("", Some(provided)),
            &machine("I:10.0.0.1 I:10.0.0.2"),
            Refresh::Nothing,
        );
        assert_eq!(update.unwrap_err().kind(), ErrorKind::Invalid, "{provided}");
    }
}

/// Upstream keeps one address per type when it compares, and so rewrites a dual-stack Node for ever.
#[test]
fn whole_lists_are_compared() {
    let is_rewritten = |present, from_cloud| {
        maintain(&with_addresses(present, None), Some(&machine(from_cloud)), Refresh::Nothing)
            .unwrap()
            .addresses
            .is_some()
    };
    assert!(!is_rewritten("I:10.0.0.1 I:fd00::1", "I:10.0.0.1 I:fd00::1"));
    assert!(!is_rewritten("I:10.0.0.1", ""));
    assert!(is_rewritten("I:10.0.0.1", "I:10.0.0.1 E:192.0.2.1"));
    assert!(is_rewritten("I:10.0.0.1", "I:10.0.0.2"));
    assert!(is_rewritten("I:10.0.0.1 E:10.0.0.2", "E:10.0.0.1 I:10.0.0.2"));
    assert!(is_rewritten("I:10.0.0.1 E:10.0.0.2", "E:10.0.0.2 I:10.0.0.1"));
}

/// Upstream's older interface initialises a Node with no provider ID, and both do with no address.
#[test]
fn a_node_needs_a_provider_id_and_an_address() {
    let (bare, known) = (node(json!({})), node(json!({"spec": {"providerID": "old://1"}})));
    let anonymous = Instance { provider_id: String::new(), ..machine("I:10.0.0.1") };
    let id = |node: &Node, instance: &Instance| {
        initialize(node, instance, Refresh::Nothing).ok().map(|update| update.provider_id)
    };
    assert_eq!(id(&bare, &machine("I:10.0.0.1")), Some(Some("cloud://12345".into())));
    assert_eq!(
        [id(&known, &machine("I:10.0.0.1")), id(&known, &anonymous)],
        [Some(None), Some(None)]
    );
    assert_eq!([id(&bare, &anonymous), id(&bare, &machine(""))], [None, None]);
    assert_eq!(maintain(&bare, Some(&machine("")), Refresh::Nothing), Ok(Update::default()));
}

#[test]
fn labels_are_written_once_unless_they_are_refreshed() {
    let extra = [
        "kubernetes.io/a",
        "k8s.io/b",
        "topology.k8s.io/c",
        "k8snio/bar",
        "notk8s.io/d",
        "present",
    ];
    let labels = extra.map(|key| (key.to_owned(), "new".to_owned())).into();
    let instance =
        Instance { zone: "z".into(), region: "r".into(), labels, ..machine("I:10.0.0.1") };
    let node = labelled(json!({"present": "old"}));
    let keys =
        |update: Result<Update>| update.unwrap().labels.into_keys().collect::<Vec<_>>().join(" ");
    let beta = "failure-domain.beta.kubernetes.io/region failure-domain.beta.kubernetes.io/zone";
    let stable = "topology.kubernetes.io/region topology.kubernetes.io/zone";
    assert_eq!(
        keys(initialize(&node, &instance, Refresh::Nothing)),
        format!("{beta} k8snio/bar notk8s.io/d {stable}")
    );
    assert_eq!(keys(maintain(&node, Some(&instance), Refresh::Nothing)), "");
    assert_eq!(
        keys(maintain(&node, Some(&instance), Refresh::TypeAndTopology)),
        format!("{beta} {stable}")
    );
    assert_eq!(
        keys(maintain(&node, Some(&instance), Refresh::Everything)),
        format!("{beta} k8snio/bar notk8s.io/d present {stable}")
    );
}

#[test]
fn a_beta_label_wins_over_its_twin_but_not_over_a_refresh() {
    let node = labelled(
        json!({"failure-domain.beta.kubernetes.io/zone": "beta", "topology.kubernetes.io/zone": "stable"}),
    );
    let instance = Instance { zone: "cloud".into(), ..machine("") };
    let zone = |refresh| {
        maintain(&node, Some(&instance), refresh).unwrap().labels["topology.kubernetes.io/zone"]
            .clone()
    };
    assert_eq!([Refresh::Nothing, Refresh::TypeAndTopology].map(zone), ["beta", "cloud"]);
}

#[test]
fn the_first_internal_ip_stays_first_unless_the_configuration_chose_another() {
    for (from_cloud, has_configured_order, expected) in [
        ("I:10.0.0.9 I:10.0.0.1", false, "I:10.0.0.1 I:10.0.0.9"),
        ("I:10.0.0.9 I:10.0.0.1", true, "I:10.0.0.9 I:10.0.0.1"),
        (
            "E:192.0.2.1 I:10.0.0.8 I:10.0.0.9 I:10.0.0.1",
            false,
            "E:192.0.2.1 I:10.0.0.1 I:10.0.0.8 I:10.0.0.9",
        ),
        ("I:fd00::1 I:10.0.0.1", false, "I:10.0.0.1 I:fd00::1"),
        ("I:10.0.0.9", false, "I:10.0.0.9"),
    ] {
        let node = with_addresses("I:10.0.0.1", None);
        let instance = Instance { has_configured_order, ..machine(from_cloud) };
        let update = maintain(&node, Some(&instance), Refresh::Nothing).unwrap();
        let moves = expected.starts_with("I:10.0.0.9");
        assert_eq!(
            (update.steps(&node)[0].is_disruptive, update.addresses),
            (moves, Some(parse(expected)))
        );
    }
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    #[test]
    fn written_addresses_are_not_rewritten(
        from_cloud in "([IEH]:10\\.0\\.0\\.[1-3] ){1,5}",
        present in "([IH]:10\\.0\\.0\\.[1-3] ){0,3}",
        provided in proptest::option::of("10\\.0\\.0\\.[1-3]|.{0,12}"),
    ) {
        let mut node = Node::clone(&with_addresses(&present, provided.as_deref()));
        if let Ok(written) = addresses::desired(&node, &parse(&from_cloud)) {
            node.status.addresses.clone_from(&written);
            prop_assert_eq!(addresses::desired(&node, &parse(&from_cloud)), Ok(written));
        }
    }
}
