//! Rancher 1.6 on loopback: Cattle's `v2-beta` API and the metadata service.
//!
//! [`Rancher`] is a [`sandbox::Simulator`]. Its own methods act as an operator or a host agent would,
//! past the traffic log.

mod cattle;
mod client;
mod custom_config;
mod differential;
mod metadata;
mod real;
mod server;
mod simulator;

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};
use sandbox::{Access, Options, Server, Traffic, lock};
use serde_json::Value;

pub use cattle::access::Role;
pub use cattle::model::Host;
use cattle::model::Service;
use cattle::{Cattle, Query, Request};
pub use real::RealRancher;
use server::Shared;
use simulator::Samples;

/// One Rancher environment, with a key for each [`Role`].
pub struct Rancher {
    shared: Arc<Shared>,
    traffic: Traffic,
    metadata_traffic: Traffic,
    cattle_server: Server,
    metadata_server: Server,
    issued: Mutex<Issued>,
}

/// An API key.
#[derive(Clone, Debug)]
pub struct Key {
    /// The user name of Basic authentication.
    pub access: String,
    /// Its password.
    pub secret: String,
}

impl Key {
    fn with_wrong_secret(self) -> Self {
        Self { secret: "not-the-secret-key".to_owned(), ..self }
    }
}

/// How the controller is told to authenticate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Login {
    /// With a key of this role. A user's key comes with a URL that selects the environment.
    Key(Role),
    /// With no key, and a URL that selects the environment. It needs access control off.
    Anonymous,
}

impl Default for Login {
    fn default() -> Self {
        Self::Key(Role::Environment)
    }
}

/// What has been handed out.
#[derive(Default)]
struct Issued {
    keys: Vec<(Key, Role)>,
    login: Login,
    samples: Samples,
}

impl Rancher {
    /// Starts both servers. It needs no cluster.
    pub async fn serve(options: Options) -> Result<Self> {
        let shared = Arc::new(Shared::default());
        let (traffic, metadata_traffic) = (Traffic::default(), Traffic::default());
        traffic.set_latency(options.latency);
        let rancher = Self {
            cattle_server: server::serve_cattle(shared.clone(), &traffic).await?,
            metadata_server: server::serve_metadata(shared.clone(), &metadata_traffic).await?,
            issued: Mutex::default(),
            shared,
            traffic,
            metadata_traffic,
        };
        rancher.advertise(&rancher.cattle_url());
        rancher.cattle().project.process_time = options.job_time;
        rancher.cattle().project.start_up_time = options.provisioning_time;
        rancher.set_access_control(true);
        let users = [Role::Member, Role::ReadOnly, Role::Admin];
        let injected = [Role::Injected, Role::InjectedPlain];
        for role in [&[Role::Environment, Role::OtherEnvironment], &injected[..], &users].concat() {
            rancher.issue_key(role);
        }
        Ok(rancher)
    }

    /// Cattle's origin, with no path.
    pub fn cattle_url(&self) -> String {
        self.cattle_server.url()
    }

    /// The metadata service's URL, with its version.
    pub fn metadata_url(&self) -> String {
        format!("{}/2016-07-29", self.metadata_server.url())
    }

    /// The calls to the metadata service: `version`, `hosts` and `self/host`.
    pub fn metadata_traffic(&self) -> &Traffic {
        &self.metadata_traffic
    }

    /// The newest key of that kind.
    pub fn key(&self, access: Access) -> Key {
        match access {
            Access::Valid => self.key_of(Role::Environment),
            Access::OtherScope => self.key_of(Role::OtherEnvironment),
            Access::WrongKey => self.key_of(Role::Environment).with_wrong_secret(),
        }
    }

    /// The newest key of that role.
    pub fn key_of(&self, wanted: Role) -> Key {
        let issued = lock(&self.issued);
        let newest = issued.keys.iter().rfind(|(_, role)| *role == wanted);
        newest.expect("every role gets a key at once").0.clone()
    }

    /// With access control off, a caller with a wrong key or none is the administrator.
    pub fn set_access_control(&self, is_on: bool) {
        self.cattle().access.is_on = is_on;
    }

    /// Chooses the key and URL that [`launch`](sandbox::Simulator::launch) gives from now on.
    pub fn set_login(&self, login: Login) {
        lock(&self.issued).login = login;
    }

    /// Makes Cattle's links name another origin, as they do behind a proxy.
    pub fn advertise(&self, origin: &str) {
        origin.clone_into(&mut self.cattle().advertised_origin);
    }

