//! Cluster names, the cluster's mark, and load balancers that are not the Service's.

use super::*;

/// The load balancer of `web` that a controller with another cluster name made.
fn made_as(cluster: &str, ip: &str) -> Arc<Balancer> {
    balancer(json!({
        "metadata": {
            "name": name_under(cluster, &service("web", &[])),
            "labels": {label::CLUSTER: cluster},
            "annotations": {annotations::annotation::CLUSTER: cluster},
        },
        "status": {"address": ip, "allocatedAddress": {"ip": ip}},
    }))
}

fn namesake(patch: Value) -> Arc<Balancer> {
    balancer(merged(json!({"metadata": {"name": "guest-default-web-00000000"}}), patch))
}

#[test]
fn a_load_balancer_made_under_another_cluster_name_is_kept_as_it_is() {
    for cluster in ["kubernetes", "", "1st"] {
        assert_settled(&alone(served(json!({})), made_as(cluster, IP)));
    }
}

#[test]
fn of_several_the_one_with_the_address_is_used_and_all_go_with_the_service() {
    let (old, new) = (made_as("old", IP), made_as("guest", "192.0.2.51"));
    let candidates = || vec![new.clone(), namesake(json!({})), old.clone(), new.clone()];
    let names = |service: Arc<Service>| {
        let owned = owned_by(&service, candidates(), &config());
        Vec::from_iter(owned.iter().map(|balancer| balancer.meta.name.clone()))
    };
    assert_eq!(names(served(json!({}))), [&old.meta.name, NAME]);
    assert_eq!(names(service("web", &[])), [NAME, &old.meta.name]);

    let case = owning(served(json!({})), [old, new]);
    assert_settled(&case);
    let plan = Setting::new().delete(&case).unwrap();
    assert!(matches!(operations(&plan)[..], [Operation::Delete(_), Operation::Delete(_)]));
}

#[test]
fn the_mark_alone_is_written_only_on_request() {
    let mut planner = Setting::new();
    planner.marks_existing = true;
    for patch in [json!({}), marked("before-the-restore")] {
        let observed = alone(served(json!({})), balancer(patch));
        assert_settled(&observed);
        let decision = planner.serve(&observed).unwrap();
        assert_eq!(*written(&decision), balancer(marked(ID)).whole());
    }
    let observed = alone(served(json!({})), balancer(marked(ID)));
    assert!(operations(&planner.serve(&observed).unwrap()).is_empty());
}

/// harvester/harvester#11345
#[test]
fn a_predecessor_whose_address_is_recorded_is_deleted_even_while_the_pool_is_full() {
    let beside = |patch| {
        let mut case = alone(service("web", &[]), refused("no IP addresses available"));
        case.observed.predecessors = vec![namesake(patch)];
        case
    };
    let decision = decide(&beside(marked(ID)));
    assert_eq!(
        lines(&decision),
        [
            "delete load balancer guest-default-web-00000000, left by an earlier Service of this name"
        ]
    );
    assert!(decision.refusal().is_some());
    let unrecorded = json!({"status": {"allocatedAddress": {"ip": ""}}});
    assert!(operations(&decide(&beside(merged(marked(ID), unrecorded)))).is_empty());
}

#[test]
fn an_orphan_is_judged_by_its_mark_before_its_cluster_name() {
    let class = |balancer: Arc<Balancer>, is_spare| {
        orphan(&balancer, is_spare, &config()).map(|it| (it.cluster_id, it.doubt.is_some()))
    };
    assert_eq!(class(namesake(marked("twin")), false), Some((Some("twin".into()), false)));
    assert_eq!(class(namesake(json!({})), false), Some((None, true)));
    assert_eq!(class(made_as("other", IP), false), None);
    assert_eq!(class(made_as("other", IP), true), Some((None, false)));
}

#[test]
fn a_former_primary_leaves_a_kept_address_behind() {
    let labels = AddressMark::LABELS.into_iter().zip([ID, "default", "web", "api", "asked"]);
    let kept = balancer(json!({"metadata": {"labels": Value::from_iter(labels)}}));
    let mut case = sharing_web(secondary("api", attached()), &[]);
    case.observed.balancers = owning(case.service.clone(), [kept]).observed.balancers;
    assert_settled(&case);
}
