//! Clusters that share a namespace or change their name, and what earlier controllers left.

use anyhow::Result;
use sandbox::objects::{condition, ingress, merged, name, uid};
use sandbox::{Simulator, Stage, until};
use sandbox_harvester::{BALANCERS, CLUSTER, Harvester, NETWORK, Pool, Tenant};
use serde_json::{Value, json};

use crate::{CLUSTER_ID, VIP, annotated, cluster_id, go_stage, marked, settled};

#[tokio::test]
async fn two_clusters_of_one_name_leave_each_other_alone() -> Result<()> {
    let stage = go_stage(8).await?;
    let (cloud, id) = (&stage.cloud, cluster_id(&stage).await?);
    let twins = [
        cloud.add_balancer("guest-default-web-0000000a", CLUSTER, "web", marked("twin")).await?,
        cloud.add_balancer("guest-default-web-0000000b", CLUSTER, "web", json!({})).await?,
    ];
    let announced = merged(marked(&id), json!({"status": {"address": "192.0.2.12"}}));
    let orphan = cloud.add_balancer("old-default-lost-0000000c", "old", "lost", announced).await?;

    let controller = stage.run(&[])?;
    stage.add_service("web", Value::Null).await?;
    let (_, own) = settled(&stage, "web").await?;
    assert_eq!(cloud.traffic().count("delete loadbalancers"), 0);
    assert_eq!(own["metadata"]["labels"][CLUSTER_ID], id);
    stage.cluster.remove_service("web").await?;
    // The collector takes this one, so it has passed over the others.
    cloud.add_balancer("guest-default-brief-0000000d", CLUSTER, "brief", marked(&id)).await?;
    stage.cluster.wait_gone(&format!("{BALANCERS}/guest-default-brief-0000000d")).await?;
    controller.stop().await?;
    for kept in twins.iter().chain([&orphan]) {
        assert_eq!(stage.cluster.get(&format!("{BALANCERS}/{}", name(kept))).await?, *kept);
    }

    let plan = stage.command(&["plan"]).await?.text();
    let line = |balancer| plan.lines().find(|line| line.contains(name(balancer)));
    assert_eq!(line(&twins[0]), None);
    assert!(line(&twins[1]).is_some_and(|line| line.contains("another cluster")), "{plan}");
    assert!(line(&orphan).is_some_and(|line| !line.contains("another cluster")), "{plan}");
    Ok(())
}

#[tokio::test]
async fn a_service_keeps_its_address_under_any_cluster_name() -> Result<()> {
    let stage = go_stage(8).await?;
    let controller = stage.run(&[])?;
    stage.add_service("web", Value::Null).await?;
    let (address, balancer) = settled(&stage, "web").await?;
    controller.stop().await?;

    for flag in ["--cluster-name=kubernetes", "--cluster-name=1st"] {
        stage.clear_counts()?;
        stage.command(&["plan", flag]).await?.expect_code(0)?;
        let controller = stage.run(&[flag])?;
        stage.cluster.patch_service("web", &annotated(json!({VIP: null}))).await?;
        let is_mended = |service: &Value| service["metadata"]["annotations"][VIP] == address;
        stage.cluster.wait_service("web", "has its annotation back", is_mended).await?;
        controller.stop().await?;
        assert_eq!(stage.cloud.traffic().writes(), [""; 0]);
    }

    let controller = stage.run(&["--cluster-name=last"])?;
    stage.cluster.remove_service("web").await?;
    stage.cluster.wait_gone(&format!("{BALANCERS}/{}", name(&balancer))).await?;
    controller.stop().await
}

/// A served Service, and the unmarked load balancer that the Go controller and our earlier
/// releases both write.
pub async fn inherit(stage: &Stage<Harvester>, service: &str, patch: Value) -> Result<String> {
    let finalizers = ["service.kubernetes.io/load-balancer-cleanup"];
    let created =
        stage.add_service(service, json!({"metadata": {"finalizers": finalizers}})).await?;
    let base = format!("{CLUSTER}-default-{service}-");
    let name =
        format!("{base}{:08x}", crc32fast::hash(format!("{base}{}", uid(&created)).as_bytes()));
    let balancer = stage.cloud.add_balancer(&name, CLUSTER, service, patch).await?;
    let (path, address) =
        (format!("{BALANCERS}/{name}"), &balancer["status"]["allocatedAddress"]["ip"]);
    stage.cluster.patch_service(service, &annotated(json!({VIP: address}))).await?;
    stage.cluster.wait_service(service, "is announced", |it| !ingress(it).is_empty()).await?;
    stage.cluster.patch(&path, &json!({"status": {"address": address}})).await?;
    Ok(path)
}

#[tokio::test]
async fn what_earlier_controllers_left_is_marked_only_on_request() -> Result<()> {
    let stage = go_stage(8).await?;
    let recent = annotated(json!({"cloudprovider.harvesterhci.io/lb-network": ""}));
    let paths =
        [inherit(&stage, "recent", recent).await?, inherit(&stage, "old", json!({})).await?];
    stage.command(&["plan"]).await?.expect_code(0)?;
    let controller = stage.run(&[])?;
    let is_ready = |service: &Value| condition(service, "LoadBalancerReady")["status"] == "True";
    for service in ["recent", "old"] {
        stage.cluster.wait_service(service, "is taken over", is_ready).await?;
    }
    controller.stop().await?;
    assert_eq!(stage.cloud.traffic().writes(), [""; 0]);

    let id = cluster_id(&stage).await?;
    let plan = stage.command(&["plan", "--mark-existing"]).await?.expect_code(2)?.text();
    assert!(plan.contains(&format!("set the cluster's ID to {id}")), "{plan}");
    let controller = stage.run(&["--mark-existing"])?;
    for path in &paths {
        stage
            .cluster
            .wait_for(path, "is marked", |it| it["metadata"]["labels"][CLUSTER_ID] == id)
            .await?;
    }
    controller.stop().await?;
    assert_eq!(stage.cloud.traffic().writes(), ["update loadbalancers"; 2]);
    Ok(())
}

#[tokio::test]
async fn an_address_that_is_lost_is_replaced_only_after_a_warning() -> Result<()> {
    let stage = go_stage(1).await?;
    let path = inherit(&stage, "web", json!({})).await?;
    stage.cluster.delete(&path).await?;
    stage.cluster.wait_gone(&path).await?;
    until("the address is free", || async { Ok(stage.cloud.bookings().is_empty()) }).await?;
    let tenant = Tenant { project: "*".into(), namespace: "*".into(), cluster: CLUSTER.into() };
    let pool = Pool::global("more", [192, 0, 2, 100].into(), 4);
    stage.cloud.add_pool(pool.scoped(NETWORK, tenant, 1)).await?;
    let network = format!("--management-network={}", NETWORK);

    let controller = stage.run(&[&network])?;
    assert_eq!(stage.cluster.wait_event("web", "AddressLost").await?.kind, "Warning");
    controller.stop().await?;
    assert_eq!(stage.cluster.service("web").await?["metadata"]["annotations"][VIP], "192.0.2.10");
    let plan = stage.command(&["plan", &network]).await?.expect_code(2)?.text();
    assert!(plan.contains("192.0.2.100") && plan.contains("disruptive"), "{plan}");

    let controller = stage.run(&[&network, "--address-change-delay=0"])?;
    stage.cluster.wait_service("web", "has moved", |it| ingress(it) == ["192.0.2.100"]).await?;
    controller.stop().await
}
