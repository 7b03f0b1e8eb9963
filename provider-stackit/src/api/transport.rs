//! Sends a request and counts it under the Go controller's metric names.

use tokio::time::Instant;

use ccm_core::{Answer, Call, Error, Http, Metric, Metrics, Result, Setup, excerpt};
use reqwest::header::USER_AGENT;
use reqwest::{Method, RequestBuilder, Url};
use serde_json::Value;

/// A longer error is not decoded. There is room for one that quotes a large request.
const LONGEST_ERROR: usize = 256 << 10;
const LABELS: &[&str] = &["component", "host", "method", "operation", "status_code"];
const REQUESTS: Metric =
    Metric::counter("stackit_api_http_requests_total", LABELS, "Requests to STACKIT's APIs");
const ERRORS: Metric = Metric::counter(
    "stackit_api_http_errors_total",
    LABELS,
    "Requests that got no answer or a status of 400 or more, expected 404s included",
);
const DURATION: Metric = Metric::histogram(
    "stackit_api_http_request_duration_seconds",
    LABELS,
    &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0],
    "How long requests to STACKIT's APIs took",
);
pub(crate) const METRICS: &[Metric] = &[REQUESTS, ERRORS, DURATION];

#[derive(Clone)]
pub(crate) struct Transport {
    pub http: Http,
    metrics: Metrics,
}

impl Transport {
    pub fn new(setup: &Setup) -> Result<Self> {
        Ok(Self { http: setup.http().build()?, metrics: setup.metrics().clone() })
    }

    /// Sends the call that `prepare` makes of a request to `url`.
    pub async fn send<'a>(
        &'a self,
        operation: &str,
        method: &Method,
        url: &Url,
        prepare: impl FnOnce(RequestBuilder) -> Call<'a>,
    ) -> Result<Answer> {
        let request = self.http.request(method.clone(), url.clone());
        let agent = concat!("ccm-stackit/", env!("CARGO_PKG_VERSION"));
        let start = Instant::now();
        let response = prepare(request.header(USER_AGENT, agent)).send().await;

        let status = response.as_ref().map_or_else(Error::status, |response| Some(response.status));
        let code = status.map_or("network_error".to_owned(), |status| status.to_string());
        let host = url.authority();
        let labels = ["cloud-controller-manager", host, method.as_str(), operation, &code];
        self.metrics.increment(&REQUESTS, &labels);
        self.metrics.observe(&DURATION, &labels, start.elapsed());
        if status.is_none_or(|status| status >= 400) {
            self.metrics.increment(&ERRORS, &labels);
        }
        response.map_err(|error| match status {
            None => error.remedy(format!("check the way to {host}")),
            Some(_) => error,
        })
    }
}

/// What an error response says, if it comes from one of STACKIT's APIs and not from a proxy.
pub(crate) fn explanation(response: &Answer) -> Option<String> {
    let body: Value = Some(response).filter(|it| it.body.len() <= LONGEST_ERROR)?.json().ok()?;
    let keys = ["message", "msg", "error_description", "error"];
    keys.iter().find_map(|key| body[key].as_str()).map(excerpt)
}

/// The error for a response that is no success.
pub(crate) fn refusal(response: &Answer) -> Error {
    let text = explanation(response).unwrap_or("no explanation from STACKIT".to_owned());
    // In the log only: an ID that differs each time would rewrite the condition at each retry.
    if let Some(request_id) = response.header("x-request-id") {
        tracing::info!(request_id, status = response.status, "STACKIT refused a request: {text}");
    }
    Error::from_status(response.status, text.trim_end_matches('.'))
}
