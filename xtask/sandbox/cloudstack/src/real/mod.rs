//! Apache's own management server, with simulated hypervisors, in the simulator's place.

mod read;
mod tenant;
mod zone;

use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use sandbox::objects::{self, text};
use sandbox::{
    Abilities, Access, Balancer, Call, ControlPlane, Launch, Machine, Naming, Options, PlainClient,
    Real, RealServer, Server, Setup, Simulator, Traffic, lock,
};
use serde_json::{Value, json};

use self::tenant::{INTERNAL, ISOLATED, KUBERNETES_SERVICE, PROJECT, Tenant, VPC};
use crate::differential::{self, Side};
use crate::launch::{self, WRONG_SECRET};
use crate::plain::Plain;
use crate::simulator::FOREIGN_PODS;

/// Scenarios poll every few milliseconds, which would keep a real server from its work.
const PAUSE_BEFORE_READING: Duration = Duration::from_millis(250);

/// One cluster's account on a real server.
pub struct RealCloudStack {
    tenant: Tenant,
    setup: Setup,
    has_routes: bool,
    traffic: Traffic,
    /// The API's endpoint at the proxy.
    url: String,
    _proxy: Server,
    /// The id and keys of each user that the controller has had, oldest first.
    users: Mutex<Vec<(String, (String, String))>>,
    foreign_addresses: Mutex<Vec<String>>,
    readdressed: AtomicU8,
}

#[async_trait]
impl Real for RealCloudStack {
    const SETUPS: &[Setup] = &[ISOLATED, VPC, PROJECT, KUBERNETES_SERVICE, INTERNAL];

    async fn connect(server: &RealServer, setup: Setup, options: Options) -> Result<Self> {
        let traffic = Traffic::default();
        traffic.set_latency(options.latency);
        let proxy = traffic.serve(server.proxy()?, crate::classify).await?;
        let tenant = Tenant::make(server, setup, options.has_peer).await?;
        Ok(Self {
            users: Mutex::new(vec![tenant.add_user().await?]),
            tenant,
            setup,
            has_routes: options.has_routes,
            traffic,
            url: server.url_at(&proxy.url())?,
            _proxy: proxy,
            foreign_addresses: Mutex::default(),
            readdressed: AtomicU8::new(0),
        })
    }

    async fn differences(&self, seeds: Range<u64>) -> Result<Vec<String>> {
        let tenant = &self.tenant;
        let add_vm =
            |name: String| async move { Ok(text(&tenant.deploy(&name).await?["id"]).to_owned()) };
        let side = Side::new(tenant.owner.clone(), tenant.place.clone(), add_vm).await?;
        differential::compare(side, seeds).await
    }
}

impl RealCloudStack {
    async fn find_vm(&self, name: &str) -> Result<Option<Value>> {
        let vms = self.tenant.owner.list(&format!("listVirtualMachines&name={name}")).await?;
        Ok(vms.into_iter().find(|vm| vm["name"] == name))
    }

    async fn vm(&self, name: &str) -> Result<Value> {
        self.find_vm(name).await?.with_context(|| format!("there is no VM {name}"))
    }

    async fn read(&self) -> Result<crate::Cloud> {
        tokio::time::sleep(PAUSE_BEFORE_READING).await;
        read::load_balancers(&self.tenant.owner, &self.tenant.place).await
    }

    async fn static_routes(&self) -> Result<Vec<Value>> {
        let Some(vpc) = &self.tenant.place.vpc else { return Ok(Vec::new()) };
        self.tenant.owner.list(&format!("listStaticRoutes&vpcid={vpc}")).await
    }

    fn plain(&self) -> Plain {
        Plain::new(self.tenant.owner.clone(), self.tenant.place.clone())
    }
}

fn machine(vm: &Value) -> Machine {
    Machine {
        name: text(&vm["name"]).to_owned(),
        address: text(&vm["nic"][0]["ipaddress"]).to_owned(),
        provider_id: format!("external-cloudstack://{}", text(&vm["id"])),
    }
}

