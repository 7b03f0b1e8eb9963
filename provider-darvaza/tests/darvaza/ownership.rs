//! What is a Service's own: its address, and the annotations that its user wrote.

use anyhow::Result;
use sandbox::SERVICES;
use sandbox::objects::{KEEP_ADDRESS, condition, ingress, merged};
use sandbox::scenarios::annotated;
use sandbox_darvaza::KUBE_VIP_ADDRESSES;
use serde_json::{Value, json};

use crate::{configure, stage};

const FLAGS: &[&str] = &["--leader-elect=false", "--address-change-delay=1h"];

fn announced(service: &Value) -> &Value {
    &service["metadata"]["annotations"][KUBE_VIP_ADDRESSES]
}

#[tokio::test]
async fn a_change_of_type_removes_only_the_address_that_the_controller_wrote() -> Result<()> {
    let stage = stage().await?;
    let (cluster, controller) = (&stage.cluster, stage.run(FLAGS)?);
    stage.add_service("chosen", annotated(json!({KUBE_VIP_ADDRESSES: "198.18.7.7"}))).await?;
    stage.add_service("drawn", Value::Null).await?;
    for (name, left) in [("chosen", json!("198.18.7.7")), ("drawn", Value::Null)] {
        cluster.served(name).await?;
        cluster.patch_service(name, &json!({"spec": {"type": "ClusterIP"}})).await?;
        let is_let_go = |it: &Value| it["metadata"]["finalizers"].is_null();
        assert_eq!(*announced(&cluster.wait_service(name, "is let go", is_let_go).await?), left);
    }
    cluster.patch_service("chosen", &json!({"spec": {"type": "LoadBalancer"}})).await?;
    assert_eq!(cluster.served("chosen").await?, "198.18.7.7");
    controller.stop().await
}

#[tokio::test]
async fn a_copied_status_gives_no_right_to_an_address() -> Result<()> {
    let stage = stage().await?;
    let (cluster, controller) = (&stage.cluster, stage.run(FLAGS)?);
    stage.add_service("web", Value::Null).await?;
    stage.add_service("idle", annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    let (address, kept) = (cluster.served("web").await?, cluster.served("idle").await?);
    cluster.remove_service("idle").await?;
    controller.stop().await?;

    // Each is on another port than the original, and kube-vip has copied its address to the status.
    let whole = cluster.service("web").await?["metadata"]["annotations"].take();
    for (name, annotations, ip) in [
        ("restored", whole, &address),
        ("by-hand", json!({KUBE_VIP_ADDRESSES: address}), &address),
        ("of-kept", json!({KUBE_VIP_ADDRESSES: kept}), &kept),
    ] {
        let elsewhere =
            json!({"metadata": {"namespace": "kube-public"}, "spec": {"ports": [{"port": 8443}]}});
        stage.add_service(name, merged(elsewhere, annotated(annotations))).await?;
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": ip}]}}});
        cluster
            .patch(&format!("/api/v1/namespaces/kube-public/services/{name}/status"), &status)
            .await?;
    }
    let controller = stage.run(FLAGS)?;
    let has_moved =
        |it: &Value| ingress(it) != [&address] && *announced(it) == ingress(it).join(",");
    cluster.wait_service("kube-public/restored", "has its own address", has_moved).await?;
    cluster.wait_event("by-hand", "in use by Service default/web").await?;
    cluster.wait_event("of-kept", "of another namespace").await?;
    let web = cluster.service("web").await?;
    assert_eq!(ingress(&web), [&address]);
    assert_eq!(condition(&web, "LoadBalancerReady")["status"], "True");
    controller.stop().await
}

#[tokio::test]
async fn with_no_pool_only_the_service_controller_lets_a_service_go_and_no_paused_one() -> Result<()>
{
    let stage = stage().await?;
    let (cluster, controller) = (&stage.cluster, stage.run(FLAGS)?);
    for name in ["paused", "web"] {
        stage.add_service(name, Value::Null).await?;
        cluster.served(name).await?;
    }
    controller.stop().await?;
    cluster.patch_service("paused", &annotated(json!({"ccm.k8s.rs/paused": "true"}))).await?;
    for name in ["paused", "web"] {
        cluster.delete(&format!("{SERVICES}/{name}")).await?;
    }
    configure(&stage, "")?;

    let controller = stage.run(&["--leader-elect=false", "--controllers=*,-service"])?;
    stage.join("worker").await?;
    cluster.initialized("worker").await?;
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    controller.stop().await?;
    cluster.service("web").await?;

    // The Services are let go in the order of their names.
    let controller = stage.run(FLAGS)?;
    cluster.wait_gone(&format!("{SERVICES}/web")).await?;
    cluster.service("paused").await?;
    controller.stop().await
}
