//! Whose an address is: copied Services, hand-overs, wrong cluster names and spare load balancers.

use std::time::Duration;

use anyhow::Result;
use sandbox::objects::{ADDRESS_NAME, KEEP_ADDRESS, ingress, merged, name, uid};
use sandbox::{Simulator, until};
use sandbox_harvester::{BALANCERS, CLUSTER, NETWORK, Pool, Tenant, Vm};
use serde_json::{Value, json};

use crate::identity::inherit;
use crate::{VIP, annotated, cluster_id, go_stage, marked, settled};

const CLUSTER_LABEL: &str = "cloudprovider.harvesterhci.io/cluster";

#[tokio::test]
async fn a_copied_service_leaves_the_originals_address_at_once() -> Result<()> {
    let stage = go_stage(8).await?;
    let (cluster, flags) = (&stage.cluster, ["--leader-elect=false", "--address-change-delay=1h"]);
    let controller = stage.run(&flags)?;
    stage.add_service("plain", Value::Null).await?;
    stage.add_service("kept", annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    let originals =
        [("plain", settled(&stage, "plain").await?.0), ("kept", settled(&stage, "kept").await?.0)];
    controller.stop().await?;
    for (name, address) in &originals {
        let annotations = cluster.service(name).await?["metadata"]["annotations"].take();
        for (namespace, name) in
            [("kube-public", name.to_string()), ("default", format!("{name}-2"))]
        {
            let copy = json!({"metadata": {"namespace": namespace, "annotations": annotations}});
            stage.add_service(&name, copy).await?;
            let (key, is_announced) =
                (format!("{namespace}/{name}"), |it: &Value| ingress(it) == [address]);
            cluster.wait_service(&key, "is announced", is_announced).await?;
        }
    }

    let controller = stage.run(&flags)?;
    for (name, address) in &originals {
        for copy in [format!("kube-public/{name}"), format!("default/{name}-2")] {
            cluster.wait_service(&copy, "has moved", |it| ingress(it) != [address]).await?;
        }
        assert_eq!(cluster.wait_event(name, "AddressChanged").await?.kind, "Warning");
        assert_eq!(cluster.service(name).await?["metadata"]["annotations"][VIP], *address);
    }
    controller.stop().await
}

#[tokio::test]
async fn an_address_that_was_handed_over_outlives_its_former_cluster() -> Result<()> {
    let stage = go_stage(4).await?;
    let (cluster, id) = (&stage.cluster, cluster_id(&stage).await?);
    let controller = stage.run(&["--leader-elect=false", "--cluster-name=former"])?;
    stage.add_service("web", annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    let address = cluster.served("web").await?;
    let balancer = cluster.list(BALANCERS).await?.remove(0);
    cluster.remove_service("web").await?;
    controller.stop().await?;

    let (path, other) = (format!("{BALANCERS}/{}", name(&balancer)), sandbox::uuid().to_string());
    stage
        .command(&["hand-over", "default/web", &other, "--cluster-name=former"])
        .await?
        .expect_code(0)?;
    let meta = cluster.get(&path).await?["metadata"].take();
    let marks = format!("{}{}", meta["labels"], meta["annotations"]);
    assert!(!marks.contains("former") && !marks.contains(&id), "{marks}");
    stage.cloud.add_balancer("former-default-left-00000000", "former", "left", json!({})).await?;
    stage
        .cloud
        .add_vm(&Vm { cluster: "former".into(), ..Vm::new("former-0", "192.0.2.200") })
        .await?;
    stage.cloud.remove_cluster("former-0").await?;
    cluster.wait_gone(&format!("{BALANCERS}/former-default-left-00000000")).await?;

    // This cluster plays the next owner too.
    let back = ["hand-over", "default/web", &id, &format!("--cluster-id={other}")];
    stage.command(&back).await?.expect_code(0)?;
    let controller = stage.run(&["--leader-elect=false"])?;
    stage.add_service("heir", annotated(json!({ADDRESS_NAME: "web"}))).await?;
    assert_eq!(cluster.served("heir").await?, address);
    let names_us = |it: &Value| it["metadata"]["labels"][CLUSTER_LABEL] == CLUSTER;
    cluster.wait_for(&path, "names its new cluster", names_us).await?;
    controller.stop().await
}

#[tokio::test]
async fn a_service_that_waits_under_a_wrong_cluster_name_is_served_under_the_right_one()
-> Result<()> {
    let cluster = sandbox::ControlPlane::start().await?;
    let tenant = Tenant { project: "*".into(), namespace: "*".into(), cluster: CLUSTER.into() };
    let pool = Pool::global("ours", [192, 0, 2, 100].into(), 4).scoped(NETWORK, tenant, 1);
    let harvester = sandbox_harvester::Harvester::with_pools(&cluster, vec![pool]).await?;
    let stage = sandbox::Stage::assemble(crate::BINARY, cluster, harvester).await?;
    stage.cloud.add_machine("vm").await?;
    let controller = stage.run(&["--leader-elect=false", "--cluster-name=mistyped"])?;
    stage.add_service("web", Value::Null).await?;
    stage.cluster.wait_event("web", "no matched IPPool").await?;
    controller.stop().await?;

    let controller = stage.run(&["--leader-elect=false"])?;
    let (address, balancer) = settled(&stage, "web").await?;
    assert_eq!(address, "192.0.2.100");
    assert_eq!(balancer["metadata"]["labels"][CLUSTER_LABEL], CLUSTER);
    assert_eq!(stage.cluster.list(BALANCERS).await?.len(), 1);
    controller.stop().await
}

#[tokio::test]
async fn a_spare_load_balancer_goes_with_its_service_unless_it_is_kept() -> Result<()> {
    let stage = go_stage(4).await?;
    inherit(&stage, "web", json!({})).await?;
    let (service, id) = (stage.cluster.service("web").await?, cluster_id(&stage).await?);
    let keys = ccm_core::AddressMark::LABELS.into_iter();
    let kept = Value::from_iter(keys.zip([&id, "default", "spare", "web", "asked"]));
    for (cluster, labels) in [("kept", kept), ("plain", json!({}))] {
        let base = format!("{cluster}-default-web-");
        let checksum = crc32fast::hash(format!("{base}{}", uid(&service)).as_bytes());
        let patch = json!({"metadata": {"labels": labels}});
        stage.cloud.add_balancer(&format!("{base}{checksum:08x}"), cluster, "web", patch).await?;
    }
    let controller = stage.run(&["--leader-elect=false"])?;
    stage.cluster.remove_service("web").await?;
    until("only the kept one is left", || async {
        let left = stage.cluster.list(BALANCERS).await?;
        Ok(matches!(&left[..], [it] if name(it).starts_with("kept-") && it["metadata"]["deletionTimestamp"].is_null()))
    })
    .await?;
    controller.stop().await
}

#[tokio::test]
async fn the_collector_belongs_to_the_service_controller_and_obeys_a_pause() -> Result<()> {
    let stage = go_stage(4).await?;
    let (cluster, ours) = (&stage.cluster, marked(&cluster_id(&stage).await?));
    let paused = annotated(json!({"ccm.k8s.rs/paused": "true"}));
    stage.add_service("a", merged(paused, json!({"spec": {"type": "ClusterIP"}}))).await?;
    for service in ["a", "b"] {
        let name = format!("guest-default-{service}-00000000");
        stage.cloud.add_balancer(&name, CLUSTER, service, ours.clone()).await?;
    }
    let controller = stage.run(&["--leader-elect=false", "--controllers=*,-service"])?;
    stage.join("worker").await?;
    cluster.initialized("worker").await?;
    // The collector would make a pass every second.
    tokio::time::sleep(Duration::from_secs(3)).await;
    controller.stop().await?;
    assert_eq!(stage.cloud.traffic().writes(), [""; 0]);

    let controller = stage.run(&["--leader-elect=false"])?;
    cluster.wait_gone(&format!("{BALANCERS}/guest-default-b-00000000")).await?;
    controller.stop().await?;
    assert_eq!(stage.cloud.traffic().writes(), ["delete loadbalancers"]);
    Ok(())
}
