//! A model of `kube-apiserver` and `etcd`, for a [`Run`](crate::Run).
//!
//! It does what our controllers can observe, and `tests/sandbox/contract.rs` holds it against the
//! real server. It has no admission, schemas or field managers, and never reads from a stale cache.
//! A namespace need not exist, and is deleted at once.

mod access;
mod failure;
mod kinds;
mod patch;
mod read;
mod request;
mod selector;
mod services;
mod store;
mod validation;
mod write;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, StatusCode, header};
use serde_json::{Value, json};

pub(crate) use access::ADMIN_TOKEN;
pub(crate) use request::classify;
pub use store::Commit;

use self::access::Access;
use self::failure::Failure;
use self::kinds::Kinds;
use self::request::{Request, Target, Verb};
use self::store::{Snapshot, Store};
use crate::lock;

/// How often the real server checks that `default/kubernetes` exists.
const REPAIR_PERIOD: Duration = Duration::from_secs(10);

/// The model behind [`ControlPlane::in_memory`](crate::ControlPlane::in_memory).
#[derive(Clone)]
pub struct ApiServer(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    kinds: Kinds,
    store: Store,
    access: Access,
    backup: Option<(Snapshot, Kinds)>,
    is_stopped: bool,
}

impl ApiServer {
    pub(crate) fn new() -> Self {
        let mut state = State::default();
        state.add_missing_builtins();
        Self(Arc::new(Mutex::new(state)))
    }

    /// The objects of a resource such as `services`, in the order of their namespaces and names.
    pub fn objects(&self, resource: &str) -> Vec<Arc<Value>> {
        lock(&self.0).store.all(resource).map(|object| object.value.clone()).collect()
    }

    /// The newest resource version. A restore takes it back.
    pub fn revision(&self) -> u64 {
        lock(&self.0).store.revision()
    }

    /// Calls `observer` at every write that changes an object, though not at a restore. It must not
    /// call this model.
    pub fn observe(&self, observer: impl FnMut(&Commit) + Send + 'static) {
        lock(&self.0).store.observe(Box::new(observer));
    }

    /// Forgets the past, so that a watch or a listing that continues from there gets 410 Gone.
    pub fn compact(&self) {
        lock(&self.0).store.compact();
    }

    /// Ends every watch in good order, as its timeout would.
    pub fn break_watches(&self) {
        lock(&self.0).store.end_watches();
    }

    pub(crate) fn stop(&self) {
        let mut state = lock(&self.0);
        state.is_stopped = true;
        state.store.cut_watches();
    }

    /// A new server's watch cache knows nothing of the time before it started.
    pub(crate) fn start(&self) {
        let mut state = lock(&self.0);
        state.is_stopped = false;
        state.store.compact();
        state.add_missing_builtins();
    }

    pub(crate) fn back_up(&self) {
        let mut state = lock(&self.0);
        state.backup = Some((state.store.snapshot(), state.kinds.clone()));
    }

    pub(crate) fn restore(&self) -> Result<()> {
        let mut state = lock(&self.0);
        let (snapshot, kinds) = state.backup.clone().context("there is no backup")?;
        state.store.restore(snapshot);
        state.kinds = kinds;
        state.access.forget_grants();
        Ok(())
    }

    /// The response to a request, or `None` while the server is stopped.
    pub(crate) async fn respond(self, request: axum::extract::Request) -> Option<Response> {
        let (parts, body) = request.into_parts();
        let body = axum::body::to_bytes(body, usize::MAX).await.ok()?;
        let mut state = lock(&self.0);
        let outcome = (!state.is_stopped).then(|| self.handle(&mut state, &parts, &body))?;
        Some(outcome.unwrap_or_else(Failure::into_response))
    }

    fn handle(&self, state: &mut State, parts: &Parts, body: &[u8]) -> Result<Response, Failure> {
        let user = state.access.authenticate(&parts.headers)?;
        let Some(target) = Target::of(parts) else {
            return Ok(reply(StatusCode::OK, state.kinds.discover(parts.uri.path())?.to_string()));
        };
        state.access.authorize(&state.store, &user, &target)?;
        let body = match body {
            [] => Value::Null,
            body => serde_json::from_slice(body).map_err(Failure::bad_request)?,
        };
        let kind = state.kinds.find(&target).ok_or_else(Failure::unknown_path)?;
        let request = Request { kind: &kind, target: &target, user: &user };
        if let Some(review) = state.access.review(&state.store, &request, &body) {
            return Ok(reply(StatusCode::CREATED, review?.to_string()));
        }
        if !matches!(target.subresource, "" | "status") {
            return Err(Failure::unknown_path());
        }
        let (status, body) = match target.verb {
            Verb::Get => (StatusCode::OK, state.existing(&request)?.json()),
            Verb::List => (StatusCode::OK, read::list(&state.store, &request)?),
            Verb::Watch => {
                let events = read::watch(self, &mut state.store, &request)?;
                return Ok(reply(StatusCode::OK, events));
            }
            Verb::Create => state.create(&request, body)?,
            Verb::Update => state.update(&request, body)?,
            Verb::Patch => state.patch(&request, &parts.headers, body)?,
            Verb::Delete => {
                if (target.resource, target.name) == ("services", "kubernetes") {
                    self.repair_later();
                }
                state.delete(&request, &body)?
            }
        };
        Ok(reply(status, body))
    }

    fn repair_later(&self) {
        let state = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            tokio::time::sleep(REPAIR_PERIOD.mul_f64(fastrand::f64())).await;
            let Some(state) = state.upgrade() else { return };
            let mut state = lock(&state);
            if !state.is_stopped {
                state.add_missing_builtins();
            }
        });
    }
}

impl State {
    /// Makes the objects that the API server itself keeps in being.
    fn add_missing_builtins(&mut self) {
        let namespaces = ["default", "kube-node-lease", "kube-public", "kube-system"]
            .map(|name| ("namespaces", json!({"metadata": {"name": name}})));
        let service = json!({
            "metadata": {
                "name": "kubernetes", "namespace": "default",
                "labels": {"component": "apiserver", "provider": "kubernetes"},
            },
            "spec": {
                "clusterIP": "10.96.0.1",
                "ports": [{"name": "https", "port": 443, "targetPort": 6443}],
            },
        });
        let others = [("services", service), ("roles", access::authentication_reader())];
        for (resource, object) in namespaces.into_iter().chain(others) {
            let Some(kind) = self.kinds.by_plural(resource) else { continue };
            let namespace = crate::objects::text(&object["metadata"]["namespace"]).to_owned();
            let target = Target { namespace: &namespace, resource, ..Target::default() };
            // The only failure is that the object exists.
            self.create(&Request { kind: &kind, target: &target, user: access::SERVER }, object)
                .ok();
        }
    }
}

fn reply(status: StatusCode, body: impl Into<Body>) -> Response {
    let json = HeaderValue::from_static("application/json");
    (status, [(header::CONTENT_TYPE, json)], body.into()).into_response()
}

/// The status and body of the response to a write.
type Written = Result<(StatusCode, Bytes), Failure>;
