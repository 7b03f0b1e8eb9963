//! An address through the server's real states, and tags that outlive their holder.

use anyhow::Result;
use ccm_core::{Outcome, Service};
use k8s_openapi::jiff::SignedDuration;
use sandbox::Fault;
use sandbox_cloudstack::{AddressState, Variety};
use serde_json::json;

use crate::world::*;

/// Reconciles for some twenty seconds, all of which must be spent waiting, and gives the Warnings.
async fn keep_waiting(world: &World, service: &mut Service) -> Result<String> {
    let mut told = String::new();
    for _ in 0..20 {
        let report = world.provider.ensure_once(service, &world.nodes).await;
        told += &warnings(&report);
        assert!(matches!(report.outcome?, Outcome::Pending { .. }));
        later().await;
    }
    Ok(told)
}

#[tokio::test(start_paused = true)]
async fn a_lost_response_under_a_wrong_clock_acquires_nothing_more() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    world.cloud().settings.clock_behind = SignedDuration::from_secs(280);
    world.traffic().fail("associateIpAddress", usize::MAX, Fault::LostAnswer);
    world.refusal(&mut web).await?;
    assert_eq!(vec![world.serve(&mut web).await?], world.acquired());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_lost_response_whose_job_is_still_queued_is_waited_for() -> Result<()> {
    for variety in Variety::ALL {
        let (world, mut web) = (World::of(variety).await?, plain());
        world.cloud().held_jobs.push("associateIpAddress".into());
        world.traffic().fail("associateIpAddress", 1, Fault::LostAnswer);
        world.refusal(&mut web).await?;
        keep_waiting(&world, &mut web).await?;
        world.cloud().held_jobs.clear();
        assert_eq!(vec![world.serve(&mut web).await?], world.acquired(), "{variety:?}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_earlier_holders_tags_are_replaced_and_ours_go_with_the_release() -> Result<()> {
    for is_lost in [false, true] {
        let (world, mut web) = (World::of(Variety::V4_17).await?, plain());
        let earlier = service(2, json!({})).default_load_balancer_name();
        for address in world.cloud().addresses.values_mut().filter(|it| it.allocated.is_none()) {
            address.tags.insert(OWNER_TAG.into(), earlier.clone());
        }
        if is_lost {
            world.traffic().fail("associateIpAddress", 1, Fault::LostAnswer);
            world.refusal(&mut web).await?;
        }
        let ip = world.serve(&mut web).await?;
        assert_eq!(world.acquired(), [ip.as_str()]);
        assert!(world.address(&ip).tags[OWNER_TAG].starts_with(&web.default_load_balancer_name()));
        world.remove(&mut web).await?;
        assert!(world.acquired().is_empty() && world.address(&ip).tags.is_empty());
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn tags_from_before_a_release_do_not_make_an_address_ours() -> Result<()> {
    let (mut world, mut web) = (World::of(Variety::V4_17).await?, plain());
    let ip = world.serve(&mut web).await?;
    let id = world.rules()[0].address.clone();
    world.cloud().release_address(&id);
    assert_eq!(world.reserve()?.1, ip);
    assert_eq!(world.provider.orphans(&[]).await?, []);
    world.restart().await?;
    assert_eq!(world.serve(&mut web).await?, ip);
    world.remove(&mut web).await?;
    assert_eq!((world.acquired(), world.rules().len()), (vec![ip], 0));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_address_that_another_vpc_has_taken_is_never_touched() -> Result<()> {
    for (is_tagged, is_reconciled) in [(false, true), (true, true), (true, false)] {
        let (mut world, mut web) = (World::of(Variety::V4_20).await?, plain());
        world.provider.set_cluster(&world.nodes, &[]);
        let ip = world.serve(&mut web).await?;
        let (id, vpc) = (world.rules()[0].address.clone(), world.new_id());
        world.cloud().release_address(&id);
        world.reserve()?;
        world.edit_address(&ip, |address| {
            address.vpc = Some(vpc);
            // As the release before the cluster's ID wrote it.
            address
                .tags
                .extend(is_tagged.then(|| (OWNER_TAG.into(), web.default_load_balancer_name())));
        });
        let before = format!("{:?}", world.address(&ip));
        world.restart().await?;
        world.provider.set_cluster(&world.nodes, &[]);
        if is_reconciled {
            assert!(world.provider.plan_steps(&web, &world.nodes).await?[0].is_disruptive);
            assert_ne!(world.serve(&mut web).await?, ip);
        }
        world.remove(&mut web).await?;
        assert_eq!((format!("{:?}", world.address(&ip)), world.acquired()), (before, vec![ip]));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_acquisition_that_a_server_restart_cancelled_is_given_up() -> Result<()> {
    for variety in Variety::ALL {
        for requested in ["", FREE] {
            let (world, mut web) = (World::of(variety).await?, pinned(1, requested, 80));
            world.cloud().held_jobs.push("associateIpAddress".into());
            let restart = async {
                world.job_is_polled("associateIpAddress").await;
                world.cloud().restart_server();
                world.cloud().held_jobs.clear();
            };
            assert_says(tokio::join!(restart, world.refusal(&mut web)).1?, &["cancelled"]);
            assert_eq!(vec![world.serve(&mut web).await?], world.acquired(), "{variety:?}");
            world.remove(&mut web).await?;
            assert_eq!(world.acquired(), NOTHING);
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_release_that_stopped_halfway_is_finished() -> Result<()> {
    for is_deleted in [false, true] {
        let (world, mut web) = (World::new().await?, plain());
        let ip = world.serve(&mut web).await?;
        world.edit_address(&ip, |address| address.state = AddressState::Releasing);
        if !is_deleted {
            assert_eq!(world.serve(&mut web).await?, ip);
            assert_eq!(world.address(&ip).state, AddressState::Allocated);
        }
        world.remove(&mut web).await?;
        assert_eq!(world.acquired(), NOTHING);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_address_in_state_reserved_is_taken_up_and_never_released() -> Result<()> {
    let mut world = World::new().await?;
    let (_, ip) = world.reserve()?;
    world.edit_address(&ip, |address| {
        (address.state, address.network) = (AddressState::Reserved, None)
    });
    let mut web = pinned(1, &ip, 80);
    assert_eq!(world.serve(&mut web).await?, ip);
    web.spec.load_balancer_ip.clear();
    world.restart().await?;
    world.remove(&mut web).await?;
    assert_eq!((world.address(&ip).tags.len(), world.acquired()), (0, vec![ip]));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_stop_while_tags_are_being_written_warns_nobody() -> Result<()> {
    let mut world = World::new().await?;
    let mut services: Vec<_> = (1..=3).map(|number| service(number, json!({}))).collect();
    world.cloud().held_jobs.push("createTags".into());
    for service in &mut services {
        // The job is queued, and the controller stops before it has heard of that.
        world.traffic().fail("createTags", 1, Fault::LostAnswer);
        world.refusal(service).await?;
    }
    world.restart().await?;
    let let_tags_land = async {
        tokio::time::sleep(std::time::Duration::from_secs(20)).await;
        world.cloud().held_jobs.clear();
    };
    let serve = async |service: &mut Service| {
        // The first plan may find that its tag has landed meanwhile, which is retried in silence.
        let first = world.ensure(service).await;
        let error = first.outcome.as_ref().err();
        assert!(error.is_none_or(|it| it.kind() == ccm_core::ErrorKind::Conflict), "{first:?}");
        let second = world.ensure(service).await;
        world.serve(service).await.map(|_| warnings(&first) + &warnings(&second))
    };
    let all = futures::future::try_join_all(services.iter_mut().map(serve));
    let told = tokio::join!(let_tags_land, all).1?.concat();
    assert_eq!((told.as_str(), world.acquired().len()), ("", 3));
    for service in &mut services {
        world.remove(service).await?;
    }
    assert_eq!(world.acquired(), NOTHING);
    Ok(())
}
