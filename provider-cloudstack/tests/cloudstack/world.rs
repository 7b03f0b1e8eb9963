//! A simulated cloud with two VMs and their Nodes, and the provider connected to it.
//!
//! Tests run on a paused clock that the world drives about twenty times faster than the real one.

use std::collections::BTreeSet;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ccm_core::testing::{self, Harness, Report};
use ccm_core::{Node, Outcome, Service};
use sandbox::objects::merged;
use sandbox::{Options, Scratch, Simulator, Traffic};
use sandbox_cloudstack::{AclItem, Address, Cloud, CloudStack, FirewallRule, Role, Rule, Variety};
use serde_json::{Value, json};
use tokio::task::JoinSet;

pub const PROXY: &str = "service.beta.kubernetes.io/cloudstack-load-balancer-proxy-protocol";
pub const HOSTNAME: &str = "service.beta.kubernetes.io/cloudstack-load-balancer-hostname";
pub const CIDRS: &str = "service.beta.kubernetes.io/cloudstack-load-balancer-source-cidrs";
pub const ACQUIRED: &str =
    "service.beta.kubernetes.io/cloudstack-load-balancer-ip-associated-by-controller";
pub const OWNER_TAG: &str = "ccm.k8s.rs/load-balancer";
pub const FREE: &str = "198.18.0.200";
pub const EVERYONE: &str = "0.0.0.0/0";
pub const NOTHING: [&str; 0] = [];

/// The world speaks plain HTTP, and loading the CA roots would be most of a test's work.
const NO_ROOTS: &str = "ssl-no-verify\n";

pub struct World {
    pub simulator: CloudStack,
    pub provider: Harness,
    pub nodes: Vec<Arc<Node>>,
    _clock: JoinSet<()>,
}

impl World {
    /// An isolated network, in a project, with User-role keys.
    pub async fn new() -> Result<Self> {
        Self::with(|_| {}).await
    }

    pub async fn of(variety: Variety) -> Result<Self> {
        Self::with(|cloud| variety.install(cloud)).await
    }

    pub async fn with(prepare: impl FnOnce(&mut Cloud)) -> Result<Self> {
        let simulator = CloudStack::serve(Options::default()).await?;
        simulator.state().settings.role = Role::User;
        simulator.state().settings.in_project = true;
        prepare(&mut simulator.state());
        let provider = connect(&(simulator.config() + NO_ROOTS)).await?;
        let mut world = Self { simulator, provider, nodes: Vec::new(), _clock: fast_clock() };
        world.join("w1");
        world.join("w2");
        Ok(world)
    }

    /// Connects a provider that remembers nothing, with more lines of config.
    pub async fn restart_with(&mut self, lines: &str) -> Result<()> {
        self.provider = connect(&(self.simulator.config() + NO_ROOTS + lines)).await?;
        Ok(())
    }

    pub async fn restart_with_flags(&mut self, flags: &[&str]) -> Result<()> {
        self.provider = connect_with(&(self.simulator.config() + NO_ROOTS), flags).await?;
        Ok(())
    }

    pub async fn restart(&mut self) -> Result<()> {
        self.restart_with("").await
    }

