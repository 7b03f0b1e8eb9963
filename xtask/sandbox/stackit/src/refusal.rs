//! Error answers, in the shape of the API that gives them.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;

/// An error of the load balancer API, which reports gRPC codes.
#[derive(Debug, PartialEq)]
pub(crate) enum Refusal {
    Invalid(String),
    NotFound(&'static str),
    Conflict(String),
    Forbidden,
    /// A full quota or a rate limit, which share one status.
    Exhausted(&'static str),
}

impl Refusal {
    /// A 400, or a 409 if `conflict`.
    pub fn rejected(conflict: bool, message: impl Into<String>) -> Self {
        if conflict { Self::Conflict(message.into()) } else { Self::Invalid(message.into()) }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (status, code, message) = match self {
            Self::Invalid(message) => (StatusCode::BAD_REQUEST, 3, message),
            Self::NotFound(what) => (StatusCode::NOT_FOUND, 5, format!("{what} not found")),
            Self::Conflict(message) => (StatusCode::CONFLICT, 10, message),
            Self::Forbidden => (StatusCode::FORBIDDEN, 7, "permission denied".to_owned()),
            Self::Exhausted(message) => (StatusCode::TOO_MANY_REQUESTS, 8, message.to_owned()),
        };
        (status, Json(json!({"code": code, "message": message, "details": []}))).into_response()
    }
}

/// An error of the IaaS API.
pub(crate) fn iaas_error(status: StatusCode, message: &str) -> Response {
    (status, Json(json!({"code": status.as_u16(), "msg": message}))).into_response()
}
