//! Responses that are lost, and a server that dies in the middle of its jobs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{moved_port, populate, tear_down};
use crate::{Fault, Moment, PATIENCE, SERVICES, Stage, each, until_ok_within};

/// The controller backs off while the server is away, for at most five minutes.
const RECOVERY: Duration = Duration::from_secs(420);

/// The first write of each kind takes effect, and its response never arrives. Nothing is made twice.
pub async fn lost_responses(stage: &Stage) -> Result<()> {
    let (controller, mut seen) = (stage.run(&["--leader-elect=false"])?, BTreeSet::new());
    stage.cloud.traffic().inject(move |call| {
        (call.is_write() && seen.insert(call.operation.clone())).then_some(Fault::LostAnswer)
    });
    populate(stage, &["lossy-1"], &["edited", "deleted"]).await?;
    change_everything(stage, "lossy-2").await?;
    recovered(stage).await?;
    tear_down(stage, controller).await?;
    stage.cloud.traffic().heal();
    Ok(())
}

/// `restart` kills the server and starts it again, once it has accepted so many `writes` of a wave
/// of changes. Every load balancer then comes right at its address, and nothing leaks.
pub async fn server_restart(
    stage: &Stage,
    writes: u32,
    restart: impl Future<Output = Result<()>>,
) -> Result<()> {
    let controller = stage.run(&["--leader-elect=false"])?;
    populate(stage, &["outage-1"], &["edited", "deleted"]).await?;
    let address = stage.cluster.served("edited").await?;
    let accepted = Arc::new(Semaphore::new(0));
    let counter = accepted.clone();
    stage.cloud.traffic().around_writes(move |moment, _| {
        counter.add_permits(usize::from(moment == Moment::After));
        None
    });
    change_everything(stage, "outage-2").await?;
    let enough = tokio::time::timeout(PATIENCE, accepted.acquire_many(writes)).await;
    enough.with_context(|| format!("the changes took fewer than {writes} writes"))??.forget();
    restart.await?;
    stage.cloud.traffic().heal();
    recovered(stage).await?;
    ensure!(stage.cluster.served("edited").await? == address, "the address is no longer {address}");
    tear_down(stage, controller).await
}

/// Edits and deletes a Service, creates two, and joins a Node, all at once.
async fn change_everything(stage: &Stage, node: &str) -> Result<()> {
    let (cluster, machine) = (&stage.cluster, stage.cloud.add_machine(node).await?);
    let mut edit = moved_port(&cluster.service("edited").await?);
    if stage.cloud.abilities().source_ranges {
        edit["spec"]["loadBalancerSourceRanges"] = json!(["192.0.2.0/24"]);
    }
    cluster.add_node(&stage.cloud.node(&machine)).await?;
    cluster.patch_service("edited", &edit).await?;
    cluster.delete(&format!("{SERVICES}/deleted")).await?;
    each(["new-1", "new-2"], |name| stage.add_service(name, Value::Null)).await.map(drop)
}

async fn recovered(stage: &Stage) -> Result<()> {
    until_ok_within(RECOVERY, "the controller has recovered", || async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let wrong = stage.mismatches().await?;
        ensure!(wrong.is_empty(), "{}", wrong.join("\n"));
        stage.command(&["plan"]).await?.expect_code(0).map(drop)
    })
    .await
}
