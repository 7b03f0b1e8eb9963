//! A Service with an address of its own.

use super::*;

const MANAGEMENT: &str = annotations::annotation::MANAGEMENT_NETWORK;
const REQUESTED: &str = annotations::annotation::REQUESTED_NETWORK;

#[test]
fn a_new_service_gets_the_object_that_go_would_write_with_the_mark() {
    let asked = json!({IPAM: "dhcp", NETWORK: "infra/dmz", annotations::PROJECT.name(): "p"});
    let config = Config { management_network: Some("default/vlan1".into()), ..config() };
    let case = alone(service("web", &[annotations(asked)]), None);
    let decision = Setting { config, ..Setting::new() }.serve(&case).unwrap();
    assert_eq!(lines(&decision), [format!("create load balancer {NAME} (dhcp)")]);
    let expected = json!({
        "apiVersion": "loadbalancer.harvesterhci.io/v1beta1",
        "kind": "LoadBalancer",
        "metadata": {
            "name": NAME,
            "labels": balancer(marked(ID)).meta.labels,
            "annotations": {
                "cloudprovider.harvesterhci.io/lb-network": "infra/dmz",
                "cloudprovider.harvesterhci.io/managementNetwork": "default/vlan1",
                "loadbalancer.harvesterhci.io/cluster": "guest",
                "loadbalancer.harvesterhci.io/namespace": "",
                "loadbalancer.harvesterhci.io/network": "infra/dmz",
                "loadbalancer.harvesterhci.io/project": "p",
            },
        },
        "spec": {"workloadType": "cluster", "ipam": "dhcp"},
    });
    assert_eq!(*written(&decision), expected);
}

#[test]
fn what_go_left_needs_no_write() {
    assert_settled(&alone(served(json!({})), balancer(json!({}))));
    let lease =
        served(annotations(json!({IPAM: "dhcp", VIP: "0.0.0.0", "kube-vip.io/requestedIP": IP})));
    let dhcp = json!({"spec": {"ipam": "dhcp"}, "status": {"allocatedAddress": {"ip": "0.0.0.0", "ipPool": null}}});
    assert_settled(&alone(lease, balancer(dhcp)));
}

#[test]
fn nothing_is_written_while_harvester_allocates_or_deletes() {
    let outdated = json!({"status": null, "metadata": {"annotations": {MANAGEMENT: "old/net"}}});
    assert_waits(decide(&alone(served(json!({})), balancer(outdated))), "reserve an address");
    let going = json!({"metadata": {"deletionTimestamp": DELETED_AT}});
    assert_waits(decide(&alone(service("web", &[]), balancer(going))), "delete the old");
}

#[test]
fn a_refusal_is_reported_at_once_with_its_remedy() {
    for (message, remedy) in [
        (
            "fail to get ip from pool p, error: no IP addresses available in range set: a-b",
            "pool is full",
        ),
        ("no matched IPPool with requirement &{Network:n}", "create an IP pool"),
        ("fail to get allocator p", "keeps trying"),
    ] {
        let decision = decide(&alone(served(json!({})), refused(message)));
        assert!(operations(&decision).is_empty());
        let error = decision.refusal().unwrap().to_string();
        assert!(error.contains(message) && error.contains(remedy), "{error}");
    }
}

#[test]
fn the_reserved_address_replaces_whatever_a_user_wrote() {
    let decision = decide(&alone(
        service("web", &[annotations(json!({VIP: "203.0.113.1"}))]),
        balancer(json!({})),
    ));
    assert_eq!(lines(&decision), [format!("edit the Service: set kube-vip's address to {IP}")]);
}

#[test]
fn a_service_waits_while_its_status_has_another_address() {
    let stale = alone(served(ingress("203.0.113.1")), balancer(json!({})));
    assert_waits(decide(&stale), "kube-vip to announce 192.0.2.50");
}

#[test]
fn the_interface_is_written_when_it_is_known_and_kept_when_it_is_not() {
    let with_interface = || served(annotations(json!({INTERFACE: "eth7"})));
    assert_settled(&alone(with_interface(), balancer(json!({}))));
    for service in [with_interface(), served(json!({}))] {
        let mut observed = alone(service, balancer(json!({})));
        observed.observed.interface = Some("enp1s0".into());
        assert_eq!(
            lines(&decide(&observed)),
            ["edit the Service: set kube-vip's interface to enp1s0"]
        );
    }
}

#[test]
fn an_update_changes_our_fields_and_keeps_all_others() {
    let foreign = json!({
        "metadata": {"annotations": {"example.com/owner": "me"}, "resourceVersion": "7"},
        "spec": {"ipPool": "chosen", "future": [1]},
    });
    let outdated =
        json!({"metadata": {"annotations": {MANAGEMENT: "old/net"}}, "status": {"address": null}});
    let decision = decide(&alone(
        served(json!({})),
        Arc::new(parse(merged(balancer(foreign.clone()).whole(), outdated))),
    ));
    assert_eq!(
        lines(&decision),
        [format!(
            "update load balancer {NAME}: clear the management network; set the address that \
             Harvester shows to {IP}; set the cluster's ID to {ID}"
        )]
    );
    assert_eq!(*written(&decision), balancer(merged(foreign, marked(ID))).whole());
}

