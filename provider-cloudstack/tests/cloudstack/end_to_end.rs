//! The binary, with a real API server, under the Go manifest's RBAC and flags.

use std::time::Duration;

use anyhow::Result;
use sandbox::{Access, Fault, Moment, Options, Simulator, Stage, objects, scenarios, until};
use sandbox_cloudstack::{CloudStack, Variety};
use serde_json::{Value, json};

use crate::world::{ACQUIRED, NOTHING, assert_says};

async fn stage_with(variety: Variety, options: Options) -> Result<Stage<CloudStack>> {
    let stage =
        Stage::<CloudStack>::start_with(env!("CARGO_BIN_EXE_ccm-cloudstack"), options).await?;
    variety.install(&mut stage.cloud.state());
    stage.write_files(Access::Valid)?;
    Ok(stage)
}

pub async fn stage_of(variety: Variety) -> Result<Stage<CloudStack>> {
    stage_with(variety, Options::default()).await
}

async fn stage() -> Result<Stage<CloudStack>> {
    stage_of(Variety::V4_22).await
}

#[tokio::test]
async fn nodes_and_services_live_and_die_on_4_22() -> Result<()> {
    let stage = stage().await?;
    scenarios::life_cycle(&stage).await?;
    scenarios::condition(&stage).await
}

#[tokio::test]
async fn nodes_and_services_live_and_die_on_4_17() -> Result<()> {
    scenarios::life_cycle(&stage_of(Variety::V4_17).await?).await
}

#[tokio::test]
async fn nodes_and_services_live_and_die_under_the_kubernetes_services_role() -> Result<()> {
    let stage = stage_of(Variety::KubernetesService).await?;
    scenarios::life_cycle(&stage).await?;
    let report = stage.command(&["check"]).await?.expect_code(0)?.text();
    assert_says(report, &["listCapabilities", "listPortForwardingRules"]);
    Ok(())
}

#[tokio::test]
async fn cleanup_releases_the_addresses_of_a_role_that_may_not_tag() -> Result<()> {
    scenarios::cleanup(&stage_of(Variety::KubernetesService).await?).await?;
    scenarios::proof_before_a_loss(&stage_of(Variety::KubernetesService).await?).await
}

#[tokio::test]
async fn the_charts_rbac_is_enough_in_a_vpc_on_4_20() -> Result<()> {
    scenarios::life_cycle_under_chart(&mut stage_of(Variety::V4_20).await?).await
}

