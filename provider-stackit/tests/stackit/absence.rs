//! What it takes to believe that a load balancer is not there.

use anyhow::Result;
use ccm_core::{ErrorKind, Outcome, StepAction};
use sandbox::Fault;
use sandbox_stackit::Quirk;
use serde_json::json;

use crate::rig::{NAME, Rig, assert_mentions, failure, made_by_go, nodes, served, web};

const GET: &str = "GetLoadBalancer";
const EVERY_404: [&[Quirk]; 3] =
    [&[], &[Quirk::NotFoundIsPlainText], &[Quirk::NotFoundHasNoMessage]];

#[tokio::test]
async fn any_404_of_the_api_allows_a_create_and_ends_a_deletion() -> Result<()> {
    for quirks in EVERY_404 {
        for denied in [None, Some("nlb.loadbalancer.list")] {
            let (rig, mut service) = (Rig::with(quirks).await?, web(json!({})));
            rig.cloud.configure(|settings| settings.denied.extend(denied));
            let provider = rig.connect().await?;
            served(provider.ensure(&mut service, &nodes(1)).await)?;
            assert_eq!(provider.delete(&mut service).await.outcome?, Outcome::Removed);
            assert_eq!(rig.writes(), ["CreateLoadBalancer", "DeleteLoadBalancer"]);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_create_after_a_false_404_is_a_conflict_and_makes_no_second_one() -> Result<()> {
    let (rig, mut service) = (Rig::new().await?, web(json!({})));
    rig.cloud.create_load_balancer(made_by_go(json!({})))?;
    let (provider, before) = (rig.connect().await?, rig.balancer());
    rig.traffic().fail(GET, 1, Fault::Status(404));
    let error = provider.ensure(&mut service, &nodes(2)).await.outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Conflict);
    served(provider.ensure(&mut service, &nodes(2)).await)?;
    assert_eq!(rig.balancer(), before);
    Ok(())
}

#[tokio::test]
async fn a_gateways_404_neither_ends_a_deletion_nor_replaces_a_load_balancer() -> Result<()> {
    let (rig, mut service) = (Rig::new().await?, web(json!({})));
    let provider = rig.connect().await?;
    served(provider.ensure(&mut service, &nodes(1)).await)?;
    rig.calls();
    rig.cloud.add_server("w1");
    rig.cloud.configure(|settings| settings.gateway_404s = usize::MAX);
    for _ in 0..2 {
        let deleting = provider.delete_once(&mut service.clone()).await.outcome?;
        assert!(matches!(deleting, Outcome::Pending { .. }), "{deleting:?}");
        assert_eq!(provider.ensure_once(&mut service, &nodes(1)).await.outcome?, deleting);
    }
    assert_eq!(rig.writes(), [""; 0]);
    rig.cloud.configure(|settings| settings.gateway_404s = 0);
    assert_eq!(provider.delete(&mut service).await.outcome?, Outcome::Removed);
    assert_eq!(rig.balancer(), json!(null));
    Ok(())
}

#[tokio::test]
async fn a_web_page_or_a_wrong_url_never_lets_a_service_go() -> Result<()> {
    let mut rig = Rig::new().await?;
    let delete =
        async |rig: &Rig| anyhow::Ok(rig.connect().await?.delete(&mut web(json!({}))).await);
    rig.cloud.configure(|settings| settings.denied.extend(["nlb.loadbalancer.list"]));
    rig.cloud.create_load_balancer(made_by_go(json!({})))?;
    for fault in [Fault::Html(404), Fault::Html(200), Fault::CutOff] {
        rig.traffic().fail(GET, 1, fault);
        assert_mentions(&failure(delete(&rig).await?), &[GET]);
    }
    let url = rig.cloud.url();
    rig.config = rig.config.replace(&url, &format!("{url}/nowhere"));
    assert_mentions(&failure(delete(&rig).await?), &["HTTP 404", "apiEndpoints.loadBalancerApi"]);
    assert_eq!(rig.writes(), [""; 0]);
    Ok(())
}

/// A create is disruptive exactly if it gives a served Service another address.
#[tokio::test]
async fn a_lost_load_balancer_moves_its_service_unless_the_address_is_static() -> Result<()> {
    let rig = Rig::new().await?;
    let provider = rig.connect().await?;
    for (wanted, in_status, moves) in [
        (None, None, false),
        (None, Some("192.0.2.1"), true),
        (Some("192.0.2.1"), Some("192.0.2.1"), false),
        (Some("192.0.2.2"), Some("192.0.2.1"), true),
    ] {
        let ingress = Vec::from_iter(in_status.map(|ip| json!({"ip": ip})));
        let service = web(json!({
            "metadata": {"annotations": {"lb.stackit.cloud/external-address": wanted}},
            "status": {"loadBalancer": {"ingress": ingress}},
        }));
        let steps = provider.plan_steps(&service, &nodes(1)).await?;
        let steps: Vec<_> =
            steps.into_iter().map(|it| (it.action, it.resource, it.is_disruptive)).collect();
        assert_eq!(steps, [(StepAction::Create, format!("load balancer {NAME}"), moves)]);
    }
    Ok(())
}
