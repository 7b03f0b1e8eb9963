//! Machines: one look-up in place of Go's `Instances`, `InstancesV2` and `Zones`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use async_trait::async_trait;
use tokio::time::Instant;

use crate::{Node, NodeAddress, Result};

/// The cloud's machines.
#[async_trait]
pub trait Instances: Send + Sync + 'static {
    /// Finds a Node's machine by its provider ID, or by name if it has none.
    ///
    /// A timeout, a refusal, a proxy's 404 or an ambiguous name is an error, never a [`Presence`].
    async fn lookup(&self, node: &Node, freshness: Freshness) -> Result<Presence>;

    /// Every machine that the credentials can see, for the `instances` and `check` commands.
    async fn list(&self) -> Result<Vec<Instance>>;

    /// Whether the cloud, asked now, lists any machine. While it lists none, a missing load balancer
    /// proves nothing. Override it if [`list`](Self::list) is [watched](Self::is_watched).
    async fn lists_any(&self) -> Result<bool> {
        Ok(!self.list().await?.is_empty())
    }

    /// Whether a machine's labels follow it after initialisation even without `--refresh-node-labels`.
    fn keeps_labels_current(&self) -> bool {
        false
    }

    /// Whether a look-up that is not [direct](Freshness::Direct) is served by a watch, and so costs
    /// the cloud nothing.
    fn is_watched(&self) -> bool {
        false
    }

    /// Whether a look-up may be served by something else than a listing, such as a watch or a
    /// metadata service. A machine that it finds then does not show that the credentials see it now.
    fn has_second_source(&self) -> bool {
        self.is_watched()
    }
}

/// How recent a look-up's knowledge must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// A watch cache will do, or a shared listing begun no earlier than this: see
    /// [`Snapshot`](crate::Snapshot).
    Since(Instant),
    /// The Node is about to be deleted: ask the cloud itself, now, about this provider ID.
    Direct,
}

/// What the cloud knows of a Node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Presence {
    /// The machine exists, in whatever state.
    Found(Box<Instance>),
    /// No such machine was seen, which proves nothing.
    Unlisted,
    /// The cloud said plainly that this provider ID no longer exists. It deletes a Node that is not
    /// Ready, and is believed only in answer to [`Freshness::Direct`].
    Gone,
    /// The provider ID is another provider's, so the Node is left alone.
    NotOurs,
}

impl From<Instance> for Presence {
    fn from(instance: Instance) -> Self {
        Self::Found(Box::new(instance))
    }
}

/// A machine. Empty text means "not known", and leaves the Node's label as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Instance {
    /// For `spec.providerID`, in the form that new Nodes get.
    pub provider_id: String,
    /// What the cloud calls it.
    pub name: String,
    /// Whether it is powered off. A Node that is not Ready then gets the shutdown taint.
    pub is_stopped: bool,
    /// Whether a stopped machine is only paused, and may still hold its volumes. Its Node never gets
    /// the out-of-service taint, which would detach them by force.
    pub is_paused: bool,
    /// The cloud's own word for its state, for the `instances` command.
    pub state: String,
    /// In an order that is the same on every call. While the list has nothing but a host name, a new
    /// Node keeps its start-up taint and an old one its addresses.
    pub addresses: Vec<NodeAddress>,
    /// Whether the operator's configuration chose the first InternalIP. If not, a Node's first
    /// InternalIP stays first for as long as the machine has it.
    pub has_configured_order: bool,
    /// For `node.kubernetes.io/instance-type`.
    pub instance_type: String,
    /// For `topology.kubernetes.io/zone`.
    pub zone: String,
    /// For `topology.kubernetes.io/region`.
    pub region: String,
    /// More labels. Keys under `kubernetes.io` and `k8s.io` are dropped, as is any label whose value
    /// Kubernetes would refuse.
    pub labels: BTreeMap<String, String>,
}

impl Instance {
    /// A running machine of which nothing else is known; set the other fields afterwards.
    pub fn new(provider_id: impl Into<String>, name: impl Into<String>) -> Self {
        Self { provider_id: provider_id.into(), name: name.into(), ..Self::default() }
    }

    /// Whether this is one of its addresses, of any kind.
    pub fn has_address(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|address| address.ip() == Some(ip))
    }
}
