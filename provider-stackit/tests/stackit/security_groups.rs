//! Servers whose security groups keep a load balancer out, as on a fresh install.

use std::sync::Arc;

use anyhow::Result;
use ccm_core::Node;
use sandbox::Fault;
use sandbox::objects::text;
use serde_json::json;

use crate::rig::{Rig, assert_mentions, made_by_go, node, served, web};

const DISABLED: &str = "disableTargetSecurityGroupAssignment";

/// Two servers, whose own group opens one port.
async fn opening(port: u16) -> Result<(Rig, [Arc<Node>; 2])> {
    let rig = Rig::new().await?;
    rig.cloud.configure(|settings| settings.open_ports = Some(port..=port));
    let join = |name| {
        node(
            name,
            &[&rig.cloud.add_server(name).nics[0].ipv4.clone().unwrap_or_default()],
            json!({}),
        )
    };
    let nodes = ["w1", "w2"].map(join);
    Ok((rig, nodes))
}

fn attach(rig: &Rig, server: &str) -> Result<()> {
    let group = text(&rig.balancer()["targetSecurityGroup"]["id"]).to_owned();
    rig.cloud.edit_server(server, |it| it.nics[0].security_groups.push(group)).map(drop)
}

#[tokio::test]
async fn stackit_is_asked_to_attach_its_group_only_where_that_is_needed_and_possible() -> Result<()>
{
    for (port, denied, has_outsider, is_asked) in [
        (22, None, false, true),
        (22, Some("iaas.security-group.list"), false, true),
        (22, Some("iaas.server.list"), false, false),
        (22, None, true, false),
        (30080, None, false, false),
    ] {
        let (rig, nodes) = opening(port).await?;
        rig.cloud.configure(|settings| settings.denied.extend(denied));
        let outsider = has_outsider.then(|| node("edge", &["10.9.0.1"], json!({})));
        let nodes = Vec::from_iter(nodes.into_iter().chain(outsider));
        let report = rig.connect().await?.ensure(&mut web(json!({})), &nodes).await;
        assert_eq!(report.outages, [], "{port} {denied:?}");
        assert_eq!(rig.balancer()[DISABLED], !is_asked, "{port} {denied:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_group_that_is_not_attached_is_reported_for_as_long_as_that_is_so() -> Result<()> {
    let (rig, nodes) = opening(22).await?;
    rig.cloud.configure(|settings| settings.assigns_no_groups = true);
    let (provider, mut service) = (rig.connect().await?, web(json!({})));
    let report = provider.ensure(&mut service, &nodes).await;
    let group = rig.balancer()["targetSecurityGroup"]["id"].clone();
    assert_mentions(&report.outages[0].message, &["w1, w2", "30080/TCP", text(&group)]);
    assert_eq!(service.ingress().len(), 1);

    rig.traffic().fail("ListSecurityGroups", 1, Fault::Status(500));
    assert_eq!(provider.ensure(&mut service, &nodes).await.outages, report.outages);

    attach(&rig, "w1")?;
    let report = provider.ensure(&mut service, &nodes).await;
    assert_eq!(report.outages, []);
    assert_mentions(&report.notices[0].message, &["groups of w2 keep"]);

    attach(&rig, "w2")?;
    assert_eq!(provider.ensure(&mut service, &nodes).await.notices, []);
    assert_eq!(rig.writes(), ["CreateLoadBalancer"]);
    Ok(())
}

#[tokio::test]
async fn a_takeover_adds_no_health_check_that_would_find_its_port_closed() -> Result<()> {
    let (rig, nodes) = opening(30080).await?;
    rig.cloud.create_load_balancer(made_by_go(json!({})))?;
    let local = json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": 31000});
    let (provider, mut service) = (rig.connect().await?, web(json!({"spec": local})));
    let report = provider.ensure(&mut service, &nodes).await;
    assert!(report.notices.iter().any(|it| it.reason == "HealthCheckBlocked"), "{report:?}");
    assert!(rig.balancer()["targetPools"][0]["activeHealthCheck"].is_null());

    ["w1", "w2"].into_iter().try_for_each(|server| attach(&rig, server))?;
    served(rig.connect().await?.ensure(&mut service, &nodes).await)?;
    assert_eq!(rig.balancer()["targetPools"][0]["activeHealthCheck"]["altPort"], 31000);
    Ok(())
}

#[tokio::test]
async fn a_takeover_that_cannot_see_the_groups_adds_a_health_check_only_on_request() -> Result<()> {
    const ASKING: &str = "ccm.k8s.rs/use-health-check-node-port";
    for denied in ["iaas.server.list", "iaas.security-group.list"] {
        let (rig, nodes) = opening(30080).await?;
        rig.cloud.configure(|settings| settings.denied.extend([denied]));
        rig.cloud.create_load_balancer(made_by_go(json!({})))?;
        let local = json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": 31000});
        let (provider, mut service) = (rig.connect().await?, web(json!({"spec": local})));
        let report = provider.ensure(&mut service, &nodes).await;
        let warning = report.notices.iter().find(|it| it.reason == "HealthCheckBlocked");
        assert_mentions(&warning.unwrap().message, &[denied, ASKING, "31000/TCP"]);
        assert!(rig.balancer()["targetPools"][0]["activeHealthCheck"].is_null());

        service.metadata.annotations.insert(ASKING.to_owned(), "true".to_owned());
        served(provider.ensure(&mut service, &nodes).await)?;
        assert_eq!(rig.balancer()["targetPools"][0]["activeHealthCheck"]["altPort"], 31000);
    }
    Ok(())
}
