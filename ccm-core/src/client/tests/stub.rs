//! A server that says what it was sent, and clients of it built as a provider builds them.

use axum::Router;
use axum::routing::any;
use http::{HeaderMap, StatusCode};
use sandbox::{Operation, Scratch, Server, Traffic};
use serde_json::{Value, json};

use crate::testing::Harness;
use crate::{Cloud, Http, Kube, Profile, Provider, Result, Setup, async_trait};

struct Rack;

#[async_trait]
impl Provider for Rack {
    fn profile(&self) -> Profile {
        Profile::new("rack", "our rack").with_version("1.2.3")
    }

    async fn connect(&self, _: &Setup) -> Result<Cloud> {
        Ok(Cloud::new())
    }
}

pub struct Stub {
    pub traffic: Traffic,
    pub server: Server,
    pub files: Scratch,
    pub environment: Vec<(&'static str, String)>,
}

impl Stub {
    /// Over TLS. `/headers/NAME` gives that header of the request, and `/quote` refuses a request
    /// by quoting its credentials.
    pub async fn start(routes: Router) -> Self {
        let header = |name: &'static str| {
            any(async move |headers: HeaderMap| {
                json!(headers.get(name).map(|value| value.to_str().unwrap())).to_string()
            })
        };
        let quote = async |headers: HeaderMap| {
            let message = format!("{:?} is unknown", headers["authorization"].to_str().unwrap());
            (StatusCode::FORBIDDEN, json!({"code": 403, "message": message}).to_string())
        };
        let routes = routes
            .route("/headers/authorization", header("authorization"))
            .route("/headers/user-agent", header("user-agent"))
            .route("/quote", any(quote));
        let (traffic, files) = (Traffic::default(), Scratch::new().unwrap());
        let server = traffic.serve_tls(routes, |_, _| Operation::read("call")).await.unwrap();
        files.write("ca.crt", server.ca_pem().unwrap()).unwrap();
        Self { traffic, server, files, environment: Vec::new() }
    }

    /// A kubeconfig, with these entries in YAML's flow style. `cluster` is beside `server`.
    pub fn kubeconfig(&self, cluster: &str, user: &str) -> String {
        format!(
            "current-context: a\ncontexts: [{{name: a, context: {{cluster: a, user: a}}}}]\n\
             clusters: [{{name: a, cluster: {{server: '{}', {cluster}}}}}]\n\
             users: [{{name: a, user: {{{user}}}}}]\n",
            self.server.url()
        )
    }

    pub async fn kube_from(&self, kubeconfig: impl AsRef<[u8]>) -> Result<Kube> {
        self.files.write("kubeconfig", kubeconfig).unwrap();
        self.harness().await.setup().kube_from_cloud_config().await
    }

    pub async fn kube(&self, user: &str) -> Result<Kube> {
        self.kube_from(self.kubeconfig("certificate-authority: ca.crt", user)).await
    }

    pub async fn http(&self) -> Http {
        let builder = self.harness().await.setup().http();
        builder.with_root_certificates(self.server.ca_pem().unwrap()).unwrap().build().unwrap()
    }

    /// An exec plugin beside the kubeconfig, whose token is what `script` leaves in `$token`.
    pub fn plugin(&self, script: &str) -> String {
        let print = r#"printf '{"kind": "ExecCredential", "status": {"token": "%s"}}' "$token""#;
        // A file that is open for writing while another test forks cannot be run, but can be read.
        self.files.write("plug.sh", format!("{script}\n{print}\n")).unwrap();
        let _ = std::os::unix::fs::symlink("/bin/sh", self.files.path().join("plug"));
        let script = self.files.path().join("plug.sh");
        format!("exec: {{command: ./plug, args: ['{}']}}", script.display())
    }

    async fn harness(&self) -> Harness {
        let flag = format!("--cloud-config={}", self.files.path().join("kubeconfig").display());
        let environment: Vec<_> =
            self.environment.iter().map(|(name, value)| (*name, value.as_str())).collect();
        Harness::connect(&Rack, &[flag], &environment).await.unwrap()
    }
}

/// A header, as the server receives it from this client.
pub async fn sent(kube: &Kube, header: &str) -> Result<Value> {
    Ok(kube.get(&format!("/headers/{header}")).await?.unwrap())
}

/// The error's text.
pub fn failure<T>(result: Result<T>) -> String {
    result.err().expect("an error").to_string()
}
