//! What repeats without progress slows down.

use super::*;

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_rival_status_writer_gets_one_warning_and_fewer_and_fewer_repairs() -> Result<()> {
    let mut it = Subject::served().await?;
    it.world().reads.clear();
    let theirs = json!({"status": {"loadBalancer": {"ingress": [{"ip": NEW}]}}});
    for _ in 0..200 {
        it.site.cluster.patch(&format!("{SERVICES}/web/status"), &theirs).await?;
        sleep(SECOND / 10).await;
    }
    let reads = it.world().reads.clone();
    let pauses = Vec::from_iter(reads.windows(2).map(|it| (it[1].0 - it[0].0).as_secs()));
    assert_eq!((pauses, it.events("web").await?), (vec![1, 2, 4, 8], "!StatusOverwritten".into()));
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_plan_that_comes_back_slows_down_names_its_steps_and_publishes_the_address() -> Result<()>
{
    let mut it = Subject::served().await?;
    it.world().forgetful.insert("new".into());
    it.add("new", json!({})).await?;
    sleep(10 * MINUTE).await;
    assert_eq!(
        (it.count("apply"), it.events("new").await?),
        (12, "!NotConverging Ensuring".into())
    );
    assert_eq!(it.status("new").await?, format!("NotConverging {OLD}"));
    let service = it.site.cluster.service("new").await?;
    assert!(text(&ready(&service)["message"]).ends_with("set the ports to [80]"), "{service}");
    it.world().forgetful.clear();
    sleep(10 * MINUTE).await;
    assert_eq!(it.status("new").await?, format!("Ready {OLD}"));
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn two_plans_that_alternate_and_a_plan_with_no_step_are_damped() -> Result<()> {
    for alternates in [true, false] {
        let it = Subject::served().await?;
        it.world().alternates = alternates;
        if !alternates {
            it.world().keeps_books = true;
            it.world().pending.insert("web".into());
        }
        it.edit(port(81)).await?;
        sleep(10 * MINUTE).await;
        assert!((10..25).contains(&it.count("apply")), "{} writes", it.count("apply"));
        assert_eq!(it.status("web").await?, format!("NotConverging {OLD}"));
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_busy_cloud_is_no_failure_to_converge() -> Result<()> {
    let mut it = Subject::served().await?;
    it.world().is_busy = true;
    it.edit(port(81)).await?;
    sleep(5 * MINUTE).await;
    assert!((20..40).contains(&it.count("apply")), "{} writes", it.count("apply"));
    assert_eq!(it.events("web").await?, "Ensuring");
    it.world().is_busy = false;
    sleep(15 * SECOND).await;
    assert_eq!(it.status("web").await?, format!("Ready {OLD}"));
    Ok(())
}
