//! `plan`: what the controllers would do now, found by their own planning code.

use std::sync::Arc;

use serde::Serialize;
use serde_json::json;

use super::manifests::Proposal;
use super::survey::{Report, Survey, count, each, exit_code};
use super::terminal::{Table, Tone};
use crate::controllers::lifecycle::decision::{Decider, Decision};
use crate::controllers::node::observation::{Observation, no_machine};
use crate::controllers::service::orphans::owners;
use crate::controllers::service::ownership::{self, Duty, PAUSED};
use crate::controllers::service::status;
use crate::controllers::{lifecycle, node, route, service};
use crate::{Effect, Error, Node, Orphan, Outcome, Result, Service, Step, StepAction};

/// The plan for one object.
#[derive(Default, Serialize)]
struct Entry {
    name: String,
    /// The descriptions of `details`.
    steps: Vec<String>,
    details: Vec<Step>,
    notes: Vec<String>,
    /// Whether its steps wait for the end of a pause.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    paused: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Entry {
    fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    fn ending_in(self, result: Result<()>) -> Self {
        let steps = self.details.iter().map(|step| step.description.clone()).collect();
        Self { steps, error: result.err().map(|error| error.to_string()), ..self }
    }

    fn has_news(&self) -> bool {
        !self.steps.is_empty() || !self.notes.is_empty() || self.error.is_some() || self.paused
    }
}

/// What was planned, with an entry for every object that was examined.
#[derive(Default)]
struct Preview {
    cluster_id: Option<String>,
    nodes: Vec<Entry>,
    services: Vec<Entry>,
    /// For routes, and for a failed search for orphans.
    cloud: Vec<Entry>,
    /// What is wrong with the files of `--filename`.
    files: Vec<Entry>,
    orphans: Vec<Orphan>,
}

pub(super) async fn run(survey: &Survey, proposal: Option<Proposal>) -> Result<Report> {
    let is_proposal = proposal.is_some();
    let preview = match proposal {
        Some(proposal) => plan_proposal(survey, proposal).await?,
        None => plan_everything(survey).await?,
    };
    Ok(report(preview, survey.flags().text("fail-on"), is_proposal))
}

/// Only the manifests' Services are planned, so that nothing else in the cluster fails a pull request.
async fn plan_proposal(
    survey: &Survey,
    Proposal { services, faults }: Proposal,
) -> Result<Preview> {
    let failed = |name: &str, error| Entry::new(name).ending_in(Err(error));
    let files = faults.into_iter().map(|it| failed("manifests", Error::invalid(it))).collect();
    let cluster_id = Some(survey.cluster().read_id().await?);
    let mut entries =
        Vec::from_iter(services.iter().filter_map(|(key, it)| Some(failed(key, it.clone()?))));
    if survey.runs(service::NAME) {
        entries.extend(plan_services(survey, |key| services.get(key) == Some(&None)).await?);
        // The provider may know of a request that the cloud refuses only once it is made.
        for entry in entries.iter_mut().filter(|entry| !entry.steps.is_empty()) {
            let (service, profile) =
                (survey.cluster().services().get(&entry.name), &survey.cloud.profile);
            let checked =
                service.zip(profile.service_check).and_then(|(it, check)| check(&it).ok());
            let mut notes = Vec::from_iter(checked.into_iter().flatten().map(|it| it.message));
            notes.retain(|note| !entry.notes.contains(note));
            entry.notes.extend(notes);
        }
    }
    Ok(Preview { cluster_id, files, services: entries, ..Preview::default() })
}

