//! Kept addresses. No Service may be left to record one, so they are in a ConfigMap, under the key
//! `namespace.name`. Clusters hold it, so its form never changes.
//!
//! A 403 does not tell a role that never could keep an address from one that has lost the right. So
//! before the first record is written, the Service `default/kubernetes`, which every role reads, gets
//! an annotation that says that there are records.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use ccm_core::serde_json::{self, json};
use ccm_core::{
    AddressMark, Cluster, Error, Kube, Meta, Object, Patch, Permission, Resource, Result,
    Selection, Store,
};
use serde::{Deserialize, Serialize};

use super::Pools;

const NAMESPACE: &str = "kube-system";
const NAME: &str = "ccm-darvaza-addresses";

const ANCHOR: &str = "default/kubernetes";
const HAS_RECORDS: &str = "ccm.k8s.rs/kept-addresses";
const PERIOD: Duration = Duration::from_secs(5);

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

/// The records of one version of the ConfigMap.
#[derive(Default)]
pub(super) struct Kept {
    pub(super) by_key: BTreeMap<String, Record>,
    pub(super) keys_by_address: BTreeMap<IpAddr, String>,
}

impl Kept {
    /// The cluster's ID is not stored, so that the ConfigMap can be restored into a new cluster.
    pub(super) fn read(map: Option<&ConfigMap>, cluster_id: &str) -> Self {
        let read = |key: &str, value: &str| {
            let (namespace, name) = key.split_once('.')?;
            let stored =
                serde_json::from_str(value).ok().or_else(|| Stored::salvage(name, value))?;
            let mark = AddressMark::from_values(
                [cluster_id, namespace, name, &stored.service, "asked"].map(Some),
            )?;
            Some(Record { addresses: stored.addresses, mark })
        };
        let mut kept = Self::default();
        for (key, value) in map.iter().flat_map(|map| &map.data) {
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
}

pub(super) fn store(kube: &Kube) -> Store<ConfigMap> {
    Store::new(kube, Selection::namespace(NAMESPACE).named(NAME).optional())
}

/// Fails if the cluster has records that we may not read. The Services must be synced.
pub(super) fn check_readable(store: &Store<ConfigMap>, cluster: &Cluster) -> Result<()> {
    let anchor = cluster.services().get(ANCHOR);
    let has_records = anchor.is_some_and(|it| it.metadata.annotation(HAS_RECORDS).is_some());
    match store.is_forbidden() && has_records {
        true => Err(forbidden().remedy(format_args!(
            "grant the chart's rights on it or, to give up every kept address, remove the annotation \
             {HAS_RECORDS} from Service {ANCHOR}"
        ))),
        false => Ok(()),
    }
}

fn forbidden() -> Error {
    Error::from_status(
        403,
        format!("the ConfigMap {NAMESPACE}/{NAME} of kept addresses may not be listed"),
    )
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

/// Declares records that were restored or that an earlier release wrote, and declares them again
/// when the API server has made its Service anew. It never returns.
pub(crate) async fn keep_declared(Pools { cluster, allocator, .. }: Pools) {
    let store = allocator.store(&cluster);
    tokio::join!(store.ready(), cluster.services().ready());
    loop {
        if store.all().iter().any(|map| !map.data.is_empty())
            && let Err(error) = declare_records(&cluster).await
        {
            tracing::warn!("{error}");
        }
        tokio::time::sleep(PERIOD).await;
    }
}

/// One write, so that a renamed address is never without a record.
#[derive(Clone, Debug, Default)]
pub(crate) struct Update {
    pub(super) remove: Option<Record>,
    pub(super) put: Option<Record>,
}

impl Update {
    pub(super) async fn apply(&self, store: &Store<ConfigMap>, cluster: &Cluster) -> Result<()> {
        let key = |record: &Record| record.mark.key().replace('/', ".");
        let value = |it: &Record| {
            json!(Stored { addresses: it.addresses.clone(), service: it.mark.service.clone() })
                .to_string()
        };
        let removed = self.remove.iter().map(|record| (key(record), None));
        let data = BTreeMap::from_iter(
            removed.chain(self.put.iter().map(|it| (key(it), Some(value(it))))),
        );
        if data.is_empty() {
            return Ok(());
        } else if store.is_forbidden() {
            return Err(forbidden().remedy("grant the chart's rights on it, or keep no address"));
        } else if self.put.is_some() {
            declare_records(cluster).await?;
        }
        let written = match store.get(&format!("{NAMESPACE}/{NAME}")) {
            Some(map) => store.patch(&map, Patch::Merge(json!({"data": data}))).await,
            None => {
                store.create(NAMESPACE, &json!({"metadata": {"name": NAME}, "data": data})).await
            }
        };
        written.map(drop).map_err(|error: Error| {
            error
                .context(format_args!("writing the ConfigMap {NAMESPACE}/{NAME} of kept addresses"))
        })
    }
}
