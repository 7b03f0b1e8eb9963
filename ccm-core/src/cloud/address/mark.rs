//! The mark that makes an address a named one. Clouds hold it, so its form never changes.

use serde::{Deserialize, Serialize};

use crate::object::is_label_value;

/// What a named address says of itself. Each text is a valid label value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct AddressMark {
    /// The cluster that it belongs to.
    pub cluster_id: String,
    /// That cluster's name when the mark was written, or empty. It is only for people. It is not
    /// among the [`values`](Self::values), so store it beside them if there is room.
    #[serde(skip)]
    pub cluster_name: String,
    /// The namespace whose Services may use it.
    pub namespace: String,
    /// Its name there.
    pub name: String,
    /// The Service that asked to keep it, or else the first that used it.
    pub service: String,
    /// Whether it outlives its Services.
    pub keep: Keep,
}

/// Whether an address outlives its Services. Clouds hold these as text, which never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Keep {
    /// It goes with the last of them.
    No,
    /// A Service asked for that.
    Asked,
    /// It was not acquired for a Service, so no Service may release it.
    Always,
}

impl AddressMark {
    /// The labels that hold a mark, in the order of its [`values`](Self::values).
    pub const LABELS: [&'static str; 5] = [
        "ccm.k8s.rs/address-cluster-id",
        "ccm.k8s.rs/address-namespace",
        "ccm.k8s.rs/address-name",
        "ccm.k8s.rs/address-service",
        "ccm.k8s.rs/address-keep",
    ];

    /// The mark as text.
    pub fn values(&self) -> [&str; 5] {
        let keep = match self.keep {
            Keep::No => "no",
            Keep::Asked => "asked",
            Keep::Always => "always",
        };
        [&self.cluster_id, &self.namespace, &self.name, &self.service, keep]
    }

    /// Reads what [`values`](Self::values) gave; `None` if a part is missing.
    pub fn from_values(values: [Option<&str>; 5]) -> Option<Self> {
        let [cluster_id, namespace, name, service, keep] =
            values.map(|value| value.filter(|it| is_label_value(it)).map(str::to_owned));
        // A later release may know more reasons to keep an address.
        let keep = match keep?.as_str() {
            "no" => Keep::No,
            "asked" => Keep::Asked,
            _ => Keep::Always,
        };
        Some(Self {
            cluster_id: cluster_id?,
            cluster_name: String::new(),
            namespace: namespace?,
            name: name?,
            service: service?,
            keep,
        })
    }

    /// `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// For a step: `shop/web, kept`.
    pub fn describe(&self) -> String {
        format!("{}{}", self.key(), if self.is_kept() { ", kept" } else { "" })
    }

    /// Whether a Service's UID stands in for the name, so that no Service can ask for the address.
    pub fn is_nameless(&self) -> bool {
        is_uid(&self.name)
    }

    /// The `namespace/name` of its Service, unless a UID stands in for that.
    pub(crate) fn service_key(&self) -> Option<String> {
        (!is_uid(&self.service)).then(|| format!("{}/{}", self.namespace, self.service))
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.keep != Keep::No
    }
}

fn is_uid(text: &str) -> bool {
    text.parse::<uuid::fmt::Hyphenated>().is_ok()
}
