//! An environment of its own on a real server, with all that one cluster needs.

use anyhow::{Result, ensure};
use sandbox::RealServer;
use serde_json::json;

use super::agents::Agents;
use crate::Key;
use crate::client::Client;

const NAME: &str = "ccm-live";

pub struct Tenant {
    pub admin: Client,
    /// The environment's own key, which the controller never gets.
    pub owner: Client,
    pub agents: Agents,
    /// The key of an environment that holds nothing.
    pub elsewhere: Key,
    empty_environment: String,
    superadmin: String,
}

impl Tenant {
    pub async fn make(server: &RealServer) -> Result<Self> {
        let key = Key { access: server.key.clone(), secret: server.secret.clone() };
        let admin = Client::new(&server.url, key)?;
        let hosts = admin.list("hosts", "kind_ne=sim").await?;
        ensure!(hosts.is_empty(), "this is no empty test server: it has a real host");
        let named = json!({"name": NAME});
        let environment = admin.create("projects", named.clone()).await?;
        let empty_environment = admin.create("projects", named).await?;
        let superadmin =
            admin.create("accounts", json!({"name": NAME, "kind": "superadmin"})).await?;
        add_network(&admin, &environment).await?;
        let key_of = async |account| admin.add_key(account).await.map(|(_, key)| key);
        Ok(Self {
            owner: admin.with_key(key_of(&environment).await?),
            elsewhere: key_of(&empty_environment).await?,
            agents: Agents {
                superadmin: admin.with_key(key_of(&superadmin).await?),
                environment: environment.clone(),
            },
            admin: admin.clone(),
            empty_environment: empty_environment.clone(),
            superadmin: superadmin.clone(),
        })
    }

    /// Deletes the environments, with all that is in them.
    pub async fn remove(&self) -> Result<()> {
        for host in self.owner.list("hosts", "state=active").await? {
            self.owner.retire(&format!("hosts/{}", sandbox::objects::text(&host["id"]))).await?;
        }
        for environment in [&self.agents.environment, &self.empty_environment] {
            self.admin.remove(&format!("projects/{environment}")).await?;
        }
        self.admin.retire(&format!("accounts/{}", self.superadmin)).await
    }
}

/// A balancer's container needs the managed network, which a system stack provides.
async fn add_network(admin: &Client, environment: &str) -> Result<()> {
    let path = |collection| format!("projects/{environment}/{collection}");
    let stack = admin.create(&path("stacks"), json!({"name": "network", "system": true})).await?;
    let network = json!({"subnets": [{"networkAddress": "10.42.0.0/16"}]});
    let driver = json!({
        "name": "network", "stackId": stack, "startOnCreate": true, "selectorContainer": "none",
        "networkDriver": {"name": "network", "defaultNetwork": network},
    });
    admin.create(&path("networkdriverservices"), driver).await.map(drop)
}