async fn plan_everything(survey: &Survey) -> Result<Preview> {
    let (all_nodes, cluster, flags) = (survey.nodes().await?, survey.cluster(), survey.flags());
    let Preview { mut cluster_id, mut nodes, mut services, mut cloud, files, mut orphans } =
        Preview::default();
    let decider = survey.runs(lifecycle::NAME).then(|| lifecycle::decider(flags));
    if decider.is_some() || survey.runs(node::NAME) {
        let plan = async |node: Arc<Node>| {
            let mut entry = Entry::new(node.name());
            let result = plan_node(survey, decider.as_ref(), &node, &mut entry).await;
            entry.ending_in(result)
        };
        nodes = each("Nodes", all_nodes, plan).await;
    }
    if survey.runs(service::NAME) {
        cluster_id = Some(cluster.read_id().await?);
        services = plan_services(survey, |_| true).await?;
        let found = survey.planner()?.orphans(&owners(cluster.services().all())).await;
        cloud.push(Entry::new("orphans").ending_in(found.map(|found| orphans = found)));
        let is_deleted = |name: &String| {
            let mut steps = services.iter().flat_map(|entry| &entry.details);
            steps.any(|step| step.action == StepAction::Delete && step.resource.ends_with(name))
        };
        orphans.retain(|it| !it.is_kept() && !it.name.as_ref().is_some_and(is_deleted));
    }
    if survey.runs(route::NAME) {
        let preview =
            route::Planner::new(&survey.cloud, cluster, flags).preview(survey.since).await;
        let (details, error) = preview.unwrap_or_else(|error| (Vec::new(), Some(error)));
        cloud.push(Entry { details, ..Entry::new("routes") }.ending_in(error.map_or(Ok(()), Err)));
    }
    Ok(Preview { cluster_id, nodes, services, cloud, files, orphans })
}

fn report(preview: Preview, fail_on: &str, is_proposal: bool) -> Report {
    let Preview { cluster_id, mut nodes, mut services, mut cloud, files, orphans } = preview;
    // Objects with nothing to say are counted and left out.
    let (node_count, service_count) = (nodes.len(), services.len());
    [&mut nodes, &mut services, &mut cloud].into_iter().for_each(|it| it.retain(Entry::has_news));
    let entries = || nodes.iter().chain(&services).chain(&cloud).chain(&files);
    // What a manifest asks of a paused Service happens when the pause ends, and no gate sees it then.
    let steps = || entries().filter(|it| is_proposal || !it.paused).flat_map(|it| &it.details);
    let (changes, disruptive) = (steps().count(), steps().filter(|it| it.is_disruptive).count());
    let waiting = entries().map(|it| it.details.len()).sum::<usize>() - changes;
    let errors = entries().filter(|entry| entry.error.is_some()).count();
    let mut json = json!({
        "changes": changes, "disruptive": disruptive, "errors": errors,
        "nodesExamined": node_count, "servicesExamined": service_count,
        "nodes": nodes, "services": services, "cloud": cloud, "files": files, "orphans": orphans,
    });
    let tables = [
        table("INPUT", &files),
        table("NODE", &nodes),
        table("SERVICE", &services),
        table("CLOUD", &cloud),
    ];
    let tables = tables.into_iter().chain([orphan_table(&orphans)]).filter(|it| !it.is_empty());
    let mut text = String::from_iter(tables.map(|table| table + "\n"));
    if let Some(id) = cluster_id {
        text += &format!("Cluster ID: {id}\n");
        json["clusterID"] = id.into();
    }
    let (nodes, services) = (count(node_count, "Node"), count(service_count, "Service"));
    let examined = if is_proposal { services } else { format!("{nodes} and {services}") };
    text += &format!("{} for {examined}.\n", summary(changes, disruptive, errors));
    if waiting > 0 {
        text += &format!("A pause holds back {}.\n", count(waiting, "change"));
    }
    let failing = if fail_on == "changes" { changes } else { disruptive };
    Report { text, json, exit_code: exit_code(errors, failing) }
}

async fn plan_node(
    survey: &Survey,
    decider: Option<&Decider>,
    node: &Node,
    entry: &mut Entry,
) -> Result<()> {
    let all_nodes = || survey.cluster().nodes().all();
    let decision = match decider {
        Some(decider) => decider.decide(&survey.cloud, node, all_nodes, survey.since).await?,
        None => Decision::Leave,
    };
    entry.details = decision.steps(node);
    match decision {
        Decision::Delete => return Ok(()),
        Decision::Hold(why) => entry.notes.push(why),
        Decision::Unmatched if !node.is_uninitialized() => {
            entry.notes.push(no_machine(node).to_string())
        }
        _ => {}
    }
    if let Some(instances) = survey.cloud.instances().filter(|_| survey.runs(node::NAME)) {
        let observation = Observation::make(instances, survey.flags(), node, survey.since).await?;
        entry.notes.extend(observation.warning(node).map(|warning| warning.message));
        entry.details.extend(observation.steps(node)?);
    }
    Ok(())
}

