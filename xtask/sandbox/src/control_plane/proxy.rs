//! Passing requests on to the API server, so that a [`Traffic`](crate::Traffic) can stand in front of it.

use anyhow::Result;

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::{StatusCode, header};

use super::ControlPlane;

impl ControlPlane {
    /// Forwards a request with the caller's own token, so that RBAC applies. A watch streams through.
    pub async fn forward(&self, request: Request) -> Response {
        self.try_forward(request).await.unwrap_or_else(|_| StatusCode::BAD_GATEWAY.into_response())
    }

    async fn try_forward(&self, request: Request) -> Result<Response> {
        let (parts, body) = request.into_parts();
        let path = parts.uri.path_and_query().map_or("/", |path| path.as_str());
        let mut outgoing =
            self.0.http.request(parts.method.clone(), format!("{}{path}", self.url()));
        for name in
            [header::AUTHORIZATION, header::ACCEPT, header::CONTENT_TYPE, header::USER_AGENT]
        {
            if let Some(value) = parts.headers.get(&name) {
                outgoing = outgoing.header(name, value);
            }
        }
        let response = outgoing.body(axum::body::to_bytes(body, usize::MAX).await?).send().await?;
        Ok(http::Response::from(response).map(Body::new))
    }
}
