//! No Service leaves an address booked, or stays for ever, however Harvester lags.

use anyhow::Result;
use sandbox::objects::{name, text};
use sandbox::{Fault, SERVICES, Simulator, Stage, each, until, until_within};
use sandbox_harvester::{BALANCERS, Harvester, Trouble};
use serde_json::Value;

use crate::{VIP, go_stage, settled, simulated_stage};

const CREATE: &str = "create loadbalancers";
const DELETE: &str = "delete loadbalancers";

/// Waits until no load balancer is left, and then for the last release to show.
async fn expect_nothing_booked(stage: &Stage<Harvester>) -> Result<()> {
    until_within(sandbox::PATIENCE * 4, "no load balancer is left", || async {
        Ok(stage.cluster.list(BALANCERS).await?.is_empty())
    })
    .await?;
    until("no address is booked", || async {
        let bookings = stage.cloud.bookings();
        anyhow::ensure!(bookings.is_empty(), "{} are: {bookings:?}", bookings.len());
        Ok(true)
    })
    .await
}

/// Each is deleted as soon as the controller has claimed it, so the pool is full for a time.
#[tokio::test]
async fn a_hundred_short_lived_services_leave_no_address_booked() -> Result<()> {
    let stage = go_stage(20).await?;
    let controller = stage.run(&[])?;
    let names = Vec::from_iter((0..100).map(|number| format!("brief-{number}")));
    each(&names, async |name| {
        stage.add_service(name, Value::Null).await?;
        let is_claimed = |service: &Value| service["metadata"]["finalizers"].is_array();
        stage.cluster.wait_service(name, "has the finalizer", is_claimed).await?;
        stage.cluster.delete(&format!("{SERVICES}/{name}")).await
    })
    .await?;
    until("the Services are gone", || async {
        Ok(stage.cluster.load_balancer_services().await?.is_empty())
    })
    .await?;
    expect_nothing_booked(&stage).await?;
    let traffic = stage.cloud.traffic();
    println!("{:?}", traffic.counts());
    assert!(traffic.count(CREATE) > 20, "{:?}", traffic.counts());
    controller.stop().await
}

#[tokio::test]
async fn a_lagging_controller_costs_no_address() -> Result<()> {
    let stage = simulated_stage(8).await?;
    let controller = stage.run(&[])?;
    jammed_allocations_are_left_to_recover(&stage).await?;
    a_deletion_waits_for_harvesters_finalizer(&stage).await?;
    book_without_recording(&stage).await?;

    // The Services go, and a later process finishes the work.
    stage.cloud.traffic().clear();
    each(["refused", "unheard"], |name| stage.cluster.remove_service(name)).await?;
    assert_eq!(stage.cloud.traffic().writes(), [""; 0]);
    controller.stop().await?;
    let plan = stage.command(&["plan"]).await?.text();
    assert!(plan.contains("guest-default-refused") && plan.contains("guest-default-unheard"));
    let controller = stage.run(&[])?;
    stage.cloud.set_trouble(None)?;
    expect_nothing_booked(&stage).await?;
    controller.stop().await
}

/// harvester/harvester#7449
async fn jammed_allocations_are_left_to_recover(stage: &Stage<Harvester>) -> Result<()> {
    let (names, traffic) = (["jam-1", "jam-2", "jam-3"], stage.cloud.traffic());
    stage.cloud.set_trouble(Some(Trouble::Jammed))?;
    each(names, |name| stage.add_service(name, Value::Null)).await?;
    each(names, |name| stage.cluster.wait_event(name, "duplicate allocation")).await?;
    assert_eq!(traffic.writes(), [CREATE; 3]);
    stage.cloud.set_trouble(None)?;
    let mut addresses = each(names, async |name| Ok(settled(stage, name).await?.0)).await?;
    addresses.sort();
    assert_eq!(addresses, ["192.0.2.10", "192.0.2.11", "192.0.2.12"]);
    assert_eq!((traffic.count(CREATE), traffic.count(DELETE)), (3, 0));
    each(names, |name| stage.cluster.remove_service(name)).await?;
    expect_nothing_booked(stage).await
}

async fn a_deletion_waits_for_harvesters_finalizer(stage: &Stage<Harvester>) -> Result<()> {
    stage.cloud.set_trouble(Some(Trouble::SlowToFinalize))?;
    stage.add_service("bare", Value::Null).await?;
    let has_address = |service: &Value| !text(&service["metadata"]["annotations"][VIP]).is_empty();
    stage.cluster.wait_service("bare", "has an address", has_address).await?;
    stage.cloud.traffic().clear();
    stage.cluster.remove_service("bare").await?;
    assert_eq!(stage.cloud.traffic().count(DELETE), 0);
    stage.cloud.set_trouble(None)?;
    expect_nothing_booked(stage).await
}

/// One load balancer still shows a passing conflict, and the other nothing at all.
async fn book_without_recording(stage: &Stage<Harvester>) -> Result<()> {
    stage.cloud.set_trouble(Some(Trouble::Contended))?;
    stage.add_service("refused", Value::Null).await?;
    stage.cluster.wait_event("refused", "fail to reserve").await?;
    stage.cloud.set_trouble(Some(Trouble::SlowToRecord))?;
    stage.add_service("unheard", Value::Null).await?;
    until("both are booked", || async { Ok(stage.cloud.bookings().len() == 2) }).await
}

#[tokio::test]
async fn a_service_goes_only_on_proof_that_nothing_is_left() -> Result<()> {
    let stage = simulated_stage(2).await?;
    let (controller, traffic) = (stage.run(&[])?, stage.cloud.traffic());
    stage.add_service("web", Value::Null).await?;
    let (_, balancer) = settled(&stage, "web").await?;
    controller.stop().await?;

    // A proxy's 404 is not a missing API, and an empty listing is not a missing load balancer.
    stage.cluster.delete(&format!("{SERVICES}/web")).await?;
    traffic.fail("list loadbalancers", usize::MAX, Fault::Status(404));
    let controller = stage.run(&[])?;
    assert_eq!(stage.cluster.wait_event("web", "404").await?.kind, "Warning");
    controller.stop().await?;
    assert_eq!(stage.cluster.get(&format!("{BALANCERS}/{}", name(&balancer))).await?, balancer);
    traffic.heal();
    traffic.fail("list loadbalancers", 2, Fault::EmptyListing);
    let controller = stage.run(&[])?;
    stage.cluster.wait_gone(&format!("{SERVICES}/web")).await?;
    expect_nothing_booked(&stage).await?;
    controller.stop().await?;

    let definition = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions\
        /loadbalancers.loadbalancer.harvesterhci.io";
    stage.cluster.delete(definition).await?;
    stage.cluster.wait_gone(definition).await?;
    let controller = stage.run(&[])?;
    stage.add_service("unserved", Value::Null).await?;
    assert_eq!(stage.cluster.wait_event("unserved", "Harvester").await?.kind, "Warning");
    stage.cluster.remove_service("unserved").await?;
    stage.cluster.wait_event("unserved", "does not serve the API").await?;
    controller.stop().await
}
