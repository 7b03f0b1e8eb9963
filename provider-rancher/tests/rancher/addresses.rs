//! A balancer's address is its host's: it follows the container, and nothing else moves it.

use anyhow::Result;
use ccm_core::{Outcome, Service};
use sandbox::objects::{condition, ingress};
use sandbox::{Fault, Simulator, Stage};
use sandbox_rancher::Rancher;
use serde_json::Value;

use crate::world::{BINARY, World, assert_says, balancer_name, service};

fn shown(service: &Service) -> Vec<String> {
    service.ingress().iter().map(ToString::to_string).collect()
}

#[tokio::test]
async fn empty_listings_do_not_make_a_known_balancer_missing() -> Result<()> {
    let world = World::start().await?;
    let (mut web, nodes) = (service(80), [world.join("a", 1)]);
    world.ensure(&mut web, &nodes).await.outcome?;
    world.traffic().clear();
    world.traffic().fail("list loadbalancerservices", usize::MAX, Fault::EmptyListing);
    assert!(matches!(world.ensure_once(&mut web, &nodes).await.outcome?, Outcome::Ready(_)));
    assert_eq!(world.take_writes(), [""; 0]);
    world.remove(&web).await?;
    assert_eq!(world.live("services")?.len(), 0);
    Ok(())
}

#[tokio::test]
async fn the_status_follows_the_container_in_any_state_and_for_a_refused_service() -> Result<()> {
    let world = World::start().await?;
    let (mut web, nodes) = (service(80), [world.join("a", 1), world.join("b", 2)]);
    let (rancher, name) = (&world.rancher, balancer_name(&web));
    world.ensure(&mut web, &nodes).await.outcome?;
    world.traffic().clear();

    rancher.upgrade_balancer(&name)?;
    rancher.move_balancer(&name, "b")?;
    world.ensure_once(&mut web, &nodes).await.outcome?;
    assert_eq!(shown(&web), ["192.0.2.2"]);

    rancher.move_balancer(&name, "a")?;
    let waiting = world.ensure_once(&mut web, &nodes[..1]).await.outcome?;
    assert_eq!(shown(&web), ["192.0.2.1"], "while a change of members has to wait");
    assert_says(format!("{waiting:?}"), "finish or roll back");

    rancher.move_balancer(&name, "b")?;
    let mut refused = web.clone();
    refused.spec.load_balancer_ip = "192.0.2.9".to_owned();
    assert_says(
        world.ensure_once(&mut refused, &nodes).await.outcome.unwrap_err(),
        "loadBalancerIP",
    );
    assert_eq!(shown(&refused), ["192.0.2.2"]);
    assert_eq!(world.take_writes(), [""; 0]);

    world.operate("POST", &world.balancer(&web)?, "?action=finishupgrade", Value::Null)?;
    world.serve(&web, &nodes[..1]).await?;
    assert_eq!(world.routes(&web)?, ["80 tcp 192.0.2.1:30080"]);
    Ok(())
}

#[tokio::test]
async fn the_status_has_the_hosts_new_address_while_the_balancer_shows_the_old() -> Result<()> {
    let world = World::start().await?;
    let (mut web, nodes) = (service(80), [world.join("a", 1)]);
    world.ensure(&mut web, &nodes).await.outcome?;
    world.rancher.edit_host("a", |host| host.set_address(Some("192.0.2.9")))?;
    world.ensure(&mut web, &nodes).await.outcome?;
    assert_eq!(world.balancer(&web)?["publicEndpoints"][0]["ipAddress"], "192.0.2.1");
    assert_eq!(shown(&web), ["192.0.2.9"]);
    Ok(())
}

