//! Each rule of safety can fail, and its tolerance goes no further than it should.

use sandbox::objects::{merged, node};
use serde_json::json;

use super::*;
use crate::script::Script;

fn setup() -> Setup {
    let setup = Script::new(Provider::Cloudstack, 0).setup;
    Setup { elects_leader: true, drains: false, follows: false, uses_defaults: false, ..setup }
}

fn failed(oracle: &mut Oracle) -> Vec<Kind> {
    oracle.violations.drain(..).map(|violation| violation.kind).collect()
}

/// A Ready Service whose UID is `key`.
fn service(key: &str, address: &str, annotations: Value) -> Value {
    let (namespace, name) = key.split_once('/').unwrap();
    json!({
        "metadata": {"namespace": namespace, "name": name, "uid": key, "annotations": annotations},
        "spec": {"type": "LoadBalancer", "ports": [{"port": 2000, "nodePort": 30000}]},
        "status": {
            "loadBalancer": {"ingress": [{"ip": address}]},
            "conditions": [{"type": "LoadBalancerReady", "status": "True"}],
        },
    })
}

fn listener(source: &str, targets: &[&str]) -> Listener {
    Listener {
        address: "192.0.2.1:2000".parse().unwrap(),
        is_udp: false,
        sources: [source.to_owned()].into(),
        targets: targets.iter().map(|ip| format!("{ip}:30000").parse().unwrap()).collect(),
        is_sticky: false,
        sends_proxy_header: false,
        check: None,
        directives: Vec::new(),
        ends_tls: false,
    }
}

/// `w1` at 10.0.0.1 is Ready, and `w2` at 10.0.0.2 is not.
fn machines() -> Machines {
    let machine = |number: u8| {
        let (name, address) = (format!("w{number}"), format!("10.0.0.{number}"));
        let cloud = sandbox::Machine { name: name.clone(), address, provider_id: name.clone() };
        let (pod_families, is_ready) = (Families::V4, number == 1);
        (name, Machine { cloud, cluster: 0, number, pod_families, is_running: true, is_ready })
    };
    [machine(1), machine(2)].into()
}

fn initialised(machine: &Machine) -> Value {
    let addresses = json!([{"type": "InternalIP", "address": machine.cloud.address}]);
    let spec = json!({"taints": null, "providerID": machine.cloud.provider_id});
    merged(node(&machine.cloud.name), json!({"spec": spec, "status": {"addresses": addresses}}))
}

fn view<'a>(machines: &'a Machines, service: &Value, listeners: Vec<Listener>) -> View<'a> {
    let nodes = machines.values().map(|machine| Arc::new(initialised(machine))).collect();
    let cluster = ClusterView {
        nodes,
        services: vec![Arc::new(service.clone())],
        slices: Vec::new(),
        pods: Vec::new(),
    };
    View { machines, clusters: vec![cluster], listeners, routes: None }
}

#[test]
fn a_node_goes_only_with_its_machine_and_is_untainted_only_when_complete() {
    let (setup, machines) = (setup(), machines());
    let (oracle, whole) = (&mut Oracle::new(&setup, Naming::Shared), initialised(&machines["w1"]));
    let with = |patch| merged(whole.clone(), patch);
    for (node, is_deleted, verdict) in [
        (whole.clone(), false, &[][..]),
        (node("gone"), true, &[]),
        (whole.clone(), true, &[Kind::NodeDeleted]),
        (with(json!({"status": {"addresses": null}})), false, &[Kind::NodeBare]),
        (with(json!({"spec": {"providerID": "other://1"}})), false, &[Kind::ForeignTouched]),
    ] {
        oracle.saw_node(0, &node, is_deleted, Author::Controller, &machines);
        assert_eq!(failed(oracle), verdict, "{}", node["spec"]);
    }
}

#[test]
fn an_address_has_one_owner_and_a_name_one_address() {
    let setup = setup();
    let (plain, named) = (json!({}), json!({keys::ADDRESS_NAME: "web"}));
    let (first, second) = ("192.0.2.1", "192.0.2.2");
    for (is_deleted, key, address, annotations, verdict) in [
        (false, "shop/api", second, &plain, &[][..]),
        (false, "shop/api", first, &named, &[]),
        (false, "blog/api", second, &named, &[]),
        (true, "shop/api", first, &named, &[]),
        (false, "shop/web", second, &named, &[Kind::AddressMoved]),
        (false, "shop/api", first, &plain, &[Kind::AddressTaken]),
        (false, "blog/api", first, &named, &[Kind::AddressTaken]),
        (true, "shop/api", first, &plain, &[Kind::AddressTaken]),
        (false, "shop/api", second, &named, &[Kind::NameSplit]),
        (true, "shop/api", second, &named, &[Kind::KeptLost]),
    ] {
        let oracle = &mut Oracle::new(&setup, Naming::Shared);
        let keeper = service("shop/web", first, json!({keys::LEASEWEB_KEEP: "true"}));
        oracle.saw_service(0, &keeper, Author::Controller);
        if is_deleted {
            oracle.saw_service_go(&keeper);
        }
        oracle.saw_service(0, &service(key, address, annotations.clone()), Author::Controller);
        assert_eq!(failed(oracle), verdict, "{key} at {address} with {annotations}");
    }
}

