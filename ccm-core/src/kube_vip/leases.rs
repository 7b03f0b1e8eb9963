//! The Leases on which kube-vip elects a Node for each Service.
//!
//! Our charts give kube-vip no right to create one. So it binds nothing until we have accepted the
//! address and created the Lease, and it lets the address go when we delete the Lease.

use std::time::Duration;

use tokio::time::Instant;

use super::service::{Edit, addresses_of, birth};
use super::state::KubeVip;
use crate::object::label_value;
use crate::{Cluster, Locked, Meta, Service};

/// The annotation that names a Service's Lease. kube-vip refuses it under the policy `Local`.
pub(super) const LEASE_NAME: &str = "kube-vip.io/leaseName";
/// Without that annotation, the Lease has this prefix and the Service's name.
pub(super) const PREFIX: &str = "kubevip-";

/// A Lease is withheld for its own duration, up to this, and for the time that its deletion may wait.
const LONGEST_WITHHELD: Duration = Duration::from_secs(60);
const GRACE: Duration = Duration::from_secs(1);

/// The label of the Leases that we created. Its value tells two controllers' Leases apart.
pub(super) fn label(cluster: &Cluster) -> [String; 2] {
    let class = cluster.classes.class.as_deref().unwrap_or("none");
    ["ccm.k8s.rs/announces-class".to_owned(), label_value(class, '-')]
}

/// The `namespace/name` of the Service's Lease.
pub(super) fn lease_of(service: &Service) -> String {
    let Meta { namespace, name, .. } = &service.metadata;
    match service.metadata.annotation(LEASE_NAME).unwrap_or_default() {
        "" => format!("{namespace}/{PREFIX}{name}"),
        key if key.contains('/') => key.to_owned(),
        lease => format!("{namespace}/{lease}"),
    }
}

impl KubeVip {
    /// Starts a new election for a Service whose address or policy has changed.
    ///
    /// v1.2.3 then tears the Service down and builds it up at the same time. The holder can end up
    /// renewing the Lease and announcing nothing, until it loses the Lease.
    pub(super) fn elect_again(&self, old: &Service, new: &Service) {
        let (key, addresses) = (lease_of(new), addresses_of(new));
        let has_changed = old.is_local() != new.is_local() || addresses_of(old) != addresses;
        // A Service's first address tears nothing down, although its Lease may be held by now.
        let has_changed = has_changed && !addresses_of(old).is_empty();
        // A holder that loses the Lease of a shared address would keep that address, and a Lease
        // that the Service names may be another's.
        if has_changed
            && new.metadata.annotation(LEASE_NAME).is_none()
            && self.sharers(new, &addresses).is_empty()
            && let Some(lease) = self.leases.as_ref().and_then(|store| store.get(&key))
            && lease.holder().is_some()
        {
            let time = lease.duration().min(LONGEST_WITHHELD) + GRACE;
            self.withheld.locked().insert(key, Instant::now() + time);
        }
    }

    /// The edit that gives a Service the same Lease as the others at these addresses.
    ///
    /// kube-vip drops an address for a moment when its Lease changes. So a Service that joins takes
    /// the Lease that is in use, and keeps it after the Service that it is named for has gone.
    pub(super) fn lease_edit(&self, service: &Service, addresses: &[String]) -> Option<Edit> {
        let (others, present) = (self.sharers(service, addresses), lease_of(service));
        let is_new = addresses != addresses_of(service);
        let earlier = others.iter().filter(|it| is_new || birth(it) < birth(service));
        if let Some(first) = earlier.min_by_key(|it| birth(it)).filter(|_| !service.is_local()) {
            return (lease_of(first) != present).then(|| (LEASE_NAME, Some(lease_of(first))));
        }
        // A name of another form is one that the user chose.
        let (namespace, name) = service.metadata.annotation(LEASE_NAME)?.split_once('/')?;
        let lender = format!("{namespace}/{}", name.strip_prefix(PREFIX)?);
        let is_elsewhere = self.cluster.services().get(&lender).is_some_and(|it| {
            it.is_load_balancer()
                && addresses_of(&it).iter().any(|it| !addresses.contains(it))
                && others.iter().all(|other| other.key() != lender)
        });
        (is_new || is_elsewhere || service.is_local()).then_some((LEASE_NAME, None))
    }
}
