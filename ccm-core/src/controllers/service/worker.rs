//! Does what [`reconcile`] decides, and tells it what came of that. It decides nothing itself.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use async_trait::async_trait;
use tokio::time::Instant;

use super::fingerprint::Fingerprint;
use super::members::cache::{self as member_cache, MemberCache};
use super::ownership::{self, Goal};
use super::reconcile::reconcile;
use super::round::Round;
use super::state::{
    Action, Difference, Facts, MemberUpdate, Memory, Next, Observation, Settings, State,
};
use super::{members, status};
use crate::cloud::load_balancers::AnyChange;
use crate::cloud::step;
use crate::controllers::context::Context;
use crate::controllers::runner::Reconciler;
use crate::metrics::names::{
    MEMBER_UPDATE_DELAY, MEMBER_UPDATE_DURATION, MEMBER_UPDATE_ERRORS, MEMBER_UPDATES,
};
use crate::queue::{Priority, Queue, ReconcileRequest, Requeue};
use crate::{Cloud, Error, Locked, Notice, Plan, Result, Service, ServiceHandle};

#[derive(Default)]
struct Record {
    memory: Memory,
    members: member_cache::Entry,
    /// The last copy that may have a load balancer, in case the finalizer is stripped.
    owner: Option<Arc<Service>>,
    applied_at: Option<Instant>,
    /// The cloud of the last reconcile, which a reload replaces.
    cloud: Option<Weak<Cloud>>,
}

pub(super) struct Worker {
    pub context: Context,
    pub queue: Queue,
    pub member_cache: MemberCache,
    /// Only the key's reconcile takes the inner lock, which keeps what it learned if it is cut off.
    records: Mutex<HashMap<Arc<str>, Arc<tokio::sync::Mutex<Record>>>>,
}

impl Worker {
    pub fn new(context: Context, queue: Queue) -> Self {
        Self { context, queue, member_cache: MemberCache::default(), records: Mutex::default() }
    }

    /// Notes a Service that may have a load balancer, should it go before it is first reconciled.
    pub fn remember(&self, owner: &Arc<Service>) {
        let record = Record { owner: Some(owner.clone()), ..Record::default() };
        self.records.locked().insert(owner.key().into(), Arc::new(record.into()));
    }

    pub fn remembers(&self, key: &str) -> bool {
        self.records.locked().contains_key(key)
    }

    /// The cache's copy if it is the same to us, which halves the memory that a Service takes.
    fn shared(&self, key: &str, service: &Service) -> Arc<Service> {
        let cached = self.context.cluster().services().get(key);
        let same = cached.filter(|it| Fingerprint::of(it) == Fingerprint::of(service));
        same.unwrap_or_else(|| Arc::new(service.clone()))
    }

    /// `None` when there is nothing left to remember of the key.
    async fn reconcile_key(
        &self,
        request: &ReconcileRequest,
        record: &mut Record,
    ) -> Option<Result<Requeue>> {
        let (services, classes) =
            (self.context.cluster().services(), &self.context.cluster().classes);
        let has_departed = |owner: &Arc<Service>| {
            ownership::has_departed(owner, services.get(&request.key).as_deref(), classes)
        };
        if let Some(departed) = record.owner.clone().filter(has_departed) {
            let handle = ServiceHandle { service: Service::clone(&departed), store: None };
            match self.run(request, record, handle, Goal::DeleteDeparted).await {
                None => *record = Record::default(),
                unfinished => return unfinished,
            }
        }
        let service = services.get(&request.key)?;
        let Some(goal) = ownership::goal(&service, classes) else {
            // Terminating without our finalizer: its load balancer goes when it does.
            return record.owner.is_some().then_some(Ok(Requeue::NEVER));
        };
        let handle =
            ServiceHandle { service: Service::clone(&service), store: Some(services.clone()) };
        self.run(request, record, handle, goal).await
    }

