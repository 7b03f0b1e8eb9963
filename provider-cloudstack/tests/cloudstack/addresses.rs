//! Public addresses: requested, shared, kept and released.

use anyhow::Result;
use ccm_core::Outcome;
use serde_json::json;

use crate::world::*;

const FREE: &str = "198.18.0.200";

fn pinned(number: u8, ip: &str, port: u16) -> ccm_core::Service {
    service(number, json!({"spec": {"loadBalancerIP": ip, "ports": on_port(port)}}))
}

/// E1.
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
async fn an_address_with_anothers_rule_is_kept_and_reported() -> Result<()> {
    let (world, mut owner) = (World::new().await?, plain());
    let ip = world.serve(&mut owner).await?;
    let mut guest = pinned(2, &ip, 443);
    world.serve(&mut guest).await?;
    assert_says(
        world.remove(&mut owner).await?,
        &["PublicAddressKept", &ip, &guest.default_load_balancer_name()],
    );
    world.writes();
    world.serve(&mut guest).await?;
    assert_eq!(world.writes(), NOTHING);
    world.remove(&mut guest).await?;
    assert_says(&world.provider.orphans(&[]).await?[0].resource, &["public address", &ip]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_appears_during_the_deletion_stops_the_release() -> Result<()> {
    let (world, mut owner) = (World::new().await?, plain());
    let ip = world.serve(&mut owner).await?;
    let id = world.rules()[0].address.clone();
    world.provider.delete_once(&mut owner).await.outcome?;
    let waiting =
        world.provider.ensure_once(&mut pinned(2, &ip, 443), &world.nodes).await.outcome?;
    assert!(matches!(waiting, Outcome::Pending { why, .. } if why.contains("another Service")));

    world.cloud().addresses.entry(id).and_modify(|address| address.forwarded_ports.push(22));
    assert!(world.provider.delete(&mut owner).await.outcome.is_err());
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

/// F18.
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
