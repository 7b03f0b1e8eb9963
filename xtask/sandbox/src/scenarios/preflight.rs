//! Mistakes that are caught before they reach the cloud.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{annotated, populate, ready, reason_becomes, tear_down};
use crate::objects::merged;
use crate::{Invocation, Scratch, Stage};

const RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const MISTYPED_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-range";

/// `check -f` and `completion`, with no flag, no cluster and no cloud.
pub async fn preflight(stage: &Stage) -> Result<()> {
    let (folder, alone) = (Scratch::new()?, || Invocation::new(&stage.binary));
    let manifest = |name, patch| {
        let service =
            merged(stage.cloud.service(name), json!({"apiVersion": "v1", "kind": "Service"}));
        format!(
            "# Source: chart\r\n---\r\napiVersion: v1\r\nkind: ConfigMap\r\n---\r\n{}\r\n",
            merged(service, patch)
        )
    };
    let good = folder.write("good.yaml", manifest("good", json!({})))?.display().to_string();
    alone().args(&["check", "-f", &good]).output().await?.expect_code(0)?;
    let bad =
        folder.write("bad.yml", manifest("bad", annotated(json!({"ccm.k8s.rs/pause": "true"}))))?;
    let (bad, binary) = (bad.display().to_string(), stage.binary.display().to_string());
    let in_folder =
        alone().args(&["check", "--fail-on=warnings", "-f", &folder.path().display().to_string()]);
    let piped =
        Invocation::new("/bin/sh").args(&["-c", r#""$0" check -f - < "$1""#, &binary, &bad]);
    for (invocation, file, code) in [(in_folder, "bad.yml", 1), (piped, "standard input", 0)] {
        let report = invocation.output().await?.expect_code(code)?.stdout;
        let says = [file, "bad", "ccm.k8s.rs/pause ", "ccm.k8s.rs/paused"];
        ensure!(says.iter().all(|it| report.contains(it)) && !report.contains("good"), "{report}");
    }
    let mistyped = manifest("web", json!({"spec": {"type": "Loadbalancer"}}));
    let mistyped = folder.write("mistyped.yaml", mistyped)?.display().to_string();
    let report = alone().args(&["check", "-f", &mistyped]).output().await?.expect_code(1)?.stdout;
    ensure!(report.contains(r#"spec.type is "Loadbalancer""#), "{report}");
    let script = alone().args(&["completion", "bash"]).output().await?.expect_code(0)?.stdout;
    ensure!(script.contains("--fail-on") && script.contains("cleanup"), "{script:.300}");
    Ok(())
}

/// An unknown key is a Warning, and one near a restriction holds back the load balancer. `plan`
/// names what it read, and fails only on what it is told to.
pub async fn typos(stage: &Stage) -> Result<()> {
    let controller = stage.run(&["--leader-elect=false"])?;
    populate(stage, &["worker"], &[]).await?;
    stage.add_service("guarded", annotated(json!({MISTYPED_RANGES: "10.0.0.0/8"}))).await?;
    let refusal = reason_becomes(stage, "guarded", "InvalidConfiguration").await?;
    ensure!(refusal.contains(RANGES) && stage.balancers().await?.is_empty(), "{refusal}");
    stage.cluster.remove_service("guarded").await?;
    stage.add_service("careless", annotated(json!({"ccm.k8s.rs/pause": "true"}))).await?;
    ready(stage, "careless").await?;
    stage.cluster.wait_event("careless", "the nearest known key is ccm.k8s.rs/paused").await?;
    let (check, plan) = (stage.command(&["check"]).await?.stdout, stage.planned_nothing().await?);
    ensure!(
        check.contains("is unknown") && plan.stdout.contains("is unknown"),
        "{check}{}",
        plan.stdout
    );
    ensure!(
        plan.stderr.contains(stage.cluster.url()) && plan.stderr.contains("Cloud: "),
        "{}",
        plan.stderr
    );
    let refusal = stage.command(&["plan", "--context=elsewhere"]).await?.expect_code(1)?.text();
    ensure!(refusal.contains("elsewhere"), "{refusal}");
    controller.stop().await?;

    stage.add_service("new", json!({})).await?;
    stage.command(&["plan"]).await?.expect_code(2)?;
    stage.command(&["plan", "--fail-on=disruptive"]).await?.expect_code(0)?;
    stage.cluster.patch_service("careless", &json!({"spec": {"type": "ClusterIP"}})).await?;
    let plan = stage.command(&["plan", "--fail-on=disruptive"]).await?.expect_code(2)?.stdout;
    ensure!(plan.contains(" ! ") && plan.contains("(disruptive)"), "{plan}");
    let controller = stage.run(&["--leader-elect=false"])?;
    stage.cluster.remove_service("careless").await?;
    tear_down(stage, controller).await
}
