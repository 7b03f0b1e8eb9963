//! The example's load balancers: in the test harness, and through its binary.

use anyhow::Result;
use ccm_core::testing::{Harness, node, service};
use ccm_core::{Ingress, Outcome, StepAction};
use sandbox::{Operation, Traffic, lock, objects};
use serde_json::json;

use crate::cloud::{self, Shared, api};
use crate::example::Acme;

#[tokio::test]
async fn a_load_balancer_is_made_follows_the_nodes_and_goes() -> Result<()> {
    let tables = Shared::default();
    let server = json!({"name": "a", "ips": ["10.0.0.1"], "state": "running"});
    lock(&tables).servers.insert("a".into(), server);
    let traffic = Traffic::default();
    let server = traffic.serve_tls(api(tables.clone()), |_, _| Operation::read("any")).await?;
    let flags = [format!("--acme-url={}", server.url())];
    let mut web = service(
        json!({"metadata": {"uid": "1"}, "spec": {"ports": [{"port": 80, "nodePort": 30080}]}}),
    );
    let nodes =
        [node(json!({"status": {"addresses": [{"type": "InternalIP", "address": "10.0.0.1"}]}}))];

    let wary = Harness::connect(&Acme, &flags, &[]).await?;
    let refusal = wary.plan(&web, &[]).await.unwrap_err().to_string();
    assert!(refusal.contains("certificate"), "{refusal}");

    let harness = Harness::connect_with_ca(&Acme, &flags, &[], server.ca_pem().unwrap()).await?;
    let report = harness.ensure(&mut web, &[]).await;
    assert_eq!(
        (report.steps[0].action, report.outcome?),
        (StepAction::Create, Outcome::Ready(vec![Ingress::ip("192.0.2.1")]))
    );
    assert_eq!(harness.ensure(&mut web, &nodes).await.descriptions(), ["set 1 backends"]);
    assert_eq!(harness.plan(&web, &nodes).await?, [""; 0]);

    assert_eq!(harness.orphans(&[]).await?.len(), 1);
    harness.set_cluster_id("another");
    assert_eq!(harness.orphans(&[]).await?.len(), 0);

    web.spec.load_balancer_source_ranges.push("192.0.2.0/24".into());
    web.spec.ports.extend(service(json!({"spec": {"ports": [{"port": 443}]}})).spec.ports);
    let report = harness.ensure(&mut web, &[]).await;
    assert_eq!(report.descriptions(), ["set 0 backends"], "the new port stays closed");
    assert!(report.outcome.unwrap_err().to_string().contains("source ranges"));
    assert_eq!(harness.delete(&mut web).await.outcome?, Outcome::Removed);
    assert!(lock(&tables).balancers.is_empty());
    Ok(())
}

#[tokio::test]
async fn the_binary_serves_a_service_and_cleans_up_an_orphan() -> Result<()> {
    let acme = cloud::Acme::start().await?;
    let controller = acme.run(&["--leader-elect=false"])?;
    acme.join("a", "10.0.0.1").await?;
    acme.cluster.add_service(&objects::service("web")).await?;
    assert_eq!(acme.cluster.served("web").await?, "192.0.2.1");
    let balancers = lock(&acme.tables).balancers.clone();
    assert_eq!(balancers.values().next().unwrap()["backends"], json!(["10.0.0.1"]));
    acme.cluster.remove_service("web").await?;
    assert!(lock(&acme.tables).balancers.is_empty());
    controller.stop().await?;

    lock(&acme.tables).balancers = balancers;
    acme.command.clone().args(&["cleanup", "--yes"]).output().await?.expect_code(0)?;
    assert!(lock(&acme.tables).balancers.is_empty());
    Ok(())
}
