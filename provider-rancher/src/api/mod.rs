//! The calls that we make to Cattle's `v2-beta` API.
//!
//! Cattle ignores a filter that it does not know, so every filter is applied again here.

pub mod account;
mod client;
pub mod partial;
pub mod wire;

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::{Error, ErrorKind, Http, Result};
use reqwest::{Method, Url};
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use self::client::{Client, Name, WRITING_KEY};
use self::wire::{
    Balancer, Created, External, Host, IpAddress, Links, Resource, Schema, Setting, Stack,
};
use crate::config::Config;

const WRITTEN_TYPES: [&str; 3] = ["stack", "loadBalancerService", "externalService"];
const IMAGE_SETTING: &str = "lb.instance.image";
/// Cattle allows 3000, but a real host's JSON is several kilobytes.
const PAGE_SIZE: usize = 1000;

/// A connection to one project, which the UI calls an environment.
pub struct Cattle {
    client: Client,
    project: Option<String>,
    may_write: bool,
    hosts: Url,
    stacks: Url,
    settings: Url,
    balancers: Url,
    externals: Url,
}

/// The fields of a service that an update replaces.
pub type Fields = BTreeMap<&'static str, Box<RawValue>>;

fn filtered(collection: &Url, page_size: usize, filter: Option<(&str, &str)>) -> Url {
    let mut url = collection.clone();
    let limit = page_size.to_string();
    url.query_pairs_mut()
        .extend_pairs(filter)
        .extend_pairs([("removed_null", "1"), ("limit", &limit)]);
    url
}

impl Cattle {
    /// Finds the project and the collections, in two calls.
    pub async fn discover(http: Http, config: &Config) -> Result<Self> {
        let client = Client::new(http, config);
        // Transient, because a proxy's maintenance page looks the same as a wrong URL.
        let not_cattle = |lack: &str| {
            Error::transient(format!("the Cattle URL is not a Cattle v2-beta API: {lack}"))
                .remedy("give the URL of a Rancher 1.x server; Rancher 2 is not supported")
        };
        let root = client.get_root().await?;
        let project = account::environment(&root, config.environment())?;
        let link = root.header("X-API-Schemas");
        let link = link.ok_or_else(|| not_cattle("its response has no X-API-Schemas header"))?;
        let schemas: Vec<Schema> = client.list("listSchemas", client.rebase(Some(link))?).await?;
        let schema = |id: &str| schemas.iter().find(|schema| schema.id == id);
        let collection = |id: &str| {
            let link = schema(id).and_then(|schema| schema.links.collection.as_deref());
            let lack = || not_cattle(&format!("it has no collection of type {id}"));
            client.rebase(Some(link.ok_or_else(lack)?))
        };
        let may_create = |id| {
            schema(id).is_some_and(|it| it.collection_methods.iter().any(|method| method == "POST"))
        };
        Ok(Self {
            project,
            may_write: WRITTEN_TYPES.into_iter().all(may_create),
            hosts: collection("host")?,
            stacks: collection("stack")?,
            settings: collection("setting")?,
            balancers: collection("loadBalancerService")?,
            externals: collection("externalService")?,
            client,
        })
    }

    /// Fails if the key's role was read-only when we connected.
    pub async fn check_role(self: Arc<Self>) -> Result<String> {
        self.may_write.then(|| "the key may create balancers".to_owned()).ok_or_else(read_only)
    }

    /// The project in words, such as `environment 1a5`.
    pub fn scope(&self) -> String {
        let named = self.project.as_ref().map(|id| format!("environment {id:.40}"));
        named.unwrap_or("the key's environment".to_owned())
    }

    /// The hosts that are not being removed.
    pub async fn hosts(&self) -> Result<Vec<Host>> {
        let mut hosts: Vec<Host> =
            self.client.list("listHosts", filtered(&self.hosts, PAGE_SIZE, None)).await?;
        hosts.retain(|host| host.is_live() && !host.uuid.is_empty());
        Ok(hosts)
    }

    /// The host with this uuid, in whatever state.
    pub async fn host(&self, uuid: &str) -> Result<Option<Host>> {
        let mut url = self.hosts.clone();
        url.query_pairs_mut().append_pair("uuid", uuid);
        let hosts: Vec<Host> = self.client.list("findHost", url).await?;
        Ok(hosts.into_iter().find(|host| host.uuid == uuid))
    }

    /// The distinct addresses behind a host's `ipAddresses` link.
    pub async fn linked_addresses(&self, host: &Host) -> Result<Vec<IpAddr>> {
        let Some(link) = host.links.ip_addresses.as_deref() else { return Ok(Vec::new()) };
        let rows: Vec<IpAddress> =
            self.client.list("listIpAddresses", self.client.rebase(Some(link))?).await?;
        let mut seen = HashSet::new();
        let live = rows.iter().filter(|row| row.is_live()).filter_map(|row| row.address);
        Ok(live.filter(|address| seen.insert(*address)).collect())
    }

