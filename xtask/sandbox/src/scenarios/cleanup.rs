//! `cleanup`, for a cluster that lives and for one that is gone.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::addresses::OTHER_CLUSTER;
use super::{annotated, populate, remove_nodes};
use crate::objects::{KEEP_ADDRESS, items, text};
use crate::{Fault, Naming, SERVICES, Stage, until};

pub(super) const NO_CONTEXT: &str = "--kubeconfig=/dev/null";

/// Orphans are listed, counted and deleted; nothing else is touched.
pub async fn cleanup(stage: &Stage) -> Result<()> {
    let controller = stage.run(&["--leader-elect=false"])?;
    populate(stage, &["worker"], &["abandoned", "alive"]).await?;
    stage.cloud.add_foreign().await?;
    let foreign = stage.cloud.foreign().await?;
    stage.planned_nothing().await?;
    controller.stop().await?;
    force_away(stage, "abandoned").await?;

    // A cloud with no API holds nothing for a Service but what the Service itself says.
    if stage.cloud.abilities().credentials {
        let controller = stage.run(&["--leader-elect=false", "--drift-check-period=1s"])?;
        let report = stage.command(&["cleanup", "-o", "json"]).await?.expect_code(2)?.json()?;
        ensure!(
            items(&report["items"])
                .iter()
                .any(|it| it["state"] == "orphan" && it["service"] != "default/alive"),
            "{report}"
        );
        controller.metric_reaches("ccm_orphans", r#"kind="marked""#, 1).await?;
        controller.stop().await?;
        ensure!(stage.balancers().await?.len() == 2, "an orphan went without --yes");

        let mut writes = 0;
        stage.cloud.traffic().inject(move |call| {
            writes += usize::from(call.is_write());
            call.is_write().then_some(if writes == 1 {
                Fault::LostAnswer
            } else {
                Fault::Disconnect
            })
        });
        stage.command(&["cleanup", "--yes"]).await?;
        stage.cloud.traffic().heal();
        stage.command(&["cleanup", "--yes"]).await?.expect_code(0)?;
    }
    stage.command(&["cleanup"]).await?.expect_code(0)?;
    is_left_with(stage, 1).await?;
    stage.converged().await?;

    let id = format!("--cluster-id={}", stage.cluster_id().await?);
    let refusal = stage.command(&["cleanup", "--yes", &id]).await?.expect_code(1)?.text();
    ensure!(refusal.contains("is alive"), "{refusal}");
    force_away(stage, "alive").await?;
    remove_nodes(stage).await?;
    stage.command(&["cleanup", "--yes", &id, NO_CONTEXT]).await?.expect_code(0)?;
    is_left_with(stage, 0).await?;
    ensure!(stage.cloud.foreign().await? == foreign, "foreign resources were touched");
    Ok(())
}

/// `cleanup --yes` runs the steps that `cleanup` showed, and no others.
pub async fn cleanup_preview(stage: &Stage) -> Result<()> {
    let controller = stage.run(&["--leader-elect=false"])?;
    populate(stage, &["worker"], &["first", "second"]).await?;
    stage.planned_nothing().await?;
    controller.stop().await?;
    force_away(stage, "first").await?;
    force_away(stage, "second").await?;

    // Deleting both load balancers can free what they share, which takes a second run.
    for _ in 0..2 {
        let shown = stage.command(&["cleanup"]).await?.stdout;
        let preview = stage.command(&["cleanup", "-o", "json"]).await?.json()?;
        let run = stage.command(&["cleanup", "--yes", "-o", "json"]).await?;
        for step in run.stderr.lines().flat_map(|line| line.split("; ")) {
            ensure!(shown.contains(step), "--yes ran \"{step}\" after this preview:\n{shown}");
        }
        let report = run.json()?;
        if report["pending"] == 0 {
            // A key that may write no tags learns that from the first, and leaves out the others.
            let may_tag = stage.cloud.naming() != Naming::None;
            let is_needed = |step: &&Value| may_tag || !text(step).starts_with("tag ");
            let [ran, shown] =
                [&report, &preview].map(|it| items(&it["steps"]).iter().filter(is_needed));
            ensure!(ran.eq(shown), "{preview} led to {report}");
            run.expect_code(0)?;
            break;
        }
        run.expect_code(2)?;
    }
    is_left_with(stage, 0).await?;
    remove_nodes(stage).await
}

const TENANT: &str = "
apiVersion: v1
kind: ServiceAccount
metadata: {name: tenant, namespace: default}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: tenant, namespace: default}
rules: [{apiGroups: [''], resources: [services], verbs: [get, list, watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: tenant, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tenant}
subjects: [{kind: ServiceAccount, name: tenant, namespace: default}]
";

/// `--cluster-id` takes nothing from a cluster that runs. The cluster has another ID afterwards.
pub async fn proof_of_death(stage: &Stage) -> Result<()> {
    // A cloud with no API holds nothing that could outlive the cluster.
    let has_cloud = stage.cloud.abilities().credentials;
    let (cluster, controller) = (&stage.cluster, stage.run(&["--leader-elect=false"])?);
    populate(stage, &["worker"], &["web", "shop"]).await?;
    let has_names = has_cloud && stage.cloud.naming() != Naming::None;
    if has_names {
        cluster.patch_service("shop", &annotated(json!({KEEP_ADDRESS: "true"}))).await?;
    }
    stage.planned_nothing().await?;
    controller.stop().await?;
    let former = stage.cluster_id().await?;
    super::restores::delete_leases(stage).await?;
    cluster.delete(&format!("{SERVICES}/kubernetes")).await?;
    until("the cluster has another ID", || async { Ok(stage.cluster_id().await? != former) })
        .await?;

    let id = format!("--cluster-id={former}");
    let tenant = format!("--kubeconfig={}", cluster.identity(TENANT).await?.kubeconfig.display());
    let own = format!("--kubeconfig={}", stage.identity.kubeconfig.display());
    let contexts = if has_cloud { vec![&*tenant, NO_CONTEXT, &own] } else { vec![&*tenant] };
    let mut offers = Vec::new();
    for context in &contexts {
        let preview = stage.command(&["cleanup", &id, context]).await?.stdout;
        offers.extend(preview.contains("With --yes").then(|| format!("{context}:\n{preview}")));
    }
    ensure!(offers.is_empty(), "it offers to delete with {}", offers.join("\nand with "));
    stage.clear_counts()?;
    for context in &contexts {
        stage.command(&["cleanup", "--yes", &id, context]).await?.expect_code(1)?;
        if has_names {
            let words = ["hand-over", "default/shop", OTHER_CLUSTER, &id, context];
            stage.command(&words).await?.expect_code(1)?;
        }
    }
    stage.expect_no_writes()?;

    if has_cloud {
        let report = stage.command(&["cleanup", "-o", "json", &id, NO_CONTEXT]).await?.json()?;
        let mut names: Vec<_> =
            items(&report["items"]).iter().map(|it| text(&it["name"])).collect();
        names.dedup();
        let is_named = |it: &Value| it["state"] == "live" && it["clusterName"].is_string();
        let balancer = items(&report["items"]).iter().find(|it| !text(&it["name"]).contains('/'));
        ensure!(balancer.is_some_and(is_named), "no cluster name is in {report}");
        let together = [&["cleanup", "--yes", &id, NO_CONTEXT], &names[..]].concat();
        let refusal = stage.command(&together).await?.expect_code(1)?.text();
        ensure!(refusal.contains("name it by itself"), "{refusal}");
        stage.command(&["cleanup", "--yes", &id, NO_CONTEXT, names[0]]).await?.expect_code(0)?;
        until("the named one is gone", || async { Ok(stage.balancers().await?.len() == 1) })
            .await?;
    }
    remove_nodes(stage).await?;
    // With the machines gone, only the context shows that the other Service lives.
    stage.clear_counts()?;
    stage.command(&["cleanup", "--yes", &id]).await?;
    stage.expect_no_writes()?;
    force_away(stage, "web").await?;
    force_away(stage, "shop").await?;
    stage.command(&["cleanup", "--yes", &id]).await?.expect_code(0)?;
    if has_names {
        stage.command(&["cleanup", "--yes", &id, "default/shop"]).await?.expect_code(0)?;
    }
    is_left_with(stage, 0).await
}

/// Deletes a Service as an impatient operator does, behind the controller's back.
pub(super) async fn force_away(stage: &Stage, service: &str) -> Result<()> {
    stage.cluster.patch_service(service, &json!({"metadata": {"finalizers": null}})).await?;
    stage.cluster.delete(&format!("{SERVICES}/{service}")).await
}

async fn is_left_with(stage: &Stage, count: usize) -> Result<()> {
    until("the orphans are gone", || async {
        let (balancers, rest) = (stage.balancers().await?, stage.cloud.leftovers().await?);
        ensure!(
            balancers.len() == count && rest.is_empty(),
            "the cloud holds {balancers:?} and {rest:?}"
        );
        Ok(true)
    })
    .await
}
