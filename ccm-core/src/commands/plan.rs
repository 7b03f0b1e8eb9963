//! `plan`: what the controllers would do now, found by their own planning code.

use std::sync::Arc;

use serde::Serialize;

use super::terminal::{Table, Tone};
use super::{Report, Survey, count, each};
use crate::cloud::load_balancers::AnyLoadBalancers;
use crate::cloud::plan::Work;
use crate::controllers::lifecycle::verdict::{HOLD_MESSAGE, Judge, Verdict};
use crate::controllers::service::duty::{self, Duty};
use crate::controllers::service::{members, status};
use crate::controllers::{lifecycle, node, route, service};
use crate::{Cloud, Instances, Node, Orphan, Outcome, Request, Result, Service};

/// The plan for one object.
#[derive(Default, Serialize)]
pub(super) struct Entry {
    pub name: String,
    pub steps: Vec<String>,
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Entry {
    fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    fn ending_in(self, result: Result<()>) -> Self {
        Self { error: result.err().map(|error| error.to_string()), ..self }
    }

    fn has_news(&self) -> bool {
        !self.steps.is_empty() || !self.notes.is_empty() || self.error.is_some()
    }
}

/// Objects with nothing to say are counted and left out.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Preview {
    changes: usize,
    errors: usize,
    nodes_examined: usize,
    services_examined: usize,
    nodes: Vec<Entry>,
    services: Vec<Entry>,
    /// Routes, and a failed search for orphans.
    cloud: Vec<Entry>,
    orphans: Vec<Orphan>,
}

pub(super) async fn run(survey: &Survey<'_>, cloud: &Cloud) -> Result<Preview> {
    let (mut preview, nodes) = (Preview::default(), survey.nodes().await?);
    let (initializes, judges) =
        (survey.runs(node::NAME, cloud), survey.runs(lifecycle::NAME, cloud));
    if let Some(instances) = cloud.instances().filter(|_| initializes || judges) {
        let judge =
            judges.then(|| Judge::new(survey.setup.flags().boolean("taint-out-of-service")));
        let plan = async |node: Arc<Node>| {
            let mut entry = Entry::new(node.name());
            let result =
                plan_node(survey, instances, judge.as_ref(), initializes, &node, &mut entry).await;
            entry.ending_in(result)
        };
        preview.nodes = each("Nodes", nodes.clone(), plan).await;
    }
    if let Some(load_balancers) =
        cloud.load_balancers.as_deref().filter(|_| survey.runs(service::NAME, cloud))
    {
        preview.services = plan_services(survey, load_balancers)
            .await?
            .into_iter()
            .map(|(_, entry)| entry)
            .collect();
        let mut owners = survey.setup.cluster().services().all();
        owners.retain(|service| service.is_load_balancer() || duty::has_finalizer(service));
        let id = survey.setup.cluster().id()?;
        let orphans = load_balancers.orphans(&owners).await.map(|mut orphans| {
            orphans.retain(|orphan| orphan.cluster_id.as_ref().is_none_or(|mark| *mark == id));
            orphans
        });
        preview.cloud.push(
            Entry::new("orphans").ending_in(orphans.map(|orphans| preview.orphans = orphans)),
        );
    }
    if survey.runs("node-route-controller", cloud) {
        let mut entry = Entry::new("routes");
        let result = route::preview(cloud, survey.setup.flags(), &nodes)
            .await
            .map(|steps| entry.steps = steps);
        preview.cloud.push(entry.ending_in(result));
    }
    (preview.nodes_examined, preview.services_examined) =
        (preview.nodes.len(), preview.services.len());
    for entries in [&mut preview.nodes, &mut preview.services, &mut preview.cloud] {
        entries.retain(Entry::has_news);
        preview.changes += entries.iter().map(|entry| entry.steps.len()).sum::<usize>();
        preview.errors += entries.iter().filter(|entry| entry.error.is_some()).count();
    }
    Ok(preview)
}

