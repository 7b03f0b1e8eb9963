//! `hand-over` and `clusters`: an address has one owner, through moves and dead clusters.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::addresses::OTHER_CLUSTER;
use super::cleanup::{NO_CONTEXT, force_away};
use super::{annotated, populate, ready, remove_nodes, tear_down};
use crate::objects::{self, ADDRESS_NAME, KEEP_ADDRESS, items, merged, text};
use crate::{Fault, Naming, Output, Stage, until};

/// A taken name is refused, a dry run writes nothing, and a run that is cut off at any write can be
/// repeated. It needs a cloud that has named addresses.
pub async fn hand_over_to_another_name(stage: &Stage) -> Result<()> {
    let controller = stage.run(&["--leader-elect=false"])?;
    populate(stage, &["worker"], &[]).await?;
    let other = keep(stage, "shop").await?;
    stage.cluster.remove_service("shop").await?;
    if stage.cloud.abilities().credentials {
        hand_over(stage, &["default/shop", OTHER_CLUSTER]).await?;
        keep(stage, "shop").await?;
        stage.cluster.remove_service("shop").await?;
        refused(stage, &["default/shop", OTHER_CLUSTER], &format!("taken by address {other}"))
            .await?;
        stage.command(&["cleanup", "--yes", "default/shop"]).await?.expect_code(0)?;
        take_back(stage, "default/shop").await?.expect_code(0)?;
    }
    stage.add_service("api", annotated(json!({ADDRESS_NAME: "api"}))).await?;
    let (address, _) = tokio::try_join!(keep(stage, "web"), ready(stage, "api"))?;
    refused(stage, &["default/web", "default/www"], "in use by Service default/web").await?;
    stage.cluster.remove_service("web").await?;

    let before = named(stage).await?;
    refused(stage, &["default/web", "default/shop"], &format!("taken by address {other}")).await?;
    refused(stage, &["default/web", "default/api"], "is taken").await?;
    refused(stage, &["default/typo", "default/www"], "is not a kept address").await?;
    refused(stage, &[&address, &stage.cluster_id().await?], "the name is the same").await?;
    let words = ["hand-over", "default/web", "kube-public/www"];
    let dry = stage.command(&[&words[..], &["--dry-run", "-o", "json"]].concat()).await?;
    let steps = dry.expect_code(0)?.json()?["steps"].take();
    ensure!(!items(&steps).is_empty() && named(stage).await? == before, "a dry run: {steps}");

    let admin = format!("--kubeconfig={}", stage.cluster.admin_kubeconfig().display());
    let warnings = async |to: &str| {
        let dry = stage.command(&["hand-over", "default/web", to, "--dry-run", &admin]).await?;
        anyhow::Ok(dry.expect_code(0)?.stderr)
    };
    let (absent, present) = (warnings("shopp/www").await?, warnings("kube-public/www").await?);
    ensure!(
        absent.contains("no namespace shopp") && !present.contains("Warning"),
        "{absent}{present}"
    );
    if stage.cloud.abilities().credentials {
        let unknown = warnings(OTHER_CLUSTER).await?;
        ensure!(
            unknown.contains(&format!("or address has cluster ID {OTHER_CLUSTER}")),
            "{unknown}"
        );
    }

    let first = cut_off_at_each_write(stage, &words).await?;
    let is_plain = |step: &str| {
        first.lines().filter(|line| line.trim() == step).count() == 1 && !step.contains('=')
    };
    ensure!(items(&steps).iter().map(text).all(is_plain), "{steps} led to {first}");
    let again = stage.command(&words).await?.expect_code(0)?.stdout;
    ensure!(again.contains("Nothing to do"), "{again}");
    let after = named(stage).await?;
    ensure!(after == ["default/shop kept", "kube-public/www kept"], "{after:?}");

    ensure!(keep(stage, "web").await? != address, "the old name still has the address");
    let elsewhere = json!({"metadata": {"namespace": "kube-public"}});
    stage.add_service("www", merged(elsewhere, annotated(json!({KEEP_ADDRESS: "true"})))).await?;
    served_at(stage, "kube-public/www", &address).await?;
    stage.cluster.patch_service("kube-public/www", &annotated(json!({KEEP_ADDRESS: null}))).await?;
    let is_cleared = async || Ok(!named(stage).await?.iter().any(|it| it.contains("www")));
    until("the address is no longer kept", is_cleared).await?;
    for service in ["kube-public/www", "default/web"] {
        stage.cluster.remove_service(service).await?;
    }
    let release = ["cleanup", "--yes", "default/web", "default/shop"];
    stage.command(&release).await?.expect_code(0)?;
    tear_down(stage, controller).await
}

