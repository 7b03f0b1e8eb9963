//! Cattle's hosts as instances. Cattle has no power state, so none is ever stopped.

pub mod hosts;
pub mod identity;

use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use ccm_core::{ErrorKind, Freshness, Instance, Instances, Node, NodeAddress, Presence, Result};
use tokio::time::Instant;

use self::hosts::{Host, Hosts};
use crate::api::wire::HostLabels;
use crate::metadata::Metadata;

// What the Go provider reports for every host. Volumes and selectors may hold these.
const INSTANCE_TYPE: &str = "rancher";
const DEFAULT_ZONE: &str = "FailureDomain1";
const DEFAULT_REGION: &str = "Region1";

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
                    .stand_in(node.name(), uuid, since)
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

/// A host as an instance, whether Cattle or the metadata service told of it.
pub fn instance(
    uuid: &str,
    hostname: &str,
    state: &str,
    addresses: &[IpAddr],
    labels: &HostLabels,
) -> Instance {
    let mut instance = Instance::new(identity::provider_id(uuid), hostname);
    state.clone_into(&mut instance.state);
    INSTANCE_TYPE.clone_into(&mut instance.instance_type);
    instance.zone = label_value(labels.zone.as_deref()).unwrap_or(DEFAULT_ZONE).to_owned();
    instance.region = label_value(labels.region.as_deref()).unwrap_or(DEFAULT_REGION).to_owned();
    instance.addresses = addresses
        .iter()
        .flat_map(|ip| [NodeAddress::internal(ip), NodeAddress::external(ip)])
        .collect();
    // A name alone would pass for an address, and let a Node that nothing can reach be initialised.
    if !addresses.is_empty() && !hostname.is_empty() {
        instance.addresses.push(NodeAddress::hostname(hostname));
    }
    instance
}

/// Rancher's labels hold any text, and Kubernetes would refuse the whole Node for a bad one.
fn label_value(text: Option<&str>) -> Option<&str> {
    let is_end = |c: char| c.is_ascii_alphanumeric();
    text.filter(|text| text.len() <= 63 && text.starts_with(is_end) && text.ends_with(is_end))
        .filter(|text| text.chars().all(|c| is_end(c) || "-_.".contains(c)))
}
