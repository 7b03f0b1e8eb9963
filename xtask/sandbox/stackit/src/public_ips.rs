//! The project's static public IPs. No source says whether an ephemeral address is among them, so
//! here it appears only once it has been made static.

use std::net::Ipv4Addr;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::balancers::Balancers;
use crate::labels::{self, Labels};
use crate::refusal::iaas_error;

fn id_of(address: Ipv4Addr) -> String {
    format!("1b000000-0000-4000-8000-{:012x}", address.to_bits())
}

impl Balancers {
    pub fn is_attached(&self, address: Ipv4Addr) -> bool {
        self.by_name.values().any(|balancer| balancer.address() == address)
    }

    fn show_public_ip(&self, address: Ipv4Addr) -> Value {
        let mut shown =
            json!({"id": id_of(address), "ip": address, "labels": self.public_ips[&address]});
        if self.is_attached(address) {
            shown["networkInterface"] = "01c00000-0000-4000-8000-0000000000ff".into();
        }
        shown
    }

    pub fn answer_public_ips(&mut self, operation: &str, id: &str, body: &[u8]) -> Response {
        self.advance();
        let found = self.public_ips.keys().copied().find(|&address| id_of(address) == id);
        let patch =
            || labels::read(&serde_json::from_slice::<Value>(body).unwrap_or_default()["labels"]);
        match (operation, found, patch()) {
            (.., Err(why)) => iaas_error(StatusCode::BAD_REQUEST, &why),
            ("ListPublicIPs", ..) => {
                let items = self.public_ips.keys().map(|&address| self.show_public_ip(address));
                Json(json!({"items": Value::from_iter(items)})).into_response()
            }
            ("CreatePublicIP", _, Ok(labels)) => {
                let address = self.next_public_address();
                self.public_ips.insert(address, labels);
                (StatusCode::CREATED, Json(self.show_public_ip(address))).into_response()
            }
            (_, None, _) => iaas_error(StatusCode::NOT_FOUND, "public IP not found"),
            ("UpdatePublicIP", Some(address), Ok(patch)) => {
                let labels: &mut Labels = self.public_ips.entry(address).or_default();
                labels.extend(patch);
                labels.retain(|_, value| value.is_some());
                Json(self.show_public_ip(address)).into_response()
            }
            // The specification declares no refusal for one that is in use.
            (_, Some(address), _) => {
                self.public_ips.remove(&address);
                StatusCode::NO_CONTENT.into_response()
            }
        }
    }
}
