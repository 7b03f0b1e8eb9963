//! The servers as their callers see them, on loopback.

mod access;
mod tls;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair,
};
use reqwest::{Client, ClientBuilder, RequestBuilder};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use super::*;
use crate::Metrics;
use crate::client::{Fence, KubeOptions};
use crate::flags::parser::{Section, parse};
use crate::health::{Health, Probe};
use crate::metrics::names::LEADER;

const METRIC: &str = "leader_election_master_status";

fn options(flags: &[&str]) -> Result<Options> {
    Options::from_flags(&parse(&[Section::new("Serving", FLAGS)], flags)?.0)
}

#[derive(Debug)]
struct Server {
    port: u16,
    ready: Arc<AtomicBool>,
    _task: AbortOnDropHandle<()>,
}

impl Server {
    async fn start(flags: &[&str]) -> Result<Self> {
        crate::client::install_crypto();
        let port = sandbox::free_port().unwrap();
        let place = ["--bind-address=127.0.0.1", &format!("--secure-port={port}")];
        let (health, metrics, ready) =
            (Health::default(), Metrics::default(), Arc::new(AtomicBool::new(true)));
        let is_ready = ready.clone();
        health.add("caches", Probe::Readiness, move || {
            if is_ready.load(Ordering::SeqCst) { Ok(()) } else { Err("still listing".into()) }
        });
        metrics.set(&LEADER, &["lease"], 1.0);
        let client = KubeOptions::new(&metrics, &Fence::default());
        let pages = Pages::new(health, metrics, json!({"cluster-name": "blue"}));
        let (flags, _) = parse(&[Section::new("Serving", FLAGS)], &[&place, flags].concat())?;
        let serve = start(Options::from_flags(&flags)?, &flags, pages, &client).await?;
        Ok(Self { port, ready, _task: AbortOnDropHandle::new(tokio::spawn(serve)) })
    }

    fn request(&self, client: ClientBuilder, path: &str) -> RequestBuilder {
        client.no_proxy().build().unwrap().get(format!("https://127.0.0.1:{}{path}", self.port))
    }

    /// A request with no credentials.
    fn get(&self, path: &str) -> RequestBuilder {
        self.request(careless(), path)
    }

    /// A request with a client certificate.
    fn get_as(&self, (certificate, key): &(String, String), path: &str) -> RequestBuilder {
        let identity = reqwest::Identity::from_pem(format!("{certificate}{key}").as_bytes());
        self.request(careless().identity(identity.unwrap()), path)
    }
}

/// A client that, like the kubelet's probes, takes any server certificate.
fn careless() -> ClientBuilder {
    Client::builder().tls_danger_accept_invalid_certs(true)
}

async fn fetch(request: RequestBuilder) -> (u16, String) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

async fn status(request: RequestBuilder) -> u16 {
    fetch(request).await.0
}

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A certificate and its key, good for a client and for a server on loopback.
    fn issue(&self, user: &str, group: &str) -> (String, String) {
        self.issue_with(user, group, |_| {})
    }

    fn issue_with(
        &self,
        user: &str,
        group: &str,
        edit: fn(&mut CertificateParams),
    ) -> (String, String) {
        let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, user);
        params.distinguished_name.push(DnType::OrganizationName, group);
        edit(&mut params);
        let key = KeyPair::generate().unwrap();
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }
}

#[test]
fn every_bad_flag_is_named_at_once() {
    let flags = [
        "--secure-port=70000",
        "--bind-address=localhost",
        "--tls-cert-file=alone.crt",
        "--tls-min-version=1.3",
        "--authorization-always-allow-paths=/*/slis",
        "--metrics-address=9090",
    ];
    let error = options(&flags).unwrap_err().to_string();
    for (name, _) in flags.iter().filter_map(|flag| flag.split_once('=')) {
        assert!(error.contains(name), "{name}: {error}");
    }
    assert!(error.contains("only at its end"), "{error}");
}