/// The dead cluster's load balancer on the address goes first, and no other. The cluster plays the
/// next owner too. It needs a cloud that has an API and named addresses.
pub async fn hand_over_from_a_dead_cluster(stage: &Stage) -> Result<()> {
    let controller = stage.run(&["--leader-elect=false"])?;
    populate(stage, &["worker"], &["bystander"]).await?;
    let (address, id) = (keep(stage, "web").await?, stage.cluster_id().await?);
    let bystander = stage.cluster.served("bystander").await?;
    stage.planned_nothing().await?;
    controller.stop().await?;
    tokio::try_join!(force_away(stage, "web"), force_away(stage, "bystander"))?;

    let next = stage.cluster.another().await?;
    let context = format!("--kubeconfig={}", next.admin_kubeconfig().display());
    let words =
        ["hand-over", "default/web", OTHER_CLUSTER, &format!("--cluster-id={id}"), &context];
    stage.cloud.traffic().clear();
    refused(stage, &words[1..], "may be alive").await?;
    ensure!(stage.cloud.traffic().writes().is_empty(), "it wrote while the cluster had machines");

    // The cluster that replaces it has a machine of the same name.
    remove_nodes(stage).await?;
    let machine = stage.cloud.add_machine("worker").await?;
    let provider_id = json!({"spec": {"providerID": machine.provider_id}});
    next.add_node(&merged(stage.cloud.node(&machine), provider_id)).await?;
    cut_off_at_each_write(stage, &words).await?;
    ensure!(stage.holds(&bystander).await?, "a load balancer on another address was deleted");

    take_back(stage, "default/web").await?.expect_code(0)?;
    let controller = stage.run(&["--leader-elect=false"])?;
    stage.cluster.add_node(&stage.cloud.node(&machine)).await?;
    stage
        .add_service("web", annotated(json!({KEEP_ADDRESS: "false", ADDRESS_NAME: "web"})))
        .await?;
    served_at(stage, "web", &address).await?;
    stage.command(&["cleanup", "--yes"]).await?.expect_code(0)?;
    tear_down(stage, controller).await
}

/// A Service takes a name while an address is being handed to it. `hand-over` fails, `cleanup` shows
/// both addresses, and the idle one can be released. It needs a cloud that has an API and named
/// addresses.
pub async fn two_addresses_of_one_name(stage: &Stage) -> Result<()> {
    let controller = stage.run(&["--leader-elect=false"])?;
    populate(stage, &["worker"], &[]).await?;
    let idle = keep(stage, "web").await?;
    stage.cluster.remove_service("web").await?;
    hand_over(stage, &["default/web", OTHER_CLUSTER]).await?;
    let traffic = stage.cloud.traffic();
    let mut delay = Some(Fault::Delay(Duration::from_secs(8)));
    traffic.clear();
    traffic.inject(move |call| delay.take_if(|_| call.is_write()));
    let overtake = async {
        until("the first write is under way", || async { Ok(!traffic.writes().is_empty()) })
            .await?;
        keep(stage, "web").await
    };
    let (late, used) = tokio::try_join!(take_back(stage, "default/web"), overtake)?;
    let refusal = late.expect_code(1)?.stderr;
    ensure!(refusal.contains(&format!("taken by address {used}")), "{refusal}");
    traffic.heal();

    let mut expected = [format!("{idle} kept"), format!("{used} in-use")];
    expected.sort();
    let listed = named(stage).await?;
    ensure!(listed == expected, "{listed:?}");
    for (name, why) in [("default/web", "give the address"), (&*used, "is in use")] {
        let refusal = stage.command(&["cleanup", "--yes", name]).await?.expect_code(1)?.stderr;
        ensure!(refusal.contains(why), "{refusal}");
    }
    stage.command(&["cleanup", "--yes", &idle]).await?.expect_code(0)?;
    until("the idle address is released", || async { Ok(!stage.holds(&idle).await?) }).await?;
    served_at(stage, "web", &used).await?;
    stage.cluster.remove_service("web").await?;
    stage.command(&["cleanup", "--yes", &used]).await?.expect_code(0)?;
    tear_down(stage, controller).await
}

