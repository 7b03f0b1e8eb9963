//! A Service that goes, or stops being a LoadBalancer.

use super::*;

fn remove(case: &Case, lives_on: bool) -> Result<Plan> {
    let mut case = case.clone();
    case.observed.lives_on = lives_on;
    Setting::new().delete(&case)
}

/// What Harvester shows while it may have booked an address that a deletion would leak.
fn unsure() -> [Arc<Balancer>; 4] {
    let conditions = json!([{"type": "Ready", "status": "True"}]);
    [
        balancer(json!({"status": null})),
        refused("fail to get ip from pool p, error: fail to reserve 192.0.2.50 into p"),
        refused("duplicate allocation is not allowed"),
        balancer(json!({"metadata": {"finalizers": null}, "status": {"conditions": conditions}})),
    ]
}

#[test]
fn a_load_balancer_is_deleted_whatever_the_services_annotations_say() {
    let broken = served(annotations(json!({IPAM: "?", PRIMARY: "?", NETWORK: "?"})));
    let unmirrored = balancer(json!({"status": {"address": null}}));
    let decision = remove(&alone(broken, unmirrored), false).unwrap();
    let resource = format!("load balancer {NAME}");
    let step = Step::delete(&resource, format!("delete {resource}")).disruptive(true);
    assert_eq!(
        (Vec::from_iter(decision.steps()), decision.outcome()),
        (vec![&step], &Outcome::Removed)
    );
}

#[test]
fn what_is_gone_or_going_counts_as_removed() {
    for balancer in [None, Some(balancer(json!({"metadata": {"deletionTimestamp": DELETED_AT}})))] {
        let decision = remove(&alone(served(json!({})), balancer), false).unwrap();
        assert_eq!((lines(&decision), decision.outcome()), (Vec::new(), &Outcome::Removed));
    }
}

#[test]
fn a_service_that_changes_its_type_lets_go_of_the_address_first() {
    let decision = remove(&alone(served(json!({})), balancer(json!({}))), true).unwrap();
    assert_eq!(
        lines(&decision),
        [
            "edit the Service: clear kube-vip's address".to_owned(),
            format!("delete load balancer {NAME}")
        ]
    );
}

#[test]
fn a_shared_address_is_kept() {
    let mut own = alone(served(json!({})), balancer(json!({})));
    own.observed.secondaries = vec![secondary("api", attached())];
    assert!(remove(&own, true).unwrap_err().to_string().contains("shared by default/api"));
}

#[test]
fn a_booking_under_way_is_awaited_and_then_left_with_the_mark() {
    let later = Setting { quiet_for: QUIET, ..Setting::new() };
    for balancer in unsure() {
        let mut own = alone(service("web", &[]), balancer);
        assert_waits(remove(&own, false).unwrap(), "record the address");
        let decision = later.delete(&own).unwrap();
        assert_eq!(decision.outcome(), &Outcome::Removed);
        assert_eq!(written(&decision)["metadata"]["labels"][label::CLUSTER_ID], ID);

        own.observed.balancers[0].0 = Arc::new(parse(written(&decision).clone()));
        let decision = later.delete(&own).unwrap();
        assert_eq!((lines(&decision), decision.outcome()), (Vec::new(), &Outcome::Removed));
    }
}

#[test]
fn a_refusal_is_lasting_only_once_the_namespace_is_quiet() {
    for refusal in ["no matched IPPool", "no IP addresses available in range set"] {
        let balancer = refused(refusal);
        let may_delete = |quiet_for, is_namespace_busy| {
            let planner = Setting { quiet_for, is_namespace_busy, ..Setting::new() };
            planner.clock().may_delete(&balancer)
        };
        assert!(may_delete(QUIET, false));
        assert!(!may_delete(QUIET, true) && !may_delete(Duration::ZERO, false));
    }
}

#[test]
fn dhcp_books_nothing_and_is_deleted_at_once() {
    let fresh = balancer(json!({"spec": {"ipam": "dhcp"}, "status": null}));
    let decision = remove(&alone(service("web", &[]), fresh), false).unwrap();
    assert!(matches!(operations(&decision)[..], [Operation::Delete(_)]));
}