async fn plan_node(
    survey: &Survey<'_>,
    instances: &dyn Instances,
    judge: Option<&Judge>,
    initializes: bool,
    node: &Node,
    entry: &mut Entry,
) -> Result<()> {
    let verdict = match judge {
        Some(judge) => {
            judge
                .judge(instances, node, || survey.setup.cluster().nodes().all(), survey.since)
                .await?
        }
        None => Verdict::Leave,
    };
    entry.steps = verdict.steps(node);
    match verdict {
        Verdict::Delete => return Ok(()),
        Verdict::Hold => entry.notes.push(HOLD_MESSAGE.to_owned()),
        Verdict::Unmatched if !node.is_uninitialized() => {
            entry.notes.push(node::no_machine(node).to_string())
        }
        _ => {}
    }
    if initializes {
        entry
            .steps
            .extend(node::preview(instances, survey.setup.flags(), node, survey.since).await?);
    }
    Ok(())
}

/// A plan for each Service that asks something of us.
pub(super) async fn plan_services(
    survey: &Survey<'_>,
    load_balancers: &dyn AnyLoadBalancers,
) -> Result<Vec<(Arc<Service>, Entry)>> {
    let cluster = survey.setup.cluster();
    tokio::try_join!(cluster.services().synced(), cluster.nodes().synced())?;
    let mut services = cluster.services().all();
    services.retain(|service| duty::of(service, &cluster.classes) != Duty::Nothing);
    let plan = async |service: Arc<Service>| {
        let mut entry = Entry::new(service.key());
        let result = plan_service(survey, load_balancers, &service, &mut entry).await;
        (service, entry.ending_in(result))
    };
    Ok(each("Services", services, plan).await)
}

/// Our own bookkeeping, the finalizer and the condition, is no change.
async fn plan_service(
    survey: &Survey<'_>,
    load_balancers: &dyn AnyLoadBalancers,
    service: &Service,
    entry: &mut Entry,
) -> Result<()> {
    let (cluster, since) = (survey.setup.cluster(), survey.since);
    let (cluster_id, marks_existing) =
        (&cluster.id()?, survey.setup.flags().boolean("mark-existing"));
    let is_leaving = duty::of(service, &cluster.classes) == Duty::CleanUp;
    let plan = if is_leaving {
        load_balancers
            .plan_delete(&Request { service, members: &[], since, cluster_id, marks_existing })
            .await?
    } else {
        let members = members::choose(load_balancers, service, || cluster.nodes().all())?;
        load_balancers
            .plan_ensure(&Request { service, members: &members, since, cluster_id, marks_existing })
            .await?
    };
    entry.steps = plan.summary.steps.into_iter().map(|step| step.description).collect();
    entry.notes.extend(plan.summary.notices.into_iter().map(|notice| notice.message));
    match plan.work {
        Work::Settled(Outcome::Ready(ingress)) if plan.summary.refusal.is_none() => {
            let changed = status::changed_ingress(service, &ingress);
            entry.steps.extend(
                changed.map(|ingress| format!("write the status: {}", status::list(&ingress))),
            );
        }
        Work::Settled(Outcome::Pending { why, .. }) => entry.notes.push(why),
        _ => {}
    }
    if is_leaving {
        entry.steps.push("remove the finalizer".to_owned());
    }
    plan.summary.refusal.map_or(Ok(()), Err)
}

impl Report for Preview {
    fn to_text(&self) -> String {
        let mut orphans = Table::new(["ORPHAN (never deleted)", "OWNER"]);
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
        let verdict = match (self.changes, self.errors) {
            (0, 0) => "No changes".to_owned(),
            (changes, 0) => count(changes, "change"),
            (changes, errors) => {
                format!("{} and {}", count(changes, "change"), count(errors, "error"))
            }
        };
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
        format!("{tables}{verdict} for {examined}.\n")
    }

    fn exit_code(&self) -> u8 {
        match (self.errors, self.changes) {
            (1.., _) => 1,
            (0, 1..) => 2,
            (0, 0) => 0,
        }
    }
}

fn table(heading: &str, entries: &[Entry]) -> String {
    let mut table = Table::new([heading, "PLAN"]);
    for entry in entries {
        let notes = entry.notes.iter().map(|note| format!("note: {note}"));
        let lines = entry
            .steps
            .iter()
            .cloned()
            .chain(notes)
            .chain(entry.error.iter().map(|error| format!("error: {error}")));
        let tone = if entry.error.is_some() { Tone::Bad } else { Tone::Notable };
        for (index, line) in lines.enumerate() {
            table.row(tone, [if index == 0 { &entry.name } else { "" }, &line]);
        }
    }
    table.render()
}
