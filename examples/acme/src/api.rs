//! Acme's API. It keeps a load balancer under any name that is PUT, and gives it an address.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ccm_core::reqwest::{Method, Url};
use ccm_core::tokio::time::Instant;
use ccm_core::{Error, Http, Result, Snapshot, path_segment};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

const NO_BODY: Option<&()> = None;

#[derive(Clone)]
pub struct Api {
    http: Http,
    url: String,
    servers: Arc<Snapshot<Vec<Server>>>,
    balancers: Arc<Snapshot<BTreeMap<String, Balancer>>>,
}

#[derive(Deserialize)]
pub struct Server {
    pub name: String,
    pub ips: Vec<String>,
    pub state: String,
}

#[derive(Deserialize, Serialize)]
pub struct Hop {
    pub id: String,
    pub cidr: String,
    pub server: String,
    /// Empty if the route drops its traffic.
    pub ip: String,
}

#[derive(Clone, Deserialize)]
pub struct Balancer {
    pub address: String,
    #[serde(flatten)]
    pub spec: Spec,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Spec {
    pub cluster: String,
    /// Each port, with its node port.
    pub ports: BTreeSet<(u16, u16)>,
    pub backends: BTreeSet<String>,
}

impl Api {
    pub fn new(http: Http, url: &str) -> Result<Self> {
        Url::parse(url).map_err(|why| Error::invalid(format!("--acme-url: {why}")))?;
        Ok(Self { http, url: url.to_owned(), servers: Arc::default(), balancers: Arc::default() })
    }

    /// Callers share a listing, so a thousand Nodes do not cost a thousand calls.
    pub async fn servers(&self, since: Instant) -> Result<Arc<Vec<Server>>> {
        self.servers.since(since, self.call("list_servers", Method::GET, "servers", NO_BODY)).await
    }

    pub async fn balancers(&self, since: Instant) -> Result<Arc<BTreeMap<String, Balancer>>> {
        let listing = self.call("list_balancers", Method::GET, "balancers", NO_BODY);
        self.balancers.since(since, listing).await
    }

    pub async fn put_balancer(&self, name: &str, spec: &Spec) -> Result<Balancer> {
        let path = format!("balancers/{}", path_segment(name));
        self.call("put_balancer", Method::PUT, &path, Some(spec)).await
    }

    pub async fn delete_balancer(&self, name: &str) -> Result<()> {
        let path = format!("balancers/{}", path_segment(name));
        self.call("delete_balancer", Method::DELETE, &path, NO_BODY).await.map(|IgnoredAny| ())
    }

    pub async fn hops(&self) -> Result<Vec<Hop>> {
        self.call("list_routes", Method::GET, "routes", NO_BODY).await
    }

    pub async fn create_hop(&self, hop: &Hop) -> Result<()> {
        self.call("create_route", Method::POST, "routes", Some(hop)).await.map(|IgnoredAny| ())
    }

    pub async fn delete_hop(&self, id: &str) -> Result<()> {
        let path = format!("routes/{}", path_segment(id));
        self.call("delete_route", Method::DELETE, &path, NO_BODY).await.map(|IgnoredAny| ())
    }

    async fn call<T: DeserializeOwned>(
        &self,
        operation: &'static str,
        method: Method,
        path: &str,
        body: Option<&impl Serialize>,
    ) -> Result<T> {
        let request = self.http.request(method.clone(), format!("{}/{path}", self.url));
        let request = body.into_iter().fold(request, |request, body| request.json(body));
        let call = if method == Method::GET { Http::read } else { Http::write };
        let response = call(&self.http, operation, request).send().await?;
        match response.is_success() {
            true => response.json(),
            false => Err(Error::from_status(response.status, operation)),
        }
    }
}