/// With no kubeconfig, `clusters` finds a cluster while it runs and after its machines have gone. It
/// needs a cloud that has an API.
pub async fn clusters(stage: &Stage, name: &str) -> Result<()> {
    let controller = stage.run(&["--leader-elect=false", &format!("--cluster-name={name}")])?;
    populate(stage, &["worker"], &["web"]).await?;
    let (id, has_names) = (stage.cluster_id().await?, stage.cloud.naming() != Naming::None);
    let mut expected = vec![json!([id, name, "alive"])];
    if has_names {
        keep(stage, "shop").await?;
        stage.cluster.remove_service("shop").await?;
        hand_over(stage, &["default/shop", OTHER_CLUSTER]).await?;
        expected.push(json!([OTHER_CLUSTER, null, "unknown"]));
    }
    controller.stop().await?;
    let lists = async |expected: &[Value]| {
        let report = stage.command(&["clusters", "-o", "json", NO_CONTEXT]).await?;
        let report = report.expect_code(0)?.json()?;
        let row = |it: &Value| json!([it["id"], it["name"], it["state"]]);
        let rows = Vec::from_iter(items(&report["clusters"]).iter().map(row));
        ensure!(
            rows.len() == expected.len() && rows.iter().all(|it| expected.contains(it)),
            "{report}"
        );
        Ok(())
    };
    stage.cloud.traffic().clear();
    lists(&expected).await?;
    let table = stage.command(&["clusters"]).await?.expect_code(0)?.stdout;
    ensure!(table.contains(&id) && table.contains("named default/shop") == has_names, "{table}");
    ensure!(table.contains("route for") == stage.cloud.routes().is_some(), "{table}");
    ensure!(stage.cloud.traffic().writes().is_empty(), "`clusters` wrote to the cloud");

    force_away(stage, "web").await?;
    remove_nodes(stage).await?;
    expected[0][2] = "dead".into();
    lists(&expected).await?;
    let clean = ["cleanup", "--yes", &format!("--cluster-id={id}"), NO_CONTEXT];
    stage.command(&clean).await?.expect_code(0)?;
    lists(&expected[1..]).await?;
    let again = stage.command(&clean).await?.expect_code(0)?.stdout;
    ensure!(
        again.contains("nothing of that cluster ID") && again.contains("`clusters`"),
        "{again}"
    );
    if has_names {
        let as_other = format!("--cluster-id={OTHER_CLUSTER}");
        stage.command(&["cleanup", "--yes", &as_other, "default/shop"]).await?.expect_code(0)?;
    }
    Ok(())
}

/// Creates a Service that keeps its address, and returns the address.
async fn keep(stage: &Stage, service: &str) -> Result<String> {
    stage.add_service(service, annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    ready(stage, service).await?;
    stage.cluster.served(service).await
}

async fn served_at(stage: &Stage, service: &str, address: &str) -> Result<()> {
    let object = ready(stage, service).await?;
    ensure!(objects::ingress(&object) == [address], "{service} is not at {address}: {object}");
    stage.converged().await
}

async fn hand_over(stage: &Stage, words: &[&str]) -> Result<()> {
    stage.command(&[&["hand-over"], words].concat()).await?.expect_code(0).map(drop)
}

/// Hands an address from the other cluster, which has no machines, to this one.
async fn take_back(stage: &Stage, name: &str) -> Result<Output> {
    let (own, as_other) = (stage.cluster_id().await?, format!("--cluster-id={OTHER_CLUSTER}"));
    stage.command(&["hand-over", name, &own, &as_other, NO_CONTEXT]).await
}

async fn refused(stage: &Stage, words: &[&str], why: &str) -> Result<()> {
    let refusal = stage.command(&[&["hand-over"], words].concat()).await?.expect_code(1)?.stderr;
    ensure!(refusal.contains(why), "{refusal}");
    Ok(())
}

/// The name and state of each thing that `cleanup` lists, sorted.
async fn named(stage: &Stage) -> Result<Vec<String>> {
    let report = stage.command(&["cleanup", "-o", "json"]).await?.json()?;
    let row = |it: &Value| format!("{} {}", text(&it["name"]), text(&it["state"]));
    let mut rows = Vec::from_iter(items(&report["items"]).iter().map(row));
    rows.sort();
    Ok(rows)
}

/// Repeats a command until it succeeds. Each run gets one write through, and never learns of that.
/// Returns what the first run printed to standard error.
async fn cut_off_at_each_write(stage: &Stage, words: &[&str]) -> Result<String> {
    let mut runs = Vec::new();
    while runs.len() < 10 {
        let mut first = Some(Fault::LostAnswer);
        stage
            .cloud
            .traffic()
            .inject(move |call| call.is_write().then(|| first.take().unwrap_or(Fault::Disconnect)));
        let output = stage.command(words).await?;
        stage.cloud.traffic().heal();
        runs.push(output.stderr.clone());
        if output.expect_code(0).is_ok() {
            return Ok(runs.swap_remove(0));
        }
    }
    anyhow::bail!("the command never succeeded: {runs:#?}")
}
