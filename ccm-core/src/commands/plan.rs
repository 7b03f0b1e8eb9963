//! `plan`: what the controllers would do now, found by their own planning code.

use std::sync::Arc;

use serde::Serialize;

use super::survey::{Report, Survey, count, each};
use super::terminal::{Table, Tone};
use crate::controllers::lifecycle::decision::{Decider, Decision};
use crate::controllers::node::observation::{Observation, no_machine};
use crate::controllers::service::orphans::owners;
use crate::controllers::service::ownership::{self, Duty, PAUSED};
use crate::controllers::service::planner::Planner;
use crate::controllers::service::status;
use crate::controllers::{lifecycle, node, route, service};
use crate::{Cloud, Effect, Goal, Node, Orphan, Outcome, Read, Result, Service, Step, StepAction};

/// The plan for one object.
#[derive(Default, Serialize)]
pub(super) struct Entry {
    pub name: String,
    /// The descriptions of `details`.
    steps: Vec<String>,
    details: Vec<Step>,
    pub notes: Vec<String>,
    /// The notes that would be Warning events.
    #[serde(skip)]
    pub warnings: Vec<String>,
    /// Whether its steps wait for the end of a pause, and so are not counted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    paused: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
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

/// Objects with nothing to say are counted and left out.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Preview {
    #[serde(rename = "clusterID", skip_serializing_if = "Option::is_none")]
    cluster_id: Option<String>,
    changes: usize,
    disruptive: usize,
    errors: usize,
    nodes_examined: usize,
    services_examined: usize,
    nodes: Vec<Entry>,
    services: Vec<Entry>,
    /// Routes, and a failed search for orphans.
    cloud: Vec<Entry>,
    orphans: Vec<Orphan>,
    #[serde(skip)]
    fails_on_any_change: bool,
}

pub(super) async fn run(survey: &Survey<'_>, cloud: &Cloud) -> Result<Preview> {
    let (mut preview, nodes) = (Preview::default(), survey.nodes().await?);
    let (cluster, flags) = (survey.setup.cluster(), survey.setup.flags());
    preview.fails_on_any_change = flags.text("fail-on") == "changes";
    let decider = survey.runs(lifecycle::NAME, cloud).then(|| lifecycle::decider(flags));
    if decider.is_some() || survey.runs(node::NAME, cloud) {
        let plan = async |node: Arc<Node>| {
            let mut entry = Entry::new(node.name());
            let result = plan_node(survey, cloud, decider.as_ref(), &node, &mut entry).await;
            entry.ending_in(result)
        };
        preview.nodes = each("Nodes", nodes, plan).await;
    }
    if survey.runs(service::NAME, cloud) {
        preview.cluster_id = Some(survey.cluster_id().await?);
        let plans = plan_services(survey, cloud).await?;
        preview.services = plans.into_iter().map(|(_, entry)| entry).collect();
        let planner = survey.planner(cloud)?;
        let steps = || preview.services.iter().flat_map(|entry| &entry.details);
        let is_deleted = |name: &String| {
            steps().any(|step| step.action == StepAction::Delete && step.resource.ends_with(name))
        };
        let orphans =
            planner.orphans(&owners(cluster.services().all())).await.map(|mut orphans| {
                orphans.retain(|it| !it.is_kept() && !it.name.as_ref().is_some_and(is_deleted));
                orphans
            });
        let result = orphans.map(|orphans| preview.orphans = orphans);
        preview.cloud.push(Entry::new("orphans").ending_in(result));
    }
    if survey.runs(route::NAME, cloud) {
        let mut entry = Entry::new("routes");
        let steps = route::preview(cloud, cluster, flags, survey.since).await;
        let result = steps.and_then(|(steps, obstacle)| {
            entry.details = steps;
            obstacle.map_or(Ok(()), Err)
        });
        preview.cloud.push(entry.ending_in(result));
    }
    (preview.nodes_examined, preview.services_examined) =
        (preview.nodes.len(), preview.services.len());
    for entries in [&mut preview.nodes, &mut preview.services, &mut preview.cloud] {
        entries.retain(Entry::has_news);
        let steps = || entries.iter().filter(|it| !it.paused).flat_map(|entry| &entry.details);
        preview.changes += steps().count();
        preview.disruptive += steps().filter(|step| step.is_disruptive).count();
        preview.errors += entries.iter().filter(|entry| entry.error.is_some()).count();
    }
    Ok(preview)
}