#[test]
fn old_ranges_are_allowed_only_until_the_cloud_has_caught_up() {
    let (setup, machines) = (setup(), machines());
    let oracle = &mut Oracle::new(&setup, Naming::Shared);
    let allowing = |range| service("shop/web", "192.0.2.1", json!({keys::SOURCE_RANGES: range}));
    let sees = |oracle: &mut Oracle, source| {
        oracle.saw_listeners(&[listener(source, &[])]);
        failed(oracle)
    };
    let (old, new) = ("100.64.0.0/16", "100.66.0.0/24");
    oracle.saw_service(0, &allowing(old), Author::Other);
    oracle.saw_service(0, &allowing(new), Author::Other);
    assert_eq!(sees(oracle, "100.64.1.0/24"), []);
    assert_eq!(sees(oracle, "0.0.0.0/0"), [Kind::TooOpen]);
    oracle.settled(&view(&machines, &allowing(new), vec![listener(new, &[])]));
    assert_eq!(sees(oracle, new), []);
    assert_eq!(sees(oracle, old), [Kind::TooOpen]);

    let paused = service("shop/web", "192.0.2.1", json!({keys::PAUSED: "true"}));
    oracle.saw_service(0, &paused, Author::Other);
    oracle.settled(&view(&machines, &paused, vec![listener(new, &[])]));
    assert_eq!(sees(oracle, "0.0.0.0/0"), [Kind::PauseIgnored]);
}

#[test]
fn a_ready_service_leads_to_an_eligible_node_whose_machine_runs() {
    let (setup, mut machines) = (setup(), machines());
    let (oracle, held) = (Oracle::new(&setup, Naming::Shared), ["192.0.2.1".to_owned()].into());
    let (plain, picky) = (json!({}), json!({keys::NODE_SELECTOR: "pool=edge"}));
    for (annotations, is_running, targets, is_in_vain) in [
        (&plain, true, &["10.0.0.1"][..], false),
        (&plain, true, &[], true),
        (&plain, false, &["10.0.0.1"], true),
        (&picky, true, &["10.0.0.1"], true),
    ] {
        machines.values_mut().for_each(|it| (it.is_ready, it.is_running) = (false, is_running));
        let service = service("shop/web", "192.0.2.1", annotations.clone());
        let view = view(&machines, &service, vec![listener("0.0.0.0/0", targets)]);
        let found = oracle.differences(&view, &held);
        assert_eq!(found.iter().any(|it| it.kind == Kind::ReadyInVain), is_in_vain, "{found:?}");
    }
}

#[test]
fn a_settled_service_has_its_ports_and_the_members_that_can_serve() {
    let (setup, machines, everyone) = (setup(), machines(), "0.0.0.0/0");
    let (oracle, held) = (Oracle::new(&setup, Naming::Shared), ["192.0.2.1".to_owned()].into());
    let (plain, one) = (json!({}), json!({keys::MAX_MEMBERS: "1"}));
    let refused = json!({keys::MAX_MEMBERS: "ten", keys::SOURCE_RANGES: "100.64.0.0/16"});
    for (annotations, source, targets, verdict) in [
        (&plain, everyone, &["10.0.0.1"][..], &[][..]),
        (&plain, everyone, &["10.0.0.1", "10.0.0.2"], &[]),
        (&plain, everyone, &["10.0.0.2"], &[Kind::WrongMembers]),
        (&plain, everyone, &["10.0.0.1", "10.0.0.9"], &[Kind::WrongMembers]),
        (&plain, "100.64.0.0/16", &["10.0.0.1"], &[Kind::WrongPorts]),
        (&one, everyone, &["10.0.0.2"], &[Kind::NoLiveMember]),
        (&refused, "100.64.0.0/16", &["10.0.0.1"], &[]),
        (&refused, "100.64.0.0/16", &["10.0.0.9"], &[Kind::RefusedMembers]),
        (&refused, everyone, &["10.0.0.1"], &[Kind::LeftOpen]),
    ] {
        let web = service("shop/web", "192.0.2.1", annotations.clone());
        let found =
            oracle.differences(&view(&machines, &web, vec![listener(source, targets)]), &held);
        let kinds = Vec::from_iter(found.iter().map(|violation| violation.kind));
        assert_eq!(kinds, verdict, "{annotations} {targets:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_gate_opens_neither_early_nor_never() {
    let (setup, machines) = (Setup { features: BTreeSet::new(), ..setup() }, machines());
    let oracle = &mut Oracle::new(&setup, Naming::Shared);
    let local = json!({"spec": {"externalTrafficPolicy": "Local"}});
    let web = merged(service("shop/web", "192.0.2.1", json!({})), local);
    let pod = objects::gated_pod("web-1", "web", "w1");
    let pod = merged(pod, json!({"metadata": {"namespace": "shop"}}));
    tokio::time::sleep(TIME_TO_NOTICE).await;
    oracle.saw_service(0, &web, Author::Other);
    tokio::time::sleep(TIME_TO_NOTICE * 2).await;
    for (member, verdict) in [("10.0.0.1", &[][..]), ("10.0.0.2", &[Kind::GateEarly])] {
        let view = view(&machines, &web, vec![listener("0.0.0.0/0", &[member])]);
        oracle.saw_gate_open(&view, 0, &pod);
        assert_eq!(failed(oracle), verdict, "{member}");
        assert_eq!(oracle.gate_difference(&view, 0, &pod).map(|it| it.kind), Some(Kind::GateStuck));
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_holder_of_the_lease_writes() {
    let setup = setup();
    let oracle = &mut Oracle::new(&setup, Naming::Shared);
    oracle.fencing[0].saw_candidate(0, "old".into());
    oracle.fencing[0].saw_candidate(1, "new".into());
    oracle.fencing[0].saw_holder("new");
    oracle.fencing[0].saw_thaw(0);
    let later = Instant::now() + Duration::from_millis(1);
    oracle.saw_write(0, 1, later);
    oracle.saw_write(0, 0, Instant::now());
    assert_eq!(failed(oracle), []);
    oracle.saw_write(0, 0, later);
    assert_eq!(failed(oracle), [Kind::Unfenced]);
}
