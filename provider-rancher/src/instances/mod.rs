//! Cattle's hosts as instances. Cattle has no power state, so none is ever stopped.

mod describe;
pub mod hosts;
pub mod identity;
pub mod metadata;

use std::sync::Arc;

use async_trait::async_trait;
use ccm_core::{ErrorKind, Freshness, Instance, Instances, Node, Presence, Result};
use tokio::time::Instant;

use self::describe::instance;
use self::hosts::{Host, Hosts};
use self::metadata::Metadata;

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
                return metadata
                    .look_up(node.name(), uuid, since)
                    .await
                    .map(Presence::from)
                    .ok_or(error);
            }
            (listing, _) => listing?,
        };
        self.hosts.require_any(&listing)?;
        let host =
            uuid.map_or_else(|| listing.named(node.name()), |uuid| Ok(listing.with_uuid(uuid)))?;
        self.presence(host, Presence::Unlisted).await
    }

    async fn list(&self) -> Result<Vec<Instance>> {
        let mut instances = Vec::new();
        for host in self.hosts.since(Instant::now()).await?.all() {
            instances.push(self.describe(host).await?);
        }
        Ok(instances)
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
        let row = &host.row;
        Ok(instance(
            &row.uuid,
            &row.hostname,
            &row.state,
            self.hosts.addresses(host).await?,
            &row.labels,
        ))
    }
}
