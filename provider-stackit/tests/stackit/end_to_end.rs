//! The binary on a real API server, under the rights of the Go manifest.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandbox::objects::{self, merged};
use sandbox::{Access, Fault, Invocation, Operation, Simulator, Stage, scenarios, until, until_ok};
use sandbox_stackit::{ACCOUNT, Nic, Quirk, Stackit};
use serde_json::{Value, json};

use crate::rig::{UID, assert_mentions, made_by_go};

async fn stage() -> Result<Stage<Stackit>> {
    Stage::start(env!("CARGO_BIN_EXE_ccm-stackit")).await
}

fn balancer_name(service: &Value) -> String {
    format!("k8s-svc-{}-{}", objects::uid(service), objects::name(service))
}

async fn has_members(stage: &Stage<Stackit>, service: &str, expected: &[&str]) -> Result<()> {
    until_ok("the targets are right", || async {
        let members = stage.balancer(service).await?.members.unwrap_or_default();
        ensure!(members.iter().eq(expected), "the targets are {members:?}");
        Ok(())
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn serves_a_cluster_under_the_go_manifest_and_the_chart() -> Result<()> {
    let mut stage = stage().await?;
    scenarios::life_cycle(&stage).await?;
    scenarios::condition(&stage).await?;
    scenarios::life_cycle_under_chart(&mut stage).await
}

#[tokio::test(flavor = "multi_thread")]
async fn day_two() -> Result<()> {
    let stage = stage().await?;
    scenarios::day_two(&stage).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusal_holds_back_only_what_is_refused() -> Result<()> {
    scenarios::refusals(&stage().await?).await
}

#[tokio::test(flavor = "multi_thread")]
async fn one_name_has_one_address() -> Result<()> {
    scenarios::one_name(&stage().await?).await
}

#[tokio::test(flavor = "multi_thread")]
async fn the_clusters_id_outlasts_its_service() -> Result<()> {
    let stage = stage().await?;
    scenarios::lasting_id(&stage).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copied_service_takes_no_address() -> Result<()> {
    let stage = stage().await?;
    scenarios::copied_services(&stage).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_of_etcd_takes_back_no_address() -> Result<()> {
    let stage = stage().await?;
    scenarios::restore_after_hand_over(&stage).await
}

#[tokio::test(flavor = "multi_thread")]
async fn hand_over_to_another_name() -> Result<()> {
    scenarios::hand_over_to_another_name(&stage().await?).await
}

#[tokio::test(flavor = "multi_thread")]
async fn hand_over_from_a_dead_cluster() -> Result<()> {
    scenarios::hand_over_from_a_dead_cluster(&stage().await?).await
}

#[tokio::test(flavor = "multi_thread")]
async fn hand_over_races_to_one_name() -> Result<()> {
    scenarios::two_addresses_of_one_name(&stage().await?).await
}

#[tokio::test(flavor = "multi_thread")]
async fn clusters_are_listed() -> Result<()> {
    scenarios::clusters(&stage().await?, "blue").await
}

#[tokio::test(flavor = "multi_thread")]
async fn proof_before_a_loss() -> Result<()> {
    let stage = stage().await?;
    scenarios::proof_before_a_loss(&stage).await
}

#[tokio::test(flavor = "multi_thread")]
async fn answers_the_operators_commands() -> Result<()> {
    let stage = stage().await?;
    scenarios::check(&stage).await?;
    scenarios::instances(&stage).await?;
    scenarios::options(&stage).await?;
    scenarios::plan(&stage).await?;

    stage.cloud.configure(|settings| settings.max_load_balancers = Some(0));
    let full = stage.command(&["check"]).await?.expect_code(0)?.text();
    assert_mentions(&full, &["all 0 load balancers are in use", "higher quota"]);
    stage.cloud.configure(|settings| settings.denied.extend(["nlb.loadbalancer.get"]));
    let denied = stage.command(&["check"]).await?.expect_code(1)?.text();
    assert_mentions(&denied, &["HTTP 403", "permission nlb.loadbalancer.get"]);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn restarts_silently_and_reloads_its_key() -> Result<()> {
    let stage = stage().await?;
    scenarios::silent_restart(&stage).await?;
    scenarios::credential_reload(&stage).await
}

/// The flags are exactly those of the Go Deployment, which leaves Nodes to someone else.
#[tokio::test(flavor = "multi_thread")]
async fn takes_over_without_a_write_and_follows_the_nodes_even_when_invalid() -> Result<()> {
    let stage = stage().await?;
    let cluster = &stage.cluster;
    let add_node = async |i: u8| {
        let addresses = json!([{"type": "InternalIP", "address": format!("10.0.0.{i}")}]);
        let patch = json!({"spec": {"taints": null}, "status": {"addresses": addresses}});
        cluster.add_node(&merged(objects::node(&format!("w{i}")), patch)).await
    };
    for i in 1..=3 {
        add_node(i).await?;
    }
    cluster.set_ready("w3", false).await?;
    let port = json!({"name": "http", "port": 80, "nodePort": 30080});
    let as_go_left_it = json!({
        "metadata": {"finalizers": [objects::CLEANUP_FINALIZER]},
        "spec": {"ports": [port], "loadBalancerIP": "192.0.2.7"},
    });
    let name = balancer_name(&stage.add_service("web", as_go_left_it).await?);
    stage.cloud.create_load_balancer(made_by_go(json!({"name": name})))?;
    let ingress = json!([{"ip": stage.cloud.load_balancer(&name)["externalAddress"]}]);
    let status = json!({"status": {"loadBalancer": {"ingress": ingress}}});
    cluster.patch("/api/v1/namespaces/default/services/web/status", &status).await?;

    let flags = [
        "--controllers=service-lb-controller",
        "--concurrent-service-syncs=3",
        "--authorization-always-allow-paths=/metrics",
    ];
    let mut invocation = stage.invocation(Access::Valid);
    invocation
        .args
        .retain(|flag| !flag.starts_with("--controllers") && !flag.starts_with("--authorization"));
    let invocation = invocation.args(&flags);
    let mut plan = invocation.clone();
    plan.args.insert(0, "plan".to_owned());
    plan.output().await?.expect_code(0)?;
    stage.clear_counts()?;

    let controller = invocation.spawn_with_metrics()?;
    let is_ready = |it: &Value| objects::condition(it, "LoadBalancerReady")["status"] == "True";
    cluster.wait_service("web", "it is ready", is_ready).await?;
    let calls: Vec<_> = stage.cloud.traffic().clear().into_iter().map(|it| it.operation).collect();
    assert_eq!(calls, ["GetAccessToken", "ListLoadBalancers", "ListServers", "ListSecurityGroups"]);
    cluster.wait_event("web", "spec.loadBalancerIP has no effect").await?;
    controller.metric_reaches("stackit_api_http_requests_total", "ListLoadBalancers", 1).await?;

    let timeout = "lb.stackit.cloud/tcp-idle-timeout";
    cluster.patch_service("web", &json!({"metadata": {"annotations": {timeout: "2h"}}})).await?;
    let refusal = cluster.wait_event("web", timeout).await?;
    assert_eq!(refusal.kind, "Warning");
    assert_mentions(&refusal.message, &["7200s", "write 3600s or less"]);
    cluster.set_ready("w3", true).await?;
    has_members(&stage, "web", &["w1", "w2", "w3"]).await?;
    let draining = json!({"status": {"conditions": [{"type": "Terminating", "status": "True"}]}});
    cluster.patch_strategic("/api/v1/nodes/w1/status", &draining).await?;
    has_members(&stage, "web", &["w2", "w3"]).await?;
    assert_eq!(stage.cloud.traffic().writes(), ["UpdateLoadBalancer"; 2]);

    cluster.remove_service("web").await?;
    assert_eq!(stage.cloud.load_balancer(&name), Value::Null);
    controller.stop().await
}

#[tokio::test(flavor = "multi_thread")]
async fn provisions_without_a_warning_and_reloads_the_remote_write_password() -> Result<()> {
    let stage = stage().await?;
    let (cluster, cloud) = (&stage.cluster, &stage.cloud);
    cloud.configure(|settings| settings.provisioning = Duration::MAX);
    let password = stage.files.write("password", "first-password")?;
    stage.files.write("cloud.yaml", cloud.cloud_config() + "  netwrokId: typo\n")?;
    let absent = stage.files.path().join("absent");
    let controller = stage
        .invocation(Access::Valid)
        .env("STACKIT_SERVICE_ACCOUNT_EMAIL", ACCOUNT)
        .env("STACKIT_FEDERATED_TOKEN_FILE", &absent.to_string_lossy())
        .env("STACKIT_REMOTEWRITE_ENDPOINT", "https://metrics.example/write")
        .env("STACKIT_REMOTEWRITE_USER", "writer")
        .env("STACKIT_REMOTEWRITE_PASSWORD_PATH", &password.to_string_lossy())
        .spawn_with_metrics()?;
    controller.logged("authenticating with the service account key").await?;
    assert_mentions(
        &controller.log(),
        &["loadBalancer.netwrokId", "passing over workload identity"],
    );

    // cloud-provider-stackit#994 and #1307
    let node = "worker-0.okd01.example.cloud";
    cloud.add_server(node);
    let storage = Nic::on("0e7304c0-0000-4000-8000-000000000002", "backup", "10.9.0.1");
    cloud.edit_server(node, |server| server.nics = vec![Nic::new("10.0.0.1"), storage])?;
    cluster.add_node(&objects::node(node)).await?;
    let initialized = cluster.initialized(node).await?;
    assert_eq!(objects::addresses(&initialized, "InternalIP"), ["10.9.0.1", "10.0.0.1"]);

    let name = balancer_name(&stage.add_service("web", Value::Null).await?);
    controller.metric_reaches("stackit_api_http_requests_total", "GetLoadBalancer", 3).await?;
    controller.metric_reaches("ccm_services_pending", "", 1).await?;
    cloud.configure(|settings| settings.provisioning = Duration::ZERO);
    cluster.served("web").await?;
    assert!(cluster.events("web").await?.iter().all(|event| event.kind == "Normal"));
    let target = json!({"displayName": "worker-0-okd01-example-cloud-2fb7617", "ip": "10.0.0.1"});
    assert_eq!(cloud.load_balancer(&name)["targetPools"][0]["targets"], json!([target]));

    for (errors, reason) in [(&["TYPE_INTERNAL"][..], "LoadBalancerFailed"), (&[], "Ready")] {
        cloud.report_errors(&name, errors);
        cluster
            .patch_service("web", &scenarios::annotated(json!({"example.com/look": reason})))
            .await?;
        let says = |it: &Value| objects::condition(it, "LoadBalancerReady")["reason"] == reason;
        let service = cluster.wait_service("web", reason, says).await?;
        assert_eq!(objects::ingress(&service).len(), 1);
    }

    cloud.traffic().clear();
    stage.files.write("password", "second-password")?;
    until("the new password is stored", || async {
        Ok(cloud.credentials().values().map(|it| &it.password).eq(["second-password"]))
    })
    .await?;
    assert_eq!(cloud.traffic().writes(), ["UpdateCredentials"]);
    stage.expect_no_secret("the Service", &cluster.service("web").await?.to_string())?;
    stage.expect_no_secret("the log", &controller.log())?;

    cluster.remove_service("web").await?;
    assert!(cloud.credentials().is_empty());
    controller.stop().await
}

#[tokio::test(flavor = "multi_thread")]
async fn input_without_end_is_refused_within_a_memory_cap() -> Result<()> {
    let stage = stage().await?;
    scenarios::huge_config(&stage).await?;
    let page = r#"{"nextPageId": "more"}"#;
    scenarios::endless_paging(&stage, "ListLoadBalancers", page, "limit of 1000 pages").await?;
    scenarios::endless_answers(&stage).await
}

/// Four faults that only the controllers and the provider together can get wrong.
#[tokio::test(flavor = "multi_thread")]
async fn outlasts_a_foreign_region_an_update_that_never_holds_and_false_404s() -> Result<()> {
    let stage = stage().await?;
    let (cluster, cloud) = (&stage.cluster, &stage.cloud);
    let elsewhere =
        json!({"spec": {"providerID": format!("stackit://eu02/{UID}"), "taints": null}});
    cluster.add_node(&merged(objects::node("a-elsewhere"), elsewhere)).await?;
    let controller = stage.run(&["--address-change-delay=1h"])?;
    for name in ["w1", "w2"] {
        stage.join(name).await?;
        cluster.initialized(name).await?;
    }
    cloud.remove_machine("w2").await?;
    cluster.set_ready("a-elsewhere", false).await?;
    cluster.set_ready("w2", false).await?;
    cluster.node_gone("w2").await?;
    assert!(cluster.node("a-elsewhere").await?.is_some());

    cloud.configure(|settings| {
        settings.quirks.insert(Quirk::UpdateReturnsToPending);
        settings.rewrite = Some(|body| body["planId"] = "p50".into());
    });
    let name = balancer_name(&stage.add_service("web", Value::Null).await?);
    let warning = cluster.wait_event("web", "NotConverging").await?;
    assert_mentions(&warning.message, &["plan p10"]);
    let address = cluster.served("web").await?;
    cloud.configure(|settings| settings.rewrite = None);
    cluster.wait_event("web", "EnsuredLoadBalancer").await?;

    stage.add_service("other", Value::Null).await?;
    cluster.served("other").await?;
    cloud.configure(|settings| settings.gateway_404s = 3);
    cluster.remove_service("other").await?;
    assert_eq!(cloud.balancers(&[]).await?.len(), 1);

    cloud.delete_load_balancer(&name);
    stage.join("w3").await?;
    cluster.wait_event("web", "AddressLost").await?;
    assert_eq!((cluster.served("web").await?, cloud.load_balancer(&name)), (address, Value::Null));
    controller.stop().await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_response_that_is_costly_to_decode_is_refused_within_a_memory_cap() -> Result<()> {
    let stage = stage().await?;
    stage.join("w1").await?;
    stage.add_service("web", Value::Null).await?;
    let list = |item: &str, bytes: usize| vec![item; bytes / (item.len() + 1)].join(",");
    let (nics, nested) = (list("{}", 16 << 20), list(r#"{"a":0}"#, 4_000_000));
    for (operation, response) in [
        ("ListServers", format!(r#"{{"items":[{{"id":"a","name":"a","nics":[{nics}]}}]}}"#)),
        ("GetLoadBalancer", format!(r#"{{"name":"a","listeners":[{}]}}"#, list("{}", 4_000_000))),
        (
            "GetLoadBalancer",
            format!(r#"{{"name":"a","targetPools":[{{"activeHealthCheck":[{nested}]}}]}}"#),
        ),
    ] {
        stage.cloud.traffic().fail(operation, usize::MAX, Fault::Forged(response.leak()));
        assert_mentions(
            &plan_within_256_mib(stage.invocation(Access::Valid)).await?,
            &["limit of"],
        );
        stage.cloud.traffic().heal();
    }

    let error = format!(r#"{{"message":"no","details":[{nested}]}}"#);
    let routes = axum::Router::new().fallback((axum::http::StatusCode::BAD_REQUEST, error));
    let refusing = stage.cloud.traffic().serve(routes, |_, _| Operation::read("any")).await?;
    let config = stage.cloud.cloud_config().replace(&stage.cloud.url(), &refusing.url());
    stage.files.write("cloud.yaml", config)?;
    assert_mentions(&plan_within_256_mib(stage.invocation(Access::Valid)).await?, &["HTTP 400"]);
    Ok(())
}

async fn plan_within_256_mib(mut invocation: Invocation) -> Result<String> {
    invocation.args.insert(0, "plan".to_owned());
    Ok(invocation.capped(256).output().await?.text())
}
