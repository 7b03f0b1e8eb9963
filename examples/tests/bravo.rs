//! The load balancer example in the test harness, against a stand-in with a private CA.

#[path = "../bravo/src/provider.rs"]
mod provider;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use axum::extract::{Path, State};
use axum::routing::{get, put};
use axum::{Json, Router};
use ccm_core::testing::{Harness, node, service};
use ccm_core::{Ingress, Outcome, StepAction};
use sandbox::objects::merged;
use sandbox::{Operation, Traffic, lock};
use serde_json::{Value, json};

type Balancers = Arc<Mutex<BTreeMap<String, Value>>>;

fn api(balancers: Balancers) -> Router {
    let list = async |State(all): State<Balancers>| Json(lock(&all).clone());
    let store =
        async |State(all): State<Balancers>, Path(name): Path<String>, Json(spec): Json<Value>| {
            let balancer = merged(spec, json!({"address": "192.0.2.1"}));
            lock(&all).insert(name, balancer.clone());
            Json(balancer)
        };
    let remove = async |State(all): State<Balancers>, Path(name): Path<String>| {
        Json(lock(&all).remove(&name))
    };
    Router::new()
        .route("/balancers/", get(list))
        .route("/balancers/{name}", put(store).delete(remove))
        .with_state(balancers)
}

#[tokio::test]
async fn a_load_balancer_is_made_follows_the_nodes_and_goes() -> Result<()> {
    let balancers = Balancers::default();
    let traffic = Traffic::default();
    let server = traffic.serve_tls(api(balancers.clone()), |_, _| Operation::read("any")).await?;
    let flags = [format!("--bravo-url={}", server.url())];
    let mut web = service(
        json!({"metadata": {"uid": "1"}, "spec": {"ports": [{"port": 80, "nodePort": 30080}]}}),
    );
    let nodes =
        [node(json!({"status": {"addresses": [{"type": "InternalIP", "address": "10.0.0.1"}]}}))];

    let wary = Harness::connect(&provider::Bravo, &flags, &[]).await?;
    let refusal = wary.plan(&web, &[]).await.unwrap_err().to_string();
    assert!(refusal.contains("certificate"), "{refusal}");

    let harness =
        Harness::connect_with_ca(&provider::Bravo, &flags, &[], server.ca_pem().unwrap()).await?;
    let report = harness.ensure(&mut web, &[]).await;
    assert_eq!(
        (report.details[0].action, report.outcome?),
        (StepAction::Create, Outcome::Ready(vec![Ingress::ip("192.0.2.1")]))
    );
    assert_eq!(harness.ensure(&mut web, &nodes).await.steps, ["set 1 backends"]);
    assert_eq!(harness.plan(&web, &nodes).await?, [""; 0]);

    assert_eq!(harness.orphans(&[]).await?.len(), 1);
    harness.set_cluster_id("another");
    assert_eq!(harness.orphans(&[]).await?.len(), 0);

    web.spec.load_balancer_source_ranges.push("192.0.2.0/24".into());
    assert!(harness.plan(&web, &nodes).await.unwrap_err().to_string().contains("source ranges"));
    assert_eq!(harness.delete(&mut web).await.outcome?, Outcome::Removed);
    assert!(lock(&balancers).is_empty());
    Ok(())
}
