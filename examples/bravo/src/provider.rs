//! Bravo keeps a load balancer under any name that is PUT, and gives it an address.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ccm_core::reqwest::{Method, Url};
use ccm_core::tokio::time::Instant;
use ccm_core::{
    Cloud, Error, Flag, Http, Ingress, LoadBalancers, NewAddress, NodeAddress, Orphan, Outcome,
    Plan, Profile, Protocol, Provider, Request, Result, Service, ServiceHandle, Setup, Snapshot,
    Step, async_trait, path_segment,
};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

const URL: Flag = Flag::text("bravo-url", "", "URL of the Bravo API");

pub struct Bravo;

#[async_trait]
impl Provider for Bravo {
    fn profile(&self) -> Profile {
        Profile::new("bravo", "Bravo").with_flags(&[URL])
    }

    async fn connect(&self, setup: &Setup) -> Result<Cloud> {
        let url = setup.flags().text("bravo-url").to_owned();
        Url::parse(&url).map_err(|why| Error::invalid(format!("--bravo-url: {why}")))?;
        let api = Api { http: setup.http().build()?, url, listing: Snapshot::default() };
        Ok(Cloud::new().with_load_balancers(api))
    }
}

struct Api {
    http: Http,
    url: String,
    listing: Snapshot<BTreeMap<String, Balancer>>,
}

#[derive(Deserialize)]
struct Balancer {
    address: String,
    #[serde(flatten)]
    spec: Spec,
}

#[derive(Deserialize, Serialize)]
pub struct Spec {
    cluster: String,
    /// From each port to its node port.
    ports: BTreeSet<(u16, u16)>,
    backends: BTreeSet<String>,
}

impl Api {
    async fn call<T: DeserializeOwned>(
        &self,
        operation: &'static str,
        method: Method,
        name: &str,
        spec: Option<Spec>,
    ) -> Result<T> {
        let request = self
            .http
            .request(method.clone(), format!("{}/balancers/{}", self.url, path_segment(name)));
        let request = spec.iter().fold(request, |request, spec| request.json(spec));
        let call = if method == Method::GET { Http::read } else { Http::write };
        let response = call(&self.http, operation, request).send().await?;
        if response.is_success() {
            response.json()
        } else {
            Err(Error::from_status(response.status, operation))
        }
    }

    /// Callers share a listing, so a restart costs one call however many Services there are.
    async fn list(&self, since: Instant) -> Result<Arc<BTreeMap<String, Balancer>>> {
        self.listing.since(since, self.call("list", Method::GET, "", None)).await
    }
}

fn desired(request: &Request<'_>) -> Result<Spec> {
    let Request { service, members, cluster_id, .. } = *request;
    // A restriction that cannot be enforced must never become an open port.
    if !service.source_ranges()?.iter().all(|range| range.prefix_len() == 0) {
        return Err(Error::invalid("Bravo cannot enforce source ranges").remedy("remove them"));
    }
    if service.spec.ports.iter().any(|port| port.protocol != Protocol::Tcp) {
        return Err(Error::invalid("Bravo carries only TCP"));
    }
    let addresses =
        members.iter().filter_map(|node| node.status.addresses.iter().find_map(NodeAddress::ip));
    Ok(Spec {
        cluster: cluster_id.to_owned(),
        ports: service.spec.ports.iter().map(|port| (port.port, port.node_port)).collect(),
        backends: addresses.map(|address| address.to_string()).collect(),
    })
}

/// It does no I/O, so a table can test it.
fn plan(
    resource: &str,
    wanted: Spec,
    found: Option<&Balancer>,
    marks_existing: bool,
) -> Plan<Option<Spec>> {
    let Some(Balancer { address, spec }) = found else {
        let step = Step::create(resource, "create the load balancer");
        return Plan::new(Some(wanted), [step]).with_new_address(NewAddress::Missing);
    };
    let (mut steps, ingress) = (Vec::new(), vec![Ingress::ip(address)]);
    if spec.ports != wanted.ports {
        steps.push(Step::update(resource, format!("set the ports to {:?}", wanted.ports)));
    }
    if spec.backends != wanted.backends {
        steps.push(Step::update(resource, format!("set {} backends", wanted.backends.len())));
    }
    if marks_existing && spec.cluster != wanted.cluster {
        steps.push(Step::update(resource, "mark it with the cluster's ID"));
    }
    if steps.is_empty() {
        Plan::settled(Outcome::Ready(ingress))
    } else {
        Plan::new(Some(wanted), steps).serving_at(ingress)
    }
}

#[async_trait]
impl LoadBalancers for Api {
    /// What to store, or `None` to delete.
    type Change = Option<Spec>;

    async fn plan_ensure(&self, request: &Request<'_>) -> Result<Plan<Self::Change>> {
        let (name, wanted) = (request.service.default_load_balancer_name(), desired(request)?);
        let listing = self.list(request.since).await?;
        Ok(plan(
            &format!("load balancer {name}"),
            wanted,
            listing.get(&name),
            request.marks_existing,
        ))
    }

    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<Self::Change>> {
        let name = request.service.default_load_balancer_name();
        Ok(match self.list(request.since).await?.contains_key(&name) {
            true => Plan::new(
                None,
                [Step::delete(format!("load balancer {name}"), "delete the load balancer")],
            ),
            false => Plan::settled(Outcome::Removed),
        })
    }

    async fn apply(&self, handle: &mut ServiceHandle, change: Self::Change) -> Result<Outcome> {
        let name = handle.service().default_load_balancer_name();
        if change.is_none() {
            return self
                .call("delete", Method::DELETE, &name, None)
                .await
                .map(|IgnoredAny| Outcome::Removed);
        }
        let stored: Balancer = self.call("put", Method::PUT, &name, change).await?;
        Ok(Outcome::Ready(vec![Ingress::ip(stored.address)]))
    }

    async fn orphans(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        let live: BTreeSet<_> =
            services.iter().map(|service| service.default_load_balancer_name()).collect();
        let listing = self.list(Instant::now()).await?;
        let orphans = listing.iter().filter(|(name, _)| !live.contains(*name));
        Ok(orphans.map(|(name, found)| Orphan::marked(name, &found.spec.cluster)).collect())
    }

    async fn probe(&self) -> Option<Result<()>> {
        Some(self.list(Instant::now()).await.map(drop))
    }
}
