//! What the cloud holds for no Service of one cluster, and the state that each such thing is in.

use std::collections::HashSet;
use std::sync::Arc;

use serde::Serialize;

use super::liveness::{self, Life};
use super::survey::Survey;
use super::terminal::{Table, Tone};
use crate::controllers::route;
use crate::controllers::service::orphans::owners;
use crate::text::one_line;
use crate::{Cloud, Error, Orphan, Result, Selection, Service, Store};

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
pub(super) async fn find(
    survey: &Survey<'_>,
    cloud: &Cloud,
) -> Result<(Vec<Orphan>, Vec<Arc<Service>>)> {
    let cluster = survey.setup.cluster();
    let mut services = owners(cluster.services().all());
    let mut orphans = match cloud.load_balancers {
        Some(_) => survey.planner(cloud)?.orphans(&services).await?,
        None => Vec::new(),
    };
    if !survey.is_cluster_dead() && !orphans.is_empty() {
        let fresh = Store::<Service>::new(cluster.kube(), Selection::all());
        fresh.synced().await?;
        services = owners(fresh.all());
        let earlier: HashSet<_> = orphans.into_iter().map(|orphan| orphan.resource).collect();
        orphans = survey.planner(cloud)?.orphans(&services).await?;
        orphans.retain(|orphan| earlier.contains(&orphan.resource));
    }
    orphans.extend(route::orphans(cloud, cluster, survey.setup.flags()).await?);
    Ok((orphans, services))
}

pub(super) async fn list(survey: &Survey<'_>, cloud: &Cloud) -> Result<Vec<Item>> {
    let (orphans, services) = find(survey, cloud).await?;
    let (context, mut life) = (&survey.context.services, None);
    if survey.is_cluster_dead() && !orphans.is_empty() {
        if cloud.load_balancers.is_some() {
            life = liveness::of_services(&survey.planner(cloud)?, &orphans, context).await?;
        }
        if life.is_none() {
            let id = survey.cluster_id().await?;
            life = liveness::of_machines(cloud, &id, &orphans, &survey.context.nodes).await?;
        }
    }
    let mut items: Vec<_> =
        orphans.into_iter().map(|orphan| item(survey, orphan, &services)).collect();
    for item in items.iter_mut().filter(|item| item.state != State::Unmarked) {
        item.life = match (survey.names.user(&item.orphan, context), &life) {
            (Some(user), _) => Some(format!("the context has Service {}", user.key())),
            // The context is that cluster, and none of its Services uses this address.
            (None, Some(Life::Service(_))) if item.state == State::Kept => None,
            (None, life) => life.as_ref().map(Life::to_string),
        };
        if item.life.is_some() {
            item.state = State::Live;
        }
    }
    // An address goes after the load balancers that are on it.
    items.sort_by_key(|item| (item.state, item.orphan.named.is_some()));
    Ok(items)
}

pub(super) fn item(survey: &Survey<'_>, orphan: Orphan, services: &[Arc<Service>]) -> Item {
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
    pub fn render(&self, steps: &[String], summary: &str) -> String {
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
            let resource = format!(
                "{}{}",
                orphan.resource,
                note.map(|it| format!(": {it}")).unwrap_or_default()
            );
            let service = if service.is_empty() { "-" } else { service };
            table.row(tone, [word, orphan.name.as_deref().unwrap_or("-"), service, &resource]);
        }
        let (table, steps) = (table.render(), list_steps(steps));
        format!("{table}{steps}Cluster ID: {}\n{summary}\n", self.cluster_id)
    }
}
