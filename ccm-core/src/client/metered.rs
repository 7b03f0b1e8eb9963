//! Counts and bounds a Kubernetes client's requests at the transport, so that lists and watches are
//! covered too.

use std::task::{Context, Poll};

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use http::{Request, Response};
use tokio::time::Instant;
use tower::{BoxError, Service};

use super::budget::{Bounded, ByteBudget, bound};
use crate::Metrics;
use crate::metrics::names::{CLOUD_REQUEST_DURATION, CLOUD_REQUESTS, KUBERNETES_REQUESTS};

#[derive(Clone)]
pub(super) struct Meter {
    pub metrics: Metrics,
    pub budget: ByteBudget,
    /// The API server's host, or `None` for a cloud's.
    pub host: Option<String>,
}

pub(super) struct Metered<S> {
    pub inner: S,
    pub meter: Meter,
}

impl<S, In, Out> Service<Request<In>> for Metered<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send + 'static>,
    Out: hyper::body::Body<Data = hyper::body::Bytes, Error = BoxError> + Send + 'static,
{
    type Response = Response<Bounded>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let (Meter { metrics, budget, host }, start) = (self.meter.clone(), Instant::now());
        let is_watch =
            uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
        let count = move |result: &Result<Response<Out>, S::Error>| {
            let status = result.as_ref().ok().map(Response::status);
            let code = status.as_ref().map(http::StatusCode::as_str);
            tracing::trace!(%method, path = uri.path(), code, elapsed = ?start.elapsed(), "Kubernetes request");
            if let Some(host) = host {
                metrics.increment(
                    &KUBERNETES_REQUESTS,
                    &[code.unwrap_or("<error>"), &host, method.as_str()],
                );
            } else {
                metrics.increment(&CLOUD_REQUESTS, &[method.as_str(), code.unwrap_or("error")]);
                metrics.observe(&CLOUD_REQUEST_DURATION, &[method.as_str()], start.elapsed());
            }
        };
        self.inner
            .call(request)
            .inspect(count)
            .map_ok(move |response| response.map(|body| bound(body, budget, is_watch)))
            .boxed()
    }
}
