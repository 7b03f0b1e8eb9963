//! The processes of a real control plane: `etcd` and `kube-apiserver` on loopback.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Result, bail};
use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use serde_json::json;

use super::etcd::Etcd;
use super::{audit, kubeconfig};
use crate::pki::{Pki, client_trusting};
use crate::port::Port;
use crate::process::{Process, Scratch};
use crate::{lock, programs, until};

pub(super) struct Real {
    api_server: Mutex<Option<Process>>,
    api_server_program: PathBuf,
    api_server_args: Vec<String>,
    pub etcd: Mutex<Etcd>,
    pub url: String,
    pub ca_pem: String,
    pub admin_token: String,
    http: reqwest::Client,
    pub audit_start: Mutex<audit::Start>,
    pub dir: Scratch,
    _port: Port,
}

impl Real {
    pub async fn start(flags: &[&str]) -> Result<Self> {
        let etcd_program = programs::find("etcd").await?;
        let api_server_program = programs::find("kube-apiserver").await?;
        let (dir, pki, admin_token) =
            (Scratch::new()?, Pki::new()?, uuid::Uuid::new_v4().to_string());
        let etcd = Etcd::start(&etcd_program, dir.path())?;
        let port = Port::reserve()?;
        let url = format!("https://127.0.0.1:{port}");
        let mut api_server_args = prepare_api_server(&dir, &pki, &admin_token)?;
        api_server_args
            .extend([format!("--etcd-servers={}", etcd.url), format!("--secure-port={port}")]);
        api_server_args.extend(flags.iter().map(|flag| (*flag).to_owned()));
        dir.write("admin.kubeconfig", kubeconfig(&url, &pki.ca, &admin_token, "default"))?;
        let real = Self {
            api_server: Mutex::default(),
            api_server_program,
            api_server_args,
            etcd: Mutex::new(etcd),
            url,
            http: client_trusting(Some(&pki.ca))?,
            ca_pem: pki.ca,
            admin_token,
            audit_start: Mutex::default(),
            dir,
            _port: port,
        };
        real.start_api_server().await?;
        Ok(real)
    }

    pub fn stop_api_server(&self) {
        lock(&self.api_server).take();
    }

    pub async fn start_api_server(&self) -> Result<()> {
        let mut command = Command::new(&self.api_server_program);
        // Memory is cheaper than the processor time that start-up spends on collecting garbage.
        command.args(&self.api_server_args).env_clear().env("GOGC", "400");
        let server = Process::spawn(&mut command, &self.dir.path().join("kube-apiserver.log"))?;
        let last_words = |process: &Process| process.exit_status().map(|_| process.log_tail(20));
        let ended = || last_words(&lock(&self.etcd).process).or_else(|| last_words(&server));
        let ready = until("the API server is ready", || async {
            Ok(ended().is_some() || self.is_ready().await?)
        });
        if let Err(error) = ready.await {
            bail!("{error:#}:\n{}", server.log_tail(20));
        }
        if let Some(log) = ended() {
            bail!("the control plane did not start:\n{log}");
        }
        *lock(&self.api_server) = Some(server);
        Ok(())
    }

    async fn is_ready(&self) -> Result<bool> {
        for path in [
            "/readyz",
            "/api/v1/namespaces/default",
            "/api/v1/namespaces/default/services/kubernetes",
        ] {
            let request = self.http.get(format!("{}{path}", self.url));
            request.bearer_auth(&self.admin_token).send().await?.error_for_status()?;
        }
        Ok(true)
    }

    pub async fn send(&self, request: http::Request<Bytes>) -> Result<Response> {
        let (parts, body) = request.into_parts();
        let path = parts.uri.path_and_query().map_or("/", |path| path.as_str());
        let request = self.http.request(parts.method, format!("{}{path}", self.url));
        let response = request.headers(parts.headers).body(body).send().await?;
        Ok(http::Response::from(response).map(Body::new))
    }
}

/// Writes the API server's files, and returns the flags that do not depend on ports.
fn prepare_api_server(dir: &Scratch, pki: &Pki, admin_token: &str) -> Result<Vec<String>> {
    let signing_key = rcgen::KeyPair::generate()?;
    let audit_policy = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived", "ResponseStarted"],
        "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}, {"level": "None"}],
    });
    let files = [
        ("client-ca-file", "ca.crt", pki.ca.clone()),
        ("tls-cert-file", "server.crt", pki.certificate.clone()),
        ("tls-private-key-file", "server.key", pki.key.clone()),
        ("service-account-key-file", "sa.pub", signing_key.public_key_pem()),
        ("service-account-signing-key-file", "sa.key", signing_key.serialize_pem()),
        ("token-auth-file", "tokens.csv", format!("{admin_token},admin,1,system:masters\n")),
        ("audit-policy-file", "audit.json", audit_policy.to_string()),
        ("audit-log-path", audit::LOG, String::new()),
    ];
    let mut args = [
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/16,fd00:96::/108",
        "--service-node-port-range=30000-42767",
        "--service-account-issuer=https://127.0.0.1",
        "--authorization-mode=Node,RBAC",
        // With no controller manager, nothing would ever lift the `not-ready` taint.
        "--disable-admission-plugins=TaintNodesByCondition",
        "--kubelet-preferred-address-types=InternalIP",
        "--audit-log-maxsize=10000",
    ]
    .map(str::to_owned)
    .to_vec();
    for (flag, name, content) in files {
        args.push(format!("--{flag}={}", dir.write(name, content)?.display()));
    }
    Ok(args)
}
