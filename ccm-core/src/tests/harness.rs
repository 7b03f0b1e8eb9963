//! The harness and the controller run a provider through the same code.

use anyhow::Result;
use sandbox::objects::{self, merged};
use serde_json::json;

use super::Fixture;
use super::cloud::Scripted;
use crate::cloud::visibility;
use crate::testing::{Harness, node, service};
use crate::{Error, Locked, Outcome};

#[tokio::test]
async fn both_finish_pending_work_before_they_report_a_refusal() -> Result<()> {
    let fixture = Fixture::start().await?;
    let _replica = fixture.run(&[])?;
    let nodes =
        [fixture.join("w1", "10.0.0.1").await?, fixture.join("w2", "10.0.0.2").await?].map(node);
    let refused = |name: &str| {
        fixture.world().stepwise.insert(name.into());
        merged(
            objects::service(name),
            json!({"metadata": {"annotations": {"refuse": "a bad setting"}}}),
        )
    };

    fixture.cluster.add_service(&refused("live")).await?;
    fixture.reason_becomes("live", "InvalidConfiguration").await?;
    assert!(fixture.world().has_members("live", &["w1=10.0.0.1", "w2=10.0.0.2"]));

    let harness = Harness::connect(&Scripted::new(&fixture.world), &[""; 0], &[]).await?;
    let mut service = service(refused("tested"));
    assert!(matches!(
        harness.ensure_once(&mut service, &nodes).await.outcome,
        Ok(Outcome::Pending { .. })
    ));
    assert_eq!(
        harness.ensure(&mut service, &nodes).await.outcome,
        Err(Error::invalid("a bad setting"))
    );
    assert!(fixture.world().has_members("tested", &["w1=10.0.0.1", "w2=10.0.0.2"]));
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
