//! Rancher's own server, with simulated agents and no metadata service, in the simulator's place.

mod agents;
mod read;
mod tenant;

use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use reqwest::Method;
use sandbox::objects::text;
use sandbox::{
    Abilities, Access, Balancer, ControlPlane, Launch, Machine, Options, Real, RealServer, Server,
    Setup, Simulator, Traffic, lock,
};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use self::read::{Stack, rules};
use self::tenant::Tenant;
use crate::differential::{self, HOSTS};
use crate::simulator::{self, ABILITIES, CONTROLLER_STACK, FOREIGN_STACK, RBAC, Samples};
use crate::{Key, server};

/// Scenarios poll every few milliseconds, which would keep a real server from its work.
const PAUSE_BEFORE_READING: Duration = Duration::from_millis(250);

/// An environment, and a key of its own. A balancer has its host's address, which takes no name.
const ENVIRONMENT: Setup = Setup {
    name: "environment",
    omits: &[
        "one-name",
        "lasting-id",
        "restore-after-hand-over",
        "hand-over-to-another-name",
        "hand-over-from-a-dead-cluster",
        "two-addresses-of-one-name",
        "routes",
    ],
};

/// One cluster's environment on a real server.
pub struct RealRancher {
    tenant: Tenant,
    traffic: Traffic,
    /// The API's root at the proxy.
    url: String,
    _proxy: Server,
    _health_checks: JoinSet<()>,
    /// Each key that the controller has had, with its id, oldest first.
    keys: Mutex<Vec<(String, Key)>>,
    samples: Mutex<Samples>,
}

#[async_trait]
impl Real for RealRancher {
    const SETUPS: &[Setup] = &[ENVIRONMENT];

    async fn connect(server: &RealServer, _: Setup, options: Options) -> Result<Self> {
        let traffic = Traffic::default();
        traffic.set_latency(options.latency);
        let proxy = traffic.serve(server.proxy()?, |it, _| server::cattle_operation(it)).await?;
        let (tenant, mut health_checks) = (Tenant::make(server).await?, JoinSet::new());
        health_checks.spawn(tenant.agents.clone().check_health());
        Ok(Self {
            keys: Mutex::new(vec![tenant.admin.add_key(&tenant.agents.environment).await?]),
            tenant,
            traffic,
            url: server.url_at(&proxy.url())?,
            _proxy: proxy,
            _health_checks: health_checks,
            samples: Mutex::default(),
        })
    }

    async fn differences(&self, seeds: Range<u64>) -> Result<Vec<String>> {
        for host in HOSTS {
            self.add_machine(host).await?;
        }
        differential::compare(&self.tenant.owner, seeds).await
    }
}

impl RealRancher {
    /// With the agent's id, which only a `superadmin` sees.
    async fn host(&self, name: &str) -> Result<Value> {
        let agents = &self.tenant.agents;
        let filter = format!("accountId={}", agents.environment);
        let hosts = agents.superadmin.list("hosts", &filter).await?;
        let host = hosts.into_iter().rfind(|host| host["hostname"] == name);
        host.with_context(|| format!("there is no host {name}"))
    }

    async fn read(&self, stack: &str) -> Result<Stack> {
        tokio::time::sleep(PAUSE_BEFORE_READING).await;
        Stack::read(&self.tenant.owner, stack).await
    }
}

fn machine(host: &Value) -> Machine {
    Machine {
        name: text(&host["hostname"]).to_owned(),
        address: text(&host["agentIpAddress"]).to_owned(),
        provider_id: format!("rancher://{}", text(&host["uuid"])),
    }
}

#[async_trait]
impl Simulator for RealRancher {
    async fn start(_: Options, _: &ControlPlane) -> Result<Self> {
        bail!("a real server is given by its URL and keys")
    }

