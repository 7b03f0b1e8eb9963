//! A refusal holds back only what is refused.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{annotated, populate, ready, reason_becomes, tear_down};
use crate::objects::{self, KEEP_ADDRESS, merged};
use crate::{Balancer, Naming, Stage, until};

const MISSPELT_RANGES: &str = "ccm.k8s.rs/source-ranges";
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const OFFICE: &str = "192.0.2.0/24";

/// A served Service gains something that is refused, and its load balancer still follows the Nodes.
/// With no eligible Node, a port still closes and the source ranges still narrow.
pub async fn refusals(stage: &Stage) -> Result<()> {
    let flags = ["--leader-elect=false", "--address-change-delay=2s"];
    let (cluster, controller) = (&stage.cluster, stage.run(&flags)?);
    let node = |number: usize| format!("generation-{number}");
    populate(stage, &[&node(0)], &["web"]).await?;
    let (first, served) = (first_port(stage).await?, stage.balancer("web").await?);
    let second = |protocol| second_port(&first, protocol);

    // Each patch, with a word that the refusal must have.
    let mut cases = vec![(annotated(json!({"ccm.k8s.rs/max-members": "ten"})), "max-members")];
    if stage.cloud.naming() != Naming::None {
        cases.push((annotated(json!({KEEP_ADDRESS: "yes please"})), "keep-address"));
    }
    if served.members.is_some() {
        cases.push((json!({"spec": {"ports": [first, second("SCTP")]}}), "SCTP"));
        // The API server rejects ranges that it cannot read, but not a misspelt key for them.
        let new_port = json!({"spec": {"ports": [first, second("TCP")]}});
        cases.push((merged(annotated(json!({MISSPELT_RANGES: OFFICE})), new_port), "is unknown"));
    }
    for (number, (patch, word)) in cases.iter().enumerate() {
        cluster.patch_service("web", patch).await?;
        let refusal = reason_becomes(stage, "web", "InvalidConfiguration").await?;
        ensure!(refusal.contains(word), "the refusal does not name {word}: {refusal}");
        let held_back = format!("held back: port {}", second("TCP")["port"]);
        ensure!(*word != "is unknown" || refusal.contains(&held_back), "no port in: {refusal}");

        let successor = node(number + 1);
        stage.join(&successor).await?;
        cluster.initialized(&successor).await?;
        cluster.delete_node(&node(number)).await?;
        let members = BTreeSet::from([successor]);
        balancer_becomes(stage, &format!("it follows the Nodes despite {word}"), |it| {
            it.members.as_ref().is_none_or(|it| *it == members) && it.ports == served.ports
        })
        .await?;
        reason_becomes(stage, "web", "InvalidConfiguration").await?;

        let keys = patch["metadata"]["annotations"].as_object().into_iter().flatten();
        let mut undo = annotated(keys.map(|(key, _)| (key.as_str(), Value::Null)).collect());
        undo["spec"] = json!({"ports": [first]});
        cluster.patch_service("web", &undo).await?;
        ready(stage, "web").await?;
        stage.converged().await?;
    }
    if served.members.is_some() {
        refused_copy_gives_up_the_status(stage).await?;
        closes_with_no_node(stage, &node(cases.len()), &first).await?;
    }
    stage.planned_nothing().await?;
    tear_down(stage, controller).await?;
    for number in 0..cases.len() {
        stage.cloud.remove_machine(&node(number)).await?;
    }
    Ok(())
}

async fn refused_copy_gives_up_the_status(stage: &Stage) -> Result<()> {
    let (cluster, original) = (&stage.cluster, stage.cluster.service("web").await?);
    let ports =
        json!([{"name": "a", "port": 7001}, {"name": "b", "port": 7002, "protocol": "SCTP"}]);
    stage.add_service("copy", json!({"spec": {"ports": ports}})).await?;
    reason_becomes(stage, "copy", "InvalidConfiguration").await?;
    let status = json!({"status": {"loadBalancer": original["status"]["loadBalancer"]}});
    cluster.patch(&format!("{}/copy/status", crate::SERVICES), &status).await?;
    cluster.wait_service("copy", "has no address", |it| objects::ingress(it).is_empty()).await?;
    cluster.remove_service("copy").await
}

async fn closes_with_no_node(stage: &Stage, node: &str, first: &Value) -> Result<()> {
    let (cluster, one_port) = (&stage.cluster, stage.balancer("web").await?.ports);
    let two_ports = json!({"spec": {"ports": [first, second_port(first, "TCP")]}});
    cluster.patch_service("web", &two_ports).await?;
    stage.converged().await?;
    let exclusion = |value: Value| json!({"metadata": {"labels": {EXCLUDED: value}}});
    cluster.patch_node(node, &exclusion("true".into())).await?;
    cluster.wait_event("web", "UnAvailableLoadBalancer").await?;

    let ranges = Vec::from_iter(stage.cloud.abilities().source_ranges.then_some(OFFICE));
    let narrowed = json!({"spec": {"ports": [first], "loadBalancerSourceRanges": ranges}});
    let allowed = objects::source_ranges(&cluster.patch_service("web", &narrowed).await?);
    balancer_becomes(stage, "the port closes and the ranges narrow", |it| {
        it.ports == one_port && it.sources.as_ref().is_none_or(|it| it.is_subset(&allowed))
    })
    .await?;
    cluster.patch_node(node, &exclusion(Value::Null)).await?;
    stage.converged().await
}

async fn first_port(stage: &Stage) -> Result<Value> {
    Ok(stage.cluster.service("web").await?["spec"]["ports"][0].clone())
}

/// Its number is one that no sample Service has.
fn second_port(first: &Value, protocol: &str) -> Value {
    let number = first["port"].as_u64().unwrap_or_default() ^ 0x4000;
    json!({"name": "second", "port": number, "protocol": protocol})
}

async fn balancer_becomes(
    stage: &Stage,
    what: &str,
    holds: impl Fn(&Balancer) -> bool,
) -> Result<()> {
    until(what, || async {
        let balancer = stage.balancer("web").await?;
        ensure!(holds(&balancer), "{balancer:?}");
        Ok(true)
    })
    .await
}
