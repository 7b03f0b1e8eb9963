//! What a provider is given while it connects.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::HeaderValue;
use rustls::pki_types::CertificateDer;
use tokio::time::timeout;

use crate::client::{Fence, KubeOptions, Proxies, kubeconfig};
use crate::config::file::read_text;
use crate::hash::hash;
use crate::host::unblock;
use crate::panics::contain;
use crate::sync::Locked;
use crate::{Cluster, Error, Flags, HttpBuilder, Kube, Metrics, Result};

const PLUGIN_DEADLINE: Duration = Duration::from_secs(30);

/// The flags, environment, files and clients from which a provider builds its [`Cloud`](crate::Cloud).
pub struct Setup {
    pub(crate) flags: Arc<Flags>,
    pub(crate) environment: BTreeMap<String, String>,
    pub(crate) cluster: Cluster,
    pub(crate) metrics: Metrics,
    pub(crate) fence: Fence,
    pub(crate) files: ReadFiles,
    /// Why the files as they are now were not taken, while the last good ones stay in use.
    pub(crate) refusal: Arc<Mutex<Option<String>>>,
    /// Certificate authorities that a test adds to the system's.
    pub(crate) roots: Vec<CertificateDer<'static>>,
}

impl Setup {
    pub(crate) fn new(flags: Flags, environment: BTreeMap<String, String>, kube: Kube) -> Self {
        let KubeOptions { metrics, fence, .. } = kube.options().clone();
        let cluster = Cluster::new(kube, &flags);
        let (flags, (files, refusal)) = (Arc::new(flags), Default::default());
        Self { flags, environment, cluster, metrics, fence, files, refusal, roots: Vec::new() }
    }

    /// The command line.
    pub fn flags(&self) -> &Flags {
        &self.flags
    }

    /// `--cluster-name`.
    pub fn cluster_name(&self) -> &str {
        self.flags.text("cluster-name")
    }

    /// An environment variable, unless it is unset or empty.
    pub fn env(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Whether an environment variable is set, even to nothing.
    pub fn env_is_set(&self, name: &str) -> bool {
        self.environment.contains_key(name)
    }

    /// Reads and parses the `--cloud-config` file; `None` without that flag. Errors name the file.
    pub fn cloud_config<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        let path = self.flags.text("cloud-config");
        if path.is_empty() {
            return Ok(None);
        }
        let text = self.read_file(path).map_err(|error| error.context("--cloud-config"))?;
        contain(|| parse(&text))
            .map(Some)
            .map_err(|error| error.context(format!("--cloud-config {path}")))
    }

    /// Reads a UTF-8 file of up to 4 MiB, without its byte order mark. When the file changes, appears
    /// or vanishes, the provider is connected again.
    pub fn read_file(&self, path: impl AsRef<Path>) -> Result<String> {
        let text = read_text(path.as_ref());
        self.files.0.locked().insert(path.as_ref().to_owned(), digest(&text));
        text
    }

    /// The cluster that we run in.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The process's metrics, which outlive a reload.
    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// Starts building a client for the cloud's HTTP API.
    pub fn http(&self) -> HttpBuilder {
        HttpBuilder::new(self.metrics.clone(), self.fence.clone())
            .trusting(self.roots.clone())
            .with_user_agent(self.user_agent())
            .with_proxies(self.proxies())
    }

    /// For a cloud that is itself a Kubernetes cluster: a client from `--cloud-config`, read as a
    /// kubeconfig. Its requests count as cloud calls.
    pub async fn kube_from_cloud_config(&self) -> Result<Kube> {
        let path = self.flags.text("cloud-config");
        let parsed = self.cloud_config(|text| kubeconfig::parse(text, Path::new(path)))?;
        let parsed = parsed.ok_or_else(|| {
            Error::invalid("--cloud-config is missing; give it a kubeconfig's path")
        })?;
        let client = async {
            let config = kubeconfig::load(parsed, &self.proxies(), &|file| self.read_file(file))?;
            let options = KubeOptions {
                is_cloud: true,
                user_agent: self.user_agent(),
                ..KubeOptions::new(&self.metrics, &self.fence)
            };
            // This may be a reload, during which the Lease must still be renewed.
            let connecting = unblock(move || Kube::new(config, options));
            let connected = timeout(PLUGIN_DEADLINE, connecting).await.map_err(|_| {
                Error::transient(format!("its exec plugin did not end within {PLUGIN_DEADLINE:?}"))
            })?;
            connected.map_err(Error::from_source)?
        };
        client.await.map_err(|error| error.context(format!("--cloud-config {path}")))
    }

    fn proxies(&self) -> Proxies {
        Proxies::new(|name| self.environment.get(name).cloned())
    }

    fn user_agent(&self) -> HeaderValue {
        self.cluster.kube().options().user_agent.clone()
    }
}

/// The files that a provider read, with a digest of what each held.
#[derive(Default)]
pub(crate) struct ReadFiles(Mutex<BTreeMap<PathBuf, u64>>);

impl ReadFiles {
    /// A digest of what the files hold now, if that is not what was read.
    pub fn change(&self) -> Option<u64> {
        let files = self.0.locked();
        let now: Vec<u64> = files.keys().map(|path| digest(&read_text(path))).collect();
        files.values().ne(&now).then(|| hash(&now))
    }

    /// Takes what the files hold now as seen, since the next connect may stop before it reads them all.
    pub fn acknowledge(&self) {
        self.0.locked().iter_mut().for_each(|(path, seen)| *seen = digest(&read_text(path)));
    }
}

fn digest(text: &Result<String>) -> u64 {
    hash(&text.as_ref().ok())
}
