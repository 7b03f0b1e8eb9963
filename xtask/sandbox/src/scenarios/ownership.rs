//! A Service that is refused a kept address leaves it as it is, even when that Service is deleted.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{annotated, populate, ready, tear_down};
use crate::objects::{self, KEEP_ADDRESS, merged};
use crate::{Access, ControlPlane, Stage};

/// Blue keeps an address. Green, a second cluster in the same cloud, gets blue's manifest with that
/// address in it, and deletes it again. For a cloud that can keep addresses.
pub async fn kept_address_of_another_cluster(blue: &Stage) -> Result<()> {
    let controller = blue.run(&["--leader-elect=false"])?;
    let keeping = annotated(json!({KEEP_ADDRESS: "true"}));
    populate(blue, &["blue-1"], &[]).await?;
    blue.add_service("web", keeping.clone()).await?;
    ready(blue, "web").await?;
    let address = blue.cluster.served("web").await?;
    blue.cluster.remove_service("web").await?;

    let green = ControlPlane::start().await?;
    let identity = green.identity(&blue.cloud.rbac()).await?;
    let kubeconfig = identity.kubeconfig.display().to_string();
    let greens_controller = blue
        .invocation(Access::Valid)
        .args(&["--leader-elect=false", &format!("--kubeconfig={kubeconfig}")])
        .env("KUBECONFIG", &kubeconfig)
        .spawn()?;
    green.add_node(&blue.cloud.node(&blue.cloud.add_machine("green-1").await?)).await?;
    green.initialized("green-1").await?;

    blue.cloud.traffic().clear();
    let by_number = json!({
        "metadata": {"annotations": {KEEP_ADDRESS: "true"}},
        "spec": {"loadBalancerIP": address},
    });
    green.add_service(&merged(blue.cloud.service("web"), by_number)).await?;
    let is_refused = |it: &Value| {
        objects::condition(it, "LoadBalancerReady")["reason"] == "InvalidConfiguration"
    };
    green.wait_service("web", "is refused", is_refused).await?;
    green.remove_service("web").await?;
    let writes = blue.cloud.traffic().writes();
    ensure!(writes.is_empty(), "green wrote for a Service that it refused: {writes:?}");
    greens_controller.stop().await?;
    blue.cloud.remove_machine("green-1").await?;

    blue.add_service("web", keeping).await?;
    ensure!(blue.cluster.served("web").await? == address, "blue lost its kept address");
    blue.cluster.patch_service("web", &annotated(json!({KEEP_ADDRESS: "false"}))).await?;
    tear_down(blue, controller).await
}
