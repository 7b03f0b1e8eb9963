//! The subcommands `check`, `plan` and `instances`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{moved_port, populate, remove_nodes, tear_down};
use crate::objects::text;
use crate::{Access, Output, SERVICES, Stage, each};

/// Runs a subcommand, which must end with `code`, write nothing, take no Lease and show no secret.
async fn read_only(stage: &Stage, access: Access, words: &[&str], code: i32) -> Result<Output> {
    stage.clear_counts()?;
    let output = stage.command_with(access, words).await?.expect_code(code)?;
    stage.expect_no_writes()?;
    ensure!(
        !stage.cluster.requests()?.iter().any(|request| request.is_write()),
        "{words:?} wrote a Lease"
    );
    stage.expect_no_secret("the output", &output.text())?;
    ensure!(!output.text().contains('\x1b'), "{words:?} used colour with no terminal");
    Ok(output)
}

fn expect_words(output: &Output, present: &[&str], absent: &[&str]) -> Result<()> {
    let text = output.text();
    ensure!(
        present.iter().all(|word| text.contains(word)),
        "not all of {present:?} are in:\n{text}"
    );
    ensure!(!absent.iter().any(|word| text.contains(word)), "one of {absent:?} is in:\n{text}");
    Ok(())
}

async fn cluster_id(stage: &Stage) -> Result<String> {
    Ok(text(&stage.cluster.service("kubernetes").await?["metadata"]["uid"]).to_owned())
}

/// The JSON plan must have a step of this action for the Service, and a sentence for every step.
fn expect_step(plan: &Value, service: &str, action: &str) -> Result<()> {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let entry =
        items(&plan["services"]).into_iter().find(|it| text(&it["name"]).ends_with(service));
    let entry = entry.with_context(|| format!("{service} is not in {plan}"))?;
    let details = items(&entry["details"]);
    let sentences: Value = details.iter().map(|step| step["description"].clone()).collect();
    ensure!(entry["steps"] == sentences, "the steps and their details differ: {entry}");
    let is_typed =
        |step: &Value| !text(&step["resource"]).is_empty() && step["disruptive"].is_boolean();
    ensure!(details.iter().all(is_typed), "a step lacks a field: {entry}");
    ensure!(details.iter().any(|step| step["action"] == action), "no step to {action}: {entry}");
    Ok(())
}

/// `check` passes a good set-up, and fails on a wrong key, a wrong scope and a missing permission.
pub async fn check(stage: &Stage) -> Result<()> {
    stage.join("checked-1").await?;
    let passed = read_only(stage, Access::Valid, &["check"], 0).await?;
    expect_words(&passed, &[&cluster_id(stage).await?], &[])?;
    read_only(stage, Access::Valid, &["check", "-o", "json"], 0).await?.json()?;

    if stage.cloud.abilities().credentials {
        stage.write_files(Access::WrongKey)?;
        let refused = read_only(stage, Access::WrongKey, &["check"], 1).await?.text();
        ensure!(
            ["400", "401", "403"].iter().any(|status| refused.contains(status)),
            "no HTTP status in:\n{refused}"
        );
        stage.write_files(Access::OtherScope)?;
        read_only(stage, Access::OtherScope, &["check"], 1).await?;
        stage.write_files(Access::Valid)?;
    }

    let mut resources =
        vec!["nodes", "services", "services/status", "events", "configmaps", "leases"];
    let lacking = kubeconfig_with(stage, "lacking", &resources).await?;
    expect_words(
        &read_only(stage, Access::Valid, &["check", &lacking], 1).await?,
        &["nodes/status"],
        &[],
    )?;
    resources.push("nodes/status");
    let complete = kubeconfig_with(stage, "complete", &resources).await?;
    read_only(stage, Access::Valid, &["check", &complete], 0).await?;
    remove_nodes(stage).await
}