    /// Cuts every page down to so many items.
    pub fn cap_pages(&self, items: usize) {
        self.cattle().page_cap = Some(items);
    }

    /// Changes or removes a setting.
    pub fn set_setting(&self, name: &str, value: Option<&str>) {
        let settings = &mut self.cattle().project.settings;
        match value {
            Some(value) => settings.insert(name.to_owned(), value.to_owned()),
            None => settings.remove(name),
        };
    }

    /// Stops or resumes Cattle's processes, so that resources stay in their transitional states.
    pub fn set_paused(&self, paused: bool) {
        self.cattle().project.paused = paused;
    }

    /// Finishes the running processes now, paused or not.
    pub fn step(&self) {
        self.cattle().project.step();
    }

    /// Registers a host.
    pub fn add_host(&self, host: Host) {
        self.cattle().project.add_host(host);
        self.shared.reload_metadata();
    }

    /// Registers a host in the other environment.
    pub fn add_host_elsewhere(&self, host: Host) {
        self.cattle().other_project.add_host(host);
    }

    /// Runs a balancer's container on this host, as after a failed health check. The balancer's
    /// state stays, and so does all that the metadata says of hosts.
    pub fn move_balancer(&self, name: &str, hostname: &str) -> Result<()> {
        let hosts = self.cattle().project.hosts.clone();
        let host = hosts.into_iter().find(|(_, host)| host.hostname == hostname);
        let (row, host) = host.with_context(|| format!("there is no host {hostname}"))?;
        self.edit_service(name, |balancer| {
            balancer.placed_on = vec![row];
            balancer.started_at = [(row, host.agent_ip.clone())].into();
        })
    }

    /// Leaves a balancer in `upgraded`, where it serves and refuses updates until the action
    /// `finishupgrade`.
    pub fn upgrade_balancer(&self, name: &str) -> Result<()> {
        self.edit_service(name, |balancer| balancer.state = "upgraded")
    }

    /// Makes a balancer's containers fail their health check, or pass it again.
    pub fn set_unhealthy(&self, name: &str, is_unhealthy: bool) -> Result<()> {
        self.edit_service(name, |balancer| balancer.is_unhealthy = is_unhealthy)
    }

    /// Shows a host of a linked environment in the metadata.
    pub fn add_linked_host(&self, host: Host) {
        lock(&self.shared.metadata).linked_hosts.push(host);
        self.shared.reload_metadata();
    }

    /// Changes the newest host of this name. Balancers leave a host that is being removed.
    pub fn edit_host(&self, hostname: &str, edit: impl FnOnce(&mut Host)) -> Result<Host> {
        let mut cattle = self.cattle();
        let host = cattle.project.hosts.values_mut().rev().find(|host| host.hostname == hostname);
        let host = host.with_context(|| format!("there is no host {hostname}"))?;
        edit(host);
        let edited = host.clone();
        cattle.project.evacuate();
        drop(cattle);
        self.shared.reload_metadata();
        Ok(edited)
    }

    /// Calls the API as an operator. `path` is below `/v2-beta`, such as `stacks?name=web`.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let Key { access, secret } = self.key(Access::Valid);
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let response = self.cattle().serve(&Request {
            method,
            path: &format!("/v2-beta/{path}"),
            query: Query::parse(query),
            credentials: Some((access, secret)),
            enforces_authentication: true,
            project_header: None,
            body: body.as_bytes(),
        });
        ensure!(response.status < 300, "{method} {path}: {}", response.body);
        Ok(serde_json::from_str(&response.body)?)
    }

    fn edit_service(&self, name: &str, edit: impl FnOnce(&mut Service)) -> Result<()> {
        let mut cattle = self.cattle();
        let mut services = cattle.project.services.values_mut();
        let service = services.find(|service| service.is_live() && service.name == name);
        edit(service.with_context(|| format!("there is no service {name}"))?);
        drop(cattle);
        self.shared.reload_metadata();
        Ok(())
    }

    fn cattle(&self) -> MutexGuard<'_, Cattle> {
        let mut cattle = lock(&self.shared.cattle);
        cattle.project.advance();
        cattle
    }

    fn issue_key(&self, role: Role) {
        let random = || sandbox::uuid().simple().to_string();
        let key = Key { access: random()[..20].to_uppercase(), secret: random() };
        self.cattle().access.keys.insert(key.access.clone(), (key.secret.clone(), role));
        lock(&self.issued).keys.push((key, role));
    }
}
