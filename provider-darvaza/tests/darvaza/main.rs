//! `ccm-darvaza` against a real API server.

mod kept;
mod kube_vip;
mod nodes;
mod operations;
mod ownership;
mod services;

use anyhow::{Context, Result, ensure};
use sandbox::{Access, Stage, scenarios};
use sandbox_darvaza::Darvaza;

async fn stage() -> Result<Stage<Darvaza>> {
    Stage::start(env!("CARGO_BIN_EXE_ccm-darvaza")).await
}

/// Replaces the cloud-config, as when the mounted Secret changes.
fn configure(stage: &Stage<Darvaza>, config: &str) -> Result<()> {
    stage.files.write(sandbox_darvaza::CONFIG_FILE, config).map(drop)
}

#[tokio::test]
async fn life_cycle_under_the_least_rights_and_under_the_chart() -> Result<()> {
    let mut stage = stage().await?;
    scenarios::life_cycle(&stage).await?;
    scenarios::life_cycle_under_chart(&mut stage).await
}

#[tokio::test]
async fn a_restriction_that_nothing_enforces_is_refused() -> Result<()> {
    scenarios::internal(&stage().await?, scenarios::Addresses::FromPools).await
}

#[tokio::test]
async fn day_two() -> Result<()> {
    let stage = stage().await?;
    scenarios::day_two(&stage).await
}

#[tokio::test]
async fn refusals_and_one_new_name() -> Result<()> {
    let stage = stage().await?;
    scenarios::refusals(&stage).await?;
    scenarios::one_name(&stage).await
}

#[tokio::test]
async fn the_clusters_id_outlasts_its_service() -> Result<()> {
    let stage = stage().await?;
    scenarios::lasting_id(&stage).await
}

#[tokio::test]
async fn a_copied_service_takes_no_address() -> Result<()> {
    let stage = stage().await?;
    scenarios::copied_services(&stage).await
}

#[tokio::test]
async fn hand_over_to_another_name() -> Result<()> {
    scenarios::hand_over_to_another_name(&stage().await?).await
}

#[tokio::test]
async fn proof_before_a_loss() -> Result<()> {
    let stage = stage().await?;
    scenarios::proof_before_a_loss(&stage).await
}

#[tokio::test]
async fn check_plan_and_instances() -> Result<()> {
    let stage = stage().await?;
    scenarios::check(&stage).await?;
    scenarios::plan(&stage).await?;
    scenarios::instances(&stage).await?;
    scenarios::options(&stage).await
}

#[tokio::test]
async fn restarts_conditions_and_a_broken_reload() -> Result<()> {
    let stage = stage().await?;
    scenarios::silent_restart(&stage).await?;
    scenarios::condition(&stage).await?;
    scenarios::credential_reload(&stage).await
}

#[tokio::test]
async fn a_config_without_end_is_refused_within_a_memory_cap() -> Result<()> {
    scenarios::huge_config(&stage().await?).await
}

/// A message for each bad entry, each with a copy of the long text, would take gigabytes.
#[tokio::test]
async fn long_names_with_many_bad_entries_are_refused_within_a_memory_cap() -> Result<()> {
    let stage = stage().await?;
    let (long, gap) = ("n".repeat(200_000), " ".repeat(200_000));
    let many = |entry: &str| [entry, ","].concat().repeat(100_000);
    for config in [
        format!("machines: [{{name: {long}, internalIPs: [{}]}}]", many("x")),
        format!("machines: [{{name: a, internalIPs: [{}]}}]", many("x,x,x,x")),
        format!("machines: [{{name: a, internalIPs: [&x {long}, {}]}}]", "*x, ".repeat(9_000)),
        format!("pools: [{{name: {long}, addresses: [{}]}}]", many("x")),
        format!(
            "pools: [{{name: {long}, addresses: [10.0.0.1{gap}-10.0.0.9, {}]}}]",
            many("10.0.0.2")
        ),
    ] {
        configure(&stage, &config)?;
        let refusal = stage.invocation(Access::Valid).capped(256).output().await?;
        let refusal = refusal.expect_code(1).with_context(|| format!("{config:.60}"))?.stderr;
        ensure!(
            refusal.contains(sandbox_darvaza::CONFIG_FILE) && refusal.len() < 10_000,
            "{refusal:.300}"
        );
    }
    Ok(())
}
