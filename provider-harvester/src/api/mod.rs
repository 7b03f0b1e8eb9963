//! The Harvester cluster, as far as a cloud provider's role reaches: one namespace, and no `patch`.

mod balancer;
mod machine;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

pub use balancer::Balancer;
use ccm_core::{
    Error, ErrorKind, Kube, Meta, Object, Resource, Result, Selection, Store, paginate,
    path_segment,
};
pub use machine::{Nic, Vm, Vmi};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

const GUEST_AGENT: Resource = Resource::new(
    "subresources.kubevirt.io",
    "v1",
    "VirtualMachineInstance",
    "virtualmachineinstances",
);

pub const BALANCER_API: &str = "loadbalancer.harvesterhci.io/v1beta1";

const PAGE_SIZE: usize = 250;
/// A VM that a listing left out would otherwise keep its Node tainted until we restart.
const LISTING_PERIOD: Duration = Duration::from_secs(600);

#[derive(Deserialize)]
struct Page {
    metadata: Position,
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Position {
    #[serde(default, rename = "continue")]
    next: String,
}

#[derive(Deserialize)]
struct Item {
    metadata: Meta,
}

/// Clones share the client and the watch caches.
#[derive(Clone)]
pub struct Host {
    kube: Kube,
    pub vms: Store<Vm>,
    pub vmis: Store<Vmi>,
    pub balancers: Store<Balancer>,
}

impl Host {
    pub fn new(kube: Kube) -> Self {
        let selection = || Selection::namespace(kube.namespace()).listed_every(LISTING_PERIOD);
        let (vms, vmis) = (Store::new(&kube, selection()), Store::new(&kube, selection()));
        Self { vms, vmis, balancers: Store::new(&kube, selection()), kube }
    }

    pub fn namespace(&self) -> &str {
        self.kube.namespace()
    }

    /// Waits until `store` can be read.
    pub async fn synced<K: Object>(&self, store: &Store<K>) -> Result<()> {
        store.synced().await.map_err(|error| self.explain(error))
    }

    /// The object of this name, as the watch last saw it.
    pub fn cached<K: Object>(&self, store: &Store<K>, name: &str) -> Option<Arc<K>> {
        store.get(&format!("{}/{name}", self.namespace()))
    }

    /// The object of this name, as Harvester has it now.
    pub async fn fetch<K: Object>(&self, store: &Store<K>, name: &str) -> Result<Option<Arc<K>>> {
        store
            .fetch(self.namespace(), name)
            .await
            .map_err(|error| self.explain(error.context(format!("reading {name}"))))
    }

    /// Every VM's name by its UID, as Harvester has them now.
    pub async fn fetch_vm_names(&self) -> Result<HashMap<String, String>> {
        let names = self.list::<Vm>("").await;
        Ok(names.map_err(|error| self.explain(error.context("listing VMs")))?.into_iter().collect())
    }

    /// Adds to the cache the load balancers that match the label selector and that it lacks.
    pub async fn refresh_balancers(&self, selector: &str) -> Result<()> {
        let listed = self.list::<Balancer>(selector).await;
        let listed = listed.map_err(|it| self.explain(it.context("listing load balancers")))?;
        for (_, name) in &listed {
            if self.cached(&self.balancers, name).is_none() {
                self.fetch(&self.balancers, name).await?;
            }
        }
        Ok(())
    }

    /// Whether Harvester lists any of these `things` now. A watch would not show that its listings
    /// have gone empty.
    pub async fn lists_any<K: Object>(&self, things: &str) -> Result<bool> {
        let path = format!("{}?limit=1", K::RESOURCE.path(self.namespace(), ""));
        let page = self.read::<Page>(&path).await;
        let page = page.map_err(|it| self.explain(it.context(format_args!("listing {things}"))))?;
        Ok(!page.items.is_empty())
    }

    /// The UID and name of each object that the label selector matches.
    async fn list<K: Object>(&self, selector: &str) -> Result<Vec<(String, String)>> {
        let (collection, selector) =
            (K::RESOURCE.path(self.namespace(), ""), path_segment(selector));
        let fetch = |position: String| {
            let path = format!(
                "{collection}?labelSelector={selector}&limit={PAGE_SIZE}&continue={}",
                path_segment(&position)
            );
            async move {
                let page: Page = self.read(&path).await?;
                let names = page.items.into_iter().map(|it| (it.metadata.uid, it.metadata.name));
                Ok((names.collect(), Some(page.metadata.next).filter(|next| !next.is_empty())))
            }
        };
        paginate(String::new(), fetch).await
    }

