//! A Kubernetes control plane: a real `etcd` and `kube-apiserver` on loopback, or a model of them
//! in memory. There is no kubelet or controller manager.

mod audit;
mod client;
mod etcd;
mod identity;
mod proxy;
mod real;
mod watch;
mod workloads;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;

pub use audit::Request;
pub use client::Refusal;
pub use identity::{Identity, kubeconfig, yaml_documents};
pub use watch::{Change, Mirror, Watch};
pub use workloads::{Event, NODES, SERVICES};

use self::real::Real;
use crate::api_server::{ADMIN_TOKEN, ApiServer};
use crate::lock;
use crate::network::Binding;
use crate::pki::Pki;

/// A running control plane, and an administrator's client for it. It stops with its last clone.
#[derive(Clone)]
pub struct ControlPlane(Backend);

#[derive(Clone)]
enum Backend {
    Real(Arc<Real>),
    Model(Arc<Model>),
}

struct Model {
    server: ApiServer,
    url: String,
    ca_pem: String,
    _binding: Binding,
}

impl ControlPlane {
    /// Starts a real one, and waits until it is ready.
    pub async fn start() -> Result<Self> {
        Self::start_with(&[]).await
    }

    /// Starts a real one whose API server has more flags.
    pub async fn start_with(flags: &[&str]) -> Result<Self> {
        Ok(Self(Backend::Real(Arc::new(Real::start(flags).await?))))
    }

    /// Starts a model on the network of this thread's [`Run`](crate::Run). It has no files and no
    /// audit log.
    pub fn in_memory() -> Result<Self> {
        let network = crate::run::network().context("a model needs a Run on this thread")?;
        let server = ApiServer::new();
        let served = server.clone();
        let binding = network.bind(move |request| served.clone().respond(request));
        let (url, ca_pem) = (format!("https://{}", binding.address), Pki::unused_authority()?);
        Ok(Self(Backend::Model(Arc::new(Model { server, url, ca_pem, _binding: binding }))))
    }

    /// Starts a second control plane of the same sort.
    pub async fn another(&self) -> Result<Self> {
        match self.0 {
            Backend::Real(_) => Self::start().await,
            Backend::Model(_) => Self::in_memory(),
        }
    }

    /// The model, unless this control plane is real.
    pub fn model(&self) -> Option<&ApiServer> {
        match &self.0 {
            Backend::Real(_) => None,
            Backend::Model(model) => Some(&model.server),
        }
    }

    fn real(&self) -> Result<&Real> {
        match &self.0 {
            Backend::Real(real) => Ok(real),
            Backend::Model(_) => anyhow::bail!("a control plane in memory has no files"),
        }
    }

    /// Kills the API server. `etcd` keeps the data.
    pub fn stop_api_server(&self) {
        match &self.0 {
            Backend::Real(real) => real.stop_api_server(),
            Backend::Model(model) => model.server.stop(),
        }
    }

    /// Kills the API server if it runs, starts it on the same port, and waits until it is ready.
    pub async fn restart_api_server(&self) -> Result<()> {
        self.stop_api_server();
        match &self.0 {
            Backend::Real(real) => real.start_api_server().await?,
            Backend::Model(model) => model.server.start(),
        }
        Ok(())
    }

    /// Keeps a copy of what `etcd` holds now.
    pub fn back_up(&self) -> Result<()> {
        match &self.0 {
            Backend::Real(real) => lock(&real.etcd).back_up()?,
            Backend::Model(model) => model.server.back_up(),
        }
        Ok(())
    }

    /// Takes `etcd` back to that copy, revision and all, while the API server is down.
    pub async fn restore(&self) -> Result<()> {
        self.stop_api_server();
        match &self.0 {
            Backend::Real(real) => lock(&real.etcd).restore()?,
            Backend::Model(model) => {
                // No real restore fits between a client's listing and its watch.
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
                model.server.restore()?;
            }
        }
        self.restart_api_server().await
    }

    /// Sends a request with the credentials that it carries. Its URI needs only a path and a query.
    pub async fn send(&self, request: http::Request<Bytes>) -> Result<Response> {
        match &self.0 {
            Backend::Real(real) => real.send(request).await,
            Backend::Model(model) => {
                let response = model.server.clone().respond(request.map(Body::from)).await;
                response.context("the API server is stopped")
            }
        }
    }

    /// The API server's URL.
    pub fn url(&self) -> &str {
        match &self.0 {
            Backend::Real(real) => &real.url,
            Backend::Model(model) => &model.url,
        }
    }

    /// The authority that signed the API server's certificate; also `ca.crt` in [`dir`](Self::dir).
    pub fn ca_pem(&self) -> &str {
        match &self.0 {
            Backend::Real(real) => &real.ca_pem,
            Backend::Model(model) => &model.ca_pem,
        }
    }

    /// A bearer token with every right.
    pub fn admin_token(&self) -> &str {
        match &self.0 {
            Backend::Real(real) => &real.admin_token,
            Backend::Model(_) => ADMIN_TOKEN,
        }
    }

    /// The folder of its keys and logs. Service account tokens are signed with `sa.key`.
    ///
    /// # Panics
    ///
    /// If this is a model.
    pub fn dir(&self) -> &Path {
        self.real().expect("only a real control plane has a folder").dir.path()
    }

    /// A kubeconfig in [`dir`](Self::dir) with every right, whose requests are not counted.
    pub fn admin_kubeconfig(&self) -> PathBuf {
        self.dir().join("admin.kubeconfig")
    }
}
