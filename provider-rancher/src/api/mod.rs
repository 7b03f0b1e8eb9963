//! The calls that we make to Cattle's `v2-beta` API.
//!
//! Cattle ignores a filter that it does not know, so every filter is applied again here.

mod client;
pub mod wire;

use std::net::IpAddr;

use ccm_core::{Error, ErrorKind, Http, Result, path_segment};
use reqwest::{Method, Url};
use serde::Serialize;
use serde_json::{Value, json};

use self::client::Client;
use self::wire::{
    Actions, Balancer, External, Host, IpAddress, LaunchConfig, LbConfig, Links, Resource, Schema,
    Setting, Stack,
};
use crate::config::Config;

/// Cattle allows 3000, but a real host's JSON is several kilobytes.
const PAGE_SIZE: usize = 1000;

/// A connection to one project, which the UI calls an environment.
pub struct Cattle {
    client: Client,
    project: Option<String>,
    hosts: Url,
    stacks: Url,
    settings: Url,
    balancers: Url,
    externals: Url,
}

/// The fields of a balancer to replace.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BalancerUpdate {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lb_config: Option<LbConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch_config: Option<LaunchConfig>,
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
        let link = root
            .header("X-API-Schemas")
            .ok_or_else(|| not_cattle("its answer has no X-API-Schemas header"))?;
        let schemas: Vec<Schema> = client.list("listSchemas", client.rebase(Some(link))?).await?;
        let collection = |id: &str| {
            let link = schemas
                .iter()
                .find(|schema| schema.id == id)
                .and_then(|schema| schema.links.collection.as_deref());
            client.rebase(Some(
                link.ok_or_else(|| not_cattle(&format!("it has no collection of type {id}")))?,
            ))
        };
        Ok(Self {
            project: root.header("X-API-ACCOUNT-ID").map(str::to_owned),
            hosts: collection("host")?,
            stacks: collection("stack")?,
            settings: collection("setting")?,
            balancers: collection("loadBalancerService")?,
            externals: collection("externalService")?,
            client,
        })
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
        let mut addresses = Vec::new();
        if let Some(link) = host.links.ip_addresses.as_deref() {
            let keep = |row: IpAddress| {
                addresses.extend(row.address.filter(|ip| row.is_live() && !addresses.contains(ip)))
            };
            self.client.visit("listIpAddresses", self.client.rebase(Some(link))?, keep).await?;
        }
        Ok(addresses)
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

    pub async fn create_stack(&self, name: &str, external_id: &str) -> Result<Stack> {
        let body = json!({"name": name, "externalId": external_id});
        self.client
            .write("createStack", Method::POST, self.stacks.clone(), Some(body))
            .await?
            .json()
    }

    /// The balancers that hold this name in any stack, even if they are being removed.
    pub async fn balancers_named(&self, name: &str) -> Result<Vec<Balancer>> {
        let mut found = Vec::new();
        let keep = |balancer: Balancer| {
            if balancer.name.eq_ignore_ascii_case(name) && !balancer.is_removed() {
                found.push(balancer);
            }
        };
        let url = filtered(&self.balancers, PAGE_SIZE, Some(("name", name)));
        self.client.visit("findBalancer", url, keep).await.map(|()| found)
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

    pub async fn create_balancer(
        &self,
        name: &str,
        stack: &str,
        image: &str,
        ports: &[String],
    ) -> Result<Balancer> {
        let launch = json!({"imageUuid": format!("docker:{image}"), "ports": ports});
        let body = json!({"name": name, "stackId": stack, "lbConfig": {}, "launchConfig": launch});
        self.client
            .write("createBalancer", Method::POST, self.balancers.clone(), Some(body))
            .await?
            .json()
    }

    pub async fn update_balancer(
        &self,
        balancer: &Links,
        update: BalancerUpdate,
    ) -> Result<Balancer> {
        let url = self.client.rebase(balancer.own.as_deref())?;
        self.client.write("updateBalancer", Method::PUT, url, Some(update)).await?.json()
    }

    /// Replaces all of a balancer's links.
    pub async fn set_links(
        &self,
        balancer: &Actions,
        ids: impl Iterator<Item = &str>,
    ) -> Result<()> {
        let body = ServiceLinks {
            service_links: ids.map(|service_id| ServiceLink { service_id }).collect(),
        };
        self.act("setServiceLinks", balancer.set_links.as_deref(), body).await
    }

    /// The external services of every stack, with those that are being removed.
    pub async fn externals(&self) -> Result<Vec<External>> {
        let url = filtered(&self.externals, PAGE_SIZE, None);
        let mut externals: Vec<External> = self.client.list("listExternalServices", url).await?;
        externals.retain(|external| !external.is_removed());
        Ok(externals)
    }

    pub async fn create_external(
        &self,
        name: &str,
        stack: &str,
        address: IpAddr,
        description: &str,
    ) -> Result<()> {
        let body = json!({"name": name, "stackId": stack, "externalIpAddresses": [address], "description": description});
        self.client
            .write("createExternalService", Method::POST, self.externals.clone(), Some(body))
            .await
            .map(drop)
    }

    pub async fn readdress_external(
        &self,
        external: &Links,
        address: IpAddr,
        description: &str,
    ) -> Result<()> {
        let body = json!({"externalIpAddresses": [address], "description": description});
        let url = self.client.rebase(external.own.as_deref())?;
        self.client.write("updateExternalService", Method::PUT, url, Some(body)).await.map(drop)
    }

    /// The services of any kind that link an external one.
    pub async fn visit_consumers(
        &self,
        external: &Links,
        take: impl FnMut(Balancer),
    ) -> Result<()> {
        self.client
            .visit("listConsumers", self.client.rebase(external.consumers.as_deref())?, take)
            .await
    }

    pub async fn activate(&self, service: &Actions) -> Result<()> {
        self.act("activateService", service.activate.as_deref(), json!({})).await
    }

    /// Starts removing a service of either kind. One that is already on its way out is a success.
    pub async fn delete(&self, service: &Links) -> Result<()> {
        let url = self.client.rebase(service.own.as_deref())?;
        match self.client.write("deleteService", Method::DELETE, url.clone(), None::<Value>).await {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                let left = self.client.get::<External>("getService", url).await?;
                if left.is_some_and(|service| service.is_live()) { Err(error) } else { Ok(()) }
            }
            outcome => outcome.map(drop),
        }
    }

    async fn act(
        &self,
        operation: &'static str,
        link: Option<&str>,
        body: impl Serialize,
    ) -> Result<()> {
        let link = link.ok_or_else(|| {
            Error::conflict(format!("{operation}: Cattle does not offer it in this state"))
        })?;
        self.client
            .write(operation, Method::POST, self.client.rebase(Some(link))?, Some(body))
            .await
            .map(drop)
    }
}
