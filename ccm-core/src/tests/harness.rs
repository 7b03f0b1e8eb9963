//! The harness and the controller run a provider through the same code.

use anyhow::Result;
use sandbox::each;
use sandbox::objects::{self, merged};
use serde_json::json;

use super::Fixture;
use super::cloud::Scripted;
use crate::cloud::visibility;
use crate::testing::{Harness, node, service};
use crate::{Error, Locked};

#[tokio::test]
async fn both_keep_up_a_refused_service_and_create_nothing_for_one() -> Result<()> {
    let fixture = Fixture::start().await?;
    let (cluster, _replica) = (&fixture.cluster, fixture.run(&[])?);
    let refusal = || json!({"metadata": {"annotations": {"refuse": "a bad setting"}}});
    let both = ["w1=10.0.0.1", "w2=10.0.0.2"];

    fixture.serve_in_vain("live", json!({})).await?;
    cluster.patch_service("live", &refusal()).await?;
    cluster.add_service(&merged(objects::service("new"), refusal())).await?;
    each(["live", "new"], |name| fixture.reason_becomes(name, "InvalidConfiguration")).await?;
    let nodes =
        [fixture.join("w1", "10.0.0.1").await?, fixture.join("w2", "10.0.0.2").await?].map(node);
    fixture.until("it follows the Nodes", |world| world.has_members("live", &both)).await?;
    assert_eq!(fixture.count("apply new"), 0);

    let harness = Harness::connect(&Scripted::new(&fixture.world), &[""; 0], &[]).await?;
    let mut tested = service(merged(objects::service("tested"), refusal()));
    let report = harness.ensure(&mut tested, &nodes).await;
    assert_eq!((report.steps.len(), report.outcome), (0, Err(Error::invalid("a bad setting"))));
    let annotations = std::mem::take(&mut tested.metadata.annotations);
    harness.ensure(&mut tested, &[]).await.outcome?;
    tested.metadata.annotations.extend(annotations);
    fixture.world().stepwise.insert("tested".into());
    assert!(harness.ensure_partly(&mut tested, &nodes, 1).await.outcome?.is_pending());
    assert!(fixture.world().has_members("tested", &both[..1]));
    let report = harness.ensure(&mut tested, &nodes).await;
    assert_eq!(report.outcome, Err(Error::invalid("a bad setting")));
    assert!(fixture.world().has_members("tested", &both));
    Ok(())
}

#[tokio::test]
async fn routes_follow_the_nodes_only_while_the_cloud_shows_our_machines() -> Result<()> {
    let world = Default::default();
    let harness =
        Harness::connect(&Scripted::new(&world), &["--cluster-cidr=10.244.0.0/16"], &[]).await?;
    let routed = |cidr: &str| {
        let metadata = json!({"name": "w1", "resourceVersion": cidr});
        [node(
            json!({"metadata": metadata, "spec": {"providerID": "scripted://w1", "podCIDRs": [cidr]}}),
        )]
    };
    let table =
        || Vec::from_iter(world.locked().routes.iter().map(|route| route.destination.clone()));
    world.locked().add_machine("w1", "10.0.0.1");
    let planned = harness.plan_routes(&routed("10.244.1.0/24")).await?;
    assert_eq!((planned[0].resource.as_str(), table().len()), ("route 10.244.1.0/24", 0));
    assert_eq!(harness.ensure_routes(&routed("10.244.1.0/24")).await?, planned);

    world.locked().machines.clear();
    assert_eq!(harness.ensure_routes(&routed("10.244.2.0/24")).await, Err(visibility::hidden()));
    assert_eq!(table(), ["10.244.1.0/24"]);
    world.locked().add_machine("w1", "10.0.0.1");
    harness.ensure_routes(&routed("10.244.2.0/24")).await?;
    assert_eq!(table(), ["10.244.2.0/24"]);
    Ok(())
}
