//! The made-up cloud on loopback, beside a real control plane.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use axum::extract::{Path, State};
use axum::http::{Method, StatusCode};
use axum::routing::{delete, get, put};
use axum::{Json, Router};
use sandbox::objects::{self, merged, text};
use sandbox::{ControlPlane, Controller, Invocation, Operation, Server, Traffic, lock, until};
use serde_json::{Value, json};

const RBAC: &str = "
{apiVersion: v1, kind: ServiceAccount, metadata: {name: acme, namespace: kube-system}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: acme}
rules:
  - {apiGroups: [''], resources: [nodes], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [''], resources: [services], verbs: [list, watch]}
  - {apiGroups: [''], resources: [nodes/status, services/status], verbs: [patch]}
  - {apiGroups: [''], resources: [events], verbs: [create, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: acme}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: acme}
subjects: [{kind: ServiceAccount, name: acme, namespace: kube-system}]";

#[derive(Default)]
pub struct Tables {
    pub balancers: BTreeMap<String, Value>,
    pub servers: BTreeMap<String, Value>,
    routes: Vec<Value>,
    routes_made: usize,
}

pub type Shared = Arc<Mutex<Tables>>;

impl Tables {
    /// Like a real route table, it takes one route for each destination.
    fn add_route(&mut self, route: Value) -> Result<Json<Value>, StatusCode> {
        if self.routes.iter().any(|other| other["cidr"] == route["cidr"]) {
            return Err(StatusCode::CONFLICT);
        }
        self.routes_made += 1;
        self.routes.push(merged(route, json!({"id": format!("route/{}", self.routes_made)})));
        Ok(Json(json!({})))
    }
}

pub fn api(tables: Shared) -> Router {
    let servers = async |State(tables): State<Shared>| {
        Json(json!(Vec::from_iter(lock(&tables).servers.values())))
    };
    let routes = async |State(tables): State<Shared>| Json(lock(&tables).routes.clone());
    let add = async |State(tables): State<Shared>, Json(route): Json<Value>| {
        lock(&tables).add_route(route)
    };
    let remove = async |State(tables): State<Shared>, Path(id): Path<String>| {
        lock(&tables).routes.retain(|route| route["id"] != id);
        Json(json!({}))
    };
    let balancers = async |State(tables): State<Shared>| Json(lock(&tables).balancers.clone());
    let store =
        async |State(tables): State<Shared>, Path(name): Path<String>, Json(spec): Json<Value>| {
            let balancer = merged(spec, json!({"address": "192.0.2.1"}));
            lock(&tables).balancers.insert(name, balancer.clone());
            Json(balancer)
        };
    let discard = async |State(tables): State<Shared>, Path(name): Path<String>| {
        Json(lock(&tables).balancers.remove(&name))
    };
    Router::new()
        .route("/balancers", get(balancers))
        .route("/balancers/{name}", put(store).delete(discard))
        .route("/servers", get(servers))
        .route("/routes", get(routes).post(add))
        .route("/routes/{id}", delete(remove))
        .with_state(tables)
}

pub struct Acme {
    pub cluster: ControlPlane,
    pub traffic: Traffic,
    pub command: Invocation,
    pub tables: Shared,
    _server: Server,
}

impl Acme {
    pub async fn start() -> Result<Self> {
        let (cluster, traffic, tables) =
            (ControlPlane::start().await?, Traffic::default(), Shared::default());
        let server = traffic.serve(api(tables.clone()), |request, _| match request.method {
            Method::GET => Operation::list(request.uri.path()),
            Method::POST | Method::PUT => Operation::write("create"),
            _ => Operation::write("delete"),
        });
        let (server, identity) = (server.await?, cluster.identity(RBAC).await?);
        let command = Invocation::new(env!("CARGO_BIN_EXE_ccm-acme")).args(&[
            &format!("--acme-url={}", server.url()),
            &format!("--kubeconfig={}", identity.kubeconfig.display()),
            "--cluster-cidr=10.244.0.0/16,fd00::/48",
        ]);
        Ok(Self { cluster, traffic, command, tables, _server: server })
    }

    pub fn run(&self, flags: &[&str]) -> Result<Controller> {
        self.command.clone().args(flags).spawn_with_metrics()
    }

    /// Its IPv6 address ends as `ip` does.
    pub fn set_server(&self, name: &str, ip: &str, state: &str) {
        let ips = [ip.to_owned(), ip.replace("10.0.0.", "fd01::")];
        let server = json!({"name": name, "ips": ips, "state": state});
        lock(&self.tables).servers.insert(name.into(), server);
    }

    /// Adds a server, and waits until a running controller has initialised its Node.
    pub async fn join(&self, name: &str, ip: &str) -> Result<()> {
        self.set_server(name, ip, "running");
        self.cluster.add_node(&objects::node(name)).await?;
        self.cluster.initialized(name).await.map(drop)
    }

    /// An empty `ip` makes a blackhole.
    pub fn add_route(&self, cidr: &str, server: &str, ip: &str) {
        assert!(
            lock(&self.tables).add_route(json!({"cidr": cidr, "server": server, "ip": ip})).is_ok()
        );
    }

    pub fn clear_routes(&self) {
        lock(&self.tables).routes.clear();
    }

    /// Waits until the table holds just these routes, each as `cidr>ip`.
    pub async fn routes_become(&self, expected: &[&str]) -> Result<()> {
        until(&format!("the routes are {expected:?}"), || async {
            let line = |route: &Value| format!("{}>{}", text(&route["cidr"]), text(&route["ip"]));
            let routes: Vec<_> = lock(&self.tables).routes.iter().map(line).collect();
            let is_there = |line: &&str| routes.iter().any(|route| route == line);
            ensure!(
                routes.len() == expected.len() && expected.iter().all(is_there),
                "they are {routes:?}"
            );
            Ok(true)
        })
        .await
    }
}
