//! `cleanup` and `hand-over`: what the cloud holds for no Service.
//!
//! Both go through the controller's own planner, guards and executor. They keep no state, and can
//! be cut off and run again.
//!
//! `cleanup` first plans every deletion, and `--yes` runs no step that is not in that preview.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::liveness::{self, Life};
use super::survey::{Report, Survey, count, each};
use super::terminal::{Table, Tone, say};
use crate::cloud::address::claim::Order;
use crate::controllers::route;
use crate::controllers::service::attempt::{Attempt, History};
use crate::controllers::service::orphans::owners;
use crate::controllers::service::planner::Planner;
use crate::executor::locks::Held;
use crate::executor::{Action, Executor};
use crate::plan::step;
use crate::text::one_line;
use crate::{
    AddressMark, Cloud, Error, Goal, Orphan, Outcome, Plan, Read, Result, Selection, Service, Store,
};

/// The slowest cloud's own tools allow a deletion this long.
const DEADLINE: Duration = Duration::from_secs(15 * 60);
/// How long a preview waits for a cloud that cannot say yet what there is to do.
const PREVIEW_DEADLINE: Duration = Duration::from_secs(30);
const LONGEST_POLL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
enum State {
    Orphan,
    /// It may be another cluster's, so it goes only when it is named by itself.
    Unmarked,
    Kept,
    /// The cluster of `--cluster-id` may still run, so it goes only when it is named by itself.
    Live,
    InUse,
}

#[derive(Serialize)]
struct Item {
    #[serde(flatten)]
    orphan: Orphan,
    state: State,
    /// The Service that it was for, as far as the cloud tells.
    service: String,
    /// What shows that the cluster of `--cluster-id` may still use it.
    #[serde(skip_serializing_if = "Option::is_none")]
    life: Option<String>,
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
    /// The writes that `--yes` would make or, with it, has begun.
    steps: Vec<String>,
}

/// How a removal ended.
enum Removal {
    /// With the last of its Warnings, which say what it left and why.
    Done(Option<String>),
    /// It now takes this step, which the preview did not show.
    Unforeseen(String),
}

/// With names, only those are listed and deleted.
pub(super) async fn run(survey: &Survey<'_>, cloud: &Cloud, names: &[String]) -> Result<Inventory> {
    let (cluster_id, mut items) = (survey.cluster_id().await?, list(survey, cloud).await?);
    if !names.is_empty() {
        items = pick(items, names)?;
    }
    let is_doomed = |item: &Item| !names.is_empty() || item.state == State::Orphan;
    let is_confirmed = survey.setup.flags().boolean("yes");
    let mut held = items.iter().filter(|it| it.state == State::Live && !it.orphan.is_kept());
    if let Some(item) = held.next().filter(|_| is_confirmed && names.is_empty()) {
        return Err(
            may_be_alive(item).remedy("delete its machines first, or name one resource at a time")
        );
    }
    let order = if names.is_empty() { Order::Delete } else { Order::Release };
    let mut seen = HashSet::new();
    let doomed = items.iter().filter(|item| is_doomed(item)).map(|item| &item.orphan);
    let doomed: Vec<_> = doomed.filter(|it| it.name.is_some() && seen.insert(&it.name)).collect();
    let previews =
        each("orphans", doomed.clone(), async |it| preview(survey, cloud, it, &order).await).await;
    let mut shown = Vec::new();
    previews.iter().flatten().flatten().for_each(|step| note(&mut shown, step));

    let (mut steps, mut results) = (Vec::new(), HashMap::new());
    for (orphan, preview) in doomed.into_iter().zip(previews) {
        let result = match preview {
            Ok(_) if !is_confirmed => continue,
            Ok(_) => remove(survey, cloud, orphan, &order, &shown, &mut steps).await,
            Err(error) => Err(error),
        };
        results.insert(orphan.name.clone(), result);
    }
    if !is_confirmed {
        for item in items.iter_mut().filter(|item| is_doomed(item)) {
            let error = results.get(&item.orphan.name).and_then(|it| it.as_ref().err());
            item.result = error.map(|error| format!("cannot be deleted: {error}"));
        }
        let errors = items.iter().filter(|item| item.result.is_some()).count();
        let pending = items.iter().filter(|item| is_doomed(item)).count() - errors;
        return Ok(Inventory { cluster_id, pending, errors, items, steps: shown });
    }
    // The cloud has the last word on what went, and its listing may lag.
    let is_in = |left: &[Orphan], item: &Item| {
        let case = |it: &Orphan| (it.name.clone(), it.is_kept(), it.doubt.is_some());
        left.iter().any(|it| case(it) == case(&item.orphan))
    };
    let (mut left, mut pending, mut errors) = (find(survey, cloud).await?.0, 0, 0);
    if items.iter().any(|item| is_doomed(item) && is_in(&left, item)) {
        sleep(LONGEST_POLL).await;
        left = find(survey, cloud).await?.0;
    }
    for item in items.iter_mut().filter(|item| is_doomed(item)) {
        let why = match results.get(&item.orphan.name) {
            Some(Ok(Removal::Unforeseen(step))) => {
                pending += 1;
                item.result = Some(format!("waits, since the preview did not show: {step}"));
                continue;
            }
            Some(Ok(Removal::Done(warning))) => warning.clone(),
            Some(Err(error)) => Some(error.to_string()),
            None => None,
        };
        let is_left = is_in(&left, item);
        errors += usize::from(is_left);
        item.result = Some(match (is_left, why) {
            (false, None) => "deleted".to_owned(),
            (false, Some(note)) => format!("deleted, but {note}"),
            (true, why) => {
                format!("not deleted: {}", why.as_deref().unwrap_or("delete it by hand"))
            }
        });
    }
    Ok(Inventory { cluster_id, pending, errors, items, steps })
}

