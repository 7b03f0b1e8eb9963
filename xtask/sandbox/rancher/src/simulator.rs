//! Rancher in the terms that the shared scenarios, the benchmark and the chaos run use.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use sandbox::{
    Abilities, Access, Balancer, ControlPlane, Launch, Listener, Machine, Options, Simulator,
    Traffic, lock, objects,
};
use serde_json::{Value, json};

use crate::cattle::model::{Kind, PROJECT_ID, Project, Rule, Service};
use crate::custom_config::CustomConfig;
use crate::{Host, Key, Login, Rancher, Role};

const CONFIG_FILE: &str = "cloud-config";
pub const CONTROLLER_STACK: &str = "kubernetes-loadbalancers";
pub const FOREIGN_STACK: &str = "operations";
const FIRST_SERVICE_PORT: usize = 8000;
pub const ABILITIES: Abilities =
    Abilities { power_states: false, removals: true, source_ranges: true, credentials: true };

/// The Go provider ran inside `kube-controller-manager` and has no manifest, so this is the least that a
/// cloud controller manager needs.
pub const RBAC: &str = include_str!("rbac.yaml");

/// The addresses and ports that machines and sample Services have been given.
#[derive(Default)]
pub struct Samples {
    addresses: u32,
    /// In the order of their ports.
    services: Vec<String>,
}

impl Samples {
    pub fn next_address(&mut self) -> String {
        self.addresses += 1;
        Ipv4Addr::from_bits(Ipv4Addr::new(10, 64, 0, 10).to_bits() + self.addresses).to_string()
    }

    /// Each gets a port of its own, since a host can publish a port for one balancer only.
    pub fn service(&mut self, name: &str) -> Value {
        let index = self.services.iter().position(|known| known == name).unwrap_or_else(|| {
            self.services.push(name.to_owned());
            self.services.len() - 1
        });
        let mut service = objects::service(name);
        service["spec"]["ports"][0]["port"] = json!(FIRST_SERVICE_PORT + index);
        service
    }
}

/// An empty `metadata_url` turns the metadata service off.
pub fn launch(dir: &Path, url: &str, key: Option<Key>, metadata_url: &str) -> Launch {
    let key = key.map(|Key { access, secret }| {
        format!("cattle-access-key = {access}\ncattle-secret-key = {secret}\n")
    });
    let key = key.unwrap_or_default();
    let config = format!("[Global]\ncattle-url = {url}\n{key}metadata-url = {metadata_url}\n");
    Launch {
        args: vec![
            "--cloud-provider=rancher".to_owned(),
            format!("--cloud-config={}", dir.join(CONFIG_FILE).display()),
        ],
        // In the environment too, so that the default name is never used, whatever becomes of the file.
        env: vec![("RANCHER_METADATA_URL".to_owned(), metadata_url.to_owned())],
        files: vec![(CONFIG_FILE.to_owned(), config)],
    }
}

pub fn refuses(spec: &Value) -> bool {
    objects::items(&spec["ports"]).iter().any(|port| port["protocol"] == "UDP")
}

/// The UID of the Service that a balancer is named for.
pub fn owner_of(balancer: &str, services: &[Value]) -> Option<String> {
    let digits = balancer.strip_prefix("lb-a").filter(|digits| digits.len() == 31)?;
    let is_named = |uid: &&str| uid.chars().filter(|it| *it != '-').take(31).eq(digits.chars());
    services.iter().map(objects::uid).find(is_named).map(str::to_owned)
}

/// An operator's balancer, and unused external services that are named like nodes, each with its
/// collection.
pub fn foreign_services<'a>(
    stack: &str,
    hostnames: impl Iterator<Item = &'a str>,
) -> Vec<(&'static str, Value)> {
    let external = |name: &str| {
        let name = name.replace('.', "-");
        let body = json!({"name": name, "stackId": stack, "externalIpAddresses": ["192.0.2.200"]});
        ("externalservices", body)
    };
    let launch = json!({"ports": ["443:443/tcp"]});
    let balancer =
        json!({"name": "lb-admin", "stackId": stack, "lbConfig": {}, "launchConfig": launch});
    let externals = hostnames.take(3).chain(["database"]).map(external);
    externals.chain([("loadbalancerservices", balancer)]).collect()
}

fn machine(host: &Host) -> Machine {
    Machine {
        name: host.hostname.clone(),
        address: host.agent_ip.clone().unwrap_or_default(),
        provider_id: host.provider_id(),
    }
}

