//! One replica's own way to the API server, which shows who wrote what and can spoil any request.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{Method, Uri};
use axum::response::Response;
use futures::StreamExt;
use sandbox::{ControlPlane, Operation, Scratch, Server, Stage, Traffic, kubeconfig, lock};
use tokio_util::sync::CancellationToken;

/// The operation of every Lease request. They count as no write, and are spared random faults.
pub const LEASE: &str = "lease";

pub struct Gateway {
    pub traffic: Traffic,
    pub kubeconfig: PathBuf,
    watches: Arc<Mutex<Watches>>,
    _server: Server,
    _dir: Scratch,
}

#[derive(Default)]
struct Watches {
    /// The paths that were ever watched, and those whose next watch is to be too old.
    seen: BTreeSet<String>,
    expired: BTreeSet<String>,
    end: CancellationToken,
}

impl Gateway {
    pub async fn open(stage: &Stage) -> Result<Self> {
        let (traffic, watches, dir) =
            (Traffic::default(), Arc::<Mutex<Watches>>::default(), Scratch::new()?);
        let (cluster, shared) = (stage.cluster.clone(), watches.clone());
        let routes = axum::Router::new()
            .fallback(async move |request| forward(&cluster, &shared, request).await);
        let (server, identity) = (traffic.serve_tls(routes, classify).await?, &stage.identity);
        let config = kubeconfig(
            &server.url(),
            server.ca_pem().unwrap_or_default(),
            &identity.token,
            &identity.namespace,
        );
        Ok(Self {
            traffic,
            kubeconfig: dir.write("kubeconfig", config)?,
            watches,
            _server: server,
            _dir: dir,
        })
    }

    /// Ends every watch, and has the API server answer its renewal with 410 Gone.
    pub fn expire_watches(&self) {
        let mut watches = lock(&self.watches);
        watches.expired = watches.seen.clone();
        std::mem::take(&mut watches.end).cancel();
    }
}

fn is_watch(uri: &Uri) -> bool {
    uri.query()
        .is_some_and(|query| query.split('&').any(|pair| matches!(pair, "watch=true" | "watch=1")))
}

/// No listing is an [`Operation::list`]: an API server that lies about its objects cannot be survived.
fn classify(request: &Parts, _body: &[u8]) -> Operation {
    let path = request.uri.path();
    match request.method {
        _ if path.contains("/leases") => Operation::read(LEASE),
        _ if is_watch(&request.uri) => Operation::watch("WATCH"),
        Method::GET => Operation::read("GET"),
        _ if path.ends_with("reviews") => Operation::read("REVIEW"),
        _ => Operation::write(request.method.as_str()),
    }
}

async fn forward(
    cluster: &ControlPlane,
    watches: &Mutex<Watches>,
    mut request: Request,
) -> Response {
    if !is_watch(request.uri()) {
        return cluster.forward(request).await;
    }
    let path = request.uri().path().to_owned();
    let end = {
        let mut watches = lock(watches);
        if watches.expired.remove(&path) {
            *request.uri_mut() =
                format!("{path}?watch=true&resourceVersion=1").parse().unwrap_or_default();
        }
        watches.seen.insert(path);
        watches.end.clone().cancelled_owned()
    };
    cluster
        .forward(request)
        .await
        .map(|body| Body::from_stream(body.into_data_stream().take_until(end)))
}
