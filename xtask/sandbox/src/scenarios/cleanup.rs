//! `cleanup`, for a cluster that lives and for one that is gone.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{populate, remove_nodes};
use crate::objects::items;
use crate::{Fault, SERVICES, Stage, until};

/// Orphans are listed, counted and deleted; nothing else is touched.
pub async fn cleanup(stage: &Stage) -> Result<()> {
    let controller = stage.run(&["--leader-elect=false"])?;
    populate(stage, &["worker"], &["abandoned", "alive"]).await?;
    stage.cloud.add_foreign().await?;
    let foreign = stage.cloud.foreign().await?;
    stage.planned_nothing().await?;
    controller.stop().await?;
    force_away(stage, "abandoned").await?;

    // A cloud with no API holds nothing for a Service but what the Service itself says.
    if stage.cloud.abilities().credentials {
        let controller = stage.run(&["--leader-elect=false", "--drift-check-period=1s"])?;
        let report = stage.command(&["cleanup", "-o", "json"]).await?.expect_code(2)?.json()?;
        ensure!(
            items(&report["items"])
                .iter()
                .any(|it| it["state"] == "orphan" && it["service"] != "default/alive"),
            "{report}"
        );
        controller.metric_reaches("ccm_orphans", r#"kind="marked""#, 1).await?;
        controller.stop().await?;
        ensure!(stage.balancers().await?.len() == 2, "an orphan went without --yes");

        let mut writes = 0;
        stage.cloud.traffic().inject(move |call| {
            writes += usize::from(call.is_write());
            call.is_write().then_some(if writes == 1 {
                Fault::LostAnswer
            } else {
                Fault::Disconnect
            })
        });
        stage.command(&["cleanup", "--yes"]).await?;
        stage.cloud.traffic().heal();
        stage.command(&["cleanup", "--yes"]).await?.expect_code(0)?;
    }
    stage.command(&["cleanup"]).await?.expect_code(0)?;
    is_left_with(stage, 1).await?;
    stage.converged().await?;

    let id = format!("--cluster-id={}", stage.cluster_id().await?);
    let refusal = stage.command(&["cleanup", "--yes", &id]).await?.expect_code(1)?.text();
    ensure!(refusal.contains("is alive"), "{refusal}");
    force_away(stage, "alive").await?;
    stage.command(&["cleanup", "--yes", &id, "--kubeconfig=/nonexistent"]).await?.expect_code(0)?;
    is_left_with(stage, 0).await?;
    ensure!(stage.cloud.foreign().await? == foreign, "foreign resources were touched");
    remove_nodes(stage).await
}

/// Deletes a Service as an impatient operator does, behind the controller's back.
async fn force_away(stage: &Stage, service: &str) -> Result<()> {
    stage.cluster.patch_service(service, &json!({"metadata": {"finalizers": null}})).await?;
    stage.cluster.delete(&format!("{SERVICES}/{service}")).await
}

async fn is_left_with(stage: &Stage, count: usize) -> Result<()> {
    until("the orphans are gone", || async {
        let (balancers, rest) = (stage.balancers().await?, stage.cloud.leftovers().await?);
        ensure!(
            balancers.len() == count && rest.is_empty(),
            "the cloud holds {balancers:?} and {rest:?}"
        );
        Ok(true)
    })
    .await
}