fn services_in<'a>(
    project: &'a Project,
    stack: &'a str,
) -> impl Iterator<Item = (&'a u64, &'a Service)> {
    project.services.iter().filter(move |(_, service)| {
        service.is_live() && project.stacks[&service.stack].name == stack
    })
}

/// Where the traffic for each active external service ends up: at a machine, or else at a bare address.
fn destinations(project: &Project) -> HashMap<u64, String> {
    let hosts = project.hosts.values().filter(|host| !host.is_leaving_or_removed());
    let names: HashMap<&str, &str> =
        hosts.filter_map(|host| Some((host.agent_ip.as_deref()?, &*host.hostname))).collect();
    let active = project.services.iter().filter(|(_, service)| service.state == "active");
    active
        .filter_map(|(id, service)| {
            let address = service.external_addresses().pop()?;
            Some((*id, names.get(&*address).map_or(address, |name| (*name).to_owned())))
        })
        .collect()
}

/// The destinations that every port forwards to.
fn members(balancer: &Service, destinations: &HashMap<u64, String>) -> BTreeSet<String> {
    let mut by_port: BTreeMap<u16, BTreeSet<String>> =
        balancer.published.iter().map(|port| (*port, [].into())).collect();
    for rule in &balancer.rules {
        by_port
            .entry(rule.source_port)
            .or_default()
            .extend(destinations.get(&rule.service).cloned());
    }
    by_port.into_values().reduce(|common, more| &common & &more).unwrap_or_default()
}

/// A balancer's published ports, on each host that runs it. It has no health check.
fn listeners(project: &Project, balancer: &Service) -> Vec<Listener> {
    let socket = |ip: &str, port| Some(SocketAddr::new(ip.parse().ok()?, port));
    let target = |rule: &Rule| {
        let external = project.services.get(&rule.service)?;
        let is_active = matches!(external.state, "active" | "updating-active");
        socket(external.external_addresses().first().filter(|_| is_active)?, rule.target_port)
    };
    let custom = CustomConfig::of(balancer.fields.get("lbConfig"));
    let listener = |host: &u64, port: u16| {
        let rules = balancer.rules.iter().filter(|rule| rule.source_port == port);
        // HAProxy has a frontend only for a port that has a rule, whatever the container publishes.
        rules.clone().next()?;
        Some(Listener {
            address: socket(project.hosts.get(host)?.agent_ip.as_deref()?, port)?,
            is_udp: false,
            sources: custom.sources(port),
            targets: rules.filter_map(target).collect(),
            is_sticky: custom.is_sticky(),
            directives: custom.frontend(port).into_iter().map(str::to_owned).collect(),
            ends_tls: false,
            sends_proxy_header: false,
            check: None,
        })
    };
    let ports = |host| balancer.published.iter().filter_map(move |&port| listener(host, port));
    balancer.placed_on.iter().flat_map(ports).collect()
}

#[async_trait]
impl Simulator for Rancher {
    async fn start(options: Options, _cluster: &ControlPlane) -> Result<Self> {
        Self::serve(options).await
    }

