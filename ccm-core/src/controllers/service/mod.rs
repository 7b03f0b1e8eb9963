//! The service controller: gives each LoadBalancer Service its load balancer.
//!
//! Ensuring, following the Nodes and deleting all go through the Service's one queue key, so they
//! never overlap and each starts from the newest Service and Nodes.

pub(crate) mod duty;
pub(crate) mod members;
mod roster;
pub(crate) mod status;
mod turn;
mod workers;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use self::duty::Duty;
use self::roster::Roster;
use self::turn::{Record, Task, Turn};
use super::complaints::Complaints;
use super::{Context, Controller};
use crate::cloud::load_balancers::AnyLoadBalancers;
use crate::cluster::wakes::Cue;
use crate::metrics::names::SERVICES_PENDING;
use crate::queue::{Names, Next, Priority, Queue, Ticket};
use crate::sync::Locked;
use crate::{Change, Cloud, Node, Permission, Result, Service, ServiceHandle};

pub(crate) const NAME: &str = "service-lb-controller";
/// Members are updated once the Nodes have been still for this long, or have kept changing for the
/// longest delay, so that a wave of joining Nodes costs each load balancer one or two updates.
const NODE_QUIET: Duration = Duration::from_millis(500);
const LONGEST_NODE_DELAY: Duration = Duration::from_secs(5);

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
    if !context.wait_for_capability("load balancers", |cloud| cloud.load_balancers.is_some()).await
    {
        return Ok(());
    }
    let cluster = context.cluster();
    let uses_members =
        context.cloud().load_balancers.as_ref().is_some_and(|cloud| cloud.uses_members());
    // An empty cache of Nodes would empty every load balancer.
    let nodes_ready =
        futures::future::OptionFuture::from(uses_members.then(|| cluster.nodes().ready()));
    if context
        .until_stopped(futures::future::join(cluster.services().ready(), nodes_ready))
        .await
        .is_none()
    {
        return Ok(());
    }
    let members = if uses_members { cluster.nodes().all().len() } else { 0 };
    let limits = workers::limits(context.flags(), members);
    let queue = Queue::new(&context, Names { queue: "service", controller: "service" }, limits);
    let worker = Arc::new(Worker {
        context: context.clone(),
        complaints: Complaints::default(),
        records: Mutex::default(),
        roster: Roster::default(),
    });
    let measured = cluster.clone();
    context.metrics().before_render(move |metrics| {
        let is_pending = |service: &&Arc<Service>| {
            measured.classes.covers(service) && !status::is_ready(service)
        };
        metrics.set(
            &SERVICES_PENDING,
            &[],
            measured.services().all().iter().filter(is_pending).count() as f64,
        );
    });
    tokio::select! {
        biased;
        () = worker.feed(&queue) => {}
        () = worker.follow_nodes(&queue), if uses_members => {}
        () = queue.run(&context.stop, |ticket| worker.clone().turn(ticket)) => {}
    }
    Ok(())
}

struct Worker {
    context: Context,
    complaints: Complaints,
    /// Only the key's worker takes the inner lock; it keeps what a turn learned if the turn is cut off.
    records: Mutex<HashMap<Arc<str>, Arc<tokio::sync::Mutex<Record>>>>,
    roster: Roster,
}

impl Worker {
    async fn feed(&self, queue: &Queue) {
        let take = |cue| match cue {
            Cue::Changed(change) => self.notice(queue, &change),
            Cue::Woken(key) => queue.add(&key, Priority::Urgent),
            Cue::AllWoken => {
                self.roster.outdate();
                self.keys().iter().for_each(|key| queue.add(key, Priority::Bulk));
            }
        };
        self.context.cluster().follow_services(take).await;
    }

