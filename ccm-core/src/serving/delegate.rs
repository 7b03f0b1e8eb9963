//! Asks the API server who our callers are, and what they may do.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::client::{KubeOptions, kubeconfig};
use crate::{Kube, Result};

/// Below Prometheus' default scrape timeout, so that a scraper sees our response.
const DEADLINE: Duration = Duration::from_secs(5);

/// A client from the kubeconfig that `flag` names, else the pod's own, else none. As in Go,
/// `--kubeconfig` plays no part: it may lead to another cluster than the one that our callers use.
pub(super) fn connect(flag: &str, path: &str, client: &KubeOptions) -> Result<Option<Kube>> {
    let config = match path {
        "" => kube::Config::incluster().ok(),
        path => Some(kubeconfig::from_file(path).map_err(|error| error.context(flag))?),
    };
    // A review stores nothing, so a standby may post one too.
    let options = client.unrestricted(DEADLINE);
    config.map(|config| Kube::new(config, options).map_err(|error| error.context(flag))).transpose()
}

/// One kind of review.
pub(super) struct Reviews {
    kube: Kube,
    path: &'static str,
    /// Completes "until that works, ...".
    loss: &'static str,
    is_failing: AtomicBool,
}

#[derive(Deserialize)]
struct Review<T> {
    status: T,
}

impl Reviews {
    pub(super) fn new(kube: Kube, path: &'static str, loss: &'static str) -> Self {
        Self { kube, path, loss, is_failing: AtomicBool::new(false) }
    }

    /// The review's status, or `None` if we may not ask. A run of failures is logged once.
    pub(super) async fn ask<T: DeserializeOwned>(&self, spec: Value) -> Result<Option<T>> {
        let response = self.kube.create::<Review<T>>(self.path, &json!({ "spec": spec })).await;
        let was_failing = self.is_failing.swap(response.is_err(), Ordering::Relaxed);
        let error = match response {
            Ok(review) => return Ok(Some(review.status)),
            Err(error) => error,
        };
        let is_refused = error.is_forbidden();
        if !was_failing {
            let remedy =
                if is_refused { "; bind the ClusterRole system:auth-delegator" } else { "" };
            tracing::warn!(
                "cannot review a caller: {error}{remedy}; until that works, {}",
                self.loss
            );
        }
        if is_refused { Ok(None) } else { Err(error) }
    }
}
