//! What the cloud holds for no Service, and how `cleanup` gets rid of it.

use serde::Serialize;

use super::address::{ADDRESS_NAME, AddressMark};
use crate::{Route, Service, excerpt};

/// A cloud resource whose Service is gone, or a named address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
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
    #[serde(skip)]
    pub(crate) owner: Box<Service>,
    /// The address and its mark, if it is a named one.
    #[serde(skip)]
    pub(crate) named: Option<Box<(String, AddressMark)>>,
    #[serde(skip)]
    pub(crate) route: Option<Box<Route>>,
}

impl Orphan {
    /// One that is this cluster's beyond doubt.
    pub fn certain(resource: impl Into<String>) -> Self {
        let (resource, owner) = (resource.into(), Box::default());
        Self {
            resource,
            doubt: None,
            cluster_id: None,
            name: None,
            owner,
            named: None,
            route: None,
        }
    }

    /// One that carries a cluster ID. It is reported only if that is this cluster's.
    pub fn marked(resource: impl Into<String>, cluster_id: impl Into<String>) -> Self {
        Self { cluster_id: Some(cluster_id.into()), ..Self::certain(resource) }
    }

    /// One that only looks like ours.
    pub fn uncertain(resource: impl Into<String>, doubt: impl Into<String>) -> Self {
        Self { doubt: Some(doubt.into()), ..Self::certain(resource) }
    }

    /// A named address, in use or not. The framework works out which, and `cleanup` releases it by
    /// planning the deletion of a Service that names it.
    pub fn named_address(address: &str, mark: AddressMark) -> Self {
        let (address, mut owner) = (excerpt(address), Service::default());
        owner.metadata.uid = crate::random_uuid().to_string();
        (owner.metadata.namespace, owner.metadata.name) =
            (mark.namespace.clone(), mark.service.clone());
        owner.metadata.annotations.insert(ADDRESS_NAME.name().to_owned(), mark.name.clone());
        let orphan =
            Self::marked(format!("address {address}, named {}", mark.key()), &mark.cluster_id);
        Self { named: Some(Box::new((address, mark.clone()))), ..orphan.left_by(mark.key(), owner) }
    }

    /// Lets `cleanup` delete it under `name`, by planning the deletion of `owner`. That needs just
    /// what [`plan_delete`](crate::LoadBalancers::plan_delete) finds it by, such as a UID, and the
    /// namespace and name if they are known. Orphans with one name go together.
    #[must_use]
    pub fn left_by(self, name: impl Into<String>, mut owner: Service) -> Self {
        owner.metadata.deletion_timestamp = Some(String::new());
        Self { name: Some(excerpt(&name.into())), owner: Box::new(owner), ..self }
    }

    pub(crate) fn route(route: Route, doubt: Option<&str>) -> Self {
        let hop = route.next_hop.map_or_else(|| route.node.clone(), |hop| hop.to_string());
        let orphan = Self::certain(excerpt(&format!("route for {} to {hop}", route.destination)));
        Self {
            doubt: doubt.map(str::to_owned),
            name: Some(excerpt(&route.name)),
            route: Some(Box::new(route)),
            ..orphan
        }
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.named.as_ref().is_some_and(|named| named.1.is_kept())
    }

    /// The first of these Services that names this address, or has it.
    pub(crate) fn user<'a>(&self, services: &'a [std::sync::Arc<Service>]) -> Option<&'a Service> {
        let (address, mark) = self.named.as_deref()?;
        let (key, addresses) = (mark.key(), address.split(','));
        let has_it = |ip: &str| addresses.clone().any(|address| address == ip);
        let uses = |service: &&Service| {
            super::address::named_by(service).contains(&key)
                || service.ingress().iter().filter_map(|it| it.ip.as_deref()).any(has_it)
        };
        services.iter().map(|service| &**service).find(uses)
    }
}
