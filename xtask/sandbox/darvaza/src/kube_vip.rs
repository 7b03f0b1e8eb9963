//! kube-vip v1.2.3 with an election for each Service, and with no right to create a Lease. It has the
//! real one's faults, which `cargo xtask traffic` shows. No packet is involved here.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use sandbox::objects::{ingress, items, name, text, uid};
use sandbox::{ControlPlane, SERVICES};
use serde_json::{Value, json};

use crate::KUBE_VIP_ADDRESSES;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";

/// It acts only when it is [stepped](Self::step), and only in the namespace `default`.
#[derive(Default)]
pub struct KubeVip {
    /// Each Service by its name, as it was at the last event that kube-vip did not skip.
    watched: BTreeMap<String, Value>,
    /// The names of each Service's EndpointSlices.
    slices: BTreeMap<String, BTreeSet<String>>,
    /// The Services that lost a slice, and their version then. They are dropped until the next.
    dropped: BTreeMap<String, Value>,
    /// The Services that it saw with an address, by UID. Only a change of address erases one.
    pub remembered: BTreeMap<String, String>,
    /// The Nodes that have bound each Service's address, and the settings with which they did.
    held: BTreeMap<String, (Value, BTreeSet<String>)>,
    /// The Nodes that hold each address.
    pub bound: BTreeMap<String, BTreeSet<String>>,
    /// The Services for whose address it waits, while it handles no other's events.
    pub waits_for: BTreeSet<String>,
}

impl KubeVip {
    /// Acts once on the cluster as it is now.
    pub async fn step(&mut self, cluster: &ControlPlane) -> Result<()> {
        self.read_events(cluster.list(SERVICES).await?);
        let (slices, mut holders) = (cluster.list(SLICES).await?, BTreeMap::new());
        self.bound.clear();
        self.held
            .retain(|key, (then, _)| self.watched.get(key).is_some_and(|it| settings(it) == *then));
        for (key, service) in &self.watched {
            let is_own =
                |it: &&Value| it["metadata"]["labels"]["kubernetes.io/service-name"] == **key;
            let slices = Vec::from_iter(slices.iter().filter(is_own));
            let (names, version) = (
                slices.iter().map(|it| name(it).to_owned()),
                &service["metadata"]["resourceVersion"],
            );
            let before = self.slices.insert(key.clone(), names.collect()).unwrap_or_default();
            if !before.is_subset(&self.slices[key]) {
                self.dropped.insert(key.clone(), version.clone());
            }
            let mut endpoints = slices.iter().flat_map(|it| items(&it["endpoints"]));
            let Some(pod) = endpoints.next().filter(|_| self.dropped.get(key) != Some(version))
            else {
                continue;
            };
            let lease = match annotation(service, "kube-vip.io/leaseName") {
                Some(lease) => lease.trim_start_matches("default/").to_owned(),
                None => format!("kubevip-{key}"),
            };
            let node = holders.entry(lease.clone()).or_insert(text(&pod["nodeName"]));
            let last = cluster.find(&format!("{LEASES}/{lease}")).await?.unwrap_or_default();
            let transitions = last["spec"]["leaseTransitions"].as_u64().unwrap_or_default()
                + u64::from(last["spec"]["holderIdentity"] != **node);
            let now = json!({"holderIdentity": node, "leaseDurationSeconds": 3, "leaseTransitions": transitions});
            // A write that changes nothing would be no renewal.
            let renewal = json!({"metadata": {"annotations": {"renewal": sandbox::uuid().to_string()}}, "spec": now});
            if cluster.patch(&format!("{LEASES}/{lease}"), &renewal).await.is_ok() {
                let address = address_of(service).unwrap_or_default();
                let fresh = (settings(service), BTreeSet::new());
                let (_, nodes) = self.held.entry(key.clone()).or_insert(fresh);
                // A Node that loses the Lease keeps an address at which it knows another Service.
                if self.remembered.values().filter(|it| *it == address).count() == 1 {
                    nodes.clear();
                }
                nodes.insert((*node).to_owned());
                self.bound.entry(address.to_owned()).or_default().extend(nodes.clone());
                let status = json!({
                    "metadata": {"annotations": {"kube-vip.io/vipHost": node}},
                    "status": {"loadBalancer": {"ingress": [{"ip": address}]}},
                });
                // The API server refuses this for a Service that has changed its type.
                cluster.patch(&format!("{SERVICES}/{key}/status"), &status).await.ok();
            }
        }
        Ok(())
    }

    /// A Service that changes its type, or is to be ignored, stays as it was last seen.
    fn read_events(&mut self, services: Vec<Value>) {
        self.watched.retain(|key, _| services.iter().any(|it| name(it) == key));
        self.waits_for
            .retain(|key| services.iter().any(|it| name(it) == key && address_of(it).is_none()));
        for service in services {
            let is_skipped = service["spec"]["type"] != "LoadBalancer"
                || annotation(&service, "kube-vip.io/ignore") == Some("true");
            if let Some(address) = address_of(&service).filter(|_| !is_skipped) {
                self.remembered.insert(uid(&service).to_owned(), address.to_owned());
            }
            match address_of(&service).filter(|_| !is_skipped).map(str::is_empty) {
                None if !is_skipped => drop(self.waits_for.insert(name(&service).to_owned())),
                Some(false) => drop(self.watched.insert(name(&service).to_owned(), service)),
                _ => {}
            }
        }
    }
}

/// When one of these changes, every Node lets the Service's address go and starts afresh.
fn settings(service: &Value) -> Value {
    let annotations =
        ["kube-vip.io/leaseName", "kube-vip.io/ddns"].map(|it| annotation(service, it));
    json!([address_of(service), service["spec"]["externalTrafficPolicy"], annotations])
}

fn annotation<'a>(service: &'a Value, key: &str) -> Option<&'a str> {
    service["metadata"]["annotations"][key].as_str()
}

/// It asks nobody whether the Service may have that address.
fn address_of(service: &Value) -> Option<&str> {
    let asked = service["spec"]["loadBalancerIP"].as_str();
    annotation(service, KUBE_VIP_ADDRESSES).or(asked).or(ingress(service).first().copied())
}
