//! Rancher 1.6 on loopback: Cattle's `v2-beta` API and the metadata service.
//!
//! [`Rancher`] is a [`sandbox::Simulator`]. Its own methods act as an operator or a host agent would,
//! past the traffic log.

mod cattle;
mod metadata;
mod server;
mod simulator;

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};
use sandbox::{Access, Options, Server, Traffic, lock};
use serde_json::Value;

pub use cattle::model::Host;
use cattle::{Cattle, Owner, Query, Request};
use server::Shared;

/// One Rancher environment, with a key for it, one for another environment, and a user's.
pub struct Rancher {
    shared: Arc<Shared>,
    traffic: Traffic,
    metadata_traffic: Traffic,
    cattle_server: Server,
    metadata_server: Server,
    ledger: Mutex<Ledger>,
}

/// An API key.
#[derive(Clone, Debug)]
pub struct Key {
    /// The user name of Basic authentication.
    pub access: String,
    /// Its password.
    pub secret: String,
}

/// What has been handed out.
#[derive(Default)]
struct Ledger {
    keys: Vec<(Key, Owner)>,
    addresses: u32,
    /// The sample Services, in the order of their ports.
    services: Vec<String>,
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
            ledger: Mutex::default(),
            shared,
            traffic,
            metadata_traffic,
        };
        rancher.advertise(&rancher.cattle_url());
        rancher.cattle().project.process_time = options.job_time;
        rancher.cattle().project.start_up_time = options.provisioning_time;
        for owner in [Owner::Project, Owner::OtherProject, Owner::User] {
            rancher.issue_key(owner);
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
            Access::Valid => self.newest_key(Owner::Project),
            Access::OtherScope => self.newest_key(Owner::OtherProject),
            Access::WrongKey => {
                Key { secret: "not-the-secret-key".to_owned(), ..self.newest_key(Owner::Project) }
            }
        }
    }

    /// A user's key, which sees the environment only under `/v2-beta/projects/1a5`.
    pub fn user_key(&self) -> Key {
        self.newest_key(Owner::User)
    }

    /// Lets callers in with no key.
    pub fn turn_access_control_off(&self) {
        self.cattle().keys.clear();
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
        let answer = self.cattle().serve(&Request {
            method,
            path: &format!("/v2-beta/{path}"),
            query: Query::parse(query),
            credentials: Some((access, secret)),
            project_header: None,
            body: body.as_bytes(),
        });
        ensure!(answer.status < 300, "{method} {path}: {}", answer.body);
        Ok(serde_json::from_str(&answer.body)?)
    }

    fn cattle(&self) -> MutexGuard<'_, Cattle> {
        let mut cattle = lock(&self.shared.cattle);
        cattle.project.advance();
        cattle
    }

    fn issue_key(&self, owner: Owner) {
        let random = || uuid::Uuid::new_v4().simple().to_string();
        let key = Key { access: random()[..20].to_uppercase(), secret: random() };
        self.cattle().keys.insert(key.access.clone(), (key.secret.clone(), owner));
        lock(&self.ledger).keys.push((key, owner));
    }

    fn newest_key(&self, wanted: Owner) -> Key {
        let ledger = lock(&self.ledger);
        let (key, _) = ledger
            .keys
            .iter()
            .rfind(|(_, owner)| *owner == wanted)
            .expect("every owner gets a key at once");
        key.clone()
    }
}
