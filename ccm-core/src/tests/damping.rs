//! Whatever repeats without progress slows down and says so, and holds nothing else up.

use anyhow::Result;
use sandbox::objects::{self, ingress};
use sandbox::{SERVICES, each};
use serde_json::json;

use super::cloud::Balancer;
use super::{Fixture, ready};

#[tokio::test]
async fn repairs_that_do_not_stick_slow_down_and_warn() -> Result<()> {
    let fixture = Fixture::start().await?;
    let (cluster, _replica) = (&fixture.cluster, fixture.run(&[])?);
    fixture.join("w1", "10.0.0.1").await?;

    fixture.serve("contested", json!({})).await?;
    let theirs = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.66"}]}}});
    for _ in 0..2 {
        cluster.patch(&format!("{SERVICES}/contested/status"), &theirs).await?;
        cluster
            .wait_service("contested", "is repaired", |it| ingress(it) == ["203.0.113.9"])
            .await?;
    }
    assert_eq!(cluster.wait_event("contested", "StatusOverwritten").await?.kind, "Warning");

    fixture.world().forgetful.insert("web".into());
    cluster.add_service(&objects::service("web")).await?;
    let service = fixture.reason_becomes("web", "NotConverging").await?;
    assert_eq!(ingress(&service), ["203.0.113.9"]);
    assert!(
        objects::text(&ready(&service)["message"]).ends_with("set the ports to [80]"),
        "{service}"
    );
    assert_eq!(cluster.wait_event("web", "NotConverging").await?.kind, "Warning");
    fixture.world().forgetful.clear();
    fixture.reason_becomes("web", "Ready").await.map(drop)
}

#[tokio::test]
async fn work_in_hand_finishes_before_newer_members_are_taken_up() -> Result<()> {
    let fixture = Fixture::start().await?;
    let _replica = fixture.run(&[])?;
    each(["w1", "w2", "w3"], |name| fixture.join(name, "10.0.0.1")).await?;
    fixture.serve("other", json!({})).await?;
    fixture.serve("web", json!({})).await?;
    fixture.world().stepwise.insert("web".into());
    fixture.world().held.insert("apply web".into());
    let forget = |it: &mut Balancer| it.members.retain(|_| it.service != "web");
    fixture.world().balancers.values_mut().for_each(forget);
    fixture.world().calls.clear();
    fixture.world().cluster().wake_service("default/web");
    fixture.until("the first step begins", |world| world.count("apply web") == 1).await?;

    fixture.join("w4", "10.0.0.4").await?;
    fixture.until("w4 is known", |world| world.count("finish other with 4") == 1).await?;
    fixture.world().held.clear();
    fixture.until("w4 follows", |world| world.count("finish web with 4") == 1).await?;
    let calls = fixture.world().calls.clone();
    let of_web = calls.iter().skip_while(|it| *it != "apply web").filter(|it| it.contains("web"));
    let before_next_plan = of_web.take_while(|it| *it != "plan web").last();
    assert_eq!(before_next_plan.unwrap(), "finish web with 3");
    Ok(())
}

#[tokio::test]
async fn a_cloud_that_is_down_gets_only_probes_and_its_services_no_warning() -> Result<()> {
    let fixture = Fixture::start().await?;
    let replica = fixture.run(&[])?;
    let names = || (0..8).map(|number| format!("n{number}"));
    each(names(), async |name| fixture.join(&name, "10.0.0.1").await).await?;
    each(names(), async |name| fixture.serve(&name, json!({})).await).await?;
    replica.stop().await?;

    fixture.world().is_down = true;
    fixture.world().calls.clear();
    let _replica = fixture.run(&[])?;
    fixture.until("both breakers probe", |world| world.count("list") >= 4).await?;
    let work = || fixture.count("plan") + fixture.count("lookup");
    let before = work();
    fixture.until("the probes go on", |world| world.count("list") >= 10).await?;
    assert_eq!(work(), before);
    let warnings = fixture.cluster.list("/api/v1/events?fieldSelector=type%3DWarning").await?;
    assert_eq!(warnings, [json!(null); 0]);

    fixture.world().is_down = false;
    fixture
        .until("all is looked at again", |world| {
            world.count("plan") + world.count("lookup") >= before + 16
        })
        .await
}