#[test]
fn mirroring_the_address_is_news_only_for_a_service_that_go_left() {
    let is_bookkeeping = |service: Arc<Service>, patch| {
        decide(&alone(service, balancer(patch))).writes().next().unwrap().step.is_none()
    };
    let ours = || served(json!({"status": {"conditions": [{"type": "LoadBalancerReady"}]}}));
    let unmirrored = || json!({"status": {"address": null}});
    assert!(is_bookkeeping(ours(), unmirrored()));
    assert!(!is_bookkeeping(served(json!({})), unmirrored()));
    assert!(!is_bookkeeping(
        ours(),
        merged(unmirrored(), annotations(json!({MANAGEMENT: "old/net"})))
    ));
}

#[test]
fn the_mirrored_address_is_never_cleared() {
    assert_settled(&alone(served(json!({"status": null})), balancer(json!({}))));
}

/// Go passes an empty value on, and Harvester then never releases the address.
#[test]
fn an_empty_ipam_means_pool() {
    let empty = || served(annotations(json!({IPAM: ""})));
    assert_eq!(written(&decide(&alone(empty(), None)))["spec"]["ipam"], "pool");
    assert_eq!(
        written(&decide(&alone(empty(), balancer(json!({"spec": {"ipam": null}})))))["spec"]["ipam"],
        "pool"
    );
}

#[test]
fn a_change_that_would_cost_the_address_is_refused() {
    let asking = |asked| alone(served(annotations(asked)), balancer(json!({})));
    assert_untouched(&asking(json!({IPAM: "static"})), r#"ipam: "static" is not known"#);
    assert_untouched(&asking(json!({IPAM: "dhcp"})), "cannot change a load balancer to dhcp");
    assert_untouched(&asking(json!({NETWORK: "default/vlan1"})), r#"was made for """#);
    let elsewhere = balancer(annotations(json!({REQUESTED: "infra/dmz"})));
    assert_untouched(&alone(served(json!({})), elsewhere), r#"was made for "infra/dmz""#);
}

/// Go fails for ever on a load balancer that its own v0.2.6 made.
#[test]
fn an_old_object_is_judged_by_the_network_that_harvester_recorded() {
    let asking = |network| {
        alone(
            served(annotations(json!({NETWORK: network}))),
            balancer(annotations(json!({REQUESTED: null}))),
        )
    };
    assert_settled(&asking(""));
    assert_settled(&asking("default/vlan1"));
    assert_untouched(&asking("infra/dmz"), r#"was made for "default/vlan1""#);
}

#[test]
fn the_address_is_mirrored_only_once_harvester_has_finished_writing() {
    let conditions = json!([{"type": "Ready", "status": "True"}]);
    let status = json!({"address": null, "conditions": conditions});
    assert_settled(&alone(
        served(json!({})),
        balancer(json!({"metadata": {"finalizers": null}, "status": status})),
    ));
}

#[test]
fn a_served_service_moves_only_under_the_address_guard() {
    let plan = |service: Arc<Service>, balancer: Option<Value>| {
        let observed = alone(service.clone(), balancer.map(super::balancer));
        let plan = decide(&observed);
        let (write, step) = (plan.writes().next().unwrap(), plan.steps().next().unwrap());
        (step.action, step.is_disruptive, write.effect)
    };
    let holding = |ip| Some(json!({"status": {"address": null, "allocatedAddress": {"ip": ip}}}));
    let (create, update, missing) = (StepAction::Create, StepAction::Update, Effect::Acquires);
    assert_eq!(plan(service("web", &[]), None), (create, false, Effect::Opens));
    assert_eq!(plan(service("web", &[]), holding(IP)), (update, false, missing));
    // The load balancer is made again at once, since the old address may still be free.
    assert_eq!(plan(served(json!({})), None), (create, true, Effect::Opens));
    assert_eq!(plan(served(json!({})), holding(IP)), (update, false, Effect::Other));
    assert_eq!(plan(served(json!({})), holding("192.0.2.51")), (update, true, missing));

    let bare = served(annotations(json!({VIP: null})));
    assert_eq!(plan(bare, Some(json!({}))), (update, false, Effect::Other));
    let edited = served(merged(annotations(json!({VIP: "192.0.2.9"})), ingress("192.0.2.9")));
    assert_eq!(plan(edited, Some(json!({}))), (update, true, Effect::Moves));
    let leased = served(annotations(json!({IPAM: "dhcp", VIP: null, kube_vip::FROM_DHCP: IP})));
    let dhcp = json!({"spec": {"ipam": "dhcp"}, "status": {"allocatedAddress": {"ip": "0.0.0.0"}}});
    assert_eq!(plan(leased, Some(dhcp)), (update, false, Effect::Other));
}

#[test]
fn a_refused_setting_does_not_keep_the_annotation_from_being_restored() {
    for asked in [json!({IPAM: "static", VIP: null}), json!({NETWORK: "infra/dmz", VIP: null})] {
        let plan = decide(&alone(served(annotations(asked)), balancer(json!({}))));
        assert_eq!(lines(&plan), [format!("edit the Service: set kube-vip's address to {IP}")]);
        assert!(plan.refusal().is_some());
    }
}
