//! Keeps one cause from filling the log with a line for every object and every retry.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::hash::hash;
use crate::sync::Locked;
use crate::{Error, ErrorKind, Notice};

const REPEAT_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct LogLimiter(Mutex<HashMap<u64, Instant>>);

impl LogLimiter {
    /// A warning, or a line for debugging if it is a lost race or its text was logged lately.
    pub fn failure(&self, controller: &str, object: &str, error: &Error) {
        if error.kind() != ErrorKind::Conflict && self.is_new(hash(&error.to_string())) {
            tracing::warn!(controller, object, "{error}");
        } else {
            tracing::debug!(controller, object, "{error}");
        }
    }

    /// A Warning event is logged for each object, since the event itself may be refused.
    pub fn warning(&self, controller: &str, object: &str, Notice { reason, message, .. }: &Notice) {
        // The failure that it reports would say the same again.
        self.is_new(hash(message));
        if self.is_new(hash(&(object, message))) {
            tracing::warn!(controller, object, reason, "{message}");
        }
    }

    fn is_new(&self, digest: u64) -> bool {
        let mut recent = self.0.locked();
        let is_recent = |logged_at: &Instant| logged_at.elapsed() < REPEAT_INTERVAL;
        if recent.get(&digest).is_some_and(is_recent) {
            return false;
        }
        if recent.len() == recent.capacity() {
            recent.retain(|_, logged_at| is_recent(logged_at));
        }
        recent.insert(digest, Instant::now());
        true
    }
}