fn note(steps: &mut Vec<String>, step: &String) {
    if !steps.contains(step) {
        steps.push(step.clone());
    }
}

fn may_be_alive(item: &Item) -> Error {
    Error::invalid(format!(
        "the cluster may be alive: {}",
        item.life.as_deref().unwrap_or_default()
    ))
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
    let mut steps = Vec::new();
    for item in &mut items {
        if item.state == State::Live && item.orphan.is_kept() {
            let remedy =
                "hand it over from that cluster's own context, or delete its machines first";
            return Err(may_be_alive(item).remedy(remedy));
        } else if item.state != State::Kept {
            return Err(Error::invalid(format!("{} is not a kept address", item.orphan.resource)));
        }
        let Some((_, mark)) = item.orphan.named.clone() else { continue };
        let order = Order::HandOver(AddressMark { cluster_id: to.clone(), ..mark });
        let shown = preview(survey, cloud, &item.orphan, &order).await?;
        let removal = remove(survey, cloud, &item.orphan, &order, &shown, &mut steps).await?;
        if let Removal::Unforeseen(step) = removal {
            return Err(Error::transient(format!(
                "the cloud changed meanwhile, and would need: {step}"
            ))
            .remedy("run the command again"));
        }
        item.result = Some(format!("handed to cluster {to}"));
    }
    Ok(Inventory { cluster_id, pending: 0, errors: 0, items, steps })
}

pub(super) fn parse_cluster_id(text: &str) -> Result<String> {
    uuid::Uuid::try_parse(text.trim()).map(|id| id.to_string()).map_err(|_| {
        Error::invalid(format!("\"{text:.60}\" is not a cluster ID"))
            .remedy("give the UUID that `check` prints for that cluster")
    })
}