/// The flag that signs in as a new account with every right on `resources`, and no other.
async fn kubeconfig_with(stage: &Stage, name: &str, resources: &[&str]) -> Result<String> {
    let (group, metadata) = ("rbac.authorization.k8s.io", json!({"name": name}));
    let account = json!({"kind": "ServiceAccount", "name": name, "namespace": "kube-system"});
    let manifest = [
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": "kube-system"}}),
        json!({
            "apiVersion": format!("{group}/v1"), "kind": "ClusterRole", "metadata": metadata,
            "rules": [{"apiGroups": ["*"], "resources": resources, "verbs": ["*"]}],
        }),
        json!({
            "apiVersion": format!("{group}/v1"), "kind": "ClusterRoleBinding", "metadata": metadata,
            "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": name}, "subjects": [account],
        }),
    ];
    let identity =
        stage.cluster.identity(&manifest.map(|object| object.to_string()).join("\n---\n")).await?;
    Ok(format!("--kubeconfig={}", identity.kubeconfig.display()))
}

/// `plan` writes nothing and names what is to change; the controller then changes just that, after
/// which `plan` finds nothing. The changes are made while no controller runs.
pub async fn plan(stage: &Stage) -> Result<()> {
    let cluster = &stage.cluster;
    let machine = stage.join("planned-1").await?;
    let first = read_only(stage, Access::Valid, &["plan"], 2).await?;
    expect_words(&first, &[&machine.name, &machine.provider_id, &machine.address], &[])?;
    let controller = stage.run(&[])?;
    let node = cluster.initialized(&machine.name).await?;
    ensure!(node["spec"]["providerID"] == machine.provider_id, "the Node became {}", node["spec"]);
    populate(stage, &[], &["svc-steady", "svc-edited", "svc-dropped"]).await?;
    stage.planned_nothing().await?;
    controller.stop().await?;

    let steady = stage.balancer("svc-steady").await?;
    let edit = moved_port(&cluster.service("svc-edited").await?);
    cluster.patch_service("svc-edited", &edit).await?;
    cluster.delete(&format!("{SERVICES}/svc-dropped")).await?;
    stage.add_service("svc-added", Value::Null).await?;
    let changing = [
        &["svc-added", "svc-dropped"][..],
        if steady.ports.is_some() { &["svc-edited"] } else { &[] },
    ]
    .concat();
    expect_words(
        &read_only(stage, Access::Valid, &["plan"], 2).await?,
        &changing,
        &["svc-steady"],
    )?;
    let as_json = read_only(stage, Access::Valid, &["plan", "-o", "json"], 2).await?;
    expect_words(&as_json, &changing, &[])?;
    let typed = as_json.json()?;
    ensure!(typed["clusterID"] == cluster_id(stage).await?, "another cluster's ID: {typed}");
    expect_step(&typed, "svc-added", "create")?;
    // Where nothing is stored outside the Service, only its finalizer goes.
    let has_cloud = stage.cloud.abilities().credentials;
    expect_step(&typed, "svc-dropped", if has_cloud { "delete" } else { "update" })?;

    let controller = stage.run(&[])?;
    cluster.wait_gone(&format!("{SERVICES}/svc-dropped")).await?;
    stage.converged().await?;
    stage.planned_nothing().await?;
    let written: BTreeSet<_> = cluster.writes()?.into_iter().map(|write| write.name).collect();
    ensure!(
        !written.contains("svc-steady") && !written.contains(&machine.name),
        "it wrote {written:?}"
    );
    ensure!(
        stage.balancer("svc-steady").await? == steady,
        "a load balancer changed that the plan did not name"
    );
    tear_down(stage, controller).await
}

/// `instances` lists the machines with their addresses, and takes a regular expression.
pub async fn instances(stage: &Stage) -> Result<()> {
    let names = ["listed-red", "listed-blue"];
    each(names, |name| stage.join(name)).await?;
    // Where the machines are known only from an inventory, this puts them into it.
    let machines = each(names, |name| stage.cloud.readdress_machine(name)).await?;
    let [red, blue] = [0, 1].map(|index| machines[index].address.as_str());
    let all = read_only(stage, Access::Valid, &["instances"], 0).await?;
    expect_words(&all, &["listed-red", red, "listed-blue", blue], &[])?;
    let some =
        read_only(stage, Access::Valid, &["instances", "^listed-r.d$", "-o", "json"], 0).await?;
    some.json()?;
    expect_words(&some, &["listed-red", red], &["listed-blue"])?;
    read_only(stage, Access::Valid, &["instances", "("], 1).await?;
    remove_nodes(stage).await
}
