//! Changes to the mounted Secret while the controller runs.

use anyhow::{Context, Result, ensure};

use super::{populate, tear_down};
use crate::{Access, Controller, Stage};

/// A broken file and a change of scope are refused while the last good config stays in use, and new
/// credentials are taken up with no restart. With no credentials, only the broken file applies.
pub async fn credential_reload(stage: &Stage) -> Result<()> {
    let controller = stage.run(&["--node-monitor-period=1s"])?;
    populate(stage, &["reload-1"], &["reload-a"]).await?;

    let is_current = async || controller.metric("ccm_config_last_reload_successful", "").await;
    ensure!(is_current().await? == 1.0);

    let files = stage.cloud.launch(stage.files.path(), Access::Valid).files;
    let (config, _) = files.first().context("the simulator has no cloud-config")?;
    stage.files.write(config, "[{ \"this is no config\n")?;
    reloaded(&controller, "failed", 1).await?;
    ensure!(controller.log().contains(config), "the log does not name the broken file");
    populate(stage, &["reload-2"], &[]).await?;
    ensure!(is_current().await? == 0.0, "the gauge hides a broken cloud-config");

    if stage.cloud.abilities().credentials {
        stage.write_files(Access::OtherScope)?;
        reloaded(&controller, "refused", 1).await?;
        // In the other scope this Node's machine would look gone.
        stage.cluster.set_ready("reload-2", false).await?;
        populate(stage, &["reload-3"], &[]).await?;
        stage.cluster.set_ready("reload-2", true).await.context("a Node was deleted")?;

        let applied = controller.metric("ccm_config_reloads_total", r#"result="applied""#).await?;
        stage.cloud.rotate_credentials().await?;
        stage.write_files(Access::Valid)?;
        stage.cloud.revoke_old_credentials().await?;
        reloaded(&controller, "applied", applied as usize + 1).await?;
    }
    stage.write_files(Access::Valid)?;
    populate(stage, &["reload-4"], &["reload-b"]).await?;
    controller.metric_reaches("ccm_config_last_reload_successful", "", 1).await?;
    tear_down(stage, controller).await
}

async fn reloaded(controller: &Controller, result: &str, times: usize) -> Result<()> {
    controller
        .metric_reaches("ccm_config_reloads_total", &format!(r#"result="{result}""#), times)
        .await
}
