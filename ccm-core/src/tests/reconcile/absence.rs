//! Nothing is lost to a read that lags, or that shows nothing.

use super::*;

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_address_that_is_really_gone_is_replaced_with_two_warnings() -> Result<()> {
    let mut it = Subject::served().await?;
    it.world().balancers.clear();
    it.world().next_address = Some(NEW);
    it.wake();
    sleep(ADDRESS_CHANGE_DELAY - SECOND).await;
    assert_eq!((it.count("apply"), it.status("web").await?), (0, format!("AddressLost {OLD}")));
    sleep(2 * SECOND).await;
    assert_eq!(it.status("web").await?, format!("Ready {NEW}"));
    assert_eq!(it.events("web").await?, "!AddressChanged !AddressLost Ensured Ensuring");
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_change_right_after_a_write_is_planned_again_once_reads_must_show_it() -> Result<()> {
    let mut it = Subject::served().await?;
    it.world().freeze_reads();
    it.edit(port(81)).await?;
    sleep(SECOND).await;
    // The write is to be undone, and a stale read says that it never happened.
    it.edit(port(80)).await?;
    sleep(SECOND).await;
    it.world().stale = None;
    assert_eq!(it.count("apply"), 1);
    sleep(READ_LAG).await;
    assert_eq!(it.world().balancer("web").unwrap().ports, [80]);
    assert_eq!(it.events("web").await?, "Ensured Ensured Ensuring Ensuring");
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn new_members_that_need_no_step_are_planned_once_more() -> Result<()> {
    for was_failing in [false, true] {
        let it = Subject::served().await?;
        it.world().balancers.values_mut().for_each(|it| _ = it.members.remove(0));
        if was_failing {
            it.world().fail("plan web", Error::invalid("no"));
        }
        it.exclude("worker-1").await?;
        sleep(SECOND).await;
        it.world().failures.clear();
        sleep(MINUTE).await;
        assert_eq!((it.count("plan"), it.count("apply")), (2 + usize::from(was_failing), 0));
        assert_eq!(it.status("web").await?, format!("Ready {OLD}"));
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_finalizer_outlasts_reads_that_lag_a_creation() -> Result<()> {
    let it = Subject::served().await?;
    it.world().freeze_reads();
    it.add("new", json!({})).await?;
    sleep(SECOND / 10).await;
    it.delete("new").await?;
    sleep(READ_LAG - SECOND / 5).await;
    assert!(has_finalizer(&it.site.cluster.service("new").await?));
    it.world().stale = None;
    sleep(2 * SECOND).await;
    assert_eq!(it.status("new").await?, "gone");
    assert_eq!(it.world().balancer("new"), None);
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn one_new_name_gets_one_address_despite_slow_jobs_lag_and_aliases() -> Result<()> {
    for first in [named("shop", 80), annotated(json!({KEEP_ALIAS: "true"}))] {
        let it = Subject::served().await?;
        it.world().job_time = SECOND / 2;
        it.world().freeze_reads();
        it.add("shop", first.clone()).await?;
        sleep(SECOND / 5).await;
        it.add("api", named("shop", 443)).await?;
        sleep(4 * SECOND).await;
        it.world().stale = None;
        sleep(MINUTE).await;
        let statuses = [it.status("shop").await?, it.status("api").await?];
        assert_eq!(statuses, ["Ready 203.0.113.101"; 2]);

        // The index of names knows the alias, so the last Service to go sees that it is the last.
        it.delete("api").await?;
        sleep(MINUTE).await;
        assert_eq!(it.world().marks.len(), 1);
        it.delete("shop").await?;
        sleep(MINUTE).await;
        assert_eq!(it.world().marks.len(), usize::from(first["spec"].is_null()));
    }
    Ok(())
}

/// Edits, restarts, empty listings, outages and failed writes come in an order that the seed picks.
async fn undergo_random_history(it: &mut Subject) -> Result<()> {
    for _ in 0..20 {
        match fastrand::u8(..8) {
            0 => _ = it.edit(port(fastrand::u16(80..83))).await?,
            1 => it.restart(),
            2 | 3 => it.world().stale = Some(Default::default()),
            4 => it.world().is_down = true,
            5 => it.world().fail("apply web", Error::transient("503")),
            _ => heal(&mut it.world()),
        }
        it.wake();
        sleep([0, 1, 5, 20][fastrand::usize(..4)] * SECOND).await;
    }
    heal(&mut it.world());
    Ok(())
}

fn heal(world: &mut World) {
    (world.stale, world.is_down, world.failures) = Default::default();
}

/// For how long before `at` no read had found the load balancer.
fn absent_for(world: &World, at: Instant) -> Duration {
    let reads = world.reads.iter().rev().skip_while(|(time, _)| *time > at);
    reads
        .take_while(|(_, is_found)| !is_found)
        .last()
        .map_or(Duration::ZERO, |(time, _)| at - *time)
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn after_any_history_nothing_was_lost_without_proof_and_all_falls_silent() -> Result<()> {
    let mut moves = 0;
    for seed in 0..12 {
        fastrand::seed(seed);
        let mut it = Subject::served().await?;
        it.world().next_address = Some(NEW);
        undergo_random_history(&mut it).await?;
        it.wake();
        sleep(2 * MINUTE).await;
        let address = it.world().balancer("web").unwrap().address.clone();
        assert_eq!(it.status("web").await?, format!("Ready {address}"), "seed {seed}");
        let creations = it.world().creations.clone();
        for &at in &creations[1..] {
            assert!(absent_for(&it.world(), at) >= ADDRESS_CHANGE_DELAY, "seed {seed}");
            moves += 1;
        }
        let before = (it.count("apply"), it.site.revision());
        it.wake();
        sleep(10 * SECOND).await;
        assert_eq!((it.count("apply"), it.site.revision()), before, "seed {seed}");

        it.delete("web").await?;
        it.site.cluster.wait_gone(&format!("{SERVICES}/web")).await?;
        assert!(it.world().balancers.is_empty(), "seed {seed}");
    }
    assert!(moves > 0, "no history has a move");
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn one_empty_listing_releases_no_finalizer() -> Result<()> {
    let it = Subject::served().await?;
    it.world().stale = Some(Default::default());
    it.delete("web").await?;
    sleep(SECOND * 9 / 10).await;
    it.world().stale = None;
    assert_eq!(it.count("plan-delete"), 1);
    sleep(MINUTE).await;
    assert_eq!(it.status("web").await?, "gone");
    assert!(it.world().balancers.is_empty());
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_read_that_lags_a_deletion_does_not_serve_a_service_that_is_wanted_again() -> Result<()> {
    let it = Subject::served().await?;
    it.world().freeze_reads();
    it.edit(json!({"spec": {"type": "ClusterIP"}})).await?;
    sleep(SECOND / 10).await;
    assert!(it.world().balancer("web").is_none());
    it.edit(json!({"spec": {"type": "LoadBalancer"}})).await?;
    sleep(SECOND).await;
    assert_eq!(it.status("web").await?, format!("Provisioning {OLD}"));
    it.world().stale = None;
    sleep(MINUTE).await;
    assert!(it.world().balancer("web").is_some());
    assert_eq!(it.status("web").await?, format!("Ready {OLD}"));
    Ok(())
}
