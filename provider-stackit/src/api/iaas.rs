//! The calls of the IaaS API.

use ccm_core::{Result, path_segment};
use reqwest::Method;
use serde::Deserialize;

use super::wire::Server;
use super::{Body, Client, Operation};

const GET: Operation = Operation::new("GetServer", Method::GET, "iaas.server.get");
const LIST: Operation = Operation::new("ListServers", Method::GET, "iaas.server.list");

pub(crate) struct Iaas(pub(super) Client);

impl Iaas {
    pub async fn server(&self, id: &str) -> Result<Option<Server>> {
        self.0.find(&GET, &format!("servers/{}?details=true", path_segment(id))).await
    }

    pub async fn servers(&self) -> Result<Vec<Server>> {
        #[derive(Deserialize)]
        struct Listing {
            items: Vec<Server>,
        }
        let listing: Listing = self.0.call(&LIST, "servers?details=true", Body::default()).await?;
        Ok(listing.items)
    }
}
