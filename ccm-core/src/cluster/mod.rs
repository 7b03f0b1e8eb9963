//! The cluster that we run in: its caches, its client, and the way to wake a controller.

mod cache;
mod class_filter;
pub(crate) mod endpoints;
pub(crate) mod events;
mod index;
mod selection;
mod store;
pub(crate) mod trigger;
mod watch;

pub use cache::Change;
pub(crate) use class_filter::ClassFilter;
pub use index::Index;
pub use selection::Selection;
pub use store::Store;

use std::sync::{Arc, Mutex};

use self::endpoints::Endpoints;
use self::trigger::{Trigger, Triggers};
use crate::{Error, Kube, Locked, Node, Result, Service};

/// The API server makes this Service with the cluster, and every controller's role may read it.
const ID_SERVICE: &str = "default/kubernetes";

/// The cluster that we run in. Clones share everything, and outlive a reload of the cloud.
#[derive(Clone)]
pub struct Cluster {
    kube: Kube,
    nodes: Store<Node>,
    services: Store<Service>,
    pub(crate) endpoints: Endpoints,
    pub(crate) classes: ClassFilter,
    /// The last ID seen, for the moment in which the API server makes its Service again.
    pub(crate) id: Arc<Mutex<Option<String>>>,
    node_triggers: Triggers,
    service_triggers: Triggers,
}

impl Cluster {
    pub(crate) fn new(kube: Kube, classes: ClassFilter) -> Self {
        let (nodes, services) =
            (Store::new(&kube, Selection::all()), Store::new(&kube, Selection::all()));
        nodes.ignore_heartbeats(Node::is_heartbeat_of);
        let (id, node_triggers, service_triggers) = Default::default();
        let endpoints = Endpoints::new(&kube);
        Self { kube, nodes, services, endpoints, classes, id, node_triggers, service_triggers }
    }

    /// The same caches, written to under another identity.
    pub(crate) fn written_by(&self, kube: Kube) -> Self {
        Self {
            nodes: self.nodes.written_by(&kube),
            services: self.services.written_by(&kube),
            kube,
            ..self.clone()
        }
    }

    /// The UID of the Service `default/kubernetes`, once the Services have been listed.
    pub fn id(&self) -> Result<String> {
        let mut id = self.id.locked();
        if let Some(service) = self.services.get(ID_SERVICE) {
            *id = Some(service.metadata.uid.clone());
        }
        id.clone().ok_or_else(|| {
            Error::transient(format!(
                "the cluster has no ID, since Service {ID_SERVICE} is missing"
            ))
            .remedy("check the API server, which makes it")
        })
    }

    /// A client of its API server.
    pub fn kube(&self) -> &Kube {
        &self.kube
    }

    /// Its Nodes. A standby should leave the store unstarted, so that a new leader lists afresh.
    pub fn nodes(&self) -> &Store<Node> {
        &self.nodes
    }

    /// Its Services, of every type and class. The same advice holds as for [`nodes`](Self::nodes).
    pub fn services(&self) -> &Store<Service> {
        &self.services
    }

    /// Says that a Node's machine has changed, so that it is looked up at once.
    #[doc(alias("trigger", "enqueue"))]
    pub fn wake_node(&self, name: &str) {
        self.node_triggers.send(Some(name));
    }

    /// Has the Service with this `namespace/name` planned again at once.
    #[doc(alias("trigger", "enqueue"))]
    pub fn wake_service(&self, key: &str) {
        self.service_triggers.send(Some(key));
    }

    /// Has every Node and Service looked at again.
    pub(crate) fn wake_all(&self) {
        self.node_triggers.send(None);
        self.service_triggers.send(None);
    }

    /// Passes on every reason to look at a Node. It never returns.
    pub(crate) async fn follow_nodes(&self, handle: impl FnMut(Trigger<Node>)) {
        self.node_triggers.follow(&self.nodes, handle).await;
    }

    /// Passes on every reason to look at a Service. It never returns.
    pub(crate) async fn follow_services(&self, handle: impl FnMut(Trigger<Service>)) {
        self.service_triggers.follow(&self.services, handle).await;
    }
}
