//! A simulated Rancher with the provider connected to it.

use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use ccm_core::testing::{self, Harness};
use ccm_core::{Error, Instance, Node, Outcome, Presence, Service};
use sandbox::objects::{items, merged, text};
use sandbox::{Access, Options, Simulator, Traffic};
use sandbox_rancher::{Host, Rancher};
use serde_json::{Value, json};

pub const BINARY: &str = env!("CARGO_BIN_EXE_ccm-rancher");
pub const MARK: &str = "ccm.k8s.rs/cluster-id";
pub const STACK: &str = "kubernetes-loadbalancers";

pub struct World {
    pub rancher: Rancher,
    provider: Harness,
}

/// Connects a new provider. `overrides` are put over a valid environment, whose URLs are the simulator's.
pub async fn connect(rancher: &Rancher, overrides: &[(&str, &str)]) -> Result<Harness, Error> {
    connect_with(rancher, &[], overrides).await
}

/// [`connect`] with flags.
pub async fn connect_with(
    rancher: &Rancher,
    flags: &[&str],
    overrides: &[(&str, &str)],
) -> Result<Harness, Error> {
    let (key, cattle, metadata) =
        (rancher.key(Access::Valid), rancher.cattle_url(), rancher.metadata_url());
    let valid = [
        ("CATTLE_URL", &*cattle),
        ("CATTLE_ACCESS_KEY", &key.access),
        ("CATTLE_SECRET_KEY", &key.secret),
        ("RANCHER_METADATA_URL", &metadata),
    ];
    Harness::connect(&provider_rancher::Rancher::default(), flags, &[&valid, overrides].concat())
        .await
}

impl World {
    pub async fn start() -> Result<Self> {
        Self::start_with(&[]).await
    }

    pub async fn start_with(environment: &[(&str, &str)]) -> Result<Self> {
        let rancher = Rancher::serve(Options::default()).await?;
        let provider = connect(&rancher, environment).await?;
        Ok(Self { rancher, provider })
    }

    /// Replaces the provider by one that remembers nothing.
    pub async fn restart(&mut self) -> Result<()> {
        self.provider = connect(&self.rancher, &[]).await?;
        self.traffic().clear();
        Ok(())
    }

    pub fn traffic(&self) -> &Traffic {
        self.rancher.traffic()
    }

    /// The writes since the last call of this.
    pub fn take_writes(&self) -> Vec<String> {
        let writes = self.traffic().writes();
        self.traffic().clear();
        writes
    }

    /// Registers a host at `192.0.2.<last_octet>`, and returns its initialised Node.
    pub fn join(&self, name: &str, last_octet: u8) -> Arc<Node> {
        let host = Host::new(name, &format!("192.0.2.{last_octet}"));
        let node = node(name, &host.provider_id());
        self.rancher.add_host(host);
        node
    }

    /// Ensures a Service until it is ready, and returns its addresses.
    pub async fn serve(&self, service: &Service, nodes: &[Arc<Node>]) -> Result<Vec<String>> {
        match self.ensure(&mut service.clone(), nodes).await.outcome? {
            Outcome::Ready(ingress) => Ok(ingress.iter().map(ToString::to_string).collect()),
            other => bail!("the Service ended as {other:?}"),
        }
    }

    /// Ensures a Service until that fails, and returns the error's text.
    pub async fn failure(&self, service: &Service, nodes: &[Arc<Node>]) -> String {
        let outcome = self.ensure(&mut service.clone(), nodes).await.outcome;
        outcome.expect_err("ensuring the Service should fail").to_string()
    }

    pub async fn remove(&self, service: &Service) -> Result<()> {
        assert_eq!(self.delete(&mut service.clone()).await.outcome?, Outcome::Removed);
        Ok(())
    }

    /// The resources of a collection whose removal has not begun.
    pub fn live(&self, collection: &str) -> Result<Vec<Value>> {
        let page = self.rancher.call("GET", &format!("{collection}?limit=0"), &Value::Null)?;
        Ok(items(&page["data"]).iter().filter(|row| row["state"] != "removing").cloned().collect())
    }

    pub fn named(&self, collection: &str, name: &str) -> Result<Value> {
        let found = self.live(collection)?.into_iter().find(|row| row["name"] == name);
        found.with_context(|| format!("{collection} has no {name}"))
    }

    pub fn balancer(&self, service: &Service) -> Result<Value> {
        self.named("loadbalancerservices", &balancer_name(service))
    }

    /// The names of the external services, sorted.
    pub fn externals(&self) -> Result<Vec<String>> {
        let mut names: Vec<_> = self
            .live("externalservices")?
            .iter()
            .map(|row| text(&row["name"]).to_owned())
            .collect();
        names.sort();
        Ok(names)
    }

