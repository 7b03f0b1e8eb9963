//! The two HTTP front ends, and the names that their calls have in the traffic log.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{AppendHeaders, Html, IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sandbox::{Operation, Server, Traffic, lock};
use serde_json::json;
use tokio::sync::Notify;

use crate::cattle::{Cattle, Query, Request};
use crate::metadata::{Metadata, as_text};

const DEFAULT_WAIT_SECONDS: u64 = 60;
const LONGEST_WAIT_SECONDS: u64 = 120;

/// What both servers respond from. Where both locks are held, `cattle` is taken first.
#[derive(Default)]
pub struct Shared {
    pub cattle: Mutex<Cattle>,
    pub metadata: Mutex<Metadata>,
    reloaded: Notify,
}

impl Shared {
    /// Gives the metadata a new version, which ends the long polls.
    pub fn reload_metadata(&self) {
        lock(&self.metadata).revision += 1;
        self.reloaded.notify_waiters();
    }
}

pub async fn serve_cattle(shared: Arc<Shared>, traffic: &Traffic) -> Result<Server> {
    let routes =
        Router::new().fallback(cattle).layer(DefaultBodyLimit::disable()).with_state(shared);
    traffic.serve(routes, |request, _| cattle_operation(request)).await
}

pub async fn serve_metadata(shared: Arc<Shared>, traffic: &Traffic) -> Result<Server> {
    let routes = Router::new().fallback(axum::routing::get(metadata)).with_state(shared);
    let classify = |request: &Parts, _: &[u8]| {
        let name = request.uri.path().splitn(3, '/').nth(2).unwrap_or_default().to_owned();
        if query_of(&request.uri).get("wait").is_some() {
            Operation::watch(name)
        } else {
            Operation::read(name)
        }
    };
    traffic.serve(routes, classify).await
}

/// Such as `list hosts`, `find hosts` (by uuid), `create stacks` or `activate externalservices`.
pub fn cattle_operation(request: &Parts) -> Operation {
    let query = query_of(&request.uri);
    let segments: Vec<&str> =
        request.uri.path().split('/').filter(|segment| !segment.is_empty()).skip(1).collect();
    let path = if let ["projects", _, path @ ..] = &segments[..] { path } else { &segments[..] };
    match (&request.method, path) {
        (_, []) => Operation::read("get root"),
        (&Method::GET, ["hosts"]) if query.get("uuid").is_some() => Operation::read("find hosts"),
        (&Method::GET, [collection] | [_, _, collection]) => {
            Operation::list(format!("list {collection}"))
        }
        (&Method::GET, [collection, ..]) => Operation::read(format!("get {collection}")),
        (&Method::PUT, [collection, ..]) => Operation::write(format!("update {collection}")),
        (&Method::DELETE, [collection, ..]) => Operation::write(format!("delete {collection}")),
        (_, [collection, ..]) => {
            Operation::write(format!("{} {collection}", query.get("action").unwrap_or("create")))
        }
    }
}

fn query_of(uri: &Uri) -> Query {
    Query::parse(uri.query().unwrap_or_default())
}

fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn names_json(headers: &HeaderMap, name: &str) -> bool {
    header_text(headers, name).is_some_and(|value| value.contains("application/json"))
}

fn basic_credentials(headers: &HeaderMap) -> Option<(String, String)> {
    let encoded = header_text(headers, "authorization")?.strip_prefix("Basic ")?;
    let pair = String::from_utf8(STANDARD.decode(encoded).ok()?).ok()?;
    pair.split_once(':').map(|(access, secret)| (access.to_owned(), secret.to_owned()))
}

async fn cattle(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let has = |name, part| header_text(&headers, name).is_some_and(|value| value.contains(part));
    if has("user-agent", "Mozilla") && has("accept", "*/*") {
        return Html("<!DOCTYPE html><title>Rancher API</title>").into_response();
    }
    if !body.is_empty() && !names_json(&headers, "content-type") {
        return StatusCode::UNSUPPORTED_MEDIA_TYPE.into_response();
    }
    let response = lock(&shared.cattle).serve(&Request {
        method: method.as_str(),
        path: uri.path(),
        query: query_of(&uri),
        credentials: basic_credentials(&headers),
        enforces_authentication: header_text(&headers, "x-enforce-authentication") == Some("true"),
        project_header: header_text(&headers, "x-api-project-id"),
        body: &body,
    });
    let status = StatusCode::from_u16(response.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let identity = AppendHeaders(response.headers);
    (status, identity, [(header::CONTENT_TYPE, "application/json")], response.body).into_response()
}

async fn metadata(State(shared): State<Arc<Shared>>, uri: Uri, headers: HeaderMap) -> Response {
    let query = query_of(&uri);
    let look = || {
        let cattle = lock(&shared.cattle);
        lock(&shared.metadata).lookup(&cattle.project, uri.path())
    };
    if let (Some("true"), Some(old)) = (query.get("wait"), query.get("value")) {
        let seconds =
            query.get("maxWait").and_then(|text| text.parse().ok()).filter(|seconds| *seconds > 0);
        let longest =
            Duration::from_secs(seconds.unwrap_or(DEFAULT_WAIT_SECONDS).min(LONGEST_WAIT_SECONDS));
        let change = async {
            loop {
                let reloaded = shared.reloaded.notified();
                if look().is_ok_and(|value| as_text(&value) != old) {
                    break;
                }
                reloaded.await;
            }
        };
        tokio::time::timeout(longest, change).await.ok();
    }
    // Like the real server, it never labels its JSON as such.
    match (look(), names_json(&headers, "accept")) {
        (Ok(value), true) => value.to_string().into_response(),
        (Ok(value), false) => as_text(&value).into_response(),
        (Err(message), true) => {
            let body = json!({"code": 404, "message": message, "type": "error"});
            (StatusCode::NOT_FOUND, body.to_string()).into_response()
        }
        (Err(message), false) => (StatusCode::NOT_FOUND, message).into_response(),
    }
}
