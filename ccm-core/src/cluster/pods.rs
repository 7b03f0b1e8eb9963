//! The pods that list our readiness gate. Every other pod is dropped as soon as it is read.

use std::sync::Arc;

use serde::Deserialize;

use super::endpoints::NodeNames;
use super::index::Index;
use super::selection::Selection;
use super::store::Store;
use crate::{Kube, Meta, NodeCondition, Object, Resource, Service, null_as_default};

/// Pods list it, so it never changes.
pub(crate) const GATE: &str = "ccm.k8s.rs/load-balancer-ready";
/// The index's term for the pods that only the gate holds back. No namespace has this name.
const WAITING: &str = "/waiting";

#[derive(Clone)]
pub(crate) struct Pods {
    pub store: Store<Pod>,
    index: Arc<Index<Pod>>,
    /// By namespace, the Services that can hold a pod back.
    services: Arc<Index<Service>>,
}

impl Pods {
    pub fn new(kube: &Kube, services: &Store<Service>) -> Self {
        let store = Store::new(kube, Selection::all().optional());
        let index = Arc::new(store.index(|pod: &Pod| {
            let waiting = pod.is_waiting().then(|| WAITING.to_owned());
            waiting.into_iter().chain([pod.metadata.namespace.clone()]).collect()
        }));
        let services = Arc::new(services.index(|service: &Service| {
            Vec::from_iter(is_local_balancer(service).then(|| service.metadata.namespace.clone()))
        }));
        Self { store, index, services }
    }

    pub fn written_by(&self, kube: &Kube) -> Self {
        Self { store: self.store.written_by(kube), ..self.clone() }
    }

    /// Those that would be Ready but for the gate.
    pub fn waiting(&self) -> Vec<Arc<Pod>> {
        self.index.find(WAITING)
    }

    pub fn of(&self, service: &Service) -> Vec<Arc<Pod>> {
        let mut pods = self.index.find(&service.metadata.namespace);
        pods.retain(|pod| pod.is_selected_by(service));
        pods
    }

    /// The LoadBalancer Services with `externalTrafficPolicy: Local` that select a pod.
    pub fn services_of(&self, pod: &Pod) -> Vec<Arc<Service>> {
        let mut services = self.services.find(&pod.metadata.namespace);
        services.retain(|service| pod.is_selected_by(service));
        services
    }

    /// The Nodes on which one of a Service's pods could serve, or `None` if it has no such pods.
    pub fn nodes_of(&self, service: &Service) -> Option<NodeNames> {
        let pods = self.of(service);
        let nodes = pods.iter().filter_map(|pod| pod.serves_on().map(str::to_owned));
        (!pods.is_empty()).then(|| nodes.collect())
    }
}

pub(crate) fn is_local_balancer(service: &Service) -> bool {
    service.is_load_balancer() && service.is_local()
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Pod {
    pub metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    #[serde(deserialize_with = "null_as_default")]
    readiness_gates: Vec<Gate>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Gate {
    condition_type: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    #[serde(deserialize_with = "null_as_default")]
    conditions: Vec<NodeCondition>,
}

impl Pod {
    /// Its Node, from when nothing but our gate can keep it from being Ready until it terminates.
    pub fn serves_on(&self) -> Option<&str> {
        let others = self.gates().filter(|gate| *gate != GATE);
        let is_ready = others.chain(["ContainersReady"]).all(|kind| self.has_condition(kind));
        (is_ready && !self.metadata.is_terminating()).then_some(self.spec.node_name.as_str())
    }

    pub fn is_waiting(&self) -> bool {
        self.serves_on().is_some() && !self.has_condition(GATE)
    }

    /// A Service with no selector selects nothing.
    fn is_selected_by(&self, service: &Service) -> bool {
        let (meta, selector) = (&self.metadata, &service.spec.selector);
        meta.namespace == service.metadata.namespace
            && !selector.is_empty()
            && selector.iter().all(|(key, value)| meta.label(key) == Some(value))
    }

    fn gates(&self) -> impl Iterator<Item = &str> {
        self.spec.readiness_gates.iter().map(|gate| gate.condition_type.as_str())
    }

    fn has_condition(&self, kind: &str) -> bool {
        self.status.conditions.iter().any(|it| it.kind == kind && it.status == "True")
    }
}

impl Object for Pod {
    const RESOURCE: Resource = Resource::new("", "v1", "Pod", "pods");

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn is_of_interest(&self) -> bool {
        self.gates().any(|gate| gate == GATE)
    }
}