async fn plan_services(survey: &Survey, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<Entry>> {
    let plan = async |service: Arc<Service>| {
        let mut entry =
            Entry { paused: ownership::is_paused(&service), ..Entry::new(service.key()) };
        let result = plan_service(survey, &service, &mut entry).await;
        entry.ending_in(result)
    };
    Ok(each("Services", survey.services(is_wanted).await?, plan).await)
}

/// Our own bookkeeping, the finalizer and the condition, is no change.
async fn plan_service(survey: &Survey, service: &Arc<Service>, entry: &mut Entry) -> Result<()> {
    let planner = survey.planner()?;
    let desired = match ownership::duty(service, &planner.cluster.classes) {
        Some(Duty::Serve) => {
            Some(planner.desired(service.clone(), planner.members(service).await?))
        }
        _ => None,
    };
    let (plan, assignment) = survey.plan(service, desired.as_ref()).await?;
    let resource = format!("Service {}", service.key());
    entry.details = plan.steps().chain(&plan.later_steps).cloned().collect();
    entry.notes.extend(plan.notices().iter().map(|notice| notice.message.clone()));
    entry.notes.extend(plan.outages().iter().map(|outage| outage.message.clone()));
    let had_address = !service.ingress().is_empty() && !assignment.is_status_foreign;
    if had_address && plan.has(|effect| effect == Effect::Acquires) {
        entry.notes.push(format!(
            "the cloud no longer shows address {}, so the Service gets another after --address-change-delay",
            status::list(service.ingress())
        ));
    }
    match plan.outcome() {
        _ if plan.has_steps() => {}
        Outcome::Ready(ingress) if plan.refusal().is_none() => {
            entry.details.extend(status::changed_ingress(service, ingress).map(|ingress| {
                Step::update(&resource, status::describe_write(service, &ingress))
                    .disruptive(status::loses_address(service, &ingress))
            }));
        }
        Outcome::Pending { why, .. } => entry.notes.push(why.clone()),
        _ => {}
    }
    if desired.is_none() {
        entry.details.push(Step::update(resource, "remove the finalizer"));
    }
    plan.refusal().map_or(Ok(()), Err)
}

fn summary(changes: usize, disruptive: usize, errors: usize) -> String {
    let mut counted = count(changes, "change");
    if disruptive > 0 {
        counted += &format!(" ({disruptive} disruptive)");
    }
    match (changes, errors) {
        (0, 0) => "No changes".to_owned(),
        (_, 0) => counted,
        _ => format!("{counted} and {}", count(errors, "error")),
    }
}

fn orphan_table(orphans: &[Orphan]) -> String {
    let mut table = Table::new(["ORPHAN (see cleanup)", "OWNER"]);
    for Orphan { resource, doubt, .. } in orphans {
        let owner = doubt.as_ref().map_or("this cluster".into(), |it| format!("uncertain: {it}"));
        table.row(Tone::Notable, [resource, &owner]);
    }
    table.render()
}

fn table(heading: &str, entries: &[Entry]) -> String {
    let mut table = Table::new([heading, "", "PLAN"]);
    for entry in entries {
        let waits = if entry.paused { "waits: " } else { "" };
        let step = |Step { description, is_disruptive, .. }: &Step| match is_disruptive {
            true => (Tone::Bad, "!", format!("{waits}{description} (disruptive)")),
            false => (Tone::Notable, "", format!("{waits}{description}")),
        };
        let pause = entry.paused.then(|| format!("it has the annotation {}", PAUSED.name()));
        let notes =
            pause.iter().chain(&entry.notes).map(|it| (Tone::Notable, "", format!("note: {it}")));
        let errors = entry.error.iter().map(|error| (Tone::Bad, "!", format!("error: {error}")));
        let lines = entry.details.iter().map(step).chain(notes).chain(errors);
        for (index, (tone, mark, line)) in lines.enumerate() {
            table.row(tone, [if index == 0 { &entry.name } else { "" }, mark, &line]);
        }
    }
    table.render()
}
