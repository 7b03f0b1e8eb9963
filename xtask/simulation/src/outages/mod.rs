//! Outages as an operator on call meets them. In each, the first screen of `status` or `check` names
//! the cause and the remedy, and one of the chart's alerts fires. Before it, all of them are silent.

mod health;
mod leader;
mod site;

use anyhow::{Result, ensure};
use sandbox::objects::{self, ADDRESS_NAME, PAUSED, is_initialized, merged};
use sandbox::scenarios::annotated;
use sandbox::{Access, Options, Simulator, yaml_documents};
use sandbox_cloudstack::CloudStack;
use sandbox_darvaza::Darvaza;
use sandbox_harvester::Harvester;
use sandbox_rancher::Rancher;
use sandbox_stackit::Stackit;
use serde_json::json;
use tokio::time::sleep;

use self::site::{FILES, MINUTE, NODES, SLICES, Site};
use crate::keys::{EXCLUDED, NODE_SELECTOR, SOURCE_RANGES};
use crate::provider::Provider;

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_selector_matches_no_node_any_more() -> Result<()> {
    let site = Site::<Stackit>::healthy(Provider::Stackit).await?;
    site.cluster.patch_service("web", &annotated(json!({NODE_SELECTOR: "pool=edge"}))).await?;
    site.expect_problem("web", "NoEligibleNodes", "members", &[NODE_SELECTOR, "change that"])
        .await?;

    site.cluster.patch_node(NODES[0], &json!({"metadata": {"labels": {"pool": "edge"}}})).await?;
    sleep(MINUTE).await;
    let exit = site
        .expect_screen(&["status", "default/web"], &["in order", "pool=edge", "left out", NODES[1]])
        .await?;
    ensure!(exit.code == 0);
    site.expect_screen(&["status", "node/worker-2"], &["default/web", NODE_SELECTOR]).await?;
    site.expect_alerts("", 0)?;

    site.cluster.patch_service("web", &annotated(json!({NODE_SELECTOR: "pool in (a"}))).await?;
    sleep(MINUTE).await;
    site.expect_screen(&["status", "default/web"], &["BROKEN", "selector: pool=edge"]).await?;
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn every_node_has_the_exclusion_label() -> Result<()> {
    let site = Site::<CloudStack>::healthy(Provider::Cloudstack).await?;
    for node in NODES {
        site.cluster.patch_node(node, &json!({"metadata": {"labels": {EXCLUDED: ""}}})).await?;
    }
    site.add_service("new", json!({})).await?;
    for service in ["web", "new"] {
        site.expect_problem(service, "NoEligibleNodes", "members", &[EXCLUDED, "change that"])
            .await?;
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn every_machine_is_stopped() -> Result<()> {
    let site = Site::<CloudStack>::healthy(Provider::Cloudstack).await?;
    for node in NODES {
        site.cloud.set_running(node, false).await?;
        site.cluster.set_ready(node, false).await?;
    }
    site.expect_problem("web", "MembersStopped", "members", &["is stopped", "start one"]).await
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_cloud_reports_an_error() -> Result<()> {
    let site = Site::<Stackit>::healthy(Provider::Stackit).await?;
    let balancer = site.cloud.balancers(&[]).await?.remove(0);
    site.cloud.report_errors(&balancer.name, &["TYPE_INTERNAL"]);
    // Only the drift check sees it.
    sleep(10 * MINUTE).await;
    let phrases = ["STATUS_ERROR", "TYPE_INTERNAL", "ask STACKIT's support"];
    site.expect_problem("web", "LoadBalancerFailed", "load-balancer", &phrases).await
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_sharer_has_the_port() -> Result<()> {
    let site = Site::<CloudStack>::healthy(Provider::Cloudstack).await?;
    for service in ["first", "second"] {
        site.add_service(service, annotated(json!({ADDRESS_NAME: "shared"}))).await?;
        sleep(MINUTE).await;
    }
    let phrases = ["taken by Service default/first", "choose another port"];
    site.expect_problem("second", "PortConflict", "ports", &phrases).await
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_cloud_lacks_a_protocol() -> Result<()> {
    let site = Site::<Rancher>::healthy(Provider::Rancher).await?;
    site.add_service("dns", json!({"spec": {"ports": [{"port": 53, "protocol": "UDP"}]}})).await?;
    site.expect_problem(
        "dns",
        "InvalidConfiguration",
        "load-balancer",
        &["is UDP", "remove the port"],
    )
    .await
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_restriction_would_not_be_enforced() -> Result<()> {
    let site = Site::<Harvester>::healthy(Provider::Harvester).await?;
    site.add_service("admin", annotated(json!({SOURCE_RANGES: "192.0.2.0/24"}))).await?;
    let phrases = [SOURCE_RANGES, "spec.loadBalancerSourceRanges"];
    site.expect_problem("admin", "InvalidConfiguration", "load-balancer", &phrases).await
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_controllers_credentials_are_revoked() -> Result<()> {
    let site = Site::<CloudStack>::healthy(Provider::Cloudstack).await?;
    site.cloud.rotate_credentials().await?;
    site.cloud.revoke_old_credentials().await?;
    site.add_service("new", json!({})).await?;
    site.expect_problem("new", "AccessDenied", "load-balancer", &["401", "check"]).await
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn harvesters_token_has_minutes_left() -> Result<()> {
    /// It expires 13 minutes after the run began.
    const TOKEN: &str = "e30.eyJleHAiOjE4OTM0NTY3ODB9.c2ln";
    let site = Site::<Harvester>::healthy(Provider::Harvester).await?;
    let (host, flags) = site.host(&site.cloud);
    let (name, text) = site.cloud.launch(FILES.as_ref(), Access::Valid).files.remove(0);
    let mut config = yaml_documents(&text)?.remove(0);
    config["users"][0]["user"]["token"] = TOKEN.into();
    host.write_file(format!("{FILES}/{name}"), config.to_string());
    let check = host.start(site.provider.app(), flags.into_iter().chain(["check".into()])).await;
    let line = check.stdout.lines().find(|line| line.contains("credentials expire in"));
    ensure!(line.is_some_and(|it| it.contains("min; put new ones")), "{check:?}");
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn kube_vip_finds_no_pod() -> Result<()> {
    let site = Site::<Harvester>::healthy(Provider::Harvester).await?;
    let service = merged(site.cloud.service("new"), json!({"spec": {"selector": {"app": "new"}}}));
    site.cluster.create(SLICES, &objects::endpoint_slice(&service, &[])).await?;
    site.cluster.add_service(&service).await?;
    site.expect_problem("new", "NoReadyPod", "endpoints", &["no ready pod", "start a pod"]).await
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn no_controller_runs_and_a_service_is_pending() -> Result<()> {
    let mut site = Site::<Darvaza>::healthy(Provider::Darvaza).await?;
    site.kill_controller();
    site.add_service("new", json!({})).await?;
    sleep(5 * MINUTE).await;
    let phrases = ["default/new", "no controller holds the Lease", "start ccm-darvaza"];
    for words in [&["check"][..], &["status"], &["status", "default/new"]] {
        site.expect_screen(words, &phrases).await?;
    }
    site.expect_health("new", "Progressing").await?;
    site.expect_alert("HasNoLeader", "")
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_load_balancer_is_changed_by_hand_and_nothing_repairs_it() -> Result<()> {
    let mut site = Site::<CloudStack>::healthy(Provider::Cloudstack).await?;
    ensure!(site.cloud.tamper(&site.cloud.balancers(&[]).await?[0].name).await?);
    site.expect_screen(&["check"], &["warning", "default/web: still to do", "drift check"]).await?;
    site.kill_controller();
    sleep(5 * MINUTE).await;
    site.expect_screen(&["status"], &["Drifted", "still to do", "start ccm-cloudstack"]).await?;
    site.expect_alert("HasNoLeader", "")
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn another_provider_has_the_lease() -> Result<()> {
    let mut site = Site::<CloudStack>::healthy(Provider::Cloudstack).await?;
    site.kill_controller();
    let (host, flags) = site.host(&Darvaza::start(Options::default(), &site.cluster).await?);
    let only_nodes = "--controllers=cloud-node".to_owned();
    let _rival = host.start(Provider::Darvaza.app(), flags.into_iter().chain([only_nodes]));
    sleep(5 * MINUTE).await;
    site.start_controller();
    sleep(5 * MINUTE).await;
    let phrases = ["ccm-darvaza holds the Lease", "--leader-elect-resource-name"];
    ensure!(site.expect_screen(&["check"], &phrases).await?.code == 1);
    site.expect_alert("HasNoLeader", "")
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_tainted_node_has_another_providers_id() -> Result<()> {
    let site = Site::<Harvester>::healthy(Provider::Harvester).await?;
    let node = merged(objects::node("agent"), json!({"spec": {"providerID": "rke2://agent"}}));
    site.cluster.add_node(&node).await?;
    sleep(11 * MINUTE).await;
    for words in [&["check"][..], &["status", "node/agent"]] {
        site.expect_screen(
            words,
            &["still has the taint", "rke2://agent", "register the Node again"],
        )
        .await?;
    }
    site.expect_alert("NodeUninitialized", r#"name="agent""#)
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_node_of_a_hybrid_cluster_has_no_machine_and_the_advice_works() -> Result<()> {
    let site = Site::<Stackit>::healthy(Provider::Stackit).await?;
    let darvaza = Darvaza::start(Options::default(), &site.cluster).await?;
    let machine = darvaza.add_machine("metal").await?;
    site.cluster.add_node(&darvaza.node(&machine)).await?;
    sleep(11 * MINUTE).await;
    site.expect_screen(&["check"], &["no machine named metal", "--provider-id"]).await?;
    site.expect_alert("NodeUninitialized", r#"name="metal""#)?;

    site.cluster.patch_node("metal", &json!({"spec": {"providerID": machine.provider_id}})).await?;
    let (host, flags) = site.host(&darvaza);
    let own =
        ["--controllers=cloud-node", "--leader-elect-resource-name=darvaza"].map(str::to_owned);
    let _other = host.start(Provider::Darvaza.app(), flags.into_iter().chain(own));
    sleep(MINUTE).await;
    ensure!(site.cluster.node("metal").await?.as_ref().is_some_and(is_initialized));
    ensure!(site.expect_screen(&["check"], &["1 not ours"]).await?.code == 0);
    site.expect_alerts("", 0)
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_pause_is_forgotten_while_every_node_is_replaced() -> Result<()> {
    let site = Site::<Rancher>::healthy(Provider::Rancher).await?;
    site.cluster.patch_service("web", &annotated(json!({PAUSED: "true"}))).await?;
    sleep(MINUTE).await;
    let is_warned = async || {
        anyhow::Ok(site.cluster.events("web").await?.iter().any(|it| it.reason == "StillPaused"))
    };
    ensure!(!is_warned().await?);
    site.join("worker-3").await?;
    for node in NODES {
        site.cluster.delete_node(node).await?;
    }
    sleep(MINUTE).await;
    ensure!(is_warned().await?);
    let phrases = ["forwards to no Node", "paused", "remove the annotation"];
    site.expect_problem("web", "MembersMissing", "members", &phrases).await?;
    site.expect_screen(&["plan"], &["waits: ", "A pause holds back"]).await.map(drop)
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_pause_outlasts_a_member_that_was_drained_first() -> Result<()> {
    let site = Site::<CloudStack>::healthy(Provider::Cloudstack).await?;
    site.cluster.patch_service("web", &annotated(json!({PAUSED: "true"}))).await?;
    site.join("worker-3").await?;
    for node in NODES {
        site.cluster.patch_node(node, &json!({"spec": {"unschedulable": true}})).await?;
    }
    sleep(62 * MINUTE).await;
    site.expect_health("web", "Suspended").await?;
    site.expect_alert("ServicePaused", r#"name="default/web""#)?;
    for node in NODES {
        site.cluster.delete_node(node).await?;
    }
    site.expect_problem("web", "MembersMissing", "members", &["paused"]).await
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn no_controller_runs_and_the_gate_holds_a_pod() -> Result<()> {
    const PODS: &str = "/api/v1/namespaces/default/pods";
    let mut site = Site::<CloudStack>::healthy(Provider::Cloudstack).await?;
    site.cluster.patch_service("web", &json!({"spec": {"externalTrafficPolicy": "Local"}})).await?;
    sleep(MINUTE).await;
    site.kill_controller();
    site.cluster.create(PODS, &objects::gated_pod("web-2", "web", NODES[1])).await?;
    site.cluster.patch(&format!("{PODS}/web-2/status"), &objects::containers_ready()).await?;
    sleep(5 * MINUTE).await;
    let phrases = ["ReadinessGateClosed", "holds back pod web-2", "start ccm-cloudstack"];
    site.expect_screen(&["status"], &phrases).await?;
    site.expect_alert("HasNoLeader", "")
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_leaders_cloud_config_is_broken_and_the_operators_is_not() -> Result<()> {
    let mut site = Site::<CloudStack>::healthy(Provider::Cloudstack).await?;
    let (host, flags) = site.host(&site.cloud);
    site.controller = Some(host.start(site.provider.app(), flags));
    sleep(MINUTE).await;
    let (name, text) = site.cloud.launch(FILES.as_ref(), Access::Valid).files.remove(0);
    host.write_file(format!("{FILES}/{name}"), "[{ \"this is no config\n");
    sleep(MINUTE).await;
    ensure!(site.expect_screen(&["check"], &["refused its own copy", "line 1"]).await?.code == 1);
    host.write_file(format!("{FILES}/{name}"), text);
    sleep(MINUTE).await;
    ensure!(site.command(&["check"]).await.code == 0);
    Ok(())
}

async fn shows_the_clouds_members<C: Simulator>(provider: Provider) -> Result<()> {
    let site = Site::<C>::healthy(provider).await?;
    let status = ["status", "default/web"];
    site.expect_screen(&status, &["ok     members        worker-1, worker-2\n"]).await?;
    site.cluster.patch_service("web", &annotated(json!({PAUSED: "true"}))).await?;
    sleep(MINUTE).await;
    site.join("worker-3").await?;
    site.cluster.delete_node(NODES[0]).await?;
    sleep(MINUTE).await;
    let phrases = ["Paused", "worker-1 (no Node), worker-2\n", "not in the cloud: worker-3\n"];
    site.expect_screen(&status, &phrases).await?;
    site.cluster.delete_node(NODES[1]).await?;
    let phrases = ["MembersMissing", "BROKEN  members", "remove the annotation"];
    site.expect_screen(&status, &phrases).await.map(drop)
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn status_shows_the_members_that_the_cloud_has() -> Result<()> {
    shows_the_clouds_members::<CloudStack>(Provider::Cloudstack).await?;
    shows_the_clouds_members::<Stackit>(Provider::Stackit).await?;
    shows_the_clouds_members::<Rancher>(Provider::Rancher).await
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn no_pod_is_ready() -> Result<()> {
    let site = Site::<Stackit>::healthy(Provider::Stackit).await?;
    site.cluster.delete(&format!("{SLICES}/web")).await?;
    let phrases = ["no ready pod has the labels app=web", "readiness", "BROKEN  endpoints"];
    ensure!(site.expect_screen(&["status", "default/web"], &phrases).await?.code == 1);
    let json: serde_json::Value = site.command(&["status", "-o", "json"]).await.stdout.parse()?;
    ensure!(json["services"][0]["problem"]["hop"] == "endpoints", "{json}");
    sleep(MINUTE).await;
    site.expect_alert("ServiceHasNoPod", r#"name="default/web""#)
}
