//! Pod routes as a VPC's static routes.

use anyhow::Result;
use sandbox::{Options, Stage, scenarios};
use sandbox_cloudstack::CloudStack;

#[tokio::test]
async fn routes_follow_the_nodes_spare_another_clusters_and_need_a_new_server() -> Result<()> {
    let options = Options { has_routes: true, ..Options::default() };
    let stage =
        Stage::<CloudStack>::start_with(env!("CARGO_BIN_EXE_ccm-cloudstack"), options).await?;
    scenarios::routes(&stage).await?;
    stage.cloud.state().settings.version = "4.20.1.0".into();
    let refusal = stage.command(&["plan"]).await?.expect_code(1)?.stdout;
    assert!(refusal.contains("upgrade to 4.21.0"), "{refusal}");
    Ok(())
}
