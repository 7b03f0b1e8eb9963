//! The service controller: gives each LoadBalancer Service its load balancer.
//!
//! This file turns events into requests. Ensuring, following the Nodes and deleting all go through
//! the Service's one queue key, so they never overlap and each starts from the newest Service.

pub(crate) mod attempt;
mod damper;
pub(crate) mod defaults;
mod fingerprint;
pub(crate) mod gate;
mod limits;
pub(crate) mod lint;
pub(crate) mod members;
mod memory;
pub(crate) mod names;
pub(crate) mod orphans;
pub(crate) mod outage;
pub(crate) mod ownership;
pub(crate) mod planner;
mod reconcile;
mod record;
mod report;
pub(crate) mod status;
mod worker;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::{OptionFuture, join, join3, join4};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, timeout_at};

use self::fingerprint::Fingerprint;
use self::ownership::Duty;
use self::worker::Worker;
use super::runner::Runner;
use super::{Context, Controller, trouble};
use crate::cluster::endpoints::moved_services;
use crate::cluster::pods::Pod;
use crate::cluster::trigger::Trigger;
use crate::queue::Priority;
use crate::{Change, Cloud, Cluster, Locked, Node, Permission, Result, Service};

pub(crate) const NAME: &str = "service-lb-controller";

pub(super) fn controller() -> Controller {
    let permissions = [
        Permission::new(&["list", "watch"], "", "services"),
        Permission::new(&["patch"], "", "services/status"),
        Permission::new(&["list", "watch"], "", "nodes"),
    ];
    let applies = |cloud: &Cloud, _: &_| cloud.load_balancers.is_some();
    Controller { applies, event_source: "service-controller", ..Controller::new(NAME, run) }
        .with_alias("service")
        .with_client_name("service-controller")
        .with_permissions(&permissions)
}

async fn run(context: Context) -> Result<()> {
    let Some(uses_members) = context.until_stopped(prepare(&context)).await else { return Ok(()) };
    let cluster = context.cluster();
    trouble::measure_services(&context);
    let members = if uses_members { most_members(&context) } else { 0 };
    let runner = Runner::named(&context, "service", limits::limits(context.flags(), members));
    let worker = Arc::new(Worker::new(context.clone(), runner.queue.clone()));
    let services = cluster.follow_services(|trigger| handle_trigger(&worker, trigger));
    let members = uses_members.then(|| {
        let Cluster { endpoints, pods, .. } = cluster;
        let slices = endpoints.slices.changes_once_started();
        let slices = follow_local(&worker, slices, |it| moved_services(it).collect());
        let pods = pods.store.changes_once_started();
        let pods = follow_local(&worker, pods, |it| services_of_moved_pod(cluster, it));
        join3(follow_nodes(&worker), slices, pods)
    });
    let has_gate = context.flags().boolean("readiness-gate");
    let gate = OptionFuture::from(has_gate.then(|| worker.gates.run(&context, uses_members)));
    let orphans = orphans::count_periodically(&context, &worker.names);
    runner.run(worker.clone(), join4(services, OptionFuture::from(members), gate, orphans)).await;
    Ok(())
}

/// Waits for all that a reconcile needs, and returns whether the load balancers have members.
async fn prepare(context: &Context) -> bool {
    context.wait_for_capability("load balancers", |cloud| cloud.load_balancers.is_some()).await;
    let (cluster, cloud) = (context.cluster(), context.cloud());
    let uses_members = cloud.load_balancers.as_ref().is_some_and(|it| it.traits().uses_members);
    // An empty cache of Nodes would empty every load balancer.
    let nodes = OptionFuture::from(uses_members.then(|| cluster.nodes().ready()));
    join(cluster.services().ready(), nodes).await;
    uses_members
}

fn handle_trigger(worker: &Worker, trigger: Trigger<Service>) {
    match trigger {
        Trigger::Changed(change) => handle_change(worker, &change),
        Trigger::Key(key) => worker.queue.add(&key, Priority::Urgent),
        Trigger::All => our_keys(worker).for_each(|key| worker.queue.add(&key, Priority::Bulk)),
    }
}

fn handle_change(worker: &Worker, change: &Change<Service>) {
    let duty = |service: &Arc<Service>| ownership::duty(service, &worker.context.cluster().classes);
    if !change.old.iter().chain(&change.new).any(|it| duty(it).is_some())
        && !worker.remembers(&change.key)
    {
        return;
    }
    let priority = match (&change.old, &change.new) {
        (Some(old), Some(new)) if Fingerprint::of(old) == Fingerprint::of(new) => return,
        // Another program has announced the address, so all that is left is bookkeeping.
        (Some(old), Some(new))
            if old.ingress().is_empty() && !new.ingress().is_empty() && old.spec == new.spec =>
        {
            Priority::Bulk
        }
        (None, Some(new)) if change.is_initial && status::has_finalizer(new) => {
            worker.remember(new);
            let is_served = duty(new) == Some(Duty::Serve) && !new.ingress().is_empty();
            if is_served { Priority::Routine } else { Priority::Urgent }
        }
        _ => Priority::Urgent,
    };
    worker.queue.hint(&change.key, priority);
    if !change.is_initial {
        wake_sharers(worker, change);
    }
}

