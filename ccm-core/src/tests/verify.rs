//! `verify` where no traffic flows. `cargo xtask traffic` runs it where some does.

use anyhow::Result;
use sandbox::objects::{items, name};
use sandbox::until_ok;
use serde_json::{Value, json};

use super::Fixture;
use crate::app::signals::Signals;
use crate::commands::{self, Command};

/// A cloud whose load balancers are at an address where nothing listens.
async fn fixture() -> Result<Fixture> {
    let fixture = Fixture::start().await?;
    fixture.world().next_address = Some("127.0.0.9");
    Ok(fixture)
}

async fn verify(fixture: &Fixture, timeout: &str, signals: &Signals) -> Result<(Value, u8)> {
    let kubeconfig = format!("--kubeconfig={}", fixture.cluster.admin_kubeconfig().display());
    let flags = [&kubeconfig, "--output=json", timeout, "--verify-annotations=a=b"];
    let (command, invocation) =
        (Command::Verify(Some("image".into())), fixture.invocation(fixture.app(), &flags)?);
    let (text, code) = commands::execute(command, invocation, signals).await?;
    Ok((serde_json::from_str(&text)?, code))
}

/// Plays the controller manager and the kubelet, and waits for the load balancer.
async fn start_backend(fixture: &Fixture) -> Result<()> {
    let cluster = &fixture.cluster;
    let namespace = until_ok("the namespace exists", || async {
        let labelled =
            cluster.list("/api/v1/namespaces?labelSelector=app.kubernetes.io/name").await?;
        labelled.first().map(|it| name(it).to_owned()).ok_or_else(|| anyhow::anyhow!("it does not"))
    });
    let namespace = format!("/api/v1/namespaces/{}", namespace.await?);
    let account = json!({"metadata": {"name": "default"}});
    cluster.create(&format!("{namespace}/serviceaccounts"), &account).await?;
    let pod = format!("{namespace}/pods/verify");
    cluster.wait_for(&pod, "exists", |_| true).await?;
    let status = json!({"status": {"containerStatuses": [{"name": "backend", "ready": true}]}});
    cluster.patch(&format!("{pod}/status"), &status).await?;
    let service = format!("{namespace}/services/verify");
    let is_served = |it: &Value| !sandbox::objects::ingress(it).is_empty();
    let service = cluster.wait_for(&service, "is served", is_served).await?;
    assert_eq!(service["metadata"]["annotations"]["a"], "b");
    Ok(())
}

async fn expect_failure(fixture: &Fixture, (report, code): (Value, u8), why: &str) -> Result<()> {
    let [.., failure, clean_up] = items(&report["checks"]) else { anyhow::bail!("{report}") };
    assert_eq!((code, &report["ok"], &clean_up["status"]), (1, &json!(false), &json!("ok")));
    assert!(failure["status"] == "failed" && failure.to_string().contains(why), "{report}");
    assert!(fixture.world().balancers.is_empty());
    let namespaces = "/api/v1/namespaces?fieldSelector=status.phase%3DTerminating";
    assert_eq!(fixture.cluster.list(namespaces).await?.len(), 1);
    Ok(())
}

#[tokio::test]
async fn an_address_that_carries_no_traffic_fails_and_is_cleaned_up() -> Result<()> {
    let (fixture, signals) = (fixture().await?, Signals::default());
    let _replica = fixture.run(&[])?;
    fixture.join("w1", "10.0.0.1").await?;
    let verified = verify(&fixture, "--verify-timeout=8s", &signals);
    let (result, ()) = tokio::try_join!(verified, start_backend(&fixture))?;
    expect_failure(&fixture, result, "127.0.0.9:18080").await
}

#[tokio::test]
async fn an_interruption_cleans_up() -> Result<()> {
    let (fixture, signals) = (fixture().await?, Signals::default());
    let _replica = fixture.run(&[])?;
    fixture.join("w1", "10.0.0.1").await?;
    let interrupt = async { start_backend(&fixture).await.map(|()| signals.stop.cancel()) };
    let verified = verify(&fixture, "--verify-timeout=10m", &signals);
    let (result, ()) = tokio::try_join!(verified, interrupt)?;
    expect_failure(&fixture, result, "interrupted").await
}
