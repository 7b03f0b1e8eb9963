//! Nodes and Services from creation to deletion, and the restarts in between.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{moved_port, populate, ready, tear_down};
use crate::objects::{self, SHUTDOWN, addresses, has_finalizer, has_taint, ingress, items, text};
use crate::{Controller, Invocation, Stage, programs, until, yaml_documents};

/// Under the Go manifest's RBAC and flags: Nodes are initialised, stopped and deleted, and a load
/// balancer is made, follows the Nodes and its Service, and is removed.
pub async fn life_cycle(stage: &Stage) -> Result<()> {
    live_through(stage, &[]).await
}

/// [`life_cycle`] with the chart's rendered RBAC in place of the Go manifest's, from now on. The
/// controller must never be refused anything, and `check` must agree.
pub async fn life_cycle_under_chart(stage: &mut Stage) -> Result<()> {
    let chart = programs::workspace().join("charts").join(stage.cloud.name());
    let (chart, values) = (chart.to_string_lossy(), chart.join("ci/minimal-values.yaml"));
    let helm = Invocation::new(programs::find("helm").await?);
    let helm = helm.args(&[
        "template",
        "ccm",
        &chart,
        "--namespace=kube-system",
        "--values",
        &values.to_string_lossy(),
    ]);
    let manifest = helm.output().await?.expect_code(0)?.stdout;

    // Both may name the same account, which would then hold the rights of both.
    for binding in
        yaml_documents(&stage.cloud.rbac())?.iter().filter(|object| object["roleRef"].is_object())
    {
        stage.cluster.delete(&stage.cluster.path_of(binding).await?).await?;
    }
    stage.identity = stage.cluster.identity(&manifest).await?;

    // The chart grants its Lease by name.
    let objects = yaml_documents(&manifest)?;
    let deployment =
        objects.iter().find(|object| object["kind"] == "Deployment").context("no Deployment")?;
    let args =
        items(&deployment["spec"]["template"]["spec"]["containers"][0]["args"]).iter().map(text);
    let lease: Vec<_> = args.filter(|arg| arg.starts_with("--leader-elect-resource-")).collect();

    stage.command(&[&["check"], &lease[..]].concat()).await?.expect_code(0)?;
    stage.cluster.clear_requests()?;
    live_through(stage, &lease).await?;
    let account =
        format!("system:serviceaccount:{}:{}", stage.identity.namespace, stage.identity.name);
    let mut refused = stage.cluster.requests()?;
    refused.retain(|request| request.user == account && request.status == 403);
    ensure!(refused.is_empty(), "the chart's RBAC refuses {refused:?}");
    Ok(())
}

/// With no other machine to show that the cloud sees ours, a Node waits for `--mass-deletion-delay`.
pub async fn only_node(stage: &Stage) -> Result<()> {
    let flags = ["--leader-elect=false", "--node-monitor-period=1s"];
    let (cluster, controller) = (&stage.cluster, stage.run(&flags)?);
    populate(stage, &["only"], &[]).await?;
    // A machine of no Node proves nothing, but Rancher would refuse to judge with no host at all.
    stage.cloud.add_machine("bystander").await?;
    stage.cloud.remove_machine("only").await?;
    cluster.set_ready("only", false).await?;
    let removes = stage.cloud.abilities().removals;
    if removes {
        let event = cluster.wait_event("only", "DeletingNode").await?;
        ensure!(event.reason == "DeletingNodeHeld", "the only Node got {}", event.reason);
    }
    controller.stop().await?;
    ensure!(cluster.node("only").await?.is_some(), "the only Node was deleted at once");
    if removes {
        let controller = stage.run(&[&flags[..], &["--mass-deletion-delay=1s"]].concat())?;
        cluster.node_gone("only").await?;
        controller.stop().await?;
    } else {
        cluster.delete_node("only").await?;
    }
    stage.cloud.remove_machine("bystander").await
}

async fn live_through(stage: &Stage, flags: &[&str]) -> Result<()> {
    let cluster = &stage.cluster;
    let first = stage.join("life-1").await?;
    let controller = stage.run(&[&["--node-monitor-period=1s"], flags].concat())?;
    let node = cluster.initialized(&first.name).await?;
    ensure!(node["spec"]["providerID"] == first.provider_id, "{first:?} became {}", node["spec"]);
    ensure!(
        addresses(&node, "InternalIP") == [&first.address],
        "{first:?} became {}",
        node["status"]["addresses"]
    );

    populate(stage, &[], &["life"]).await?;
    let address = cluster.served("life").await?;
    ensure!(has_finalizer(&cluster.service("life").await?), "a served Service has no finalizer");
    populate(stage, &["life-2", "life-3"], &[]).await?;
    edit_service(stage, "life").await?;
    lose_machines(stage, "life-2", "life-3").await?;
    ensure!(cluster.served("life").await? == address, "the address is no longer {address}");

    let before = cluster.patch_service("life", &json!({"spec": {"type": "ClusterIP"}})).await?;
    cluster
        .wait_service("life", "is let go", |service| {
            !has_finalizer(service) && ingress(service).is_empty()
        })
        .await?;
    let left = stage.cloud.balancers(&[before]).await?;
    ensure!(left.is_empty(), "a ClusterIP Service left {left:?}");
    cluster.patch_service("life", &json!({"spec": {"type": "LoadBalancer"}})).await?;
    stage.converged().await?;
    tear_down(stage, controller).await
}

