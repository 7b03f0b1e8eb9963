//! Services that share an address, and the interface that an address is bound on.

use anyhow::Result;
use sandbox::objects::{condition, ingress, merged, text};
use sandbox::{SERVICES, Simulator, Stage, each, until};
use sandbox_harvester::{Harvester, VMIS, Vm};
use serde_json::{Value, json};

use crate::{NETWORK, VIP, annotated, go_stage};

const PRIMARY: &str = "cloudprovider.harvesterhci.io/primary-service";
const INTERFACE: &str = "kube-vip.io/serviceInterface";
const MAPPING: &str = "/api/v1/namespaces/kube-system/configmaps/harvester-nad-mapping";

#[tokio::test]
async fn services_share_addresses_and_choose_networks() -> Result<()> {
    let mut stage = go_stage(8).await?;
    let controller = stage.run(&[])?;
    secondaries_follow_their_primary(&stage).await?;
    one_of_several_rivals_gets_a_port(&stage).await?;
    an_edit_takes_no_port_from_another_secondary(&stage).await?;
    a_primary_outlives_its_secondaries(&stage).await?;
    secondaries_and_sharers_of_a_name_see_each_others_ports(&stage).await?;
    the_mapping_follows_the_vms_and_wakes_services(&stage).await?;
    controller.stop().await?;
    without_rights_on_config_maps_there_is_no_mapping(&mut stage).await
}

fn secondary(port: u16, protocol: &str) -> Value {
    json!({
        "metadata": {"annotations": {PRIMARY: "default/web"}},
        "spec": {"ports": [{"port": port, "protocol": protocol}]},
    })
}

async fn secondaries_follow_their_primary(stage: &Stage<Harvester>) -> Result<()> {
    stage.add_service("early", secondary(80, "UDP")).await?;
    stage.cluster.wait_event("early", "does not exist").await?;
    stage.add_service("web", Value::Null).await?;
    assert_eq!(stage.cluster.served("early").await?, "192.0.2.10");
    assert_eq!(stage.cluster.service("early").await?["metadata"]["labels"][PRIMARY], "default.web");

    // A Service can leave for an address of its own, and come back.
    stage.cluster.patch_service("early", &annotated(json!({PRIMARY: null}))).await?;
    let moved = stage
        .cluster
        .wait_service("early", "has moved", |service| ingress(service) == ["192.0.2.11"])
        .await?;
    assert_eq!(moved["metadata"]["labels"][PRIMARY], "");
    stage.cluster.patch_service("early", &secondary(80, "UDP")).await?;
    stage
        .cluster
        .wait_service("early", "is back", |service| ingress(service) == ["192.0.2.10"])
        .await?;
    until("its own address is released", || async { Ok(stage.cloud.bookings().len() == 1) }).await
}

async fn one_of_several_rivals_gets_a_port(stage: &Stage<Harvester>) -> Result<()> {
    let rivals = ["rival-1", "rival-2", "rival-3", "rival-4"];
    each(rivals, |name| stage.add_service(name, secondary(443, "TCP"))).await?;
    let mut rivals = rivals.to_vec();
    while !rivals.is_empty() {
        let is_decided = |service: &Value| {
            let message = text(&condition(service, "LoadBalancerReady")["message"]);
            !ingress(service).is_empty()
                || rivals
                    .iter()
                    .any(|winner| message.contains(&format!("taken by Service default/{winner}")))
        };
        let mut winners =
            each(&rivals, |name| stage.cluster.wait_service(name, "has won or lost", is_decided))
                .await?;
        winners.retain(|service| !text(&service["metadata"]["annotations"][VIP]).is_empty());
        assert_eq!(winners.len(), 1, "{winners:?}");
        // Its departure lets the next one in.
        let winner = sandbox::objects::name(&winners[0]);
        stage.cluster.remove_service(winner).await?;
        rivals.retain(|name| *name != winner);
    }
    Ok(())
}

async fn reason_becomes(stage: &Stage<Harvester>, name: &str, reason: &str) -> Result<()> {
    let has_it = |it: &Value| condition(it, "LoadBalancerReady")["reason"] == reason;
    stage.cluster.wait_service(name, reason, has_it).await.map(drop)
}

async fn an_edit_takes_no_port_from_another_secondary(stage: &Stage<Harvester>) -> Result<()> {
    for (name, port) in [("edited", 8080), ("holder", 8443)] {
        stage.add_service(name, secondary(port, "TCP")).await?;
        reason_becomes(stage, name, "Ready").await?;
    }
    stage.cluster.patch_service("edited", &secondary(8443, "TCP")).await?;
    reason_becomes(stage, "edited", "PortConflict").await?;
    let holder = stage.cluster.service("holder").await?;
    assert_eq!(condition(&holder, "LoadBalancerReady")["reason"], "Ready");
    stage.cluster.remove_service("holder").await?;
    reason_becomes(stage, "edited", "Ready").await?;
    stage.cluster.remove_service("edited").await
}

