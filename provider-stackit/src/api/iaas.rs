//! The calls of the IaaS API.

use ccm_core::{Answer, Result, path_segment};
use reqwest::Method;
use serde::Deserialize;

use super::client::{Client, Operation};
use super::limits::Limits;
use super::transport::explanation;
use super::wire::Server;

const GET: Operation = Operation::new("GetServer", Method::GET, "iaas.server.get");
const LIST: Operation = Operation::list("ListServers", "iaas.server.list", Limits::SERVERS);

pub(crate) struct Iaas(pub(super) Client);

impl Iaas {
    pub async fn server(&self, id: &str) -> Result<Option<Server>> {
        let path = format!("servers/{}?details=true", path_segment(id));
        self.0.find(&GET, &path, is_about_the_server).await
    }

    pub async fn servers(&self) -> Result<Vec<Server>> {
        #[derive(Deserialize)]
        struct Listing {
            items: Vec<Server>,
        }
        let listing: Listing = self.0.read(&LIST, "servers?details=true").await?;
        Ok(listing.items)
    }
}

/// An unknown project gets a 404 too.
fn is_about_the_server(response: &Answer) -> bool {
    match explanation(response) {
        Some(text) => !text.to_lowercase().starts_with("project"),
        None => response.body.is_empty(),
    }
}
