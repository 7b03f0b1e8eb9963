//! Nothing is removed, moved or let go without proof.

use anyhow::Result;
use http::Method;
use sandbox::objects::{self, CLEANUP_FINALIZER, addresses, ingress, items};
use sandbox::{Fault, Operation, SERVICES, Traffic, each};
use serde_json::{Value, json};

use super::{Fixture, has_finalizer, ready};
use crate::NodeAddress;

#[tokio::test]
async fn a_service_that_changes_class_is_cleaned_up_and_let_go() -> Result<()> {
    let fixture = Fixture::start().await?;
    let (cluster, replica) = (&fixture.cluster, fixture.run(&[])?);
    let change_class = async |name| {
        cluster.patch_service(name, &json!({"spec": {"type": "ClusterIP"}})).await?;
        let theirs =
            json!({"spec": {"type": "LoadBalancer", "loadBalancerClass": "example.com/theirs"}});
        cluster.patch_service(name, &theirs).await
    };
    let is_let_go = |service: &Value| !has_finalizer(service) && ready(service).is_null();
    each(["watched", "unwatched"], |name| fixture.serve_in_vain(name, json!({}))).await?;
    fixture.world().held.insert("plan-delete watched".into());
    change_class("watched").await?;
    fixture.world().held.clear();
    cluster.wait_service("watched", "is let go", is_let_go).await?;
    replica.stop().await?;

    change_class("unwatched").await?;
    let plan = fixture.report("plan").await?;
    assert_eq!(
        plan["services"][0]["steps"],
        json!(["delete it", "remove the finalizer"]),
        "{plan}"
    );
    let step = json!({"action": "delete", "resource": "load balancer", "description": "delete it", "disruptive": false});
    assert_eq!(plan["services"][0]["details"][0], step);
    let _replica = fixture.run(&[])?;
    cluster.wait_service("unwatched", "is let go", is_let_go).await?;
    assert!(fixture.world().balancers.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_proxys_404_does_not_count_as_the_finalizers_removal() -> Result<()> {
    let (fixture, traffic) = (Fixture::start().await?, Traffic::default());
    let cluster = fixture.cluster.clone();
    let routes = axum::Router::new().fallback(async move |request| cluster.forward(request).await);
    let proxy = traffic.serve_tls(routes, |request, body| match request.method {
        Method::GET => Operation::watch("read"),
        _ if String::from_utf8_lossy(body).contains("$deleteFromPrimitiveList") => {
            Operation::write("release")
        }
        _ => Operation::write("write"),
    });
    let proxy = proxy.await?;
    let config = sandbox::kubeconfig(
        &proxy.url(),
        proxy.ca_pem().unwrap(),
        &fixture.identity.token,
        "default",
    );
    let config = fixture.scratch.write("kubeconfig", config)?;
    let _replica = fixture.run(&[&format!("--kubeconfig={}", config.display())])?;
    fixture.serve_in_vain("web", json!({})).await?;
    traffic.fail("release", 1, Fault::Status(404));
    fixture.cluster.remove_service("web").await?;
    assert_eq!(traffic.count("release"), 2);
    Ok(())
}

#[tokio::test]
async fn a_served_service_moves_only_once_its_address_has_stayed_gone() -> Result<()> {
    let fixture = Fixture::start().await?;
    let (cluster, replica) = (&fixture.cluster, fixture.run(&[])?);
    fixture.join("w1", "10.0.0.1").await?;
    fixture.serve("web", json!({})).await?;
    fixture.world().next_address = Some("203.0.113.10");

    let balancers = std::mem::take(&mut fixture.world().balancers);
    fixture.world().cluster().wake_service("default/web");
    assert_eq!(ingress(&fixture.reason_becomes("web", "AddressLost").await?), ["203.0.113.9"]);
    assert_eq!(cluster.wait_event("web", "AddressLost").await?.kind, "Warning");
    fixture.world().balancers = balancers;
    fixture.world().cluster().wake_service("default/web");
    assert_eq!(ingress(&fixture.reason_becomes("web", "Ready").await?), ["203.0.113.9"]);
    assert_eq!(fixture.count("apply web"), 1);
    replica.stop().await?;

    fixture.world().balancers.clear();
    let (plan, check) = (fixture.report("plan").await?, fixture.report("check").await?);
    let id = &cluster.service("kubernetes").await?["metadata"]["uid"];
    assert_eq!((&plan["disruptive"], &plan["clusterID"]), (&json!(1), id), "{plan}");
    assert!(
        items(&check["checks"]).iter().any(|it| it["check"] == "cluster-id" && it["detail"] == *id),
        "{check}"
    );
    let _replica = fixture.run(&["--address-change-delay=1s"])?;
    cluster.wait_service("web", "moves", |service| ingress(service) == ["203.0.113.10"]).await?;
    cluster.wait_event("web", "from 203.0.113.9 to 203.0.113.10").await.map(drop)
}

#[tokio::test]
async fn nothing_is_created_moved_or_released_while_the_cloud_shows_none_of_our_machines()
-> Result<()> {
    let fixture = Fixture::start().await?;
    let (cluster, replica) = (&fixture.cluster, fixture.run(&[])?);
    fixture.join("w1", "10.0.0.1").await?;
    each(["kept", "deleted"], |name| fixture.serve(name, json!({}))).await?;
    replica.stop().await?;

    std::fs::write(fixture.config(), "project-a empty-account")?;
    let applies = fixture.count("apply");
    let _replica = fixture.run(&["--address-change-delay=0s"])?;
    cluster.delete(&format!("{SERVICES}/deleted")).await?;
    cluster.add_service(&objects::service("new")).await?;
    each(["kept", "deleted", "new"], |name| cluster.wait_event(name, "MachinesNotVisible")).await?;
    assert_eq!(fixture.count("apply"), applies);
    assert_eq!(
        cluster.service("deleted").await?["metadata"]["finalizers"],
        json!([CLEANUP_FINALIZER])
    );

    std::fs::write(fixture.config(), "project-a")?;
    cluster.wait_gone(&format!("{SERVICES}/deleted")).await?;
    fixture.reason_becomes("new", "Ready").await?;
    assert_eq!((fixture.count("apply"), fixture.world().balancers.len()), (applies + 2, 2));
    Ok(())
}

#[tokio::test]
async fn a_403_for_machines_is_excused_only_without_the_node_controllers() -> Result<()> {
    let fixture = Fixture::start().await?;
    let (cluster, replica) = (&fixture.cluster, fixture.run(&[])?);
    fixture.join("w1", "10.0.0.1").await?;
    fixture.serve("web", json!({})).await?;
    fixture.world().fail("lookup w1", crate::Error::from_status(403, "no"));
    fixture.world().balancers.clear();
    cluster.delete(&format!("{SERVICES}/web")).await?;
    cluster.wait_event("web", "checking that the cloud shows our machines").await?;
    assert!(has_finalizer(&cluster.service("web").await?));
    replica.stop().await?;

    let _replica = fixture.run(&["--controllers=service"])?;
    cluster.wait_gone(&format!("{SERVICES}/web")).await
}

#[tokio::test]
async fn credentials_that_work_are_not_replaced_by_ones_that_do_not() -> Result<()> {
    let fixture = Fixture::start().await?;
    let _replica = fixture.run(&[])?;
    fixture.join("w1", "10.0.0.1").await?;
    fixture.world().revoked.insert("mistyped".into());
    for (key, cause) in
        [("empty-account", "none of our Nodes"), ("mistyped", "the key is not known")]
    {
        std::fs::write(fixture.config(), format!("project-a {key}"))?;
        let event = fixture.cluster.wait_event("cloud-controller-manager", cause).await?;
        assert_eq!((event.kind.as_str(), event.reason.as_str()), ("Warning", "ReloadRefused"));
    }
    fixture.join("w2", "10.0.0.2").await?;

    // A new key may become valid after it has been mounted.
    fixture.world().revoked.clear();
    fixture
        .until("it is taken", |world| {
            world.has_metric("ccm_config_reloads_total{result=\"applied\"} 1")
        })
        .await
}

#[tokio::test]
async fn many_nodes_that_look_gone_at_once_are_held() -> Result<()> {
    let fixture = Fixture::start().await?;
    let (cluster, replica) = (&fixture.cluster, fixture.run(&[])?);
    let lost = ["w1", "w2", "w3", "w4"];
    each(lost.iter().chain(&["anchor"]), |name| fixture.join(name, "10.0.0.1")).await?;
    fixture.world().machines.retain(|name, _| name == "anchor");

    fixture.world().cluster().wake_node("w1");
    assert_eq!(cluster.wait_event("w1", "MachineGone").await?.kind, "Warning");
    each(lost, |name| cluster.set_ready(name, false)).await?;
    each(lost, |name| cluster.wait_event(name, "--mass-deletion-delay")).await?;
    fixture.after_more("lookup w4").await?;
    assert_eq!(cluster.list(sandbox::NODES).await?.len(), 5);
    replica.stop().await?;

    let _replica = fixture.run(&["--mass-deletion-delay=1s"])?;
    each(lost, |name| cluster.node_gone(name)).await.map(drop)
}

#[tokio::test]
async fn a_nodes_addresses_hold_steady() -> Result<()> {
    let fixture = Fixture::start().await?;
    let (cluster, _replica) = (&fixture.cluster, fixture.run(&[])?);
    let report = |list: &[&str]| {
        fixture.world().machine("w1").addresses =
            list.iter().copied().map(NodeAddress::internal).collect();
        fixture.world().cluster().wake_node("w1");
    };
    let shown = async |list: &[&str]| {
        cluster
            .wait_node("w1", "has the addresses", |node| addresses(node, "InternalIP") == list)
            .await
    };
    fixture.join("w1", "10.0.0.1").await?;
    report(&["10.0.0.99", "10.0.0.1", "fd00::1"]);
    shown(&["10.0.0.1", "10.0.0.99", "fd00::1"]).await?;

    // A Node's reconciles do not overlap, so the second look-up follows any write of the first.
    for _ in 0..2 {
        let lookups = fixture.count("lookup w1");
        report(&["fd00::1"]);
        fixture.until("it is looked up", |world| world.count("lookup w1") > lookups).await?;
    }
    shown(&["10.0.0.1", "10.0.0.99", "fd00::1"]).await?;
    report(&["10.0.0.1", "fd00::1"]);
    shown(&["10.0.0.1", "fd00::1"]).await?;

    report(&["fd00::1"]);
    shown(&["fd00::1"]).await.map(drop)
}
