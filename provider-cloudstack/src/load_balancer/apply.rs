//! One round of applying: starts a script or goes on with one, and settles the Service when it ends.

use std::time::Duration;

use ccm_core::{Outcome, Result, Service, ServiceHandle};

use super::Balancers;
use super::annotations::{ACQUIRED, ACQUIRING_SINCE};
use super::commands::Commands;
use super::names::BaseName;
use super::step::Step;
use super::work::{self, Goal, Job, Work};

const SHARED_ADDRESS_WAIT: Duration = Duration::from_secs(1);
const WAITING_FOR_JOBS: &str = "CloudStack is carrying out the changes";

pub enum Change {
    Start(Box<Work>),
    /// Goes on with the work under way, given the Service's goal now. An invalid Service has none:
    /// the work for its last valid form is finished, so that no port is left half changed.
    Resume(Option<Goal>),
}

impl Balancers {
    pub(super) async fn apply_round(
        &self,
        handle: &mut ServiceHandle,
        change: Change,
    ) -> Result<Outcome> {
        let service = handle.service().clone();
        let outcome = match change {
            Change::Start(work) => self.start(handle, &service, work).await,
            Change::Resume(goal) => self.resume(handle, &service, goal).await,
        };
        if outcome == Ok(Outcome::Removed) {
            self.memories.forget(&service);
        } else {
            self.memories.of(&service, |memory| memory.claim.take_if(|_| memory.work.is_none()));
        }
        outcome
    }

    async fn start(
        &self,
        handle: &mut ServiceHandle,
        service: &Service,
        mut work: Box<Work>,
    ) -> Result<Outcome> {
        if !self.memories.claim(service, &work.address.ip) {
            return Ok(Outcome::pending(
                SHARED_ADDRESS_WAIT,
                format!("another Service is changing address {}", work.address.ip),
            ));
        }
        if let Some(step) = work.take_acquisition()
            && let Step::Acquire { wish, network } = &step
        {
            let queued = Commands { balancers: self, service }.acquire(handle, wish, network).await;
            let queued = queued.map_err(|error| work::failed(&step, error))?;
            work.address.id = queued.id;
            // The server has recorded the address already. Tagging it now, and not after its job,
            // leaves a crash one round trip in which to lose it.
            let tag = Step::Tag {
                address: work.address.clone(),
                value: BaseName::of(service).as_str().into(),
            };
            work.join(Job::new(step, queued.job), tag);
        }
        self.advance(handle, service, work, true).await
    }

    async fn resume(
        &self,
        handle: &mut ServiceHandle,
        service: &Service,
        goal: Option<Goal>,
    ) -> Result<Outcome> {
        let Some(mut work) = self.memories.of(service, |memory| memory.work.take()) else {
            return Ok(plan_again());
        };
        if goal.as_ref().is_some_and(|goal| *goal != work.goal) {
            work.abandon();
        }
        self.memories.claim(service, &work.address.ip);
        self.advance(handle, service, work, goal.is_some()).await
    }

    async fn advance(
        &self,
        handle: &mut ServiceHandle,
        service: &Service,
        mut work: Box<Work>,
        is_valid: bool,
    ) -> Result<Outcome> {
        if let Some(wait) = work.advance(&Commands { balancers: self, service }).await? {
            self.memories.of(service, |memory| memory.work = Some(work));
            return Ok(Outcome::pending(wait, WAITING_FOR_JOBS));
        }
        match &work.goal {
            Goal::Serve(desired, _) if is_valid => {
                handle.annotate(&[(ACQUIRING_SINCE.name(), None)]).await?;
                self.memories.served(service, &work.address.ip);
                Ok(Outcome::Ready(vec![desired.ingress(&work.address.ip)]))
            }
            Goal::Remove if is_valid => {
                // Should the Service become a load balancer again, neither note would be true.
                if !service.metadata.is_terminating() {
                    handle
                        .annotate(&[(ACQUIRING_SINCE.name(), None), (ACQUIRED.name(), None)])
                        .await?;
                }
                Ok(Outcome::Removed)
            }
            _ => Ok(plan_again()),
        }
    }
}

fn plan_again() -> Outcome {
    Outcome::pending(Duration::ZERO, WAITING_FOR_JOBS)
}
