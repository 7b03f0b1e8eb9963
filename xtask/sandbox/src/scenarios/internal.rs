//! A Service that asks to be internal never gets a public address.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{annotated, populate, ready, tear_down};
use crate::objects::{self, KEEP_ADDRESS, merged};
use crate::{Invocation, SERVICES, Scratch, Stage};

const INTERNAL: &str = "ccm.k8s.rs/internal";
const AWS: &str = "service.beta.kubernetes.io/aws-load-balancer-internal";
const RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const FLAGS: [&str; 2] = ["--leader-elect=false", "--address-change-delay=0s"];

/// Ours comes first. Each cloud meets the key of at least one other of our providers.
const KEYS: [(&str, &str); 5] = [
    (INTERNAL, "true"),
    (AWS, "0.0.0.0/0"),
    ("networking.gke.io/load-balancer-type", "Internal"),
    ("lb.stackit.cloud/internal-lb", "true"),
    ("service.beta.kubernetes.io/cloudstack-load-balancer-internal", "true"),
];

/// Which addresses a cloud gives to load balancers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addresses {
    /// Public ones only.
    Public,
    /// Private ones too, on request.
    PublicOrPrivate,
    /// Those of the operator's own pools.
    FromPools,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Private,
    Ordinary,
    Refused,
}

/// New Services, one whose status was copied, and one that is served already.
pub async fn internal(stage: &Stage, addresses: Addresses) -> Result<()> {
    let verdict = |key| match addresses {
        Addresses::PublicOrPrivate => Verdict::Private,
        Addresses::FromPools if key != INTERNAL => Verdict::Ordinary,
        _ => Verdict::Refused,
    };
    let controller = stage.run(&FLAGS)?;
    populate(stage, &["worker"], &["web"]).await?;
    let mut cases = KEYS.map(|(key, value)| (json!({key: value}), verdict(key))).to_vec();
    cases.push((json!({INTERNAL: "yes please"}), Verdict::Refused));
    cases.push((json!({AWS: "true", INTERNAL: "false"}), Verdict::Ordinary));
    cases.push((json!({INTERNAL: "true", KEEP_ADDRESS: "true"}), Verdict::Refused));
    if addresses == Addresses::FromPools {
        // The service proxy filters for such a cloud, and it reads only the Service's field.
        cases.push((json!({RANGES: "10.0.0.0/8"}), Verdict::Refused));
    }
    for (number, (annotations, verdict)) in cases.iter().enumerate() {
        let name = format!("new-{number}");
        stage.add_service(&name, annotated(annotations.clone())).await?;
        expect(stage, &name, addresses, *verdict).await?;
        let has_warning = *verdict == Verdict::Ordinary && annotations[INTERNAL].is_null();
        let is_clean = *verdict != Verdict::Refused && !has_warning;
        check(stage, annotations, is_clean).await?;
    }
    controller.stop().await?;

    let address = stage.cluster.served("web").await?;
    stage.cluster.patch_service("web", &annotated(json!({AWS: "true"}))).await?;
    stage.add_service("copy", annotated(json!({INTERNAL: "true"}))).await?;
    let copied = json!({"status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.77"}]}}});
    stage.cluster.patch(&format!("{SERVICES}/copy/status"), &copied).await?;
    let controller = stage.run(&FLAGS)?;
    // With no cloud, there is nothing to hold a status against.
    if stage.cloud.abilities().credentials {
        expect(stage, "copy", addresses, verdict(INTERNAL)).await?;
    }
    let warning = stage.cluster.wait_event("web", AWS).await?;
    ensure!(warning.kind == "Warning", "{warning:?}");

    for service in stage.cluster.load_balancer_services().await? {
        if objects::name(&service) != "web" {
            stage.cluster.remove_service(objects::name(&service)).await?;
        }
    }
    stage.cluster.patch_service("web", &annotated(json!({INTERNAL: "true"}))).await?;
    populate(stage, &["joiner"], &[]).await?;
    let web = ready(stage, "web").await?;
    ensure!(objects::ingress(&web) == [&address], "the served Service moved: {web}");
    tear_down(stage, controller).await
}

async fn expect(stage: &Stage, name: &str, addresses: Addresses, wanted: Verdict) -> Result<()> {
    let reason = |it: &Value| objects::condition(it, "LoadBalancerReady")["reason"].clone();
    let is_decided = |it: &Value| reason(it) == "Ready" || reason(it) == "InvalidConfiguration";
    let service = stage.cluster.wait_service(name, "is served or refused", is_decided).await?;
    let is_private = |ip: &&str| ip.parse().is_ok_and(|ip: Ipv4Addr| ip.is_private());
    let found = match addresses {
        _ if reason(&service) != "Ready" => Verdict::Refused,
        Addresses::PublicOrPrivate if objects::ingress(&service).iter().all(is_private) => {
            Verdict::Private
        }
        _ => Verdict::Ordinary,
    };
    ensure!(found == wanted, "{name} is {found:?}, and should be {wanted:?}: {service}");
    let (balancers, uid) = (stage.balancers().await?, objects::uid(&service));
    let has_balancer = balancers.iter().any(|it| it.owner.as_deref() == Some(uid));
    ensure!(has_balancer == (wanted != Verdict::Refused), "{name}: {balancers:?}");
    Ok(())
}

/// With `--fail-on=warnings`, `check -f` passes just what the controller serves with no Warning.
async fn check(stage: &Stage, annotations: &Value, is_clean: bool) -> Result<()> {
    let service = merged(stage.cloud.service("new"), json!({"kind": "Service"}));
    let (folder, manifest) = (Scratch::new()?, merged(service, annotated(annotations.clone())));
    let file = folder.write("new.json", manifest.to_string())?.display().to_string();
    let output = Invocation::new(&stage.binary)
        .args(&["check", "--fail-on=warnings", "-f", &file])
        .output()
        .await?;
    output.expect_code(if is_clean { 0 } else { 1 }).map(drop)
}
