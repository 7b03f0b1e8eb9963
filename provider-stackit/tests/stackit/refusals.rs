//! One update carries the whole load balancer, and a refusal holds back only its own part of it.

use anyhow::Result;
use ccm_core::Service;
use sandbox::objects::items;
use serde_json::{Value, json};

use crate::rig::{Rig, assert_mentions, failure, nodes, served, web};

fn service(annotations: &Value, ports: &[u16], ranges: &[&str]) -> Service {
    let port =
        |port: &u16| json!({"name": format!("p{port}"), "port": port, "nodePort": 30000 + port});
    let ports = Value::from_iter(ports.iter().map(port));
    web(json!({
        "metadata": {"annotations": annotations},
        "spec": {"ports": ports, "loadBalancerSourceRanges": ranges},
    }))
}

/// The ports, the source ranges and the number of targets.
fn state(rig: &Rig) -> Value {
    let balancer = rig.balancer();
    let ports = Value::from_iter(items(&balancer["listeners"]).iter().map(|it| it["port"].clone()));
    json!([ports, balancer["options"]["accessControl"]["allowedSourceRanges"], rig.targets().len()])
}

#[tokio::test]
async fn a_refused_setting_stops_no_other_edit_and_a_refused_restriction_only_what_opens()
-> Result<()> {
    let (before, asked) = (["10.0.0.0/8", "192.0.2.0/24"], ["10.1.0.0/16", "198.51.100.0/24"]);
    let (all, closing) = (json!([[80, 82], asked, 2]), json!([[80], ["10.1.0.0/16"], 2]));
    for (key, value, expected) in [
        ("lb.stackit.cloud/service-plan-id", "huge", &all),
        ("lb.stackit.cloud/external-address", "192.0.2.1", &all),
        ("ccm.k8s.rs/keep-address", "yes please", &all),
        ("lb.stackit.cloud/internal-lb", "ture", &closing),
        ("lb.stackit.cloud/internal-lb", "true", &closing),
        ("yawol.stackit.cloud/internalLB", "ture", &closing),
        ("lb.stackit.cloud/internal", "true", &closing),
    ] {
        let rig = Rig::new().await?;
        let provider = rig.connect().await?;
        served(provider.ensure(&mut service(&json!({}), &[80, 81], &before), &nodes(1)).await)?;
        let mut refused = service(&json!({key: value}), &[80, 82], &asked);
        assert_mentions(&failure(provider.ensure(&mut refused, &nodes(2)).await), &[key]);
        assert_eq!(state(&rig), *expected, "{key}: {value}");
    }
    Ok(())
}

#[tokio::test]
async fn the_last_port_is_closed_by_emptying_its_pool() -> Result<()> {
    let rig = Rig::new().await?;
    let (provider, ranges) = (rig.connect().await?, ["10.0.0.0/8"]);
    served(provider.ensure(&mut service(&json!({}), &[80], &ranges), &nodes(1)).await)?;
    let unread = json!({"yawol.stackit.cloud/loadBalancerSourceRanges": "10.0.0.1"});
    let report = provider.ensure(&mut service(&unread, &[81], &[]), &nodes(1)).await;
    assert_mentions(&failure(report), &["not a CIDR"]);
    assert_eq!(state(&rig), json!([[80], ranges, 0]));
    Ok(())
}

#[tokio::test]
async fn ports_past_the_limit_displace_none_that_is_served() -> Result<()> {
    let rig = Rig::new().await?;
    let provider = rig.connect().await?;
    served(provider.ensure(&mut service(&json!({}), &[21], &[]), &nodes(1)).await)?;
    let mut crowded = service(&json!({}), &Vec::from_iter(1..=21), &[]);
    assert_mentions(&failure(provider.ensure(&mut crowded, &nodes(1)).await), &["limit is 20"]);
    assert_eq!(state(&rig)[0], Value::from_iter([21].into_iter().chain(1..20)));
    Ok(())
}
