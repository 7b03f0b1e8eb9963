//! What each path serves, once the caller is known to be allowed.

use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE as METRICS;
use serde_json::{Value, json};

use super::probes::Probes;
use crate::Metrics;
use crate::health::{Health, Probe};

pub(super) type Response = http::Response<String>;

/// What the servers show.
pub(crate) struct Pages {
    health: Health,
    metrics: Metrics,
    configz: String,
    probes: Probes,
}

impl Pages {
    /// `configz` is the effective configuration, which must hold no secret.
    pub(crate) fn new(health: Health, metrics: Metrics, configz: Value) -> Self {
        let configz = json!({ "cloudcontrollermanager.config.k8s.io": configz }).to_string();
        Self { health, metrics, configz, probes: Probes::default() }
    }

    pub(super) fn any(&self, request: &Parts) -> Response {
        if ![Method::GET, Method::HEAD].contains(&request.method) {
            return text(StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD are served\n");
        }
        match request.uri.path() {
            "/metrics" => page(StatusCode::OK, METRICS, self.metrics.render()),
            "/metrics/slis" => page(StatusCode::OK, METRICS, self.probes.slis.render()),
            "/configz" => page(StatusCode::OK, "application/json", self.configz.clone()),
            path => {
                self.probe(path, request.uri.query().unwrap_or_default()).unwrap_or_else(not_found)
            }
        }
    }

    pub(super) fn metrics_only(&self, request: &Parts) -> Response {
        if request.uri.path() == "/metrics" { self.any(request) } else { not_found() }
    }

    fn probe(&self, path: &str, query: &str) -> Option<Response> {
        let path = path.strip_prefix('/')?;
        let (probe, check) = path.split_once('/').unwrap_or((path, ""));
        let checks = self.health.run(match probe {
            "healthz" | "livez" => Probe::Liveness,
            "readyz" => Probe::Readiness,
            _ => return None,
        });
        let (status, report) = match check {
            "" => self.probes.all(probe, checks, query),
            check => self.probes.one(probe, checks, check)?,
        };
        Some(text(status, report))
    }
}

fn not_found() -> Response {
    text(StatusCode::NOT_FOUND, "there is no such page\n")
}

pub(super) fn text(status: StatusCode, body: impl Into<String>) -> Response {
    page(status, "text/plain; charset=utf-8", body.into())
}

fn page(status: StatusCode, content_type: &'static str, body: String) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
