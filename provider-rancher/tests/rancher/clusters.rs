//! The cluster's ID on what we keep in Cattle, and two clusters in one environment.

use anyhow::Result;
use ccm_core::testing::Harness;
use ccm_core::{Outcome, Service};
use serde_json::{Value, json};

use crate::world::{MARK, STACK, World, connect, connect_with, service};

const GREEN: &str = "c1a55e00-0000-4000-8000-000000000002";

async fn green_cluster(world: &World) -> Result<Harness> {
    let green = connect(&world.rancher, &[]).await?;
    green.set_cluster_id(GREEN);
    Ok(green)
}

/// The cluster ID on each service, in the order of their creation.
fn marks(world: &World) -> Result<Vec<Value>> {
    Ok(world.live("services")?.iter().map(|row| row["metadata"][MARK].clone()).collect())
}

async fn orphans(cluster: &Harness, services: &[Service]) -> Result<Vec<(String, bool)>> {
    let orphans = cluster.orphans(services).await?.into_iter();
    Ok(orphans.map(|orphan| (format!("{:.21}", orphan.resource), orphan.doubt.is_none())).collect())
}

#[tokio::test]
async fn two_clusters_with_the_same_node_names_leave_each_other_alone() -> Result<()> {
    for is_first_from_go in [false, true] {
        let world = World::start().await?;
        let (blue_nodes, green_nodes) = ([world.join("worker", 1)], [world.join("worker", 2)]);
        let (green, mut green_web) = (green_cluster(&world).await?, service(81));
        if is_first_from_go {
            world.lay_out_like_go(80, &[("worker", 1)])?;
        }
        world.serve(&service(80), &blue_nodes).await?;
        green.ensure(&mut green_web, &green_nodes).await.outcome?;
        assert_eq!(world.routes(&service(80))?, ["80 tcp 192.0.2.1:30080"]);
        assert_eq!(world.routes(&green_web)?, ["81 tcp 192.0.2.2:30081"]);

        world.traffic().clear();
        world.serve(&service(80), &blue_nodes).await?;
        green.ensure(&mut green_web, &green_nodes).await.outcome?;
        assert_eq!(world.take_writes(), [""; 0]);

        world.remove(&service(80)).await?;
        assert_eq!(marks(&world)?, [GREEN; 2]);
        green.ensure(&mut green_web, &green_nodes).await.outcome?;
        assert_eq!(world.take_writes(), ["delete loadbalancerservices", "delete externalservices"]);
    }
    Ok(())
}

#[tokio::test]
async fn what_is_unused_is_deleted_only_with_our_id_and_reported_unless_it_has_anothers()
-> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1)];
    world.serve(&service(80), &nodes).await?;
    green_cluster(&world).await?.ensure(&mut service(81), &nodes).await.outcome?;
    world.lay_out_like_go(82, &[])?;
    let stack = &world.named("stacks", STACK)?["id"];
    for (name, cluster) in
        [("blue", Some(Harness::CLUSTER_ID)), ("gree", Some(GREEN)), ("none", None)]
    {
        let external = json!({
            "name": name, "stackId": stack, "externalIpAddresses": ["192.0.2.9"],
            "description": format!("Kubernetes node {name}"), "metadata": cluster.map(|id| json!({MARK: id})),
        });
        world.create("externalservices", external)?;
    }
    let expected = [
        ("balancer lb-a00000080", true),
        ("balancer lb-a00000082", false),
        ("external service blue", true),
        ("external service none", false),
    ];
    assert_eq!(orphans(&world, &[]).await?, expected.map(|(name, ours)| (name.to_owned(), ours)));

    world.remove(&service(80)).await?;
    let left = world.externals()?;
    assert!(left.len() == 3 && left[0].starts_with("a-"), "{left:?}");
    assert_eq!(left[1..], ["gree", "none"]);
    Ok(())
}

/// Builds from before the cluster ID described its external services, and set no metadata.
#[tokio::test]
async fn what_has_no_id_is_taken_over_in_silence_and_marked_with_its_next_write() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1), world.join("b", 2)];
    let mut web = world.lay_out_like_go(80, &[("a", 1), ("b", 2)])?;
    for name in ["a", "b"] {
        let description = json!({"description": format!("Kubernetes node {name}")});
        world.operate("PUT", &world.named("externalservices", name)?, "", description)?;
    }
    world.operate("PUT", &world.balancer(&web)?, "", json!({"metadata": {"team": ["shop"]}}))?;
    world.ensure(&mut web, &nodes).await.outcome?;
    assert_eq!(world.take_writes(), [""; 0]);

    web.spec.ports[0].node_port += 1;
    world.rancher.edit_host("b", |host| host.set_address(Some("192.0.2.3")))?;
    world.serve(&web, &nodes).await?;
    assert_eq!(world.take_writes(), ["update externalservices", "update loadbalancerservices"]);
    assert_eq!(
        marks(&world)?,
        [Value::Null, Harness::CLUSTER_ID.into(), Harness::CLUSTER_ID.into()]
    );
    assert_eq!(world.balancer(&web)?["metadata"]["team"], json!(["shop"]));
    Ok(())
}

#[tokio::test]
async fn mark_existing_marks_at_once_and_only_once() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1), world.join("b", 2)];
    let mut web = world.lay_out_like_go(80, &[("a", 1), ("b", 2)])?;
    let described = json!({"description": "Kubernetes node b"});
    world.operate("PUT", &world.named("externalservices", "b")?, "", described)?;
    let marking = connect_with(&world.rancher, &["--mark-existing"], &[]).await?;
    for writes in [
        &["update externalservices", "update externalservices", "update loadbalancerservices"][..],
        &[],
    ] {
        let report = marking.ensure(&mut web, &nodes).await;
        assert!(matches!(report.outcome, Ok(Outcome::Ready(_))), "{report:?}");
        assert!(report.steps.iter().all(|step| !step.is_disruptive));
        assert_eq!(world.take_writes(), writes);
        assert_eq!(marks(&world)?, [Harness::CLUSTER_ID; 3]);
    }
    Ok(())
}

#[tokio::test]
async fn a_changed_cluster_id_loses_and_leaks_nothing() -> Result<()> {
    let mut world = World::start().await?;
    let (web, nodes) = (service(80), [world.join("a", 1), world.join("b", 2)]);
    let addresses = world.serve(&web, &nodes).await?;
    world.restart().await?;
    world.set_cluster_id(GREEN);
    assert_eq!(world.serve(&web, &nodes).await?, addresses);
    assert_eq!(world.take_writes(), [""; 0]);

    world.serve(&web, &nodes[..1]).await?;
    assert_eq!(world.externals()?, ["a"]);
    world.remove(&web).await?;
    assert_eq!(world.live("services")?.len(), 0);
    Ok(())
}
