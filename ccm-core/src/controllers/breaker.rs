//! Circuit breakers, so that a cloud that is down gets one probe at a time.
//!
//! Failures alone never open one, since they may all come from one bad object. They only start a
//! probe that concerns no object.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::backoff::Backoff;
use crate::sync::Watched;
use crate::{Cloud, Error, ErrorKind, Result};

const FAILURES_BEFORE_PROBE: u32 = 3;
const PROBES: Backoff =
    Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(10) };
/// The pause after a probe that found nothing wrong.
const REST: Duration = Duration::from_secs(5);
/// A real call is let through this often, in case it is only the probe that fails.
const TRIAL_INTERVAL: Duration = Duration::from_secs(60);

/// One for each API, since a cloud's machines and load balancers may fail apart.
#[derive(Default)]
pub(crate) struct Breakers {
    pub instances: Breaker,
    pub load_balancers: Breaker,
    recovered: Notify,
}

impl Breakers {
    /// Completes when the next outage ends.
    pub async fn recovery(&self) {
        self.recovered.notified().await;
    }

    /// Makes the probes. It never returns.
    pub async fn run(&self, cloud: &Watched<Arc<Cloud>>) {
        let instances = || async { cloud.get().probe_instances().await };
        let load_balancers = || async { cloud.get().probe_load_balancers().await };
        tokio::join!(
            self.instances.run("machines", instances, &self.recovered),
            self.load_balancers.run("load balancers", load_balancers, &self.recovered),
        );
    }
}

#[derive(Default)]
pub(crate) struct Breaker(Watched<State>);

#[derive(Default)]
struct State {
    /// How many calls in a row have failed.
    failures: u32,
    /// While the breaker is open: the probe's error, and when a real call is next let through.
    outage: Option<(Error, Instant)>,
}

impl Breaker {
    pub fn is_open(&self) -> bool {
        self.0.locked().outage.is_some()
    }

    /// Makes a call or, during an outage, fails at once with the probe's error.
    pub async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.admit()?;
        let result = call.await;
        match &result {
            Ok(_) => *self.0.locked() = State::default(),
            Err(error) if is_outage(error) => self.0.update(|state| state.failures += 1),
            Err(_) => {}
        }
        result
    }

    fn admit(&self) -> Result<()> {
        if let Some((error, trial_at)) = &mut self.0.locked().outage {
            if Instant::now() < *trial_at {
                return Err(error.clone());
            }
            *trial_at = Instant::now() + TRIAL_INTERVAL;
        }
        Ok(())
    }

    async fn run<F>(&self, api: &str, probe: impl Fn() -> F, recovered: &Notify)
    where
        F: Future<Output = Result<()>>,
    {
        loop {
            self.0.wait_for(|state| state.failures >= FAILURES_BEFORE_PROBE).await;
            let mut probes = 0;
            while let Some(error) = probe().await.err().filter(is_outage) {
                if probes == 0 {
                    tracing::warn!("work on {api} waits, since the cloud is down: {error}");
                    self.0.locked().outage = Some((error, Instant::now() + TRIAL_INTERVAL));
                } else if !self.is_open() {
                    break;
                }
                probes += 1;
                sleep(PROBES.after(probes)).await;
            }
            self.0.set(State::default());
            if probes == 0 {
                sleep(REST).await;
            } else {
                tracing::info!("work on {api} goes on, since the cloud responds again");
                recovered.notify_waiters();
            }
        }
    }
}

fn is_outage(error: &Error) -> bool {
    error.kind() == ErrorKind::Transient
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Calls ten times a second for ten minutes. Returns how many calls and probes reached the
    /// cloud after the first minute, and when the first call succeeded.
    async fn simulate(calls_fail_for: u64, probes_fail_for: u64) -> (u32, Option<u64>) {
        let (breaker, start, sent) = (Breaker::default(), Instant::now(), Cell::new(0));
        let cloud = async |fails_for| {
            let now = start.elapsed().as_secs();
            sent.set(sent.get() + u32::from(now >= 60));
            if now < fails_for { Err(Error::transient("503")) } else { Ok(()) }
        };
        let work = async {
            while start.elapsed().as_secs() < 600 {
                if breaker.call(cloud(calls_fail_for)).await.is_ok() {
                    return Some(start.elapsed().as_secs());
                }
                sleep(Duration::from_millis(100)).await;
            }
            None
        };
        let recovered = Notify::new();
        tokio::select! {
            () = breaker.run("test", || cloud(probes_fail_for), &recovered) => unreachable!(),
            succeeded_at = work => (sent.get(), succeeded_at),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_costs_few_calls_and_ends_promptly() {
        let (sent, succeeded_at) = simulate(360, 360).await;
        assert!(sent < 5 * 10 && succeeded_at.unwrap() < 360 + 15, "{sent}, {succeeded_at:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn failing_objects_do_not_open_it() {
        let (sent, succeeded_at) = simulate(120, 0).await;
        assert!(sent > 600 && succeeded_at == Some(120), "{sent}, {succeeded_at:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_broken_probe_does_not_keep_it_open() {
        assert_eq!(simulate(10, u64::MAX).await.1, Some(60));
    }
}