    async fn run(
        &self,
        request: &ReconcileRequest,
        record: &mut Record,
        mut handle: ServiceHandle,
        goal: Goal,
    ) -> Option<Result<Requeue>> {
        let (cloud, flags) = (self.context.cloud(), self.context.flags());
        let since = record.applied_at.map_or(request.since, |at| at.max(request.since));
        let Ok(round) = Round::new(&cloud, self.context.cluster(), flags, since) else {
            return Some(Ok(Requeue::NEVER));
        };
        let settings = Settings {
            drift_check_period: flags.duration("drift-check-period"),
            address_change_delay: flags.duration("address-change-delay"),
            reads_may_lag: round.load_balancers.reads_may_lag(),
        };
        // What follows from a new configuration is no drift.
        let last_cloud = record.cloud.replace(Arc::downgrade(&cloud));
        let difference = match record.memory.difference(Fingerprint::of(&handle.service)) {
            Difference::None if last_cloud.is_some_and(|it| it.as_ptr() != Arc::as_ptr(&cloud)) => {
                Difference::Edited
            }
            difference => difference,
        };
        let ReconcileRequest { is_forced, failures, queued_at, .. } = *request;
        let has_new_members = goal == Goal::Ensure
            && self.choose_members(&round, record, &handle.service, difference, is_forced).await;
        let (mut observation, mut plan) =
            (Observation::Requested { is_forced, has_new_members }, None);
        let result = loop {
            let (service, now) = (&handle.service, Instant::now());
            let facts = Facts { settings, service, goal, difference, failures, queued_at, now };
            let is_failure = matches!(observation, Observation::Failed { .. });
            let decision = reconcile(record.memory.clone(), facts, observation);
            match self.perform(decision.actions, &mut handle, goal).await {
                Err(error) if !is_failure => {
                    observation = self.failure(error, &handle);
                    continue;
                }
                Err(error) => self.context.log.failure(self.context.name, &request.key, &error),
                Ok(()) => {}
            }
            record.memory = decision.memory;
            let observed = match decision.next {
                Next::Plan => self.plan(&round, record, &handle.service, goal, &mut plan).await,
                Next::Apply => self.apply(&round, record, &mut handle, plan.take()).await,
                Next::Skip(requeue) => break Ok(requeue),
                Next::End(result) => {
                    record.memory.seen = Some(Fingerprint::of(&handle.service));
                    if status::has_finalizer(&handle.service) {
                        record.owner = Some(self.shared(&request.key, &handle.service));
                    }
                    break result;
                }
                Next::Forget => return None,
            };
            observation = observed.unwrap_or_else(|error| self.failure(error, &handle));
        };
        if !record.memory.is_midway() {
            if !result.as_ref().is_ok_and(|it| it.is_unfinished()) {
                record.members.members = None;
            }
            if goal == Goal::Ensure
                && let Ok(endpoints) = round.endpoints(&handle.service).await
                && !self.member_cache.is_current(&record.members, endpoints.as_ref())
            {
                self.queue.hint(&request.key, Priority::Bulk);
            }
        }
        Some(result)
    }

    /// Makes sure that the record has the members, if a plan may follow. Returns whether they are new.
    async fn choose_members(
        &self,
        round: &Round<'_>,
        record: &mut Record,
        service: &Service,
        difference: Difference,
        is_forced: bool,
    ) -> bool {
        let endpoints = match round.endpoints(service).await {
            Ok(endpoints) => endpoints,
            Err(error) => return self.member_cache.update(&mut record.members, None, Err(error)),
        };
        let (endpoints, is_needed) =
            (endpoints.as_ref(), is_forced || difference != Difference::None);
        // Otherwise Nodes that keep joining would keep a slow cloud from ever finishing.
        let may_stay =
            record.memory.is_midway() || self.member_cache.is_current(&record.members, endpoints);
        let is_at_hand = record.members.members.is_some() && difference != Difference::Edited;
        if may_stay && (is_at_hand || !is_needed) {
            return false;
        }
        let chosen = round.members(service, endpoints, || self.context.cluster().nodes().all());
        self.member_cache.update(&mut record.members, endpoints, chosen)
    }

