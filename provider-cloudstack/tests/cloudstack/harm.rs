//! What cannot be undone: the binary neither loses an address, nor opens a port, nor shows a secret.

use anyhow::Result;
use sandbox::objects::{self, ADDRESS_NAME, KEEP_ADDRESS};
use sandbox::scenarios::{self, annotated};
use sandbox::{Controller, Fault, Simulator, Stage, until};
use sandbox_cloudstack::{AddressState, CloudStack, Variety};
use serde_json::{Value, json};

use crate::end_to_end::stage_of;
use crate::world::{CIDRS, NOTHING, assert_says};

const INTERNAL: &str = "service.beta.kubernetes.io/cloudstack-load-balancer-internal";
const FLAGS: &[&str] = &["--leader-elect=false"];

pub async fn running(variety: Variety) -> Result<(Stage<CloudStack>, Controller)> {
    let stage = stage_of(variety).await?;
    stage.join("w1").await?;
    let controller = stage.run(FLAGS)?;
    stage.cluster.initialized("w1").await?;
    Ok((stage, controller))
}

pub fn acquired(stage: &Stage<CloudStack>) -> Vec<String> {
    stage.cloud.state().acquired().map(|(_, address)| address.ip.clone()).collect()
}

fn deny(stage: &Stage<CloudStack>, commands: &[&str]) {
    stage.cloud.state().settings.denied = commands.iter().map(|&it| it.to_owned()).collect();
}

/// The tags that name an address.
fn names(stage: &Stage<CloudStack>) -> Vec<String> {
    let cloud = stage.cloud.state();
    let keys = cloud.acquired().flat_map(|(_, address)| address.tags.keys());
    keys.filter(|key| key.starts_with("ccm.k8s.rs/address/")).cloned().collect()
}

/// Waits until the Service's condition holds `text`, and fails at once if the Service is served.
async fn held_back(stage: &Stage<CloudStack>, service: &str, text: &str) -> Result<()> {
    let condition = |it: &Value| objects::condition(it, "LoadBalancerReady").clone();
    let is_decided = |it: &Value| {
        condition(it)["status"] == "True" || objects::text(&condition(it)["message"]).contains(text)
    };
    let service = stage.cluster.wait_service(service, "is decided", is_decided).await?;
    assert_eq!(condition(&service)["status"], "False", "{}", condition(&service));
    Ok(())
}

/// Holds the next acquisition in its queue, and waits until the server has recorded its address.
async fn start_acquiring(stage: &Stage<CloudStack>) -> Result<String> {
    stage.cloud.state().held_jobs.push("associateIpAddress".into());
    stage.add_service("web", Value::Null).await?;
    until("an address is being acquired", || async { Ok(acquired(stage).len() == 1) }).await?;
    Ok(acquired(stage).remove(0))
}

/// Waits until the controller has either found the address or asked again, and then lets the job run.
async fn expect_one_acquisition(stage: &Stage<CloudStack>, ip: &str) -> Result<()> {
    let traffic = stage.cloud.traffic();
    let asked = || traffic.count("associateIpAddress");
    until("the controller has looked for the address", || async {
        let service = stage.cluster.service("web").await?;
        let message = &objects::condition(&service, "LoadBalancerReady")["message"];
        // After a lost response, the condition may go on showing that failure.
        let mut since_loss = traffic.calls().into_iter().skip_while(|call| call.fault.is_none());
        Ok(asked() > 1
            || objects::text(message).contains("still acquiring")
            || since_loss.any(|call| call.operation == "queryAsyncJobResult"))
    })
    .await?;
    assert_eq!(asked(), 1);
    stage.cloud.state().held_jobs.clear();
    assert_eq!(stage.cluster.served("web").await?, ip);
    assert_eq!(acquired(stage), [ip]);
    Ok(())
}

#[tokio::test]
async fn another_clusters_kept_address_stays_that_clusters() -> Result<()> {
    scenarios::kept_address_of_another_cluster(&stage_of(Variety::V4_22).await?).await
}

