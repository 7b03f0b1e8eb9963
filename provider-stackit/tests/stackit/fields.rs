//! The standard fields of a Service, which the Go controller ignores.

use anyhow::Result;
use ccm_core::{IpMode, Service};
use serde_json::{Value, json};

use crate::rig::{Rig, annotated, made_by_go, nodes, served, web};

const UPDATE: &str = "UpdateLoadBalancer";

fn local() -> Value {
    json!({"spec": {"externalTrafficPolicy": "Local", "healthCheckNodePort": 31000}})
}

fn check(rig: &Rig) -> Value {
    rig.balancer()["targetPools"][0]["activeHealthCheck"].clone()
}

#[tokio::test]
async fn a_takeover_obeys_them_in_one_update_that_interrupts_nothing() -> Result<()> {
    let rig = Rig::new().await?.with_servers()?;
    rig.cloud.create_load_balancer(made_by_go(json!({})))?;
    let (provider, address) = (rig.connect().await?, rig.balancer()["externalAddress"].clone());
    let mut service = web(local());
    service.spec.session_affinity = "ClientIP".to_owned();
    service.spec.load_balancer_ip = "192.0.2.7".to_owned();

    let report = provider.ensure(&mut service, &nodes(2)).await;
    assert!(matches!(&report.steps[..], [step] if !step.is_disruptive), "{report:?}");
    assert!(report.notices.iter().any(|it| it.reason == "FieldIgnored"), "{report:?}");
    assert_eq!(served(report)?, address, "a served address never moves");
    assert_eq!(check(&rig)["altPort"], 31000);
    assert_eq!(rig.balancer()["targetPools"][0]["sessionPersistence"]["useSourceIpAddress"], true);
    served(provider.ensure(&mut service, &nodes(2)).await)?;
    assert_eq!(rig.writes(), [UPDATE]);
    Ok(())
}

#[tokio::test]
async fn load_balancer_ip_picks_a_new_address_and_never_moves_it() -> Result<()> {
    let rig = Rig::new().await?;
    let provider = rig.connect().await?;
    let mut service = web(json!({}));
    for asked in ["192.0.2.7", "192.0.2.8"] {
        service.spec.load_balancer_ip = asked.to_owned();
        assert_eq!(served(provider.ensure(&mut service, &nodes(1)).await)?, "192.0.2.7");
    }
    assert_eq!(rig.writes(), ["CreateLoadBalancer"]);
    Ok(())
}

#[tokio::test]
async fn the_check_of_an_earlier_release_is_replaced_and_a_users_own_is_kept() -> Result<()> {
    let probe = |interval| {
        json!({
            "altPort": 31000, "httpHealthChecks": {"path": "/healthz", "okStatuses": ["200"]},
            "interval": interval, "intervalJitter": "1s", "timeout": "2s",
            "healthyThreshold": 1, "unhealthyThreshold": 2,
        })
    };
    for (before, patch, interval) in
        [("3s", local(), json!("1s")), ("3s", json!({}), Value::Null), ("7s", local(), json!("7s"))]
    {
        let (rig, mut balancer) = (Rig::new().await?, made_by_go(json!({})));
        balancer["targetPools"][0]["activeHealthCheck"] = probe(before);
        rig.cloud.create_load_balancer(balancer)?;
        served(rig.connect().await?.ensure(&mut web(patch), &nodes(2)).await)?;
        assert_eq!(check(&rig)["interval"], interval, "{before}");
    }
    Ok(())
}

#[tokio::test]
async fn use_kube_proxy_gives_every_pool_a_check_or_none() -> Result<()> {
    let declining = || annotated(json!({"ccm.k8s.rs/use-health-check-node-port": "false"}));
    for (setting, ports) in [
        ("null", json!([null, 31000, null])),
        ("true", json!([10256, 31000, null])),
        ("false", json!([null, null, null])),
    ] {
        let mut rig = Rig::new().await?.with_servers()?;
        rig.config += &format!("  healthCheck: {{useKubeProxy: {setting}}}\n");
        let (provider, mut probed) = (rig.connect().await?, Vec::new());
        for mut service in [web(json!({})), web(local()), declining()] {
            served(provider.ensure(&mut service, &nodes(1)).await)?;
            probed.push(check(&rig)["altPort"].clone());
        }
        assert_eq!(json!(probed), ports, "{setting}");
    }
    Ok(())
}

#[tokio::test]
async fn the_proxy_protocol_keeps_pods_from_taking_the_short_cut() -> Result<()> {
    let rig = Rig::new().await?;
    let provider = rig.connect().await?;
    let (proxy, mode) = ("lb.stackit.cloud/tcp-proxy-protocol", "lb.stackit.cloud/ip-mode-proxy");
    for (annotations, is_proxy) in [
        (json!({proxy: "true"}), true),
        (json!({proxy: "true", mode: "false"}), false),
        (json!({proxy: "true", "lb.stackit.cloud/tcp-proxy-protocol-ports-filter": "443"}), false),
        (json!({}), false),
    ] {
        let mut service: Service = annotated(annotations.clone());
        served(provider.ensure(&mut service, &nodes(1)).await)?;
        assert_eq!(service.ingress()[0].ip_mode == Some(IpMode::Proxy), is_proxy, "{annotations}");
    }
    Ok(())
}
