//! Keeps what is remembered of each Service, and sets up its reconciles.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use super::attempt::History;
use super::fingerprint::Fingerprint;
use super::gate::Gates;
use super::memory::Memory;
use super::names::Names;
use super::ownership::{self, Duty};
use super::planner::Planner;
use super::reconcile::{Next, Reconcile};
use super::report::Report;
use super::status;
use crate::cloud::address::assignment::NAME_IGNORED;
use crate::controllers::context::Context;
use crate::controllers::runner::Reconciler;
use crate::executor::Executor;
use crate::executor::locks::{Held, Locks};
use crate::queue::{Priority, Queue, ReconcileRequest, Requeue};
use crate::{Locked, Result, Service, ServiceHandle};

#[derive(Default)]
struct Record {
    memory: Memory,
    history: History,
    /// The last copy that may have a load balancer, in case the finalizer is stripped.
    owner: Option<Arc<Service>>,
}

pub(super) struct Worker {
    pub context: Context,
    pub queue: Queue,
    pub names: Names,
    pub gates: Gates,
    /// Counts the changes of Nodes and endpoints that may bear on members. Choosing the members
    /// visits every Node, so a reconcile leaves that out while this count stands still.
    pub member_changes: AtomicU64,
    cloud_locks: Arc<Locks>,
    prompted: Mutex<HashSet<Arc<str>>>,
    /// Only the key's reconcile takes the inner lock, which keeps what it learned if it is cut off.
    records: Mutex<HashMap<Arc<str>, Arc<tokio::sync::Mutex<Record>>>>,
}

#[async_trait]
impl Reconciler for Worker {
    async fn reconcile(&self, request: &ReconcileRequest) -> Result<Requeue> {
        let record = self.records.locked().entry(request.key.clone()).or_default().clone();
        let result = self.reconcile_key(request, &mut *record.lock().await).await;
        result.unwrap_or_else(|| {
            self.records.locked().remove(&request.key);
            self.gates.open(&request.key, Default::default());
            Ok(Requeue::NEVER)
        })
    }
}

impl Worker {
    pub fn new(context: Context, queue: Queue) -> Self {
        let names = Names::new(context.cluster(), &context.cloud().profile);
        let (gates, member_changes, cloud_locks, prompted, records) = Default::default();
        Self { context, queue, names, gates, member_changes, cloud_locks, prompted, records }
    }

    /// Notes a Service that may have a load balancer, should it go before it is first reconciled.
    pub fn remember(&self, owner: &Arc<Service>) {
        let record = Record { owner: Some(owner.clone()), ..Record::default() };
        self.records.locked().insert(owner.key().into(), Arc::new(record.into()));
    }

    /// Has a Service planned again because another has changed, which is no drift.
    pub fn prompt(&self, key: &str) {
        if self.remembers(key) {
            self.prompted.locked().insert(key.into());
            self.queue.add(key, Priority::Bulk);
        }
    }

    pub fn remembers(&self, key: &str) -> bool {
        self.records.locked().contains_key(key)
    }

    /// `None` when there is nothing left to remember of the key.
    async fn reconcile_key(
        &self,
        request: &ReconcileRequest,
        record: &mut Record,
    ) -> Option<Result<Requeue>> {
        let (cluster, mut held) = (self.context.cluster(), Held::default());
        let latest = || cluster.services().get(&request.key);
        // Services that name one address take turns, so each sees what the one before it did.
        let names = Vec::from_iter(latest().and_then(|service| self.names.of(&service)));
        held.add(&self.names.locks, &names, || self.queue.free_worker(&request.key)).await;
        if self.prompted.locked().remove(&request.key) {
            record.history.outdate();
        }

        let has_departed = |owner: &Arc<Service>| {
            ownership::has_departed(owner, latest().as_deref(), &cluster.classes)
        };
        if let Some(departed) = record.owner.clone().filter(has_departed) {
            // The load balancer of a Service that went while it was paused stays, as an orphan.
            if !ownership::is_paused(&departed) {
                let handle = ServiceHandle::new(departed, None);
                let deletion = self.run(request, record, &mut held, handle, Duty::DeleteDeparted);
                if let Some(unfinished) = deletion.await {
                    return Some(unfinished);
                }
            }
            *record = Record::default();
        }
        let service = latest()?;
        let Some(duty) = ownership::duty(&service, &cluster.classes) else {
            // It is terminating without our finalizer, so its load balancer goes when it does.
            return record.owner.is_some().then_some(Ok(Requeue::NEVER));
        };
        let handle = ServiceHandle::new(service, Some(cluster.services().clone()));
        self.run(request, record, &mut held, handle, duty).await
    }

    async fn run(
        &self,
        request: &ReconcileRequest,
        Record { memory, history, owner }: &mut Record,
        held: &mut Held,
        handle: Arc<ServiceHandle>,
        duty: Duty,
    ) -> Option<Result<Requeue>> {
        let (context, cloud) = (&self.context, self.context.cloud());
        let Ok(planner) = &Planner::new(&cloud, context.cluster(), context.flags(), &self.names)
        else {
            return Some(Ok(Requeue::NEVER));
        };
        let (clouds, used) = (context.cloud.clone(), cloud.clone());
        let (queue, key) = (self.queue.clone(), request.key.clone());
        let service = handle.service().await;
        let is_served_locally = service.is_local() && !service.ingress().is_empty();
        let executor = &Executor {
            is_awaited: is_served_locally
                && context.cluster().pods.of(&service).iter().any(|pod| pod.is_waiting()),
            longest_job: Arc::default(),
            locks: self.cloud_locks.clone(),
            service: Some(handle.clone()),
            is_outdated: Arc::new(move || !Arc::ptr_eq(&clouds.get(), &used)),
            free_worker: Arc::new(move || queue.free_worker(&key)),
        };
        let difference = memory.difference(Fingerprint::of(&service), &cloud);
        drop(service);
        let report = Report { context, request, handle: &handle, memory, duty, difference };
        let Self { gates, member_changes, .. } = self;
        let mut reconcile =
            Reconcile { planner, executor, history, held, gates, member_changes, report };
        let next = reconcile.run().await;
        // A failure for a Service that has been edited since may have a cause that is gone.
        if let Err(error) = &next
            && !handle.is_edited().await
            && let Err(unreported) = reconcile.report.failed(error).await
        {
            context.log.failure(context.name, &request.key, &unreported);
        }
        let result = match next {
            Ok(Next::Forget) => return None,
            Ok(Next::Skip(requeue)) => return Some(Ok(requeue)),
            Ok(Next::Requeue(requeue)) => Ok(requeue),
            Ok(Next::Refused(error)) | Err(error) => Err(error),
        };
        if memory.notices.iter().flatten().any(|notice| notice.reason == NAME_IGNORED) {
            self.names.denied.locked().insert(request.key.clone());
        }
        let service = handle.service().await;
        (memory.seen, memory.cloud) = (Some(Fingerprint::of(&service)), Arc::downgrade(&cloud));
        if status::has_finalizer(&service) {
            // Taking the cache's copy if it is the same to us halves the memory of a Service.
            let cached = context.cluster().services().get(&request.key);
            *owner = cached.filter(|it| Some(Fingerprint::of(it)) == memory.seen).or(Some(service));
        }
        Some(result)
    }
}
