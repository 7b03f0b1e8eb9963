//! External services, which all balancers share.

use anyhow::Result;
use ccm_core::testing::Harness;
use futures::future::try_join_all;
use sandbox::{Fault, until};
use serde_json::{Value, json};

use crate::world::{MARK, STACK, World, service};

#[tokio::test]
async fn services_at_work_together_make_each_thing_once_and_leave_nothing() -> Result<()> {
    let world = World::start().await?;
    let mut nodes: Vec<_> = (1..=30).map(|n| world.join(&format!("node-{n}"), n)).collect();
    let services: Vec<_> = (80..88).map(service).collect();
    let serve_all =
        async |nodes: &[_]| try_join_all(services.iter().map(|web| world.serve(web, nodes))).await;
    let take_writes = || {
        let mut counts = std::collections::BTreeMap::<String, usize>::new();
        world.take_writes().into_iter().for_each(|write| *counts.entry(write).or_default() += 1);
        json!(counts)
    };

    serve_all(&nodes).await?;
    let bring_up = json!({
        "create stacks": 1, "create externalservices": 30,
        "create loadbalancerservices": 8, "activate loadbalancerservices": 8,
        "setservicelinks loadbalancerservices": 8, "update loadbalancerservices": 8,
    });
    assert_eq!(take_writes(), bring_up);

    nodes.push(world.join("joining", 99));
    serve_all(&nodes).await?;
    let join = json!({
        "create externalservices": 1,
        "setservicelinks loadbalancerservices": 8, "update loadbalancerservices": 8,
    });
    assert_eq!(take_writes(), join);

    nodes.pop();
    serve_all(&nodes).await?;
    let leave = json!({"delete externalservices": 1, "setservicelinks loadbalancerservices": 8, "update loadbalancerservices": 8});
    assert_eq!(take_writes(), leave);

    try_join_all(services.iter().map(|web| world.remove(web))).await?;
    assert_eq!(
        take_writes(),
        json!({"delete loadbalancerservices": 8, "delete externalservices": 30})
    );
    Ok(())
}

#[tokio::test]
async fn a_hundred_services_that_see_one_new_node_each_read_their_balancer_twice() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1), world.join("b", 2)];
    let lay_out = |port| world.lay_out_like_go(port, &[("a", 1)]);
    let services = (100..200).map(lay_out).collect::<Result<Vec<_>>>()?;
    world.traffic().clear();
    let once =
        async |web: &ccm_core::Service| world.ensure_once(&mut web.clone(), &nodes).await.outcome;
    try_join_all(services.iter().map(once)).await?;
    (0..3).for_each(|_| world.rancher.step());
    assert!(!try_join_all(services.iter().map(once)).await?.iter().any(|it| it.is_pending()));
    let counts =
        ["create externalservices", "list loadbalancerservices", "update loadbalancerservices"];
    assert_eq!(counts.map(|it| world.traffic().count(it)), [1, 200, 100]);
    Ok(())
}

#[tokio::test]
async fn a_sweep_and_a_plan_never_work_on_one_external_service_at_once() -> Result<()> {
    let world = World::start_with(&[("RANCHER_CLIENT_TIMEOUT", "600")]).await?;
    let nodes = [world.join("a", 1), world.join("b", 2), world.join("c", 3)];
    let leaving = world.lay_out_like_go(80, &[("a", 1), ("b", 2), ("c", 3)])?;
    let [first, second] = [81, 82].map(|port| world.lay_out_like_go(port, &[("a", 1)]).unwrap());
    let traffic = world.traffic();
    let has_sent = |call| until(call, async move || Ok(traffic.count(call) > 0));
    traffic.fail("setservicelinks loadbalancerservices", 1, Fault::Hang);
    traffic.fail("delete externalservices", 1, Fault::Hang);
    let sweep = async {
        has_sent("setservicelinks loadbalancerservices").await?;
        world.remove(&leaving).await
    };
    let late = async {
        has_sent("delete externalservices").await?;
        anyhow::Ok(world.ensure_once(&mut second.clone(), &nodes).await)
    };
    let report = tokio::select! {
        outcome = world.serve(&first, &nodes[..2]) => panic!("the link did not hang: {outcome:?}"),
        outcome = sweep => panic!("the deletion did not hang: {outcome:?}"),
        report = late => report?,
    };
    assert_eq!(traffic.count("delete externalservices"), 1, "b is being linked, and stays");
    assert_eq!(report.descriptions(), [""; 0], "c is being deleted, and is not linked");
    assert!(report.outcome?.is_pending());
    Ok(())
}