#[tokio::test]
async fn deleting_a_refused_service_neither_renames_nor_releases_a_kept_address() -> Result<()> {
    let (stage, controller) = running(Variety::V4_22).await?;
    stage.add_service("web", annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    let ip = stage.cluster.served("web").await?;
    stage.cluster.remove_service("web").await?;

    stage.cloud.traffic().clear();
    for (annotations, requested) in [
        (json!({KEEP_ADDRESS: "true"}), json!(ip)),
        (json!({KEEP_ADDRESS: "false", ADDRESS_NAME: "web"}), Value::Null),
    ] {
        let ports = json!([{"port": 80, "protocol": "SCTP"}]);
        let spec = json!({"spec": {"loadBalancerIP": requested, "ports": ports}});
        stage.add_service("other", objects::merged(annotated(annotations), spec)).await?;
        held_back(&stage, "other", "SCTP").await?;
        stage.cluster.remove_service("other").await?;
        assert_eq!(stage.cloud.traffic().writes(), NOTHING);
    }
    controller.stop().await
}

#[tokio::test]
async fn a_new_process_warns_of_an_address_that_a_deletion_leaves() -> Result<()> {
    let (stage, controller) = running(Variety::V4_22).await?;
    stage.add_service("web", Value::Null).await?;
    let ip = stage.cluster.served("web").await?;
    controller.stop().await?;
    stage.cloud.state().rules.clear();
    stage.cloud.state().firewall.clear();
    stage.cloud.state().addresses.values_mut().for_each(|address| address.tags.clear());
    stage.cluster.delete(&format!("{}/web", sandbox::SERVICES)).await?;
    let controller = stage.run(FLAGS)?;
    stage.cluster.wait_event("web", &format!("address {ip} cannot be shown")).await?;
    assert_eq!(acquired(&stage), [ip]);
    controller.stop().await
}

#[tokio::test]
async fn cleanup_keeps_an_address_that_its_service_asked_for_later() -> Result<()> {
    for variety in [Variety::V4_22, Variety::KubernetesService] {
        let (stage, controller) = running(variety).await?;
        stage.add_service("web", Value::Null).await?;
        let ip = stage.cluster.served("web").await?;
        stage.cluster.patch_service("web", &json!({"spec": {"loadBalancerIP": ip}})).await?;
        stage.planned_nothing().await?;
        controller.stop().await?;
        stage.cluster.patch_service("web", &json!({"metadata": {"finalizers": null}})).await?;
        stage.cluster.delete(&format!("{}/web", sandbox::SERVICES)).await?;
        stage.command(&["cleanup", "--yes"]).await?.expect_code(0)?;
        stage.command(&["cleanup"]).await?.expect_code(0)?;
        assert_eq!((acquired(&stage), stage.cloud.state().rules.len()), (vec![ip], 0));
    }
    Ok(())
}

#[tokio::test]
async fn a_restart_while_the_job_is_queued_acquires_no_second_address() -> Result<()> {
    let (stage, controller) = running(Variety::V4_22).await?;
    let ip = start_acquiring(&stage).await?;
    controller.stop().await?;
    let controller = stage.run(FLAGS)?;
    expect_one_acquisition(&stage, &ip).await?;
    controller.stop().await
}

#[tokio::test]
async fn a_lost_response_while_the_job_is_queued_acquires_no_second_address() -> Result<()> {
    let (stage, controller) = running(Variety::V4_22).await?;
    stage.cloud.traffic().fail("associateIpAddress", 1, Fault::LostAnswer);
    let ip = start_acquiring(&stage).await?;
    expect_one_acquisition(&stage, &ip).await?;
    controller.stop().await
}

#[tokio::test]
async fn the_address_of_a_cancelled_job_goes_with_its_service() -> Result<()> {
    let (stage, controller) = running(Variety::V4_22).await?;
    let traffic = stage.cloud.traffic();
    start_acquiring(&stage).await?;
    until("the job is polled", || async { Ok(traffic.count("queryAsyncJobResult") > 0) }).await?;
    stage.cluster.delete(&format!("{}/web", sandbox::SERVICES)).await?;
    assert!(stage.cloud.state().acquired().all(|(_, it)| it.state == AddressState::Allocating));
    stage.cloud.state().restart_server();
    stage.cloud.state().held_jobs.clear();
    stage.cluster.remove_service("web").await?;
    assert_eq!(acquired(&stage), NOTHING);
    controller.stop().await
}

#[tokio::test]
async fn sources_on_nsx_are_restricted_by_the_firewall_or_refused() -> Result<()> {
    let stage = stage_of(Variety::V4_20).await?;
    stage.cloud.state().networks.values_mut().for_each(|it| it.provider = "Nsx".into());
    stage.join("w1").await?;
    let controller = stage.run(FLAGS)?;
    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["10.0.0.0/8"]}});
    stage.add_service("db", ranges).await?;
    held_back(&stage, "db", "Nsx").await?;
    assert_eq!(stage.cloud.traffic().writes(), NOTHING);
    stage.add_service("open", Value::Null).await?;
    stage.cluster.served("open").await?;
    controller.stop().await?;

    stage.cloud.state().networks.values_mut().for_each(|it| it.services.push("Firewall".into()));
    stage.cluster.patch_service("db", &annotated(json!({CIDRS: "10.1.0.0/16"}))).await?;
    let controller = stage.run(FLAGS)?;
    stage.cluster.served("db").await?;
    assert_eq!(stage.balancer("db").await?.sources, Some(["10.1.0.0/16".to_owned()].into()));
    controller.stop().await
}