/// A Service exists before anything is made for it. So what the cloud showed before a direct read
/// of the Services, and what belongs to none of them, is certainly an orphan.
async fn find(survey: &Survey<'_>, cloud: &Cloud) -> Result<(Vec<Orphan>, Vec<Arc<Service>>)> {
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

async fn list(survey: &Survey<'_>, cloud: &Cloud) -> Result<Vec<Item>> {
    let (orphans, services) = find(survey, cloud).await?;
    let (context, mut life) = (&survey.context_services, None);
    if survey.is_cluster_dead() && !orphans.is_empty() {
        if cloud.load_balancers.is_some() {
            life = liveness::of_services(&survey.planner(cloud)?, &orphans, context).await?;
        }
        if life.is_none() {
            life = liveness::of_machines(cloud, &survey.cluster_id().await?, &orphans).await?;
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

fn item(survey: &Survey<'_>, orphan: Orphan, services: &[Arc<Service>]) -> Item {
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
            Some(State::Live) if names.len() > 1 => "may still be in use; name it by itself",
            Some(_) => continue,
        };
        return Err(Error::invalid(format!("{name:.200} {problem}")));
    }
    Ok(items)
}

fn route_deletion(cloud: &Cloud, orphan: &Orphan) -> Option<Plan<Action>> {
    Some(route::deletion(cloud.routes.as_ref()?, *orphan.route.clone()?))
}

/// The steps of a removal, with no write.
async fn preview(
    survey: &Survey<'_>,
    cloud: &Cloud,
    orphan: &Orphan,
    order: &Order,
) -> Result<Vec<String>> {
    if let Some(plan) = route_deletion(cloud, orphan) {
        return Ok(plan.steps().map(|step| step.description.clone()).collect());
    }
    let (planner, start) =
        (Planner { order: order.clone(), ..survey.planner(cloud)? }, Instant::now());
    loop {
        let (plan, _) = planner.plan(Goal::Discard(orphan), Instant::now(), Read::Normal).await?;
        let steps =
            Vec::from_iter(plan.steps().chain(&plan.later_steps).map(|it| it.description.clone()));
        match plan.outcome {
            Outcome::Pending { why, .. }
                if steps.is_empty() && start.elapsed() > PREVIEW_DEADLINE =>
            {
                return Err(Error::transient(why));
            }
            Outcome::Pending { .. } if steps.is_empty() => sleep(LONGEST_POLL).await,
            _ => return plan.refusals.into_iter().next().map_or(Ok(steps), Err),
        }
    }
}

/// Runs only steps that are among those `shown`, and notes them in `begun`.
async fn remove(
    survey: &Survey<'_>,
    cloud: &Cloud,
    orphan: &Orphan,
    order: &Order,
    shown: &[String],
    begun: &mut Vec<String>,
) -> Result<Removal> {
    let (start, mut warning) = (Instant::now(), None);
    survey.setup.fence.open();
    if let Some(plan) = route_deletion(cloud, orphan) {
        say(&step::describe(plan.steps()));
        plan.steps().for_each(|step| note(begun, &step.description));
        return Executor::default().execute(plan).await.map(|_| Removal::Done(None));
    }
    let (planner, executor) =
        (Planner { order: order.clone(), ..survey.planner(cloud)? }, Executor::default());
    let (mut history, mut held) = (History::default(), Held::default());
    loop {
        let goal = Goal::Discard(orphan);
        let mut attempt =
            Attempt::new(&planner, &executor, &mut history, &mut held, goal, Instant::now());
        let plan = attempt.plan(Read::Normal).await?.plan;
        if let Some(step) = plan.steps().find(|step| !shown.contains(&step.description)) {
            return Ok(Removal::Unforeseen(step.description.clone()));
        }
        plan.steps().for_each(|step| note(begun, &step.description));
        let (warned, refusal) =
            (plan.notices().iter().find(|notice| notice.is_warning), plan.refusal());
        warning = warned.map(|notice| notice.message.clone()).or(warning);
        if plan.has_steps() {
            say(&step::describe(plan.steps()));
        }
        match attempt.execute(plan).await? {
            Outcome::Pending { why, .. } if start.elapsed() > DEADLINE => {
                return Err(Error::transient(why).context(format_args!("after {DEADLINE:?}")));
            }
            Outcome::Pending { check_in, .. } => {
                sleep(check_in.max(start.elapsed() / 10).min(LONGEST_POLL)).await;
            }
            _ => return refusal.map_or(Ok(Removal::Done(warning)), Err),
        }
    }
}

impl Report for Inventory {
    fn to_text(&self) -> String {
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
        let has_run = self.items.iter().any(|item| item.result.is_some());
        let summary = match (self.errors, self.pending) {
            (0, 0) if has_run => "Done.".to_owned(),
            (0, 0) if self.items.iter().any(|item| item.state == State::Live) => {
                "The cluster may be alive, so a resource goes only when you name it by itself."
                    .to_owned()
            }
            (0, 0) => "No orphans.".to_owned(),
            (0, _) if has_run => {
                "More steps have come up. Run cleanup again to see them.".to_owned()
            }
            (0, pending) => format!("With --yes, {} would be deleted.", count(pending, "resource")),
            (errors, _) => format!("{} could not be deleted.", count(errors, "resource")),
        };
        let heading = if self.steps.is_empty() { "" } else { "Steps:\n" };
        let steps =
            String::from_iter(self.steps.iter().map(|it| format!("  {}\n", one_line(it.clone()))));
        format!("{}{heading}{steps}Cluster ID: {}\n{summary}\n", table.render(), self.cluster_id)
    }

    fn exit_code(&self) -> u8 {
        match (self.errors, self.pending) {
            (1.., _) => 1,
            (0, 1..) => 2,
            (0, 0) => 0,
        }
    }
}