    fn notice(&self, queue: &Queue, change: &Change<Service>) {
        let has_duty =
            change.old.iter().chain(&change.new).any(|service| self.duty(service) != Duty::Nothing);
        if !has_duty && !self.records.locked().contains_key(change.key.as_str()) {
            return;
        }
        let priority = match (&change.old, &change.new) {
            (Some(old), Some(new)) if duty::digest(old) == duty::digest(new) => return,
            // Another program has announced the address, so all that is left is bookkeeping.
            (Some(old), Some(new))
                if old.ingress().is_empty()
                    && !new.ingress().is_empty()
                    && old.spec == new.spec =>
            {
                Priority::Bulk
            }
            (None, Some(new)) if change.is_initial && duty::has_finalizer(new) => {
                self.records
                    .locked()
                    .insert(change.key.as_str().into(), Arc::new(Record::of(new.clone()).into()));
                let is_served = self.duty(new) == Duty::Ensure && !new.ingress().is_empty();
                if is_served { Priority::Routine } else { Priority::Urgent }
            }
            _ => Priority::Urgent,
        };
        queue.hint(&change.key, priority);
    }

    async fn follow_nodes(&self, queue: &Queue) {
        let mut changes = self.context.cluster().nodes().changes();
        let matters = |change: &Change<Node>| match (&change.old, &change.new) {
            (Some(old), Some(new)) => members::may_differ(old, new),
            _ => !change.is_initial,
        };
        while let Some(change) = changes.recv().await {
            if !matters(&change) {
                continue;
            }
            let (latest, mut quiet_at) =
                (Instant::now() + LONGEST_NODE_DELAY, Instant::now() + NODE_QUIET);
            while Instant::now() < quiet_at
                && let Ok(Some(change)) = timeout_at(quiet_at, changes.recv()).await
            {
                if matters(&change) {
                    quiet_at = latest.min(Instant::now() + NODE_QUIET);
                }
            }
            self.roster.outdate();
            let members = self.context.cluster().nodes().all().len();
            queue.set_limits(workers::limits(self.context.flags(), members));
            self.keys().iter().for_each(|key| queue.hint(key, Priority::Bulk));
        }
    }

    fn keys(&self) -> Vec<String> {
        let services = self.context.cluster().services().all();
        services
            .iter()
            .filter(|service| self.duty(service) != Duty::Nothing)
            .map(|service| service.key())
            .collect()
    }

    fn duty(&self, service: &Service) -> Duty {
        duty::of(service, &self.context.cluster().classes)
    }

    async fn turn(self: Arc<Self>, ticket: Ticket) -> Next {
        let cloud = self.context.cloud();
        let Some(load_balancers) = cloud.load_balancers.as_deref() else { return Next::Rest };
        let record = self.records.locked().entry(ticket.key.clone()).or_default().clone();
        let next = self.sync(load_balancers, &ticket, &mut *record.lock().await).await;
        next.unwrap_or_else(|| {
            self.records.locked().remove(&ticket.key);
            Next::Rest
        })
    }

    /// `None` when there is nothing left to remember of the key.
    async fn sync(
        &self,
        load_balancers: &dyn AnyLoadBalancers,
        ticket: &Ticket,
        record: &mut Record,
    ) -> Option<Next> {
        let services = self.context.cluster().services();
        let still_owns = |owner: &Service| {
            services.get(&ticket.key).is_some_and(|service| {
                let is_ours = self.duty(&service) != Duty::Nothing
                    || self.context.cluster().classes.covers(&service);
                is_ours && service.metadata.uid == owner.metadata.uid
            })
        };
        if let Some(departed) = record.owner.clone().filter(|owner| !still_owns(owner)) {
            let handle = ServiceHandle { service: Service::clone(&departed), store: None };
            let turn =
                Turn { worker: self, load_balancers, ticket, record, handle, has_applied: false };
            match turn.clean_up(Task::CleanUpDeparted).await {
                None => *record = Record::default(),
                unfinished => return unfinished,
            }
        }
        let service = services.get(&ticket.key)?;
        let handle =
            ServiceHandle { service: Service::clone(&service), store: Some(services.clone()) };
        let is_remembered = record.owner.is_some();
        let turn =
            Turn { worker: self, load_balancers, ticket, record, handle, has_applied: false };
        match self.duty(&service) {
            Duty::Ensure => Some(turn.ensure().await),
            Duty::CleanUp => turn.clean_up(Task::CleanUp).await,
            // Terminating without our finalizer: its load balancer goes when it does.
            Duty::Nothing => is_remembered.then_some(Next::Rest),
        }
    }
}
