//! One routing table, of a network area and of a VPC alike. No source says what a 409 means or whether a batch is whole,
//! so here it means a repeated destination, and the routes before it stay.

use std::collections::BTreeMap;
use std::net::IpAddr;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::labels;
use crate::refusal::iaas_error;

/// The IDs of the organisation, the network area and its routing table.
pub const TABLE_PATH: [&str; 3] = [
    "04900000-0000-4000-8000-000000000001",
    "a4ea0000-0000-4000-8000-000000000001",
    "7ab1e000-0000-4000-8000-000000000001",
];

/// The ID of a VPC that has the routing table.
pub const VPC: &str = "09c00000-0000-4000-8000-000000000001";

#[derive(Default)]
pub(crate) struct Table {
    /// By ID, as the API shows them.
    pub routes: BTreeMap<String, Value>,
    serial: u32,
}

impl Table {
    pub fn add(&mut self, mut route: Value) -> Result<Value, (StatusCode, String)> {
        let invalid = |why: String| (StatusCode::BAD_REQUEST, why);
        labels::read(&route["labels"]).map_err(invalid)?;
        let hop = route["nexthop"]["value"].as_str().and_then(|it| it.parse::<IpAddr>().ok());
        let family = hop.map(|hop| if hop.is_ipv4() { "v4" } else { "v6" }).unwrap_or_default();
        if route["destination"]["type"] != format!("cidr{family}")
            || route["nexthop"]["type"] != format!("ip{family}")
        {
            return Err(invalid(
                "the destination and the next hop must be of one family".to_owned(),
            ));
        }
        if self.routes.values().any(|other| other["destination"] == route["destination"]) {
            return Err((StatusCode::CONFLICT, "route already exists".to_owned()));
        }
        self.serial += 1;
        let id = format!("407e0000-0000-4000-8000-{:012x}", self.serial);
        route["id"] = id.as_str().into();
        self.routes.insert(id, route.clone());
        Ok(route)
    }

    pub fn answer(&mut self, operation: &str, id: &str, body: &[u8]) -> Response {
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        match (operation, self.routes.get_mut(id)) {
            ("ListRoutesOfRoutingTable" | "ListVPCStaticRoutes", _) => {
                Json(json!({"items": Vec::from_iter(self.routes.values())})).into_response()
            }
            ("AddRoutesToRoutingTable", _) => {
                let items = body["items"].as_array().into_iter().flatten();
                match items.map(|route| self.add(route.clone())).collect::<Result<Value, _>>() {
                    Ok(items) => {
                        (StatusCode::CREATED, Json(json!({"items": items}))).into_response()
                    }
                    Err((status, why)) => iaas_error(status, &why),
                }
            }
            ("AddVPCStaticRoute", _) => match self.add(body) {
                Ok(route) => (StatusCode::CREATED, Json(route)).into_response(),
                Err((status, why)) => iaas_error(status, &why),
            },
            (_, None) => iaas_error(StatusCode::NOT_FOUND, "route not found"),
            ("UpdateRouteOfRoutingTable" | "UpdateVPCStaticRoute", Some(route)) => {
                *route = sandbox::objects::merged(route.take(), json!({"labels": body["labels"]}));
                Json(route.clone()).into_response()
            }
            _ => {
                self.routes.remove(id);
                StatusCode::NO_CONTENT.into_response()
            }
        }
    }
}
