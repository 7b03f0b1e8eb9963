//! The calls that we make to Cattle's `v2-beta` API.
//!
//! Cattle ignores a filter that it does not know, so every filter is applied again here.

pub mod account;
mod client;
pub mod partial;
pub mod wire;

use std::collections::HashSet;
use std::net::IpAddr;

use ccm_core::{Error, ErrorKind, Http, Result, path_segment};
use reqwest::{Method, Url};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use self::client::{Client, WRITING_KEY};
use self::partial::Partial;
use self::wire::{
    Actions, Balancer, Created, External, Host, IpAddress, Links, Metadata, Resource, Schema,
    Setting, Stack,
};
use crate::config::Config;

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

pub struct NewBalancer {
    pub name: String,
    pub image: String,
    pub ports: Vec<String>,
    pub cluster_id: String,
    pub cluster_name: String,
}

/// The fields of a balancer to replace.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BalancerUpdate {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lb_config: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch_config: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Box<RawValue>>,
}

/// What we put on a node's external service.
pub struct ExternalFields<'a> {
    pub address: IpAddr,
    pub description: &'a str,
    pub cluster_id: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ExternalUpdate<'a> {
    external_ip_addresses: [IpAddr; 1],
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    metadata: Option<Box<RawValue>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ServiceLinks<'a> {
    service_links: Vec<ServiceLink<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ServiceLink<'a> {
    service_id: &'a str,
}