/// The other Services that name an address may be waiting for this Service's address, or for one of its ports.
fn wake_sharers(worker: &Worker, change: &Change<Service>) {
    // Whether an address is kept depends on all the Services that share it.
    let [kept, keeps] = [&change.old, &change.new].map(|it| worker.names.kept_by(it.as_ref()?));
    if kept != keeps {
        let ips = change.old.iter().flat_map(|it| it.ingress()).filter_map(|it| it.ip.as_ref());
        let others = ips.chain(&kept).chain(&keeps).flat_map(|key| worker.names.services(key));
        others
            .map(|it| it.key())
            .filter(|key| *key != change.key)
            .for_each(|key| worker.prompt(&key));
    }
    let shared =
        |it: &Arc<Service>| (worker.names.of(it), it.spec.ports.clone(), it.ingress().to_vec());
    if change.old.as_ref().map(shared) == change.new.as_ref().map(shared) {
        return;
    }
    let names = change.old.iter().chain(&change.new).filter_map(|service| worker.names.of(service));
    let sharers = names.flat_map(|name| worker.names.services(&name));
    let waiting = sharers.filter(|it| !status::is_ready(it) && it.key() != change.key);
    waiting.for_each(|service| worker.queue.add(&service.key(), Priority::Urgent));
    // A name that one Service gives up may be what another's address was waiting for.
    let [old, new] = [&change.old, &change.new].map(|it| worker.names.of(it.as_ref()?));
    if old.is_some() && old != new {
        let denied = std::mem::take(&mut *worker.names.denied.locked());
        denied.iter().for_each(|key| worker.prompt(key));
    }
}

/// How many members a load balancer can have here.
fn most_members(context: &Context) -> usize {
    let limit = context.cloud().load_balancers.as_ref().and_then(|it| it.traits().max_members);
    context.cluster().nodes().all().len().min(limit.unwrap_or(usize::MAX))
}

async fn follow_nodes(worker: &Worker) {
    let (context, mut changes) = (&worker.context, worker.context.cluster().nodes().changes());
    let matters = |change: Change<Node>| match (&change.old, &change.new) {
        (Some(old), Some(new)) => members::may_differ(old, new),
        _ => !change.is_initial,
    };
    loop {
        gather(worker, &mut changes, members::LONGEST_DELAY, matters).await;
        worker.queue.set_limits(limits::limits(context.flags(), most_members(context)));
        our_keys(worker).for_each(|key| worker.queue.hint(&key, Priority::Bulk));
    }
}

/// Follows the endpoints or the pods of the Local Services. They move together in a rollout, but a
/// large cluster's are never quiet.
async fn follow_local<T>(
    worker: &Worker,
    mut changes: UnboundedReceiver<T>,
    concerned: impl Fn(&T) -> Vec<String>,
) {
    let services = worker.context.cluster().services();
    let is_local =
        |key: &String| worker.remembers(key) && services.get(key).is_some_and(|it| it.is_local());
    loop {
        let mut keys = BTreeSet::new();
        let matters = |change| {
            let local = Vec::from_iter(concerned(&change).into_iter().filter(is_local));
            keys.extend(local.iter().cloned());
            !local.is_empty()
        };
        gather(worker, &mut changes, members::QUIET, matters).await;
        keys.iter().for_each(|key| worker.queue.hint(key, Priority::Urgent));
    }
}

fn services_of_moved_pod(cluster: &Cluster, change: &Change<Pod>) -> Vec<String> {
    let place = |pod: &Arc<Pod>| (pod.serves_on().map(str::to_owned), pod.metadata.labels.clone());
    if change.old.as_ref().map(place) == change.new.as_ref().map(place) {
        return Vec::new();
    }
    let pods = change.old.iter().chain(&change.new);
    pods.flat_map(|pod| cluster.pods.services_of(pod)).map(|it| it.key()).collect()
}

/// Waits for a change that matters, and then for a pause in those, but no longer than `longest`.
async fn gather<T>(
    worker: &Worker,
    changes: &mut UnboundedReceiver<T>,
    longest: Duration,
    mut matters: impl FnMut(T) -> bool,
) {
    // The store outlives the controller, so the channel never closes.
    let mut next = async || {
        while changes.recv().await.is_some_and(|change| !matters(change)) {}
        worker.member_changes.fetch_add(1, Ordering::Relaxed);
    };
    next().await;
    let latest = Instant::now() + longest;
    while Instant::now() < latest
        && timeout_at(latest.min(Instant::now() + members::QUIET), next()).await.is_ok()
    {}
}

fn our_keys(worker: &Worker) -> impl Iterator<Item = String> {
    let cluster = worker.context.cluster();
    let is_ours = |service: &Arc<Service>| ownership::duty(service, &cluster.classes).is_some();
    cluster.services().all().into_iter().filter(is_ours).map(|service| service.key())
}
