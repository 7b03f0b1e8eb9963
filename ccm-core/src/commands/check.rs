//! `check`: everything that must hold for the controller to work, each failure with its cause.

use std::collections::BTreeMap;

use serde_json::Value;

use super::examination::{self, is_mild};
use super::finding::Findings;
use super::survey::{Report, Survey, count};
use super::{leader, permissions};
use crate::controllers::trouble::expiry_warning;
use crate::controllers::{lifecycle, node, service};
use crate::{Diagnosis, Instances, Presence, Result, excerpt};

const NODES: &str = "nodes";
const SERVICES: &str = "services";

/// `config` describes the cloud, or says why there is none.
pub(super) async fn run(survey: &Survey, config: Result<String>) -> Report {
    let (mut findings, instances) = (Findings::default(), survey.cloud.instances());
    findings.conclude("config", config);
    if let Some(warning) = expiry_warning(&survey.cloud) {
        findings.warn("credentials", warning.message);
    }
    if let Some(instances) = instances {
        let machines = instances.list().await.map(|it| count(it.len(), "machine"));
        findings.conclude("cloud", machines.map(|machines| format!("it shows {machines}")));
    }
    for diagnostic in &survey.cloud.diagnostics {
        match (diagnostic.run)().await {
            Err(error) if !diagnostic.is_required => findings.warn(diagnostic.name, error),
            result => findings.conclude(diagnostic.name, result),
        }
    }
    let (has_cloud, kubernetes) = (findings.is_ok(), reach_kubernetes(survey).await);
    findings.conclude("kubernetes", kubernetes.clone());
    if kubernetes.is_err() {
        return findings.report();
    }
    // Only load balancers carry it, and other roles may not read it.
    if survey.runs(service::NAME) {
        findings.conclude("cluster-id", survey.cluster().read_id().await);
    }
    let result = permissions::check(survey, &mut findings).await;
    findings.conclude(permissions::CHECK, result);
    // Before an installation no controller leads, and `check` must be able to pass then.
    let leader = leader::find(survey).await;
    match leader.clone() {
        Err(error) if !error.has_reason(leader::OTHER_PROVIDER) => findings.warn("leader", error),
        result => findings.conclude("leader", result),
    }
    if let Some(refusal) = survey.inheritance.refusal.as_ref().filter(|_| leader.is_ok()) {
        let problem = "it has refused its own copy of the cloud-config, which a restart would read";
        findings.fail("leader", format!("{problem}: {}", excerpt(refusal)));
    }
    let manages_nodes = survey.runs(node::NAME) || survey.runs(lifecycle::NAME);
    if let Some(instances) = instances.filter(|_| has_cloud && manages_nodes) {
        let result = check_nodes(survey, instances, &mut findings).await;
        findings.conclude(NODES, result);
    }
    if has_cloud && survey.runs(service::NAME) {
        let result = check_services(survey, &leader, &mut findings).await;
        findings.conclude(SERVICES, result);
    }
    findings.report()
}

async fn reach_kubernetes(survey: &Survey) -> Result<String> {
    let kube = survey.cluster().kube();
    let version: Value = kube.get("/version").await?.unwrap_or_default();
    let version = version["gitVersion"].as_str().unwrap_or("an API server");
    Ok(format!("{version} at {}", kube.server()))
}

async fn check_nodes(survey: &Survey, of: &dyn Instances, found: &mut Findings) -> Result<String> {
    let presences = survey.presences(of).await?;
    let has = |is_it: fn(&Presence) -> bool| presences.iter().flat_map(|it| &it.1).any(is_it);
    if has(|it| matches!(it, Presence::Unlisted | Presence::Gone))
        && !has(|it| matches!(it, Presence::Found(_)))
    {
        found.fail(NODES, "no Node has a machine, so the credentials are probably for the wrong project; correct the cloud-config");
    }
    let (mut owners, mut foreign) = (BTreeMap::<_, Vec<_>>::new(), 0);
    for (node, presence) in presences {
        note(found, NODES, node.name(), examination::of_node(survey, of, &node, &presence).await);
        match presence {
            Ok(Presence::Found(it)) => {
                owners.entry(it.provider_id).or_default().push(node.name().to_owned())
            }
            Ok(Presence::NotOurs) => foreign += 1,
            _ => {}
        }
    }
    for (id, nodes) in owners.iter().filter(|(_, nodes)| nodes.len() > 1) {
        let nodes = nodes.join(", ");
        found.fail(NODES, format!("{nodes} all map to machine {id}; delete the stale ones"));
    }
    let foreign = if foreign > 0 { format!("; {foreign} not ours") } else { String::new() };
    Ok(format!("{} with one machine each{foreign}", count(owners.len(), "Node")))
}

async fn check_services(
    survey: &Survey,
    leader: &Result<String>,
    found: &mut Findings,
) -> Result<String> {
    let all = examination::of_services(survey, None, leader).await?;
    for it in &all {
        let name = it.service.key();
        note(found, SERVICES, &name, it.problem.clone());
        it.warnings.iter().for_each(|warning| found.warn(SERVICES, format!("{name}: {warning}")));
    }
    Ok(format!("{} with no problem", count(all.len(), "Service")))
}

fn note(findings: &mut Findings, check: &'static str, name: &str, problem: Option<Diagnosis>) {
    match problem {
        Some(it) if is_mild(&it) => findings.warn(check, format!("{name}: {}", it.message)),
        Some(it) => findings.fail(check, format!("{name}: {}", it.message)),
        None => {}
    }
}
