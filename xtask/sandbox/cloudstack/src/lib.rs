//! A CloudStack management server on loopback.
//!
//! It checks signatures, roles and versions, cuts listings at the page size, runs asynchronous
//! jobs, and enforces the rules of isolated networks and of VPCs. [`RealCloudStack`] puts Apache's
//! own server in its place.

mod call;
mod client;
mod commands;
mod differential;
mod fault;
mod jobs;
mod launch;
mod locks;
mod model;
mod plain;
mod real;
mod records;
mod role;
mod router;
mod server;
mod simulator;
mod spec;
mod throttle;
mod variety;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use axum::extract::{DefaultBodyLimit, Form};
use axum::http::{Method, StatusCode, request::Parts};
use axum::{Json, Router, routing};
use sandbox::{Operation, Options, Server, Traffic, lock};

use crate::client::Client;
use crate::fault::Fault;
use crate::plain::Place;
pub use crate::real::RealCloudStack;
pub use crate::role::Role;
use crate::spec::Spec;
pub use crate::variety::Variety;
pub use model::{Cloud, Settings};
pub use records::*;

/// Jetty's default limit on a form.
const LARGEST_FORM: usize = 200_000;

/// The time between reading an ACL list's highest number and writing the next, with no lock held.
const NUMBERING_TIME: Duration = Duration::from_millis(10);

/// The running simulator.
pub struct CloudStack {
    cloud: Arc<Mutex<Cloud>>,
    traffic: Traffic,
    server: Server,
    rotations: AtomicUsize,
    /// The ids of what [`sandbox::Simulator::add_foreign`] made.
    foreign_addresses: Mutex<Vec<String>>,
}

impl CloudStack {
    /// Serves HTTP. Unlike [`sandbox::Simulator::start`], it needs no cluster.
    pub async fn serve(options: Options) -> Result<Self> {
        Self::listen(options, false).await
    }

    /// Serves HTTPS with a certificate that nothing trusts.
    pub async fn serve_untrusted_tls() -> Result<Self> {
        Self::listen(Options::default(), true).await
    }

    async fn listen(options: Options, tls: bool) -> Result<Self> {
        let cloud = Arc::new(Mutex::new(Cloud::default()));
        lock(&cloud).settings.job_time = options.job_time;
        let traffic = Traffic::default();
        traffic.set_latency(options.latency);
        let routes = routes(cloud.clone(), Spec::from_environment()?.map(Arc::new));
        let server = if tls {
            traffic.serve_tls(routes, classify).await?
        } else {
            traffic.serve(routes, classify).await?
        };
        Ok(Self {
            cloud,
            traffic,
            server,
            rotations: AtomicUsize::new(0),
            foreign_addresses: Mutex::default(),
        })
    }

    /// The cloud's state, with every job that is due carried out.
    pub fn state(&self) -> MutexGuard<'_, Cloud> {
        let mut cloud = lock(&self.cloud);
        cloud.finish_due_jobs();
        cloud
    }

    /// The API's endpoint.
    pub fn url(&self) -> String {
        format!("{}/client/api", self.server.url())
    }

    /// A cloud-config with the newest keys, as the CloudStack Kubernetes Service writes it.
    pub fn config(&self) -> String {
        launch::config(&self.url(), &self.keys(), self.project().as_deref())
    }

    fn keys(&self) -> (String, String) {
        model::key_pair(self.rotations.load(Ordering::Relaxed))
    }

    fn project(&self) -> Option<String> {
        let cloud = self.state();
        cloud.settings.in_project.then(|| cloud.project.clone())
    }

    fn client(&self) -> Result<(Client, Place)> {
        let (client, cloud) =
            (Client::new(&self.url(), self.keys(), self.project())?, self.state());
        Ok((client, Place { network: cloud.network.clone(), vpc: cloud.vpc().map(str::to_owned) }))
    }
}

fn routes(cloud: Arc<Mutex<Cloud>>, spec: Option<Arc<Spec>>) -> Router {
    let handler = async move |method: Method, Form(parameters): Form<Vec<(String, String)>>| {
        let command = parameters
            .iter()
            .find(|(name, _)| name == "command")
            .map_or("", |(_, command)| command);
        locks::pass(&cloud, &call::Call::new(&parameters)).await;
        let mut numbers = None;
        if command == "createNetworkACL" {
            numbers = Some(lock(&cloud).highest_acl_numbers());
            tokio::time::sleep(NUMBERING_TIME).await;
        }
        let (mut status, mut body) = {
            let mut cloud = lock(&cloud);
            cloud.acl_numbers_read = numbers.unwrap_or_default();
            cloud.respond(method == Method::POST, &parameters)
        };
        if let Some(Err(violation)) =
            spec.filter(|_| status == 200).map(|spec| spec.check(command, &parameters, &body))
        {
            let fault =
                Fault::new(400, format!("{command} departs from listApis.json: {violation}"));
            (status, body) = (fault.code, serde_json::json!({"errorresponse": fault.to_json()}));
        }
        (StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), Json(body))
    };
    Router::new()
        .route("/client/api", routing::any(handler))
        .layer(DefaultBodyLimit::max(LARGEST_FORM))
}

fn classify(request: &Parts, body: &[u8]) -> Operation {
    let body = String::from_utf8_lossy(body);
    let pairs =
        || request.uri.query().unwrap_or(&body).split('&').filter_map(|pair| pair.split_once('='));
    let command = pairs().find(|(name, _)| *name == "command").map_or("", |(_, command)| command);
    let names_one = command != "listLoadBalancerRuleInstances"
        && pairs().any(|(name, _)| name == "id" || name == "ipaddress");
    match command {
        _ if commands::changes_state(command) => Operation::write(command),
        "queryAsyncJobResult" | "listCapabilities" => Operation::read(command),
        _ if names_one => Operation::read(command),
        _ => Operation::list(command),
    }
}