    async fn plan(
        &self,
        round: &Round<'_>,
        record: &Record,
        service: &Service,
        goal: Goal,
        slot: &mut Option<Plan<AnyChange>>,
    ) -> Result<Observation> {
        let members =
            record.members.members.clone().filter(|_| goal == Goal::Ensure).transpose()?;
        let nodes = members.as_ref().map(|members| &members.nodes[..]);
        let planning = async {
            if goal == Goal::Ensure && nodes.is_none() {
                return Err(Error::transient("the members have not been chosen yet"));
            }
            let is_routine = matches!(record.memory.state, State::Unknown | State::Synced);
            Round { is_routine, ..round.clone() }.plan(service, nodes).await
        };
        let mut plan = self.context.breakers.load_balancers.call(planning).await?;
        if nodes.is_some_and(<[_]>::is_empty) && round.load_balancers.uses_members() {
            let message = "No Node is eligible to receive its traffic";
            plan = plan.with_notices([Notice::warning("UnAvailableLoadBalancer", message)]);
        }
        let (plan, members) =
            (slot.insert(plan).summary.clone(), members.map_or(0, |it| it.digest));
        Ok(Observation::Planned { plan, members })
    }

    async fn apply(
        &self,
        round: &Round<'_>,
        record: &mut Record,
        handle: &mut ServiceHandle,
        plan: Option<Plan<AnyChange>>,
    ) -> Result<Observation> {
        let plan = plan.ok_or_else(|| Error::transient("there is no plan to apply"))?;
        if !plan.steps().is_empty() {
            tracing::info!(object = handle.service.key(), "{}", step::describe(plan.steps()));
        }
        let was_applied = plan.as_change().is_some();
        let outcome = round.apply(handle, plan).await;
        if was_applied {
            record.applied_at = Some(Instant::now());
        }
        Ok(Observation::Finished { outcome: outcome?, was_applied })
    }

    async fn perform(
        &self,
        actions: Vec<Action>,
        handle: &mut ServiceHandle,
        goal: Goal,
    ) -> Result<()> {
        let (metrics, classes) = (self.context.metrics(), &self.context.cluster().classes);
        for action in actions {
            match action {
                Action::AddFinalizer => status::add_finalizer(handle).await?,
                Action::WriteStatus(readiness, ingress) => {
                    status::publish(handle, &readiness, ingress, goal == Goal::Ensure).await?;
                }
                Action::RemoveFinalizer => {
                    let is_anothers =
                        handle.service.is_load_balancer() && !classes.covers(&handle.service);
                    status::remove_finalizer(handle, is_anothers).await?;
                }
                Action::Publish(notice) => self.context.publish(&handle.service, notice),
                Action::RecordMemberUpdate(MemberUpdate::Began) => {
                    metrics.increment(&MEMBER_UPDATES, &[])
                }
                Action::RecordMemberUpdate(MemberUpdate::Failed) => {
                    metrics.increment(&MEMBER_UPDATE_ERRORS, &[])
                }
                Action::RecordMemberUpdate(MemberUpdate::Took(time)) => {
                    metrics.observe(&MEMBER_UPDATE_DELAY, &[], time + members::QUIET);
                    metrics.observe(&MEMBER_UPDATE_DURATION, &[], time);
                }
            }
        }
        Ok(())
    }

    fn failure(
        &self,
        error: Error,
        ServiceHandle { service, store }: &ServiceHandle,
    ) -> Observation {
        let is_same = |latest: Arc<Service>| {
            Fingerprint::of(&latest).request == Fingerprint::of(service).request
        };
        let is_superseded =
            store.as_ref().is_some_and(|store| !store.get(&service.key()).is_some_and(is_same));
        let is_cloud_down = self.context.breakers.load_balancers.is_open();
        Observation::Failed { error, is_superseded, is_cloud_down }
    }
}

#[async_trait]
impl Reconciler for Worker {
    async fn reconcile(&self, request: &ReconcileRequest) -> Result<Requeue> {
        let record = self.records.locked().entry(request.key.clone()).or_default().clone();
        let result = self.reconcile_key(request, &mut *record.lock().await).await;
        result.unwrap_or_else(|| {
            self.records.locked().remove(&request.key);
            Ok(Requeue::NEVER)
        })
    }
}
