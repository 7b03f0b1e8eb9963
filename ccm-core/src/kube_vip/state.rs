//! What is known of this cluster's kube-vip.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use super::lease::Lease;
use crate::{Cluster, Index, Service, Store};

/// The term under which the index has every Service that may be announced.
pub(super) const ANY: &str = "";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Election {
    /// One Node announces every address.
    Leader,
    /// Each Service has a Lease, whose holder announces it.
    Service,
    /// Every Node announces, as BGP allows.
    None,
}

/// The kube-vip of this cluster. Clones share everything.
#[derive(Clone)]
pub struct KubeVip {
    pub(super) cluster: Cluster,
    pub(super) election: Election,
    /// `None` unless kube-vip elects a Node for each Service.
    pub(super) leases: Option<Store<Lease>>,
    /// Under that election, the Services that may be announced, by each of their addresses.
    pub(super) announced: Arc<Index<Service>>,
    /// The Leases that must not exist for a while, and until when.
    pub(super) withheld: Arc<Mutex<BTreeMap<String, Instant>>>,
    pub(super) is_given: fn(&Service) -> bool,
}

impl KubeVip {
    /// Whether kube-vip elects a Node for each Service, and so announces only what `is_given`.
    pub fn elects(&self) -> bool {
        self.leases.is_some()
    }

    /// Under an election for each Service, the others that are announced at one of these addresses.
    pub(super) fn sharers(&self, service: &Service, addresses: &[String]) -> Vec<Arc<Service>> {
        let all = addresses.iter().flat_map(|address| self.announced.find(address));
        all.filter(|other| other.metadata.uid != service.metadata.uid).collect()
    }
}
