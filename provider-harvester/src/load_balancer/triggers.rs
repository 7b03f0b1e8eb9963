//! Has a Service planned again when something that its plan depends on changes elsewhere.

use std::sync::Arc;

use ccm_core::{Change, Service, kube_vip};

use super::desired::network_of;
use super::observe::Observer;
use super::ownership::{address_of, made_under, mark_of, service_of};
use super::{annotations, sharing};
use crate::api::Balancer;

/// It never returns.
pub async fn follow(observer: Arc<Observer>) {
    let mut balancers = observer.host.balancers.changes();
    let (mut services, mut mappings) =
        (observer.cluster.services().changes(), observer.mapping.changes());
    loop {
        tokio::select! {
            biased;
            Some(change) = balancers.recv() => if !change.is_initial {
                balancer_changed(&observer, change);
            },
            Some(change) = services.recv() => if !change.is_initial {
                service_changed(&observer, &change);
            },
            Some(change) = mappings.recv() => if !change.is_initial {
                mapping_changed(&observer);
            },
        }
    }
}

fn balancer_changed(observer: &Observer, change: Change<Balancer>) {
    observer.record_change();
    let (cluster, id) = (&observer.cluster, observer.cluster.id().ok());
    // The old state too, in case someone changed the labels that name the Service.
    for balancer in [change.old, change.new].into_iter().flatten() {
        let users = observer.users_by_address.find(&balancer.allocated_ip);
        let is_from_pool = balancer.ipam == "pool";
        users.iter().filter(|_| is_from_pool).for_each(|user| cluster.wake_service(&user.key()));
        let Some(service) = service_of(&balancer).and_then(|key| cluster.services().get(&key))
        else {
            continue;
        };
        if made_under(&balancer, &service, &observer.config).is_some()
            || mark_of(&balancer) == id.as_deref()
        {
            cluster.wake_service(&service.key());
        }
    }
}

fn service_changed(observer: &Observer, change: &Change<Service>) {
    let (old, new) = (change.old.as_deref(), change.new.as_deref());
    if old.map(what_is_shared) == new.map(what_is_shared) {
        return;
    }
    let primaries = [old, new].into_iter().flatten().flat_map(sharing::primaries_of);
    // The service controller notices the change of this Service by itself.
    let mut concerned = observer.secondaries_by_primary.find(&change.key);
    for primary in primaries {
        observer.cluster.wake_service(&primary);
        // A secondary that is Ready is not woken, or it would be refused its port along with the
        // Service that has just asked for it.
        let siblings = observer.secondaries_by_primary.find(&primary);
        concerned.extend(siblings.into_iter().filter(|it| kube_vip::reason(it) != Some("Ready")));
    }
    concerned.iter().for_each(|secondary| observer.cluster.wake_service(&secondary.key()));
}

fn mapping_changed(observer: &Observer) {
    let services = observer.cluster.services().all().into_iter();
    services
        .filter(|service| !network_of(service).is_empty())
        .for_each(|service| observer.cluster.wake_service(&service.key()));
}

/// What others on a Service's address depend on.
fn what_is_shared(service: &Service) -> impl PartialEq {
    let (meta, spec, primary) = (&service.metadata, &service.spec, annotations::PRIMARY);
    let role = (primary.get(meta), meta.label(primary.name()), meta.is_terminating());
    (&meta.uid, &spec.kind, &spec.ports, address_of(service), network_of(service), role)
}
