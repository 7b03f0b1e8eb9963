//! Load balancers on a cloud that fails, refuses or changes under us.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ccm_core::{ErrorKind, Outcome};
use sandbox::{Fault, Moment};
use sandbox_stackit::Quirk;
use serde_json::json;

use crate::rig::{
    NAME, Rig, annotated, assert_mentions, failure, made_by_go, nodes, outage, served, web,
};

#[tokio::test]
async fn a_concurrent_edit_is_a_conflict_and_survives_the_retry() -> Result<()> {
    for quirks in [&[][..], &[Quirk::StaleVersionIsBadRequest]] {
        let rig = Arc::new(Rig::with(quirks).await?);
        rig.cloud.create_load_balancer(made_by_go(json!({})))?;
        let (provider, other_client) = (rig.connect().await?, rig.clone());
        rig.traffic().around_writes(move |moment, _| {
            if moment == Moment::Before {
                let label = |body: &mut serde_json::Value| body["labels"] = json!({"by": "hand"});
                other_client.cloud.edit_load_balancer(NAME, label).unwrap();
            }
            None
        });
        let report = provider.ensure(&mut web(json!({})), &nodes(3)).await;
        assert_eq!(report.outcome.unwrap_err().kind(), ErrorKind::Conflict);

        rig.traffic().heal();
        served(provider.ensure(&mut web(json!({})), &nodes(3)).await)?;
        assert_eq!((rig.targets().len(), &rig.balancer()["labels"]["by"]), (3, &json!("hand")));
    }
    Ok(())
}

#[tokio::test]
async fn a_load_balancer_that_vanishes_during_an_update_is_made_again() -> Result<()> {
    for quirks in [&[][..], &[Quirk::UpdatingMissingIsBadRequest]] {
        let rig = Arc::new(Rig::with(quirks).await?);
        rig.cloud.create_load_balancer(made_by_go(json!({})))?;
        let (provider, other_client) = (rig.connect().await?, rig.clone());
        rig.traffic().around_writes(move |_, _| {
            other_client.cloud.delete_load_balancer(NAME);
            None
        });
        let report = provider.ensure(&mut web(json!({})), &nodes(3)).await;
        assert_eq!(report.outcome.unwrap_err().kind(), ErrorKind::Conflict);
        rig.traffic().heal();
        served(provider.ensure(&mut web(json!({})), &nodes(3)).await)?;
    }
    Ok(())
}

#[tokio::test]
async fn an_update_that_a_pending_load_balancer_refuses_is_waiting_not_failing() -> Result<()> {
    let rig = Rig::with(&[Quirk::UpdateNeedsReady]).await?;
    rig.cloud.configure(|settings| settings.provisioning = Duration::MAX);
    rig.cloud.create_load_balancer(made_by_go(json!({})))?;
    let provider = rig.connect().await?;
    let outcome = provider.ensure_once(&mut web(json!({})), &nodes(3)).await.outcome?;
    assert!(matches!(outcome, Outcome::Pending { check_in, .. } if check_in.as_secs() >= 10));
    Ok(())
}

#[tokio::test]
async fn what_only_the_api_can_refuse_is_reported_in_its_words() -> Result<()> {
    let rig = Rig::with(&[Quirk::RefusesEmptyPools]).await?;
    rig.cloud.configure(|settings| settings.max_targets = Some(2));
    rig.cloud.create_load_balancer(made_by_go(json!({})))?;
    let provider = rig.connect().await?;
    for (count, words) in [(0, "a pool needs a target"), (3, "more than 2 targets")] {
        let error = provider.ensure(&mut web(json!({})), &nodes(count)).await.outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert_mentions(&error.to_string(), &["UpdateLoadBalancer: HTTP 400", words]);
    }
    Ok(())
}

#[tokio::test]
async fn a_429_to_a_create_is_a_full_quota_if_the_message_or_the_quota_says_so() -> Result<()> {
    for (quirks, denied) in
        [(&[][..], Some("nlb.quota.get")), (&[Quirk::QuotaRefusalIsVague], None)]
    {
        let rig = Rig::with(quirks).await?;
        rig.cloud.configure(|settings| settings.max_load_balancers = Some(0));
        rig.cloud.configure(|settings| settings.denied.extend(denied));
        let report = rig.connect().await?.ensure(&mut web(json!({})), &nodes(1)).await;
        let error = report.outcome.unwrap_err();
        assert_eq!((error.kind(), error.retry_after()), (ErrorKind::Invalid, None));
        assert_mentions(&error.to_string(), &["HTTP 429", "ask STACKIT for a higher quota"]);
    }
    Ok(())
}

