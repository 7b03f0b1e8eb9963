//! What the server locks is sent one at a time, and nothing else waits.

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use sandbox::{Fault, Simulator};
use serde_json::json;
use tokio::time::sleep;

use crate::world::*;

/// Lets all calls that are not waiting for a lock go out after the first `command`.
async fn settle_after(world: &World, command: &str) {
    while world.traffic().count(command) == 0 {
        later().await;
    }
    sleep(Duration::from_secs(10)).await;
}

#[tokio::test(start_paused = true)]
async fn an_account_has_one_request_for_an_address_at_a_time_but_many_jobs() -> Result<()> {
    let world = World::new().await?;
    let mut services = [1, 2, 3].map(|number| service(number, json!({})));
    world.traffic().fail("associateIpAddress", 1, Fault::Hang);
    world.cloud().held_jobs.push("associateIpAddress".into());
    let watch = async {
        settle_after(&world, "associateIpAddress").await;
        assert_eq!(world.traffic().count("associateIpAddress"), 1);
        while world.acquired().len() < 2 {
            later().await;
        }
        world.cloud().held_jobs.clear();
    };
    let all = futures::future::join_all(services.iter_mut().map(|it| world.ensure(it)));
    let (_, reports) = tokio::join!(watch, all);
    assert_eq!(reports.iter().filter(|it| it.outcome.is_ok()).count(), 2, "{reports:?}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_address_has_one_firewall_job_at_a_time() -> Result<()> {
    let world = World::new().await?;
    let ports = [80, 81, 82].map(|port| json!({"port": port, "nodePort": 30000 + port}));
    let mut web = service(1, json!({"spec": {"ports": ports}}));
    world.cloud().held_jobs.push("createFirewallRule".into());
    let watch = async {
        settle_after(&world, "createFirewallRule").await;
        let sent =
            ["createFirewallRule", "assignToLoadBalancerRule"].map(|it| world.traffic().count(it));
        assert_eq!(sent, [1, 3]);
        world.cloud().held_jobs.clear();
    };
    tokio::join!(watch, world.serve(&mut web)).1.map(drop)
}

#[tokio::test(start_paused = true)]
async fn a_new_node_leaves_room_in_the_routers_queue_for_a_local_service() -> Result<()> {
    const ASSIGN: &str = "assignToLoadBalancerRule";
    let mut world = World::new().await?;
    let mut services = Vec::from_iter((1..=9).map(|number| service(number, json!({}))));
    services.push(service(10, json!({"spec": {"externalTrafficPolicy": "Local"}})));
    try_join_all(services.iter_mut().map(|it| world.serve(it))).await?;
    world.join("late");
    world.writes();
    world.cloud().held_jobs.push(ASSIGN.into());
    let watch = async {
        settle_after(&world, ASSIGN).await;
        assert_eq!(world.traffic().count(ASSIGN), 3 + 1);
        world.cloud().held_jobs.clear();
    };
    tokio::join!(watch, try_join_all(services.iter_mut().map(|it| world.serve(it)))).1?;
    assert_eq!(world.traffic().count(ASSIGN), 10);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_tier_has_one_deletion_of_an_internal_load_balancer_at_a_time() -> Result<()> {
    let world = World::with(crate::features::internal_tier).await?;
    let internal = json!({"metadata": {"annotations": {"ccm.k8s.rs/internal": "true"}}});
    let mut services = [1, 2, 3].map(|number| service(number, internal.clone()));
    try_join_all(services.iter_mut().map(|it| world.serve(it))).await?;
    world.cloud().held_jobs.push("deleteLoadBalancer".into());
    let watch = async {
        settle_after(&world, "deleteLoadBalancer").await;
        assert_eq!(world.traffic().count("deleteLoadBalancer"), 1);
        world.cloud().held_jobs.clear();
    };
    tokio::join!(watch, try_join_all(services.iter_mut().map(|it| world.remove(it)))).1?;
    assert_eq!(world.rules().len(), 0);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn no_call_of_ours_waits_for_a_lock_as_those_of_two_plain_clients_do() -> Result<()> {
    let world = World::with(|cloud| {
        cloud.settings.lock_time = Duration::from_millis(200);
        cloud.settings.job_time = Duration::from_millis(300);
    })
    .await?;
    let ports = [80, 81, 82].map(|port| json!({"port": port, "nodePort": 30000 + port}));
    let mut services = [1, 2, 3].map(|number| service(number, json!({"spec": {"ports": ports}})));
    try_join_all(services.iter_mut().map(|it| world.serve(it))).await?;
    try_join_all(services.iter_mut().map(|it| world.remove(it))).await?;
    assert_eq!(world.cloud().lock_waits, 0);

    let mut clients =
        Vec::from_iter([1, 2].into_iter().flat_map(|_| world.simulator.plain_client()));
    try_join_all(clients.iter_mut().map(|client| client.create(&[], &[]))).await?;
    assert_eq!(world.cloud().lock_waits, 1);
    Ok(())
}
