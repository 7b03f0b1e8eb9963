//! The loop that every controller runs on, built in or added.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::context::Context;
use crate::queue::{Limits, Names, Priority, Queue, ReconcileRequest, Requeue};
use crate::{Object, Result, Store};

const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

/// Brings one key at a time to the state that it should have.
#[async_trait]
pub trait Reconciler: Send + Sync + 'static {
    /// Calls for one key never overlap. An error is logged, and retried as its
    /// [kind](crate::ErrorKind) says. A call that takes 3 minutes is cut off and retried.
    async fn reconcile(&self, request: &ReconcileRequest) -> Result<Requeue>;
}

/// A controller's work queue and workers, with their metrics and health check.
#[derive(Clone)]
pub struct Runner {
    context: Context,
    pub(super) queue: Queue,
}

impl Runner {
    /// A runner that reconciles up to `workers` keys at once. A controller has one.
    pub fn new(context: &Context, workers: usize) -> Self {
        Self::named(context, context.short_name, Limits::new(workers.max(1), LONGEST_BACKOFF))
    }

    /// `queue` is upstream's name for it, which labels the `workqueue_` metrics.
    pub(super) fn named(context: &Context, queue: &'static str, limits: Limits) -> Self {
        let names = Names { queue, controller: context.short_name };
        let queue = Queue::new(context.metrics(), names, limits);
        let probed = queue.clone();
        context.add_health_check(move || probed.health());
        Self { context: context.clone(), queue }
    }

    /// Has a key reconciled. Requests for a key that is waiting merge into one.
    pub fn enqueue(&self, key: &str) {
        self.queue.add(key, Priority::Urgent);
    }

    /// Enqueues the key of every object in a store, and then of each that changes. It never returns.
    pub async fn watch<K: Object>(&self, store: &Store<K>) {
        let mut changes = store.changes();
        while let Some(change) = changes.recv().await {
            let priority = if change.is_initial { Priority::Routine } else { Priority::Urgent };
            self.queue.add(&change.key, priority);
        }
    }

    /// Reconciles until the process shuts down, and then finishes the work in hand. `events` runs
    /// beside it, to enqueue keys.
    pub async fn run(&self, reconciler: Arc<impl Reconciler>, events: impl Future) {
        let reconcile = |request: ReconcileRequest| {
            let (reconciler, context) = (reconciler.clone(), self.context.clone());
            async move {
                let result = reconciler.reconcile(&request).await;
                result.inspect_err(|error| context.log.failure(context.name, &request.key, error))
            }
        };
        let retry_after_outages = async {
            loop {
                self.context.breakers.recovery().await;
                self.queue.retry_now();
            }
        };
        // The events come first, so that the initial keys are all queued before a worker starts.
        tokio::select! {
            biased;
            _ = futures::future::join(events, retry_after_outages) => {}
            () = self.queue.run(&self.context.stop, reconcile) => {}
        }
    }
}
