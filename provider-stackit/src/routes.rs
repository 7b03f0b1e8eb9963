//! Pod routes, in a routing table of a STACKIT Network Area.

use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::{Cluster, Error, Node, Result, Route, Routes, async_trait, first_few, label_value};
use ipnet::IpNet;

use crate::api::wire::{self, Labels, NicFilter, Typed};
use crate::api::{Iaas, Table};

// Tables hold these keys, so none may ever change. The first three are those of the route controller
// that STACKIT has drafted.
const CLUSTER_NAME: &str = "kubernetes.io_cluster";
const NODE_NAME: &str = "kubernetes.io_route_nodename";
const NAME_HINT: &str = "kubernetes.io_route_namehint";
const CLUSTER_ID: &str = "ccm.k8s.rs_cluster-id";

/// The specification sets no limit.
const BATCH_SIZE: usize = 100;

pub(crate) struct PodRoutes {
    pub table: Table,
    pub cluster_name: String,
}

impl PodRoutes {
    fn labels(&self, route: &Route) -> Labels {
        let labels = [
            (CLUSTER_NAME, &self.cluster_name),
            (NODE_NAME, &route.node),
            (CLUSTER_ID, &route.cluster_id),
        ];
        labels
            .into_iter()
            .map(|(key, value)| (key.to_owned(), Some(label_value(value, '-'))))
            .collect()
    }

    fn to_wire(&self, route: &Route) -> Result<wire::Route> {
        let hop = route.next_hop.ok_or_else(|| Error::invalid("the route has no next hop"))?;
        let family = if hop.is_ipv4() { "v4" } else { "v6" };
        let mut labels = self.labels(route);
        labels.insert(NAME_HINT.to_owned(), Some(label_value(&route.name, '-')));
        Ok(wire::Route {
            id: String::new(),
            destination: Typed { kind: format!("cidr{family}"), value: route.destination.clone() },
            nexthop: Typed { kind: format!("ip{family}"), value: hop.to_string() },
            labels,
        })
    }
}

#[async_trait]
impl Routes for PodRoutes {
    /// All of the table is read, since another cluster's route may be in the way of one of ours.
    async fn list(&self) -> Result<Vec<Route>> {
        let read = |wire::Route { id, destination, nexthop, mut labels }| {
            let mut label = |key| labels.remove(key).flatten().unwrap_or_default();
            let mut route = Route::new(id, destination.value, label(NODE_NAME));
            (route.cluster_id, route.next_hop) = (label(CLUSTER_ID), nexthop.value.parse().ok());
            route.is_blackhole = route.next_hop.is_none();
            route
        };
        Ok(self.table.routes().await?.into_iter().map(read).collect())
    }

    async fn create(&self, route: &Route) -> Result<()> {
        self.create_batch(std::slice::from_ref(route)).await
    }

    async fn delete(&self, route: &Route) -> Result<()> {
        self.table.delete(&route.name).await
    }

    fn is_shared(&self) -> bool {
        true
    }

    async fn mark(&self, route: &Route) -> Result<()> {
        self.table.label(&route.name, &self.labels(route)).await
    }

    fn batch_size(&self) -> usize {
        BATCH_SIZE
    }

    async fn create_batch(&self, routes: &[Route]) -> Result<()> {
        self.table
            .add(&routes.iter().map(|route| self.to_wire(route)).collect::<Result<Vec<_>>>()?)
            .await
    }
}

/// For `check`: a route is of no use while the Node's interface drops its pods' packets.
pub(crate) async fn check_interfaces(iaas: Arc<Iaas>, cluster: Cluster) -> Result<String> {
    let (nics, ()) = tokio::try_join!(iaas.nic_filters(), cluster.nodes().synced())?;
    let dropping = Vec::from_iter(
        cluster
            .nodes()
            .all()
            .iter()
            .filter_map(|node| Some(format!("{} ({})", node.name(), dropped(node, &nics)?))),
    );
    if dropping.is_empty() {
        return Ok("every Node's interface allows its pod network".to_owned());
    }
    Err(Error::invalid(format!(
        "the interfaces of these Nodes drop their pods' packets: {}",
        first_few(dropping)
    ))
    .remedy("add the pod network to each interface's allowedAddresses"))
}

/// A pod network of the Node that its interface does not allow.
fn dropped(node: &Node, nics: &[NicFilter]) -> Option<IpNet> {
    let is_its = |text: &String| {
        text.parse::<IpAddr>()
            .is_ok_and(|ip| node.status.addresses.iter().any(|it| it.ip() == Some(ip)))
    };
    let own =
        Vec::from_iter(nics.iter().filter(|nic| nic.ipv4.iter().chain(&nic.ipv6).any(is_its)));
    let allows = |nic: &&NicFilter, pods: &IpNet| {
        let mut allowed = nic.allowed_addresses.iter().filter_map(|it| it.parse::<IpNet>().ok());
        nic.nic_security == Some(false) || allowed.any(|range| range.contains(pods))
    };
    let mut networks = node.spec.pod_cidrs.iter().filter_map(|cidr| cidr.parse().ok());
    networks.find(|pods| !own.is_empty() && !own.iter().any(|nic| allows(nic, pods)))
}
