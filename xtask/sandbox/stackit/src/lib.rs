//! A STACKIT project on loopback: its token endpoints, its servers and its network load balancers.
//!
//! With `CCM_SPECS_DIR` set, every request and answer is checked against the published OpenAPI
//! documents, and dropping a [`Stackit`] that saw a violation panics.

mod balancers;
mod data_path;
mod keys;
mod labels;
mod openapi;
mod public_ips;
mod quirk;
mod refusal;
mod routes;
mod security_groups;
mod servers;
mod simulator;
mod spec;
mod table;
mod template;
mod tokens;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use sandbox::{Traffic, lock};
use serde_json::{Value, json};

pub use balancers::{Credential, Settings};
pub use keys::RsaKey;
pub use quirk::Quirk;
pub use servers::{Nic, Server};
pub use table::VPC;
pub use tokens::{ACCOUNT, STATIC_TOKEN};

/// The ID of the project.
pub const PROJECT: &str = "9407ec70-0000-4000-8000-000000000001";
/// Its region.
pub const REGION: &str = "eu01";
/// The ID of the network that nodes and load balancers are on.
pub const NETWORK: &str = "0e7304c0-0000-4000-8000-000000000001";

#[derive(Default)]
struct Project {
    tokens: tokens::Tokens,
    /// By ID.
    servers: BTreeMap<String, Server>,
    balancers: balancers::Balancers,
    table: table::Table,
    /// Counts the IaaS answers, to vary the order of interfaces.
    turn: usize,
    /// Numbers the servers and their addresses.
    serial: u32,
    violations: Vec<String>,
}

impl Project {
    fn next_address(&mut self) -> String {
        self.serial += 1;
        Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 0, 4).to_bits() + self.serial).to_string()
    }
}

/// The simulated cloud. One port serves both APIs and both token endpoints.
pub struct Stackit {
    project: Arc<Mutex<Project>>,
    traffic: Traffic,
    server: sandbox::Server,
    has_routes: bool,
}

impl Stackit {
    /// Starts an empty project that answers at once.
    pub async fn serve() -> Result<Self> {
        let (project, traffic) = (Arc::<Mutex<Project>>::default(), Traffic::default());
        let server = traffic.serve(routes::router(project.clone()), routes::classify).await?;
        Ok(Self { project, traffic, server, has_routes: false })
    }

