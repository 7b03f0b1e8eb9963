//! `check`: everything that must hold for the controller to work, each failure with its cause.

use std::collections::BTreeMap;

use serde_json::Value;

use super::finding::{Finding, Findings, Status};
use super::survey::{Survey, count};
use super::{permissions, plan};
use crate::controllers::node::observation::{Observation, no_machine};
use crate::controllers::service::status;
use crate::controllers::{lifecycle, node, service};
use crate::{Cloud, Instances, Presence, Profile, Result};

pub(super) async fn run(survey: &Survey<'_>, profile: &Profile, cloud: Result<Cloud>) -> Findings {
    let mut checks =
        vec![Finding::of("config", cloud.as_ref().map(Cloud::describe).map_err(Clone::clone))];
    let cloud = cloud.ok();
    if let Some(cloud) = &cloud {
        checks.extend(check_cloud(cloud).await);
    }
    let has_cloud = checks.iter().all(|finding| finding.status != Status::Failed);
    let kubernetes = Finding::of("kubernetes", reach_kubernetes(survey).await);
    let has_kubernetes = kubernetes.status == Status::Ok;
    checks.push(kubernetes);
    if has_kubernetes {
        // Only load balancers carry it, and other roles may not read it.
        if cloud.as_ref().is_none_or(|cloud| survey.runs(service::NAME, cloud)) {
            checks.push(Finding::of("cluster-id", survey.cluster_id().await));
        }
        checks.extend(permissions::check(survey, profile, cloud.as_ref()).await);
    }
    if let Some(cloud) = cloud.filter(|_| has_cloud && has_kubernetes) {
        let manages_nodes = survey.runs(node::NAME, &cloud) || survey.runs(lifecycle::NAME, &cloud);
        if let Some(instances) = cloud.instances().filter(|_| manages_nodes) {
            checks.extend(
                check_nodes(survey, instances)
                    .await
                    .unwrap_or_else(|error| vec![Finding::failed("nodes", error)]),
            );
        }
        if survey.runs(service::NAME, &cloud) {
            let findings = check_services(survey, &cloud).await;
            checks
                .extend(findings.unwrap_or_else(|error| vec![Finding::failed("services", error)]));
        }
    }
    Findings::new(checks)
}

async fn check_cloud(cloud: &Cloud) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(instances) = cloud.instances() {
        let listed = instances
            .list()
            .await
            .map(|machines| format!("it shows {}", count(machines.len(), "machine")));
        findings.push(Finding::of("cloud", listed));
    }
    for diagnostic in &cloud.diagnostics {
        findings.push(match (diagnostic.run)().await {
            Err(error) if !diagnostic.is_required => Finding::warning(diagnostic.name, error),
            result => Finding::of(diagnostic.name, result),
        });
    }
    findings
}

async fn reach_kubernetes(survey: &Survey<'_>) -> Result<String> {
    let kube = survey.setup.cluster().kube();
    let version: Value = kube.get("/version").await?.unwrap_or_default();
    Ok(format!(
        "{} at {}",
        version["gitVersion"].as_str().unwrap_or("an API server"),
        kube.server()
    ))
}

async fn check_nodes(survey: &Survey<'_>, instances: &dyn Instances) -> Result<Vec<Finding>> {
    const NAME: &str = "nodes";
    let (mut findings, mut foreign, mut missing) = (Vec::new(), 0, 0);
    let mut owners: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (node, presence) in survey.presences(instances).await? {
        let problem = match presence {
            Ok(Presence::Found(instance)) => {
                owners.entry(instance.provider_id).or_default().push(node.name().to_owned());
                let observation =
                    Observation::make(instances, survey.setup.flags(), &node, survey.since).await;
                observation.and_then(|observation| observation.steps(&node)).err()
            }
            Ok(Presence::NotOurs) => {
                foreign += 1;
                None
            }
            Ok(Presence::Unlisted | Presence::Gone) => {
                missing += 1;
                Some(no_machine(&node))
            }
            Err(error) => Some(error),
        };
        findings.extend(
            problem.map(|problem| Finding::failed(NAME, format!("{}: {problem}", node.name()))),
        );
    }
    if owners.is_empty() && missing > 0 {
        let cause = "no Node has a machine, so the credentials are probably for the wrong project; correct the cloud-config";
        findings.insert(0, Finding::failed(NAME, cause));
    }
    for (id, nodes) in owners.iter().filter(|(_, nodes)| nodes.len() > 1) {
        findings.push(Finding::failed(
            NAME,
            format!("{} all map to machine {id}; delete the stale ones", nodes.join(", ")),
        ));
    }
    if findings.is_empty() {
        let foreign = if foreign > 0 { format!("; {foreign} not ours") } else { String::new() };
        findings.push(Finding::ok(
            NAME,
            format!("{} with one machine each{foreign}", count(owners.len(), "Node")),
        ));
    }
    Ok(findings)
}

/// Some failures, such as a full address pool, show only on a write. The running controller has
/// left those in the Service's condition.
async fn check_services(survey: &Survey<'_>, cloud: &Cloud) -> Result<Vec<Finding>> {
    const NAME: &str = "services";
    let plans = plan::plan_services(survey, cloud).await?;
    let mut findings = Vec::new();
    for (service, entry) in &plans {
        let about = |problem: &str| format!("{}: {problem}", entry.name);
        match (&entry.error, status::condition(service).filter(|_| !status::is_ready(service))) {
            (Some(error), _) => findings.push(Finding::failed(NAME, about(error))),
            (None, Some(waiting)) if status::is_wait(waiting) => {
                findings.push(Finding::warning(NAME, about(&waiting.message)))
            }
            (None, Some(failure)) => findings.push(Finding::failed(NAME, about(&failure.message))),
            (None, None) => {}
        }
        findings
            .extend(entry.warnings.iter().map(|warning| Finding::warning(NAME, about(warning))));
    }
    if findings.is_empty() {
        findings
            .push(Finding::ok(NAME, format!("{} with no problem", count(plans.len(), "Service"))));
    }
    Ok(findings)
}
