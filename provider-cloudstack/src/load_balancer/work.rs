//! A plan's operations under way. Each round polls the jobs that are due and submits what follows
//! them, so no worker ever waits for a job. A failure ends its sequence; the next plan looks again.

use std::collections::VecDeque;
use std::time::Duration;

use ccm_core::{Error, Result};
use futures::future::join_all;
use tokio::time::Instant;

use super::commands::{Commands, Created};
use super::operation::{Operation, Phases, Sequence};
use crate::api::Progress;

/// A job is polled after half of the time that it has run so far, within these bounds.
const POLL_SOONEST: Duration = Duration::from_millis(250);
const POLL_LATEST: Duration = Duration::from_secs(15);
/// Jobs of one network queue up, so one can wait long.
const JOB_DEADLINE: Duration = Duration::from_secs(600);
const POLL_ATTEMPTS: u8 = 3;

pub struct Work {
    phases: VecDeque<Vec<Running>>,
    failure: Option<Error>,
    /// Whether an operation was left out, since the key may not make it.
    pub has_skipped: bool,
}

/// What is left of a sequence.
#[derive(Default)]
struct Running {
    operations: VecDeque<Operation>,
    job: Option<Job>,
    created: Created,
}

pub struct Job {
    operation: Operation,
    id: String,
    started: Instant,
    next_poll: Instant,
    failed_polls: u8,
}

impl Job {
    pub fn new(operation: Operation, id: String) -> Self {
        let started = Instant::now();
        Self { operation, id, started, next_poll: started + POLL_SOONEST, failed_polls: 0 }
    }

    /// Its result, once it has one.
    async fn poll(&mut self, commands: &Commands<'_>) -> Option<Result<()>> {
        if Instant::now() < self.next_poll {
            return None;
        }
        match commands.api().progress(&self.id).await {
            Ok(Progress::Finished(result)) => {
                return Some(commands.finish(&self.operation, result).await);
            }
            Ok(Progress::Running) if self.started.elapsed() > JOB_DEADLINE => {
                return Some(Err(Error::transient(format!(
                    "job {} has not finished after {JOB_DEADLINE:?}",
                    self.id
                ))));
            }
            Ok(Progress::Running) => self.failed_polls = 0,
            Err(error) if self.failed_polls + 1 >= POLL_ATTEMPTS => return Some(Err(error)),
            Err(_) => self.failed_polls += 1,
        }
        self.next_poll = Instant::now() + poll_interval(self.started.elapsed());
        None
    }
}

fn poll_interval(age: Duration) -> Duration {
    (age / 2).clamp(POLL_SOONEST, POLL_LATEST)
}

impl Running {
    fn new(sequence: Sequence) -> Self {
        Self { operations: sequence.into(), ..Self::default() }
    }

    /// Goes as far as it can without waiting.
    async fn advance(&mut self, commands: &Commands<'_>, address: &str) -> Result<()> {
        if let Some(job) = &mut self.job {
            let Some(result) = job.poll(commands).await else { return Ok(()) };
            result.map_err(|error| failed(&job.operation, error))?;
            self.job = None;
        }
        while self.job.is_none()
            && let Some(operation) = self.operations.pop_front()
        {
            let queued = commands.submit(&operation, address, &self.created).await;
            let Some(queued) = queued.map_err(|error| failed(&operation, error))? else { continue };
            match operation {
                Operation::CreateRule(_) | Operation::CreateInternal(..) => {
                    self.created.rule = queued.id
                }
                Operation::OpenTemporarily(..) => self.created.temporary_rule = queued.id,
                _ => {}
            }
            self.job = Some(Job::new(operation, queued.job));
        }
        Ok(())
    }
}

pub fn failed(operation: &Operation, error: Error) -> Error {
    match operation.step() {
        Some(step) => error.context(format_args!("cannot {}", step.description)),
        None => error.context("reading back who is admitted"),
    }
}

impl Work {
    pub fn new(Phases(phases): Phases) -> Self {
        let phases = phases.into_iter().map(|phase| phase.into_iter().map(Running::new).collect());
        Self { phases: phases.collect(), failure: None, has_skipped: false }
    }

    /// The first operation, if it acquires an address: that one also writes on the Service, so the
    /// caller runs it.
    pub fn take_acquisition(&mut self) -> Option<Operation> {
        let first = self.phases.front_mut()?.first_mut()?;
        first.operations.pop_front_if(|operation| matches!(operation, Operation::Acquire(..)))
    }

    /// Adds a running job, and a sequence to run beside it, to the present phase.
    pub fn join(&mut self, job: Job, beside: Sequence) {
        if let Some(phase) = self.phases.front_mut() {
            phase.extend([Running { job: Some(job), ..Running::default() }, Running::new(beside)]);
        }
    }

    /// Drops every operation that has not started. Running jobs are still awaited, since a plan made
    /// before they finish would be wrong.
    pub fn abandon(&mut self) {
        self.phases.truncate(1);
        self.phases.iter_mut().flatten().for_each(|running| running.operations.clear());
    }

    /// One round, on the address with this id. Returns how long to wait for the next, or `None` when
    /// nothing is left.
    pub async fn advance(
        &mut self,
        commands: &Commands<'_>,
        address: &str,
    ) -> Result<Option<Duration>> {
        while let Some(phase) = self.phases.front_mut() {
            let results =
                join_all(phase.iter_mut().map(|running| running.advance(commands, address))).await;
            for (running, result) in phase.iter_mut().zip(results) {
                if let Err(error) = result {
                    *running = Running::default();
                    self.failure.get_or_insert(error);
                }
            }
            if let Some(next) = phase.iter().filter_map(|it| Some(it.job.as_ref()?.next_poll)).min()
            {
                return Ok(Some(next.saturating_duration_since(Instant::now())));
            }
            if let Some(error) = self.failure.take() {
                return Err(error);
            }
            self.phases.pop_front();
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_polled_quickly_at_first_and_then_more_slowly() {
        let polls =
            std::iter::successors(Some(POLL_SOONEST), |&age| Some(age + poll_interval(age)));
        let polls: Vec<_> = polls
            .take_while(|&age| age < Duration::from_secs(120))
            .map(|age| age.as_millis())
            .collect();
        assert_eq!(polls[..4], [250, 500, 750, 1125]);
        assert!(
            polls.len() < 20 && polls.windows(2).all(|pair| pair[1] - pair[0] <= 15_000),
            "{polls:?}"
        );
    }
}
