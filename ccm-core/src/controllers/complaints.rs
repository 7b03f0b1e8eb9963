//! Keeps one outage from filling the log with a line for every object.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::hash::hash;
use crate::sync::Locked;
use crate::{Error, ErrorKind};

const REPEAT_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Complaints(Mutex<HashMap<u64, Instant>>);

impl Complaints {
    /// Logs a failure as a warning, or for debugging if it is a lost race or was logged lately.
    pub fn log(&self, doing: &str, object: &str, error: &Error) {
        let mut recent = self.0.locked();
        recent.retain(|_, logged_at| logged_at.elapsed() < REPEAT_INTERVAL);
        let digest = hash(&(doing, error.to_string()));
        if error.kind() == ErrorKind::Conflict || recent.contains_key(&digest) {
            tracing::debug!(object, "{doing}: {error}");
        } else {
            recent.insert(digest, Instant::now());
            tracing::warn!(object, "{doing}: {error}");
        }
    }
}
