//! The binary neither forgets nor changes what it cannot read, or what a Service never had.

use anyhow::{Result, ensure};
use sandbox::objects::{self, ADDRESS_NAME, KEEP_ADDRESS, merged};
use sandbox::scenarios::{self, Addresses, annotated};
use sandbox::{Access, SERVICES, Simulator, Stage, until};
use sandbox_stackit::Stackit;
use serde_json::{Value, json};

const FLAGS: [&str; 1] = ["--leader-elect=false"];

async fn stage() -> Result<Stage<Stackit>> {
    Stage::start(env!("CARGO_BIN_EXE_ccm-stackit")).await
}

/// Deletes `web` while `permission` is denied, and then grants that again.
async fn deletion_waits_for(stage: &Stage<Stackit>, permission: &'static str) -> Result<()> {
    let (cluster, path) = (&stage.cluster, format!("{SERVICES}/web"));
    stage.cloud.configure(|settings| settings.denied.extend([permission]));
    cluster.delete(&path).await?;
    until("the deletion is decided", || async {
        let Some(service) = cluster.find(&path).await? else { return Ok(true) };
        let message = &objects::condition(&service, "LoadBalancerReady")["message"];
        Ok(objects::text(message).contains(permission) && stage.balancers().await?.is_empty())
    })
    .await?;
    let left = stage.cloud.leftovers().await?;
    ensure!(cluster.find(&path).await?.is_some(), "the Service went, and left {left:?}");
    stage.cloud.configure(|settings| settings.denied.clear());
    cluster.patch_service("web", &annotated(json!({"example.com/retry": "now"}))).await?;
    cluster.wait_gone(&path).await?;
    assert_eq!(stage.cloud.leftovers().await?, [""; 0]);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn what_asks_to_be_internal_gets_no_public_address() -> Result<()> {
    scenarios::internal(&stage().await?, Addresses::PublicOrPrivate).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_named_address_that_cannot_be_listed_is_not_leaked() -> Result<()> {
    let stage = stage().await?;
    let controller = stage.run(&FLAGS)?;
    stage.join("worker").await?;
    stage.add_service("web", annotated(json!({ADDRESS_NAME: "shop"}))).await?;
    stage.cluster.served("web").await?;
    deletion_waits_for(&stage, "iaas.public-ip.list").await?;
    controller.stop().await
}

#[tokio::test(flavor = "multi_thread")]
async fn what_needs_public_ips_says_so_when_they_cannot_be_listed() -> Result<()> {
    let stage = stage().await?;
    stage.cloud.configure(|settings| settings.denied.extend(["iaas.public-ip.list"]));
    let controller = stage.run(&FLAGS)?;
    stage.join("worker").await?;
    let by_number = json!({"lb.stackit.cloud/external-address": "192.0.2.1"});
    stage.add_service("web", annotated(by_number)).await?;
    assert_eq!(stage.cluster.served("web").await?, "192.0.2.1");
    assert_eq!(stage.cluster.wait_event("web", "AddressNotChecked").await?.kind, "Warning");
    let output = stage.command(&["cleanup"]).await?.expect_code(0)?.text();
    ensure!(output.contains("public IPs: cannot be listed"), "{output}");
    stage.cluster.remove_service("web").await?;
    controller.stop().await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_credential_that_cannot_be_listed_is_not_leaked() -> Result<()> {
    let stage = stage().await?;
    let mut shipping = stage.invocation(Access::Valid).args(&FLAGS);
    let settings =
        [("ENDPOINT", "https://metrics.example"), ("USER", "me"), ("PASSWORD", "s3cret")];
    shipping
        .env
        .extend(settings.map(|(key, it)| (format!("STACKIT_REMOTEWRITE_{key}"), it.into())));
    let controller = shipping.spawn_with_metrics()?;
    stage.join("worker").await?;
    stage.add_service("web", Value::Null).await?;
    stage.cluster.served("web").await?;
    controller.stop().await?;

    stage.cloud.configure(|settings| settings.denied.extend(["nlb.credentials.list"]));
    let controller = stage.run(&FLAGS)?;
    stage.join("joiner").await?;
    stage.cluster.initialized("joiner").await?;
    stage.converged().await?;
    deletion_waits_for(&stage, "nlb.credentials.list").await?;
    controller.stop().await
}

#[tokio::test(flavor = "multi_thread")]
async fn deleting_a_refused_service_leaves_a_kept_address_alone() -> Result<()> {
    let stage = stage().await?;
    let (cluster, controller) = (&stage.cluster, stage.run(&FLAGS)?);
    stage.join("worker").await?;
    stage.add_service("web", annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    let address = cluster.served("web").await?;
    cluster.remove_service("web").await?;
    stage.clear_counts()?;
    let unfit = json!({"spec": {"ports": [{"port": 80, "protocol": "SCTP"}]}});
    for wish in
        [annotated(json!({KEEP_ADDRESS: "false"})), json!({"spec": {"loadBalancerIP": address}})]
    {
        let named = merged(annotated(json!({ADDRESS_NAME: "web"})), wish);
        stage.add_service("refused", merged(named, unfit.clone())).await?;
        let is_refused = |it: &Value| {
            objects::condition(it, "LoadBalancerReady")["reason"] == "InvalidConfiguration"
        };
        cluster.wait_service("refused", "is refused", is_refused).await?;
        cluster.remove_service("refused").await?;
        let writes = stage.cloud.traffic().writes();
        ensure!(writes.is_empty() && stage.holds(&address).await?, "{writes:?}");
    }
    controller.stop().await
}

#[tokio::test(flavor = "multi_thread")]
async fn another_cluster_cannot_take_a_kept_address() -> Result<()> {
    scenarios::kept_address_of_another_cluster(&stage().await?).await
}
