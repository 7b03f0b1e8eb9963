//! The calls on a routing table of a network area.

use ccm_core::{Result, path_segment};
use reqwest::Method;
use serde::de::IgnoredAny;
use serde_json::json;

use super::client::{Client, Operation};
use super::iaas::Listing;
use super::wire::{Labels, Route};

const LIST: Operation =
    Operation::list("ListRoutesOfRoutingTable", "iaas.network-area.rt.route.list", 8);
const ADD: Operation =
    Operation::new("AddRoutesToRoutingTable", Method::POST, "iaas.network-area.rt.route.create");
const UPDATE: Operation =
    Operation::new("UpdateRouteOfRoutingTable", Method::PATCH, "iaas.network-area.rt.route.update");
const DELETE: Operation = Operation::new(
    "DeleteRouteFromRoutingTable",
    Method::DELETE,
    "iaas.network-area.rt.route.delete",
);

pub(crate) struct Table(pub(super) Client);

impl Table {
    pub async fn routes(&self) -> Result<Vec<Route>> {
        Ok(self.0.read::<Listing<_>>(&LIST, "routes").await?.items)
    }

    pub async fn add(&self, routes: &[Route]) -> Result<()> {
        self.0
            .write::<Listing<IgnoredAny>>(&ADD, "routes", &json!({"items": routes}))
            .await
            .map(drop)
    }

    pub async fn label(&self, id: &str, labels: &Labels) -> Result<()> {
        self.0.write::<Route>(&UPDATE, &route_path(id), &json!({"labels": labels})).await.map(drop)
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        self.0.delete(&DELETE, &route_path(id), "route").await
    }
}

fn route_path(id: &str) -> String {
    format!("routes/{}", path_segment(id))
}
