//! Cattle's hosts as instances. Cattle has no power state, so none is ever stopped.

mod describe;
pub mod hosts;
pub mod identity;
pub mod metadata;

use std::sync::Arc;

use ccm_core::{ErrorKind, Freshness, Instance, Instances, Node, Presence, Result, async_trait};
use tokio::time::Instant;

use self::describe::instance;
use self::hosts::Hosts;
use self::metadata::Metadata;
use crate::api::wire::Host;

pub struct HostInstances {
    pub hosts: Arc<Hosts>,
    pub metadata: Option<Arc<Metadata>>,
}

#[async_trait]
impl Instances for HostInstances {
    async fn lookup(&self, node: &Node, freshness: Freshness) -> Result<Presence> {
        let uuid = match node.provider_id().map(identity::uuid).transpose()? {
            Some(None) => return Ok(Presence::NotOurs),
            uuid => uuid.flatten(),
        };
        let since = match (freshness, uuid) {
            (Freshness::Since(since), _) => since,
            (Freshness::Direct, None) => Instant::now(),
            (Freshness::Direct, Some(uuid)) => {
                return self.presence(self.hosts.read_directly(uuid).await?, Presence::Gone).await;
            }
        };
        let listing = match (self.hosts.since(since).await, &self.metadata) {
            (Err(error), Some(metadata)) if error.kind() == ErrorKind::Transient => {
                let stand_in = metadata.look_up(node.name(), uuid, since).await;
                return stand_in.map(Presence::from).ok_or(error);
            }
            (listing, _) => listing?,
        };
        self.hosts.require_any(&listing)?;
        let host = match uuid {
            Some(uuid) => listing.by_uuid.get(uuid).cloned(),
            None => listing.named(node.name())?,
        };
        self.presence(host, Presence::Unlisted).await
    }

    async fn list(&self) -> Result<Vec<Instance>> {
        let mut instances = Vec::new();
        for host in self.hosts.since(Instant::now()).await?.by_uuid.values() {
            instances.push(self.describe(host).await?);
        }
        Ok(instances)
    }

    async fn lists_any(&self) -> Result<bool> {
        Ok(!self.hosts.since(Instant::now()).await?.by_uuid.is_empty())
    }

    fn has_second_source(&self) -> bool {
        self.metadata.is_some()
    }
}

impl HostInstances {
    async fn presence(&self, host: Option<Arc<Host>>, otherwise: Presence) -> Result<Presence> {
        match host {
            Some(host) => self.describe(&host).await.map(Presence::from),
            None => Ok(otherwise),
        }
    }

    async fn describe(&self, host: &Host) -> Result<Instance> {
        let addresses = self.hosts.addresses(host).await?;
        Ok(instance(&host.uuid, &host.hostname, &host.state, addresses, &host.labels))
    }
}
