//! Nodes, with and without an inventory.

use anyhow::Result;
use sandbox::objects::{self, addresses, is_initialized, merged};
use serde_json::{Value, json};

use crate::{configure, stage};

#[tokio::test]
async fn nodes_need_no_config_and_then_follow_the_inventory() -> Result<()> {
    let stage = stage().await?;
    let cluster = &stage.cluster;
    let node_ip = json!({"alpha.kubernetes.io/provided-node-ip": "192.0.2.1,2001:db8::1"});
    cluster
        .add_node(&merged(objects::node("flagged"), json!({"metadata": {"annotations": node_ip}})))
        .await?;
    cluster
        .add_node(&merged(objects::node("silent"), json!({"status": {"addresses": null}})))
        .await?;
    let present = json!({"addresses": [{"type": "InternalIP", "address": "192.0.2.9"}]});
    cluster.add_node(&merged(objects::node("plain"), json!({"status": present}))).await?;
    let untouched = stage.add_service("web", Value::Null).await?;

    let controller =
        stage.run(&["--cloud-config=", "--cloud-provider=", "--node-monitor-period=100ms"])?;
    let node = cluster.initialized("flagged").await?;
    assert_eq!(node["spec"]["providerID"], "darvaza://flagged");
    assert_eq!(addresses(&node, "InternalIP"), ["192.0.2.1", "2001:db8::1"]);
    assert_eq!(addresses(&node, "Hostname"), ["flagged"]);
    assert_eq!(addresses(&cluster.initialized("plain").await?, "InternalIP"), ["192.0.2.9"]);
    cluster.set_ready("plain", false).await?;
    assert_eq!(cluster.wait_event("silent", "--node-ip").await?.kind, "Warning");
    controller.stop().await?;
    assert!(cluster.node("silent").await?.is_some_and(|node| !is_initialized(&node)));
    assert_eq!(cluster.service("web").await?, untouched, "with no pools, Services are left alone");

    configure(
        &stage,
        "machines: [{name: plain, externalIPs: [203.0.113.1], zone: a, labels: {rack: 1}}]",
    )?;
    let controller = stage.run(&[])?;
    let label = |node: &Value, key: &str| node["metadata"]["labels"][key].clone();
    let node =
        cluster.wait_node("plain", "is in rack 1", |node| label(node, "rack") == "1").await?;
    assert_eq!(label(&node, "topology.kubernetes.io/zone"), "a");
    assert_eq!(addresses(&node, "ExternalIP"), ["203.0.113.1"]);

    configure(
        &stage,
        "machines:
  - {name: plain, internalIPs: [192.0.2.2], zone: b, region: r, type: big, labels: {rack: 2}}
  - {name: silent, internalIPs: [192.0.2.3]}
pools: [{name: first, addresses: [198.51.100.0/30]}]",
    )?;
    let node =
        cluster.wait_node("plain", "is in rack 2", |node| label(node, "rack") == "2").await?;
    let keys = [
        "topology.kubernetes.io/zone",
        "topology.kubernetes.io/region",
        "node.kubernetes.io/instance-type",
    ];
    assert_eq!(keys.map(|key| label(&node, key)), ["b", "r", "big"]);
    assert!(
        addresses(&node, "InternalIP") == ["192.0.2.2"]
            && addresses(&node, "ExternalIP").is_empty()
    );
    assert_eq!(addresses(&cluster.initialized("silent").await?, "InternalIP"), ["192.0.2.3"]);
    assert_eq!(
        cluster.served("web").await?,
        "198.51.100.1",
        "the first pool needs no restart either"
    );
    controller.stop().await?;

    configure(
        &stage,
        "pools: [{name: a, addresses: [10.0.0.0/24]}, {name: b, addresses: [10.0.0.7]}]",
    )?;
    let refused = stage.command(&[]).await?.expect_code(1)?.stderr;
    assert!(
        refused.contains(sandbox_darvaza::CONFIG_FILE) && refused.contains("overlaps 10.0.0.0/24"),
        "{refused}"
    );
    Ok(())
}