async fn secondaries_and_sharers_of_a_name_see_each_others_ports(
    stage: &Stage<Harvester>,
) -> Result<()> {
    let on = |port: u16, annotations: Value| {
        merged(annotated(annotations), json!({"spec": {"ports": [{"port": port}]}}))
    };
    let by_name = |port| on(port, json!({"ccm.k8s.rs/address-name": "shop"}));
    let by_primary = |port| on(port, json!({PRIMARY: "default/shop"}));
    let services = [
        ("shop", by_name(80), "Ready"),
        ("named", by_name(81), "Ready"),
        ("attached", by_primary(82), "Ready"),
        ("late-attached", by_primary(81), "PortConflict"),
        ("late-named", by_name(82), "PortConflict"),
    ];
    for (name, patch, reason) in &services {
        stage.add_service(name, patch.clone()).await?;
        reason_becomes(stage, name, reason).await?;
    }
    for (name, ..) in services.iter().rev() {
        stage.cluster.remove_service(name).await?;
    }
    until("the address is released", || async { Ok(stage.cloud.bookings().is_empty()) }).await
}

async fn a_primary_outlives_its_secondaries(stage: &Stage<Harvester>) -> Result<()> {
    let path = format!("{SERVICES}/web");
    stage.cluster.delete(&path).await?;
    assert_eq!(stage.cluster.wait_event("web", "shared by default/early").await?.kind, "Warning");
    assert_eq!(stage.cloud.bookings().len(), 1);

    // Its label stays on, which in Go blocks the primary for ever.
    stage.cluster.patch_service("early", &json!({"spec": {"type": "ClusterIP"}})).await?;
    stage.cluster.wait_gone(&path).await?;
    let has_let_go = |service: &Value| service["metadata"]["annotations"][VIP].is_null();
    stage.cluster.wait_service("early", "has let go of the address", has_let_go).await?;
    until("the address is released", || async { Ok(stage.cloud.bookings().is_empty()) }).await
}

async fn mapping_becomes(stage: &Stage<Harvester>, value: &str) -> Result<Value> {
    stage
        .cluster
        .wait_for(MAPPING, "is up to date", |map| map["data"]["interface-nad-mapping"] == value)
        .await
}

async fn the_mapping_follows_the_vms_and_wakes_services(stage: &Stage<Harvester>) -> Result<()> {
    stage.cloud.add_machine("wide").await?;
    stage.cloud.add_machine("narrow").await?;
    stage.cloud.add_vm(&Vm { ips: Vec::new(), ..Vm::new("booting", "") }).await?;
    mapping_becomes(stage, r#"{"default/vlan1":"enp1s0"}"#).await?;
    stage.cluster.patch(MAPPING, &json!({"data": {"note": "kept"}})).await?;
    let second_nic = json!({
        "spec": {"networks": [{"name": "nic-1", "multus": {"networkName": "infra/dmz"}}]},
        "status": {"interfaces": [{"name": "nic-1", "interfaceName": "enp2s0"}]},
    });
    stage.cluster.patch(&format!("{VMIS}/wide"), &second_nic).await?;
    mapping_becomes(stage, "").await?;

    stage.add_service("dmz", annotated(json!({NETWORK: "infra/dmz"}))).await?;
    stage.cluster.wait_event("dmz", "not on the same interface").await?;
    assert!(stage.cloud.bookings().is_empty());
    stage.cloud.remove_machine("narrow").await?;
    assert_eq!(mapping_becomes(stage, r#"{"infra/dmz":"enp2s0"}"#).await?["data"]["note"], "kept");
    stage.cluster.served("dmz").await?;
    assert_eq!(stage.cluster.service("dmz").await?["metadata"]["annotations"][INTERFACE], "enp2s0");
    Ok(())
}

/// As under upstream's plain manifest.
async fn without_rights_on_config_maps_there_is_no_mapping(
    stage: &mut Stage<Harvester>,
) -> Result<()> {
    let manifest = stage
        .cloud
        .rbac()
        .replace("harvester-cloud-provider", "plain")
        .replace("configmaps", "podtemplates");
    stage.identity = stage.cluster.identity(&manifest).await?;
    stage.clear_counts()?;
    let controller = stage.run(&[])?;
    stage.add_service("unmapped", annotated(json!({NETWORK: "infra/unknown"}))).await?;
    stage.cluster.served("unmapped").await?;
    assert!(
        stage.cluster.service("unmapped").await?["metadata"]["annotations"][INTERFACE].is_null()
    );
    assert!(!stage.cluster.writes()?.iter().any(|write| write.resource == "configmaps"));
    controller.stop().await
}