#[tokio::test]
async fn any_other_429_to_a_create_is_a_rate_limit() -> Result<()> {
    let pause = async |rig: &Rig| {
        let report = rig.connect().await?.ensure(&mut web(json!({})), &nodes(1)).await;
        let error = report.outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Throttled, "{error}");
        anyhow::Ok(error.retry_after().map(|pause| pause.as_secs()))
    };
    let rig = Rig::new().await?;
    rig.traffic().fail("CreateLoadBalancer", 1, Fault::Throttle(3));
    assert_eq!(pause(&rig).await?, Some(3));
    for denied in [None, Some("nlb.quota.get")] {
        rig.cloud.configure(|settings| settings.rate_limited_creates = 1);
        rig.cloud.configure(|settings| settings.denied.extend(denied));
        assert_eq!(pause(&rig).await?, Some(1));
    }
    Ok(())
}

#[tokio::test]
async fn a_429_to_a_new_public_ip_names_the_quota_as_a_possible_cause() -> Result<()> {
    let rig = Rig::new().await?;
    rig.cloud.add_server("w1");
    rig.traffic().fail("CreatePublicIP", 1, Fault::Status(429));
    let mut named = annotated(json!({sandbox::objects::ADDRESS_NAME: "shop"}));
    let error = failure(rig.connect().await?.ensure(&mut named, &nodes(1)).await);
    assert_mentions(&error, &["HTTP 429", "quota of public IPs may be full"]);
    Ok(())
}

#[tokio::test]
async fn the_error_state_lists_its_causes() -> Result<()> {
    let rig = Rig::new().await?;
    let taken = json!({"externalAddress": "192.0.2.1", "options": {"ephemeralAddress": false}});
    let mut holder = made_by_go(taken);
    holder["name"] = "holder".into();
    rig.cloud.create_load_balancer(holder)?;
    let provider = rig.connect().await?;
    let mut service = annotated(json!({"lb.stackit.cloud/external-address": "192.0.2.1"}));
    let error = outage(provider.ensure(&mut service, &nodes(1)).await);
    assert_mentions(&error, &["STATUS_ERROR: [TYPE_FIP_NOT_CONFIGURED] simulated; check that"]);

    rig.cloud.report_errors(NAME, &[]);
    rig.cloud.report_errors(NAME, &["TYPE_INTERNAL", "TYPE_TARGET_NOT_ACTIVE"]);
    let error = outage(provider.ensure(&mut service, &nodes(1)).await);
    assert_mentions(&error, &["simulated; [TYPE_TARGET_NOT_ACTIVE]", "attach the security group"]);
    Ok(())
}

#[tokio::test]
async fn nodes_that_fail_our_health_check_are_no_error() -> Result<()> {
    let rig = Rig::new().await?;
    let provider = rig.connect().await?;
    let local = |opt_in| {
        web(json!({
            "metadata": {"annotations": {"ccm.k8s.rs/use-health-check-node-port": opt_in}},
            "spec": {"externalTrafficPolicy": "Local", "healthCheckNodePort": 31000},
        }))
    };
    served(provider.ensure(&mut local("true"), &nodes(2)).await)?;
    rig.cloud.report_errors(NAME, &["TYPE_TARGET_NOT_ACTIVE"]);
    let report = provider.ensure(&mut local("true"), &nodes(2)).await;
    assert_eq!(report.outages, []);
    served(report)?;
    let unprobed = outage(provider.ensure(&mut local("false"), &nodes(2)).await);
    assert_mentions(&unprobed, &["TYPE_TARGET_NOT_ACTIVE"]);
    Ok(())
}

#[tokio::test]
async fn endless_paging_is_refused_by_its_limit() -> Result<()> {
    let mut rig = Rig::new().await?;
    let routes = axum::Router::new().fallback(async || r#"{"nextPageId": "again"}"#);
    let endless = rig.traffic().serve(routes, |_, _| sandbox::Operation::list("page")).await?;
    rig.config = rig.config.replace(&rig.cloud.url(), &endless.url());
    let error = rig.connect().await?.orphans(&[]).await.unwrap_err();
    assert_mentions(&error.to_string(), &["listing load balancers", "limit of 1000 pages"]);
    Ok(())
}
