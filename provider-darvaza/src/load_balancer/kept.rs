//! Kept addresses. No Service may be left to record one, so they are in a ConfigMap, under the key
//! `namespace.name`. Clusters hold it, so its form never changes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ccm_core::serde_json::{self, json};
use ccm_core::{
    AddressMark, Error, Kube, Meta, Object, Patch, Permission, Resource, Result, Selection, Store,
};
use serde::{Deserialize, Serialize};

const NAMESPACE: &str = "kube-system";
const NAME: &str = "ccm-darvaza-addresses";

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
            let ((namespace, name), stored) =
                (key.split_once('.')?, serde_json::from_str::<Stored>(value).ok()?);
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

/// One write, so that a renamed address is never without a record.
#[derive(Clone, Debug, Default)]
pub(crate) struct Update {
    pub(super) remove: Option<Record>,
    pub(super) put: Option<Record>,
}

impl Update {
    pub(super) async fn apply(&self, store: &Store<ConfigMap>) -> Result<()> {
        let key = |record: &Record| record.mark.key().replace('/', ".");
        let value = |it: &Record| {
            json!(Stored { addresses: it.addresses.clone(), service: it.mark.service.clone() })
                .to_string()
        };
        let removed = self.remove.iter().map(|record| (key(record), None));
        let data = BTreeMap::from_iter(
            removed.chain(self.put.iter().map(|it| (key(it), Some(value(it))))),
        );
        let written = match store.get(&format!("{NAMESPACE}/{NAME}")) {
            _ if data.is_empty() => return Ok(()),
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