    /// The result of a read of load balancers, or `None` if Harvester has no API for them. A proxy
    /// can respond with 404 too, so the proof is a list of APIs that has KubeVirt's and not that one.
    pub async fn if_served<T>(&self, result: Result<T>) -> Result<Option<T>> {
        let lacks_api = |apis: Value| {
            let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
            let versions = items(&apis["groups"]).into_iter().flat_map(|it| items(&it["versions"]));
            let served = Vec::from_iter(versions.map(|mut it| it["groupVersion"].take()));
            served.contains(&"kubevirt.io/v1".into()) && !served.contains(&BALANCER_API.into())
        };
        let is_missing = result.as_ref().is_err_and(|it| matches!(it.status(), Some(403 | 404)));
        match is_missing && self.read("/apis").await.is_ok_and(lacks_api) {
            true => Ok(None),
            false => result.map(Some),
        }
    }

    async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.kube.get(path).await?.ok_or_else(|| Error::from_status(404, "not found"))
    }

    /// What the guest agent inside a running VM calls the machine.
    pub async fn fetch_hostname(&self, vm: &str) -> Result<String> {
        let path = format!("{}/guestosinfo", GUEST_AGENT.path(self.namespace(), vm));
        let info: Value = self.kube.get(&path).await?.unwrap_or_default();
        let hostname = info["hostname"].as_str().filter(|it| !it.is_empty()).map(str::to_owned);
        hostname.ok_or_else(|| Error::transient("the guest agent gave no hostname"))
    }

    /// Says which side refused, and what to do about it.
    pub fn explain(&self, error: Error) -> Error {
        let error = error.context(format!("Harvester at {}", self.kube.server()));
        match error.status() {
            Some(403) => error.remedy(format!(
                "check that {} in the cloud-config's context is the VMs' namespace, and that \
                 its user has the role harvesterhci.io:cloudprovider there",
                self.namespace()
            )),
            Some(404) => error.remedy("check that the cloud-config is for Harvester"),
            // Harvester's webhook refuses with 500, although trying again will not help.
            Some(500) if error.to_string().contains("denied the request") => {
                error.with_kind(ErrorKind::Invalid)
            }
            _ => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use axum::extract::Query;
    use axum::{Json, Router};
    use ccm_core::testing::Harness;
    use sandbox::{Operation, Scratch, Traffic};
    use serde_json::json;

    use super::*;

    /// Lists from a server with one VM on each page, whose `last` page has no successor.
    async fn list_pages(last: usize) -> anyhow::Result<HashMap<String, String>> {
        let page = async move |Query(query): Query<HashMap<String, String>>| {
            let number = query["continue"].trim_end_matches("&+=").parse().unwrap_or(1);
            let next = if number == last { String::new() } else { format!("{}&+=", number + 1) };
            let vm =
                json!({"metadata": {"name": format!("vm-{number}"), "uid": number.to_string()}});
            Json(json!({"metadata": {"continue": next}, "items": [vm]}))
        };
        let routes = Router::new().fallback(page);
        let server = Traffic::default().serve_tls(routes, |_, _| Operation::list("list")).await?;
        let (dir, ca) = (Scratch::new()?, server.ca_pem().unwrap());
        let config =
            dir.write("config", sandbox::kubeconfig(&server.url(), ca, "token", "tenant"))?;
        let flags = [format!("--cloud-config={}", config.display())];
        let harness = Harness::connect(&crate::Harvester, &flags, &[]).await?;
        Ok(Host::new(harness.setup().kube_from_cloud_config().await?).fetch_vm_names().await?)
    }

    #[tokio::test]
    async fn a_listing_follows_its_pages_up_to_the_limit() {
        let names = list_pages(3).await.unwrap();
        assert_eq!((names.len(), &*names["3"]), (3, "vm-3"));
        let error = list_pages(usize::MAX).await.unwrap_err().to_string();
        assert!(error.contains("limit of 1000 pages"), "{error}");
    }
}
