//! A script under way. Each round polls the jobs that are due and submits the steps that follow
//! them, so no worker ever waits for a job. A failure ends its lane; the next plan looks again.

use std::collections::VecDeque;
use std::time::Duration;

use ccm_core::{Error, Notice, Result};
use futures::future::join_all;
use tokio::time::Instant;

use super::commands::Commands;
use super::desired::Desired;
use super::step::{Held, Script, Step};
use crate::api::Progress;

/// A job is polled after half of the time that it has run so far, within these bounds.
const POLL_SOONEST: Duration = Duration::from_millis(250);
const POLL_LATEST: Duration = Duration::from_secs(15);
/// Jobs of one network queue up, so one can wait long for its turn.
const JOB_DEADLINE: Duration = Duration::from_secs(600);
const POLL_ATTEMPTS: u8 = 3;

/// What a script was made for. Once that changes, no further step of it is started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Goal {
    /// With a digest of the Nodes.
    Serve(Box<Desired>, u64),
    Remove,
    /// The Service changed; only the running jobs are left to wait for.
    Abandoned,
}

pub struct Work {
    pub goal: Goal,
    /// The address to serve on. While it is being acquired, parts of it are empty.
    pub address: Held,
    pub notices: Vec<Notice>,
    phases: VecDeque<Vec<Lane>>,
    failure: Option<Error>,
}

#[derive(Default)]
struct Lane {
    steps: VecDeque<Step>,
    job: Option<Job>,
    /// The id of the rule that an earlier step created.
    rule: String,
}

pub struct Job {
    step: Step,
    id: String,
    started: Instant,
    next_poll: Instant,
    failed_polls: u8,
}

impl Job {
    pub fn new(step: Step, id: String) -> Self {
        let started = Instant::now();
        Self { step, id, started, next_poll: started + POLL_SOONEST, failed_polls: 0 }
    }

    /// Its result, once it has one.
    async fn poll(&mut self, commands: &Commands<'_>) -> Option<Result<serde_json::Value>> {
        if Instant::now() < self.next_poll {
            return None;
        }
        match commands.progress(&self.id).await {
            Ok(Progress::Done(result)) => return Some(Ok(result)),
            Ok(Progress::Failed(error)) => {
                return Some(
                    commands.job_failed(&self.step, error).await.map(|()| Default::default()),
                );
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

impl Lane {
    /// Goes as far as it can without waiting. Returns an address that a finished job acquired.
    async fn advance(&mut self, commands: &Commands<'_>, address: &Held) -> Result<Option<String>> {
        let mut acquired = None;
        if let Some(job) = &mut self.job {
            let Some(result) = job.poll(commands).await else { return Ok(None) };
            let result = result.map_err(|error| failed(&job.step, error))?;
            if let Step::Acquire { .. } = job.step {
                let ip = result["ipaddress"]["ipaddress"].as_str().map(str::to_owned);
                acquired = Some(ip.ok_or_else(|| {
                    failed(&job.step, Error::transient("the job's result has no address"))
                })?);
            }
            self.job = None;
        }
        while self.job.is_none()
            && let Some(step) = self.steps.pop_front()
        {
            let queued = commands
                .submit(&step, address, &self.rule)
                .await
                .map_err(|error| failed(&step, error))?;
            let Some(queued) = queued else { continue };
            if let Step::CreateRule(_) = step {
                self.rule = queued.id;
            }
            self.job = Some(Job::new(step, queued.job));
        }
        Ok(acquired)
    }
}

pub fn failed(step: &Step, error: Error) -> Error {
    error.context(format_args!("cannot {step}"))
}

impl Work {
    pub fn new(goal: Goal, address: Held, script: Script, notices: Vec<Notice>) -> Self {
        let lane = |steps: Vec<Step>| Lane { steps: steps.into(), ..Lane::default() };
        let phases =
            script.phases.into_iter().map(|phase| phase.into_iter().map(lane).collect()).collect();
        Self { goal, address, notices, phases, failure: None }
    }

    /// The first step, if it acquires an address: that one also writes on the Service, so the caller runs it.
    pub fn take_acquisition(&mut self) -> Option<Step> {
        self.phases
            .front_mut()?
            .first_mut()?
            .steps
            .pop_front_if(|step| matches!(step, Step::Acquire { .. }))
    }

    /// Adds a running job, and a step to run beside it, to the present phase.
    pub fn join(&mut self, job: Job, beside: Step) {
        if let Some(phase) = self.phases.front_mut() {
            phase.extend([
                Lane { job: Some(job), ..Lane::default() },
                Lane { steps: [beside].into(), ..Lane::default() },
            ]);
        }
    }

    /// Drops every step that has not started. Running jobs are still awaited, since a plan made
    /// before they finish would be wrong.
    pub fn abandon(&mut self) {
        self.goal = Goal::Abandoned;
        self.phases.truncate(1);
        self.phases.iter_mut().flatten().for_each(|lane| lane.steps.clear());
    }

    /// One round. Returns how long to wait for the next, or `None` when nothing is left.
    pub async fn advance(&mut self, commands: &Commands<'_>) -> Result<Option<Duration>> {
        while let Some(lanes) = self.phases.front_mut() {
            let results =
                join_all(lanes.iter_mut().map(|lane| lane.advance(commands, &self.address))).await;
            for (lane, result) in lanes.iter_mut().zip(results) {
                match result {
                    Ok(Some(ip)) => self.address.ip = ip,
                    Ok(None) => {}
                    Err(error) => {
                        *lane = Lane::default();
                        self.failure.get_or_insert(error);
                    }
                }
            }
            if let Some(next) =
                lanes.iter().filter_map(|lane| Some(lane.job.as_ref()?.next_poll)).min()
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
