//! Routes that pass requests on to the API server, for a cloud that is itself Kubernetes.

use anyhow::Result;
use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::{StatusCode, header};

use super::ControlPlane;

impl ControlPlane {
    /// A router that forwards everything with the caller's own token, so that RBAC applies. Watches
    /// stream through. Go clients send a token only over HTTPS: use [`crate::Traffic::serve_tls`].
    pub fn proxy(&self) -> Router {
        let cluster = self.clone();
        Router::new().fallback(async move |request: Request| {
            cluster
                .forward(request)
                .await
                .unwrap_or_else(|_| StatusCode::BAD_GATEWAY.into_response())
        })
    }

    /// Forwards one request, for a route that inspects or changes it first.
    pub async fn forward(&self, request: Request) -> Result<Response> {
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
        let answer = outgoing.body(axum::body::to_bytes(body, usize::MAX).await?).send().await?;
        Ok(http::Response::from(answer).map(Body::new))
    }
}
