//! A Service that shares another's address.

use super::*;

#[test]
fn a_secondary_takes_the_address_and_network_and_drops_its_own_choices() {
    let mut observed =
        sharing_web(secondary("api", annotations(json!({IPAM: "dhcp", INTERFACE: "eth7"}))), &[]);
    observed.observed.primary.as_mut().unwrap().service =
        served(annotations(json!({NETWORK: "infra/dmz"})));
    assert_eq!(
        lines(&decide(&observed)),
        [format!(
            "edit the Service: set kube-vip's address to {IP}; clear kube-vip's interface; clear the \
             source of the address; set the network to infra/dmz; set the primary Service to default.web"
        )]
    );
}

#[test]
fn an_attached_secondary_is_written_only_when_the_address_changes() {
    let api = secondary("api", merged(attached(), annotations(json!({IPAM: ""}))));
    let mut observed = sharing_web(api.clone(), &[api]);
    assert_settled(&observed);
    observed.observed.primary.as_mut().unwrap().service = served(ingress("192.0.2.51"));
    assert_eq!(
        lines(&decide(&observed)),
        ["edit the Service: set kube-vip's address to 192.0.2.51"]
    );
    observed.observed.primary.as_mut().unwrap().service = service("web", &[]);
    assert_waits(decide(&observed), "default/web to get its address");
}

#[test]
fn a_port_is_taken_by_the_primary_or_an_attached_secondary_on_the_same_protocol() {
    let on = |port, protocol| {
        secondary("api", json!({"spec": {"ports": [{"port": port, "protocol": protocol}]}}))
    };
    let (first, waiting) = (secondary("first", attached()), secondary("waiting", json!({})));
    let user = |service: Arc<Service>, siblings: &[Arc<Service>]| {
        let primary = sharing_web(service.clone(), siblings).observed.primary.unwrap();
        let mut neighbours = primary.address_for(&service).unwrap().neighbours.into_iter();
        neighbours.find(|it| it.has(&service.spec.ports[0])).map(|it| it.name)
    };
    assert_eq!(user(on(80, "TCP"), &[]).unwrap(), "Service default/web");
    assert_eq!(
        user(on(443, "TCP"), std::slice::from_ref(&first)).unwrap(),
        "Service default/first"
    );
    // Go compares the numbers alone.
    assert_eq!((user(on(80, "UDP"), &[first]), user(on(443, "TCP"), &[waiting])), (None, None));
}

#[test]
fn a_reference_that_cannot_work_says_why() {
    let naming = |reference: &str, primary: Option<Arc<Service>>| {
        let mut case = alone(secondary("api", annotations(json!({PRIMARY: reference}))), None);
        case.observed.primary = primary.map(|service| Primary {
            service,
            balancer: None,
            secondaries: Vec::new(),
            sharers: Vec::new(),
        });
        case
    };
    for reference in ["", "web", "/web", "default/"] {
        assert_untouched(&naming(reference, None), "write namespace/name");
    }
    assert_untouched(&naming("default/web", None), "does not exist");
    assert_untouched(
        &naming("default/chained", Some(secondary("chained", attached()))),
        "a secondary itself",
    );
    assert_untouched(
        &naming("default/web", Some(served(json!({"spec": {"type": "ClusterIP"}})))),
        "not of type",
    );
    assert_untouched(
        &naming(&format!("default/{}", "w".repeat(56)), Some(served(json!({})))),
        "63 bytes",
    );
    assert_untouched(
        &sharing_web(secondary("api", annotations(json!({NETWORK: "infra/dmz"}))), &[]),
        "was made for",
    );
}

#[test]
fn a_former_primary_gives_up_its_load_balancer_last_and_only_if_nobody_shares_it() {
    let mut observed = sharing_web(secondary("api", json!({})), &[]);
    observed.observed.balancers = alone(served(json!({})), balancer(json!({}))).observed.balancers;
    assert!(matches!(
        operations(&decide(&observed))[..],
        [Operation::EditService { .. }, Operation::Delete(_)]
    ));
    observed.observed.secondaries = vec![secondary("third", json!({}))];
    assert_untouched(&observed, "shared by default/third");
}

#[test]
fn a_former_secondary_keeps_its_label_until_it_has_its_own_address() {
    let freed = || {
        served(
            json!({"metadata": {"annotations": {VIP: "192.0.2.1"}, "labels": {PRIMARY: "default.other"}}}),
        )
    };
    assert!(matches!(operations(&decide(&alone(freed(), None)))[..], [Operation::Create { .. }]));
    let decision = decide(&alone(freed(), balancer(json!({}))));
    assert_eq!(
        lines(&decision),
        [format!("edit the Service: set kube-vip's address to {IP}; clear the primary Service")]
    );
    let sharing = merged(ingress("192.0.2.1"), annotations(json!({VIP: "192.0.2.1"})));
    let sharing = served(merged(attached(), sharing));
    let decision = decide(&alone(sharing, balancer(json!({"status": {"address": null}}))));
    assert_eq!(decision.writes().next().unwrap().effect, Effect::Moves);
}

/// In Go, a label left on any Service blocks the primary's deletion.
#[test]
fn only_a_live_load_balancer_service_counts_as_a_secondary() {
    let counts = |patch| {
        sharing::primaries_of(&secondary("api", merged(attached(), patch)))
            .contains(&"default/web".into())
    };
    assert!(counts(json!({})));
    assert!(counts(annotations(json!({PRIMARY: "mistyped"}))), "it still uses the address");
    assert!(!counts(json!({"spec": {"type": "ClusterIP"}})));
    assert!(!counts(json!({"metadata": {"deletionTimestamp": DELETED_AT}})));
    assert!(!counts(json!({"metadata": {"name": "web"}})), "it names itself");
}