    fn name(&self) -> &'static str {
        "rancher"
    }

    fn abilities(&self) -> Abilities {
        ABILITIES
    }

    async fn tamper(&self, balancer: &str) -> Result<bool> {
        for found in self.read(CONTROLLER_STACK).await?.services {
            if let Some((_, rest)) =
                rules(&found).split_last().filter(|_| found["name"] == balancer)
            {
                let path = format!("loadbalancerservices/{}", text(&found["id"]));
                let update = json!({"lbConfig": {"portRules": rest}});
                self.tenant.owner.call(Method::PUT, &path, &update).await?;
            }
        }
        Ok(true)
    }

    fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    fn launch(&self, dir: &Path, access: Access) -> Launch {
        let newest = lock(&self.keys).last().map(|(_, key)| key.clone());
        let key = match access {
            Access::Valid => newest,
            Access::WrongKey => newest.map(Key::with_wrong_secret),
            Access::OtherScope => Some(self.tenant.elsewhere.clone()),
        };
        simulator::launch(dir, &self.url, key, "")
    }

    fn rbac(&self) -> String {
        RBAC.to_owned()
    }

    async fn add_machine(&self, name: &str) -> Result<Machine> {
        let address = lock(&self.samples).next_address();
        Ok(machine(&self.tenant.agents.add_host(name, &address).await?))
    }

    async fn set_running(&self, _: &str, _: bool) -> Result<()> {
        bail!("a simulated agent of Cattle always responds")
    }

    async fn remove_machine(&self, name: &str) -> Result<()> {
        self.tenant.owner.retire(&format!("hosts/{}", text(&self.host(name).await?["id"]))).await
    }

    async fn readdress_machine(&self, name: &str) -> Result<Machine> {
        let (host, agents) = (self.host(name).await?, &self.tenant.agents);
        let address = lock(&self.samples).next_address();
        Ok(machine(&agents.report_host(text(&host["agentId"]), name, &address).await?))
    }

    fn service(&self, name: &str) -> Value {
        lock(&self.samples).service(name)
    }

    fn refuses(&self, spec: &Value) -> bool {
        simulator::refuses(spec)
    }

    async fn balancers(&self, services: &[Value]) -> Result<Vec<Balancer>> {
        Ok(self.read(CONTROLLER_STACK).await?.balancers(services))
    }

    async fn leftovers(&self) -> Result<Vec<String>> {
        Ok(self.read(CONTROLLER_STACK).await?.leftovers())
    }

    async fn add_foreign(&self) -> Result<()> {
        let owner = &self.tenant.owner;
        let stack = owner.create("stacks", json!({"name": FOREIGN_STACK})).await?;
        let hosts = owner.list("hosts", "").await?;
        let hostnames = hosts.iter().map(|host| text(&host["hostname"]));
        for (collection, body) in simulator::foreign_services(&stack, hostnames) {
            let id = owner.post(collection, body).await?["id"].take();
            owner.reach(&format!("{collection}/{}", text(&id)), "inactive").await?;
        }
        Ok(())
    }

    async fn foreign(&self) -> Result<Value> {
        let fields = ["name", "state", "externalIpAddresses", "metadata", "lbConfig"];
        let state = |service: &Value| Value::from_iter(fields.map(|it| service[it].clone()));
        Ok(self.read(FOREIGN_STACK).await?.services.iter().map(state).collect())
    }

    async fn rotate_credentials(&self) -> Result<()> {
        let key = self.tenant.admin.add_key(&self.tenant.agents.environment).await?;
        lock(&self.keys).push(key);
        Ok(())
    }

    async fn revoke_old_credentials(&self) -> Result<()> {
        let keys = lock(&self.keys).clone();
        for (id, _) in keys.iter().rev().skip(1) {
            self.tenant.admin.retire(&format!("apikeys/{id}")).await?;
        }
        Ok(())
    }

    fn secrets(&self) -> Vec<String> {
        let keys = lock(&self.keys);
        let keys = keys.iter().map(|(_, key)| key).chain([&self.tenant.elsewhere]);
        keys.map(|key| key.secret.clone()).collect()
    }

    async fn close(&self) -> Result<()> {
        self.tenant.remove().await
    }
}