#[tokio::test]
async fn a_balancer_that_is_unhealthy_stopped_or_on_no_host_is_an_outage() -> Result<()> {
    let world = World::start().await?;
    let (mut web, nodes) = (service(80), [world.join("a", 1)]);
    let (rancher, name) = (&world.rancher, balancer_name(&web));
    assert_eq!(world.ensure_once(&mut web, &nodes).await.outages, [], "it is only new");
    world.ensure(&mut web, &nodes).await.outcome?;
    let outages =
        async || format!("{:?}", world.ensure_once(&mut web.clone(), &nodes).await.outages);

    rancher.edit_host("a", |host| host.agent_state = "disconnected".to_owned())?;
    assert_eq!(outages().await, "[]");
    rancher.set_unhealthy(&name, true)?;
    assert_says(outages().await, "fails Cattle's health check");
    rancher.set_unhealthy(&name, false)?;
    assert_eq!(outages().await, "[]");

    rancher.edit_host("a", |host| host.ports.push(80))?;
    world.operate("POST", &world.balancer(&web)?, "?action=deactivate", Value::Null)?;
    rancher.step();
    assert_says(outages().await, "is stopped");
    assert_says(outages().await, "has no container on any host");
    rancher.edit_host("a", |host| host.ports.clear())?;
    assert_eq!(world.ensure(&mut web.clone(), &nodes).await.outages, []);
    Ok(())
}

#[tokio::test]
async fn a_port_that_is_taken_on_the_balancers_host_is_refused_and_members_still_follow()
-> Result<()> {
    let world = World::start().await?;
    let (mut web, nodes) = (service(80), [world.join("a", 1), world.join("b", 2)]);
    world.rancher.edit_host("a", |host| host.ports.push(82))?;
    world.serve(&service(81), &nodes).await?;
    world.ensure(&mut web, &nodes).await.outcome?;
    world.traffic().clear();
    for port in [81, 82] {
        let mut both = web.clone();
        both.spec.ports.extend(service(port).spec.ports);
        let error = world.ensure_once(&mut both, &nodes).await.outcome.unwrap_err();
        assert!(error.has_reason("PortConflict"), "{error}");
        assert_says(
            error,
            &format!(
                "port {port}/TCP of address 192.0.2.1 is taken by another container on host a"
            ),
        );
    }
    assert_eq!(world.take_writes(), [""; 0]);

    web.spec.ports.extend(service(81).spec.ports);
    world.failure(&web, &nodes[1..]).await;
    assert_eq!(world.routes(&web)?, ["80 tcp 192.0.2.2:30080"]);

    web.spec.ports.remove(0);
    for _ in 0..2 {
        assert_says(world.failure(&web, &nodes).await, "is taken");
        assert_eq!(world.routes(&web)?, [""; 0], "the removed port closes");
    }

    world.operate("DELETE", &world.balancer(&web)?, "", Value::Null)?;
    assert_eq!(world.serve(&web, &nodes).await?, ["192.0.2.2"], "the remedy works");
    Ok(())
}

#[tokio::test]
async fn a_moved_container_is_followed_unprompted_and_a_lost_balancer_is_held() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    let (cluster, rancher) = (&stage.cluster, &stage.cloud);
    let machines = [stage.join("a").await?, stage.join("b").await?];
    stage.add_service("web", Value::Null).await?;
    // Holding back a move, or waiting for a drift check, would outlast the test.
    let flags = ["--address-change-delay=1h", "--node-status-update-frequency=1h"];
    let controller = stage.run(&flags)?;
    cluster.served("web").await?;
    stage.planned_nothing().await?;
    let name = stage.balancer("web").await?.name;

    rancher.metadata_traffic().fail("*", usize::MAX, Fault::Status(503));
    let served_at = cluster.served("web").await?;
    let other = machines.iter().find(|it| it.address != served_at).expect("there are two");
    rancher.move_balancer(&name, &other.name)?;
    cluster.wait_service("web", "follows", |web| ingress(web) == [&other.address]).await?;
    assert_eq!(cluster.wait_event("web", "AddressChanged").await?.kind, "Warning");

    let balancer = rancher.call("GET", &format!("services?name={name}"), &Value::Null)?;
    let path = format!("services/{}", sandbox::objects::text(&balancer["data"][0]["id"]));
    stage.clear_counts()?;
    rancher.call("DELETE", &path, &Value::Null)?;
    let is_held = |web: &Value| condition(web, "LoadBalancerReady")["reason"] == "AddressLost";
    let held = cluster.wait_service("web", "says that its address is lost", is_held).await?;
    assert_eq!(ingress(&held), [&other.address]);
    controller.stop().await?;
    assert_eq!(rancher.traffic().writes(), [""; 0]);
    Ok(())
}
