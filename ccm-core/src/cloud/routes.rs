//! Routes from pod networks to the Nodes that hold them.

use async_trait::async_trait;

use crate::{NodeAddress, Result};

/// The cloud's route table.
#[async_trait]
pub trait Routes: Send + Sync + 'static {
    /// Every route in the table. Those outside `--cluster-cidr` are never touched.
    async fn list(&self) -> Result<Vec<Route>>;

    /// Adds a route. Its `name` is a hint: the Node's UID, the same for both IP families.
    async fn create(&self, route: &Route) -> Result<()>;

    /// Removes a route, given as it was listed. One that is gone already is a success.
    async fn delete(&self, route: &Route) -> Result<()>;
}

/// One entry of the route table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The cloud's name or ID for it.
    pub name: String,
    /// The CIDR that it routes.
    pub destination: String,
    /// The name of the Node that it leads to; empty if the next hop is unknown.
    pub node: String,
    /// The Node's addresses. A cloud that routes by address lists them, and the route is replaced
    /// when they change.
    pub node_addresses: Option<Vec<NodeAddress>>,
    /// Whether it drops its traffic.
    pub is_blackhole: bool,
}

impl Route {
    /// A route to a Node; set the other fields afterwards.
    pub fn new(
        name: impl Into<String>,
        destination: impl Into<String>,
        node: impl Into<String>,
    ) -> Self {
        Self {
            name: name.into(),
            destination: destination.into(),
            node: node.into(),
            ..Self::default()
        }
    }
}
