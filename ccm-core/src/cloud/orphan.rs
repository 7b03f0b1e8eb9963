//! An entry of the inventory: what the cloud holds for no Service.

use serde::Serialize;

use super::address::mark::AddressMark;
use super::routes::Route;
use crate::error::Error;
use crate::text::excerpt;

/// A cloud resource whose Service is gone, or a named address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Orphan {
    /// What and where it is, so that a person can find it.
    pub resource: String,
    /// Why it may be another cluster's, unless it is certainly ours.
    pub doubt: Option<String>,
    /// The cluster ID that it carries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_id: Option<String>,
    /// What the operator calls it in `cleanup NAME`, if it can be deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) name: Option<String>,
    /// What the provider finds it by, when it is asked to discard it.
    #[serde(skip)]
    pub id: String,
    /// The `namespace/name` of the Service that it was made for, as far as the cloud tells.
    #[serde(skip)]
    pub service: String,
    /// The address and its mark, if it is a named address.
    #[serde(skip)]
    pub named: Option<(String, AddressMark)>,
    #[serde(skip)]
    pub(crate) route: Option<Box<Route>>,
    #[serde(skip)]
    pub(crate) is_unlisted: bool,
}

impl Orphan {
    /// One that is this cluster's beyond doubt.
    pub fn certain(resource: impl Into<String>) -> Self {
        Self { resource: excerpt(&resource.into()), ..Self::default() }
    }

    /// One that carries a cluster ID. It is reported only if that is this cluster's.
    pub fn marked(resource: impl Into<String>, cluster_id: impl Into<String>) -> Self {
        Self { cluster_id: Some(cluster_id.into()), ..Self::certain(resource) }
    }

    /// One that only looks like ours.
    pub fn uncertain(resource: impl Into<String>, doubt: impl Into<String>) -> Self {
        Self { doubt: Some(doubt.into()), ..Self::certain(resource) }
    }

    /// Tells the operator that a kind of resource could not be listed. No metric counts it.
    pub fn unlisted(kind: &str, error: &Error) -> Self {
        Self { is_unlisted: true, ..Self::uncertain(kind, format!("cannot be listed: {error}")) }
    }

    /// A named address, in use or not. `address` is what [`Address::ip`](crate::Address::ip) says of it.
    pub fn named_address(address: &str, mark: AddressMark) -> Self {
        let (key, service) = (mark.key(), format!("{}/{}", mark.namespace, mark.service));
        let orphan = Self::marked(format!("address {address}, named {key}"), &mark.cluster_id);
        Self { named: Some((address.to_owned(), mark)), ..orphan.called(key).left_by(service) }
    }

    /// Lets `cleanup` discard it under this name, which is also its [`id`](Self::id). Orphans with
    /// one name go together.
    #[must_use]
    pub fn called(self, name: impl Into<String>) -> Self {
        let id = name.into();
        Self { name: Some(excerpt(&id)), id, ..self }
    }

    /// Gives the `namespace/name` of the Service that it was made for.
    #[must_use]
    pub fn left_by(self, service: impl Into<String>) -> Self {
        Self { service: service.into(), ..self }
    }

    pub(crate) fn route(route: Route, doubt: Option<&str>) -> Self {
        let hop = route.next_hop.map_or_else(|| route.node.clone(), |hop| hop.to_string());
        let orphan = Self::certain(format!("route for {} to {hop}", route.destination));
        let orphan = orphan.called(&route.name);
        Self { doubt: doubt.map(str::to_owned), route: Some(Box::new(route)), ..orphan }
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.named.as_ref().is_some_and(|(_, mark)| mark.is_kept())
    }
}
