//! Has a Service planned again when something that its plan depends on changes elsewhere.

use ccm_core::{Change, Service};

use super::desired::{address_of, bears_cluster_name, network_of, service_of};
use super::{Balancers, keys, sharing};
use crate::api::Balancer;

impl Balancers {
    /// It never returns.
    pub async fn wake_services(self) {
        let mut balancers = self.host.balancers.changes();
        let (mut services, mut mappings) =
            (self.cluster.services().changes(), self.mapping.changes());
        loop {
            tokio::select! {
                Some(change) = balancers.recv() => self.balancer_changed(change),
                Some(change) = services.recv() => self.service_changed(change),
                Some(change) = mappings.recv() => if !change.is_initial {
                    self.mapping_changed();
                },
            }
        }
    }

    fn balancer_changed(&self, change: Change<Balancer>) {
        self.balancers_by_service.catch_up();
        // The old state too, in case someone changed the labels that name the Service.
        let versions =
            [change.old, change.new].into_iter().flatten().filter(|_| !change.is_initial);
        let ours = versions.filter(|balancer| bears_cluster_name(balancer, &self.settings));
        ours.filter_map(|balancer| service_of(&balancer))
            .for_each(|key| self.cluster.wake_service(&key));
    }

    fn service_changed(&self, change: Change<Service>) {
        self.secondaries_by_primary.catch_up();
        let (old, new) = (change.old.as_deref(), change.new.as_deref());
        if change.is_initial || old.map(what_is_shared) == new.map(what_is_shared) {
            return;
        }
        let primaries = [old, new].into_iter().flatten().flat_map(sharing::primaries_of);
        // The service controller notices the change of this Service by itself.
        let mut concerned = self.secondaries_by_primary.find(&change.key);
        for primary in primaries {
            self.cluster.wake_service(&primary);
            concerned.extend(self.secondaries_by_primary.find(&primary));
        }
        concerned.iter().for_each(|secondary| self.cluster.wake_service(&secondary.key()));
    }

    fn mapping_changed(&self) {
        let services = self.cluster.services().all().into_iter();
        services
            .filter(|service| !network_of(service).is_empty())
            .for_each(|service| self.cluster.wake_service(&service.key()));
    }
}

/// What others on a Service's address depend on.
fn what_is_shared(service: &Service) -> impl PartialEq {
    let (meta, spec) = (&service.metadata, &service.spec);
    let role = (keys::PRIMARY.get(meta), meta.label(keys::PRIMARY.name()), meta.is_terminating());
    (&meta.uid, &spec.kind, &spec.ports, address_of(service), network_of(service), role)
}