#[tokio::test]
async fn a_signature_that_an_error_quotes_is_hidden() -> Result<()> {
    let (stage, controller) = running(Variety::V4_22).await?;
    stage.cloud.traffic().inject(|call| {
        let text = format!("cannot execute {}", call.uri);
        let body = json!({"response": {"errorcode": 431, "errortext": text}}).to_string();
        (call.operation == "listLoadBalancerRules").then(|| Fault::Forged(body.leak()))
    });
    stage.add_service("web", Value::Null).await?;
    let warning = stage.cluster.wait_event("web", "cannot execute").await?.message;
    assert_says(warning, &["apiKey=[redacted]", "signature=[redacted]"]);
    let log = controller.log();
    assert_eq!(log.matches("signature=").count(), log.matches("signature=[redacted]").count());
    controller.stop().await
}

#[tokio::test]
async fn a_refusal_that_has_passed_hides_no_port_forwarding_from_a_release() -> Result<()> {
    let (stage, controller) = running(Variety::V4_20).await?;
    deny(&stage, &["listPortForwardingRules"]);
    stage.add_service("first", Value::Null).await?;
    stage.cluster.served("first").await?;
    stage.cluster.remove_service("first").await?;
    deny(&stage, &[]);

    stage.add_service("web", Value::Null).await?;
    let ip = stage.cluster.served("web").await?;
    for address in stage.cloud.state().addresses.values_mut().filter(|it| it.ip == ip) {
        address.forwarded_ports.push(22);
    }
    // The first refusal is of one resource, and so says nothing about the role.
    let refusal = r#"{"response": {"errorcode": 531, "errortext": "no permission"}}"#;
    stage.cloud.traffic().fail("listPortForwardingRules", 2, Fault::Forged(refusal));
    stage.cluster.remove_service("web").await?;
    assert_eq!(acquired(&stage), [ip]);
    controller.stop().await
}

#[tokio::test]
async fn an_internal_load_balancer_that_cannot_be_listed_holds_its_service() -> Result<()> {
    let stage = stage_of(Variety::V4_20).await?;
    stage.cloud.state().networks.values_mut().for_each(|it| it.schemes = "Internal");
    stage.join("w1").await?;
    let controller = stage.run(FLAGS)?;
    stage.add_service("db", annotated(json!({INTERNAL: "true"}))).await?;
    stage.cluster.served("db").await?;

    deny(&stage, &["listLoadBalancers"]);
    let path = format!("{}/db", sandbox::SERVICES);
    stage.cluster.delete(&path).await?;
    until("the deletion fails or ends", || async {
        let events = stage.cluster.events("db").await?;
        Ok(events.iter().any(|it| it.message.contains("listLoadBalancers"))
            || stage.cluster.find(&path).await?.is_none())
    })
    .await?;
    deny(&stage, &[]);
    stage.cluster.wait_gone(&path).await?;
    assert_eq!(stage.cloud.state().rules.len(), 0);
    controller.stop().await
}

#[tokio::test]
async fn hand_over_fails_if_a_tag_is_refused() -> Result<()> {
    let (stage, controller) = running(Variety::V4_22).await?;
    stage.add_service("web", annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    stage.cluster.served("web").await?;
    stage.cluster.remove_service("web").await?;
    let words = ["hand-over", "default/web", &sandbox::uuid().to_string()];
    for (denied, code, marks) in [("createTags", 1, 1), ("deleteTags", 1, 2), ("", 0, 1)] {
        deny(&stage, &[denied]);
        stage.command(&words).await?.expect_code(code)?;
        assert_eq!(names(&stage).len(), marks, "with {denied} refused");
    }
    assert!(names(&stage)[0].contains(words[2]));
    controller.stop().await
}

#[tokio::test]
async fn an_address_keeps_its_name_if_the_new_one_cannot_be_written() -> Result<()> {
    let (stage, controller) = running(Variety::V4_22).await?;
    stage.add_service("web", annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    stage.cluster.served("web").await?;
    let before = names(&stage);
    deny(&stage, &["createTags"]);
    stage.cluster.patch_service("web", &annotated(json!({ADDRESS_NAME: "shop"}))).await?;
    stage.cluster.wait_event("web", "may not call createTags").await?;
    assert_eq!((before.len(), names(&stage)), (1, before));
    controller.stop().await
}
