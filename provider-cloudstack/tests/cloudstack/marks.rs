//! The cluster's ID on what is created and adopted, and the orphans that it tells apart.

use anyhow::Result;
use ccm_core::testing::Harness;
use sandbox_cloudstack::Variety;
use serde_json::json;

use crate::world::*;

fn is_marked(world: &World, ip: &str) -> (bool, bool) {
    let has_id = |text: &String| text.contains(Harness::CLUSTER_ID);
    let rules = world.rules().iter().all(|rule| rule.description.as_ref().is_some_and(has_id));
    (rules, world.address(ip).tags.values().any(has_id))
}

/// Leaves the tag and description that were written before there was a cluster ID, or Go's none.
fn remove_marks(world: &World, ip: &str, is_gos: bool) {
    world.edit_address(ip, |address| address.tags.retain(|key, _| key == OWNER_TAG && !is_gos));
    for rule in world.cloud().rules.values_mut() {
        rule.description = (!is_gos).then(|| "Kubernetes Service default/web-1".into());
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_unmarked_is_taken_over_silently_and_marked_on_request() -> Result<()> {
    for variety in Variety::ALL {
        for is_gos in [false, true] {
            let (mut world, mut web) = (World::of(variety).await?, plain());
            let (ip, may_tag) =
                (world.serve(&mut web).await?, variety != Variety::KubernetesService);
            assert_eq!(is_marked(&world, &ip), (true, may_tag));
            remove_marks(&world, &ip, is_gos);
            world.restart().await?;
            world.writes();
            assert_eq!((world.serve(&mut web).await?, world.writes()), (ip.clone(), vec![]));

            world.restart_with_flags(&["--mark-existing"]).await?;
            let report = world.ensure(&mut web).await;
            assert!(report.steps.iter().all(|step| !step.is_disruptive), "{report:?}");
            assert_eq!(world.serve(&mut web).await?, ip);
            assert_eq!(is_marked(&world, &ip), (true, may_tag));
            assert_eq!((world.remove(&mut web).await?, world.acquired()), (String::new(), vec![]));
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_adopted_rule_is_marked_by_its_next_update() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    let ip = world.serve(&mut web).await?;
    remove_marks(&world, &ip, true);
    world.cloud().rules.values_mut().for_each(|rule| rule.description = Some("ticket 7".into()));
    world.writes();
    web.spec.session_affinity = "ClientIP".into();
    world.serve(&mut web).await?;
    assert_eq!(world.writes(), ["updateLoadBalancerRule"]);
    assert_says(
        world.rules()[0].description.clone().unwrap_or_default(),
        &["ticket 7", Harness::CLUSTER_ID],
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_changed_cluster_id_loses_nothing() -> Result<()> {
    let (mut world, mut web) = (World::new().await?, plain());
    let ip = world.serve(&mut web).await?;
    world.restart().await?;
    world.provider.set_cluster_id("restored");
    world.writes();
    assert_eq!((world.serve(&mut web).await?, world.writes()), (ip, vec![]));
    world.remove(&mut web).await?;
    assert_eq!(world.acquired(), NOTHING);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn orphans_are_ours_or_unknown_and_never_another_clusters() -> Result<()> {
    let world = World::new().await?;
    let unknown = world.serve(&mut plain()).await?;
    remove_marks(&world, &unknown, false);
    let ours = world.serve(&mut service(2, json!({}))).await?;
    world.provider.set_cluster_id("another");
    world.serve(&mut service(3, json!({}))).await?;
    world.provider.set_cluster_id(Harness::CLUSTER_ID);

    for kind in ["load balancer rule", "public address"] {
        let orphans = world.provider.orphans(&[]).await?;
        let doubts: Vec<_> = orphans.iter().map(|orphan| orphan.doubt.is_some()).collect();
        assert_eq!(doubts, [true, false], "{orphans:?}");
        assert_says(&orphans[0].resource, &[kind, &unknown]);
        assert_says(&orphans[1].resource, &[kind, &ours]);
        world.cloud().rules.clear();
    }
    Ok(())
}
