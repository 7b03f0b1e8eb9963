//! The provider and a simulated project, with no Kubernetes.

use std::sync::Arc;

use anyhow::{Result, bail};
use ccm_core::testing::{self, Harness, Report};
use ccm_core::{Node, Outcome, Service};
use sandbox::objects::{items, merged, text};
use sandbox::{Scratch, Simulator, Traffic};
use sandbox_stackit::{NETWORK, Quirk, STATIC_TOKEN, Stackit};
use serde_json::{Value, json};

pub const UID: &str = "3f2b8c1e-7a4d-4e59-9b06-c5d1e8f2a734";
/// The name of the load balancer of [`web`].
pub const NAME: &str = "k8s-svc-3f2b8c1e-7a4d-4e59-9b06-c5d1e8f2a734-web";
pub const MARK: &str = "ccm.k8s.rs_cluster-id";
pub const TOKEN: (&str, &str) = ("STACKIT_SERVICE_ACCOUNT_TOKEN", STATIC_TOKEN);

pub struct Rig {
    pub cloud: Stackit,
    /// The cloud-config that the next connect reads. It ends within `loadBalancer`.
    pub config: String,
    /// More flags for the next connect.
    pub flags: Vec<String>,
    files: Scratch,
}

impl Rig {
    pub async fn new() -> Result<Self> {
        let cloud = Stackit::serve().await?;
        Ok(Self { config: cloud.cloud_config(), cloud, flags: Vec::new(), files: Scratch::new()? })
    }

    pub async fn with(quirks: &[Quirk]) -> Result<Self> {
        let rig = Self::new().await?;
        rig.cloud.configure(|settings| settings.quirks.extend(quirks));
        Ok(rig)
    }

    /// Writes a file, and returns its path.
    pub fn file(&self, name: &str, content: impl ToString) -> Result<String> {
        self.files.write(name, content.to_string())?;
        Ok(self.files.path().join(name).display().to_string())
    }

    /// Connects with the static token.
    pub async fn connect(&self) -> Result<Harness> {
        self.connect_with(&[TOKEN]).await
    }

    /// Connects with this environment, and with both token endpoints on loopback.
    pub async fn connect_with(&self, env: &[(&str, &str)]) -> Result<Harness> {
        let endpoints = self.cloud.token_endpoints();
        let endpoints = endpoints.iter().map(|(name, url)| (name.as_str(), url.as_str()));
        let env: Vec<_> = endpoints.chain(env.iter().copied()).collect();
        let flag = format!("--cloud-config={}", self.file("cloud.yaml", &self.config)?);
        let flags = [&[flag], &self.flags[..]].concat();
        Ok(Harness::connect(&provider_stackit::Stackit, &flags, &env).await?)
    }

    /// Gives the first two [`nodes`] their servers, so that their security groups can be read.
    pub fn with_servers(self) -> Result<Self> {
        for (name, address) in [("w1", "10.0.0.1"), ("w2", "10.0.0.2")] {
            self.cloud.add_server(name);
            self.cloud.edit_server(name, |it| it.nics[0].ipv4 = Some(address.to_owned()))?;
        }
        Ok(self)
    }

    pub fn traffic(&self) -> &Traffic {
        self.cloud.traffic()
    }

    /// The operations since this was last asked.
    pub fn calls(&self) -> Vec<String> {
        self.traffic().clear().into_iter().map(|call| call.operation).collect()
    }

    /// As [`calls`](Self::calls), for the writes alone.
    pub fn writes(&self) -> Vec<String> {
        let calls = self.traffic().clear().into_iter();
        calls.filter(|call| call.is_write()).map(|call| call.operation).collect()
    }

    /// The load balancer of [`web`].
    pub fn balancer(&self) -> Value {
        self.cloud.load_balancer(NAME)
    }

    /// The targets of its first pool, as `name=ip`.
    pub fn targets(&self) -> Vec<String> {
        let show = |it: &Value| format!("{}={}", text(&it["displayName"]), text(&it["ip"]));
        let balancer = self.balancer();
        let mut targets: Vec<_> =
            items(&balancer["targetPools"][0]["targets"]).iter().map(show).collect();
        targets.sort();
        targets
    }
}

/// A Service with one port, under a merge patch.
pub fn web(patch: Value) -> Service {
    let service = json!({
        "metadata": {"namespace": "default", "name": "web", "uid": UID},
        "spec": {
            "type": "LoadBalancer",
            "ports": [{"name": "http", "port": 80, "nodePort": 30080}],
        },
    });
    testing::service(merged(service, patch))
}

pub fn annotated(annotations: Value) -> Service {
    web(json!({"metadata": {"annotations": annotations}}))
}

/// A Ready Node with these internal addresses, under a merge patch.
pub fn node(name: &str, addresses: &[&str], patch: Value) -> Arc<Node> {
    let addresses = addresses.iter().map(|it| json!({"type": "InternalIP", "address": it}));
    let status = json!({
        "addresses": addresses.collect::<Vec<_>>(),
        "conditions": [{"type": "Ready", "status": "True"}],
    });
    testing::node(merged(json!({"metadata": {"name": name}, "status": status}), patch))
}

/// `w1` at 10.0.0.1, `w2` at 10.0.0.2 and so on.
pub fn nodes(count: u8) -> Vec<Arc<Node>> {
    (1..=count).map(|i| node(&format!("w{i}"), &[&format!("10.0.0.{i}")], json!({}))).collect()
}

/// What the Go controller creates for [`web`] and two [`nodes`], under a merge patch.
pub fn made_by_go(patch: Value) -> Value {
    let target = |i| json!({"displayName": format!("w{i}"), "ip": format!("10.0.0.{i}")});
    let balancer = json!({
        "name": NAME,
        "planId": "p10",
        "disableTargetSecurityGroupAssignment": true,
        "networks": [{"networkId": NETWORK, "role": "ROLE_LISTENERS_AND_TARGETS"}],
        "options": {"privateNetworkOnly": false, "ephemeralAddress": true, "accessControl": {}},
        "listeners": [{
            "displayName": "http", "port": 80, "protocol": "PROTOCOL_TCP", "targetPool": "http",
            "tcp": {"idleTimeout": "3600s"},
        }],
        "targetPools": [{
            "name": "http", "targetPort": 30080, "targets": [target(2), target(1)],
            "sessionPersistence": {"useSourceIpAddress": false},
        }],
    });
    merged(balancer, patch)
}

/// The address of a load balancer that must be ready.
pub fn served(report: Report) -> Result<String> {
    match report.outcome? {
        Outcome::Ready(ingress) if ingress.len() == 1 => Ok(ingress[0].to_string()),
        other => bail!("not served: {other:?}"),
    }
}

/// The text of an outcome that must be an error.
pub fn failure(report: Report) -> String {
    report.outcome.expect_err("a failure").to_string()
}

/// Why traffic cannot flow, which the report must say.
pub fn outage(report: Report) -> String {
    report.outages.first().expect("an outage").message.clone()
}

#[track_caller]
pub fn assert_mentions(text: &str, needles: &[&str]) {
    for needle in needles {
        assert!(text.contains(needle), "{needle:?} is missing from {text:?}");
    }
}
