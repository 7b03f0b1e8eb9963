//! Pod routes as a VPC's static routes.

use anyhow::Result;
use sandbox::{Fault, Options, Simulator, Stage, objects, scenarios, until};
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

#[tokio::test]
async fn a_route_that_never_got_its_tag_still_goes_with_its_node() -> Result<()> {
    let options = Options { has_routes: true, ..Options::default() };
    let stage =
        Stage::<CloudStack>::start_with(env!("CARGO_BIN_EXE_ccm-cloudstack"), options).await?;
    stage.cloud.traffic().fail("createTags", usize::MAX, Fault::Status(503));
    let _controller = stage.run(&["--leader-elect=false"])?;
    stage.join("leaves").await?;
    stage.cluster.wait_event("leaves", "createTags").await?;
    assert_eq!(stage.cloud.routes().map(|routes| routes.len()), Some(1));
    stage.cluster.delete_node("leaves").await?;
    until("the route is gone", || async { Ok(stage.cloud.routes() == Some(Vec::new())) }).await
}

#[tokio::test]
async fn a_route_that_a_dying_server_never_applied_is_made_again() -> Result<()> {
    let options = Options { has_routes: true, ..Options::default() };
    let stage =
        Stage::<CloudStack>::start_with(env!("CARGO_BIN_EXE_ccm-cloudstack"), options).await?;
    let _controller = stage.run(&["--leader-elect=false"])?;
    for (node, held) in
        [("tagged", &["createStaticRoute"][..]), ("bare", &["createStaticRoute", "createTags"])]
    {
        stage.cloud.traffic().clear();
        stage.cloud.state().held_jobs.extend(held.iter().map(|&command| command.into()));
        stage.join(node).await?;
        let is_polled = || async { Ok(stage.cloud.traffic().count("queryAsyncJobResult") > 0) };
        until("the job is polled", is_polled).await?;
        stage.cloud.state().restart_server();
        stage.cloud.state().held_jobs.clear();
        stage.converged().await?;
        let is_routed = |it: &_| objects::condition(it, "NetworkUnavailable")["status"] == "False";
        stage.cluster.wait_node(node, "has its route", is_routed).await?;
        assert_eq!(stage.cloud.traffic().count("deleteStaticRoute"), 1, "{node}");
    }
    Ok(())
}