    /// The image of new balancers, which is the server's choice.
    pub async fn balancer_image(self: Arc<Self>) -> Result<String> {
        let mut url = self.settings.clone();
        url.set_path(&format!("{}/{IMAGE_SETTING}", url.path().trim_end_matches('/')));
        let setting: Option<Setting> = self.client.get("getSetting", url).await?;
        let setting = setting.filter(|it| it.name.eq_ignore_ascii_case(IMAGE_SETTING));
        setting.and_then(|it| it.value).filter(|image| !image.is_empty()).ok_or_else(|| {
            Error::invalid(format!("Cattle's setting {IMAGE_SETTING} is missing or empty, so no balancer can be created"))
                .remedy("set it under Admin, Settings, Advanced Settings")
        })
    }

    /// The stack that holds this name, even if it is being removed.
    pub async fn stack(&self, name: &str) -> Result<Option<Stack>> {
        let url = filtered(&self.stacks, PAGE_SIZE, Some(("name", name)));
        let stacks: Vec<Stack> = self.client.list("findStack", url).await?;
        Ok(stacks.into_iter().find(|it| it.name.eq_ignore_ascii_case(name) && !it.is_removed()))
    }

    /// Returns its ID.
    pub async fn create_stack(&self, body: Value) -> Result<String> {
        self.create("createStack", &self.stacks, body).await
    }

    /// The balancers that hold this name in any stack, even if they are being removed.
    pub async fn balancers_named(&self, name: &str) -> Result<Vec<Balancer>> {
        let url = filtered(&self.balancers, PAGE_SIZE, Some(("name", name)));
        let mut found: Vec<Balancer> = self.client.list("findBalancer", url).await?;
        found.retain(|balancer| balancer.holds_name(name));
        Ok(found)
    }

    pub async fn visit_balancers(&self, per_page: usize, take: impl FnMut(Balancer)) -> Result<()> {
        self.client.visit("listBalancers", filtered(&self.balancers, per_page, None), take).await
    }

    pub async fn balancer_at(&self, link: &str) -> Result<Option<Balancer>> {
        self.client.get("getBalancer", self.client.rebase(Some(link))?).await
    }

    pub async fn create_balancer(&self, body: Value) -> Result<()> {
        self.create("createBalancer", &self.balancers, body).await.map(drop)
    }

    /// Replaces all of a balancer's links.
    pub async fn set_links(&self, action: Option<&str>, ids: &[String]) -> Result<()> {
        // There is one for each node, and a JSON value would take 40 times the memory.
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Link<'a> {
            service_id: &'a str,
        }
        let links = Vec::from_iter(ids.iter().map(|service_id| Link { service_id }));
        self.act("setServiceLinks", action, BTreeMap::from([("serviceLinks", links)])).await
    }

    /// The external services of every stack, with those that are being removed.
    pub async fn externals(&self) -> Result<Vec<External>> {
        let url = filtered(&self.externals, PAGE_SIZE, None);
        let mut externals: Vec<External> = self.client.list("listExternalServices", url).await?;
        externals.retain(|external| !external.is_removed());
        Ok(externals)
    }

    /// Returns its ID.
    pub async fn create_external(&self, body: Value) -> Result<String> {
        self.create("createExternalService", &self.externals, body).await
    }

    /// The services of any kind that link an external one.
    pub async fn visit_consumers(&self, of: &External, take: impl FnMut(Balancer)) -> Result<()> {
        let url = self.client.rebase(of.links.consumers.as_deref())?;
        self.client.visit("listConsumers", url, take).await
    }

    /// Updates a service of either kind.
    pub async fn update(&self, operation: Name, service: &Links, fields: Fields) -> Result<()> {
        let url = self.client.rebase(service.own.as_deref())?;
        self.client.write(operation, Method::PUT, url, Some(fields)).await.map(|IgnoredAny| ())
    }

    pub async fn activate(&self, action: Option<&str>) -> Result<()> {
        self.act("activateService", action, json!({})).await
    }

    /// Starts removing a service of either kind. One that is already on its way out is a success.
    pub async fn delete(&self, service: &Links) -> Result<()> {
        let url = self.client.rebase(service.own.as_deref())?;
        match self.client.write("deleteService", Method::DELETE, url.clone(), None::<Value>).await {
            // Cattle gives 405 both for one that is being removed and for a read-only key.
            Err(error) if error.kind() == ErrorKind::Conflict || error.status() == Some(405) => {
                let left = self.client.get::<External>("getService", url).await?;
                if left.is_some_and(|service| service.is_live()) { Err(error) } else { Ok(()) }
            }
            outcome => outcome.map(|IgnoredAny| ()),
        }
    }

    /// Returns the new resource's ID.
    async fn create(&self, operation: Name, to: &Url, body: Value) -> Result<String> {
        let created = self.client.write(operation, Method::POST, to.clone(), Some(body)).await;
        created.map(|Created { id }| id)
    }

    async fn act(&self, operation: Name, link: Option<&str>, body: impl Serialize) -> Result<()> {
        let url = match link {
            Some(_) => self.client.rebase(link),
            None if self.may_write => {
                Err(Error::conflict("Cattle does not offer it in this state"))
            }
            // A read-only role is offered no action in any state.
            None => Err(read_only()),
        };
        let url = url.map_err(|error| error.context(operation))?;
        self.client.write(operation, Method::POST, url, Some(body)).await.map(|IgnoredAny| ())
    }
}

fn read_only() -> Error {
    Error::denied("the key may not create balancers").remedy(WRITING_KEY)
}
