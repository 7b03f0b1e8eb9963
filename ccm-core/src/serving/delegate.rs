//! Asks the API server who our callers are, and what they may do.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::cache::Cache;
use crate::client::{KubeOptions, kubeconfig};
use crate::{Flags, Kube, Result};

/// Below Prometheus' default scrape timeout, so that a scraper sees our response.
const DEADLINE: Duration = Duration::from_secs(5);

/// A client from the kubeconfig that `flag` names, else the pod's own, else none. As in Go,
/// `--kubeconfig` plays no part: it may lead to another cluster than the one that our callers use.
pub(super) fn connect(flags: &Flags, flag: &str, client: &KubeOptions) -> Result<Option<Kube>> {
    let config = match flags.text(flag) {
        "" => kube::Config::incluster().ok().map(Ok),
        path => Some(kubeconfig::from_file(path)),
    };
    // A review stores nothing, so a standby may post one too.
    let kube = config.map(|config| Ok(Kube::new(config?, client.clone())?.unrestricted(DEADLINE)));
    kube.transpose().map_err(|error: crate::Error| error.context(format!("--{flag}")))
}

/// One kind of review, whose status is a `T`.
pub(super) struct Reviews<T> {
    kube: Kube,
    path: &'static str,
    /// Completes "until that works, ...".
    loss: &'static str,
    is_failing: AtomicBool,
    cache: Cache<Option<T>>,
}

#[derive(Deserialize)]
struct Review<T> {
    status: T,
}

impl<T: Clone + DeserializeOwned> Reviews<T> {
    pub(super) fn new(kube: Kube, path: &'static str, loss: &'static str) -> Self {
        Self { kube, path, loss, is_failing: AtomicBool::new(false), cache: Cache::new() }
    }

    /// The review's status, or `None` if we may not ask. Either is remembered for its `ttl`. A run
    /// of failures is logged once.
    pub(super) async fn ask(
        &self,
        spec: Value,
        ttl: impl Fn(&Option<T>) -> Duration,
    ) -> Result<Option<T>> {
        let question = spec.to_string();
        if let Some(status) = self.cache.get(&question) {
            return Ok(status);
        }
        let response = self.kube.create::<Review<T>>(self.path, &json!({ "spec": spec })).await;
        let was_failing = self.is_failing.swap(response.is_err(), Ordering::Relaxed);
        if let (Err(error), false, loss) = (&response, was_failing, self.loss) {
            let remedy = if error.is_forbidden() {
                "; bind the ClusterRole system:auth-delegator"
            } else {
                ""
            };
            tracing::warn!("cannot review a caller: {error}{remedy}; until that works, {loss}");
        }
        let status = match response {
            Err(error) if error.is_forbidden() => None,
            response => Some(response?.status),
        };
        self.cache.put(&question, status.clone(), ttl(&status));
        Ok(status)
    }
}
