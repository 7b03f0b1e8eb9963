//! Transitions, races, lost responses and changes made by hand.

use std::sync::Arc;

use anyhow::Result;
use ccm_core::{Node, Outcome, Service};
use futures::future::try_join_all;
use sandbox::{Access, Fault, PATIENCE, until};
use serde_json::{Value, json};

use crate::world::{STACK, World, assert_says, balancer_name, connect, service};

/// One plan, which must end in waiting. Returns for what.
async fn pending(world: &World, service: &Service, nodes: &[Arc<Node>]) -> Result<String> {
    match world.ensure_once(&mut service.clone(), nodes).await.outcome? {
        Outcome::Pending { why, .. } => Ok(why),
        other => anyhow::bail!("the plan ended as {other:?}"),
    }
}

/// The controller is replaced after the failure, as if it had been killed there.
#[tokio::test]
async fn any_write_may_fail_or_lose_its_response_and_nothing_is_made_twice() -> Result<()> {
    let attempt = async |write: &str, fault: Fault| {
        let mut world = World::start().await?;
        let (web, nodes) = (service(80), [world.join("a", 1)]);
        world.traffic().fail(write, 1, fault);
        if write.starts_with("delete") {
            world.serve(&web, &nodes).await?;
            assert!(world.delete(&mut web.clone()).await.outcome.is_err(), "{write} {fault:?}");
            world.restart().await?;
        } else {
            world.failure(&web, &nodes).await;
            world.restart().await?;
            world.serve(&web, &nodes).await?;
            assert_eq!(world.routes(&web)?, ["80 tcp 192.0.2.1:30080"], "{write} {fault:?}");
            assert_eq!(
                (world.live("stacks")?.len(), world.live("services")?.len()),
                (1, 2),
                "{write} {fault:?}"
            );
        }
        world.remove(&web).await?;
        assert_eq!(world.live("services")?.len(), 0, "{write} {fault:?}");
        anyhow::Ok(())
    };
    let writes = [
        "create stacks",
        "create loadbalancerservices",
        "create externalservices",
        "setservicelinks loadbalancerservices",
        "update loadbalancerservices",
        "activate loadbalancerservices",
        "delete loadbalancerservices",
        "delete externalservices",
    ];
    let faults = [Fault::LostAnswer, Fault::Html(200), Fault::Html(404)];
    try_join_all(writes.iter().flat_map(|write| faults.map(|fault| attempt(write, fault))))
        .await
        .map(drop)
}

#[tokio::test]
async fn a_name_that_turns_out_to_be_taken_is_adopted() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1)];
    // An older release made the stack, with no external id.
    world.create("stacks", json!({"name": STACK}))?;
    let web = world.lay_out_like_go(80, &[("a", 1)])?;
    world.traffic().fail("list loadbalancerservices", 1, Fault::EmptyListing);
    world.traffic().fail("list externalservices", 1, Fault::EmptyListing);
    assert_says(pending(&world, &web, &nodes).await?, "NotUnique");
    world.serve(&web, &nodes).await?;
    assert_eq!(world.take_writes(), ["create loadbalancerservices"]);
    Ok(())
}

