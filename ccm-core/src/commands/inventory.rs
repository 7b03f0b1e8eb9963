//! What the cloud holds for no Service of one cluster, and the state that each such thing is in.

use std::collections::HashSet;
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;

use super::liveness;
use super::survey::{Report, Survey};
use super::terminal::{Table, Tone, or_dash};
use crate::controllers::route;
use crate::controllers::service::orphans::owners;
use crate::text::one_line;
use crate::{Error, Orphan, Result, Selection, Service, Store};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum State {
    Orphan,
    /// It may be another cluster's, so it goes only when it is named by itself.
    Unmarked,
    Kept,
    /// The cluster of `--cluster-id` may still run, so it goes only when it is named by itself.
    Live,
    InUse,
}

#[derive(Clone, Serialize)]
pub(super) struct Item {
    #[serde(flatten)]
    pub orphan: Orphan,
    pub state: State,
    /// The Service that it was for, as far as the cloud tells.
    pub service: String,
    /// What shows that the cluster of `--cluster-id` may still use it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub life: Option<String>,
    /// What this run did about it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Inventory {
    #[serde(rename = "clusterID")]
    pub cluster_id: String,
    /// What `--yes` would delete.
    pub pending: usize,
    pub errors: usize,
    pub items: Vec<Item>,
    /// The writes that `--yes` would make or, with it, has begun.
    pub steps: Vec<String>,
}

/// A Service exists before anything is made for it. So what the cloud showed before a direct read
/// of the Services, and what belongs to none of them, is certainly an orphan.
pub(super) async fn find(survey: &Survey) -> Result<(Vec<Orphan>, Vec<Arc<Service>>)> {
    let (cluster, mut orphans) = (survey.cluster(), Vec::new());
    let mut services = owners(cluster.services().all());
    if let Ok(planner) = survey.planner() {
        orphans = planner.orphans(&services).await?;
        if !survey.flags().is_given("cluster-id") && !orphans.is_empty() {
            let fresh = Store::<Service>::new(cluster.kube(), Selection::all());
            fresh.synced().await?;
            services = owners(fresh.all());
            let earlier: HashSet<_> = orphans.into_iter().map(|orphan| orphan.resource).collect();
            orphans = planner.orphans(&services).await?;
            orphans.retain(|orphan| earlier.contains(&orphan.resource));
        }
    }
    orphans.extend(route::Planner::new(&survey.cloud, cluster, survey.flags()).orphans().await?);
    Ok((orphans, services))
}

pub(super) async fn list(survey: &Survey) -> Result<Vec<Item>> {
    let (orphans, services) = find(survey).await?;
    let context = survey.context.as_ref().map(|it| (owners(it.services().all()), it.nodes().all()));
    let ((context, nodes), mut served, mut machine) = (context.unwrap_or_default(), None, None);
    if survey.flags().is_given("cluster-id") && !orphans.is_empty() {
        served = liveness::of_services(survey, &orphans, &context).await?;
        if served.is_none() {
            let id = survey.cluster().read_id().await?;
            machine = liveness::of_machines(&survey.cloud, &id, &orphans, &nodes).await?;
        }
    }
    let mut items = Vec::from_iter(orphans.into_iter().map(|it| item(survey, it, &services)));
    for item in items.iter_mut().filter(|item| item.state != State::Unmarked) {
        item.life = match survey.names.user(&item.orphan, &context) {
            Some(user) => Some(format!("the context has Service {}", user.key())),
            // If the context is that cluster, none of its Services uses this address.
            None if item.state == State::Kept => machine.clone(),
            None => served.clone().or(machine.clone()),
        };
        if item.life.is_some() {
            item.state = State::Live;
        }
    }
    // An address goes after the load balancers that are on it.
    items.sort_by_key(|item| (item.state, item.orphan.named.is_some()));
    Ok(items)
}

pub(super) fn item(survey: &Survey, orphan: Orphan, services: &[Arc<Service>]) -> Item {
    let user = survey.names.user(&orphan, services).map(Service::key);
    let state = match user {
        Some(_) => State::InUse,
        None if orphan.is_kept() => State::Kept,
        None if orphan.doubt.is_some() => State::Unmarked,
        None => State::Orphan,
    };
    let service = crate::excerpt(user.as_ref().unwrap_or(&orphan.service));
    Item { state, service, life: None, result: None, orphan }
}

/// The items that the operator means by a name or an address. It fails if a name has two addresses.
pub(super) fn called<'a>(items: &'a [Item], name: &str) -> Result<Vec<&'a Item>> {
    let has_key = |it: &&Item| it.orphan.named.as_ref().is_some_and(|(_, mark)| mark.key() == name);
    if let [_, _, ..] = &Vec::from_iter(items.iter().filter(has_key))[..] {
        let addresses = items.iter().filter(has_key).filter_map(|it| it.orphan.name.as_ref());
        let problem = format!("{name} is the name of {}", crate::first_few(addresses));
        return Err(Error::invalid(problem).remedy("give the address in place of the name"));
    }
    Ok(items.iter().filter(|item| item.orphan.is_called(name)).collect())
}

impl Item {
    pub fn may_be_alive(&self) -> Error {
        let life = self.life.as_deref().unwrap_or_default();
        Error::invalid(format!("the cluster may be alive: {life}"))
    }
}

pub(super) fn list_steps(steps: &[String]) -> String {
    let heading = if steps.is_empty() { "" } else { "Steps:\n" };
    let lines = steps.iter().map(|it| format!("  {}\n", one_line(it.clone())));
    heading.to_owned() + &String::from_iter(lines)
}

impl Inventory {
    /// A run that writes has printed its steps already, so the text has only those of a preview.
    pub fn report(&self, is_preview: bool, summary: &str, exit_code: u8) -> Report {
        let mut table = Table::new(["STATE", "NAME", "SERVICE", "RESOURCE"]);
        for Item { orphan, state, service, life, result } in &self.items {
            let (tone, word) = match state {
                State::Orphan => (Tone::Notable, "orphan"),
                State::Unmarked => (Tone::Plain, "unmarked"),
                State::Kept => (Tone::Good, "kept"),
                State::Live => (Tone::Plain, "live"),
                State::InUse => (Tone::Good, "in use"),
            };
            let note = result.as_ref().or(life.as_ref()).or(orphan.doubt.as_ref());
            let resource =
                orphan.resource.clone() + &note.map_or(String::new(), |it| format!(": {it}"));
            let name = orphan.name.as_deref().unwrap_or("-");
            table.row(tone, [word, name, or_dash(service), &resource]);
        }
        let (table, steps) =
            (table.render(), list_steps(if is_preview { &self.steps } else { &[] }));
        let text = format!("{table}{steps}Cluster ID: {}\n{summary}\n", self.cluster_id);
        Report { text, json: json!(self), exit_code }
    }
}