#[test]
fn ports_can_be_turned_off() {
    let off = options(&["--secure-port=0", "--metrics-address="]).unwrap();
    assert!(off.secure.is_none() && off.metrics_address.is_none());
    let stackit = options(&["--metrics-address=:9090"]).unwrap();
    assert_eq!(stackit.metrics_address.as_deref(), Some("0.0.0.0:9090"));
}

#[tokio::test]
async fn by_default_anyone_gets_the_probes_and_nothing_else() {
    let server = Server::start(&[]).await.unwrap();
    for path in ["/healthz", "/livez", "/readyz"] {
        assert_eq!(fetch(server.get(path)).await, (200, "ok".into()), "{path}");
    }
    for path in ["/metrics", "/metrics/slis", "/configz", "/healthz/ping", "/other"] {
        assert_eq!(status(server.get(path).bearer_auth("unverifiable")).await, 403, "{path}");
    }
    server.ready.store(false, Ordering::SeqCst);
    let report = "[+]ping ok\n[-]caches failed: still listing\nreadyz check failed\n";
    assert_eq!(fetch(server.get("/readyz")).await, (500, report.into()));
    assert_eq!(status(server.get("/readyz?exclude=caches")).await, 200);
    assert_eq!(status(server.get("/healthz")).await, 200);
}

#[tokio::test]
async fn the_open_paths_replace_the_default_ones() {
    let open = "--authorization-always-allow-paths=/metrics*,/configz,/readyz/*";
    let server = Server::start(&[open]).await.unwrap();
    assert_eq!(status(server.get("/healthz")).await, 403);
    assert_eq!(status(server.get("/readyz/caches")).await, 200);
    assert_eq!(status(server.get("/readyz/other")).await, 404);
    assert!(fetch(server.get("/metrics")).await.1.contains(METRIC));
    assert!(
        fetch(server.get("/metrics/slis")).await.1.contains(r#"{name="caches",type="readyz"} 1"#)
    );
    let configz = r#"{"cloudcontrollermanager.config.k8s.io":{"cluster-name":"blue"}}"#;
    assert_eq!(fetch(server.get("/configz")).await, (200, configz.into()));

    let closed = Server::start(&["--authorization-always-allow-paths="]).await.unwrap();
    assert_eq!(status(closed.get("/healthz")).await, 403);
}

#[tokio::test]
async fn the_plain_port_serves_metrics_alone() {
    let address = format!("127.0.0.1:{}", sandbox::free_port().unwrap());
    let flags = ["--secure-port=0", &format!("--metrics-address={address}")];
    let _server = Server::start(&flags).await.unwrap();
    let client = sandbox::http_client().unwrap();
    assert!(fetch(client.get(format!("http://{address}/metrics"))).await.1.contains(METRIC));
    assert_eq!(status(client.post(format!("http://{address}/metrics"))).await, 405);
    assert_eq!(status(client.get(format!("http://{address}/configz"))).await, 404);
    assert!(Server::start(&flags).await.unwrap_err().to_string().contains("--metrics-address"));
}

#[tokio::test]
async fn a_port_is_shared_only_on_request() {
    let first = Server::start(&["--permit-port-sharing"]).await.unwrap();
    let port = format!("--secure-port={}", first.port);
    assert!(Server::start(&[&port]).await.unwrap_err().to_string().contains("--secure-port"));
    Server::start(&[&port, "--permit-port-sharing"]).await.unwrap();
}

#[tokio::test]
async fn idle_connections_cannot_lock_out_a_probe() {
    let address = ("127.0.0.1", sandbox::free_port().unwrap());
    let flag = format!("--metrics-address={}:{}", address.0, address.1);
    let _server = Server::start(&[&flag]).await.unwrap();
    let mut idle = Vec::new();
    for _ in 0..listener::MAX_CONNECTIONS {
        idle.push(TcpStream::connect(address).await.unwrap());
    }
    let url = format!("http://{}:{}/metrics", address.0, address.1);
    assert_eq!(status(sandbox::http_client().unwrap().get(url)).await, 200);
    let oldest = tokio::time::timeout(sandbox::PATIENCE, idle[0].read(&mut [0])).await;
    assert_eq!(oldest.unwrap().unwrap(), 0, "the oldest was closed to make room");
}
