//! The results of writes that many Services plan at once, such as a new node's external service.
//!
//! `Plan::holding` would make each of those Services read its balancer again, one after another.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ccm_core::{Locked, Result};
use tokio::sync::OnceCell;
use tokio::time::Instant;

/// A plan that is older repeats the write, and Cattle refuses a second resource of one name.
const MEMORY: Duration = Duration::from_secs(120);

/// When a write ended, and the ID of what it wrote.
type Written = OnceCell<(Instant, String)>;

#[derive(Default)]
pub struct SharedWrites(Mutex<BTreeMap<String, Arc<Written>>>);

impl SharedWrites {
    /// Runs `write`, unless one with this key is running or has ended since `observed_at`.
    pub async fn once(
        &self,
        key: String,
        observed_at: Instant,
        write: impl Future<Output = Result<String>>,
    ) -> Result<String> {
        let written = {
            let mut all = self.0.locked();
            let written = all.entry(key).or_default();
            if written.get().is_some_and(|(at, _)| *at < observed_at) {
                *written = Arc::default();
            }
            written.clone()
        };
        let timed = || async { write.await.map(|id| (Instant::now(), id)) };
        written.get_or_try_init(timed).await.map(|(_, id)| id.clone())
    }

    pub fn forget_old(&self) {
        let is_recent = |written: &Written| written.get().is_some_and(|it| it.0.elapsed() < MEMORY);
        self.0.locked().retain(|_, written| Arc::strong_count(written) > 1 || is_recent(written));
    }
}