#[tokio::test]
async fn a_state_that_changes_under_a_write_is_read_again() -> Result<()> {
    let world = Arc::new(World::start().await?);
    let nodes = [world.join("a", 1)];
    let mut web = world.lay_out_like_go(80, &[("a", 1)])?;
    let (balancer, operator) = (world.balancer(&web)?, Arc::downgrade(&world));
    world.rancher.set_paused(true);
    // An operator gets in just ahead of each of our writes.
    world.traffic().around_writes(move |moment, call| {
        let (method, suffix) = match call.operation.as_str() {
            "update loadbalancerservices" => ("POST", "?action=deactivate"),
            "activate loadbalancerservices" => ("POST", "?action=activate"),
            "delete loadbalancerservices" => ("DELETE", ""),
            _ => return None,
        };
        let world = operator.upgrade().filter(|_| moment == sandbox::Moment::Before)?;
        world.operate(method, &balancer, suffix, Value::Null).unwrap();
        None
    });

    world.operate("POST", &world.balancer(&web)?, "?action=deactivate", Value::Null)?;
    assert_says(pending(&world, &web, &nodes).await?, "is deactivating");
    world.rancher.step();
    assert_says(pending(&world, &web, &nodes).await?, "ActionNotAvailable");
    assert_says(pending(&world, &web, &nodes).await?, "is activating");
    web.spec.ports[0].node_port += 1;
    assert_says(pending(&world, &web, &nodes).await?, "HTTP 409");
    world.remove(&web).await?;
    assert!(world.traffic().calls().iter().any(|call| call.status == Some(405)));
    Ok(())
}

#[tokio::test]
async fn what_was_removed_by_hand_is_waited_out_and_rebuilt() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1)];
    let web = world.lay_out_like_go(80, &[("a", 1)])?;
    for (collection, name) in
        [("externalservices", "a"), ("loadbalancerservices", &balancer_name(&web))]
    {
        world.rancher.set_paused(true);
        world.operate("DELETE", &world.named(collection, name)?, "", Value::Null)?;
        world.traffic().clear();
        assert_says(pending(&world, &web, &nodes).await?, &format!("{name} is removing"));
        assert_eq!(world.take_writes(), [""; 0]);

        world.rancher.set_paused(false);
        world.serve(&web, &nodes).await?;
        assert_eq!(world.routes(&web)?, ["80 tcp 192.0.2.1:30080"]);
    }
    Ok(())
}

#[tokio::test]
async fn an_inactive_external_service_is_activated_even_if_a_response_is_lost() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1)];
    let web = world.lay_out_like_go(80, &[("a", 1)])?;
    let external = || world.named("externalservices", "a");
    world.operate("POST", &external()?, "?action=deactivate", Value::Null)?;
    world.traffic().fail("activate externalservices", 1, Fault::LostAnswer);
    world.failure(&web, &nodes).await;
    world.serve(&web, &nodes).await?;
    assert_eq!(world.take_writes(), ["activate externalservices"]);
    assert_eq!(external()?["state"], "active");
    Ok(())
}

#[tokio::test]
async fn a_dropped_link_that_still_shows_is_not_dropped_again() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1)];
    let web = world.lay_out_like_go(80, &[("a", 1), ("left", 2)])?;
    world.rancher.set_paused(true);
    pending(&world, &web, &nodes).await?;
    for _ in 0..2 {
        assert_says(pending(&world, &web, &nodes).await?, "is updating-active");
    }
    assert_eq!(
        world.take_writes(),
        ["setservicelinks loadbalancerservices", "update loadbalancerservices"]
    );
    assert_eq!(world.externals()?, ["a", "left"]);
    Ok(())
}

#[tokio::test]
async fn a_dropped_link_that_still_shows_is_set_again_for_a_node_that_returns() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1), world.join("b", 2)];
    let web = world.lay_out_like_go(80, &[("a", 1)])?;
    world.lay_out_like_go(81, &[("b", 2)])?;
    // Node b has a link and no rule, so the balancer stays active while Cattle removes the link.
    let link =
        |name| anyhow::Ok(json!({"serviceId": world.named("externalservices", name)?["id"]}));
    let links = json!({"serviceLinks": [link("a")?, link("b")?]});
    world.operate("POST", &world.balancer(&web)?, "?action=setservicelinks", links)?;

    world.rancher.set_paused(true);
    for _ in 0..3 {
        pending(&world, &web, &nodes[..1]).await?;
    }
    assert_eq!(world.take_writes(), ["setservicelinks loadbalancerservices"]);
    pending(&world, &web, &nodes).await?;
    assert_eq!(
        world.take_writes(),
        ["setservicelinks loadbalancerservices", "update loadbalancerservices"]
    );
    Ok(())
}

