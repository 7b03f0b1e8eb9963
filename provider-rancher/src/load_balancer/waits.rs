//! The clock on each balancer that is not ready yet.
//!
//! A Cattle service has no error state: one that cannot be scheduled is retried without end. So after a
//! while we call the wait a failure, which puts Cattle's reason into a Warning.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Mutex;
use std::time::Duration;

use ccm_core::{Error, Locked, Result};
use tokio::time::Instant;

use super::desired::Desired;

/// By balancer name. Losing it costs no more than a restarted clock and one repeated write.
#[derive(Default)]
pub struct Waits(Mutex<HashMap<String, Wait>>);

struct Wait {
    /// A hash of what is desired.
    goal: u64,
    since: Instant,
    links_were_sent: bool,
}

impl Waits {
    pub fn is_under_way(&self, name: &str) -> bool {
        self.0.locked().contains_key(name)
    }

    /// Starts the clock, unless it already runs for the same goal.
    pub fn begin(&self, name: &str, desired: &Desired) {
        let mut waits = self.0.locked();
        let goal = waits.hasher().hash_one(desired);
        if waits.get(name).is_none_or(|wait| wait.goal != goal) {
            waits.insert(
                name.to_owned(),
                Wait { goal, since: Instant::now(), links_were_sent: false },
            );
        }
    }

    pub fn end(&self, name: &str) {
        self.0.locked().remove(name);
    }

    pub fn links_were_sent(&self, name: &str) -> bool {
        self.0.locked().get(name).is_some_and(|wait| wait.links_were_sent)
    }

    pub fn note_links_sent(&self, name: &str) {
        self.0.locked().entry(name.to_owned()).and_modify(|wait| wait.links_were_sent = true);
    }

    /// Fails, with an error that is retried, once the wait has lasted for `limit`.
    pub fn check(&self, name: &str, limit: Duration, why: &str) -> Result<()> {
        match self.0.locked().get_mut(name) {
            Some(wait) if wait.since.elapsed() >= limit => {
                wait.links_were_sent = false;
                Err(Error::transient(format!("not ready after {limit:?}: {why}")))
            }
            _ => Ok(()),
        }
    }
}
