//! Addresses under concurrent creation, failover, edits of the pools and exhaustion.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use sandbox::objects::{self, condition, ingress, merged, name, text};
use sandbox::{SERVICES, each, lock};
use sandbox_darvaza::KUBE_VIP_ADDRESSES;
use serde_json::{Value, json};

use crate::{configure, stage};

#[tokio::test]
async fn no_address_is_given_twice_or_changes_across_a_crash_and_an_edit_of_the_pools() -> Result<()>
{
    let stage = stage().await?;
    let ever_had: Arc<Mutex<BTreeMap<String, BTreeSet<String>>>> = Arc::default();
    let record = ever_had.clone();
    let watch = stage.cluster.watch(SERVICES, move |_, service| {
        let announced = service["metadata"]["annotations"][KUBE_VIP_ADDRESSES].as_str();
        for address in ingress(&service).into_iter().chain(announced.filter(|it| !it.is_empty())) {
            lock(&record).entry(name(&service).to_owned()).or_default().insert(address.to_owned());
        }
    });
    let _watch = watch.await?;
    let names: Vec<_> = (0..90).map(|number| format!("web-{number}")).collect();
    let create = |names| each(names, |name: &String| stage.add_service(name, Value::Null));
    let election = [
        "--leader-elect-lease-duration=6s",
        "--leader-elect-renew-deadline=5s",
        "--leader-elect-retry-period=250ms",
    ];

    let leader = stage.run(&election)?;
    create(&names[..1]).await?;
    stage.cluster.served(&names[0]).await?;
    let standby = stage.run(&election)?;
    let crash = async {
        stage.cluster.served(&names[10]).await?;
        leader.kill();
        Ok(())
    };
    tokio::try_join!(create(&names[1..60]), crash)?;
    each(&names[..60], |name| stage.cluster.served(name)).await?;

    configure(&stage, "pools: [{name: moved, addresses: [198.18.0.50-198.18.0.200]}]")?;
    standby.metric_reaches("ccm_config_reloads_total", r#"result="applied""#, 1).await?;
    create(&names[60..]).await?;
    let addresses = each(&names, |name| stage.cluster.served(name)).await?;
    assert_eq!(addresses.iter().collect::<BTreeSet<_>>().len(), names.len(), "{addresses:?}");
    stage.planned_nothing().await?;
    let ever_had = lock(&ever_had);
    assert!(
        ever_had.len() >= 60 && ever_had.values().all(|addresses| addresses.len() == 1),
        "{ever_had:?}"
    );
    Ok(())
}

#[tokio::test]
async fn a_full_pool_is_diagnosed_and_a_freed_address_goes_to_whoever_waits() -> Result<()> {
    let stage = stage().await?;
    let cluster = &stage.cluster;
    configure(&stage, "pools: [{name: tiny, addresses: [192.0.2.1-192.0.2.2]}]")?;
    let controller = stage.run(&[])?;
    stage.add_service("picky", json!({"spec": {"loadBalancerIP": "192.0.2.2"}})).await?;
    stage.add_service("first", Value::Null).await?;
    assert_eq!(
        [cluster.served("first").await?, cluster.served("picky").await?],
        ["192.0.2.1", "192.0.2.2"]
    );

    stage.add_service("late", Value::Null).await?;
    let full = r#"pool "tiny" is full"#;
    assert_eq!(cluster.wait_event("late", full).await?.kind, "Warning");
    let says_why =
        |service: &Value| text(&condition(service, "LoadBalancerReady")["message"]).contains(full);
    cluster.wait_service("late", "says why it waits", says_why).await?;
    let diagnosis = stage.command(&["check"]).await?.expect_code(1)?.text();
    assert!(diagnosis.contains(full), "{diagnosis}");

    cluster.remove_service("first").await?;
    assert_eq!(cluster.served("late").await?, "192.0.2.1");
    stage.add_service("heir", json!({"spec": {"loadBalancerIP": "192.0.2.2"}})).await?;
    cluster.wait_event("heir", "in use by Service default/picky").await?;
    cluster.patch_service("picky", &json!({"spec": {"type": "ClusterIP"}})).await?;
    assert_eq!(cluster.served("heir").await?, "192.0.2.2");
    controller.stop().await
}

/// The controller holds Services while a cloud shows none of the Nodes' machines, and holds a move
/// that nobody asked for. Neither may befall a Service here.
#[tokio::test]
async fn a_service_is_never_held_whatever_the_nodes_are() -> Result<()> {
    let stage = stage().await?;
    let cluster = &stage.cluster;
    configure(&stage, "pools: [{name: lan, addresses: [192.0.2.0/24]}]")?;
    let foreign = json!({"spec": {"providerID": "k3s://node", "taints": null}});
    let bad_ip = json!({
        "metadata": {"annotations": {"alpha.kubernetes.io/provided-node-ip": "10.0"}},
        "spec": {"providerID": "darvaza://node", "taints": null},
    });
    let with_no_ip = json!({"status": {"addresses": null}});
    for patch in [None, Some(foreign), Some(bad_ip), Some(with_no_ip)] {
        if let Some(patch) = &patch {
            cluster.add_node(&merged(objects::node("node"), patch.clone())).await?;
        }
        let controller = stage.run(&["--address-change-delay=1h"])?;
        stage.add_service("web", Value::Null).await?;
        assert_eq!(cluster.served("web").await?, "192.0.2.1", "{patch:?}");
        cluster.patch_service("web", &json!({"spec": {"loadBalancerIP": "192.0.2.9"}})).await?;
        cluster.wait_service("web", "has moved", |web| ingress(web) == ["192.0.2.9"]).await?;
        cluster.remove_service("web").await?;
        controller.stop().await?;
        if patch.is_some() {
            cluster.delete_node("node").await?;
        }
    }
    Ok(())
}
