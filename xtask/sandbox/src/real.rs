//! A cloud's real server in the place of its simulator, for `cargo xtask live`, `bench` and `takeover`.

use std::ops::Range;

use anyhow::Result;
use async_trait::async_trait;
use axum::Router;
use axum::body::Bytes;
use axum::response::{IntoResponse, Response};
use http::header::{CONNECTION, HOST, TRANSFER_ENCODING};
use http::request::Parts;
use http::{StatusCode, Uri};

use crate::{Options, Simulator, http_client};

/// A test server's API, and an admin's keys.
#[derive(Clone)]
pub struct RealServer {
    /// As a cloud-config would give it.
    pub url: String,
    /// The public half of the keys.
    pub key: String,
    /// The secret half.
    pub secret: String,
}

/// A kind of account and network that a cluster can have on a real server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setup {
    /// As `--setup` takes it.
    pub name: &'static str,
    /// The scenarios of `live` that need something which this setup lacks.
    pub omits: &'static [&'static str],
}

/// A [`Simulator`] that plays the operator of a real server. It makes what a cluster needs there,
/// touches nothing else, and removes it in [`Simulator::close`].
#[async_trait]
pub trait Real: Simulator + Sized {
    /// The first is the default.
    const SETUPS: &[Setup];

    /// Makes an account with no machine and no load balancer.
    async fn connect(server: &RealServer, setup: Setup, options: Options) -> Result<Self>;

    /// Sends each seed's requests to the server and to the simulator, and describes how they differ.
    async fn differences(&self, seeds: Range<u64>) -> Result<Vec<String>>;
}

impl RealServer {
    /// Routes for [`Traffic::serve`](crate::Traffic::serve) that pass each request on to this server,
    /// so that a controller's calls are counted and can meet faults. If it is down, they give 502.
    pub fn proxy(&self) -> Result<Router> {
        let (client, url) = (http_client()?, self.url.parse::<Uri>()?);
        let scheme = url.scheme_str().unwrap_or("http");
        let origin = format!("{scheme}://{}", url.authority().map_or("", |it| it.as_str()));
        Ok(Router::new().fallback(async move |request: Parts, body: Bytes| {
            let response = pass_on(&client, &origin, request, body).await;
            response.unwrap_or_else(|_| StatusCode::BAD_GATEWAY.into_response())
        }))
    }

    /// The API's URL through a [`proxy`](Self::proxy) that listens at `origin`.
    pub fn url_at(&self, origin: &str) -> Result<String> {
        Ok(format!("{origin}{}", self.url.parse::<Uri>()?.path()))
    }
}

async fn pass_on(
    client: &reqwest::Client,
    origin: &str,
    Parts { method, uri, mut headers, .. }: Parts,
    body: Bytes,
) -> Result<Response> {
    if let Some(host) = headers.remove(HOST) {
        headers.insert("x-forwarded-host", host);
    }
    let url = format!("{origin}{}", uri.path_and_query().map_or("/", |it| it.as_str()));
    let response = client.request(method, url).headers(headers).body(body).send().await?;
    let (status, mut headers) = (response.status(), response.headers().clone());
    for hop_by_hop in [CONNECTION, TRANSFER_ENCODING] {
        headers.remove(hop_by_hop);
    }
    Ok((status, headers, response.bytes().await?).into_response())
}
