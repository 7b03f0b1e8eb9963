use anyhow::Result;
use sandbox::objects::{
    self, SHUTDOWN, UNINITIALIZED, addresses, has_taint, is_initialized, merged,
};
use serde_json::{Value, json};

use super::Fixture;
use crate::{Error, NodeAddress};

const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
const ZONE: &str = "topology.kubernetes.io/zone";

fn unready(name: &str, patch: Value) -> Value {
    let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    merged(merged(objects::node(name), unready), patch)
}

#[tokio::test]
async fn nodes_are_initialised_and_kept_current() -> Result<()> {
    let fixture = Fixture::start().await?;
    let (cluster, replica) = (&fixture.cluster, fixture.run(&["--controllers=cloud-node"])?);

    // A miss and a failure both keep the taint, and say why.
    let taints = json!([{"key": "mine", "effect": "NoSchedule"}, {"key": UNINITIALIZED, "effect": "NoExecute"}]);
    cluster.add_node(&merged(objects::node("late"), json!({"spec": {"taints": taints}}))).await?;
    cluster.wait_event("late", "shows no machine named late").await?;
    fixture.world().fail("lookup late", Error::transient("the cloud is down"));
    assert_eq!(
        cluster.wait_event("late", "the cloud is down").await?.reason,
        "InitializingNodeFailed"
    );
    assert!(!is_initialized(&cluster.node("late").await?.unwrap()));
    cluster.clear_requests()?;
    fixture.world().add_machine("late", "10.0.0.5");
    fixture.world().machine("late").addresses.push(NodeAddress::internal("10.1.0.5"));
    fixture.world().failures.clear();
    let node = cluster.initialized("late").await?;
    assert_eq!(
        (&node["spec"]["providerID"], &node["metadata"]["labels"][ZONE]),
        (&json!("scripted://late"), &json!("north"))
    );
    assert!(has_taint(&node, "mine"));
    // Two addresses of one type both stay.
    assert_eq!(
        (addresses(&node, "InternalIP"), addresses(&node, "Hostname")),
        (vec!["10.0.0.5", "10.1.0.5"], vec!["late"])
    );
    cluster.wait_event("late", "Synced").await?;
    // Upstream removes the taint first, and so shows an initialised Node with no address.
    let written: Vec<_> = cluster
        .writes()?
        .into_iter()
        .map(|write| write.resource)
        .filter(|kind| kind != "events")
        .collect();
    assert_eq!(written, ["nodes/status", "nodes"]);

    // A call that hangs holds up no other Node, and posts of its status add no work.
    fixture.world().held.insert("lookup slow".into());
    fixture.world().add_machine("slow", "10.0.0.6");
    cluster.add_node(&objects::node("slow")).await?;
    fixture.until("the look-up begins", |world| world.count("lookup slow") == 1).await?;
    cluster.heartbeat("slow").await?;
    cluster.heartbeat("late").await?;
    let lookups = fixture.count("lookup late");
    fixture.join("quick", "10.0.0.7").await?;
    fixture.world().held.clear();
    cluster.initialized("slow").await?;

    // A beta label is copied to its twin with no cloud call.
    cluster
        .patch_node(
            "late",
            &json!({"metadata": {"labels": {"beta.kubernetes.io/instance-type": "big"}}}),
        )
        .await?;
    cluster
        .wait_node("late", "has the label", |node| {
            node["metadata"]["labels"]["node.kubernetes.io/instance-type"] == "big"
        })
        .await?;
    assert_eq!((fixture.count("lookup slow"), fixture.count("lookup quick")), (1, 1));
    assert_eq!(fixture.count("lookup late"), lookups);

    // A wake brings the new address, but the zone follows only on request.
    fixture.world().add_machine("quick", "10.0.0.8");
    fixture.world().machine("quick").zone = "south".into();
    fixture.world().cluster().wake_node("quick");
    let node = cluster
        .wait_node("quick", "moves", |node| addresses(node, "InternalIP") == ["10.0.0.8"])
        .await?;
    assert_eq!(node["metadata"]["labels"][ZONE], "north");
    replica.stop().await?;
    let _replica =
        fixture.run(&["--refresh-node-labels", "--node-status-update-frequency=200ms"])?;
    cluster
        .wait_node("quick", "is relabelled", |node| node["metadata"]["labels"][ZONE] == "south")
        .await?;
    fixture.after_more("lookup quick").await?;
    cluster.clear_requests()?;
    fixture.after_more("lookup late").await?;
    assert_eq!(cluster.writes()?.len(), 0);
    Ok(())
}

