//! Pod routes, in a table that another cluster shares.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::populate;
use crate::objects::condition;
use crate::{Effect, Fault, Stage, until};

/// For a stage with [`has_routes`](crate::Options::has_routes).
pub async fn routes(stage: &Stage) -> Result<()> {
    let flags = ["--leader-elect=false", "--node-status-update-frequency=1s"];
    let (cluster, controller) = (&stage.cluster, stage.run(&flags)?);
    populate(stage, &["a", "b", "c"], &[]).await?;
    stage.cloud.add_foreign().await?;
    let foreign = stage.cloud.foreign().await?;
    let is_routed = |node: &Value| condition(node, "NetworkUnavailable")["status"] == "False";
    cluster.wait_node("a", "has its route", is_routed).await?;
    stage.command(&["check"]).await?.expect_code(0)?;

    let moved = stage.cloud.readdress_machine("a").await?;
    let leads_there = || async {
        Ok(stage.cloud.routes().iter().flatten().any(|(_, hop)| *hop == moved.address))
    };
    until("the route follows the Node's address", leads_there).await?;
    cluster.delete_node("b").await?;
    stage.converged().await?;

    // The Node goes while listings do not show its new route yet.
    let traffic = stage.cloud.traffic();
    traffic.remember();
    stage.join("brief").await?;
    cluster.wait_node("brief", "has its route", is_routed).await?;
    traffic.inject(|call| (call.effect == Effect::List).then_some(Fault::Stale));
    cluster.delete_node("brief").await?;
    stage.converged().await?;
    traffic.heal();
    stage.planned_nothing().await?;
    controller.stop().await?;

    stage.clear_counts()?;
    let controller = stage.run(&["--leader-elect=false"])?;
    controller.metric_reaches("ccm_reconcile_total", "route", 1).await?;
    controller.stop().await?;
    let counts = stage.cloud.traffic().counts();
    let listings: usize = counts
        .iter()
        .filter(|(operation, _)| operation.contains("Route"))
        .map(|(_, count)| count)
        .sum();
    ensure!(listings == 1, "a table that is right cost {counts:?}");
    stage.expect_no_writes()?;

    cluster.delete_node("c").await?;
    let plan = stage.command(&["plan"]).await?.expect_code(2)?.stdout;
    ensure!(plan.matches("delete the route for").count() == 1, "{plan}");
    stage.command(&["cleanup"]).await?.expect_code(2)?;
    stage.command(&["cleanup", "--yes"]).await?.expect_code(0)?;
    stage.converged().await?;
    let dead = format!("--cluster-id={}", stage.cluster_id().await?);
    let clean_up = ["cleanup", "--yes", &dead, super::cleanup::NO_CONTEXT];
    stage.command(&clean_up).await?.expect_code(1)?;
    stage.converged().await?;
    super::remove_nodes(stage).await?;
    stage.command(&clean_up).await?.expect_code(0)?;
    ensure!(
        stage.cloud.routes() == Some(Vec::new()),
        "routes are left: {:?}",
        stage.cloud.routes()
    );
    ensure!(stage.cloud.foreign().await? == foreign, "another cluster's route was touched");
    Ok(())
}
