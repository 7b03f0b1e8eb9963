//! A kept address stays kept, whatever becomes of the ConfigMap and whoever else asks for it.

use anyhow::Result;
use sandbox::objects::{ADDRESS_NAME, KEEP_ADDRESS, condition, ingress, merged, text};
use sandbox::scenarios::annotated;
use sandbox::{Simulator, Stage, each, until};
use sandbox_darvaza::Darvaza;
use serde_json::{Value, json};

use crate::stage;

const RECORDS: &str = "/api/v1/namespaces/kube-system/configmaps/ccm-darvaza-addresses";
const FLAGS: &[&str] = &["--leader-elect=false"];

/// Leaves a kept address named `default/web` that no Service uses.
async fn keep_address(stage: &Stage<Darvaza>) -> Result<String> {
    let controller = stage.run(FLAGS)?;
    stage.add_service("web", annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    let address = stage.cluster.served("web").await?;
    stage.cluster.remove_service("web").await?;
    controller.stop().await.map(|()| address)
}

async fn forbid_config_maps(stage: &Stage<Darvaza>) -> Result<()> {
    stage.cluster.identity(&stage.cloud.rbac().replace("[configmaps]", "[limitranges]")).await?;
    until("the role has changed", || async {
        Ok(stage.command(&["check"]).await?.stdout.contains("no address can be kept"))
    })
    .await
}

/// Creates a Service in another namespace, and returns it once it is served or refused.
async fn stranger(stage: &Stage<Darvaza>) -> Result<Value> {
    stage.add_service("stranger", json!({"metadata": {"namespace": "kube-public"}})).await?;
    let is_decided = |it: &Value| {
        !ingress(it).is_empty() || condition(it, "LoadBalancerReady")["reason"] == "AccessDenied"
    };
    stage.cluster.wait_service("kube-public/stranger", "is served or refused", is_decided).await
}

#[tokio::test]
async fn records_that_cannot_be_listed_are_not_taken_for_none() -> Result<()> {
    let stage = stage().await?;
    let address = keep_address(&stage).await?;
    forbid_config_maps(&stage).await?;
    let _controller = stage.run(FLAGS)?;
    let refused = stranger(&stage).await?;
    assert!(ingress(&refused).is_empty(), "{address} is kept: {}", refused["status"]);
    assert!(text(&condition(&refused, "LoadBalancerReady")["message"]).contains("ConfigMap"));
    stage.command(&["cleanup"]).await?.expect_code(1)?;

    stage.cluster.identity(&stage.cloud.rbac()).await?;
    assert_ne!(stage.cluster.served("kube-public/stranger").await?, address);
    Ok(())
}

#[tokio::test]
async fn records_stay_declared_when_the_service_that_says_so_is_made_again() -> Result<()> {
    let stage = stage().await?;
    let address = keep_address(&stage).await?;
    let controller = stage.run(FLAGS)?;
    let lease =
        "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/cloud-controller-manager";
    sandbox::until("the Lease tells of the records", || async {
        Ok(stage.cluster.get(lease).await?.to_string().contains("kept-addresses"))
    })
    .await?;
    controller.stop().await?;
    stage.cluster.delete(&format!("{}/kubernetes", sandbox::SERVICES)).await?;
    forbid_config_maps(&stage).await?;
    let _controller = stage.run(FLAGS)?;
    let refused = stranger(&stage).await?;
    assert!(ingress(&refused).is_empty(), "{address} is kept: {}", refused["status"]);
    Ok(())
}

#[tokio::test]
async fn records_that_an_earlier_release_wrote_are_guarded_too() -> Result<()> {
    let stage = stage().await?;
    let data = json!({"default.web": r#"{"addresses":["198.18.0.1"],"service":"web"}"#});
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": data,
        "metadata": {"namespace": "kube-system", "name": "ccm-darvaza-addresses"}});
    stage.cluster.apply(&map).await?;
    let _controller = stage.run(FLAGS)?;
    let says_so =
        |it: &Value| it["metadata"]["annotations"]["ccm.k8s.rs/kept-addresses"].is_string();
    stage.cluster.wait_service("kubernetes", "tells of the records", says_so).await.map(drop)
}

#[tokio::test]
async fn a_role_that_never_could_keep_an_address_serves_services() -> Result<()> {
    let stage = stage().await?;
    forbid_config_maps(&stage).await?;
    let _controller = stage.run(FLAGS)?;
    stage.add_service("web", annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    stage.cluster.wait_event("web", "403").await?;
    assert_eq!(ingress(&stranger(&stage).await?).len(), 1);
    stage.cluster.remove_service("kube-public/stranger").await
}

#[tokio::test]
async fn a_damaged_record_still_keeps_its_address() -> Result<()> {
    let stage = stage().await?;
    let address = keep_address(&stage).await?;
    let damaged = json!({"data": {"default.web": format!("{{addresses: [{address}]")}});
    stage.cluster.patch(RECORDS, &damaged).await?;
    let _controller = stage.run(FLAGS)?;
    assert_ne!(ingress(&stranger(&stage).await?), [&address]);
    Ok(())
}

#[tokio::test]
async fn deleting_a_refused_service_leaves_the_record() -> Result<()> {
    let stage = stage().await?;
    let address = keep_address(&stage).await?;
    let _controller = stage.run(FLAGS)?;
    let names_it = annotated(json!({ADDRESS_NAME: "web", KEEP_ADDRESS: "false"}));
    let asks_for_another = json!({"spec": {"loadBalancerIP": "198.18.9.9"}});
    stage.add_service("refused", merged(names_it, asks_for_another)).await?;
    stage.cluster.wait_event("refused", "ask for only one").await?;
    stage.cluster.remove_service("refused").await?;
    assert!(stage.holds(&address).await?, "{address} is no longer kept");
    Ok(())
}

/// Writes this many records, each padded with this many spaces.
async fn add_records(stage: &Stage<Darvaza>, count: usize, padding: usize) -> Result<()> {
    let record = |number: usize| {
        let value = json!({"addresses": [format!("198.18.{}.{}", 100 + number / 200, number % 200)], "service": "old"});
        (format!("default.old-{number}"), format!("{value}{}", " ".repeat(padding)))
    };
    let map = json!({"metadata": {"name": "ccm-darvaza-addresses"}, "data": Value::from_iter((0..count).map(record))});
    stage.cluster.create("/api/v1/namespaces/kube-system/configmaps", &map).await.map(drop)
}

#[tokio::test]
async fn records_that_are_due_together_are_written_together() -> Result<()> {
    let stage = stage().await?;
    add_records(&stage, 1000, 0).await?;
    let names = Vec::from_iter((0..60).map(|number| format!("web-{number}")));
    each(&names, |name| stage.add_service(name, annotated(json!({KEEP_ADDRESS: "true"})))).await?;
    let controller = stage.run(FLAGS)?;
    let addresses = each(&names, |name| stage.cluster.served(name)).await?;
    let records = stage.cluster.get(RECORDS).await?;
    for (name, address) in names.iter().zip(addresses) {
        let record = text(&records["data"][format!("default.{name}")]);
        assert!(record.contains(&format!("\"{address}\"")), "{name} is at {address}: {record}");
    }
    let writes =
        stage.cluster.writes()?.into_iter().filter(|it| it.resource == "configmaps").count();
    println!("{writes} writes");
    assert!(writes < names.len(), "{writes} writes");
    controller.stop().await
}

#[tokio::test]
async fn a_full_config_map_keeps_no_service_from_going() -> Result<()> {
    let stage = stage().await?;
    // Each record has 46 bytes beside its padding, so less than one more would fit into 1 MiB.
    add_records(&stage, 2, 512 * 1024 - 50).await?;
    let controller = stage.run(FLAGS)?;
    stage.add_service("web", Value::Null).await?;
    stage.cluster.served("web").await?;
    stage.cluster.patch_service("web", &annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    stage.cluster.wait_event("web", "is full").await?;
    stage.cluster.remove_service("web").await?;
    assert_eq!(stage.cluster.wait_event("web", "is not kept").await?.kind, "Warning");
    controller.stop().await
}

#[tokio::test]
async fn a_running_controller_restores_a_deleted_config_map() -> Result<()> {
    let stage = stage().await?;
    let address = keep_address(&stage).await?;
    let (before, controller) = (stage.cluster.get(RECORDS).await?, stage.run(FLAGS)?);
    stage.add_service("first", Value::Null).await?;
    stage.cluster.served("first").await?;
    stage.cluster.delete(RECORDS).await?;
    assert_ne!(ingress(&stranger(&stage).await?), [&address]);
    stage.cluster.wait_for(RECORDS, "is back", |it| it["data"] == before["data"]).await?;
    controller.stop().await
}

#[tokio::test]
async fn sharers_that_ask_for_two_names_keep_their_address_in_one_record() -> Result<()> {
    let stage = stage().await?;
    let controller = stage.run(FLAGS)?;
    for (name, port) in [("a", 80), ("b", 81)] {
        let ports = json!({"spec": {"ports": [{"port": port}]}});
        stage.add_service(name, merged(annotated(json!({ADDRESS_NAME: "x"})), ports)).await?;
        stage.cluster.served(name).await?;
    }
    controller.stop().await?;
    // The next controller plans for both at once.
    for name in ["a", "b"] {
        let kept = annotated(json!({ADDRESS_NAME: name, KEEP_ADDRESS: "true"}));
        stage.cluster.patch_service(name, &kept).await?;
    }
    let _controller = stage.run(FLAGS)?;
    until("nothing is left to do", || async { Ok(stage.command(&["plan"]).await?.code == 0) })
        .await?;
    let records = stage.cluster.get(RECORDS).await?;
    assert_eq!(records["data"].as_object().map(|it| it.len()), Some(1), "{}", records["data"]);
    Ok(())
}

#[tokio::test]
async fn a_service_that_is_not_announced_yet_can_stop_keeping_its_address() -> Result<()> {
    let stage = stage().await?;
    let _controller = stage.run(&[FLAGS, &["--kube-vip-election=service"]].concat())?;
    let has_records = async |count: usize| {
        let records = stage.cluster.find(RECORDS).await?.unwrap_or_default();
        Ok(records["data"].as_object().map_or(0, |it| it.len()) == count)
    };
    stage.add_service("web", annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    until("the address is kept", || has_records(1)).await?;
    let web = stage.cluster.patch_service("web", &annotated(json!({KEEP_ADDRESS: null}))).await?;
    assert!(ingress(&web).is_empty(), "{}", web["status"]);
    until("it is no longer kept", || has_records(0)).await
}