#[async_trait]
impl Simulator for RealCloudStack {
    async fn start(_: Options, _: &ControlPlane) -> Result<Self> {
        bail!("a real server is given by its URL and keys")
    }

    fn name(&self) -> &'static str {
        "cloudstack"
    }

    fn abilities(&self) -> Abilities {
        let source_ranges = self.setup != INTERNAL;
        Abilities { power_states: true, removals: true, source_ranges, credentials: true }
    }

    fn naming(&self) -> Naming {
        if self.setup.omits.contains(&"named-addresses") { Naming::None } else { Naming::Shared }
    }

    async fn tamper(&self, balancer: &str) -> Result<bool> {
        for (id, rule) in self.read().await?.rules {
            if let Some(vm) = rule.members.last().filter(|_| rule.name.starts_with(balancer)) {
                let request = format!("removeFromLoadBalancerRule&id={id}&virtualmachineids={vm}");
                self.tenant.owner.run(&request).await?;
            }
        }
        Ok(true)
    }

    fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    fn launch(&self, dir: &Path, access: Access) -> Launch {
        let Tenant { owner, place, empty_project, .. } = &self.tenant;
        let (_, keys) = lock(&self.users).last().cloned().unwrap_or_default();
        let config = launch::config(&self.url, &keys, owner.project.as_deref());
        let vpc = place.vpc.as_deref().filter(|_| self.has_routes);
        launch::launch(dir, access, &config, vpc, empty_project)
    }

    fn rbac(&self) -> String {
        launch::RBAC.into()
    }

    /// A network takes a name only once, so a VM that an earlier scenario left goes first.
    async fn add_machine(&self, name: &str) -> Result<Machine> {
        if self.find_vm(name).await?.is_some() {
            self.remove_machine(name).await?;
        }
        Ok(machine(&self.tenant.deploy(name).await?))
    }

    async fn set_running(&self, name: &str, running: bool) -> Result<()> {
        let (verb, vm) = (if running { "start" } else { "stop" }, self.vm(name).await?);
        self.tenant
            .owner
            .run(&format!("{verb}VirtualMachine&id={}", text(&vm["id"])))
            .await
            .map(drop)
    }

    async fn remove_machine(&self, name: &str) -> Result<()> {
        let vm = self.vm(name).await?;
        let request = format!("destroyVirtualMachine&expunge=true&id={}", text(&vm["id"]));
        self.tenant.admin.run(&request).await.map(drop)
    }

    async fn readdress_machine(&self, name: &str) -> Result<Machine> {
        self.set_running(name, false).await?;
        let (vm, number) = (self.vm(name).await?, self.readdressed.fetch_add(1, Ordering::Relaxed));
        let nic = text(&vm["nic"][0]["id"]);
        self.tenant
            .owner
            .run(&format!("updateVmNicIp&nicid={nic}&ipaddress=10.1.3.{number}"))
            .await?;
        self.set_running(name, true).await?;
        Ok(machine(&self.vm(name).await?))
    }

    fn service(&self, name: &str) -> Value {
        let internal = json!({"metadata": {"annotations": {"ccm.k8s.rs/internal": "true"}}});
        objects::merged(
            objects::service(name),
            if self.setup == INTERNAL { internal } else { json!({}) },
        )
    }

    fn refuses(&self, spec: &Value) -> bool {
        objects::items(&spec["ports"]).iter().any(|port| port["protocol"] == "UDP")
    }

    fn routes(&self) -> Option<Vec<(String, String)>> {
        let runtime = tokio::runtime::Handle::current();
        // On the caller's own thread, `block_on` would swallow the wake-ups of the caller's other futures.
        let read = || {
            let joined =
                thread::scope(|it| it.spawn(|| runtime.block_on(self.static_routes())).join());
            joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        Some(match self.has_routes.then(|| tokio::task::block_in_place(read))? {
            Ok(routes) => routes
                .iter()
                .filter(|it| it["state"] == "Active" && it["cidr"] != FOREIGN_PODS)
                .map(|it| (text(&it["cidr"]).to_owned(), text(&it["nexthop"]).to_owned()))
                .collect(),
            Err(error) => vec![("the routes cannot be listed".to_owned(), format!("{error:#}"))],
        })
    }

    async fn balancers(&self, services: &[Value]) -> Result<Vec<Balancer>> {
        Ok(self.read().await?.balancers(services, &lock(&self.foreign_addresses)))
    }

    /// An internal load balancer's system VM counts too, once no rule has its address.
    async fn leftovers(&self) -> Result<Vec<String>> {
        let cloud = self.read().await?;
        let mut left = cloud.leftovers(&lock(&self.foreign_addresses));
        let request =
            format!("listInternalLoadBalancerVMs&networkid={}", self.tenant.place.network);
        for vm in self.tenant.admin.list(&request).await? {
            let ip = text(&vm["guestipaddress"]);
            if cloud.rules.values().all(|rule| rule.internal_ip.as_deref() != Some(ip)) {
                left.push(format!("system VM {} at {ip}", text(&vm["name"])));
            }
        }
        Ok(left)
    }

    /// Another cluster's load balancer on the same network, and an address held in reserve.
    async fn add_foreign(&self) -> Result<()> {
        let (Tenant { owner, place, .. }, mut plain) = (&self.tenant, self.plain());
        let node = self.add_machine("another-clusters-node").await?;
        if self.setup != INTERNAL {
            plain.create(&[80], std::slice::from_ref(&node)).await?;
        }
        plain.create(&[], &[]).await?;
        lock(&self.foreign_addresses).append(&mut plain.addresses);
        if let Some(vpc) = place.vpc.as_ref().filter(|_| self.has_routes) {
            let route = format!(
                "createStaticRoute&vpcid={vpc}&cidr={FOREIGN_PODS}&nexthop={}",
                node.address
            );
            let route = owner.create(&route).await?;
            let tag = "tags[0].key=ccm.k8s.rs/cluster-id&tags[0].value=another";
            owner
                .run(&format!("createTags&resourcetype=StaticRoute&resourceids={route}&{tag}"))
                .await?;
        }
        Ok(())
    }

    async fn foreign(&self) -> Result<Value> {
        let mut found = self.static_routes().await?;
        found.retain(|route| route["cidr"] == FOREIGN_PODS);
        let addresses = lock(&self.foreign_addresses).clone();
        for id in addresses {
            for listing in [
                "listPublicIpAddresses&id",
                "listLoadBalancerRules&publicipid",
                "listFirewallRules&ipaddressid",
            ] {
                found.extend(self.tenant.owner.list(&format!("{listing}={id}")).await?);
            }
        }
        Ok(found.into())
    }

    async fn rotate_credentials(&self) -> Result<()> {
        let user = self.tenant.add_user().await?;
        lock(&self.users).push(user);
        Ok(())
    }

    async fn revoke_old_credentials(&self) -> Result<()> {
        let users = lock(&self.users).clone();
        for (id, _) in users.iter().rev().skip(1) {
            self.tenant.admin.run(&format!("disableUser&id={id}")).await?;
        }
        Ok(())
    }

    fn secrets(&self) -> Vec<String> {
        let keys = lock(&self.users).clone().into_iter().flat_map(|(_, keys)| <[_; 2]>::from(keys));
        keys.chain([WRONG_SECRET.into()]).collect()
    }

    fn is_job_poll(&self, call: &Call) -> bool {
        call.operation == "queryAsyncJobResult"
    }

    fn plain_client(&self) -> Option<Box<dyn PlainClient>> {
        Some(Box::new(self.plain()))
    }

    async fn close(&self) -> Result<()> {
        self.tenant.remove().await
    }
}
