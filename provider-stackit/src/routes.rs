//! Pod routes, in a routing table of a STACKIT Network Area or of a VPC.

use std::sync::Arc;

use ccm_core::{
    Cluster, Error, Node, Result, Route, Routes, async_trait, first_few, label_value, path_segment,
};
use ipnet::IpNet;
use reqwest::Method;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::api::Project;
use crate::api::client::{Client, Operation};
use crate::api::wire::{self, Labels, Listing, Nic, Typed};

/// The calls on one kind of routing table.
struct Calls {
    collection: &'static str,
    list: Operation,
    add: Operation,
    update: Operation,
    delete: Operation,
}

static OF_AREA: Calls = Calls {
    collection: "routes",
    list: Operation::list("ListRoutesOfRoutingTable", "iaas.network-area.rt.route.list", 8),
    add: Operation::new(
        "AddRoutesToRoutingTable",
        Method::POST,
        "iaas.network-area.rt.route.create",
    ),
    update: Operation::new(
        "UpdateRouteOfRoutingTable",
        Method::PATCH,
        "iaas.network-area.rt.route.update",
    ),
    delete: Operation::new(
        "DeleteRouteFromRoutingTable",
        Method::DELETE,
        "iaas.network-area.rt.route.delete",
    ),
};

static OF_VPC: Calls = Calls {
    collection: "static-routes",
    list: Operation::list("ListVPCStaticRoutes", "vpc.routing-table.static-route.list", 8),
    add: Operation::new("AddVPCStaticRoute", Method::POST, "vpc.routing-table.static-route.create"),
    update: Operation::new(
        "UpdateVPCStaticRoute",
        Method::PATCH,
        "vpc.routing-table.static-route.update",
    ),
    delete: Operation::new(
        "DeleteVPCStaticRoute",
        Method::DELETE,
        "vpc.routing-table.static-route.delete",
    ),
};

// Tables hold these keys, so none may ever change. The first three are those of the route controller
// that STACKIT has drafted.
const CLUSTER_NAME: &str = "kubernetes.io_cluster";
const NODE_NAME: &str = "kubernetes.io_route_nodename";
const NAME_HINT: &str = "kubernetes.io_route_namehint";
const CLUSTER_ID: &str = "ccm.k8s.rs_cluster-id";

/// For a network area, whose specification sets no limit. A VPC takes one route at a time.
const BATCH_SIZE: usize = 100;

pub(crate) struct PodRoutes {
    table: Client,
    is_in_vpc: bool,
    cluster_name: String,
}

impl PodRoutes {
    /// `None` if the cloud-config names no routing table.
    pub fn new(project: &Project, cluster_name: &str) -> Option<Self> {
        let (table, settings) = project.table.clone().zip(project.config.routing_table.as_ref())?;
        Some(Self { table, is_in_vpc: settings.is_in_vpc, cluster_name: cluster_name.to_owned() })
    }

    fn calls(&self) -> &'static Calls {
        if self.is_in_vpc { &OF_VPC } else { &OF_AREA }
    }

    fn path(&self, route: &Route) -> String {
        format!("{}/{}", self.calls().collection, path_segment(&route.name))
    }

    fn labels(&self, route: &Route) -> Labels {
        let keys = [CLUSTER_NAME, NODE_NAME, CLUSTER_ID].map(str::to_owned);
        let values = [&self.cluster_name, &route.node, &route.cluster_id];
        keys.into_iter().zip(values.map(|value| Some(label_value(value, '-')))).collect()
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
        Ok(self
            .table
            .list(&self.calls().list, self.calls().collection)
            .await?
            .into_iter()
            .map(read)
            .collect())
    }

    async fn create(&self, route: &Route) -> Result<()> {
        self.create_batch(std::slice::from_ref(route)).await
    }

    async fn delete(&self, route: &Route) -> Result<()> {
        self.table.delete(&self.calls().delete, &self.path(route), "route").await
    }

    fn is_shared(&self) -> bool {
        true
    }

    async fn mark(&self, route: &Route) -> Result<()> {
        let body = json!({"labels": self.labels(route)});
        self.table
            .write::<wire::Route>(&self.calls().update, &self.path(route), &body)
            .await
            .map(drop)
    }

    fn batch_size(&self) -> usize {
        if self.is_in_vpc { 1 } else { BATCH_SIZE }
    }

    async fn create_batch(&self, routes: &[Route]) -> Result<()> {
        let items = routes.iter().map(|route| self.to_wire(route)).collect::<Result<Vec<_>>>()?;
        let Calls { add, collection, .. } = self.calls();
        if !self.is_in_vpc {
            let body = json!({"items": items});
            return self.table.write::<Listing<IgnoredAny>>(add, collection, &body).await.map(drop);
        }
        for route in &items {
            self.table.write::<wire::Route>(add, collection, route).await?;
        }
        Ok(())
    }
}

/// For `check`: a route is of no use while the Node's interface drops its pods' packets.
pub(crate) async fn check_interfaces(project: Arc<Project>, cluster: Cluster) -> Result<String> {
    project.table.iter().try_for_each(|table| table.prefix.clone().map(drop))?;
    let (servers, ()) = tokio::try_join!(project.iaas.servers(), cluster.nodes().synced())?;
    let nics = Vec::from_iter(servers.into_iter().flat_map(|server| server.nics));
    let describe = |node: &Arc<Node>| Some(format!("{} ({})", node.name(), dropped(node, &nics)?));
    let nodes = first_few(cluster.nodes().all().iter().filter_map(describe));
    if nodes.is_empty() {
        return Ok("every Node's interface allows its pod network".to_owned());
    }
    Err(Error::invalid(format!("the interfaces of these Nodes drop their pods' packets: {nodes}"))
        .remedy("add the pod network to each interface's allowedAddresses"))
}

/// A pod network of the Node that its interface does not allow.
fn dropped(node: &Node, nics: &[Nic]) -> Option<IpNet> {
    let is_its = |ip| node.status.addresses.iter().any(|it| it.ip() == Some(ip));
    let own = Vec::from_iter(nics.iter().filter(|nic| nic.private_ips().any(is_its)));
    let allows = |nic: &Nic, pods: &IpNet| {
        let mut allowed = nic.allowed_addresses.iter().filter_map(|it| it.parse::<IpNet>().ok());
        nic.nic_security == Some(false) || allowed.any(|range| range.contains(pods))
    };
    let mut networks = node.spec.pod_cidrs.iter().filter_map(|cidr| cidr.parse().ok());
    networks.find(|pods| !own.is_empty() && !own.iter().any(|nic| allows(nic, pods)))
}
