//! Kept addresses. No Service may be left to record one, so they are in a ConfigMap, under the key
//! `namespace.name`. Clusters hold it, so its form never changes.
//!
//! A 403 does not tell a role that never could keep an address from one that has lost the right. So
//! before the first record is written, the Service `default/kubernetes`, which every role reads, gets
//! an annotation that says that there are records.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use ccm_core::serde_json::{self, json};
use ccm_core::{
    AddressMark, Cluster, Error, Kube, Locked, Meta, Object, Patch, Permission, Resource, Result,
    Selection, Store,
};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use crate::pool::family_of;

const NAMESPACE: &str = "kube-system";
const NAME: &str = "ccm-darvaza-addresses";

const ANCHOR: &str = "default/kubernetes";
const HAS_RECORDS: &str = "ccm.k8s.rs/kept-addresses";
/// A ConfigMap holds 1 MiB. This leaves room for the records that are being written.
const MOST_BYTES: usize = 1000 * 1024;

const LOSS: &str = "no address can be kept";
pub(crate) const PERMISSIONS: &[Permission] = &[
    Permission::new(&["list", "watch", "patch"], "", "configmaps")
        .on(NAMESPACE, NAME)
        .optional(LOSS),
    Permission::new(&["create"], "", "configmaps").on(NAMESPACE, "").optional(LOSS),
];

#[derive(Debug, Deserialize)]
pub(super) struct ConfigMap {
    metadata: Meta,
    #[serde(default)]
    data: BTreeMap<String, String>,
}

impl Object for ConfigMap {
    const RESOURCE: Resource = Resource::new("", "v1", "ConfigMap", "configmaps");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

#[derive(Deserialize, Serialize)]
struct Stored {
    addresses: Vec<IpAddr>,
    service: String,
}

impl Stored {
    /// A record that a hand has damaged still keeps every address that can be made out in it.
    fn salvage(name: &str, text: &str) -> Option<Self> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '.' && c != ':');
        let addresses: Vec<IpAddr> = words.filter_map(|word| word.parse().ok()).collect();
        (!addresses.is_empty()).then(|| Self { addresses, service: name.to_owned() })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub(super) addresses: Vec<IpAddr>,
    pub(super) mark: AddressMark,
}

impl Record {
    /// Puts in these addresses. A Service with one family leaves the other address as it is.
    pub(super) fn with(mut self, addresses: &[IpAddr]) -> Self {
        self.addresses.retain(|old| addresses.iter().all(|new| family_of(new) != family_of(old)));
        self.addresses.extend(addresses);
        self.addresses.sort();
        self
    }

    fn key(&self) -> String {
        self.mark.key().replace('/', ".")
    }
}

/// The records of one version of the ConfigMap.
#[derive(Default)]
pub(super) struct Kept {
    pub(super) map: Option<Arc<ConfigMap>>,
    bytes: usize,
    pub(super) by_key: BTreeMap<String, Record>,
    pub(super) keys_by_address: BTreeMap<IpAddr, String>,
}

impl Kept {
    /// The cluster's ID is not stored, so that the ConfigMap can be restored into a new cluster.
    pub(super) fn read(map: Arc<ConfigMap>, cluster_id: &str) -> Self {
        let read = |key: &str, value: &str| {
            let (namespace, name) = key.split_once('.')?;
            let stored =
                serde_json::from_str(value).ok().or_else(|| Stored::salvage(name, value))?;
            let mark = AddressMark::from_values(
                [cluster_id, namespace, name, &stored.service, "asked"].map(Some),
            )?;
            Some(Record { addresses: stored.addresses, mark })
        };
        let mut kept = Self { map: Some(map.clone()), ..Self::default() };
        for (key, value) in &map.data {
            // The API server stores each key once more, among the managed fields.
            kept.bytes += 2 * key.len() + value.len();
            let Some(record) = read(key, value) else {
                tracing::warn!(
                    "key {key} of the ConfigMap {NAME} cannot be read, so it keeps no address"
                );
                continue;
            };
            kept.keys_by_address
                .extend(record.addresses.iter().map(|address| (*address, record.mark.key())));
            kept.by_key.insert(record.mark.key(), record);
        }
        kept
    }

    pub(super) fn at(&self, address: IpAddr) -> Option<&Record> {
        self.by_key.get(self.keys_by_address.get(&address)?)
    }

    pub(super) fn check_room(&self) -> Result<()> {
        match self.bytes < MOST_BYTES {
            true => Ok(()),
            false => Err(Error::invalid(format!("the ConfigMap {NAMESPACE}/{NAME} is full"))
                .remedy("release kept addresses with cleanup")),
        }
    }
}

