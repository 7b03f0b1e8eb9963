//! `ccm-darvaza` against a real API server.

mod nodes;
mod services;

use anyhow::Result;
use sandbox::{Stage, scenarios};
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
