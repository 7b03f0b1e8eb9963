//! On which Nodes each Service has its endpoints.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Deserialize;

use crate::{Change, Index, Kube, Meta, Object, Resource, Result, Selection, Service, Store};

pub(crate) type NodeNames = BTreeSet<String>;

/// The EndpointSlices, which are watched only once a Service needs them.
#[derive(Clone)]
pub(crate) struct Endpoints {
    pub slices: Store<EndpointSlice>,
    by_service: Arc<Index<EndpointSlice>>,
}

impl Endpoints {
    pub fn new(kube: &Kube) -> Self {
        let slices = Store::new(kube, Selection::all().optional());
        let by_service = slices.index(|slice: &EndpointSlice| Vec::from_iter(slice.service()));
        Self { slices, by_service: Arc::new(by_service) }
    }

    pub fn has_slice(&self, service: &Service) -> bool {
        !self.by_service.find(&service.key()).is_empty()
    }

    pub fn is_forbidden(&self) -> bool {
        self.slices.is_forbidden() || self.slices.failure().is_some_and(|it| it.is_forbidden())
    }

    /// The Nodes with a ready endpoint or, as a service proxy does when there is none, those with
    /// one that still serves while it terminates. `None` if we may not watch them.
    pub async fn nodes_of(&self, service: &Service) -> Result<Option<NodeNames>> {
        self.slices.synced().await?;
        if self.is_forbidden() {
            return Ok(None);
        }
        let Placement { ready, terminating } = self.placement(service);
        Ok(Some(if ready.is_empty() { terminating } else { ready }))
    }

    /// The Service's endpoints, as far as they have been seen.
    pub fn placement(&self, service: &Service) -> Placement {
        let slices = self.by_service.find(&service.key());
        let gather = |part: fn(&Placement) -> &NodeNames| -> NodeNames {
            slices.iter().flat_map(|slice| part(&slice.endpoints)).cloned().collect()
        };
        Placement { ready: gather(|it| &it.ready), terminating: gather(|it| &it.terminating) }
    }
}

/// The keys of the Services whose endpoints a change has moved to or from a Node.
pub(crate) fn moved_services(change: &Change<EndpointSlice>) -> impl Iterator<Item = String> {
    let (old, new) = (change.old.as_deref(), change.new.as_deref());
    let is_same = old
        .zip(new)
        .is_some_and(|(old, new)| old.endpoints == new.endpoints && old.service() == new.service());
    let slices = old.into_iter().chain(new).filter(move |_| !is_same && !change.is_initial);
    slices.filter_map(EndpointSlice::service)
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct EndpointSlice {
    metadata: Meta,
    endpoints: Placement,
}

impl EndpointSlice {
    pub fn service(&self) -> Option<String> {
        let name = self.metadata.label("kubernetes.io/service-name")?;
        Some(format!("{}/{name}", self.metadata.namespace))
    }
}

impl Object for EndpointSlice {
    const RESOURCE: Resource =
        Resource::new("discovery.k8s.io", "v1", "EndpointSlice", "endpointslices");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

/// All that is kept of a slice's endpoints.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "Option<Vec<Endpoint>>")]
pub(crate) struct Placement {
    pub ready: NodeNames,
    /// The Nodes with an endpoint that still serves while it terminates.
    pub terminating: NodeNames,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Endpoint {
    node_name: Option<String>,
    conditions: Conditions,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

impl From<Option<Vec<Endpoint>>> for Placement {
    fn from(endpoints: Option<Vec<Endpoint>>) -> Self {
        let mut placement = Self::default();
        for Endpoint { node_name, conditions } in endpoints.into_iter().flatten() {
            // With `publishNotReadyAddresses` an endpoint is ready even while it terminates.
            match conditions {
                Conditions { terminating: Some(true), serving: None | Some(true), .. } => {
                    placement.terminating.extend(node_name);
                }
                Conditions {
                    terminating: None | Some(false), ready: None | Some(true), ..
                } => {
                    placement.ready.extend(node_name);
                }
                _ => {}
            }
        }
        placement
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn absent_conditions_mean_what_the_api_says() {
        let place = |conditions: Value| {
            let endpoints = json!([{"nodeName": "w1", "conditions": conditions}, {}]);
            let Placement { ready, terminating } = serde_json::from_value(endpoints).unwrap();
            (ready.len(), terminating.len())
        };
        assert_eq!(place(json!({})), (1, 0));
        assert_eq!(place(json!({"ready": false, "serving": false})), (0, 0));
        assert_eq!(place(json!({"ready": false, "serving": true, "terminating": true})), (0, 1));
        assert_eq!(place(json!({"ready": true, "terminating": true})), (0, 1));
        assert_eq!(place(json!({"ready": false, "serving": false, "terminating": true})), (0, 0));
        assert_eq!(serde_json::from_value::<Placement>(json!(null)).unwrap(), Placement::default());
    }
}
