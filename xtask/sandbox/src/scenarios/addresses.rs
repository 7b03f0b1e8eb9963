//! Named addresses: kept, shared, out of other namespaces' reach, and handed to another cluster.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{annotated, populate, ready, reason_becomes, tear_down};
use crate::objects::{self, ADDRESS_NAME, KEEP_ADDRESS, items, merged};
use crate::{Effect, Fault, Naming, Stage, until};

pub(super) const OTHER_CLUSTER: &str = "07e40000-0000-4000-8000-000000000001";

/// Each thing that can be done with a name or, on a cloud that has none, the refusal.
pub async fn named_addresses(stage: &Stage) -> Result<()> {
    let (cluster, controller) = (&stage.cluster, stage.run(&["--leader-elect=false"])?);
    populate(stage, &["worker"], &["web"]).await?;
    if stage.cloud.naming() == Naming::None {
        stage.add_service("named", annotated(json!({ADDRESS_NAME: "shop"}))).await?;
        let refusal = reason_becomes(stage, "named", "InvalidConfiguration").await?;
        ensure!(
            refusal.contains("can neither name nor keep") && stage.balancers().await?.len() == 1,
            "{refusal}"
        );
        return tear_down(stage, controller).await;
    }
    let address = cluster.served("web").await?;
    cluster.patch_service("web", &annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    listed_as(stage, &[], "default/web", "in-use").await?;
    stage.planned_nothing().await?;
    ensure!(cluster.served("web").await? == address, "keeping the address changed it");
    cluster.remove_service("web").await?;
    listed_as(stage, &[], "default/web", "kept").await?;
    stage.command(&["cleanup", "--yes"]).await?.expect_code(0)?;
    controller.stop().await?;

    hand_over_and_back(stage).await?;
    let controller = stage.run(&["--leader-elect=false"])?;
    other_namespace(stage, &address).await?;
    // The first listing of each kind misses the kept address.
    let mut seen = std::collections::HashSet::new();
    stage.cloud.traffic().inject(move |call| {
        (call.effect == Effect::List && seen.insert(call.operation.clone()))
            .then_some(Fault::EmptyListing)
    });
    stage.add_service("heir", annotated(json!({ADDRESS_NAME: "web"}))).await?;
    ensure!(cluster.served("heir").await? == address, "the kept address did not come back");
    stage.cloud.traffic().heal();
    let refusal = stage.command(&["cleanup", "--yes", "default/web"]).await?.expect_code(1)?.text();
    ensure!(refusal.contains("is in use"), "{refusal}");
    cluster.remove_service("heir").await?;
    ensure!(
        stage.holds(&address).await?,
        "a Service that never asked to keep the address released it"
    );
    stage.command(&["cleanup", "--yes", "default/web"]).await?.expect_code(0)?;
    released(stage, &address).await?;

    sharing(stage).await?;
    tear_down(stage, controller).await
}

/// Two Services that come 0.2 s apart with one new name get one address, although the later one
/// comes first in the alphabet. It needs a cloud that has named addresses.
pub async fn one_name(stage: &Stage) -> Result<()> {
    let (cluster, controller) = (&stage.cluster, stage.run(&["--leader-elect=false"])?);
    populate(stage, &["worker"], &[]).await?;
    let job_time = stage.cloud.set_job_time(Duration::from_millis(500));
    stage.add_service("web", on_port(80)).await?;
    tokio::time::sleep(Duration::from_millis(200)).await;
    stage.add_service("api", on_port(443)).await?;
    let address = cluster.served("web").await?;
    if stage.cloud.naming() == Naming::Shared {
        ensure!(cluster.served("api").await? == address, "one name has two addresses");
        stage.converged().await?;
    } else {
        reason_becomes(stage, "api", "PortConflict").await?;
    }
    stage.cloud.set_job_time(job_time.unwrap_or_default());
    let unused = stage.cloud.leftovers().await?;
    ensure!(unused.is_empty(), "the name got a second address: {unused:?}");
    tear_down(stage, controller).await
}

async fn listed_as(stage: &Stage, flags: &[&str], name: &str, state: &str) -> Result<()> {
    until(&format!("`cleanup` lists {name} as {state}"), || async {
        let report = stage
            .command(&[&["cleanup", "-o", "json"], flags].concat())
            .await?
            .expect_code(0)?
            .json()?;
        ensure!(
            items(&report["items"]).iter().any(|it| it["name"] == name && it["state"] == state),
            "{report}"
        );
        Ok(true)
    })
    .await
}

async fn released(stage: &Stage, address: &str) -> Result<()> {
    until("the address is released", || async { Ok(!stage.holds(address).await?) }).await
}

async fn hand_over_and_back(stage: &Stage) -> Result<()> {
    let there = stage.command(&["hand-over", "default/web", OTHER_CLUSTER]).await?;
    // With no cloud, there is nowhere to write it that both clusters can read.
    if !stage.cloud.abilities().credentials {
        let refusal = there.expect_code(1)?.text();
        ensure!(refusal.contains("with the other cluster's context"), "{refusal}");
        return Ok(());
    }
    there.expect_code(0)?;
    let ours = stage.command(&["cleanup"]).await?.expect_code(0)?.stdout;
    ensure!(!ours.contains("default/web"), "{ours}");
    let as_other = format!("--cluster-id={OTHER_CLUSTER}");
    listed_as(stage, &[&as_other], "default/web", "kept").await?;
    let back = ["hand-over", "default/web", &stage.cluster_id().await?, &as_other];
    stage.command(&back).await?.expect_code(0).map(drop)
}

/// Neither the name nor the number gets a Service the address of another namespace.
async fn other_namespace(stage: &Stage, address: &str) -> Result<()> {
    let elsewhere = |patch| merged(json!({"metadata": {"namespace": "kube-public"}}), patch);
    stage.add_service("by-name", elsewhere(annotated(json!({ADDRESS_NAME: "web"})))).await?;
    let by_number = json!({"spec": {"loadBalancerIP": address}});
    stage.add_service("by-number", elsewhere(by_number)).await?;
    for name in ["kube-public/by-name", "kube-public/by-number"] {
        let is_decided = |it: &Value| {
            let reason = &objects::condition(it, "LoadBalancerReady")["reason"];
            reason == "Ready" || reason == "InvalidConfiguration"
        };
        let service = stage.cluster.wait_service(name, "is served or refused", is_decided).await?;
        ensure!(!objects::ingress(&service).contains(&address), "{name} took {address}");
        stage.cluster.remove_service(name).await?;
    }
    Ok(())
}

/// A patch for a Service that names the address `shop`.
fn on_port(port: u16) -> Value {
    merged(annotated(json!({ADDRESS_NAME: "shop"})), json!({"spec": {"ports": [{"port": port}]}}))
}

async fn sharing(stage: &Stage) -> Result<()> {
    stage.add_service("shop-a", on_port(80)).await?;
    stage.add_service("shop-b", on_port(443)).await?;
    let address = stage.cluster.served("shop-a").await?;
    if stage.cloud.naming() == Naming::Shared {
        ensure!(stage.cluster.served("shop-b").await? == address, "one name has two addresses");
        stage.add_service("shop-c", on_port(443)).await?;
        reason_becomes(stage, "shop-c", "PortConflict").await?;
        stage.cluster.remove_service("shop-c").await?;
        stage.converged().await?;
    } else {
        let refusal = reason_becomes(stage, "shop-b", "PortConflict").await?;
        ensure!(refusal.contains("one load balancer only; choose another address"), "{refusal}");
    }
    stage.cluster.remove_service("shop-a").await?;
    let heir = ready(stage, "shop-b").await?;
    ensure!(objects::ingress(&heir) == [&address], "the address went with the first Service");
    stage.converged().await?;
    stage.cluster.remove_service("shop-b").await?;
    released(stage, &address).await
}