    fn project(&self) -> MutexGuard<'_, Project> {
        let mut project = lock(&self.project);
        project.balancers.advance();
        project
    }

    /// The base URL of both APIs.
    pub fn url(&self) -> String {
        self.server.url()
    }

    /// Changes the limits, pace and quirks.
    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.project().balancers.settings);
    }

    /// A cloud-config for this project.
    pub fn cloud_config(&self) -> String {
        let url = self.url();
        let [organization, area, table] = table::TABLE_PATH;
        let routes = match self.has_routes {
            true => format!(
                "route:\n  routingTableId: {table}\nglobal:\n  organizationId: {organization}\n  areaId: {area}"
            ),
            false => "global:".to_owned(),
        };
        format!(
            "{routes}\n  projectId: {PROJECT}\n  region: {REGION}\n  apiEndpoints:\n    \
             iaasApi: {url}\n    loadBalancerApi: {url}\nloadBalancer:\n  networkId: {NETWORK}\n"
        )
    }

    /// The variables that point both token flows at this simulator.
    pub fn token_endpoints(&self) -> [(String, String); 2] {
        [
            ("STACKIT_TOKEN_BASEURL", routes::KEY_TOKEN_PATH),
            ("STACKIT_IDP_TOKEN_ENDPOINT", routes::WORKLOAD_TOKEN_PATH),
        ]
        .map(|(variable, path)| (variable.to_owned(), self.url() + path))
    }

    /// The newest key file of the service account, with `key` as its private key.
    pub fn key_file(&self, key: &RsaKey) -> Value {
        self.project().tokens.key_file(key, &(self.url() + routes::KEY_TOKEN_PATH))
    }

    /// The newest token for workload identity.
    pub fn federated_token(&self) -> String {
        self.project().tokens.federated_token()
    }

    /// Sets how long access tokens last from now on.
    pub fn set_token_lifetime(&self, lifetime: Duration) {
        self.project().tokens.lifetime = lifetime;
    }

    /// Answers 401 to every access token issued so far.
    pub fn revoke_access_tokens(&self) {
        self.project().tokens.revoke_access_tokens();
    }

    /// Adds a running server with one interface.
    pub fn add_server(&self, name: &str) -> Server {
        let mut project = self.project();
        let nics = vec![self.new_nic(&project.next_address())];
        let server = Server {
            id: format!("5e40e400-0000-4000-8000-{:012x}", project.serial),
            name: name.to_owned(),
            status: "ACTIVE",
            power_status: "RUNNING",
            machine_type: "g2i.4".to_owned(),
            zone: format!("{REGION}-{}", project.serial % 3 + 1),
            nics,
        };
        project.servers.insert(server.id.clone(), server.clone());
        server
    }

    fn new_nic(&self, ipv4: &str) -> Nic {
        let pods = sandbox::POD_NETWORKS.split(',').filter(|_| self.has_routes);
        Nic { allowed_addresses: pods.map(str::to_owned).collect(), ..Nic::new(ipv4) }
    }

    /// Changes the first server of this name, and returns it.
    pub fn edit_server(&self, name: &str, change: impl FnOnce(&mut Server)) -> Result<Server> {
        let mut project = self.project();
        let server = project.servers.values_mut().find(|server| server.name == name);
        let server = server.with_context(|| format!("no server is named {name}"))?;
        change(server);
        Ok(server.clone())
    }

    /// A load balancer as the API would show it; null if there is none.
    pub fn load_balancer(&self, name: &str) -> Value {
        json!(self.project().balancers.get(name).ok())
    }

    /// Creates a load balancer as another client would.
    pub fn create_load_balancer(&self, body: Value) -> Result<()> {
        let created = self.project().balancers.create(serde_json::from_value(body)?);
        created.map(drop).map_err(|refusal| anyhow!("{refusal:?}"))
    }

    /// Updates a load balancer as another client would.
    pub fn edit_load_balancer(&self, name: &str, change: impl FnOnce(&mut Value)) -> Result<()> {
        let balancers = &mut self.project().balancers;
        let spec =
            balancers.by_name.get(name).context("no such load balancer")?.spec.edited(change)?;
        let updated = balancers.update(name, spec);
        updated.map(drop).map_err(|refusal| anyhow!("{refusal:?}"))
    }

    /// Deletes a load balancer as another client would.
    pub fn delete_load_balancer(&self, name: &str) {
        self.project().balancers.delete(name);
    }

    /// Puts a load balancer in `STATUS_ERROR` with these types of error, or with none out of it.
    pub fn report_errors(&self, name: &str, types: &[&'static str]) {
        self.project().balancers.report_errors(name, types);
    }

    /// The routes of the routing table, as the API shows them.
    pub fn table(&self) -> Vec<Value> {
        self.project().table.routes.values().cloned().collect()
    }

    /// The observability credentials, by reference.
    pub fn credentials(&self) -> BTreeMap<String, Credential> {
        self.project().balancers.credentials.clone()
    }

    /// Stores a credential as another client would, and returns its reference.
    pub fn create_credential(&self, name: &str, username: &str, password: &str) -> Result<String> {
        let [display_name, username, password] = [name, username, password].map(str::to_owned);
        let credential = Credential { display_name, username, password };
        let created = self.project().balancers.create_credential(credential);
        created.map_err(|refusal| anyhow!("{refusal:?}"))
    }

    /// Removes a credential, even one in use.
    pub fn lose_credential(&self, reference: &str) {
        self.project().balancers.credentials.remove(reference);
    }
}

impl Drop for Stackit {
    fn drop(&mut self) {
        let violations = std::mem::take(&mut lock(&self.project).violations);
        let failed = !violations.is_empty() && !std::thread::panicking();
        assert!(!failed, "the OpenAPI documents were violated: {violations:#?}");
    }
}
