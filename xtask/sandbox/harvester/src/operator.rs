//! The loop that drives a simulated controller: watch a collection, decide, patch.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sandbox::objects::{name, text};
use sandbox::{Change, ControlPlane, Watch};
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

const WORKERS: usize = 4;
const RETRY_PERIOD: Duration = Duration::from_millis(500);

/// What an object needs.
pub enum Decision {
    Settled,
    /// This merge patch.
    Patch(Value),
    /// Another look in a moment.
    Retry,
}

type Decide = Arc<dyn Fn(&Value) -> Decision + Send + Sync>;

/// Runs until it is dropped.
pub struct Operator {
    _watch: Watch,
    _workers: JoinSet<()>,
}

impl Operator {
    /// `path` turns an object's namespace and name into the place where it is read and patched.
    pub async fn start(
        cluster: &ControlPlane,
        collection: &str,
        path: fn(&str, &str) -> String,
        decide: impl Fn(&Value) -> Decision + Send + Sync + 'static,
    ) -> Result<Self> {
        let decide: Decide = Arc::new(decide);
        let mut workers = JoinSet::new();
        let inboxes = [(); WORKERS].map(|()| {
            let (inbox, changes) = unbounded_channel();
            let (cluster, decide) = (cluster.clone(), decide.clone());
            let worker = Worker { cluster, decide, written: HashMap::new(), due: BTreeSet::new() };
            workers.spawn(worker.run(changes));
            inbox
        });
        let watch = cluster.watch(collection, move |change, object| {
            if change == Change::Applied {
                // One object always goes to one worker, so it is never handled twice at once.
                let path = path(text(&object["metadata"]["namespace"]), name(&object));
                inboxes[crc32fast::hash(path.as_bytes()) as usize % WORKERS]
                    .send((path, object))
                    .ok();
            }
        });
        Ok(Self { _watch: watch.await?, _workers: workers })
    }
}

struct Worker {
    cluster: ControlPlane,
    decide: Decide,
    /// The version of each object after our last patch. What the watch shows before it is stale.
    written: HashMap<String, u64>,
    due: BTreeSet<String>,
}

impl Worker {
    async fn run(mut self, mut changes: UnboundedReceiver<(String, Value)>) {
        let mut ticks = tokio::time::interval(RETRY_PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = ticks.tick(), if !self.due.is_empty() => self.retry().await,
                Some((path, object)) = changes.recv() => self.handle(path, &object).await,
                else => return,
            }
        }
    }

    async fn retry(&mut self) {
        for path in std::mem::take(&mut self.due) {
            match self.cluster.find(&path).await {
                Ok(Some(object)) => self.reconcile(path, &object).await,
                Ok(None) => {}
                Err(_) => drop(self.due.insert(path)),
            }
        }
    }

    async fn handle(&mut self, path: String, object: &Value) {
        if self.written.get(&path).is_some_and(|written| version(object) < *written) {
            // It is stale, unless etcd was restored. A direct read tells.
            self.due.insert(path);
        } else {
            self.reconcile(path, object).await;
        }
    }

    async fn reconcile(&mut self, path: String, object: &Value) {
        let patched = match (self.decide)(object) {
            Decision::Settled => return,
            Decision::Patch(patch) => self.cluster.patch(&path, &patch).await.ok(),
            Decision::Retry => None,
        };
        match patched {
            Some(object) => drop(self.written.insert(path, version(&object))),
            None => drop(self.due.insert(path)),
        }
    }
}

fn version(object: &Value) -> u64 {
    text(&object["metadata"]["resourceVersion"]).parse().unwrap_or_default()
}
