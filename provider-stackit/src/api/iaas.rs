//! The calls of the IaaS API.

use ccm_core::{Answer, Result, path_segment};
use reqwest::Method;
use serde_json::json;

use super::client::{Client, Operation};
use super::transport::explanation;
use super::wire::{Labels, PublicIp, SecurityGroup, Server};

const GET: Operation = Operation::new("GetServer", Method::GET, "iaas.server.get");
/// A listing of servers cannot be paged, and carries each one's user data.
const LIST: Operation = Operation::list("ListServers", "iaas.server.list", 128);
const LIST_IPS: Operation = Operation::list("ListPublicIPs", "iaas.public-ip.list", 32);
const LIST_GROUPS: Operation =
    Operation::list("ListSecurityGroups", "iaas.security-group.list", 32);
const CREATE_IP: Operation =
    Operation::new("CreatePublicIP", Method::POST, "iaas.public-ip.create");
const UPDATE_IP: Operation =
    Operation::new("UpdatePublicIP", Method::PATCH, "iaas.public-ip.update");
const DELETE_IP: Operation =
    Operation::new("DeletePublicIP", Method::DELETE, "iaas.public-ip.delete");

pub(crate) struct Iaas(pub(super) Client);

impl Iaas {
    pub async fn server(&self, id: &str) -> Result<Option<Server>> {
        let path = format!("servers/{}?details=true", path_segment(id));
        self.0.find(&GET, &path, is_about_the_server).await
    }

    pub async fn servers(&self) -> Result<Vec<Server>> {
        self.0.list(&LIST, "servers?details=true").await
    }

    pub async fn security_groups(&self) -> Result<Vec<SecurityGroup>> {
        self.0.list(&LIST_GROUPS, "security-groups").await
    }

    pub async fn public_ips(&self) -> Result<Vec<PublicIp>> {
        self.0.list(&LIST_IPS, "public-ips").await
    }

    pub async fn create_public_ip(&self, labels: &Labels) -> Result<PublicIp> {
        let created = self.0.write(&CREATE_IP, "public-ips", &json!({"labels": labels})).await;
        created.map_err(|error| match error.status() {
            Some(429) => {
                error.remedy("if this lasts, the project's quota of public IPs may be full")
            }
            _ => error,
        })
    }

    /// Its other labels stay.
    pub async fn label_public_ip(&self, id: &str, labels: &Labels) -> Result<()> {
        let body = json!({"labels": labels});
        self.0.write::<PublicIp>(&UPDATE_IP, &public_ip_path(id), &body).await.map(drop)
    }

    pub async fn delete_public_ip(&self, id: &str) -> Result<()> {
        self.0.delete(&DELETE_IP, &public_ip_path(id), "public").await
    }
}

fn public_ip_path(id: &str) -> String {
    format!("public-ips/{}", path_segment(id))
}

/// An unknown project gets a 404 too.
fn is_about_the_server(response: &Answer) -> bool {
    let names_no_project = |text: String| !text.to_lowercase().starts_with("project");
    explanation(response).map_or(response.body.is_empty(), names_no_project)
}
