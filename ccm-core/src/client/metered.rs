//! Counts and bounds a Kubernetes client's requests at the transport, so that lists and watches are
//! covered too.

use std::sync::Arc;

use http::{Request, Response};
use kube::client::Body;
use tokio::time::Instant;

use super::budget::{ByteBudget, Chunks, bound};
use super::pool::is_watch;
use super::transport::Transport;
use crate::metrics::names::{CLOUD_REQUEST_DURATION, CLOUD_REQUESTS, KUBERNETES_REQUESTS};
use crate::{Metrics, Result};

#[derive(Clone)]
pub(super) struct Metered {
    pub transport: Arc<Transport>,
    pub metrics: Metrics,
    pub budget: ByteBudget,
    /// The API server's host, or `None` for a cloud's.
    pub host: Option<String>,
}

impl Metered {
    pub async fn send(self, request: Request<Body>) -> Result<Response<Chunks>> {
        let Self { transport, metrics, budget, host } = self;
        let (method, uri, start) =
            (request.method().clone(), request.uri().clone(), Instant::now());
        let result = transport.send(request).await;
        let status = result.as_ref().ok().map(Response::status);
        let code = status.as_ref().map(http::StatusCode::as_str);
        tracing::trace!(%method, path = uri.path(), code, elapsed = ?start.elapsed(), "Kubernetes request");
        if let Some(host) = host {
            let labels = [code.unwrap_or("<error>"), &host, method.as_str()];
            metrics.increment(&KUBERNETES_REQUESTS, &labels);
        } else {
            metrics.increment(&CLOUD_REQUESTS, &[method.as_str(), code.unwrap_or("error")]);
            metrics.observe(&CLOUD_REQUEST_DURATION, &[method.as_str()], start.elapsed());
        }
        Ok(bound(result?, budget, is_watch(&uri)))
    }
}
