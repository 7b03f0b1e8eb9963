//! What `cargo xtask live` and `bench` use on a real server, tried on the simulator.

use std::time::Duration;

use anyhow::{Context, Result};
use sandbox::{Options, RealServer, Simulator, Traffic, scenarios};
use sandbox_cloudstack::{CloudStack, Variety};

use crate::end_to_end::stage_of;
use crate::world::*;

#[tokio::test]
async fn lost_responses_and_a_dying_server_leave_nothing_behind() -> Result<()> {
    let stage = stage_of(Variety::V4_22).await?;
    stage.cloud.set_job_time(Duration::from_millis(100));
    let restart = async {
        stage.cloud.state().restart_server();
        Ok(())
    };
    scenarios::server_restart(&stage, 4, restart).await?;
    scenarios::lost_responses(&stage).await
}

#[tokio::test(start_paused = true)]
async fn the_differential_run_tells_one_version_from_another() -> Result<()> {
    let _clock = fast_clock();
    let serve = || CloudStack::serve(Options::default());
    assert_eq!(serve().await?.differences_from(&serve().await?, 0).await?, NOTHING);
    let (new, old) = (serve().await?, serve().await?);
    old.state().settings.version = "4.17.0.1".into();
    assert_says(
        old.differences_from(&new, 0).await?.concat(),
        &[r#""startport":80"#, r#""startport":"80""#],
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_plain_client_makes_the_controllers_writes_but_for_tags() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    world.serve(&mut web).await?;
    world.remove(&mut web).await?;
    let mut writes = world.writes();
    writes.retain(|command| !command.ends_with("Tags"));

    let mut client = world.simulator.plain_client().context("no plain client")?;
    client.create(&[80], &[world.simulator.add_machine("w3").await?]).await?;
    assert_eq!(world.admitted(), [EVERYONE]);
    client.delete_all().await?;
    assert_eq!((world.writes(), world.acquired().len()), (writes, 0));
    Ok(())
}

#[tokio::test]
async fn the_proxy_passes_calls_on_and_reports_a_server_that_is_down() -> Result<()> {
    let cloud = CloudStack::serve(Options::default()).await?;
    let server = RealServer { url: cloud.url(), key: String::new(), secret: String::new() };
    let classify = |_: &_, _: &_| sandbox::Operation::read("any");
    let proxy = Traffic::default().serve(server.proxy()?, classify).await?;
    let url = server.url_at(&proxy.url())? + "?command=listCapabilities";
    let status = async || anyhow::Ok(sandbox::http_client()?.get(&url).send().await?.status());
    assert_eq!((status().await?.as_u16(), cloud.traffic().count("listCapabilities")), (401, 1));
    drop(cloud);
    sandbox::until("the proxy says so", || async { Ok(status().await? == 502) }).await
}