#[tokio::test]
async fn a_host_that_paging_hides_stays_a_member() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1), world.join("b", 2)];
    let web = world.lay_out_like_go(80, &[("a", 1), ("b", 2)])?;
    world.rancher.cap_pages(1);
    world.traffic().inject(|call| {
        (call.uri.contains("hosts") && call.uri.contains("marker")).then_some(Fault::EmptyListing)
    });
    world.serve(&web, &nodes).await?;
    assert_eq!((world.traffic().count("find hosts"), world.take_writes().len()), (1, 0));
    Ok(())
}

#[tokio::test]
async fn no_failure_reads_as_a_missing_balancer() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1)];
    let web = world.lay_out_like_go(80, &[("a", 1)])?;
    for fault in [
        Fault::Status(401),
        Fault::Status(404),
        Fault::Status(500),
        Fault::Html(200),
        Fault::CutOff,
    ] {
        world.traffic().fail("list loadbalancerservices", 1, fault);
        assert!(world.delete(&mut web.clone()).await.outcome.is_err(), "{fault:?}");
    }
    let other = world.rancher.key(Access::OtherScope);
    let keys = [("CATTLE_ACCESS_KEY", &*other.access), ("CATTLE_SECRET_KEY", &other.secret)];
    let misdirected = connect(&world.rancher, &keys).await?;
    let mut served = web.clone();
    world.ensure(&mut served, &nodes).await.outcome?;
    let error = misdirected.delete(&mut served).await.outcome.unwrap_err();
    assert!(error.has_reason("MachinesNotVisible"), "{error}");

    let stack = world.create("stacks", json!({"name": "copy"}))?;
    let copy = json!({"name": balancer_name(&web), "stackId": stack["id"], "lbConfig": {}, "launchConfig": {}});
    let copy = world.create("loadbalancerservices", copy)?;
    assert_says(world.failure(&web, &nodes).await, "several balancers are named");
    assert_eq!(world.take_writes(), [""; 0]);

    world.operate("DELETE", &copy, "", Value::Null)?;
    world.remove(&web).await?;
    assert_eq!(world.live("services")?.len(), 0);
    Ok(())
}

#[tokio::test]
async fn a_create_that_hangs_holds_up_no_service_that_does_not_need_it() -> Result<()> {
    let world = World::start_with(&[("RANCHER_CLIENT_TIMEOUT", "600")]).await?;
    let nodes = [world.join("a", 1), world.join("b", 2)];
    let stuck = world.lay_out_like_go(80, &[("a", 1)])?;
    let mut other = world.lay_out_like_go(81, &[("a", 1)])?;
    other.spec.ports[0].node_port = 31000;
    world.traffic().fail("create externalservices", 1, Fault::Hang);
    let meanwhile = async {
        until("the create hangs", async || Ok(!world.traffic().writes().is_empty())).await?;
        tokio::time::timeout(PATIENCE, world.serve(&other, &nodes[..1])).await?
    };
    tokio::select! {
        outcome = world.serve(&stuck, &nodes) => panic!("the create did not hang: {outcome:?}"),
        outcome = meanwhile => outcome?,
    };
    assert_eq!(world.routes(&other)?, ["81 tcp 192.0.2.1:31000"]);
    Ok(())
}

#[tokio::test]
async fn a_failed_sweep_does_not_keep_the_address_out_of_the_status() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1)];
    let mut web = world.lay_out_like_go(80, &[("a", 1), ("left", 2)])?;
    world.traffic().fail("delete externalservices", 1, Fault::Status(500));
    let error = world.ensure(&mut web, &nodes).await.outcome.unwrap_err();
    assert_says(error, "external service left: left: deleteService: HTTP 500");
    assert_eq!(web.ingress().len(), 1);
    world.serve(&web, &nodes).await?;
    assert_eq!(world.externals()?, ["a"]);
    Ok(())
}