    fn name(&self) -> &'static str {
        "rancher"
    }

    fn abilities(&self) -> Abilities {
        ABILITIES
    }

    fn set_job_time(&self, time: Duration) -> Option<Duration> {
        Some(std::mem::replace(&mut self.cattle().project.process_time, time))
    }

    async fn tamper(&self, balancer: &str) -> Result<bool> {
        let services = &mut self.cattle().project.services;
        services.values_mut().filter(|it| it.name == balancer).for_each(|it| drop(it.rules.pop()));
        Ok(true)
    }

    fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    fn launch(&self, dir: &Path, access: Access) -> Launch {
        let login = lock(&self.issued).login;
        let (key, selects) = match (access, login) {
            (Access::Valid, Login::Anonymous) => (None, true),
            (Access::Valid, Login::Key(role)) => {
                (Some(self.key_of(role)), role.account().0 != PROJECT_ID)
            }
            _ => (Some(self.key(access)), false),
        };
        // The URL that Cattle injects ends in /v1.
        let path = if selects { format!("v2-beta/projects/{PROJECT_ID}") } else { "v1".to_owned() };
        launch(dir, &format!("{}/{path}", self.cattle_url()), key, &self.metadata_url())
    }

    fn rbac(&self) -> String {
        RBAC.to_owned()
    }

    async fn add_machine(&self, name: &str) -> Result<Machine> {
        let mut host = Host::new(name, &lock(&self.issued).samples.next_address());
        host.labels.insert("io.rancher.host.region".to_owned(), "north".to_owned());
        host.labels.insert("io.rancher.host.zone".to_owned(), "north-a".to_owned());
        let machine = machine(&host);
        self.add_host(host);
        Ok(machine)
    }

    /// Cattle has no power state: all it sees of a stopped machine is that the agent has gone quiet.
    async fn set_running(&self, name: &str, running: bool) -> Result<()> {
        let agent_state = if running { "active" } else { "disconnected" };
        self.edit_host(name, |host| agent_state.clone_into(&mut host.agent_state)).map(drop)
    }

    async fn remove_machine(&self, name: &str) -> Result<()> {
        self.edit_host(name, |host| "purged".clone_into(&mut host.state)).map(drop)
    }

    async fn readdress_machine(&self, name: &str) -> Result<Machine> {
        let address = lock(&self.issued).samples.next_address();
        self.edit_host(name, |host| host.set_address(Some(&address))).map(|host| machine(&host))
    }

    fn service(&self, name: &str) -> Value {
        lock(&self.issued).samples.service(name)
    }

    fn refuses(&self, spec: &Value) -> bool {
        refuses(spec)
    }

    fn listeners(&self) -> Vec<Listener> {
        let project = &self.cattle().project;
        project.services.values().flat_map(|service| listeners(project, service)).collect()
    }

    async fn balancers(&self, services: &[Value]) -> Result<Vec<Balancer>> {
        let project = &self.cattle().project;
        let destinations = destinations(project);
        let balancers = services_in(project, CONTROLLER_STACK)
            .filter(|(_, service)| service.kind == Kind::Balancer);
        let describe = |(_, balancer): (_, &Service)| Balancer {
            name: balancer.name.clone(),
            owner: owner_of(&balancer.name, services),
            address: (balancer.placed_on.first().filter(|_| !balancer.published.is_empty()))
                .and_then(|host| project.hosts[host].agent_ip.clone()),
            ports: Some(balancer.published.iter().copied().collect()),
            members: Some(members(balancer, &destinations)),
            sources: CustomConfig::of(balancer.fields.get("lbConfig"))
                .sources_of(&balancer.rules.iter().map(|rule| rule.source_port).collect()),
        };
        Ok(balancers.map(describe).collect())
    }

    async fn leftovers(&self) -> Result<Vec<String>> {
        let project = &self.cattle().project;
        let consumers = project.services.values().filter(|service| service.is_live());
        let used: HashSet<u64> = consumers
            .flat_map(|service| {
                service.links.iter().copied().chain(service.rules.iter().map(|rule| rule.service))
            })
            .collect();
        let unused = services_in(project, CONTROLLER_STACK)
            .filter(|(id, service)| service.kind == Kind::External && !used.contains(id));
        Ok(unused.map(|(_, service)| service.name.clone()).collect())
    }

    async fn add_foreign(&self) -> Result<()> {
        let stack = self.call("POST", "stacks", &json!({"name": FOREIGN_STACK}))?["id"].take();
        let hosts = self.cattle().project.hosts.clone();
        let hostnames = hosts.values().map(|host| host.hostname.as_str());
        let services = foreign_services(objects::text(&stack), hostnames);
        services.iter().try_for_each(|(path, body)| self.call("POST", path, body).map(drop))
    }

    async fn foreign(&self) -> Result<Value> {
        let project = &self.cattle().project;
        // Every update, action and delete starts a process, which the epoch counts.
        let state = |(_, service): (_, &Service)| {
            json!([service.name, service.epoch, service.fields, service.links])
        };
        Ok(services_in(project, FOREIGN_STACK).map(state).collect())
    }

    async fn rotate_credentials(&self) -> Result<()> {
        self.issue_key(Role::Environment);
        Ok(())
    }

    async fn revoke_old_credentials(&self) -> Result<()> {
        let newest = self.key(Access::Valid).access;
        self.cattle()
            .access
            .keys
            .retain(|access, (_, role)| *role != Role::Environment || *access == newest);
        Ok(())
    }

    fn secrets(&self) -> Vec<String> {
        lock(&self.issued).keys.iter().map(|(key, _)| key.secret.clone()).collect()
    }
}
