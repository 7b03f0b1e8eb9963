//! The cluster that we run in: its caches, its client, and the way to wake a controller.

mod cache;
mod class_filter;
pub(crate) mod endpoints;
pub(crate) mod events;
mod identity;
mod index;
pub(crate) mod pods;
mod selection;
mod store;
pub(crate) mod trigger;
mod watch;

pub use cache::Change;
pub(crate) use class_filter::ClassFilter;
pub use index::Index;
pub use selection::Selection;
pub use store::Store;

use std::sync::Arc;

use self::endpoints::Endpoints;
use self::identity::Identity;
use self::pods::Pods;
use self::trigger::{Trigger, Triggers};
use crate::{Flags, Kube, Node, Result, Service};

/// The cluster that we run in. Clones share everything, and outlive a reload of the cloud.
#[derive(Clone)]
pub struct Cluster {
    kube: Kube,
    nodes: Store<Node>,
    services: Store<Service>,
    pub(crate) endpoints: Endpoints,
    pub(crate) pods: Pods,
    pub(crate) classes: ClassFilter,
    pub(crate) identity: Arc<Identity>,
    node_triggers: Triggers,
    service_triggers: Triggers,
}

impl Cluster {
    pub(crate) fn new(kube: Kube, flags: &Flags) -> Self {
        let (nodes, services) =
            (Store::new(&kube, Selection::all()), Store::new(&kube, Selection::all()));
        let (node_triggers, service_triggers) = Default::default();
        let (endpoints, classes) = (Endpoints::new(&kube), ClassFilter::from_flags(flags));
        let pods = Pods::new(&kube, &services);
        let identity = Arc::new(Identity::new(&kube, &services, flags));
        Self {
            kube,
            nodes,
            services,
            endpoints,
            pods,
            classes,
            identity,
            node_triggers,
            service_triggers,
        }
    }

    /// The same caches, written to under another identity.
    pub(crate) fn written_by(&self, kube: Kube) -> Self {
        Self {
            nodes: self.nodes.written_by(&kube),
            services: self.services.written_by(&kube),
            pods: self.pods.written_by(&kube),
            kube,
            ..self.clone()
        }
    }

    /// The cluster's ID, a UUID. This waits for the Services' first listing, and the first call
    /// reads the controller's Lease.
    pub async fn read_id(&self) -> Result<String> {
        self.identity.read().await
    }

    /// The ID, if it has been [read](Self::read_id). A leader reads it once it has listed the Services.
    pub fn id(&self) -> Result<String> {
        self.identity.id()
    }

    /// An annotation `ccm.k8s.rs/…` of the Service `default/kubernetes`. It outlasts that Service
    /// being made again, since it is recorded with the ID. Call [`read_id`](Self::read_id) first.
    pub fn annotation(&self, key: &str) -> Option<String> {
        self.identity.annotation(key)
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