    /// Where a Service's balancer sends traffic, such as `80 tcp 192.0.2.1:30080`, sorted.
    pub fn routes(&self, service: &Service) -> Result<Vec<String>> {
        let mut routes = Vec::new();
        for rule in items(&self.balancer(service)?["lbConfig"]["portRules"]) {
            let target = self.rancher.call(
                "GET",
                &format!("services/{}", text(&rule["serviceId"])),
                &Value::Null,
            )?;
            let (protocol, address) =
                (text(&rule["protocol"]), text(&target["externalIpAddresses"][0]));
            routes.push(format!(
                "{} {protocol} {address}:{}",
                rule["sourcePort"], rule["targetPort"]
            ));
        }
        routes.sort();
        Ok(routes)
    }

    /// Creates a resource as an operator, or the Go provider, would.
    pub fn create(&self, collection: &str, body: Value) -> Result<Value> {
        self.rancher.call("POST", collection, &body)
    }

    /// Calls a service's own URL, followed by `suffix`, as an operator would.
    pub fn operate(
        &self,
        method: &str,
        service: &Value,
        suffix: &str,
        body: Value,
    ) -> Result<Value> {
        self.rancher.call(method, &format!("services/{}{suffix}", text(&service["id"])), &body)
    }

    /// Builds what the Go provider leaves for [`service`]`(port)`, and any stack and external service it lacks.
    pub fn lay_out_like_go(&self, port: u16, members: &[(&str, u8)]) -> Result<Service> {
        let new_stack = json!({"name": STACK, "externalId": "kubernetes-loadbalancers://"});
        let stack =
            self.named("stacks", STACK).or_else(|_| self.create("stacks", new_stack))?["id"].take();
        let mut ids = Vec::new();
        for (name, last_octet) in members {
            let address = format!("192.0.2.{last_octet}");
            let external = self.named("externalservices", name).or_else(|_| {
                let body =
                    json!({"name": name, "stackId": stack, "externalIpAddresses": [address]});
                self.operate(
                    "POST",
                    &self.create("externalservices", body)?,
                    "?action=activate",
                    Value::Null,
                )
            })?;
            ids.push(external["id"].clone());
        }
        let service = service(port);
        let image = "docker:rancher/lb-service-haproxy:v0.7.9";
        let launch = json!({"imageUuid": image, "ports": [format!("{port}:{port}/tcp")]});
        let body = json!({"name": balancer_name(&service), "stackId": stack, "lbConfig": {}, "launchConfig": launch});
        let balancer = self.create("loadbalancerservices", body)?;
        let links: Value = ids.iter().map(|id| json!({"serviceId": id})).collect();
        let rule = |id| json!({"sourcePort": port, "targetPort": 30000 + port, "protocol": "tcp", "serviceId": id});
        let rules: Value = ids.iter().rev().map(rule).collect();
        self.operate("POST", &balancer, "?action=setservicelinks", json!({"serviceLinks": links}))?;
        self.operate("PUT", &balancer, "", json!({"lbConfig": {"portRules": rules}}))?;
        self.operate("POST", &balancer, "?action=activate", Value::Null)?;
        self.rancher.step();
        self.rancher.step();
        Ok(service)
    }
}

impl Deref for World {
    type Target = Harness;

    fn deref(&self) -> &Harness {
        &self.provider
    }
}

pub fn node(name: &str, provider_id: &str) -> Arc<Node> {
    testing::node(json!({"metadata": {"name": name}, "spec": {"providerID": provider_id}}))
}

/// A Service that is known by its one port, and whose node port is 30000 higher.
pub fn service(port: u16) -> Service {
    service_with(port, json!({}))
}

/// [`service`] with a merge patch of its spec.
pub fn service_with(port: u16, spec: Value) -> Service {
    let plain =
        json!({"type": "LoadBalancer", "ports": [{"port": port, "nodePort": 30000 + port}]});
    let uid = format!("{port:08}-5d4a-4b6c-9e7f-0a1b2c3d4e5f");
    let metadata = json!({"namespace": "default", "name": format!("web-{port}"), "uid": uid});
    testing::service(json!({"metadata": metadata, "spec": merged(plain, spec)}))
}

pub fn balancer_name(service: &Service) -> String {
    format!("lb-a{:.8}5d4a4b6c9e7f0a1b2c3d4e5", service.metadata.uid)
}

pub fn found(presence: Presence) -> Result<Instance> {
    match presence {
        Presence::Found(instance) => Ok(*instance),
        other => bail!("the host is {other:?}"),
    }
}

#[track_caller]
pub fn assert_says(message: impl ToString, expected: &str) {
    let message = message.to_string();
    assert!(message.contains(expected), "{expected:?} is not in: {message}");
}
