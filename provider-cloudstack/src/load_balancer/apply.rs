//! One round of applying: starts a plan's work or goes on with it, and settles the Service when it ends.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ccm_core::{
    AddressMark, Locked, Notice, Outcome, Plan, Request, Result, Service, ServiceHandle,
};

use super::annotations::{ACQUIRED, ACQUIRING_SINCE, APPLIED};
use super::commands::Commands;
use super::desired::Desired;
use super::marks::Owner;
use super::names::BaseName;
use super::naming;
use super::observe::{Observer, TAGGING};
use super::operation::{Acquisition, Operation, Phases};
use super::state::{Acquired, SyncStates};
use super::work::{self, Job, Work};
use crate::api::{self, Address, Allocation, Network, Queued};
use crate::instances::Inventory;

const SHARED_ADDRESS_WAIT: Duration = Duration::from_secs(1);
const WAITING_FOR_JOBS: &str = "CloudStack is carrying out the changes";

pub enum Change {
    Start(Box<Task>),
    /// Goes on with the task under way, given the Service's goal now. An invalid Service has none:
    /// the task for its last valid form is finished, so that no port is left half changed.
    Resume(Option<Goal>),
}

/// What a task was made for. Once that changes, no further operation of it is started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Goal {
    Serve(Box<Desired>),
    Remove,
}

/// What follows a task's last operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Served {
        is_proxied: bool,
    },
    Removed,
    /// It found nothing to remove.
    Absent,
    /// The address of a lost request has been claimed, and can be planned for.
    Recovered,
    /// An unusable address has been released, and another can be planned for.
    GivenUp,
    /// Another plan has to follow.
    Abandoned,
}

/// A plan that is being carried out.
pub struct Task {
    goal: Goal,
    ending: Ending,
    cluster: String,
    /// Until an address has been acquired, parts of it are empty.
    address: Allocation,
    /// Whether the address is the Service's beyond doubt, which has to be known after its rules are gone.
    owns_address: bool,
    /// For the address that it acquires.
    mark: Option<AddressMark>,
    notices: Vec<Notice>,
    work: Work,
}

impl Task {
    pub fn new(
        request: &Request<'_>,
        goal: Goal,
        ending: Ending,
        address: Allocation,
        owns_address: bool,
    ) -> Self {
        let (cluster, work) = (request.cluster_id.to_owned(), Work::new(Phases::default()));
        Self { goal, ending, cluster, address, owns_address, mark: None, notices: Vec::new(), work }
    }

    pub fn naming(self, mark: Option<AddressMark>) -> Self {
        Self { mark, ..self }
    }

    pub fn into_plan(self, phases: Phases, notices: Vec<Notice>) -> Plan<Change> {
        let steps = phases.steps();
        let task = Self { work: Work::new(phases), notices: notices.clone(), ..self };
        Plan::new(Change::Start(Box::new(task)), steps).with_notices(notices)
    }

    fn abandon(&mut self) {
        self.ending = Ending::Abandoned;
        self.work.abandon();
    }
}

/// The tasks under way. They outlive a reload of the credentials.
#[derive(Default)]
pub struct Tasks {
    pub(super) states: SyncStates,
    /// By Service UID. A task is taken out while it is being advanced.
    running: Mutex<HashMap<String, Box<Task>>>,
    acl_numbering: tokio::sync::Mutex<()>,
}

impl Tasks {
    /// `None` if the Service has no task.
    pub(super) fn notices(&self, service: &Service) -> Option<Vec<Notice>> {
        self.running.locked().get(&service.metadata.uid).map(|task| task.notices.clone())
    }

    pub(super) async fn apply(
        &self,
        observer: &Observer,
        inventory: &Inventory,
        handle: &mut ServiceHandle,
        change: Change,
    ) -> Result<Outcome> {
        let (service, Self { states, acl_numbering, .. }) = (&handle.service().clone(), self);
        let commands = Commands {
            observer,
            inventory,
            states,
            service,
            acl_numbering,
            has_skipped: false.into(),
        };
        let is_absent = matches!(&change, Change::Start(task) if task.ending == Ending::Absent);
        let outcome = match change {
            Change::Start(task) => self.start(&commands, handle, task).await,
            Change::Resume(goal) => self.resume(&commands, handle, goal).await,
        };
        if is_absent && outcome == Ok(Outcome::Removed) {
            states.record_absent(service);
        } else if !self.running.locked().contains_key(&service.metadata.uid) {
            states.of(service, |state| state.lock = None);
        }
        outcome
    }

