//! A change by hand is repaired with a Warning, unless the Service is paused.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{annotated, populate, ready, reason_becomes, tear_down};
use crate::objects::PAUSED;
use crate::{SERVICES, Stage};

/// Two drift checks.
const A_WHILE: Duration = Duration::from_secs(2);

/// Nothing of a paused Service is written, not even its deletion.
pub async fn pause_and_drift(stage: &Stage) -> Result<()> {
    let (cluster, controller) =
        (&stage.cluster, stage.run(&["--leader-elect=false", "--drift-check-period=1s"])?);
    populate(stage, &["worker-a", "worker-b"], &["held"]).await?;
    stage.planned_nothing().await?;
    let (balancer, pause) =
        (stage.balancer("held").await?, |value: Value| annotated(json!({PAUSED: value})));
    if stage.cloud.tamper(&balancer.name).await? {
        let warning = cluster.wait_event("held", PAUSED).await?;
        ensure!(warning.kind == "Warning" && warning.message.contains("The repair"), "{warning:?}");
        stage.planned_nothing().await?;
    }
    ready(stage, "held").await?;

    cluster.patch_service("held", &pause("true".into())).await?;
    reason_becomes(stage, "held", "Paused").await?;
    stage.clear_counts()?;
    let is_changed = stage.cloud.tamper(&balancer.name).await?;
    let plan = stage.command(&["plan"]).await?.expect_code(0)?.stdout;
    ensure!(plan.contains(PAUSED) && plan.contains("waits: ") == is_changed, "{plan}");
    cluster.delete(&format!("{SERVICES}/held")).await?;
    tokio::time::sleep(A_WHILE).await;
    let (message, writes) =
        (reason_becomes(stage, "held", "Paused").await?, stage.cloud.traffic().writes());
    ensure!(message.contains("its deletion waits") && writes.is_empty(), "{message}: {writes:?}");

    cluster.patch_service("held", &pause(Value::Null)).await?;
    cluster.wait_gone(&format!("{SERVICES}/held")).await?;
    tear_down(stage, controller).await
}
