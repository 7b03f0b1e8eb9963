//! Which Services name each address, and the lock that each name has.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use super::ownership::{self, Duty};
use super::status;
use crate::cloud::address::claim::{AddressClaim, Claimant, Order};
use crate::cloud::address::name::Naming;
use crate::cluster::ClassFilter;
use crate::config::Annotation;
use crate::executor::locks::Locks;
use crate::{Cluster, Goal, Index, Orphan, Profile, Service};

/// One controller or command has one, which outlives a reload.
pub(crate) struct Names {
    /// `None` on a cloud that has no named addresses.
    keep: Option<Annotation>,
    services: Arc<Index<Service>>,
    classes: ClassFilter,
    /// The locks that whole plans hold: one for each name, and those that providers ask for.
    pub locks: Locks,
    /// The keys of the Services whose address could not take the name that they ask for.
    pub denied: Mutex<BTreeSet<Arc<str>>>,
}

impl Names {
    pub fn new(cluster: &Cluster, profile: &Profile) -> Self {
        let keep = profile.keep_address();
        // A Service is found by the name of its address, and by the number.
        let key = move |it: &Service| {
            let numbers = it.ingress().iter().filter_map(|ingress| ingress.ip.clone());
            numbers.chain(keep.and_then(|keep| Naming::key(it, &keep))).collect()
        };
        let (services, classes) =
            (Arc::new(cluster.services().index(key)), cluster.classes.clone());
        Self { keep, services, classes, locks: Locks::default(), denied: Mutex::default() }
    }

    /// The `namespace/name` of the address that the Service names.
    pub fn of(&self, service: &Service) -> Option<String> {
        Naming::key(service, self.keep.as_ref()?)
    }

    /// The same, if the Service asks to keep that address.
    pub fn kept_by(&self, service: &Service) -> Option<String> {
        self.of(service)
            .filter(|_| self.keep.is_some_and(|it| Naming::of(service, &it).keep == Some(true)))
    }

    /// Every Service that names this address.
    pub fn services(&self, key: &str) -> Vec<Arc<Service>> {
        self.services.find(key)
    }

    /// The first of these Services that uses the orphan's address.
    pub fn user<'a>(&self, orphan: &Orphan, services: &'a [Arc<Service>]) -> Option<&'a Service> {
        orphan.named.as_ref()?;
        services.iter().map(|it| &**it).find(|it| orphan.is_used_by(it, self.of(it).as_deref()))
    }

    /// `order` counts only if the goal concerns an orphan.
    pub fn claim(&self, goal: Goal<'_>, order: &Order, id: &str, name: &str) -> AddressClaim {
        let (keep, services, classes) = (self.keep, self.services.clone(), self.classes.clone());
        let naming = move |it: &Service| keep.map(|keep| Naming::of(it, &keep)).unwrap_or_default();
        let claimant = match goal {
            Goal::Serve(it) => Claimant::Live(it.service.clone(), naming(&it.service)),
            Goal::Delete(service) => Claimant::Leaving(Arc::new(service.clone()), naming(service)),
            Goal::Discard(orphan) => Claimant::Operator(order.clone(), orphan.named.clone()),
        };
        // A paused Service keeps its load balancer even while it is being deleted. One that was
        // never served holds no address, since nothing would release that when it goes.
        let is_live = move |service: &Arc<Service>| {
            let duty = ownership::duty(service, &classes);
            let was_served = status::has_finalizer(service) || !service.ingress().is_empty();
            match ownership::is_paused(service) {
                true => duty.is_some() && was_served,
                false => duty == Some(Duty::Serve),
            }
        };
        let sharers = move |key: &str| {
            let live = services.find(key).into_iter().filter(&is_live);
            live.map(|service| (service.clone(), naming(&service))).collect()
        };
        let (cluster_id, cluster_name, sharers) =
            (id.to_owned(), name.to_owned(), Arc::new(sharers));
        AddressClaim { claimant, cluster_id, cluster_name, sharers, found_it_kept: false }
    }
}
