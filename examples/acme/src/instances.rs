//! Acme's servers, as the machines of Nodes.

use ccm_core::tokio::time::Instant;
use ccm_core::{Freshness, Instance, Instances, Node, NodeAddress, Presence, Result, async_trait};

use super::api::{Api, Server};

fn describe(server: &Server) -> Instance {
    let mut instance = Instance::new(format!("acme://{}", server.name), &server.name);
    instance.addresses = server.ips.iter().map(NodeAddress::internal).collect();
    instance.addresses.push(NodeAddress::hostname(&server.name));
    instance.is_stopped = server.state == "stopped";
    instance.state = server.state.clone();
    instance
}

#[async_trait]
impl Instances for Api {
    async fn lookup(&self, node: &Node, freshness: Freshness) -> Result<Presence> {
        let name = node.provider_id().map_or(Some(node.name()), |id| id.strip_prefix("acme://"));
        let Some(name) = name else { return Ok(Presence::NotOurs) };
        let since = if let Freshness::Since(since) = freshness { since } else { Instant::now() };
        // `Gone` deletes the Node, so it takes the cloud's own word. Absence from a list is not that.
        Ok(match self.servers(since).await?.iter().find(|server| server.name == name) {
            Some(server) if server.state == "deleted" => Presence::Gone,
            Some(server) => describe(server).into(),
            None => Presence::Unlisted,
        })
    }

    async fn list(&self) -> Result<Vec<Instance>> {
        Ok(self.servers(Instant::now()).await?.iter().map(describe).collect())
    }
}
