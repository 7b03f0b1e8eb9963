//! The Harvester cluster, as far as a cloud provider's role reaches: one namespace, and no `patch`.

mod balancer;
mod machine;

use std::collections::HashMap;
use std::sync::Arc;

pub use balancer::Balancer;
use ccm_core::{
    Error, ErrorKind, Kube, Meta, Object, Resource, Result, Selection, Store, paginate,
    path_segment,
};
pub use machine::{Nic, Vm, Vmi};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

const GUEST_AGENT: Resource = Resource::new(
    "subresources.kubevirt.io",
    "v1",
    "VirtualMachineInstance",
    "virtualmachineinstances",
);

const PAGE_SIZE: usize = 250;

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
        let selection = || Selection::namespace(kube.namespace());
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

    /// Adds to the cache the load balancers with this label that it lacks.
    pub async fn refresh_balancers(&self, label: &str, value: &str) -> Result<()> {
        let listed = self.list::<Balancer>(&format!("{label}={value}")).await;
        let listed = listed.map_err(|it| self.explain(it.context("listing load balancers")))?;
        for (_, name) in &listed {
            if self.cached(&self.balancers, name).is_none() {
                self.fetch(&self.balancers, name).await?;
            }
        }
        Ok(())
    }

    /// Whether Harvester lists a VM now. The watch would not show that its listings have gone empty.
    pub async fn lists_any_vm(&self) -> Result<bool> {
        let path = format!("{}?limit=1", Vm::RESOURCE.path(self.namespace(), ""));
        let page = self.read::<Page>(&path).await;
        Ok(!page.map_err(|error| self.explain(error.context("listing VMs")))?.items.is_empty())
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

    /// The smallest read of the load balancers' API.
    pub async fn probe_balancers(&self) -> Result<()> {
        let path = format!("{}?limit=1", Balancer::RESOURCE.path(self.namespace(), ""));
        let result = self.read(&path).await.map(|IgnoredAny| ());
        result.map_err(|error| self.explain(error.context("listing load balancers")))
    }

    /// Whether `error` came of a Harvester that has no load balancer API. A proxy can respond with
    /// 404 too, so the proof is a list of APIs that has KubeVirt's and not that one.
    pub async fn lacks_balancer_api(&self, error: &Error) -> bool {
        #[derive(Deserialize)]
        struct Groups {
            groups: Vec<Group>,
        }
        #[derive(Deserialize)]
        struct Group {
            versions: Vec<Version>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Version {
            group_version: String,
        }

        if !matches!(error.status(), Some(403 | 404)) {
            return false;
        }
        let Ok(Groups { groups }) = self.read("/apis").await else { return false };
        let serves = |resource: Resource| {
            let (path, mut served) =
                (resource.path("", ""), groups.iter().flat_map(|it| &it.versions));
            served.any(|it| path.starts_with(&format!("/apis/{}/", it.group_version)))
        };
        serves(Vm::RESOURCE) && !serves(Balancer::RESOURCE)
    }

    async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.kube.get(path).await?.ok_or_else(|| Error::from_status(404, "not found"))
    }

    /// What the guest agent inside a running VM calls the machine.
    pub async fn fetch_hostname(&self, vm: &str) -> Result<String> {
        #[derive(Deserialize)]
        struct GuestOsInfo {
            #[serde(default)]
            hostname: String,
        }

        let path = format!("{}/guestosinfo", GUEST_AGENT.path(self.namespace(), vm));
        let info = self.kube.get::<GuestOsInfo>(&path).await?;
        let hostname = info.map(|info| info.hostname).filter(|hostname| !hostname.is_empty());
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
