//! The flags, label and annotation by which an operator narrows or widens what the controller does.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{ready, tear_down};
use crate::objects::{self, has_taint, is_initialized, merged};
use crate::{Stage, until};

const ZONE: &str = "topology.kubernetes.io/zone";
const BETA_ZONE: &str = "failure-domain.beta.kubernetes.io/zone";
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// Beside another controller, only Services of our class are served. A selector chooses members,
/// an unmanaged Node is left alone, labels are refreshed, and a stopped machine's Node is
/// marked out of service.
pub async fn options(stage: &Stage) -> Result<()> {
    let cluster = &stage.cluster;
    let guest = stage.cloud.add_machine("option-guest").await?;
    let labels = json!({"ccm.k8s.rs/unmanaged": "true", "role": "edge"});
    let unmanaged = merged(stage.cloud.node(&guest), json!({"metadata": {"labels": labels}}));
    let unmanaged = cluster.add_node(&unmanaged).await?;
    let classless = stage.add_service("classless", json!({})).await?;
    let controller = stage.run(&[
        "--load-balancer-class=example.com/ours",
        "--ignore-classless-services",
        "--refresh-node-labels",
        "--taint-out-of-service",
        "--node-status-update-frequency=1s",
        "--node-monitor-period=500ms",
    ])?;
    for name in ["option-edge", "option-inner"] {
        stage.join(name).await?;
        cluster.initialized(name).await?;
    }
    cluster.patch_node("option-edge", &json!({"metadata": {"labels": {"role": "edge"}}})).await?;

    let picky = json!({
        "metadata": {"annotations": {"ccm.k8s.rs/node-selector": "role=edge"}},
        "spec": {"loadBalancerClass": "example.com/ours"},
    });
    stage.add_service("picky", picky).await?;
    ready(stage, "picky").await?;
    until("only the chosen Node is a member", || async {
        let members = stage.balancer("picky").await?.members;
        ensure!(members.iter().all(|members| members.iter().eq(["option-edge"])), "{members:?}");
        Ok(true)
    })
    .await?;

    let has_zone = |node: &Value| node["metadata"]["labels"][ZONE].is_string();
    if !has_zone(&cluster.initialized("option-edge").await?) {
        // With no cloud to ask, a machine has a zone only once a move has put it in the inventory.
        stage.cloud.readdress_machine("option-edge").await?;
    }
    let edge = cluster.wait_node("option-edge", "has a zone", has_zone).await?;
    let zone = &edge["metadata"]["labels"][ZONE];
    let stale = json!({"metadata": {"labels": {ZONE: "stale", BETA_ZONE: "stale"}}});
    cluster.patch_node("option-edge", &stale).await?;
    cluster
        .wait_node("option-edge", "has its zone again", |node| {
            node["metadata"]["labels"][ZONE] == *zone
        })
        .await?;

    if stage.cloud.abilities().power_states {
        cluster.set_ready("option-inner", false).await?;
        for is_running in [false, true] {
            stage.cloud.set_running("option-inner", is_running).await?;
            let follows = |node: &_| has_taint(node, OUT_OF_SERVICE) != is_running;
            cluster
                .wait_node("option-inner", "is out of service only while stopped", follows)
                .await?;
        }
    }

    let node =
        cluster.node(objects::name(&unmanaged)).await?.context("the unmanaged Node is gone")?;
    ensure!(node == unmanaged && !is_initialized(&node), "the unmanaged Node became {node}");
    let service = cluster.service("classless").await?;
    ensure!(service == classless, "the classless Service became {service}");
    tear_down(stage, controller).await
}
