//! `cleanup` and `hand-over`: what the cloud holds for no Service.
//!
//! Either plans the deletion of the Service that a resource was left by, so every rule that guards
//! a Service's deletion guards these too. They keep no state, and can be cut off and run again.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::survey::{Report, Survey, count};
use super::terminal::{Table, Tone, say};
use crate::cloud::address::Purpose;
use crate::cloud::step;
use crate::controllers::route;
use crate::controllers::service::orphans::owners;
use crate::controllers::service::round::Round;
use crate::{Cloud, Error, Orphan, Outcome, Result, Selection, Service, ServiceHandle, Store};

/// The slowest cloud's own tools allow a deletion this long.
const DEADLINE: Duration = Duration::from_secs(15 * 60);
const LONGEST_POLL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
enum State {
    Orphan,
    /// It may be another cluster's, so it goes only when it is named by itself.
    Unmarked,
    Kept,
    InUse,
}

#[derive(Serialize)]
struct Item {
    #[serde(flatten)]
    orphan: Orphan,
    state: State,
    /// The Service that it was for, as far as the cloud tells.
    service: String,
    /// What this run did about it.
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Inventory {
    #[serde(rename = "clusterID")]
    cluster_id: String,
    /// What `--yes` would delete.
    pending: usize,
    errors: usize,
    items: Vec<Item>,
}

/// With names, only those are listed and deleted.
pub(super) async fn run(survey: &Survey<'_>, cloud: &Cloud, names: &[String]) -> Result<Inventory> {
    let (cluster_id, mut items) = (survey.cluster_id().await?, list(survey, cloud).await?);
    if !names.is_empty() {
        items = pick(items, names)?;
    }
    let is_doomed = |item: &Item| !names.is_empty() || item.state == State::Orphan;
    if !survey.setup.flags().boolean("yes") {
        let pending = items.iter().filter(|item| is_doomed(item)).count();
        return Ok(Inventory { cluster_id, pending, errors: 0, items });
    }
    let purpose = if names.is_empty() { Purpose::Orphan } else { Purpose::Release };
    let (mut done, mut failures) = (HashSet::new(), Vec::new());
    for Item { orphan, .. } in items.iter().filter(|item| is_doomed(item)) {
        if orphan.name.is_some() && done.insert(&orphan.name) {
            let why = remove(survey, cloud, orphan, purpose.clone()).await;
            failures.extend(
                why.unwrap_or_else(|it| Some(it.to_string())).map(|it| (orphan.name.clone(), it)),
            );
        }
    }
    // The cloud has the last word on what went, and its listing may lag.
    let is_in = |left: &[Item], item: &Item| {
        left.iter().any(|it| (&it.orphan.name, it.state) == (&item.orphan.name, item.state))
    };
    let (mut left, mut errors) = (list(survey, cloud).await?, 0);
    if items.iter().any(|item| is_doomed(item) && is_in(&left, item)) {
        sleep(LONGEST_POLL).await;
        left = list(survey, cloud).await?;
    }
    for item in items.iter_mut().filter(|item| is_doomed(item)) {
        let why = failures.iter().find(|(name, _)| *name == item.orphan.name).map(|(_, why)| why);
        let is_left = is_in(&left, item);
        errors += usize::from(is_left);
        item.result = Some(match (is_left, why) {
            (false, None) => "deleted".to_owned(),
            (false, Some(note)) => format!("deleted, but {note}"),
            (true, why) => {
                format!("not deleted: {}", why.map_or("delete it by hand", String::as_str))
            }
        });
    }
    Ok(Inventory { cluster_id, pending: 0, errors, items })
}

/// Gives a kept address that no Service uses to the cluster with the ID `to`.
pub(super) async fn hand_over(
    survey: &Survey<'_>,
    cloud: &Cloud,
    name: String,
    to: &str,
) -> Result<Inventory> {
    let (cluster_id, to) = (survey.cluster_id().await?, parse_cluster_id(to)?);
    if to == cluster_id {
        return Err(Error::invalid(format!("{to} is this cluster's own ID")));
    }
    let mut items = pick(list(survey, cloud).await?, &[name])?;
    for item in &mut items {
        if item.state != State::Kept {
            return Err(Error::invalid(format!("{} is not a kept address", item.orphan.resource)));
        }
        remove(survey, cloud, &item.orphan, Purpose::HandOver(to.clone())).await?;
        item.result = Some(format!("handed to cluster {to}"));
    }
    Ok(Inventory { cluster_id, pending: 0, errors: 0, items })
}

pub(super) fn parse_cluster_id(text: &str) -> Result<String> {
    uuid::Uuid::try_parse(text.trim()).map(|id| id.to_string()).map_err(|_| {
        Error::invalid(format!("\"{text:.60}\" is not a cluster ID"))
            .remedy("give the UUID that `check` prints for that cluster")
    })
}

fn round<'a>(survey: &'a Survey<'_>, cloud: &'a Cloud) -> Result<Round<'a>> {
    Round::new(cloud, survey.setup.cluster(), survey.setup.flags(), Instant::now())
}

