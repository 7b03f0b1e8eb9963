//! When each object was first seen done. A watch takes the time, so polling adds no error.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;
use sandbox::objects::name;
use sandbox::{Change, ControlPlane, Watch, lock};
use serde_json::Value;

pub struct Progress {
    done: Arc<Mutex<HashMap<String, Instant>>>,
    _watch: Watch,
}

impl Progress {
    pub async fn watch(
        cluster: &ControlPlane,
        path: &str,
        is_done: fn(&Value) -> bool,
    ) -> Result<Self> {
        let done = Arc::new(Mutex::new(HashMap::new()));
        let shared = done.clone();
        let watch = cluster.watch(path, move |change, object| {
            if change == Change::Applied && is_done(&object) {
                lock(&shared).entry(name(&object).to_owned()).or_insert_with(Instant::now);
            }
        });
        Ok(Self { done, _watch: watch.await? })
    }

    /// An object is done once it is gone. Those of `names` that are gone already are done now.
    pub async fn watch_deletions(
        cluster: &ControlPlane,
        path: &str,
        names: &[String],
    ) -> Result<Self> {
        let done = Arc::new(Mutex::new(HashMap::new()));
        let shared = done.clone();
        let watch = cluster.watch(path, move |change, object| {
            if change == Change::Deleted {
                lock(&shared).insert(name(&object).to_owned(), Instant::now());
            }
        });
        let (_watch, present) = (watch.await?, cluster.list(path).await?);
        for gone in names.iter().filter(|it| present.iter().all(|object| name(object) != *it)) {
            lock(&done).entry(gone.clone()).or_insert_with(Instant::now);
        }
        Ok(Self { done, _watch })
    }

    /// When the last of `names` was done; an error while one is not.
    pub fn finished(&self, names: &[String]) -> Result<Instant> {
        let done = lock(&self.done);
        let times: Vec<_> = names.iter().filter_map(|name| done.get(name).copied()).collect();
        let last = times.iter().max().filter(|_| times.len() == names.len());
        last.copied().ok_or_else(|| anyhow::anyhow!("{} of {} are done", times.len(), names.len()))
    }
}
