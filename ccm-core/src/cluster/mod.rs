//! The cluster that we run in: its caches, its client, and the way to wake a controller.

mod cache;
pub(crate) mod events;
mod store;
mod watch;

use std::sync::{Arc, Mutex};

pub use cache::Change;
pub use store::{Selection, Store};
use tokio::sync::mpsc;

use crate::sync::Locked;
use crate::{Flags, Kube, Node, Service};

/// A request to look at objects again. `None` means all of the kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Wake {
    Node(Option<String>),
    Service(Option<String>),
}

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
    sleepers: Arc<Mutex<Vec<mpsc::UnboundedSender<Wake>>>>,
}

impl Cluster {
    pub(crate) fn new(kube: Kube, claim: Claim) -> Self {
        let (nodes, services) =
            (Store::new(&kube, Selection::all()), Store::new(&kube, Selection::all()));
        Self { kube, nodes, services, claim, sleepers: Arc::default() }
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

    /// Whether the Service is of type LoadBalancer and of a class that this controller serves.
    pub fn claims(&self, service: &Service) -> bool {
        self.claim.covers(service)
    }

    /// Says that a Node's machine has changed, so that it is looked up at once.
    pub fn wake_node(&self, name: &str) {
        self.wake(&Wake::Node(Some(name.to_owned())));
    }

    /// Says that any machine may have changed.
    pub fn wake_nodes(&self) {
        self.wake(&Wake::Node(None));
    }

    /// Has the Service with this `namespace/name` planned again at once.
    pub fn wake_service(&self, key: &str) {
        self.wake(&Wake::Service(Some(key.to_owned())));
    }

    /// Has every Service of ours planned again.
    pub fn wake_services(&self) {
        self.wake(&Wake::Service(None));
    }

    pub(crate) fn wakes(&self) -> mpsc::UnboundedReceiver<Wake> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.sleepers.locked().push(sender);
        receiver
    }

    fn wake(&self, wake: &Wake) {
        self.sleepers.locked().retain(|sleeper| sleeper.send(wake.clone()).is_ok());
    }
}