async fn edit_service(stage: &Stage, name: &str) -> Result<()> {
    let mut patches = vec![moved_port(&stage.cluster.service(name).await?)];
    if stage.cloud.abilities().source_ranges {
        let ranges =
            [json!(["192.0.2.0/24"]), json!(["198.51.100.0/24", "203.0.113.0/24"]), Value::Null];
        patches.extend(ranges.map(|ranges| json!({"spec": {"loadBalancerSourceRanges": ranges}})));
    }
    for patch in patches {
        stage.cluster.patch_service(name, &patch).await?;
        stage.converged().await.with_context(|| format!("after the patch {patch}"))?;
    }
    Ok(())
}

async fn lose_machines(stage: &Stage, stopped: &str, destroyed: &str) -> Result<()> {
    let (cluster, abilities) = (&stage.cluster, stage.cloud.abilities());
    cluster.set_ready(stopped, false).await?;
    if abilities.power_states {
        stage.cloud.set_running(stopped, false).await?;
        cluster
            .wait_node(stopped, "has the shutdown taint", |node| has_taint(node, SHUTDOWN))
            .await?;
    }
    stage.cloud.remove_machine(destroyed).await?;
    if abilities.removals {
        cluster.set_ready(destroyed, false).await?;
        cluster.node_gone(destroyed).await?;
    } else {
        cluster.delete_node(destroyed).await?;
    }
    if abilities.power_states {
        stage.cloud.set_running(stopped, true).await?;
    }
    cluster.wait_node(stopped, "has no shutdown taint", |node| !has_taint(node, SHUTDOWN)).await?;
    cluster.set_ready(stopped, true).await?;
    stage.converged().await
}

/// A restart, heartbeats and a standby's takeover write nothing, on either side.
pub async fn silent_restart(stage: &Stage) -> Result<()> {
    let (nodes, services) = (["quiet-1", "quiet-2"], ["quiet-a", "quiet-b"]);
    let first = stage.run(&[])?;
    populate(stage, &nodes, &services).await?;
    stage.planned_nothing().await?;
    first.stop().await?;

    stage.clear_counts()?;
    let election = [
        "--leader-elect=true",
        "--leader-elect-retry-period=250ms",
        "--authorization-always-allow-paths=/healthz",
    ];
    let leader = stage.run(&election)?;
    has_looked_at(&leader, services.len()).await?;
    let standby = stage.run(&election)?;
    for node in nodes {
        stage.cluster.heartbeat(node).await?;
    }
    until("the standby is up", || async { Ok(standby.get("/healthz", None).await?.0 == 200) })
        .await?;
    ensure!(!standby.is_leader().await?, "two replicas lead");
    leader.stop().await?;
    has_looked_at(&standby, services.len()).await?;
    // Stopping drains the work and the events, so any write has happened by then.
    standby.stop().await?;
    stage.expect_no_writes()?;
    tear_down(stage, stage.run(&[])?).await
}

async fn has_looked_at(controller: &Controller, services: usize) -> Result<()> {
    controller.metric_reaches("ccm_reconcile_total", r#"controller="service"#, services).await
}

/// `LoadBalancerReady` turns true, gives the reason when the Service cannot be served, and leaves
/// others' conditions and the address alone.
pub async fn condition(stage: &Stage) -> Result<()> {
    const SELECTOR: &str = "ccm.k8s.rs/node-selector";
    let cluster = &stage.cluster;
    let theirs = json!({
        "type": "example.com/Audited", "status": "True", "reason": "Passed", "message": "",
        "lastTransitionTime": "2024-01-01T00:00:00Z",
    });
    stage.add_service("shown", Value::Null).await?;
    cluster
        .patch(
            &format!("{}/shown/status", crate::SERVICES),
            &json!({"status": {"conditions": [theirs]}}),
        )
        .await?;
    stage.join("shown-1").await?;
    let controller = stage.run(&[])?;
    let served = ready(stage, "shown").await?;
    ensure!(!ingress(&served).is_empty(), "ready with no address");

    cluster
        .patch_service("shown", &json!({"metadata": {"annotations": {SELECTOR: "zone in ("}}}))
        .await?;
    let names_the_cause = |service: &Value| {
        let condition = objects::condition(service, "LoadBalancerReady");
        condition["status"] == "False" && text(&condition["message"]).contains(SELECTOR)
    };
    let broken = cluster.wait_service("shown", "says what is wrong", names_the_cause).await?;
    ensure!(ingress(&broken) == ingress(&served), "a bad annotation changed the address");
    ensure!(
        cluster.wait_event("shown", SELECTOR).await?.kind == "Warning",
        "the event is no Warning"
    );
    // The API server refuses events in a namespace that is being deleted.
    controller.logged("SyncLoadBalancerFailed").await?;

    cluster.patch_service("shown", &json!({"metadata": {"annotations": {SELECTOR: null}}})).await?;
    let mended = ready(stage, "shown").await?;
    ensure!(
        *objects::condition(&mended, "example.com/Audited") == theirs,
        "conditions: {}",
        mended["status"]
    );
    tear_down(stage, controller).await
}
