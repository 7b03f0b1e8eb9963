//! What a provider's kubeconfig points at: it checks the token, plays the webhook and KubeVirt's
//! `guestosinfo`, and passes everything else to the real API server, whose RBAC then applies.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use axum::body::Bytes;
use axum::extract::{Path, Request, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, routing};
use sandbox::objects::name;
use sandbox::{Change, ControlPlane, Operation, Watch, lock};
use serde_json::{Value, json};

use crate::objects::{BALANCERS, HOSTNAME, annotation};
use crate::webhook;

/// Who a provider is to Harvester. It is no service account, so that its requests are not counted
/// among those to the guest cluster, whose API server Harvester's objects share.
pub const USER: &str = "cloud-provider";

const GUEST_OS_INFO: &str = "/apis/subresources.kubevirt.io/v1/namespaces/{namespace}\
    /virtualmachineinstances/{name}/guestosinfo";

type Objects = Arc<Mutex<BTreeMap<String, Value>>>;

/// Every token issued so far, and how many of the oldest are revoked.
#[derive(Default)]
pub struct Tokens {
    pub issued: Vec<String>,
    pub revoked: usize,
}

pub struct Front {
    cluster: ControlPlane,
    plays_webhook: bool,
    pub tokens: Mutex<Tokens>,
    vmis: Objects,
    doomed_vms: Objects,
    balancers: Objects,
    _watches: [Watch; 3],
}

impl Front {
    pub async fn start(cluster: &ControlPlane, plays_webhook: bool) -> Result<Arc<Self>> {
        let (vmis, vmi_watch) = follow(cluster, crate::VMIS, |_| true).await?;
        let (doomed_vms, vm_watch) = follow(cluster, crate::VMS, webhook::is_doomed).await?;
        let (balancers, balancer_watch) = follow(cluster, BALANCERS, |_| true).await?;
        Ok(Arc::new(Self {
            cluster: cluster.clone(),
            plays_webhook,
            tokens: Mutex::default(),
            vmis,
            doomed_vms,
            balancers,
            _watches: [vmi_watch, vm_watch, balancer_watch],
        }))
    }

    pub fn routes(self: &Arc<Self>) -> Router {
        Router::new()
            .route(GUEST_OS_INFO, routing::get(guest_os_info))
            .fallback(pass_on)
            .layer(from_fn_with_state(self.clone(), authenticate))
            .with_state(self.clone())
    }

    /// The body to store, or the reason for refusing it.
    fn admit(&self, request: &Parts, body: Bytes) -> Result<Bytes, String> {
        let is_reviewed = self.plays_webhook
            && request.uri.path().starts_with(BALANCERS)
            && matches!(request.method, Method::POST | Method::PUT);
        let parsed = is_reviewed.then(|| serde_json::from_slice::<Value>(&body).ok()).flatten();
        let Some(mut balancer) = parsed else { return Ok(body) };
        webhook::mutate(&mut balancer, lock(&self.vmis).values());
        let denial = match request.method {
            Method::POST => webhook::deny_create(&balancer, lock(&self.doomed_vms).values()),
            _ => lock(&self.balancers)
                .get(name(&balancer))
                .and_then(|old| webhook::deny_update(old, &balancer)),
        };
        denial.map_or_else(|| Ok(balancer.to_string().into()), Err)
    }
}

async fn follow(
    cluster: &ControlPlane,
    path: &str,
    keep: fn(&Value) -> bool,
) -> Result<(Objects, Watch)> {
    let objects = Objects::default();
    let shared = objects.clone();
    let watch = cluster.watch(path, move |change, object| {
        if change == Change::Applied && keep(&object) {
            lock(&shared).insert(name(&object).to_owned(), object);
        } else {
            lock(&shared).remove(name(&object));
        }
    });
    Ok((objects, watch.await?))
}

/// Names a call as `<verb> <resource>`, such as `update loadbalancers`.
pub fn classify(request: &Parts, _body: &[u8]) -> Operation {
    let within_namespace: Vec<_> = request.uri.path().split('/').skip(6).collect();
    let is_watch = request.uri.query().is_some_and(|query| query.contains("watch="));
    match (&request.method, &within_namespace[..]) {
        (&Method::GET, [resource]) if is_watch => Operation::watch(format!("watch {resource}")),
        (&Method::GET, [resource]) => Operation::list(format!("list {resource}")),
        (&Method::GET, [resource, _] | [_, _, resource]) => {
            Operation::read(format!("get {resource}"))
        }
        (&Method::POST, [resource]) => Operation::write(format!("create {resource}")),
        (&Method::PUT, [resource, _]) => Operation::write(format!("update {resource}")),
        (&Method::DELETE, [resource, _]) => Operation::write(format!("delete {resource}")),
        (&Method::GET, _) => Operation::read("get other"),
        _ => Operation::write("write other"),
    }
}

fn failure(code: StatusCode, reason: &str, message: &str) -> Response {
    let status = json!({
        "apiVersion": "v1", "kind": "Status", "status": "Failure",
        "reason": reason, "message": message, "code": code.as_u16(),
    });
    (code, Json(status)).into_response()
}

async fn authenticate(State(front): State<Arc<Front>>, request: Request, next: Next) -> Response {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let given = given.and_then(|value| value.strip_prefix("Bearer "));
    let is_known = {
        let tokens = lock(&front.tokens);
        tokens.issued[tokens.revoked..].iter().any(|token| Some(token.as_str()) == given)
    };
    if is_known {
        next.run(request).await
    } else {
        failure(StatusCode::UNAUTHORIZED, "Unauthorized", "Unauthorized")
    }
}

async fn guest_os_info(
    State(front): State<Arc<Front>>,
    Path((namespace, name)): Path<(String, String)>,
) -> Response {
    let path =
        format!("/apis/kubevirt.io/v1/namespaces/{namespace}/virtualmachineinstances/{name}");
    match front.cluster.find(&path).await {
        Ok(Some(vmi)) => match annotation(&vmi, HOSTNAME) {
            "" => {
                failure(StatusCode::CONFLICT, "Conflict", "VMI does not have guest agent connected")
            }
            hostname => {
                Json(json!({ "guestAgentVersion": "8.2.2", "hostname": hostname })).into_response()
            }
        },
        Ok(None) => failure(StatusCode::NOT_FOUND, "NotFound", "the VMI does not exist"),
        Err(_) => StatusCode::BAD_GATEWAY.into_response(),
    }
}

async fn pass_on(State(front): State<Arc<Front>>, request: Parts, body: Bytes) -> Response {
    let body = match front.admit(&request, body) {
        Ok(body) => body,
        // A denial has code 500, although trying again will not help.
        Err(reason) => {
            return failure(StatusCode::INTERNAL_SERVER_ERROR, "", &webhook::denial(&reason));
        }
    };
    let path = request.uri.path_and_query().map_or("/", |path| path.as_str());
    let mut outgoing =
        front.cluster.request(request.method.clone(), path).header("Impersonate-User", USER);
    for name in [header::ACCEPT, header::CONTENT_TYPE] {
        if let Some(value) = request.headers.get(&name) {
            outgoing = outgoing.header(name, value);
        }
    }
    let response = async { front.cluster.send(outgoing.body(body)?).await };
    response.await.unwrap_or_else(|_| StatusCode::BAD_GATEWAY.into_response())
}