/// A Service exists before anything is made for it. So what the cloud showed before a direct read
/// of the Services, and what belongs to none of them, is certainly an orphan.
async fn list(survey: &Survey<'_>, cloud: &Cloud) -> Result<Vec<Item>> {
    let cluster = survey.setup.cluster();
    let mut services = owners(cluster.services().all());
    let mut orphans = match cloud.load_balancers {
        Some(_) => round(survey, cloud)?.orphans(&services).await?,
        None => Vec::new(),
    };
    if !survey.is_cluster_dead() && !orphans.is_empty() {
        let fresh = Store::<Service>::new(cluster.kube(), Selection::all());
        fresh.synced().await?;
        services = owners(fresh.all());
        let earlier: HashSet<_> = orphans.into_iter().map(|orphan| orphan.resource).collect();
        orphans = round(survey, cloud)?.orphans(&services).await?;
        orphans.retain(|orphan| earlier.contains(&orphan.resource));
    }
    orphans.extend(route::orphans(cloud, cluster, survey.setup.flags()).await?);
    let mut items: Vec<_> = orphans.into_iter().map(|orphan| item(orphan, &services)).collect();
    // An address goes after the load balancers that are on it.
    items.sort_by_key(|item| (item.state, item.orphan.named.is_some()));
    Ok(items)
}

fn item(orphan: Orphan, services: &[Arc<Service>]) -> Item {
    let (state, service) = match orphan.user(services) {
        Some(user) => (State::InUse, user),
        None if orphan.is_kept() => (State::Kept, &*orphan.owner),
        None if orphan.doubt.is_some() => (State::Unmarked, &*orphan.owner),
        None => (State::Orphan, &*orphan.owner),
    };
    Item { state, service: crate::excerpt(&service.key()), result: None, orphan }
}

fn pick(mut items: Vec<Item>, names: &[String]) -> Result<Vec<Item>> {
    items.retain(|item| item.orphan.name.as_ref().is_some_and(|name| names.contains(name)));
    for name in names {
        let states =
            || items.iter().filter(|it| it.orphan.name.as_ref() == Some(name)).map(|it| it.state);
        let problem = match states().max() {
            None => "is neither an orphan nor a kept address; `cleanup` lists the names",
            Some(State::InUse) => "is in use; delete its Services first",
            Some(State::Unmarked) if names.len() > 1 => {
                "may be another cluster's; name it by itself"
            }
            Some(_) => continue,
        };
        return Err(Error::invalid(format!("{name:.200} {problem}")));
    }
    Ok(items)
}

/// Returns the Warnings of the deletion, which say what it left and why.
async fn remove(
    survey: &Survey<'_>,
    cloud: &Cloud,
    orphan: &Orphan,
    purpose: Purpose,
) -> Result<Option<String>> {
    let mut handle = ServiceHandle { service: Service::clone(&orphan.owner), store: None };
    let (start, mut warning) = (Instant::now(), None);
    survey.setup.fence.open();
    if let Some((route, routes)) = orphan.route.as_ref().zip(cloud.routes()) {
        say(&format!("delete the {}", orphan.resource));
        return routes.delete(route).await.map(|()| None);
    }
    loop {
        let round = Round { purpose: purpose.clone(), ..round(survey, cloud)? };
        let plan = round.plan(&handle.service, None).await?;
        let warned = plan.notices().iter().find(|notice| notice.is_warning);
        warning = warned.map(|notice| notice.message.clone()).or(warning);
        if !plan.steps().is_empty() {
            say(&step::describe(plan.steps()));
        }
        match round.apply(&mut handle, plan).await? {
            Outcome::Pending { why, .. } | Outcome::Busy { why, .. }
                if start.elapsed() > DEADLINE =>
            {
                return Err(Error::transient(why).context(format_args!("after {DEADLINE:?}")));
            }
            Outcome::Pending { check_in, .. } | Outcome::Busy { check_in, .. } => {
                sleep(check_in.max(start.elapsed() / 10).min(LONGEST_POLL)).await;
            }
            _ => return Ok(warning),
        }
    }
}

impl Report for Inventory {
    fn to_text(&self) -> String {
        let mut table = Table::new(["STATE", "NAME", "SERVICE", "RESOURCE"]);
        for Item { orphan, state, service, result } in &self.items {
            let (tone, word) = match state {
                State::Orphan => (Tone::Notable, "orphan"),
                State::Unmarked => (Tone::Plain, "unmarked"),
                State::Kept => (Tone::Good, "kept"),
                State::InUse => (Tone::Good, "in use"),
            };
            let note = result.as_ref().or(orphan.doubt.as_ref());
            let resource = format!(
                "{}{}",
                orphan.resource,
                note.map(|it| format!(": {it}")).unwrap_or_default()
            );
            let service = if service.is_empty() { "-" } else { service };
            table.row(tone, [word, orphan.name.as_deref().unwrap_or("-"), service, &resource]);
        }
        let summary = match (self.errors, self.pending) {
            (0, 0) if self.items.iter().any(|item| item.result.is_some()) => "Done.".to_owned(),
            (0, 0) => "No orphans.".to_owned(),
            (0, pending) => format!("With --yes, {} would be deleted.", count(pending, "resource")),
            (errors, _) => format!("{} could not be deleted.", count(errors, "resource")),
        };
        format!("{}Cluster ID: {}\n{summary}\n", table.render(), self.cluster_id)
    }

    fn exit_code(&self) -> u8 {
        match (self.errors, self.pending) {
            (1.., _) => 1,
            (0, 1..) => 2,
            (0, 0) => 0,
        }
    }
}
