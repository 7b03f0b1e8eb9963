//! Plans for primaries, secondaries and deletions.

use ccm_core::ErrorKind;
use proptest::prelude::*;
use sandbox::objects::merged;
use serde_json::json;

use super::*;
use crate::fixtures::parse;

const IP: &str = "192.0.2.50";
const NAME: &str = "guest-default-web-4a4411bc";
const IPAM: &str = keys::IPAM.name();
const NETWORK: &str = keys::NETWORK.name();
const PRIMARY: &str = keys::PRIMARY.name();
const VIP: &str = keys::VIP.name();
const INTERFACE: &str = keys::INTERFACE.name();
const DELETED_AT: &str = "2026-01-01T00:00:00Z";

fn settings() -> Settings {
    Settings { cluster_name: "guest".into(), ..Settings::default() }
}

fn annotations(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

fn ingress(ip: &str) -> Value {
    json!({"status": {"loadBalancer": {"ingress": [{"ip": ip}]}}})
}

/// A new Service with port 80.
fn service(name: &str, patches: &[Value]) -> Arc<Service> {
    let base = json!({
        "metadata": {"namespace": "default", "name": name, "uid": "1"},
        "spec": {"type": "LoadBalancer", "ports": [{"port": 80, "protocol": "TCP"}]},
    });
    Arc::new(parse(patches.iter().cloned().fold(base, merged)))
}

/// `web` once it has its address.
fn served(patch: Value) -> Arc<Service> {
    service("web", &[annotations(json!({VIP: IP})), ingress(IP), patch])
}

/// A Service on port 443 that asks for the address of `web`.
fn secondary(name: &str, patch: Value) -> Arc<Service> {
    service(
        name,
        &[
            annotations(json!({PRIMARY: "default/web"})),
            json!({"spec": {"ports": [{"port": 443}]}}),
            patch,
        ],
    )
}

fn attached() -> Value {
    json!({"metadata": {"annotations": {VIP: IP}, "labels": {PRIMARY: "default.web"}}})
}

/// The load balancer of `web` as the Go controller and Harvester leave it.
fn balancer(patch: Value) -> Arc<Balancer> {
    let settled = json!({
        "metadata": {
            "name": NAME,
            "finalizers": ["wrangler.cattle.io/harvester-lb-controller"],
            "labels": {
                "cloudprovider.harvesterhci.io/cluster": "guest",
                "cloudprovider.harvesterhci.io/serviceNamespace": "default",
                "cloudprovider.harvesterhci.io/serviceName": "web",
            },
            "annotations": {
                "cloudprovider.harvesterhci.io/lb-network": "",
                "loadbalancer.harvesterhci.io/cluster": "guest",
                "loadbalancer.harvesterhci.io/namespace": "tenant",
                "loadbalancer.harvesterhci.io/network": "default/vlan1",
                "loadbalancer.harvesterhci.io/project": "c-1/p-1",
            },
        },
        "spec": {"workloadType": "cluster", "ipam": "pool"},
        "status": {"address": IP, "allocatedAddress": {"ip": IP, "ipPool": "pool"}},
    });
    Arc::new(parse(merged(settled, patch)))
}

fn refused(message: &str) -> Arc<Balancer> {
    let conditions = json!([{"type": "Ready", "status": "False", "message": message}]);
    balancer(
        json!({"status": {"address": null, "allocatedAddress": null, "conditions": conditions}}),
    )
}

fn holder(service: Arc<Service>, balancer: impl Into<Option<Arc<Balancer>>>) -> Holder {
    Holder { service, balancer: balancer.into(), secondaries: Vec::new() }
}

fn alone(service: Arc<Service>, balancer: impl Into<Option<Arc<Balancer>>>) -> Observed {
    Observed {
        own: holder(service, balancer),
        primary: None,
        predecessors: Vec::new(),
        interface: None,
    }
}

fn sharing_web(secondary: Arc<Service>, siblings: &[Arc<Service>]) -> Observed {
    let primary =
        Holder { secondaries: siblings.to_vec(), ..holder(served(json!({})), balancer(json!({}))) };
    Observed { primary: Some(primary), ..alone(secondary, None) }
}

fn lines(decision: &Decision) -> Vec<String> {
    decision.steps.iter().map(Step::to_string).collect()
}

fn decide(observed: &Observed) -> Decision {
    ensure(observed, &settings()).unwrap()
}

#[track_caller]
fn assert_settled(observed: &Observed) {
    let decision = decide(observed);
    assert_eq!((lines(&decision), decision.outcome), (Vec::new(), Ok(HANDED_OVER)));
}

#[track_caller]
fn assert_waits(decision: Decision, needle: &str) {
    assert_eq!(lines(&decision), [""; 0]);
    assert!(
        matches!(&decision.outcome, Ok(Outcome::Pending { why, .. }) if why.contains(needle)),
        "{decision:?}"
    );
}

#[track_caller]
fn assert_untouched(observed: &Observed, needle: &str) {
    let error = ensure(observed, &settings()).unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(needle), "{error}");
}