/// Changes that are sent in one write. `None` removes a key.
#[derive(Default)]
struct Batch {
    data: Mutex<BTreeMap<String, Option<String>>>,
    result: OnceCell<Result<()>>,
}

/// The ConfigMap, and its one writer. Patches that overlap would make the API server redo each many
/// times, so the changes that arrive during one write go together in the next.
pub(super) struct Records {
    pub(super) store: Store<ConfigMap>,
    next: Mutex<Arc<Batch>>,
    writer: tokio::sync::Mutex<()>,
}

impl Records {
    pub(super) fn new(kube: &Kube) -> Self {
        let store = Store::new(kube, Selection::namespace(NAMESPACE).named(NAME).optional());
        Self { store, next: Mutex::default(), writer: tokio::sync::Mutex::default() }
    }

    /// Fails if the cluster has records that we may not read. The cluster's ID must have been read.
    pub(super) fn check_readable(&self, cluster: &Cluster) -> Result<()> {
        match self.store.is_forbidden() && cluster.annotation(HAS_RECORDS).is_some() {
            true => Err(forbidden().remedy(format_args!(
                "grant the chart's rights on it or, to give up every kept address, remove the annotation \
                 {HAS_RECORDS} from Service {ANCHOR}"
            ))),
            false => Ok(()),
        }
    }

    pub(super) fn check_permitted(&self) -> Result<()> {
        match self.store.is_forbidden() {
            true => Err(forbidden().remedy("grant the chart's rights on it, or keep no address")),
            false => Ok(()),
        }
    }

    /// If the ConfigMap is gone, it is made again with the records of `last`.
    pub(super) async fn write(
        &self,
        cluster: &Cluster,
        last: Option<&ConfigMap>,
        remove: Option<Record>,
        put: Option<Record>,
    ) -> Result<()> {
        let text = |it: Record| json!(Stored { addresses: it.addresses, service: it.mark.service });
        let put = put.map(|it| (it.key(), Some(text(it).to_string())));
        let batch = {
            let next = self.next.locked();
            next.data.locked().extend(remove.map(|it| (it.key(), None)).into_iter().chain(put));
            next.clone()
        };
        let send = async || {
            let _turn = self.writer.lock().await;
            *self.next.locked() = Arc::default();
            let data = batch.data.locked().clone();
            self.send(cluster, last, data).await
        };
        let result = batch.result.get_or_init(send).await.clone();
        result.map_err(|it| it.context(format_args!("writing the ConfigMap {NAMESPACE}/{NAME}")))
    }

    async fn send(
        &self,
        cluster: &Cluster,
        last: Option<&ConfigMap>,
        mut data: BTreeMap<String, Option<String>>,
    ) -> Result<()> {
        let had_records = last.is_some_and(|map| !map.data.is_empty());
        if had_records || data.values().any(Option::is_some) {
            declare_records(cluster).await?;
        }
        if let Some(map) = self.store.get(&format!("{NAMESPACE}/{NAME}")) {
            if !data.is_empty() {
                self.store.patch(&map, Patch::Merge(json!({"data": data}))).await?;
            }
            return Ok(());
        }
        for (key, value) in last.iter().flat_map(|map| &map.data) {
            data.entry(key.clone()).or_insert_with(|| Some(value.clone()));
        }
        data.retain(|_, value| value.is_some());
        if had_records {
            tracing::warn!("the ConfigMap {NAMESPACE}/{NAME} was deleted, so it is being restored");
        } else if data.is_empty() {
            return Ok(());
        }
        let map = json!({"metadata": {"name": NAME}, "data": data});
        self.store.create(NAMESPACE, &map).await.map(drop)
    }
}

fn forbidden() -> Error {
    let problem = format!("the ConfigMap {NAMESPACE}/{NAME} of kept addresses may not be listed");
    Error::from_status(403, problem)
}

async fn declare_records(cluster: &Cluster) -> Result<()> {
    let services = cluster.services();
    let anchor = services.get(ANCHOR);
    let anchor = anchor.ok_or_else(|| Error::transient(format!("Service {ANCHOR} is missing")))?;
    if anchor.metadata.annotation(HAS_RECORDS).is_none() {
        let patch =
            json!({"metadata": {"annotations": {HAS_RECORDS: format!("{NAMESPACE}/{NAME}")}}});
        let written = services.patch_status(&anchor, Patch::Merge(patch)).await;
        written.map_err(|error| error.context(format_args!("annotating Service {ANCHOR}")))?;
    }
    Ok(())
}