    /// Holds the lock to the end of the statement, which therefore may not ask the world anything else.
    pub fn cloud(&self) -> MutexGuard<'_, Cloud> {
        self.simulator.state()
    }

    pub fn traffic(&self) -> &Traffic {
        self.simulator.traffic()
    }

    /// Adds a VM and its Node, and gives the VM's id.
    pub fn join(&mut self, name: &str) -> String {
        let id = self.cloud().add_vm(name);
        self.nodes.push(node(name, &format!("external-cloudstack://{id}")));
        id
    }

    /// The changing commands since the last call.
    pub fn writes(&self) -> Vec<String> {
        self.traffic()
            .clear()
            .into_iter()
            .filter(|call| call.is_write())
            .map(|call| call.operation)
            .collect()
    }

    pub async fn ensure(&self, service: &mut Service) -> Report {
        self.provider.ensure(service, &self.nodes).await
    }

    /// Drops `work` while it awaits the job of `command`, as a crash would.
    pub async fn crash_during(&self, command: &str, work: impl Future<Output = Report>) {
        tokio::select! {
            report = work => panic!("it ended before {command} was polled: {report:?}"),
            () = self.job_is_polled(command) => {}
        }
    }

    /// Waits until `command` is sent once more, and a job is polled after that.
    pub async fn job_is_polled(&self, command: &str) {
        for command in [command, "queryAsyncJobResult"] {
            let before = self.traffic().count(command);
            while self.traffic().count(command) == before {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
    }

    /// Serves the Service, checks that nothing is left to do, and gives its address.
    pub async fn serve(&self, service: &mut Service) -> Result<String> {
        let Outcome::Ready(ingress) = self.ensure(service).await.outcome? else {
            bail!("it is not ready")
        };
        let steps = self.provider.plan(service, &self.nodes).await?;
        ensure!(steps.is_empty(), "still to do: {steps:?}");
        Ok(ingress.first().context("no ingress")?.to_string())
    }

    /// The error for a Service that cannot be served.
    pub async fn refusal(&self, service: &mut Service) -> Result<String> {
        Ok(self.ensure(service).await.outcome.err().context("it was served")?.to_string())
    }

    /// Removes the load balancer, and gives the Warnings.
    pub async fn remove(&self, service: &mut Service) -> Result<String> {
        let report = self.provider.delete(service).await;
        ensure!(report.outcome.clone()? == Outcome::Removed, "{report:?}");
        Ok(warnings(&report))
    }

    pub fn address(&self, ip: &str) -> Address {
        self.cloud()
            .addresses
            .values()
            .find(|address| address.ip == ip)
            .cloned()
            .unwrap_or_default()
    }

    pub fn edit_address(&self, ip: &str, edit: impl FnOnce(&mut Address)) {
        self.cloud().addresses.values_mut().find(|address| address.ip == ip).map(edit);
    }

    pub fn edit_network(&self, edit: impl FnOnce(&mut sandbox_cloudstack::Network)) {
        let id = self.cloud().network.clone();
        self.cloud().networks.entry(id).and_modify(edit);
    }

    pub fn rules(&self) -> Vec<Rule> {
        let mut rules: Vec<_> = self.cloud().rules.values().cloned().collect();
        rules.sort_by_key(|rule| rule.public_port);
        rules
    }

    pub fn firewall(&self) -> Vec<FirewallRule> {
        self.cloud().firewall.values().cloned().collect()
    }

    pub fn acl_items(&self) -> Vec<AclItem> {
        self.cloud().acl_items.values().cloned().collect()
    }

    pub fn new_id(&self) -> String {
        self.cloud().new_id()
    }

    pub fn members(&self, rule: &Rule) -> Vec<String> {
        let cloud = self.cloud();
        rule.members.iter().map(|id| cloud.vms[id].name.clone()).collect()
    }

    /// Who can reach any port.
    pub fn admitted(&self) -> Vec<String> {
        let cloud = self.cloud();
        cloud
            .rules
            .values()
            .flat_map(|rule| cloud.admitted(rule))
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    /// The addresses that the account pays for, source NAT aside.
    pub fn acquired(&self) -> Vec<String> {
        self.cloud().acquired().map(|(_, address)| address.ip.clone()).collect()
    }

    /// The id and address of one that an operator acquires.
    pub fn reserve(&self) -> Result<(String, String)> {
        let id = self.cloud().reserve_address().context("no address is free")?;
        let ip = self.cloud().addresses[&id].ip.clone();
        Ok((id, ip))
    }
}

pub async fn connect(config: &str) -> Result<Harness> {
    connect_with(config, &[]).await
}

pub async fn connect_with(config: &str, flags: &[&str]) -> Result<Harness> {
    let folder = Scratch::new()?;
    let flag = format!("--cloud-config={}", folder.write("cloud-config", config)?.display());
    Ok(Harness::connect(
        &provider_cloudstack::CloudStack::default(),
        &[flags, &[&flag]].concat(),
        &[],
    )
    .await?)
}

/// A paused clock jumps whenever the runtime is idle, which would time out every request in flight.
/// A blocking task prevents that, so time moves only in these small steps.
pub fn fast_clock() -> JoinSet<()> {
    JoinSet::from_iter([async {
        while tokio::task::spawn_blocking(|| std::thread::sleep(Duration::from_millis(1)))
            .await
            .is_ok()
        {
            tokio::time::advance(Duration::from_millis(20)).await;
        }
    }])
}

/// Lets the clock move on, so that the last listing no longer counts as one made now.
pub async fn later() {
    tokio::time::sleep(Duration::from_secs(1)).await;
}

pub fn node(name: &str, provider_id: &str) -> Arc<Node> {
    testing::node(json!({"metadata": {"name": name}, "spec": {"providerID": provider_id}}))
}

/// The Service with this number, which has TCP port 80 unless the patch says otherwise.
pub fn service(number: u8, patch: Value) -> Service {
    let plain = json!({
        "metadata": {"name": format!("web-{number}"), "namespace": "default", "uid": format!("3f2b8c{number:02x}-7d4a-4e6b-9c05-1a2b3c4d5e6f")},
        "spec": {"type": "LoadBalancer", "ports": [{"port": 80, "nodePort": 30080}]},
    });
    testing::service(merged(plain, patch))
}

pub fn plain() -> Service {
    service(1, json!({}))
}

pub fn pinned(number: u8, ip: &str, port: u16) -> Service {
    service(number, json!({"spec": {"loadBalancerIP": ip, "ports": on_port(port)}}))
}

pub fn on_port(port: u16) -> Value {
    json!([{"port": port, "nodePort": 30000 + port % 1000}])
}

pub fn annotate(service: &mut Service, name: &str, value: &str) {
    service.metadata.annotations.insert(name.into(), value.into());
}

pub fn restrict(service: &mut Service, ranges: &[&str]) {
    service.spec.load_balancer_source_ranges = ranges.iter().map(|&range| range.into()).collect();
}

pub fn warnings(report: &Report) -> String {
    report.notices.iter().map(|notice| format!("{}: {}\n", notice.reason, notice.message)).collect()
}

#[track_caller]
pub fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "expected {parts:?} in: {text}");
}
