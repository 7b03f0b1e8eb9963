use anyhow::Result;
use sandbox::objects::{self, CLEANUP_FINALIZER, ingress, merged};
use sandbox::{SERVICES, until};
use serde_json::{Value, json};

use super::{Fixture, has_finalizer, ready};
use crate::Error;

fn annotation(key: &str, value: Value) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

#[tokio::test]
async fn a_change_of_the_ip_mode_alone_converges() -> Result<()> {
    let fixture = Fixture::start().await?;
    let (cluster, _replica) = (&fixture.cluster, fixture.run(&[])?);
    fixture.join("w1", "10.0.0.1").await?;
    let mode = |service: &Value| service["status"]["loadBalancer"]["ingress"][0]["ipMode"].clone();
    // A server before 1.30 drops the field.
    let is_stored = !mode(&fixture.serve("web", json!({})).await?).is_null();

    cluster.patch_service("web", &annotation("proxy", json!("on"))).await?;
    if is_stored {
        cluster.wait_service("web", "is a proxy", |service| mode(service) == "Proxy").await?;
    }
    until("`plan` finds nothing to do", || async {
        Ok(fixture.report("plan").await?["changes"] == 0)
    })
    .await
}

#[tokio::test]
async fn a_service_is_served_explained_and_cleaned_up() -> Result<()> {
    let fixture = Fixture::start().await?;
    let (cluster, _replica) =
        (&fixture.cluster, fixture.run(&["--load-balancer-class=example.com/ours"])?);
    fixture.join("w1", "10.0.0.1").await?;
    let class = |class: &str| json!({"metadata": {"finalizers": [CLEANUP_FINALIZER]}, "spec": {"loadBalancerClass": class}});
    cluster.add_service(&merged(objects::service("foreign"), class("example.com/theirs"))).await?;
    cluster.delete(&format!("{SERVICES}/foreign")).await?;
    cluster
        .add_service(&merged(objects::service("inner"), json!({"spec": {"type": "ClusterIP"}})))
        .await?;
    fixture.serve("classy", json!({"spec": {"loadBalancerClass": "example.com/ours"}})).await?;

    // The finalizer comes before the cloud, and waiting earns no Warning.
    fixture.world().held.insert("plan web".into());
    fixture.world().pending.insert("web".into());
    cluster
        .add_service(&merged(
            objects::service("web"),
            json!({"metadata": {"finalizers": ["example.com/other"]}}),
        ))
        .await?;
    cluster.wait_service("web", "has the finalizer", has_finalizer).await?;
    let status = format!("{SERVICES}/web/status");
    let other = json!({"type": "Other", "status": "True", "reason": "Set", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    cluster.patch_strategic(&status, &json!({"status": {"conditions": [other]}})).await?;
    fixture.world().held.clear();
    cluster
        .wait_service("web", "says why", |service| {
            ready(service)["message"] == "the cloud is building it"
        })
        .await?;
    fixture.world().pending.clear();
    let service = fixture.reason_becomes("web", "Ready").await?;
    assert_eq!(
        (ingress(&service), &ready(&service)["status"]),
        (vec!["203.0.113.9"], &json!("True"))
    );
    cluster.wait_event("web", "EnsuredLoadBalancer").await?;
    assert_eq!(fixture.reasons("web").await?, ["EnsuringLoadBalancer", "EnsuredLoadBalancer"]);
    // Our own writes, the provider's annotation among them, cause no further plan.
    assert_eq!((fixture.count("plan classy"), fixture.count("apply web")), (1, 1));

    // Upstream leaves a wiped status until the next edit.
    cluster.patch(&status, &json!({"status": {"loadBalancer": {"ingress": null}}})).await?;
    cluster.served("web").await?;

    // A bad annotation leaves the load balancer and the address as they are.
    const SELECTOR: &str = "ccm.k8s.rs/node-selector";
    cluster.patch_service("web", &annotation(SELECTOR, json!("role in a"))).await?;
    let service = fixture.reason_becomes("web", "InvalidConfiguration").await?;
    assert_eq!(cluster.wait_event("web", SELECTOR).await?.reason, "SyncLoadBalancerFailed");
    assert!(fixture.world().has_members("web", &["w1=10.0.0.1"]) && ingress(&service).len() == 1);
    fixture
        .until("it counts as pending", |world| world.has_metric("ccm_services_pending 1.0"))
        .await?;

    // The annotation is still bad, and the first deletion fails.
    fixture.world().fail("apply web", Error::transient("busy"));
    cluster.patch_service("web", &json!({"spec": {"type": "ClusterIP"}})).await?;
    assert!(has_finalizer(&fixture.reason_becomes("web", "CloudError").await?));
    fixture.world().failures.clear();
    let service =
        cluster.wait_service("web", "is released", |service| !has_finalizer(service)).await?;
    assert_eq!(
        (&service["metadata"]["finalizers"], &service["status"]["conditions"]),
        (&json!(["example.com/other"]), &json!([other]))
    );
    assert!(fixture.world().balancer("web").is_none());
    cluster.wait_event("web", "DeletedLoadBalancer").await?;

    // Upstream leaks the load balancer of a Service whose finalizer was stripped.
    fixture.world().held.insert("plan classy".into());
    fixture.world().cluster().wake_service("default/classy");
    fixture.until("its worker is busy", |world| world.count("plan classy") == 2).await?;
    cluster.patch_service("classy", &json!({"metadata": {"finalizers": null}})).await?;
    cluster.remove_service("classy").await?;
    fixture.world().held.clear();
    fixture.until("it is deleted", |world| world.balancer("classy").is_none()).await?;

    // Upstream takes the finalizer off another class's Service.
    assert!(
        has_finalizer(&cluster.service("foreign").await?)
            && !has_finalizer(&cluster.service("inner").await?)
    );
    assert!(
        fixture
            .world()
            .calls
            .iter()
            .all(|call| !call.ends_with("foreign") && !call.ends_with("inner"))
    );
    Ok(())
}

#[tokio::test]
async fn members_follow_the_nodes() -> Result<()> {
    let fixture = Fixture::start().await?;
    fixture.world().is_consistent = true;
    let (cluster, _replica) = (&fixture.cluster, fixture.run(&[])?);
    fixture.serve_in_vain("web", json!({})).await?;
    cluster.wait_event("web", "UnAvailableLoadBalancer").await?;
    fixture.join("w1", "10.0.0.1").await?;
    fixture.until("w1 is a member", |world| world.has_members("web", &["w1=10.0.0.1"])).await?;

    // A failed update is retried, and a Node with no provider ID holds up nobody.
    fixture.world().fail("apply web", Error::transient("try later"));
    cluster.add_node(&objects::node("stranger")).await?;
    fixture.join("w2", "10.0.0.2").await?;
    assert_eq!(cluster.wait_event("web", "try later").await?.reason, "UpdateLoadBalancerFailed");
    fixture.world().failures.clear();
    fixture
        .until("w2 is a member", |world| world.has_members("web", &["w1=10.0.0.1", "w2=10.0.0.2"]))
        .await?;
    cluster.wait_event("web", "UpdatedLoadBalancer").await?;

    // The second Service shows when the change of readiness has been seen.
    fixture
        .serve_in_vain("picky", annotation("ccm.k8s.rs/node-selector", json!("role=edge")))
        .await?;
    let plans = fixture.count("plan web");
    cluster.set_ready("w1", false).await?;
    cluster.patch_node("w2", &json!({"metadata": {"labels": {"role": "edge"}}})).await?;
    fixture
        .until("the selector admits w2", |world| world.has_members("picky", &["w2=10.0.0.2"]))
        .await?;
    assert_eq!(fixture.count("plan web"), plans);

    // An edit during a member update, with a changed address and the autoscaler's taint, neither of which upstream reacts to.
    let applies = fixture.count("apply web");
    fixture.world().held.insert("apply web".into());
    cluster.patch_node("w1", &json!({"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]}})).await?;
    fixture.until("the update begins", |world| world.count("apply web") > applies).await?;
    cluster.patch_service("web", &json!({"spec": {"ports": [{"port": 8080}]}})).await?;
    fixture.world().add_machine("w2", "10.0.0.22");
    fixture.world().cluster().wake_node("w2");
    fixture
        .until("the other Service follows", |world| world.has_members("picky", &["w2=10.0.0.22"]))
        .await?;
    fixture.world().held.clear();
    fixture
        .until("the newest state wins", |world| {
            world.has_members("web", &["w2=10.0.0.22"])
                && world.balancer("web").unwrap().ports == [8080]
        })
        .await?;
    assert!(!fixture.world().has_overlapped);
    assert_eq!(fixture.count("apply web"), applies + 2);
    Ok(())
}

#[tokio::test]
async fn a_restart_catches_up_and_is_otherwise_silent() -> Result<()> {
    let fixture = Fixture::start().await?;
    let (cluster, replica) = (&fixture.cluster, fixture.run(&[])?);
    fixture.join("w1", "10.0.0.1").await?;
    let kept = ["k1", "k2", "k3", "k4", "k5"];
    for name in ["a", "b", "c"].iter().chain(&kept) {
        fixture.serve(name, annotation("notice", json!("mind this"))).await?;
    }
    cluster.wait_event("k5", "mind this").await?;
    replica.stop().await?;

    // Changes that are made while no controller runs.
    cluster.delete(&format!("{SERVICES}/a")).await?;
    cluster.patch_service("b", &json!({"spec": {"type": "ClusterIP"}})).await?;
    fixture.world().balancers.retain(|_, balancer| balancer.service != "c");
    cluster.delete(&format!("{SERVICES}/c")).await?;
    // The checks of unchanged Services hang, and a new one is served all the same.
    fixture.world().held.extend(kept.map(|name| format!("plan {name}")));
    let replica = fixture.run(&["--concurrent-service-syncs=4"])?;
    until("the three are cleaned up", || async {
        let left = cluster.list(SERVICES).await?;
        Ok(left.iter().filter(|service| has_finalizer(service)).count() == kept.len())
    })
    .await?;
    fixture.serve("new", json!({})).await?;
    cluster.wait_event("new", "EnsuredLoadBalancer").await?;
    assert_eq!(fixture.world().balancers.len(), kept.len() + 1);
    fixture.world().held.clear();
    replica.stop().await?;

    cluster.clear_requests()?;
    let applies = fixture.count("apply");
    let _replica = fixture.run(&["--drift-check-period=200ms"])?;
    fixture.after_more("plan k5").await?;
    // An outage of the cloud says nothing about a load balancer that was in order.
    fixture.world().fail("plan k1", Error::transient("down"));
    fixture.after_more("plan k1").await?;
    fixture.world().failures.clear();
    assert_eq!((cluster.writes()?.len(), fixture.count("apply")), (0, applies));

    // A load balancer that was changed by hand is put right.
    fixture.world().balancers.values_mut().for_each(|balancer| balancer.members.clear());
    fixture.until("it is repaired", |world| world.has_members("k2", &["w1=10.0.0.1"])).await
}
