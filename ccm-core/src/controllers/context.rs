//! What a running controller is given.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::breaker::Breakers;
use super::log_limiter::LogLimiter;
use crate::cluster::events::Events;
use crate::health::{Health, Probe};
use crate::sync::Watched;
use crate::{Cloud, Cluster, Flags, Metrics, Notice, Object};

/// A controller's view of the process. It exists only while this replica leads.
#[derive(Clone)]
pub struct Context {
    pub(crate) name: &'static str,
    /// What labels its metrics.
    pub(crate) short_name: &'static str,
    pub(crate) flags: Arc<Flags>,
    pub(crate) cluster: Cluster,
    pub(crate) cloud: Arc<Watched<Arc<Cloud>>>,
    pub(crate) metrics: Metrics,
    pub(crate) health: Health,
    pub(crate) events: Events,
    pub(crate) log: Arc<LogLimiter>,
    pub(crate) breakers: Arc<Breakers>,
    pub(crate) stop: CancellationToken,
}

impl Context {
    /// The command line.
    pub fn flags(&self) -> &Flags {
        &self.flags
    }

    /// The cluster, written to under this controller's client name.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The cloud as it is now. Ask again for each piece of work, since a reload replaces it.
    pub fn cloud(&self) -> Arc<Cloud> {
        self.cloud.get()
    }

    /// The process's metrics.
    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// Queues an event about an object. A Warning is logged too.
    pub fn publish(&self, object: &impl Object, notice: Notice) {
        if notice.is_warning {
            self.log.warning(self.name, &object.meta().key(), &notice);
        }
        self.events.publish(object, notice);
    }

    /// Makes `/healthz` fail, under this controller's name, whenever `check` does.
    pub fn add_health_check(&self, check: impl Fn() -> Result<(), String> + Send + 'static) {
        self.health.add(self.name, Probe::Liveness, check);
    }

    /// Completes when the process begins to shut down. Finish the work in hand, then return.
    pub async fn stopping(&self) {
        self.stop.cancelled().await;
    }

    /// Runs `work`, unless shutdown begins first.
    pub async fn until_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.stop.run_until_cancelled(work).await
    }

    /// Waits for a cloud that has a capability, which a reload may bring.
    pub(crate) async fn wait_for_capability(&self, what: &str, has: impl Fn(&Cloud) -> bool) {
        if !has(&self.cloud()) {
            tracing::info!("{} is idle, since the cloud offers no {what}", self.name);
        }
        self.cloud.wait_for(|cloud| has(cloud)).await;
    }

    /// Waits until the Nodes' machines can be looked up.
    pub(crate) async fn wait_for_nodes(&self) {
        self.wait_for_capability("instances", |cloud| cloud.instances.is_some()).await;
        self.cluster.nodes().ready().await;
    }
}
