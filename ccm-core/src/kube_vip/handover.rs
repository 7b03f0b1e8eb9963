//! Makes a Node give up an address when it loses the address's Lease.
//!
//! kube-vip keeps the address bound if it knows another Service there. That may be one that shares
//! the address or was refused it, and also one that has gone, since kube-vip forgets a Service only
//! when its address changes. The Node lets go once an edit makes kube-vip start the Service afresh.

use std::collections::{BTreeMap, BTreeSet};

use super::lease::Lease;
use super::leases::{LEASE_NAME, PREFIX};
use super::service::{Edit, addresses_of};
use crate::config::Annotation;
use crate::{Meta, Service};

/// kube-vip starts afresh when this text changes, and reads both "false" and "0" as its default.
const DDNS: &str = "kube-vip.io/ddns";

pub(super) const HANDOVERS: Annotation = Annotation::new(
    "ccm.k8s.rs/lease-handovers",
    "written by the controller",
    "none",
    "The UID of kube-vip's Lease, and how often its holder has changed. Written only if a second Service shares the address, asks for it or had it",
);

/// What kube-vip remembers, as far as this process has seen.
#[derive(Default)]
pub(super) struct Known {
    /// The addresses at which it last saw each Service, by the Service's UID.
    addresses: BTreeMap<String, Vec<String>>,
    /// Its election for a shared Lease can go on after the Services have gone, and the next Service
    /// of that name then joins it as a sharer.
    shared_leases: BTreeSet<String>,
}

impl Known {
    /// Takes each version of a LoadBalancer Service.
    pub fn note(&mut self, service: &Service) {
        match addresses_of(service) {
            none if none.is_empty() => self.addresses.remove(&service.metadata.uid),
            addresses => self.addresses.insert(service.metadata.uid.clone(), addresses),
        };
        let joined = service.metadata.annotation(LEASE_NAME);
        let joined = joined.filter(|key| key.contains(PREFIX) && !key.contains('.'));
        self.shared_leases.extend(joined.map(str::to_owned));
    }

    /// The addresses and the Leases that kube-vip takes to be shared.
    pub fn shared(&self) -> BTreeSet<&String> {
        let mut seen = BTreeSet::new();
        let addresses = self.addresses.values().flatten().filter(|it| !seen.insert(*it));
        addresses.chain(&self.shared_leases).collect()
    }
}

pub(super) enum Handover {
    /// Records how often the Lease has changed hands.
    Note(Edit),
    /// Starts the Services at the address afresh. Their Lease has to be deleted first, or a Node
    /// could win it for a Service that it is just stopping.
    Restart(Edit),
}

impl Handover {
    /// Of the Services that share an address, only the oldest asks for a restart.
    pub fn due(
        service: &Service,
        lease: &Lease,
        shared: &BTreeSet<&String>,
        is_oldest: bool,
    ) -> Option<Self> {
        let (noted, uid) = (HANDOVERS.get(&service.metadata), &lease.metadata.uid);
        // The annotation stays, since kube-vip's memory outlasts this process.
        let is_shared = noted.is_some()
            || shared.contains(&lease.metadata.key())
            || addresses_of(service).iter().any(|it| shared.contains(it));
        let now = format!("{uid}={}", lease.spec.lease_transitions);
        if !is_shared || lease.holder().is_none() || noted == Some(&now) {
            return None;
        }
        if !is_oldest || noted.is_none_or(|it| !it.starts_with(uid)) {
            return Some(Self::Note((HANDOVERS.name(), Some(now))));
        }
        let Meta { namespace, name, .. } = &service.metadata;
        let (key, value) = match (service.is_local(), service.metadata.annotation(DDNS)) {
            (false, _) => (LEASE_NAME, format!("{namespace}/{PREFIX}{name}.{uid:.8}")),
            (true, None | Some("0")) => (DDNS, "false".into()),
            (true, Some("false")) => (DDNS, "0".into()),
            (true, Some(_)) => return None,
        };
        Some(Self::Restart((key, Some(value))))
    }
}