#[tokio::test]
async fn empty_listings_neither_move_a_service_nor_end_its_deletion() -> Result<()> {
    let stage = stage().await?;
    let (cluster, traffic) = (&stage.cluster, stage.cloud.traffic());
    stage.join("w1").await?;
    let controller = stage.run(&[])?;
    stage.add_service("web", Value::Null).await?;
    let ip = cluster.served("web").await?;
    let hide_everything_once = || {
        traffic.fail("listLoadBalancerRules", 1, Fault::Forged(r#"{"response": {}}"#));
        traffic.fail("listPublicIpAddresses", 2, Fault::Forged(r#"{"response": {}}"#));
    };

    hide_everything_once();
    cluster.patch_service("web", &scenarios::moved_port(&cluster.service("web").await?)).await?;
    stage.converged().await?;
    assert_eq!((cluster.served("web").await?, traffic.count("associateIpAddress")), (ip, 1));

    hide_everything_once();
    cluster.remove_service("web").await?;
    until("the Service is gone", || async { Ok(cluster.service("web").await.is_err()) }).await?;
    assert_eq!(stage.cloud.state().acquired().count(), 0);
    controller.stop().await
}

#[tokio::test]
async fn a_mistyped_secret_does_not_replace_the_one_that_works() -> Result<()> {
    let stage = stage().await?;
    stage.join("w1").await?;
    let controller = stage.run(&[])?;
    stage.cluster.initialized("w1").await?;

    stage.write_files(Access::WrongKey)?;
    let event = stage.cluster.wait_event("cloud-controller-manager", "ReloadRefused").await?;
    assert_says(event.message, &["HTTP 401", "secret-key"]);
    stage.add_service("web", Value::Null).await?;
    stage.converged().await?;
    controller.stop().await
}

#[tokio::test]
async fn an_address_that_is_kept_in_a_terminating_namespace_is_logged() -> Result<()> {
    let stage = stage().await?;
    let cluster = &stage.cluster;
    stage.join("w1").await?;
    let controller = stage.run(&[])?;
    cluster.create("/api/v1/namespaces", &json!({"metadata": {"name": "shop"}})).await?;
    stage.add_service("web", json!({"metadata": {"namespace": "shop"}})).await?;
    let ip = cluster.served("shop/web").await?;
    for address in stage.cloud.state().addresses.values_mut().filter(|address| address.ip == ip) {
        address.forwarded_ports.push(22);
    }

    cluster.delete("/api/v1/namespaces/shop").await?;
    cluster.remove_service("shop/web").await?;
    controller.logged(&format!("address {ip} is kept")).await?;
    assert_eq!(stage.cloud.leftovers().await?, [ip]);
    // The refused event would fail the check that a clean stop makes.
    controller.terminate().await.map(drop)
}

#[test]
fn the_help_names_the_binary() -> Result<()> {
    let output =
        std::process::Command::new(env!("CARGO_BIN_EXE_ccm-cloudstack")).arg("--help").output()?;
    let help = String::from_utf8(output.stdout)?;
    assert!(help.contains("ccm-cloudstack") && !help.contains("ccm-external"), "{help}");
    Ok(())
}

#[tokio::test]
async fn a_refusal_holds_back_only_what_is_refused() -> Result<()> {
    scenarios::refusals(&stage().await?).await
}

#[tokio::test]
async fn one_new_name_gets_one_address() -> Result<()> {
    scenarios::one_name(&stage().await?).await
}

#[tokio::test]
async fn day_two() -> Result<()> {
    let stage = stage().await?;
    scenarios::day_two(&stage).await
}

#[tokio::test]
async fn the_clusters_id_outlasts_its_service() -> Result<()> {
    let stage = stage().await?;
    scenarios::lasting_id(&stage).await
}

#[tokio::test]
async fn a_copied_service_takes_no_address() -> Result<()> {
    let stage = stage().await?;
    scenarios::copied_services(&stage).await
}

#[tokio::test]
async fn a_restore_of_etcd_takes_back_no_address() -> Result<()> {
    let stage = stage().await?;
    scenarios::restore_after_hand_over(&stage).await
}

#[tokio::test]
async fn hand_over_to_another_name() -> Result<()> {
    scenarios::hand_over_to_another_name(&stage().await?).await
}

#[tokio::test]
async fn hand_over_from_a_dead_cluster() -> Result<()> {
    scenarios::hand_over_from_a_dead_cluster(&stage().await?).await
}

#[tokio::test]
async fn hand_over_races_to_one_name() -> Result<()> {
    scenarios::two_addresses_of_one_name(&stage().await?).await
}

#[tokio::test]
async fn clusters_are_listed() -> Result<()> {
    let options = Options { has_routes: true, ..Options::default() };
    let binary = env!("CARGO_BIN_EXE_ccm-cloudstack");
    scenarios::clusters(&Stage::<CloudStack>::start_with(binary, options).await?, "blue").await
}

#[tokio::test]
async fn proof_before_a_loss() -> Result<()> {
    let stage = stage().await?;
    scenarios::proof_before_a_loss(&stage).await
}

#[tokio::test]
async fn the_commands_tell_the_truth() -> Result<()> {
    let stage = stage().await?;
    scenarios::check(&stage).await?;
    scenarios::instances(&stage).await?;
    scenarios::options(&stage).await?;
    scenarios::plan(&stage).await?;

    // Nothing listens at the configured URL, so only the proxy, which is the simulator, can have answered.
    let (url, config) = (stage.cloud.url(), stage.cloud.config());
    stage.cloud.add_machine("behind-a-proxy").await?;
    stage.files.write(
        "cloud-config",
        format!("{config}api-url = http://127.0.0.1:{}/client/api\n", sandbox::free_port()?),
    )?;
    let proxied = stage
        .invocation(Access::Valid)
        .args(&["instances"])
        .env("HTTP_PROXY", url.trim_end_matches("/client/api"));
    assert_says(proxied.output().await?.expect_code(0)?.text(), &["behind-a-proxy"]);
    Ok(())
}

#[tokio::test]
async fn restarts_are_silent_and_credentials_reload() -> Result<()> {
    let stage = stage().await?;
    scenarios::silent_restart(&stage).await?;
    scenarios::credential_reload(&stage).await
}

#[tokio::test]
async fn an_address_survives_a_kill_and_a_full_pool_is_explained() -> Result<()> {
    let stage = stage_with(
        Variety::V4_22,
        Options { job_time: Duration::from_millis(100), ..Options::default() },
    )
    .await?;
    let (cluster, traffic) = (&stage.cluster, stage.cloud.traffic());
    stage.join("w1").await?;
    let flags = ["--leader-elect=false", "--cloud-provider=cloudstack"];

    let doomed = std::sync::Arc::new(stage.run(&flags)?);
    let victim = doomed.clone();
    traffic.around_writes(move |moment, _| {
        (moment == Moment::After).then(|| victim.kill()).map(|()| Fault::LostAnswer)
    });
    stage.add_service("web", Value::Null).await?;
    doomed.exited().await?;
    traffic.heal();
    let controller = stage.run(&flags)?;
    let ip = cluster.served("web").await?;
    assert_eq!((traffic.count("associateIpAddress"), crate::harm::acquired(&stage)), (1, vec![ip]));

    stage.cloud.state().settings.address_limit = 1;
    stage.add_service("pinned", json!({"spec": {"loadBalancerIP": "198.18.0.200"}})).await?;
    let is_explained = |service: &Value| {
        objects::text(&objects::condition(service, "LoadBalancerReady")["message"])
            .contains("raise the limit")
    };
    cluster.wait_service("pinned", "the limit is explained", is_explained).await?;
    assert_says(stage.command(&["check"]).await?.text(), &["pinned", "HTTP 532"]);
    stage.cloud.state().settings.address_limit = 2;
    assert_eq!(cluster.served("pinned").await?, "198.18.0.200");
    assert_eq!(
        cluster.service("pinned").await?["metadata"]["annotations"],
        json!({ACQUIRED: "true", "ccm.k8s.rs/served-class": ""})
    );

    cluster.remove_service("pinned").await?;
    cluster.remove_service("web").await?;
    assert_eq!(stage.cloud.leftovers().await?, NOTHING);
    controller.stop().await
}

#[tokio::test]
async fn input_without_end_is_refused_within_a_memory_cap() -> Result<()> {
    let stage = stage().await?;
    scenarios::huge_config(&stage).await?;
    let page = r#"{"response": {"count": 999999999, "virtualmachine": [{"id": "again"}]}}"#;
    scenarios::endless_paging(&stage, "listVirtualMachines", page, "limit of 1000 pages").await?;
    // Each item is a few bytes on the wire, and far more in memory.
    let nics = format!(r#"{{"id":"a","nic":[{}{{}}]}},"#, "{},".repeat(50_000));
    for (item, count, refusal) in [
        ("{},", (8 << 20) / 3, "2000000 JSON values"),
        ("{},", 200_000, "has no id"),
        (r#"{"id":"a"},"#, 150_000, "100000 items"),
        (&nics, 4, "no machine named paged"),
    ] {
        let items = item.repeat(count);
        let page = format!(r#"{{"response":{{"virtualmachine":[{items}{{"id":"z"}}]}}}}"#);
        scenarios::endless_paging(&stage, "listVirtualMachines", page.leak(), refusal).await?;
    }
    scenarios::endless_answers(&stage).await
}

#[tokio::test(flavor = "multi_thread")]
async fn what_asks_to_be_internal_gets_no_public_address() -> Result<()> {
    // The simulated tier of a cluster with routes offers both schemes.
    let options = Options { has_routes: true, ..Options::default() };
    let binary = env!("CARGO_BIN_EXE_ccm-cloudstack");
    let stage = Stage::<CloudStack>::start_with(binary, options).await?;
    scenarios::internal(&stage, scenarios::Addresses::PublicOrPrivate).await
}
