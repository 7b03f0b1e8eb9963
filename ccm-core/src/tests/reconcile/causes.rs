//! What each kind of change leads to: the writes, the events and the status.

use super::*;

#[tokio::test(flavor = "local", start_paused = true)]
async fn each_cause_has_its_writes_events_and_status() -> Result<()> {
    type Trouble = fn(&mut World);
    let none: Trouble = |_| ();
    let unreadable: Trouble = |it| {
        it.fail("plan web", Error::transient("503"));
        it.fail("plan new", Error::transient("503"));
    };
    let unwritable: Trouble = |it| it.fail("apply web", Error::denied("403"));
    let blind: Trouble = |it| (it.machines, it.balancers) = Default::default();
    let building: Trouble = |it| _ = it.pending.insert("new".into());
    let drifted: Trouble = |it| it.balancers.values_mut().for_each(|it| it.members.clear());
    let moved: Trouble = |it| it.balancers.values_mut().for_each(|it| it.address = NEW.into());
    let lost: Trouble = |it| it.balancers.clear();
    #[rustfmt::skip]
    let rows = [
        // what happens, the cloud's trouble, then the writes, events and status after 0.6 s
        ("create", none, 1, "Ensured Ensuring", "Ready 203.0.113.9"),
        ("create", building, 1, "Ensuring", "Provisioning"),
        ("create", unreadable, 0, "!SyncFailed Ensuring", "CloudError"),
        ("create", blind, 0, "!MachinesNotVisible Ensuring", "MachinesNotVisible"),
        ("delegate", none, 1, "Ensuring", "Provisioning"),
        ("restart", none, 0, "", "Ready 203.0.113.9"),
        ("restart", unreadable, 0, "", "Ready 203.0.113.9"),
        ("check", none, 0, "", "Ready 203.0.113.9"),
        ("check", unreadable, 0, "", "Ready 203.0.113.9"),
        ("check", blind, 0, "!MachinesNotVisible", "Ready 203.0.113.9"),
        ("check", drifted, 1, "!DriftDetected Ensured Ensuring", "Ready 203.0.113.9"),
        ("check", lost, 0, "", "Ready 203.0.113.9"),
        ("check", moved, 0, "!AddressChanged", "Ready 203.0.113.10"),
        ("label", none, 0, "", "Ready 203.0.113.9"),
        ("label", lost, 0, "", "Ready 203.0.113.9"),
        ("port", none, 1, "Ensured Ensuring", "Ready 203.0.113.9"),
        ("refuse", none, 0, "!SyncFailed", "InvalidConfiguration 203.0.113.9"),
        ("refuse", moved, 0, "!AddressChanged !SyncFailed", "InvalidConfiguration 203.0.113.10"),
        ("exclude", none, 1, "Updated", "Ready 203.0.113.9"),
        ("delete", none, 1, "Deleting", "Ready 203.0.113.9"),
        ("delete", lost, 0, "", "Ready 203.0.113.9"),
        ("delete", unwritable, 1, "!SyncFailed Deleting", "AccessDenied 203.0.113.9"),
    ];
    for (row, (cause, trouble, writes, events, status)) in rows.into_iter().enumerate() {
        let mut it = Subject::served().await?;
        trouble(&mut it.world());
        match cause {
            "create" => _ = it.add("new", json!({})).await?,
            "delegate" => _ = it.add("new", annotated(json!({"delegate": ""}))).await?,
            "restart" => it.restart(),
            "check" => it.wake(),
            "label" => _ = it.edit(json!({"metadata": {"labels": {"team": "a"}}})).await?,
            "port" => _ = it.edit(port(81)).await?,
            "refuse" => _ = it.edit(annotated(json!({"refuse": "no"}))).await?,
            "exclude" => _ = it.exclude("worker-1").await?,
            _ => it.delete("web").await?,
        }
        sleep(SECOND * 6 / 10).await;
        let name = if ["create", "delegate"].contains(&cause) { "new" } else { "web" };
        let found = (it.count("apply"), it.events(name).await?, it.status(name).await?);
        assert_eq!(found, (writes, events.into(), status.into()), "row {row}: {cause}");
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_edit_during_a_slow_job_loses_no_change_of_the_nodes() -> Result<()> {
    let it = Subject::served().await?;
    it.world().job_time = 8 * SECOND;
    it.join(4).await?;
    sleep(2 * SECOND).await;
    assert_eq!(it.count("apply web"), 1);
    it.edit(json!({"metadata": {"labels": {"team": "a"}}})).await?;
    sleep(SECOND).await;
    it.join(5).await?;
    it.exclude("worker-1").await?;
    sleep(30 * SECOND).await;
    assert_eq!(
        (it.members("web"), it.status("web").await?),
        ("2345".into(), format!("Ready {OLD}"))
    );
    assert_eq!(it.count("apply web"), 2);
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn ready_is_published_only_for_the_latest_inputs() -> Result<()> {
    for is_edit in [true, false] {
        let it = Subject::served().await?;
        it.world().job_time = 8 * SECOND;
        it.add("new", json!({})).await?;
        sleep(2 * SECOND).await;
        match is_edit {
            true => _ = it.site.cluster.patch_service("new", &port(81)).await?,
            false => it.join(4).await?,
        }
        it.site.cluster.wait_service("new", "is Ready", |it| ready(it)["status"] == "True").await?;
        let port = it.world().balancer("new").unwrap().ports[0];
        let found = (port, it.members("new"));
        assert_eq!(found, if is_edit { (81, "123".into()) } else { (80, "1234".into()) });
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_load_balancer_that_has_moved_is_followed_whatever_becomes_of_the_plan() -> Result<()> {
    for is_busy in [false, true] {
        let it = Subject::served().await?;
        it.world()
            .balancers
            .values_mut()
            .for_each(|it| (it.address, it.ports) = (NEW.into(), vec![]));
        match is_busy {
            true => it.world().is_busy = true,
            false => it.world().fail("apply web", Error::invalid("refused")),
        }
        it.wake();
        sleep(SECOND).await;
        let reason = if is_busy { "Provisioning" } else { "InvalidConfiguration" };
        assert_eq!(it.status("web").await?, format!("{reason} {NEW}"));
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_pause_holds_back_every_change_and_the_deletion_until_it_ends() -> Result<()> {
    for deletes in [false, true] {
        let mut it = Subject::served().await?;
        it.edit(merged(annotated(json!({PAUSED: "true"})), port(81))).await?;
        if deletes {
            it.delete("web").await?;
        }
        sleep(20 * MINUTE).await;
        assert_eq!((it.count("apply"), it.status("web").await?), (0, format!("Paused {OLD}")));
        assert!(it.count("plan") <= 1, "a pause reads the members once");
        it.edit(annotated(json!({PAUSED: null}))).await?;
        sleep(MINUTE).await;
        let events = if deletes { "Deleted Deleting" } else { "Ensured Ensuring" };
        assert_eq!((it.count("apply"), it.events("web").await?), (1, events.into()));
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_service_that_goes_while_paused_keeps_its_load_balancer_and_frees_its_name() -> Result<()>
{
    let it = Subject::served().await?;
    it.edit(annotated(json!({PAUSED: "true"}))).await?;
    it.delete("web").await?;
    sleep(MINUTE).await;
    it.edit(json!({"metadata": {"finalizers": null}})).await?;
    sleep(MINUTE).await;
    it.add("web", json!({})).await?;
    sleep(MINUTE).await;
    assert_eq!(it.status("web").await?, format!("Ready {OLD}"));
    assert_eq!(it.world().balancers.len(), 2);
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_change_that_leaves_the_members_as_they_are_costs_no_plan() -> Result<()> {
    let it = Subject::served().await?;
    it.site.cluster.patch_node("worker-1", &json!({"metadata": {"labels": {"a": "b"}}})).await?;
    sleep(MINUTE).await;
    assert_eq!(it.count("plan"), 0);
    it.exclude("worker-1").await?;
    sleep(MINUTE).await;
    assert_eq!(it.count("plan"), 1);
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_edit_made_while_no_controller_ran_is_no_drift() -> Result<()> {
    let mut it = Subject::served().await?;
    it.process = None;
    it.edit(port(81)).await?;
    it.restart();
    sleep(MINUTE).await;
    assert_eq!((it.count("apply"), it.events("web").await?), (1, "Ensured Ensuring".into()));
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_quick_write_costs_no_condition_however_long_the_service_has_waited() -> Result<()> {
    let it = Subject::served().await?;
    it.world().pending.insert("new".into());
    it.add("new", json!({})).await?;
    sleep(MINUTE).await;
    let before = it.site.cluster.service("new").await?;
    it.world().balancers.values_mut().for_each(|it| it.members.clear());
    it.world().job_time = SECOND / 10;
    it.world().cluster().wake_service("default/new");
    sleep(SECOND).await;
    assert_eq!((it.members("new"), it.site.cluster.service("new").await?), ("123".into(), before));
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_members_are_chosen_once_for_a_new_service() -> Result<()> {
    let it = Subject::served().await?;
    it.world().member_choices = 0;
    it.add("new", json!({})).await?;
    sleep(MINUTE).await;
    assert_eq!(it.status("new").await?, format!("Ready {OLD}"));
    assert_eq!(it.world().member_choices, 1);
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn where_reads_cannot_lag_a_repair_takes_one_observation() -> Result<()> {
    let it = Subject::served().await?;
    it.world().is_consistent = true;
    it.world().balancers.values_mut().for_each(|it| it.members.clear());
    it.wake();
    sleep(MINUTE).await;
    assert_eq!((it.count("plan"), it.count("apply")), (1, 1));
    Ok(())
}