    async fn start(
        &self,
        commands: &Commands<'_>,
        handle: &mut ServiceHandle,
        mut task: Box<Task>,
    ) -> Result<Outcome> {
        let Allocation { id, ip, time } = &task.address;
        if !self.states.lock(commands.service, ip) {
            return Ok(Outcome::busy(
                SHARED_ADDRESS_WAIT,
                format!("Another Service is changing address {ip}"),
            ));
        }
        if let Goal::Serve(desired) = &task.goal {
            let note = desired.extras.note(Some(commands.service));
            handle.annotate(&[(APPLIED.name(), note.as_deref())]).await?;
        }
        if let Some(operation) = task.work.take_acquisition()
            && let Operation::Acquire(acquisition, network) = &operation
        {
            let acquired = acquire(commands, handle, acquisition, network).await;
            let (queued, address) = acquired.map_err(|error| work::failed(&operation, error))?;
            match address.allocation() {
                Some(allocation) => task.address = allocation,
                None => task.abandon(),
            }
            // The server has recorded the address already. Tagging it now, and not after its job,
            // leaves a crash the least time in which to lose it.
            let (base, mut tagging) = (BaseName::of(commands.service), Vec::new());
            if task.owns_address {
                tagging = Operation::retag(&address, Owner::new(&base, &task.cluster));
            }
            tagging.extend(task.mark.iter().flat_map(|mark| naming::retag(&address, mark)));
            tagging.retain(|_| commands.api().permissions.allow(TAGGING));
            task.work.join(Job::new(operation, queued.job), tagging);
        } else if task.owns_address {
            self.states.record_acquired(commands.service, Acquired::new(id, Some(time)));
        }
        self.advance(commands, handle, task, true).await
    }

    async fn resume(
        &self,
        commands: &Commands<'_>,
        handle: &mut ServiceHandle,
        goal: Option<Goal>,
    ) -> Result<Outcome> {
        let task = self.running.locked().remove(&commands.service.metadata.uid);
        let Some(mut task) = task else { return Ok(plan_again()) };
        if goal.as_ref().is_some_and(|goal| *goal != task.goal) {
            task.abandon();
        }
        self.states.lock(commands.service, &task.address.ip);
        self.advance(commands, handle, task, goal.is_some()).await
    }

    async fn advance(
        &self,
        commands: &Commands<'_>,
        handle: &mut ServiceHandle,
        mut task: Box<Task>,
        is_valid: bool,
    ) -> Result<Outcome> {
        let service = commands.service;
        let wait = task.work.advance(commands, &task.address.id).await?;
        task.work.has_skipped |= commands.has_skipped.load(Ordering::Relaxed);
        if let Some(wait) = wait {
            self.running.locked().insert(service.metadata.uid.clone(), task);
            return Ok(Outcome::pending(wait, WAITING_FOR_JOBS));
        }
        let (Allocation { id, ip, time }, is_final) =
            (&task.address, is_valid && !task.work.has_skipped);
        let no_note = (ACQUIRING_SINCE.name(), None);
        match (task.ending, &task.goal) {
            (Ending::Served { is_proxied }, Goal::Serve(desired)) if is_final => {
                handle
                    .annotate(&[no_note, (APPLIED.name(), desired.extras.note(None).as_deref())])
                    .await?;
                self.states.record_served(service, ip);
                return Ok(Outcome::Ready(vec![desired.ingress(ip, is_proxied)]));
            }
            (Ending::Removed | Ending::Absent, _) if is_final => {
                // Should the Service become a load balancer again, no note would be true.
                if !service.metadata.is_terminating() {
                    handle
                        .annotate(&[no_note, (ACQUIRED.name(), None), (APPLIED.name(), None)])
                        .await?;
                }
                return Ok(Outcome::Removed);
            }
            (Ending::Recovered, _) => {
                self.states.record_acquired(
                    service,
                    Acquired { is_proven: false, ..Acquired::new(id, Some(time)) },
                );
            }
            (Ending::GivenUp, _) => handle.annotate(&[no_note]).await?,
            _ => {}
        }
        Ok(plan_again())
    }
}

/// Acquiring cannot be repeated safely, so the intent is written on the Service first.
async fn acquire(
    commands: &Commands<'_>,
    handle: &mut ServiceHandle,
    acquisition: &Acquisition,
    network: &Network,
) -> Result<(Queued, Address)> {
    let (Commands { states, service, .. }, now) = (commands, format!("{:.0}", ccm_core::now()));
    let note = (ACQUIRING_SINCE.name(), Some(now.as_str()));
    let mut intent = match acquisition {
        Acquisition::Any | Acquisition::Former(_) => vec![note],
        Acquisition::Requested(_) => vec![note, (ACQUIRED.name(), Some("true"))],
        Acquisition::Reserved(_) => vec![(ACQUIRED.name(), None)],
    };
    handle.annotate(&intent).await?;
    states.of(service, |state| (state.acquired, state.unanswered_since) = (None, None));

    let queued = match commands.associate(network, acquisition.ip()).await {
        Err(error) if api::is_refusal(&error) => {
            if let (Acquisition::Former(ip), Some(431 | 531 | 533)) = (acquisition, error.status())
            {
                states.of(service, |state| state.refused_ip = Some(ip.clone()));
            }
            intent.iter_mut().for_each(|(_, value)| *value = None);
            handle.annotate(&intent).await?;
            return Err(error);
        }
        queued => queued?,
    };
    let record = |time: Option<&str>| {
        if !matches!(acquisition, Acquisition::Reserved(_)) {
            states.record_acquired(service, Acquired::new(&queued.id, time));
        }
    };
    record(None);
    let address = commands.api().get::<Address>(&queued.id, &[]).await?;
    // It is back in the pool if its job has failed already, and the job will say why.
    let address = address.unwrap_or_default();
    record(address.allocation().as_ref().map(|allocation| allocation.time.as_str()));
    Ok((queued, address))
}

fn plan_again() -> Outcome {
    Outcome::pending(Duration::ZERO, WAITING_FOR_JOBS)
}