async fn plan_node(
    survey: &Survey<'_>,
    cloud: &Cloud,
    decider: Option<&Decider>,
    node: &Node,
    entry: &mut Entry,
) -> Result<()> {
    let all_nodes = || survey.setup.cluster().nodes().all();
    let decision = match decider {
        Some(decider) => decider.decide(cloud, node, all_nodes, survey.since).await?,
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
    if let Some(instances) = cloud.instances().filter(|_| survey.runs(node::NAME, cloud)) {
        let observation =
            Observation::make(instances, survey.setup.flags(), node, survey.since).await?;
        entry.notes.extend(observation.warning(node).map(|warning| warning.message));
        entry.details.extend(observation.steps(node)?);
    }
    Ok(())
}

/// A plan for each Service that asks something of us.
pub(super) async fn plan_services(
    survey: &Survey<'_>,
    cloud: &Cloud,
) -> Result<Vec<(Arc<Service>, Entry)>> {
    let cluster = survey.setup.cluster();
    tokio::try_join!(cluster.services().synced(), cluster.nodes().synced())?;
    let planner = survey.planner(cloud)?;
    let with_duty =
        |service: Arc<Service>| Some((ownership::duty(&service, &cluster.classes)?, service));
    let services = cluster.services().all().into_iter().filter_map(with_duty).collect();
    let plan = async |(duty, service): (Duty, Arc<Service>)| {
        let mut entry =
            Entry { paused: ownership::is_paused(&service), ..Entry::new(service.key()) };
        let result = plan_service(survey, &planner, &service, duty, &mut entry).await;
        (service, entry.ending_in(result))
    };
    Ok(each("Services", services, plan).await)
}

/// Our own bookkeeping, the finalizer and the condition, is no change.
async fn plan_service(
    survey: &Survey<'_>,
    planner: &Planner<'_>,
    service: &Arc<Service>,
    duty: Duty,
    entry: &mut Entry,
) -> Result<()> {
    let desired = match duty {
        Duty::Serve => Some(planner.desired(service.clone(), planner.members(service).await?)),
        Duty::Delete | Duty::DeleteDeparted => None,
    };
    let goal = desired.as_ref().map_or(Goal::Delete(service), Goal::Serve);
    let read = if status::is_served(service) { Read::Routine } else { Read::Normal };
    let (plan, assignment) = planner.plan(goal, survey.since, read).await?;
    if plan.has_steps() || duty != Duty::Serve {
        planner.cloud.before_write(planner.cluster).await?;
    }
    let resource = format!("Service {}", service.key());
    entry.details = plan.steps().cloned().collect();
    entry.notes.extend(plan.notices().iter().map(|notice| notice.message.clone()));
    let warnings = plan.notices().iter().filter(|notice| notice.is_warning);
    entry.warnings.extend(warnings.map(|notice| notice.message.clone()));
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
                Step::update(&resource, format!("write the status: {}", status::list(&ingress)))
                    .disruptive(status::loses_address(service, &ingress))
            }));
        }
        Outcome::Pending { why, .. } => entry.notes.push(why.clone()),
        _ => {}
    }
    if duty != Duty::Serve {
        entry.details.push(Step::update(resource, "remove the finalizer"));
    }
    plan.refusal().map_or(Ok(()), Err)
}

impl Report for Preview {
    fn to_text(&self) -> String {
        let mut orphans = Table::new(["ORPHAN (see cleanup)", "OWNER"]);
        for Orphan { resource, doubt, .. } in &self.orphans {
            let owner = doubt
                .as_ref()
                .map_or_else(|| "this cluster".to_owned(), |doubt| format!("uncertain: {doubt}"));
            orphans.row(Tone::Notable, [resource, &owner]);
        }
        let tables = [
            table("NODE", &self.nodes),
            table("SERVICE", &self.services),
            table("CLOUD", &self.cloud),
            orphans.render(),
        ];
        let mut changes = count(self.changes, "change");
        if self.disruptive > 0 {
            changes += &format!(" ({} disruptive)", self.disruptive);
        }
        let summary = match (self.changes, self.errors) {
            (0, 0) => "No changes".to_owned(),
            (_, 0) => changes,
            (_, errors) => format!("{changes} and {}", count(errors, "error")),
        };
        let id =
            self.cluster_id.as_ref().map(|id| format!("Cluster ID: {id}\n")).unwrap_or_default();
        let examined = format!(
            "{} and {}",
            count(self.nodes_examined, "Node"),
            count(self.services_examined, "Service")
        );
        let tables: String = tables
            .into_iter()
            .filter(|table| !table.is_empty())
            .map(|table| table + "\n")
            .collect();
        format!("{tables}{id}{summary} for {examined}.\n")
    }

    fn exit_code(&self) -> u8 {
        let failing = if self.fails_on_any_change { self.changes } else { self.disruptive };
        match (self.errors, failing) {
            (1.., _) => 1,
            (0, 1..) => 2,
            (0, 0) => 0,
        }
    }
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