fn written(decision: &Decision) -> &Value {
    match &decision.steps[..] {
        [Step::Create { object, .. } | Step::Update { object, .. }] => object,
        other => panic!("not one write of a load balancer: {other:?}"),
    }
}

mod primary;
mod secondary;

#[test]
fn a_load_balancer_is_deleted_whatever_its_status_and_the_services_annotations_say() {
    let broken = service("web", &[annotations(json!({IPAM: "?", PRIMARY: "?", NETWORK: "?"}))]);
    for balancer in [balancer(json!({"status": {"address": null}})), refused("no matched IPPool")] {
        let decision = delete(&holder(broken.clone(), balancer), false).unwrap();
        assert_eq!(
            (lines(&decision), decision.outcome),
            (vec![format!("delete load balancer {NAME}")], Ok(Outcome::Removed))
        );
    }
}

/// F11
#[test]
fn what_is_gone_or_going_counts_as_removed() {
    for balancer in [None, Some(balancer(json!({"metadata": {"deletionTimestamp": DELETED_AT}})))] {
        let decision = delete(&holder(served(json!({})), balancer), false).unwrap();
        assert_eq!((lines(&decision), decision.outcome), (Vec::new(), Ok(Outcome::Removed)));
    }
}

#[test]
fn a_service_that_changes_its_type_lets_go_of_the_address_first() {
    let decision = delete(&holder(served(json!({})), balancer(json!({}))), true).unwrap();
    assert_eq!(
        lines(&decision),
        [format!("edit the Service: remove {VIP}"), format!("delete load balancer {NAME}")]
    );
}

#[test]
fn a_shared_address_is_kept() {
    let own = Holder {
        secondaries: vec![secondary("api", attached())],
        ..holder(served(json!({})), balancer(json!({})))
    };
    assert!(delete(&own, true).unwrap_err().to_string().contains("shared by default/api"));
}

#[tokio::test(start_paused = true)]
async fn a_deletion_waits_for_an_allocation_under_way_but_not_for_ever() {
    for balancer in
        [|| balancer(json!({"status": null})), || refused("duplicate allocation is not allowed")]
    {
        let own = holder(service("web", &[]), balancer());
        assert_waits(delete(&own, false).unwrap(), "record the address");
        tokio::time::advance(ALLOCATION_PATIENCE).await;
        assert_eq!(delete(&own, false).unwrap().steps.len(), 1);
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    prop::sample::select(vec![
        json!(null),
        json!(7),
        json!("pool"),
        json!([]),
        json!([1]),
        json!({}),
        json!({"ip": IP}),
    ])
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    /// Whatever the annotations and Harvester's answer hold, a primary never loses its load balancer,
    /// and one update is enough.
    #[test]
    fn a_primary_keeps_its_load_balancer_and_converges(
        ipam in "pool|dhcp|.{0,3}",
        network in "|default/vlan1|.{0,3}",
        fields in [any_json(), any_json(), any_json(), any_json()],
        spoils_all in any::<bool>(),
    ) {
        let [spec_ipam, address, allocated, conditions] = fields;
        let patch = if spoils_all {
            let metadata = json!({"labels": null, "annotations": null});
            json!({"metadata": metadata, "spec": spec_ipam, "status": address})
        } else {
            let status =
                json!({"address": address, "allocatedAddress": allocated, "conditions": conditions});
            json!({"spec": {"ipam": spec_ipam}, "status": status})
        };
        let service = served(annotations(json!({IPAM: ipam, NETWORK: network})));
        let steps = |balancer| {
            let decision = ensure(&alone(service.clone(), balancer), &settings());
            decision.map_or(Vec::new(), |decision| decision.steps)
        };
        for step in steps(balancer(patch)) {
            let Step::Update { object, .. } = step else { panic!("it would {step}") };
            prop_assert!(steps(Arc::new(parse(object))).is_empty());
        }
    }

    #[test]
    fn any_reference_that_leads_nowhere_is_refused(reference in "[a-z/.]{0,80}|.{0,200}") {
        let observed = alone(service("api", &[annotations(json!({PRIMARY: reference}))]), None);
        prop_assert_eq!(ensure(&observed, &settings()).unwrap_err().kind(), ErrorKind::Invalid);
    }
}