fn filtered(collection: &Url, page_size: usize, filter: Option<(&str, &str)>) -> Url {
    let mut url = collection.clone();
    url.query_pairs_mut()
        .extend_pairs(filter)
        .append_pair("removed_null", "1")
        .append_pair("limit", &page_size.to_string());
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
        let link = root
            .header("X-API-Schemas")
            .ok_or_else(|| not_cattle("its response has no X-API-Schemas header"))?;
        let schemas: Vec<Schema> = client.list("listSchemas", client.rebase(Some(link))?).await?;
        let schema = |id: &str| schemas.iter().find(|schema| schema.id == id);
        let collection = |id: &str| {
            let link = schema(id).and_then(|schema| schema.links.collection.as_deref());
            client.rebase(Some(
                link.ok_or_else(|| not_cattle(&format!("it has no collection of type {id}")))?,
            ))
        };
        let may_create = |id| {
            schema(id).is_some_and(|it| it.collection_methods.iter().any(|method| method == "POST"))
        };
        Ok(Self {
            project,
            may_write: ["stack", "loadBalancerService", "externalService"]
                .into_iter()
                .all(may_create),
            hosts: collection("host")?,
            stacks: collection("stack")?,
            settings: collection("setting")?,
            balancers: collection("loadBalancerService")?,
            externals: collection("externalService")?,
            client,
        })
    }

    /// Fails if the key's role was read-only when we connected.
    pub fn require_write_access(&self) -> Result<()> {
        let denied = || Error::denied("the key may not create balancers").remedy(WRITING_KEY);
        self.may_write.then_some(()).ok_or_else(denied)
    }

    /// The project in words, such as `environment 1a5`.
    pub fn scope(&self) -> String {
        self.project
            .as_ref()
            .map_or("the key's environment".to_owned(), |id| format!("environment {id:.40}"))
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
        Ok(self
            .client
            .list::<Host>("findHost", url)
            .await?
            .into_iter()
            .find(|host| host.uuid == uuid))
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

    /// A setting's value, unless it is absent or empty.
    pub async fn setting(&self, name: &str) -> Result<Option<String>> {
        let mut url = self.settings.clone();
        url.set_path(&format!(
            "{}/{}",
            self.settings.path().trim_end_matches('/'),
            path_segment(name)
        ));
        let setting = self.client.get::<Setting>("getSetting", url).await?;
        let value = setting
            .filter(|setting| setting.name.eq_ignore_ascii_case(name))
            .and_then(|setting| setting.value);
        Ok(value.filter(|value| !value.is_empty()))
    }

    /// The stack that holds this name, even if it is being removed.
    pub async fn stack(&self, name: &str) -> Result<Option<Stack>> {
        let url = filtered(&self.stacks, PAGE_SIZE, Some(("name", name)));
        let stacks = self.client.list::<Stack>("findStack", url).await?;
        Ok(stacks
            .into_iter()
            .find(|stack| stack.name.eq_ignore_ascii_case(name) && !stack.is_removed()))
    }

    /// Returns its ID.
    pub async fn create_stack(&self, name: &str, external_id: &str) -> Result<String> {
        self.create("createStack", &self.stacks, json!({"name": name, "externalId": external_id}))
            .await
    }

    /// The balancers that hold this name in any stack, even if they are being removed.
    pub async fn balancers_named(&self, name: &str) -> Result<Vec<Balancer>> {
        let url = filtered(&self.balancers, PAGE_SIZE, Some(("name", name)));
        let mut found: Vec<Balancer> = self.client.list("findBalancer", url).await?;
        found.retain(|balancer| balancer.holds_name(name));
        Ok(found)
    }

    pub async fn visit_balancers(
        &self,
        page_size: usize,
        take: impl FnMut(Balancer),
    ) -> Result<()> {
        self.client.visit("listBalancers", filtered(&self.balancers, page_size, None), take).await
    }

    pub async fn balancer_at(&self, link: &str) -> Result<Option<Balancer>> {
        self.client.get("getBalancer", self.client.rebase(Some(link))?).await
    }

    pub async fn create_balancer(&self, stack: &str, balancer: NewBalancer) -> Result<()> {
        let NewBalancer { name, image, ports, cluster_id, cluster_name } = balancer;
        let launch = json!({"imageUuid": format!("docker:{image}"), "ports": ports});
        let body = json!({
            "name": name, "stackId": stack, "lbConfig": {}, "launchConfig": launch,
            "metadata": Partial::<Metadata>::of_cluster(&cluster_id, &cluster_name),
        });
        self.create("createBalancer", &self.balancers, body).await.map(drop)
    }

    pub async fn update_balancer(&self, link: Option<&str>, update: BalancerUpdate) -> Result<()> {
        let url = self.client.rebase(link)?;
        self.client.write("updateBalancer", Method::PUT, url, Some(update)).await.map(drop)
    }

    /// Replaces all of a balancer's links.
    pub async fn set_links(&self, action: Option<&str>, ids: &[String]) -> Result<()> {
        let service_links = ids.iter().map(|service_id| ServiceLink { service_id }).collect();
        self.act("setServiceLinks", action, ServiceLinks { service_links }).await
    }

    /// The external services of every stack, with those that are being removed.
    pub async fn externals(&self) -> Result<Vec<External>> {
        let url = filtered(&self.externals, PAGE_SIZE, None);
        let mut externals: Vec<External> = self.client.list("listExternalServices", url).await?;
        externals.retain(|external| !external.is_removed());
        Ok(externals)
    }

    /// Returns its ID. Cattle goes on to activate it, which saves a call for each node.
    pub async fn create_external(
        &self,
        name: &str,
        stack: &str,
        fields: ExternalFields<'_>,
    ) -> Result<String> {
        let ExternalFields { address, description, cluster_id } = fields;
        let body = json!({
            "name": name, "stackId": stack, "externalIpAddresses": [address], "description": description,
            "metadata": Partial::<Metadata>::default().marked(cluster_id)?, "startOnCreate": true,
        });
        self.create("createExternalService", &self.externals, body).await
    }

    /// A description that it has already is kept.
    pub async fn update_external(
        &self,
        external: &External,
        fields: ExternalFields<'_>,
    ) -> Result<()> {
        let body = ExternalUpdate {
            external_ip_addresses: [fields.address],
            description: external.description.is_empty().then_some(fields.description),
            metadata: external.metadata.marked(fields.cluster_id)?,
        };
        let url = self.client.rebase(external.links.own.as_deref())?;
        self.client.write("updateExternalService", Method::PUT, url, Some(body)).await.map(drop)
    }

    /// The services of any kind that link an external one.
    pub async fn visit_consumers(
        &self,
        external: &Links,
        take: impl FnMut(Balancer),
    ) -> Result<()> {
        let url = self.client.rebase(external.consumers.as_deref())?;
        self.client.visit("listConsumers", url, take).await
    }

    pub async fn activate(&self, service: &Actions) -> Result<()> {
        self.act("activateService", service.activate.as_deref(), json!({})).await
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
            outcome => outcome.map(drop),
        }
    }

    /// Returns the new resource's ID.
    async fn create(&self, operation: &'static str, to: &Url, body: Value) -> Result<String> {
        let response = self.client.write(operation, Method::POST, to.clone(), Some(body)).await?;
        response.json().map(|Created { id }| id)
    }

    async fn act(
        &self,
        operation: &'static str,
        link: Option<&str>,
        body: impl Serialize,
    ) -> Result<()> {
        let Some(link) = link else {
            // A read-only role is offered no action in any state.
            self.require_write_access().map_err(|error| error.context(operation))?;
            return Err(Error::conflict(format!(
                "{operation}: Cattle does not offer it in this state"
            )));
        };
        self.client
            .write(operation, Method::POST, self.client.rebase(Some(link))?, Some(body))
            .await
            .map(drop)
    }
}
