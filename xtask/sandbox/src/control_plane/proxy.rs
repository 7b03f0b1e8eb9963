//! Passing requests on to the API server, so that a [`Traffic`] can stand in front of it.

use anyhow::Result;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::{StatusCode, header};

use super::ControlPlane;
use crate::{Server, Traffic, api_server};

impl ControlPlane {
    /// Opens another way to the API server, on which requests meet the faults of `traffic`. Its
    /// operations are named as `list nodes` and `patch services/status`.
    pub async fn serve_behind(&self, traffic: &Traffic) -> Result<Server> {
        let cluster = self.clone();
        let routes =
            axum::Router::new().fallback(async move |request| cluster.forward(request).await);
        traffic.serve_tls(routes, api_server::classify).await
    }

    /// Forwards a request with the caller's own token, so that RBAC applies. A watch streams through.
    pub async fn forward(&self, request: Request) -> Response {
        self.try_forward(request).await.unwrap_or_else(|_| StatusCode::BAD_GATEWAY.into_response())
    }

    async fn try_forward(&self, request: Request) -> Result<Response> {
        let (parts, body) = request.into_parts();
        let mut outgoing = http::Request::builder().method(parts.method).uri(parts.uri);
        for name in
            [header::AUTHORIZATION, header::ACCEPT, header::CONTENT_TYPE, header::USER_AGENT]
        {
            if let Some(value) = parts.headers.get(&name) {
                outgoing = outgoing.header(name, value);
            }
        }
        self.send(outgoing.body(axum::body::to_bytes(body, usize::MAX).await?)?).await
    }
}