#[tokio::test]
async fn an_external_service_goes_only_with_its_last_user() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1), world.join("b", 2), world.join("c", 3)];
    let first = world.lay_out_like_go(80, &[("a", 1), ("b", 2), ("c", 3)])?;
    let second = world.lay_out_like_go(81, &[("a", 1), ("b", 2)])?;
    // A rule with no link is a use too.
    let links = json!({"serviceLinks": []});
    world.operate("POST", &world.balancer(&second)?, "?action=setservicelinks", links)?;

    world.serve(&first, &nodes[..1]).await?;
    assert_eq!(world.externals()?, ["a", "b"]);
    let writes = [
        "setservicelinks loadbalancerservices",
        "update loadbalancerservices",
        "delete externalservices",
    ];
    assert_eq!(world.take_writes(), writes, "Go deletes first, which cuts traffic");

    world.remove(&first).await?;
    assert_eq!(world.routes(&second)?, ["81 tcp 192.0.2.1:30081", "81 tcp 192.0.2.2:30081"]);
    world.remove(&second).await?;
    assert_eq!(world.externals()?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn a_balancer_that_a_listing_misses_still_protects_what_it_uses() -> Result<()> {
    let mut world = World::start().await?;
    let nodes = [world.join("a", 1)];
    let [kept, first, second] =
        [80, 81, 82].map(|port| world.lay_out_like_go(port, &[("a", 1)]).unwrap());
    let hide = |call: &sandbox::Call| {
        let is_survey =
            call.operation == "list loadbalancerservices" && !call.uri.contains("name=");
        is_survey.then_some(Fault::EmptyListing)
    };
    world.traffic().inject(hide);

    // Never seen: the external service's own list of consumers shows it.
    world.remove(&first).await?;
    assert_eq!(world.externals()?, ["a"]);

    // Seen once: it counts until Cattle says that it is gone.
    world.restart().await?;
    world.serve(&kept, &nodes).await?;
    world.traffic().fail("list consumedbyservices", usize::MAX, Fault::EmptyListing);
    world.remove(&second).await?;
    assert_eq!(world.routes(&kept)?, ["80 tcp 192.0.2.1:30080"]);
    Ok(())
}

#[tokio::test]
async fn a_deletion_sweeps_our_leftovers_and_spares_the_rest() -> Result<()> {
    let mut world = World::start().await?;
    let (web, nodes) = (service(80), [world.join("a", 1)]);
    world.serve(&web, &nodes).await?;
    let (ours, theirs) =
        (world.named("stacks", STACK)?, world.create("stacks", json!({"name": "operations"}))?);
    for external in [
        json!({"name": "leftover", "stackId": ours["id"], "externalIpAddresses": ["192.0.2.9"]}),
        json!({"name": "alias", "stackId": ours["id"], "hostname": "db.example.test"}),
        json!({"name": "billing", "stackId": ours["id"], "externalIpAddresses": ["192.0.2.8"], "description": "Ours"}),
        json!({"name": "elsewhere", "stackId": theirs["id"], "externalIpAddresses": ["192.0.2.1"], "metadata": {MARK: Harness::CLUSTER_ID}}),
    ] {
        world.create("externalservices", external)?;
    }
    // As after a controller that was killed between the two deletions.
    world.operate("DELETE", &world.balancer(&web)?, "", Value::Null)?;
    world.restart().await?;
    world.remove(&web).await?;
    assert_eq!(world.externals()?, ["alias", "billing", "elsewhere", "leftover"]);
    Ok(())
}

#[tokio::test]
async fn colliding_names_get_two_external_services_and_a_new_address_is_one_write() -> Result<()> {
    let mut world = World::start().await?;
    let nodes = [world.join("a.b", 1), world.join("a-b", 2)];
    // Go gives both nodes the external service of whichever came first.
    let web = world.lay_out_like_go(80, &[("a-b", 1)])?;
    world.serve(&web, &nodes).await?;
    assert_eq!(world.routes(&web)?, ["80 tcp 192.0.2.1:30080", "80 tcp 192.0.2.2:30080"]);
    assert_eq!(world.traffic().count("update externalservices"), 0);

    world.restart().await?;
    world.rancher.edit_host("a.b", |host| host.set_address(Some("192.0.2.3")))?;
    world.serve(&web, &nodes).await?;
    assert_eq!(world.routes(&web)?, ["80 tcp 192.0.2.2:30080", "80 tcp 192.0.2.3:30080"]);
    assert_eq!(world.take_writes(), ["update externalservices"]);
    Ok(())
}
