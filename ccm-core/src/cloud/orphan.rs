//! An entry of the inventory: what the cloud holds for no Service.

use std::collections::BTreeMap;

use serde::Serialize;

use super::address::mark::AddressMark;
use super::routes::Route;
use crate::error::Error;
use crate::object::Service;
use crate::text::excerpt;

/// A cloud resource whose Service is gone, or a named address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[must_use]
pub struct Orphan {
    /// What and where it is, so that a person can find it.
    pub resource: String,
    /// Why it may be another cluster's, unless it is certainly ours.
    pub doubt: Option<String>,
    /// The cluster ID that it carries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_id: Option<String>,
    /// The name of that cluster, if the mark has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_name: Option<String>,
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
    /// The address that it is or, as far as the cloud tells, that it is on.
    #[serde(skip)]
    pub(crate) address: String,
    /// The other addresses that have the name of this one.
    #[serde(skip)]
    pub(crate) namesakes: Vec<String>,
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
        let is_nameless = mark.is_nameless() && !address.is_empty();
        let named =
            if is_nameless { "with no name".into() } else { format!("named {}", mark.key()) };
        let orphan = Self::marked(format!("address {address}, {named}"), &mark.cluster_id);
        let orphan = orphan.in_cluster(&mark.cluster_name).on(address).called(mark.key());
        Self {
            name: if is_nameless { Some(excerpt(address)) } else { orphan.name.clone() },
            service: mark.service_key().unwrap_or_default(),
            named: Some((address.to_owned(), mark)),
            ..orphan
        }
    }

    /// Lets `cleanup` discard it under this name, which is also its [`id`](Self::id). Orphans with
    /// one name go together.
    pub fn called(self, name: impl Into<String>) -> Self {
        let id = name.into();
        Self { name: Some(excerpt(&id)), id, ..self }
    }

    /// Gives the cluster's name that it carries beside the ID. An empty one counts as none.
    pub fn in_cluster(self, name: &str) -> Self {
        Self { cluster_name: (!name.is_empty()).then(|| excerpt(name)), ..self }
    }

    /// Gives the `namespace/name` of the Service that it was made for.
    pub fn left_by(self, service: impl Into<String>) -> Self {
        Self { service: service.into(), ..self }
    }

    /// Gives the address that it is on. `hand-over` deletes it before it gives that address away.
    pub fn on(self, address: impl Into<String>) -> Self {
        Self { address: address.into(), ..self }
    }

    pub(crate) fn route(route: Route, doubt: Option<&str>) -> Self {
        let hop = route.next_hop.map_or_else(|| route.node.clone(), |hop| hop.to_string());
        let orphan = Self::certain(format!("route for {} to {hop}", route.destination));
        let orphan = orphan.called(&route.name);
        Self { doubt: doubt.map(str::to_owned), route: Some(Box::new(route)), ..orphan }
    }

    /// A named address answers to its number too, or to either number if it has two IP families.
    pub(crate) fn is_called(&self, name: &str) -> bool {
        let is_its = |ip: &str| !ip.is_empty() && self.address.split(',').any(|own| own == ip);
        let is_address = self.named.is_some() && (self.id == name || name.split(',').any(is_its));
        self.name.as_deref() == Some(name) || is_address
    }

    /// Finds the addresses of one cluster that share a name. The operator calls those by number.
    pub(crate) fn tell_namesakes_apart(orphans: &mut [Self]) {
        let mut by_name: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for (address, mark) in orphans.iter().flat_map(|orphan| &orphan.named) {
            by_name.entry(mark.key()).or_default().push(address.clone());
        }
        for orphan in orphans {
            let Some((address, mark)) = &orphan.named else { continue };
            let others = by_name.get(&mark.key()).into_iter().flatten();
            orphan.namesakes = others.filter(|it| *it != address).cloned().collect();
            if !orphan.namesakes.is_empty() && !address.is_empty() {
                orphan.name = Some(excerpt(address));
            }
        }
    }

    /// Whether a Service that asks for `name` is at this named address, or on its way to it. A
    /// served Service never moves for a name. But a status can be out of date, so one that shows
    /// another address does not make an orphan of an address that `cleanup` would then release.
    pub(crate) fn is_used_by(&self, service: &Service, name: Option<&str>) -> bool {
        let Some((address, mark)) = &self.named else { return false };
        let stays_away = self.namesakes.iter().any(|it| service.is_at(it))
            || (mark.is_kept() && service.is_elsewhere_than(address));
        service.is_at(address) || (name.is_some_and(|it| it == mark.key()) && !stays_away)
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.named.as_ref().is_some_and(|(_, mark)| mark.is_kept())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::service;

    #[test]
    fn a_uid_in_a_mark_is_shown_as_neither_a_name_nor_a_service() {
        let uid = "3f2b8c1e-7a4d-4e59-9b06-c5d1e8f2a734";
        let mark = AddressMark::from_values(["id", "shop", uid, uid, "asked"].map(Some));
        let orphan = Orphan::named_address("192.0.2.1", mark.unwrap());
        let shown = (&*orphan.resource, orphan.name.as_deref(), &*orphan.service);
        assert_eq!(shown, ("address 192.0.2.1, with no name", Some("192.0.2.1"), ""));
        assert!(orphan.is_called(&format!("shop/{uid}")));
    }

    #[test]
    fn a_service_at_another_address_does_not_use_the_kept_one_that_it_names() {
        let uses = |keep, shown: &[&str]| {
            let mark = AddressMark::from_values(["id", "shop", "web", "old", keep].map(Some));
            let ingress = Vec::from_iter(shown.iter().map(|ip| json!({"ip": ip})));
            let service = service(json!({"status": {"loadBalancer": {"ingress": ingress}}}));
            Orphan::named_address("192.0.2.1", mark.unwrap()).is_used_by(&service, Some("shop/web"))
        };
        assert!(uses("asked", &[]) && uses("asked", &["192.0.2.1"]));
        assert!(!uses("asked", &["192.0.2.2"]));
        assert!(uses("no", &["192.0.2.2"]));
    }
}
