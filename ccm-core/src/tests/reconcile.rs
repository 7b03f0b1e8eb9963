//! The service controller in memory, on a paused clock and at production's periods.

use std::collections::BTreeMap;
use std::sync::MutexGuard;
use std::time::Duration;

use anyhow::Result;
use sandbox::SERVICES;
use sandbox::objects::{self, ADDRESS_NAME, PAUSED, ingress, merged, text};
use sandbox::scenarios::annotated;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::cloud::{KEEP_ALIAS, World};
use super::host::Site;
use super::{has_finalizer, ready};
use crate::cloud::READ_LAG;
use crate::testing::Process;
use crate::{Error, Locked};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const ADDRESS_CHANGE_DELAY: Duration = Duration::from_secs(30);
const OLD: &str = "203.0.113.9";
const NEW: &str = "203.0.113.10";
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// A running controller, with three Nodes and the Service `web`.
struct Subject {
    process: Option<Process>,
    /// How often each event had come when they were last looked at.
    told: BTreeMap<String, u64>,
    site: Site,
}

impl Subject {
    /// `web` has been served for a minute, and the calls and events until now are forgotten.
    async fn served() -> Result<Self> {
        let mut subject = Self { site: Site::new().await?, process: None, told: BTreeMap::new() };
        subject.restart();
        sleep(MINUTE).await;
        assert_eq!(subject.status("web").await?, format!("Ready {OLD}"));
        subject.events("web").await?;
        subject.world().calls.clear();
        Ok(subject)
    }

    fn restart(&mut self) {
        self.process = None;
        self.process = Some(self.site.start(self.site.app(), &["--leader-elect=false"]));
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.site.world.locked()
    }

    fn count(&self, call: &str) -> usize {
        self.world().count(call)
    }

    /// Has `web` planned now, as the drift check would.
    fn wake(&self) {
        self.world().cluster().wake_service("default/web");
    }

    async fn add(&self, name: &str, patch: Value) -> Result<Value> {
        self.site.cluster.add_service(&merged(objects::service(name), patch)).await
    }

    async fn edit(&self, patch: Value) -> Result<Value> {
        self.site.cluster.patch_service("web", &patch).await
    }

    async fn delete(&self, name: &str) -> Result<()> {
        self.site.cluster.delete(&format!("{SERVICES}/{name}")).await
    }

    async fn join(&self, number: u8) -> Result<()> {
        let name = format!("worker-{number}");
        self.world().add_machine(&name, &format!("192.0.2.{number}"));
        self.site.cluster.add_node(&objects::node(&name)).await.map(drop)
    }

    async fn exclude(&self, node: &str) -> Result<Value> {
        self.site.cluster.patch_node(node, &json!({"metadata": {"labels": {EXCLUDED: ""}}})).await
    }

    /// The numbers of the Nodes that are members.
    fn members(&self, service: &str) -> String {
        let members = self.world().balancer(service).map(|it| it.members.clone());
        members.iter().flatten().filter_map(|member| member.chars().last()).collect()
    }

    /// The condition's reason and the addresses, or `gone`.
    async fn status(&self, name: &str) -> Result<String> {
        let service = self.site.cluster.find(&format!("{SERVICES}/{name}")).await?;
        let words =
            |it: Value| [vec![text(&ready(&it)["reason"])], ingress(&it)].concat().join(" ");
        Ok(service.map_or("gone".into(), words))
    }

    /// The reasons of the events since the last call, sorted. A Warning begins with `!`.
    async fn events(&mut self, name: &str) -> Result<String> {
        let path = format!("/api/v1/events?fieldSelector=involvedObject.name%3D{name}");
        let mut news = Vec::new();
        for event in self.site.cluster.list(&path).await? {
            let count = event["count"].as_u64().unwrap_or(1);
            if self.told.insert(objects::name(&event).to_owned(), count) != Some(count) {
                let sign = if event["type"] == "Warning" { "!" } else { "" };
                news.push(format!("{sign}{}", text(&event["reason"]).replace("LoadBalancer", "")));
            }
        }
        news.sort();
        Ok(news.join(" "))
    }
}

fn port(number: u16) -> Value {
    json!({"spec": {"ports": [{"port": number}]}})
}

fn named(name: &str, number: u16) -> Value {
    merged(annotated(json!({ADDRESS_NAME: name})), port(number))
}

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
        ("delegate", none, 1, "Ensured Ensuring", "Provisioning"),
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
        assert_eq!((it.count("plan"), it.status("web").await?), (0, format!("Paused {OLD}")));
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
