//! The binary keeps a load balancer serving whatever is refused, and follows its latest inputs.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use sandbox::objects::{self, ADDRESS_NAME};
use sandbox::scenarios::annotated;
use sandbox::{Simulator, Stage, until};
use sandbox_cloudstack::{CloudStack, Variety};
use serde_json::{Value, json};

use crate::harm::{acquired, running};
use crate::world::*;

const CERTIFICATE: &str = "service.beta.kubernetes.io/cloudstack-load-balancer-ssl-cert-id";
const KEEP_IP: &str = "service.beta.kubernetes.io/cloudstack-load-balancer-keep-ip";

fn ports(ports: &[(u16, &str)]) -> Value {
    let port = |&(port, protocol): &(u16, &str)| json!({"name": format!("{protocol}-{port}").to_lowercase(), "port": port, "protocol": protocol});
    json!({"spec": {"ports": Vec::from_iter(ports.iter().map(port))}})
}

async fn exclude(stage: &Stage<CloudStack>, node: &str) -> Result<()> {
    let labels = json!({"node.kubernetes.io/exclude-from-external-load-balancers": ""});
    let patch = json!({"metadata": {"labels": labels}});
    stage.cluster.patch(&format!("/api/v1/nodes/{node}"), &patch).await.map(drop)
}

async fn has_members(stage: &Stage<CloudStack>, names: &[&str]) -> Result<()> {
    let wanted = Some(BTreeSet::from_iter(names.iter().map(|&name| name.to_owned())));
    until("the members are right", || async { Ok(stage.balancer("web").await?.members == wanted) })
        .await
}

async fn is_refused(stage: &Stage<CloudStack>, text: &str) -> Result<()> {
    let says = |service: &Value| {
        let condition = objects::condition(service, "LoadBalancerReady");
        condition["status"] == "False" && objects::text(&condition["message"]).contains(text)
    };
    stage.cluster.wait_service("web", text, says).await.map(drop)
}

#[tokio::test]
async fn a_served_port_follows_the_nodes_beside_one_that_is_refused() -> Result<()> {
    let (stage, controller) = running(Variety::V4_22).await?;
    stage.add_service("web", ports(&[(443, "TCP")])).await?;
    let ip = stage.cluster.served("web").await?;
    let unknown = annotated(json!({CERTIFICATE: "ce470000-0000-4000-8000-000000000001"}));
    let edits = [
        (ports(&[(443, "UDP"), (443, "TCP")]), "both TCP and UDP"),
        (ports(&[(443, "TCP"), (9000, "SCTP")]), "SCTP"),
        (objects::merged(ports(&[(443, "TCP")]), unknown), "there is no certificate"),
    ];
    for (number, (edit, refusal)) in (1..).zip(edits) {
        stage.cluster.patch_service("web", &edit).await?;
        is_refused(&stage, refusal).await?;
        let new = format!("w{}", number + 1);
        stage.join(&new).await?;
        exclude(&stage, &format!("w{number}")).await?;
        has_members(&stage, &[&new]).await?;
        let rules = Vec::from_iter(
            stage.cloud.state().rules.values().map(|it| (it.public_port, it.protocol.clone())),
        );
        assert_eq!((rules, acquired(&stage)), (vec![(443, Some("tcp".into()))], vec![ip.clone()]));
    }
    controller.stop().await
}

#[tokio::test]
async fn with_no_eligible_node_a_port_closes_and_the_ranges_narrow() -> Result<()> {
    let (stage, controller) = running(Variety::V4_22).await?;
    stage.add_service("web", ports(&[(80, "TCP"), (443, "TCP")])).await?;
    stage.cluster.served("web").await?;
    exclude(&stage, "w1").await?;
    is_refused(&stage, "no Node").await?;
    let narrower = json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.0/24"]}});
    stage.cluster.patch_service("web", &objects::merged(ports(&[(443, "TCP")]), narrower)).await?;
    until("only port 443 is open, to the range", || async {
        let it = stage.balancer("web").await?;
        Ok(it.ports == Some([443].into()) && it.sources == Some(["192.0.2.0/24".to_owned()].into()))
    })
    .await?;
    has_members(&stage, &["w1"]).await?;
    controller.stop().await
}

#[tokio::test]
async fn a_label_during_a_slow_member_job_loses_no_change_of_the_nodes() -> Result<()> {
    let (stage, controller) = running(Variety::V4_22).await?;
    stage.add_service("web", Value::Null).await?;
    stage.cluster.served("web").await?;
    stage.cloud.set_job_time(Duration::from_secs(8));
    stage.join("w2").await?;
    let assigned = || async { Ok(stage.cloud.traffic().count("assignToLoadBalancerRule") == 2) };
    until("the member job runs", assigned).await?;
    stage.cloud.set_job_time(Duration::ZERO);
    stage.cluster.patch_service("web", &json!({"metadata": {"labels": {"team": "shop"}}})).await?;
    stage.join("w3").await?;
    exclude(&stage, "w1").await?;
    has_members(&stage, &["w2", "w3"]).await?;
    stage.cluster.served("web").await?;
    controller.stop().await
}

#[tokio::test]
async fn keep_ip_beside_address_name_gives_one_address() -> Result<()> {
    let (stage, controller) = running(Variety::V4_22).await?;
    stage.cloud.set_job_time(Duration::from_millis(500));
    let api = objects::merged(annotated(json!({ADDRESS_NAME: "web"})), ports(&[(443, "TCP")]));
    stage.add_service("web", annotated(json!({KEEP_IP: "true"}))).await?;
    stage.add_service("api", api).await?;
    let ip = stage.cluster.served("web").await?;
    assert_eq!((stage.cluster.served("api").await?, acquired(&stage)), (ip.clone(), vec![ip]));
    controller.stop().await
}

#[tokio::test(start_paused = true)]
async fn under_an_unreadable_restriction_ranges_narrow_and_nothing_opens() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    restrict(&mut web, &["10.0.0.0/8"]);
    world.serve(&mut web).await?;
    annotate(&mut web, CIDRS, "nonsense");
    web.spec.ports.extend(pinned(1, "", 443).spec.ports);
    for (ranges, admitted) in [(EVERYONE, "10.0.0.0/8"), ("10.1.0.0/16", "10.1.0.0/16")] {
        restrict(&mut web, &[ranges]);
        web.spec.ports[0].node_port += 1;
        assert_says(world.refusal(&mut web).await?, &[CIDRS]);
        let rules =
            Vec::from_iter(world.rules().iter().map(|it| (it.private_port, it.members.len())));
        assert_eq!(
            (rules, world.admitted()),
            (vec![(web.spec.ports[0].node_port, 2)], vec![admitted.to_owned()])
        );
    }
    Ok(())
}
