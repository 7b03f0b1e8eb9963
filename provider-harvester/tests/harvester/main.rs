//! The real binary against a real API server and the Harvester simulator.

mod addresses;
mod bookings;
mod fail_closed;
mod identity;
mod nodes;
mod ownership;
mod sharing;
mod start_up;

use std::net::Ipv4Addr;

use anyhow::Result;
use sandbox::{ControlPlane, Stage, scenarios};
use sandbox_harvester::{BALANCERS, Harvester, Pool, Vm};
use serde_json::{Value, json};

const BINARY: &str = env!("CARGO_BIN_EXE_ccm-harvester");

const IPAM: &str = "cloudprovider.harvesterhci.io/ipam";
const NETWORK: &str = "cloudprovider.harvesterhci.io/network";
const CLUSTER_ID: &str = "ccm.k8s.rs/cluster-id";
const VIP: &str = "kube-vip.io/loadbalancerIPs";

/// A stage with exactly the Go chart's RBAC on both clusters, and a pool that starts at 192.0.2.10.
async fn bare_stage(pool_size: u32) -> Result<Stage<Harvester>> {
    let cluster = ControlPlane::start().await?;
    let harvester = Harvester::with_pools(&cluster, pools(pool_size)).await?;
    Stage::assemble(BINARY, cluster, harvester).await
}

/// As [`bare_stage`], with a VM: a Harvester that lists none proves nothing to be absent.
async fn go_stage(pool_size: u32) -> Result<Stage<Harvester>> {
    with_vm(bare_stage(pool_size).await?).await
}

async fn with_vm(stage: Stage<Harvester>) -> Result<Stage<Harvester>> {
    let vm = Vm { cluster: "neighbour".into(), ..Vm::new("neighbour-0", "192.0.2.250") };
    stage.cloud.add_vm(&vm).await.map(|_| stage)
}

/// As [`go_stage`], for a test that needs to steer Harvester's controller.
async fn simulated_stage(pool_size: u32) -> Result<Stage<Harvester>> {
    let cluster = ControlPlane::start().await?;
    let harvester = Harvester::simulated(&cluster, pools(pool_size)).await?;
    with_vm(Stage::assemble(BINARY, cluster, harvester).await?).await
}

fn pools(size: u32) -> Vec<Pool> {
    vec![Pool::global("pool", Ipv4Addr::new(192, 0, 2, 10), size)]
}

async fn cluster_id(stage: &Stage<Harvester>) -> Result<String> {
    Ok(sandbox::objects::uid(&stage.cluster.service("kubernetes").await?).to_owned())
}

fn marked(id: &str) -> Value {
    json!({"metadata": {"labels": {CLUSTER_ID: id}}})
}

async fn balancer_path(stage: &Stage<Harvester>, service: &str) -> Result<String> {
    Ok(format!("{BALANCERS}/{}", stage.balancer(service).await?.name))
}

/// Waits until a Service is served and its load balancer says so too.
async fn settled(stage: &Stage<Harvester>, service: &str) -> Result<(String, Value)> {
    let address = stage.cluster.served(service).await?;
    let is_mirrored = |balancer: &Value| balancer["status"]["address"] == address;
    let path = balancer_path(stage, service).await?;
    let balancer = stage.cluster.wait_for(&path, "has the address", is_mirrored).await?;
    Ok((address, balancer))
}

fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

#[tokio::test]
async fn nodes_and_services_live_and_die() -> Result<()> {
    let mut stage = Stage::<Harvester>::start(BINARY).await?;
    scenarios::life_cycle(&stage).await?;
    scenarios::condition(&stage).await?;
    scenarios::life_cycle_under_chart(&mut stage).await
}

#[tokio::test]
async fn day_two() -> Result<()> {
    let stage = Stage::<Harvester>::start(BINARY).await?;
    scenarios::day_two(&stage).await
}

#[tokio::test]
async fn refusals_and_one_new_name() -> Result<()> {
    let stage = Stage::<Harvester>::start(BINARY).await?;
    scenarios::refusals(&stage).await?;
    scenarios::one_name(&stage).await
}

#[tokio::test]
async fn the_clusters_id_outlasts_its_service() -> Result<()> {
    let stage = Stage::<Harvester>::start(BINARY).await?;
    scenarios::lasting_id(&stage).await
}

#[tokio::test]
async fn a_copied_service_takes_no_address() -> Result<()> {
    let stage = Stage::<Harvester>::start(BINARY).await?;
    scenarios::copied_services(&stage).await
}

#[tokio::test]
async fn a_restore_of_etcd_takes_back_no_address() -> Result<()> {
    let stage = Stage::<Harvester>::start_with(
        BINARY,
        sandbox::Options { has_own_control_plane: true, ..Default::default() },
    )
    .await?;
    scenarios::restore_after_hand_over(&stage).await
}

#[tokio::test]
async fn hand_over_to_another_name() -> Result<()> {
    scenarios::hand_over_to_another_name(&Stage::<Harvester>::start(BINARY).await?).await
}

#[tokio::test]
async fn hand_over_from_a_dead_cluster() -> Result<()> {
    scenarios::hand_over_from_a_dead_cluster(&Stage::<Harvester>::start(BINARY).await?).await
}

#[tokio::test]
async fn hand_over_races_to_one_name() -> Result<()> {
    scenarios::two_addresses_of_one_name(&Stage::<Harvester>::start(BINARY).await?).await
}

#[tokio::test]
async fn clusters_are_listed() -> Result<()> {
    let stage = Stage::<Harvester>::start(BINARY).await?;
    scenarios::clusters(&stage, sandbox_harvester::CLUSTER).await
}

#[tokio::test]
async fn proof_before_a_loss() -> Result<()> {
    let stage = Stage::<Harvester>::start(BINARY).await?;
    scenarios::proof_before_a_loss(&stage).await
}

#[tokio::test]
async fn the_commands_tell_the_truth_and_write_nothing() -> Result<()> {
    let stage = Stage::<Harvester>::start(BINARY).await?;
    scenarios::check(&stage).await?;
    scenarios::instances(&stage).await?;
    scenarios::options(&stage).await?;
    scenarios::plan(&stage).await
}

#[tokio::test]
async fn restarts_are_silent_and_credentials_reload() -> Result<()> {
    let stage = bare_stage(16).await?;
    scenarios::silent_restart(&stage).await?;
    scenarios::credential_reload(&stage).await
}

#[tokio::test]
async fn input_without_end_is_refused_within_a_memory_cap() -> Result<()> {
    let stage = bare_stage(32).await?;
    scenarios::huge_config(&stage).await?;
    let page = r#"{"metadata": {"resourceVersion": "1", "continue": "more"}, "items": []}"#;
    scenarios::endless_paging(&stage, "list virtualmachines", page, "limit of 1000 pages").await?;
    scenarios::endless_answers(&stage).await
}
