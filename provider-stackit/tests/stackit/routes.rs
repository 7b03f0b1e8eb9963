//! Pod routes in a routing table.

use anyhow::Result;
use sandbox::{Options, Stage, scenarios, until};
use sandbox_stackit::{Stackit, VPC};
use serde_json::json;

async fn stage() -> Result<Stage<Stackit>> {
    Stage::start_with(
        env!("CARGO_BIN_EXE_ccm-stackit"),
        Options { has_routes: true, ..Options::default() },
    )
    .await
}

#[tokio::test]
async fn routes_follow_the_nodes_and_spare_another_clusters() -> Result<()> {
    scenarios::routes(&stage().await?).await
}

#[tokio::test]
async fn both_families_go_in_one_call_and_check_names_an_interface_that_drops_them() -> Result<()> {
    let stage = stage().await?;
    for number in 1..=3 {
        let (name, networks) = (
            format!("w{number}"),
            [format!("10.244.{number}.0/24"), format!("fd00:244:0:{number}::/64")],
        );
        stage.join_with(&name, json!({"spec": {"podCIDRs": networks}})).await?;
        stage
            .cloud
            .edit_server(&name, |server| server.nics[0].ipv6 = Some(format!("fd00::{number}")))?;
    }
    let without_routes = stage.run(&["--leader-elect=false", "--configure-cloud-routes=false"])?;
    sandbox::each(["w1", "w2", "w3"], |name| stage.cluster.initialized(name)).await?;
    without_routes.stop().await?;
    let controller = stage.run(&["--leader-elect=false"])?;
    stage.converged().await?;
    assert_eq!(
        (stage.cloud.table().len(), sandbox::Simulator::traffic(&stage.cloud).writes().len()),
        (6, 1)
    );
    let labels = &stage.cloud.table()[0]["labels"];
    assert_eq!(
        [&labels["kubernetes.io_cluster"], &labels["kubernetes.io_route_nodename"]],
        ["kubernetes", "w1"]
    );
    assert_eq!(labels["ccm.k8s.rs_cluster-id"], stage.cluster_id().await?);

    stage.cloud.edit_server("w2", |server| server.nics[0].allowed_addresses.truncate(1))?;
    let report = stage.command(&["check"]).await?.expect_code(1)?.stdout;
    assert!(report.contains("packets: w2 (fd00:244:0:2::/64);"), "{report}");
    controller.stop().await?;
    in_a_vpc(&stage).await
}

/// The simulator's table is a VPC's too.
async fn in_a_vpc(stage: &Stage<Stackit>) -> Result<()> {
    let nowhere = stage.cloud.cloud_config().replace("areaId", "otherId");
    stage.files.write("cloud.yaml", &nowhere)?;
    let report = stage.command(&["check"]).await?.expect_code(1)?.stdout;
    assert!(report.contains("set global.vpcId, or both"), "{report}");

    stage
        .files
        .write("cloud.yaml", nowhere.replace("global:", &format!("global:\n  vpcId: {VPC}")))?;
    stage.cluster.delete("/api/v1/nodes/w3").await?;
    stage.join_with("w4", json!({"spec": {"podCIDRs": ["10.244.4.0/24"]}})).await?;
    stage.clear_counts()?;
    let controller = stage.run(&["--leader-elect=false"])?;
    until("the routes follow the Nodes", async || {
        Ok(stage.cloud.table().len() == 5
            && sandbox::Simulator::traffic(&stage.cloud).writes().len() == 3)
    })
    .await?;
    let mut writes = sandbox::Simulator::traffic(&stage.cloud).writes();
    writes.sort();
    assert_eq!(writes, ["AddVPCStaticRoute", "DeleteVPCStaticRoute", "DeleteVPCStaticRoute"]);
    controller.stop().await
}
