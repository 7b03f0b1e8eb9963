//! Routes from pod networks to the Nodes that hold them.

use std::net::IpAddr;

use async_trait::async_trait;

use crate::Result;

/// The cloud's route table. A write may take as long as it needs, as with
/// [`await_job`](crate::await_job). Writes for one destination never overlap.
#[async_trait]
pub trait Routes: Send + Sync + 'static {
    /// Every route in the table. Those outside `--cluster-cidr` are never touched.
    async fn list(&self) -> Result<Vec<Route>>;

    /// Adds a route. Its `name` is a hint: the Node's UID, the same for both IP families.
    async fn create(&self, route: &Route) -> Result<()>;

    /// Removes a route, given as it was listed. One that is gone already is a success.
    async fn delete(&self, route: &Route) -> Result<()>;

    /// True for a table that several clusters may share, whose routes lead to addresses. Every route
    /// then has a [`cluster_id`](Route::cluster_id), and only this cluster's are ever deleted.
    fn is_shared(&self) -> bool {
        false
    }

    /// Gives a listed route of a shared table the `cluster_id` and `node` that it has here.
    async fn mark(&self, _route: &Route) -> Result<()> {
        Ok(())
    }

    /// The most routes that [`create_batch`](Self::create_batch) takes.
    fn batch_size(&self) -> usize {
        1
    }

    /// Adds several routes in one call. After a refusal each is tried by itself.
    async fn create_batch(&self, routes: &[Route]) -> Result<()> {
        for route in routes {
            self.create(route).await?;
        }
        Ok(())
    }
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
    /// The address that it leads to. Such a route is current if that is one of its Node's addresses,
    /// and the Node need not be named.
    pub next_hop: Option<IpAddr>,
    /// In a [shared](Routes::is_shared) table, the cluster ID that it carries; empty if none.
    pub cluster_id: String,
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
        let (name, destination, node) = (name.into(), destination.into(), node.into());
        Self { name, destination, node, ..Self::default() }
    }
}
