//! Gathers what a plan is decided by, from the watch caches.

use std::sync::{Arc, Mutex};

use ccm_core::{Cluster, Index, Locked, Result, Service};
use tokio::time::Instant;

use super::booking::Clock;
use super::desired::network_of;
use super::ownership::{made_under, name_under, owned_by, service_of};
use super::plan::{Holder, Observed};
use super::sharing;
use crate::api::{Balancer, Host};
use crate::config::Config;
use crate::network_mapping::NetworkMapping;

pub struct Observer {
    pub config: Arc<Config>,
    pub host: Host,
    pub cluster: Cluster,
    pub mapping: NetworkMapping,
    pub secondaries_by_primary: Index<Service>,
    balancers_by_service: Index<Balancer>,
    last_change: Mutex<Instant>,
}

impl Observer {
    pub fn new(
        config: &Arc<Config>,
        host: &Host,
        cluster: &Cluster,
        mapping: &NetworkMapping,
    ) -> Self {
        Self {
            config: config.clone(),
            host: host.clone(),
            cluster: cluster.clone(),
            mapping: mapping.clone(),
            secondaries_by_primary: cluster.services().index(sharing::primaries_of),
            balancers_by_service: host.balancers.index(|it| Vec::from_iter(service_of(it))),
            last_change: Mutex::new(Instant::now()),
        }
    }

    pub async fn synced(&self) -> Result<()> {
        tokio::try_join!(self.host.synced(&self.host.balancers), self.cluster.services().synced())
            .map(drop)
    }

    pub fn record_change(&self) {
        *self.last_change.locked() = Instant::now();
    }

    pub fn clock(&self) -> Clock {
        // A failing watch is silent whatever Harvester is doing.
        if self.host.balancers.failure().is_some() {
            self.record_change();
        }
        let last_change = *self.last_change.locked();
        Clock { now: Instant::now(), last_change }
    }

    /// A Service's load balancers, the one in use first.
    pub fn balancers_of(&self, service: &Service) -> Vec<Arc<Balancer>> {
        let mut candidates = self.balancers_by_service.find(&service.key());
        // Someone may have removed its labels.
        let name = name_under(&self.config.cluster_name, service);
        candidates.extend(self.host.cached(&self.host.balancers, &name));
        owned_by(service, candidates, &self.config)
    }

    pub async fn for_ensure(&self, service: &Service) -> Result<Observed> {
        self.synced().await?;
        let interface = match network_of(service) {
            "" => None,
            network => self.mapping.interface(network).await?,
        };
        let primary =
            sharing::primary_of(service)?.and_then(|key| self.cluster.services().get(&key));
        let mut namesakes = self.balancers_by_service.find(&service.key());
        namesakes.retain(|balancer| made_under(balancer, service, &self.config).is_none());
        Ok(Observed {
            own: self.holder(Arc::new(service.clone())),
            primary: primary.map(|primary| self.holder(primary)),
            namesakes,
            interface,
        })
    }

    pub async fn for_delete(&self, service: &Service) -> Result<Holder> {
        self.synced().await?;
        let mut own = self.holder(Arc::new(service.clone()));
        if own.balancers.is_empty() {
            // The finalizer goes next, so a cache that trails a lost response must not decide.
            let name = name_under(&self.config.cluster_name, service);
            own.balancers.extend(self.host.fetch(&self.host.balancers, &name).await?);
        }
        let present = self.cluster.services().get(&service.key());
        if present.is_some_and(|present| present.metadata.uid != service.metadata.uid) {
            // They name the Service that has replaced this one.
            own.secondaries.clear();
        }
        Ok(own)
    }

    /// Whether a Service whose load balancer is to go has only changed its type.
    pub fn lives_on(&self, service: &Service) -> bool {
        self.cluster.services().get(&service.key()).is_some_and(|present| {
            present.metadata.uid == service.metadata.uid
                && !present.metadata.is_terminating()
                && !present.is_load_balancer()
        })
    }

    fn holder(&self, service: Arc<Service>) -> Holder {
        Holder {
            balancers: self.balancers_of(&service),
            secondaries: self.secondaries_by_primary.find(&service.key()),
            service,
        }
    }
}