#[tokio::test]
async fn only_a_confirmed_loss_deletes_a_node() -> Result<()> {
    let fixture = Fixture::start().await?;
    let (cluster, _replica) = (&fixture.cluster, fixture.run(&["--taint-out-of-service"])?);
    let exists = async |name| cluster.node(name).await.map(|node| node.is_some());
    fixture.join("anchor", "10.0.0.1").await?;
    fixture.join("w1", "10.0.0.2").await?;

    // Nodes that are not ours, and one with no provider ID, which upstream would delete.
    let with_spec = |spec: Value| json!({"spec": spec});
    cluster
        .add_node(&unready("edge1", with_spec(json!({"providerID": "metal://7", "taints": []}))))
        .await?;
    cluster
        .add_node(&unready(
            "edge2",
            json!({"metadata": {"labels": {"ccm.k8s.rs/unmanaged": "true"}}}),
        ))
        .await?;
    cluster.add_node(&unready("nameless", with_spec(json!({"taints": []})))).await?;
    cluster.wait_event("nameless", "InstanceNotFound").await?;

    // Unlike upstream's, our taint goes when the machine runs again, Ready or not.
    fixture.world().machine("w1").is_stopped = true;
    cluster.set_ready("w1", false).await?;
    cluster
        .wait_node("w1", "is tainted", |node| {
            has_taint(node, SHUTDOWN) && has_taint(node, OUT_OF_SERVICE)
        })
        .await?;
    fixture.world().machine("w1").is_stopped = false;
    cluster
        .wait_node("w1", "is untainted", |node| {
            !has_taint(node, SHUTDOWN) && !has_taint(node, OUT_OF_SERVICE)
        })
        .await?;

    // Neither a listing that lacks it nor a failing read is proof.
    fixture.world().unlisted.insert("w1".into());
    fixture.after_more("read w1").await?;
    fixture.world().fail("read w1", Error::transient("no answer"));
    fixture.world().machines.remove("w1");
    fixture.after_more("read w1").await?;
    assert!(exists("w1").await?);

    // With no machine in sight at all, the project is probably wrong.
    fixture.world().unlisted.insert("anchor".into());
    cluster.wait_event("w1", "DeletingNodeHeld").await?;
    fixture.world().failures.clear();
    fixture.after_more("lookup w1").await?;
    assert!(exists("w1").await?);
    fixture.world().unlisted.clear();
    cluster.node_gone("w1").await?;
    cluster.wait_event("w1", "since machine scripted://w1 is gone").await?;

    // A Node that is replaced while its machine is being read is not the victim.
    fixture.join("w2", "10.0.0.3").await?;
    fixture.world().held.insert("read w2".into());
    fixture.world().machines.remove("w2");
    cluster.set_ready("w2", false).await?;
    fixture.until("the read begins", |world| world.count("read w2") == 1).await?;
    cluster.delete_node("w2").await?;
    cluster
        .add_node(&unready(
            "w2",
            with_spec(json!({"providerID": "scripted://anchor", "taints": []})),
        ))
        .await?;
    fixture.world().held.clear();
    fixture.after_more("lookup anchor").await?;

    for survivor in ["w2", "edge1", "edge2", "nameless", "anchor"] {
        assert!(exists(survivor).await?, "{survivor}");
    }
    assert_eq!((fixture.count("lookup edge"), fixture.count("read nameless")), (0, 0));
    assert_eq!(
        [fixture.reasons("edge1").await?, fixture.reasons("edge2").await?].concat(),
        [""; 0]
    );
    Ok(())
}
