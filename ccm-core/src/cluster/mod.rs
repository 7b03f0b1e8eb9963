//! The cluster that we run in: its caches, its client, and the way to wake a controller.

mod cache;
pub(crate) mod events;
mod store;
pub(crate) mod wakes;
mod watch;

pub use cache::Change;
pub use store::{Selection, Store};

use self::wakes::{Cue, Wakes};
use crate::{Flags, Kube, Node, Service};

/// Which Services are ours, by `spec.loadBalancerClass`.
#[derive(Clone, Debug)]
pub(crate) struct Claim {
    pub class: Option<String>,
    pub takes_classless: bool,
}

impl Claim {
    pub fn from_flags(flags: &Flags) -> Self {
        let class =
            Some(flags.text("load-balancer-class").to_owned()).filter(|class| !class.is_empty());
        Self { class, takes_classless: !flags.boolean("ignore-classless-services") }
    }

    pub fn covers(&self, service: &Service) -> bool {
        let has_our_class = match &service.spec.load_balancer_class {
            None => self.takes_classless,
            class => *class == self.class,
        };
        service.is_load_balancer() && has_our_class
    }
}

/// The cluster that we run in. Clones share everything, and outlive a reload of the cloud.
#[derive(Clone)]
pub struct Cluster {
    kube: Kube,
    nodes: Store<Node>,
    services: Store<Service>,
    pub(crate) claim: Claim,
    node_wakes: Wakes,
    service_wakes: Wakes,
}

impl Cluster {
    pub(crate) fn new(kube: Kube, claim: Claim) -> Self {
        let (nodes, services) =
            (Store::new(&kube, Selection::all()), Store::new(&kube, Selection::all()));
        let (node_wakes, service_wakes) = Default::default();
        Self { kube, nodes, services, claim, node_wakes, service_wakes }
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
    pub fn wake_node(&self, name: &str) {
        self.node_wakes.send(Some(name));
    }

    /// Has the Service with this `namespace/name` planned again at once.
    pub fn wake_service(&self, key: &str) {
        self.service_wakes.send(Some(key));
    }

    /// Has every Node and Service looked at again.
    pub(crate) fn wake_all(&self) {
        self.node_wakes.send(None);
        self.service_wakes.send(None);
    }

    /// Passes on every reason to look at a Node. It never returns.
    pub(crate) async fn follow_nodes(&self, take: impl FnMut(Cue<Node>)) {
        self.node_wakes.follow(&self.nodes, take).await;
    }

    /// Passes on every reason to look at a Service. It never returns.
    pub(crate) async fn follow_services(&self, take: impl FnMut(Cue<Service>)) {
        self.service_wakes.follow(&self.services, take).await;
    }
}
