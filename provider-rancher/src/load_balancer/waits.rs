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

pub const CHECK_IN: Duration = Duration::from_millis(200);
const LONGEST_CHECK_IN: Duration = Duration::from_secs(12);

/// By balancer name. Losing it costs no more than a restarted clock and one repeated write.
#[derive(Default)]
pub struct Waits(Mutex<HashMap<String, Wait>>);

struct Wait {
    /// A hash of what is desired.
    goal: u64,
    since: Instant,
    written_at: Option<Instant>,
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
            let wait =
                Wait { goal, since: Instant::now(), written_at: None, links_were_sent: false };
            waits.insert(name.to_owned(), wait);
        }
    }

    pub fn end(&self, name: &str) {
        self.0.locked().remove(name);
    }

    pub fn has_written(&self, name: &str) -> bool {
        self.0.locked().get(name).is_some_and(|wait| wait.written_at.is_some())
    }

    pub fn note_write(&self, name: &str) {
        let now = Instant::now();
        self.0.locked().entry(name.to_owned()).and_modify(|wait| wait.written_at = Some(now));
    }

    pub fn links_were_sent(&self, name: &str) -> bool {
        self.0.locked().get(name).is_some_and(|wait| wait.links_were_sent)
    }

    pub fn note_links_sent(&self, name: &str) {
        self.0.locked().entry(name.to_owned()).and_modify(|wait| wait.links_were_sent = true);
    }

    /// When to look again, which is later the longer Cattle takes. Once the wait has lasted for
    /// `limit` it fails, with an error that is retried.
    pub fn check(&self, name: &str, limit: Duration, why: &str) -> Result<Duration> {
        let mut waits = self.0.locked();
        let Some(wait) = waits.get_mut(name) else { return Ok(CHECK_IN) };
        if wait.since.elapsed() >= limit {
            wait.links_were_sent = false;
            return Err(Error::transient(format!("not ready after {limit:?}: {why}")));
        }
        Ok(wait.written_at.unwrap_or(wait.since).elapsed().clamp(CHECK_IN, LONGEST_CHECK_IN))
    }
}
