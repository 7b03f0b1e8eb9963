//! Public addresses: requested, shared, kept and released.

use std::time::Duration;

use anyhow::Result;
use sandbox::Fault;
use sandbox_cloudstack::Variety;
use serde_json::json;

use crate::world::*;

#[tokio::test(start_paused = true)]
async fn a_requested_free_address_is_acquired_and_released() -> Result<()> {
    let (world, mut web) = (World::new().await?, pinned(1, FREE, 80));
    assert_eq!(world.serve(&mut web).await?, FREE);
    assert_eq!(web.metadata.annotation(ACQUIRED), Some("true"));
    world.remove(&mut web).await?;
    assert_eq!((world.acquired().len(), web.metadata.annotations.len()), (0, 0));

    assert_says(
        world.refusal(&mut pinned(2, "203.0.113.1", 80)).await?,
        &["203.0.113.1", "neither free nor held"],
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_reserved_address_is_shared_and_never_tagged_or_released() -> Result<()> {
    let mut world = World::new().await?;
    let (_, ip) = world.reserve()?;
    let (mut http, mut https) = (pinned(1, &ip, 80), pinned(2, &ip, 443));
    assert_eq!([world.serve(&mut http).await?, world.serve(&mut https).await?], [ip.as_str(); 2]);
    world.remove(&mut http).await?;
    assert_eq!((world.rules().len(), world.admitted().len()), (1, 1));

    https.spec.load_balancer_ip.clear();
    world.restart().await?;
    world.remove(&mut https).await?;
    assert!(
        world
            .writes()
            .iter()
            .all(|command| !command.contains("IpAddress") && !command.contains("Tags"))
    );
    assert_eq!((world.acquired(), world.firewall().len()), (vec![ip], 0));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_taken_port_is_refused_before_any_write() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    let ip = world.serve(&mut web).await?;
    let id = world.rules()[0].address.clone();
    world
        .cloud()
        .addresses
        .entry(id.clone())
        .and_modify(|address| address.forwarded_ports.push(22));
    world.writes();
    assert_says(
        world.refusal(&mut pinned(2, &ip, 80)).await?,
        &["port 80", &ip, &web.default_load_balancer_name()],
    );
    assert_says(world.refusal(&mut pinned(2, &ip, 22)).await?, &["port 22", "port forwarding"]);
    world.cloud().addresses.entry(id).and_modify(|address| address.static_nat = true);
    assert_says(world.refusal(&mut pinned(2, &ip, 23)).await?, &["static NAT"]);
    world.remove(&mut pinned(2, &ip, 80)).await?;
    assert_eq!(world.writes(), NOTHING);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_shared_address_goes_with_its_last_service() -> Result<()> {
    for variety in [Variety::V4_17, Variety::V4_20] {
        let (mut world, mut owner) = (World::of(variety).await?, plain());
        let ip = world.serve(&mut owner).await?;
        let (mut second, mut third) = (pinned(2, &ip, 443), pinned(3, &ip, 444));
        world.serve(&mut second).await?;
        world.serve(&mut third).await?;
        assert_eq!(world.remove(&mut owner).await? + &world.remove(&mut third).await?, "");
        world.restart().await?;
        world.writes();
        assert_eq!((world.serve(&mut second).await?, world.writes()), (ip.clone(), vec![]));
        assert_eq!(world.remove(&mut second).await?, "");
        assert_eq!((world.acquired().len(), world.address(&ip).tags.len()), (0, 0));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn without_tags_a_shared_address_is_kept_and_reported() -> Result<()> {
    let (mut world, mut owner) = (World::of(Variety::KubernetesService).await?, plain());
    let ip = world.serve(&mut owner).await?;
    let mut guest = pinned(2, &ip, 443);
    world.serve(&mut guest).await?;
    world.restart().await?;
    assert_says(
        world.remove(&mut owner).await?,
        &["PublicAddressKept", &ip, &guest.default_load_balancer_name()],
    );
    world.remove(&mut guest).await?;
    assert_eq!(world.acquired(), [ip]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_network_that_cannot_balance_is_refused_before_any_write() -> Result<()> {
    let world = World::new().await?;
    world.edit_network(|network| network.services.retain(|service| service != "Lb"));
    assert_says(world.refusal(&mut plain()).await?, &["does not offer the Lb service"]);
    assert_eq!(world.writes(), NOTHING);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_former_address_that_is_refused_is_replaced_only_by_a_disruptive_plan() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    let ip = world.serve(&mut web).await?;
    let id = world.rules()[0].address.clone();
    world.cloud().release_address(&id);
    let first = world.provider.plan_steps(&web, &world.nodes).await?.remove(0);
    assert_eq!(
        (first.description, first.is_disruptive),
        (format!("acquire public address {ip}"), false)
    );

    let refusal =
        r#"{"response": {"errorcode": 533, "errortext": "Insufficient address capacity"}}"#;
    world.traffic().fail("associateIpAddress", 1, Fault::Forged(refusal));
    world.refusal(&mut web).await?;
    let first = world.provider.plan_steps(&web, &world.nodes).await?.remove(0);
    assert_eq!(
        (first.description.as_str(), first.is_disruptive),
        ("acquire a public address", true)
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn keys_that_see_no_vm_release_nothing() -> Result<()> {
    for is_foreign in [false, true] {
        let (mut world, mut web) = (World::new().await?, plain());
        if is_foreign {
            world.nodes = vec![node("w1", "rke2://w1")];
        }
        world.serve(&mut web).await?;
        let project = world.cloud().empty_project.clone();
        world.restart_with(&format!("project-id = {project}")).await?;
        world.provider.set_cluster(&world.nodes, &[]);
        world.writes();
        assert_says(world.remove(&mut web.clone()).await.unwrap_err(), &["project"]);
        world.refusal(&mut web).await?;
        assert_eq!(world.writes(), NOTHING);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_appears_during_the_deletion_stops_the_release() -> Result<()> {
    let (world, mut owner) = (World::new().await?, plain());
    let ip = world.serve(&mut owner).await?;
    let id = world.rules()[0].address.clone();
    world.cloud().held_jobs.push("deleteFirewallRule".into());
    let forward = async {
        world.job_is_polled("deleteFirewallRule").await;
        // Another Service's plan for the address waits for the deletion.
        let mut guest = pinned(2, &ip, 443);
        let waiting = tokio::time::timeout(Duration::from_secs(20), world.ensure(&mut guest));
        assert!(waiting.await.is_err());
        assert_eq!(world.rules().len(), 1);
        world.cloud().addresses.entry(id).and_modify(|address| address.forwarded_ports.push(22));
        world.cloud().held_jobs.clear();
    };
    let (_, report) = tokio::join!(forward, world.provider.delete(&mut owner));
    assert_says(report.outcome.unwrap_err(), &["it has come into use"]);
    assert_says(world.remove(&mut owner).await?, &[&ip, "port forwarding"]);
    assert_eq!(world.acquired(), [ip]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn pinning_the_present_address_keeps_it_and_pinning_another_warns() -> Result<()> {
    let (world, mut kept, mut moved) = (World::new().await?, plain(), service(2, json!({})));
    let (kept_ip, old_ip) = (world.serve(&mut kept).await?, world.serve(&mut moved).await?);
    kept.spec.load_balancer_ip.clone_from(&kept_ip);
    moved.spec.load_balancer_ip = FREE.into();
    assert_says(
        warnings(&world.ensure(&mut moved).await),
        &["LoadBalancerIPIgnored", &old_ip, FREE],
    );
    assert_eq!(world.serve(&mut moved).await?, old_ip);

    assert_eq!(world.remove(&mut kept).await? + &world.remove(&mut moved).await?, "");
    assert_eq!((world.acquired(), world.provider.orphans(&[]).await?), (vec![kept_ip], vec![]));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn what_is_deleted_by_hand_comes_back_on_the_same_address() -> Result<()> {
    let mut world = World::new().await?;
    let (lower, _) = world.reserve()?;
    let mut web = plain();
    let ip = world.serve(&mut web).await?;
    let id = world.rules()[0].address.clone();
    world.cloud().release_address(&lower);

    world.cloud().release_address(&id);
    world.restart().await?;
    assert_eq!(world.serve(&mut web).await?, ip);

    annotate(&mut web, HOSTNAME, "web.example.com");
    assert_eq!(world.serve(&mut web).await?, "web.example.com");
    world.cloud().rules.clear();
    world.restart().await?;
    world.serve(&mut web).await?;
    assert_eq!((world.acquired(), world.rules()[0].members.len()), (vec![ip], 2));

    world.cloud().rules.clear();
    assert_eq!(world.remove(&mut web).await?, "");
    assert_eq!(world.acquired(), NOTHING);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_full_pool_or_quota_is_explained_and_leaves_no_note() -> Result<()> {
    let (world, mut web) =
        (World::with(|cloud| cloud.settings.address_limit = 0).await?, pinned(1, FREE, 80));
    assert_says(world.refusal(&mut web).await?, &["HTTP 532", "raise the limit"]);
    assert_eq!(web.metadata.annotations.len(), 0);
    world.cloud().settings.address_limit = 1;
    world.cloud().addresses.retain(|_, address| address.allocated.is_some());
    assert_says(
        world.refusal(&mut plain()).await?,
        &["HTTP 533", "pool of public addresses is full"],
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_role_with_only_the_go_controllers_commands_is_enough() -> Result<()> {
    let denied = ["createTags", "deleteTags", "listPortForwardingRules", "listCapabilities"]
        .map(str::to_owned);
    let (mut world, mut web) =
        (World::with(|cloud| cloud.settings.denied = denied.into()).await?, plain());
    world.cloud().failing_jobs.push("createLoadBalancerRule".into());
    world.refusal(&mut web).await?;
    assert_eq!([world.serve(&mut web).await?].to_vec(), world.acquired());
    world.restart().await?;
    world.remove(&mut web).await?;
    assert_eq!(world.acquired(), NOTHING);
    Ok(())
}
