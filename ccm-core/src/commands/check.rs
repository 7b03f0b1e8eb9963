//! `check`: everything that must hold for the controller to work, each failure with its cause.

use std::collections::BTreeMap;

use serde_json::Value;

use super::finding::Findings;
use super::survey::{Report, Survey, count};
use super::{permissions, plan};
use crate::controllers::node::observation::{Observation, no_machine};
use crate::controllers::service::status;
use crate::controllers::{lifecycle, node, service};
use crate::{Instances, Presence, Profile, Result};

const NODES: &str = "nodes";
const SERVICES: &str = "services";

/// `config` describes the cloud, or says why there is none.
pub(super) async fn run(survey: &Survey, profile: &Profile, config: Result<String>) -> Report {
    let (mut findings, instances) = (Findings::default(), survey.cloud.instances());
    findings.conclude("config", config);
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
    let result = permissions::check(survey, profile, &mut findings).await;
    findings.conclude(permissions::CHECK, result);
    let manages_nodes = survey.runs(node::NAME) || survey.runs(lifecycle::NAME);
    if let Some(instances) = instances.filter(|_| has_cloud && manages_nodes) {
        let result = check_nodes(survey, instances, &mut findings).await;
        findings.conclude(NODES, result);
    }
    if has_cloud && survey.runs(service::NAME) {
        let result = check_services(survey, &mut findings).await;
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
        let mut fail = |problem| found.fail(NODES, format!("{}: {problem}", node.name()));
        match presence {
            Ok(Presence::Found(instance)) => {
                owners.entry(instance.provider_id).or_default().push(node.name().to_owned());
                let observation = Observation::make(of, survey.flags(), &node, survey.since).await;
                observation.and_then(|it| it.steps(&node)).map_or_else(fail, drop);
            }
            Ok(Presence::NotOurs) => foreign += 1,
            Ok(Presence::Unlisted | Presence::Gone) => fail(no_machine(&node)),
            Err(error) => fail(error),
        }
    }
    for (id, nodes) in owners.iter().filter(|(_, nodes)| nodes.len() > 1) {
        let nodes = nodes.join(", ");
        found.fail(NODES, format!("{nodes} all map to machine {id}; delete the stale ones"));
    }
    let foreign = if foreign > 0 { format!("; {foreign} not ours") } else { String::new() };
    Ok(format!("{} with one machine each{foreign}", count(owners.len(), "Node")))
}

/// Some failures, such as a full address pool, show only on a write. The running controller has
/// left those in the Service's condition.
async fn check_services(survey: &Survey, findings: &mut Findings) -> Result<String> {
    let plans = plan::plan_services(survey).await?;
    for (service, entry) in &plans {
        let about = |problem: &str| format!("{}: {problem}", entry.name);
        match (&entry.error, status::condition(service).filter(|_| !status::is_ready(service))) {
            (Some(error), _) => findings.fail(SERVICES, about(error)),
            (None, Some(it)) if status::is_wait(it) => findings.warn(SERVICES, about(&it.message)),
            (None, Some(failure)) => findings.fail(SERVICES, about(&failure.message)),
            (None, None) => {}
        }
        entry.warnings.iter().for_each(|warning| findings.warn(SERVICES, about(warning)));
    }
    Ok(format!("{} with no problem", count(plans.len(), "Service")))
}
