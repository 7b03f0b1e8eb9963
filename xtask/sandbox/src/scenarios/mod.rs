//! End-to-end scenarios that hold for every provider.
//!
//! Each needs a stage with no Nodes or Services and leaves it so, which lets one test run several:
//!
//! ```no_run
//! # use sandbox::{Simulator, Stage, scenarios};
//! # async fn test<MyCloud: Simulator>() -> anyhow::Result<()> {
//! let stage = Stage::<MyCloud>::start("target/debug/ccm-mycloud").await?;
//! scenarios::check(&stage).await?;
//! scenarios::plan(&stage).await
//! # }
//! ```

mod addresses;
mod cleanup;
mod commands;
mod hand_over;
mod internal;
mod life_cycle;
mod limits;
mod options;
mod outages;
mod ownership;
mod pause;
mod preflight;
mod refusals;
mod reload;
mod restores;
mod routes;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

pub use addresses::{named_addresses, one_name};
pub use cleanup::{cleanup, cleanup_preview, proof_of_death};
pub use commands::{check, instances, plan};
pub use hand_over::{
    clusters, hand_over_from_a_dead_cluster, hand_over_to_another_name, two_addresses_of_one_name,
};
pub use internal::{Addresses, internal};
pub use life_cycle::{condition, life_cycle, life_cycle_under_chart, only_node, silent_restart};
pub use limits::{endless_answers, endless_paging, huge_config};
pub use options::options;
pub use outages::{lost_responses, server_restart};
pub use ownership::kept_address_of_another_cluster;
pub use pause::pause_and_drift;
pub use preflight::{preflight, typos};
pub use refusals::refusals;
pub use reload::credential_reload;
pub use restores::{copied_services, lasting_id, restore_after_hand_over};
pub use routes::routes;

use crate::objects::{self, name};
use crate::{Controller, NODES, Stage, each};

/// Everything that an operator does after the first day.
pub async fn day_two(stage: &Stage) -> Result<()> {
    preflight(stage).await?;
    typos(stage).await?;
    pause_and_drift(stage).await?;
    named_addresses(stage).await?;
    cleanup(stage).await
}

/// No Node and no cloud resource goes without proof. The cluster has another ID afterwards.
pub async fn proof_before_a_loss(stage: &Stage) -> Result<()> {
    only_node(stage).await?;
    cleanup_preview(stage).await?;
    proof_of_death(stage).await
}

/// A patch that sets or, with null, removes annotations.
pub fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

/// Waits until a Service's condition has this reason, and returns its message.
async fn reason_becomes(stage: &Stage, service: &str, reason: &str) -> Result<String> {
    let has_it = |it: &Value| objects::condition(it, "LoadBalancerReady")["reason"] == reason;
    let service =
        stage.cluster.wait_service(service, &format!("has the reason {reason}"), has_it).await?;
    Ok(objects::text(&objects::condition(&service, "LoadBalancerReady")["message"]).to_owned())
}

/// A patch that moves a Service's one port, to a number that no sample Service has.
pub fn moved_port(service: &Value) -> Value {
    let mut port = service["spec"]["ports"][0].clone();
    port["port"] = (port["port"].as_u64().unwrap_or_default() ^ 0x4000).into();
    json!({"spec": {"ports": [port]}})
}

/// Joins `nodes`, creates `services`, and waits until a running controller has dealt with all.
async fn populate(stage: &Stage, nodes: &[&str], services: &[&str]) -> Result<()> {
    each(nodes, |node| stage.join(node)).await?;
    each(nodes, |node| stage.cluster.initialized(node)).await?;
    each(services, |service| stage.add_service(service, Value::Null)).await?;
    each(services, |service| ready(stage, service)).await?;
    stage.converged().await
}

/// Waits until a Service's condition says that it is ready, at the addresses that it has now.
async fn ready(stage: &Stage, service: &str) -> Result<Value> {
    stage.cluster.wait_service(service, "is LoadBalancerReady", is_ready).await
}

fn is_ready(service: &Value) -> bool {
    let (condition, ingress) =
        (objects::condition(service, "LoadBalancerReady"), objects::ingress(service));
    let named: Vec<_> = objects::text(&condition["message"]).split([' ', ',', ';']).collect();
    condition["status"] == "True"
        && !ingress.is_empty()
        && ingress.iter().all(|it| named.contains(it))
}

/// Has the controller remove every load balancer, and checks that it leaked and disclosed nothing.
async fn tear_down(stage: &Stage, controller: Controller) -> Result<()> {
    let services = stage.cluster.load_balancer_services().await?;
    each(&services, |service| stage.cluster.remove_service(name(service))).await?;
    let (balancers, leftovers) =
        (stage.cloud.balancers(&services).await?, stage.cloud.leftovers().await?);
    ensure!(
        balancers.is_empty() && leftovers.is_empty(),
        "left in the cloud: {balancers:?} {leftovers:?}"
    );
    let events = stage.cluster.get("/api/v1/events").await?;
    stage.expect_no_secret("the log or an event", &format!("{}{events}", controller.log()))?;
    controller.stop().await?;
    remove_nodes(stage).await
}

async fn remove_nodes(stage: &Stage) -> Result<()> {
    for node in stage.cluster.list(NODES).await? {
        stage.cluster.delete_node(name(&node)).await?;
        stage.cloud.remove_machine(name(&node)).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_about_another_address_is_not_readiness() {
        let condition = json!({"type": "LoadBalancerReady", "status": "True", "message": "It is at 192.0.2.10"});
        let at = |ingress| {
            is_ready(
                &json!({"status": {"conditions": [condition], "loadBalancer": {"ingress": ingress}}}),
            )
        };
        assert!(at(json!([{"ip": "192.0.2.10"}])));
        assert!(!at(json!([{"ip": "192.0.2.1"}])) && !at(json!([])));
    }
}
