//! What a refused Service must not get or change.

use anyhow::Result;
use sandbox::Stage;
use sandbox::objects::{ADDRESS_NAME, KEEP_ADDRESS};
use sandbox::scenarios::{self, Addresses};
use sandbox_harvester::Harvester;
use serde_json::json;

use crate::{BINARY, IPAM, annotated, balancer_path, go_stage, settled};

#[tokio::test]
async fn a_restriction_that_nothing_enforces_is_refused() -> Result<()> {
    scenarios::internal(&Stage::<Harvester>::start(BINARY).await?, Addresses::FromPools).await
}

#[tokio::test]
async fn deleting_a_refused_service_leaves_a_kept_address_alone() -> Result<()> {
    let stage = go_stage(4).await?;
    let (cluster, controller) = (&stage.cluster, stage.run(&["--leader-elect=false"])?);
    stage.add_service("web", annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    settled(&stage, "web").await?;
    let path = balancer_path(&stage, "web").await?;
    cluster.remove_service("web").await?;
    let kept = cluster.get(&path).await?["metadata"].clone();

    let unfit = json!({ADDRESS_NAME: "web", KEEP_ADDRESS: "false", IPAM: "static"});
    stage.add_service("refused", annotated(unfit)).await?;
    cluster.wait_event("refused", "write pool or dhcp").await?;
    cluster.remove_service("refused").await?;
    let now = cluster.get(&path).await?["metadata"].clone();
    assert_eq!((&now["labels"], &now["deletionTimestamp"]), (&kept["labels"], &json!(null)));
    controller.stop().await
}
