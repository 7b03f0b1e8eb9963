//! Allocates addresses one Service at a time, from an index that follows the cluster's Services,
//! and wakes those that wait for an address.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;

use ccm_core::{AddressClaim, Change, Cluster, Locked, Node, Result, Service, Store};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;

use super::desired::{Desired, choose};
use super::index::Index;
use super::kept::{self, ConfigMap, Kept};
use super::site::Site;
use crate::pool::Pool;

/// Watches nothing until it is first used, so that a new leader starts from a fresh listing.
#[derive(Default)]
pub(crate) struct Allocator {
    store: OnceLock<Store<ConfigMap>>,
    state: OnceLock<(Arc<Mutex<Allocations>>, JoinSet<()>)>,
    /// The labels of the metrics that have been reported, which outlive a pool.
    pub(super) reported: Mutex<BTreeSet<(String, &'static str)>>,
}

pub(super) struct Allocations {
    pub(super) index: Index,
    pub(super) kept: Kept,
    nodes_by_address: ccm_core::Index<Node>,
    /// The keys of the Services that lack an address which another may give up.
    waiting: BTreeSet<String>,
    service_changes: UnboundedReceiver<Change<Service>>,
    kept_changes: UnboundedReceiver<Change<ConfigMap>>,
    cluster: Cluster,
}

impl Allocator {
    pub(super) fn store(&self, cluster: &Cluster) -> &Store<ConfigMap> {
        self.store.get_or_init(|| kept::store(cluster.kube()))
    }

    pub(super) fn is_started(&self) -> bool {
        self.state.get().is_some()
    }

    /// Runs `work` alone, on an index that has every change that the caches have.
    pub(super) async fn with<T>(
        &self,
        cluster: &Cluster,
        work: impl FnOnce(&mut Allocations) -> Result<T>,
    ) -> Result<T> {
        let store = self.store(cluster);
        tokio::try_join!(cluster.services().synced(), cluster.nodes().synced(), store.synced())?;
        cluster.id()?;
        kept::check_readable(store, cluster)?;
        let (allocations, _follower) = self.state.get_or_init(|| {
            let allocations = Arc::new(Mutex::new(Allocations {
                index: Index::default(),
                kept: Kept::default(),
                nodes_by_address: cluster.nodes().index(addresses_of),
                waiting: BTreeSet::new(),
                service_changes: cluster.services().changes(),
                kept_changes: store.changes(),
                cluster: cluster.clone(),
            }));
            (allocations.clone(), ccm_core::spawn_vital(follow(allocations)))
        });
        let mut allocations = allocations.locked();
        while let Ok(change) = allocations.service_changes.try_recv() {
            allocations.handle_service(change);
        }
        while let Ok(change) = allocations.kept_changes.try_recv() {
            allocations.handle_kept(&change);
        }
        let result = work(&mut allocations);
        allocations.wake_the_waiting();
        result
    }
}

fn addresses_of(node: &Node) -> Vec<String> {
    let reported = node.status.addresses.iter().filter_map(|address| address.ip());
    reported.chain(node.provided_ips().unwrap_or_default()).map(|ip| ip.to_string()).collect()
}

/// A change is received and handled under one lock, so that [`Allocator::with`] never misses one
/// that is on its way in.
async fn follow(allocations: Arc<Mutex<Allocations>>) {
    std::future::poll_fn(|context| {
        let mut allocations = allocations.locked();
        while let Poll::Ready(Some(change)) = allocations.service_changes.poll_recv(context) {
            allocations.handle_service(change);
        }
        while let Poll::Ready(Some(change)) = allocations.kept_changes.poll_recv(context) {
            allocations.handle_kept(&change);
        }
        allocations.wake_the_waiting();
        Poll::Pending
    })
    .await
}

impl Allocations {
    pub(super) fn at_site<T>(
        &mut self,
        service: &Service,
        claim: &AddressClaim,
        pools: &[Pool],
        work: impl FnOnce(&mut Site<'_>) -> T,
    ) -> T {
        let nodes = &self.nodes_by_address;
        let node_at = |address: IpAddr| {
            nodes.find(&address.to_string()).first().map(|node| node.name().to_owned())
        };
        work(&mut Site {
            service,
            claim,
            pools,
            index: &mut self.index,
            kept: &self.kept,
            node_at: &node_at,
        })
    }

    /// A Service that does not get all that it asks for is woken when an address is freed.
    pub(super) fn choose_or_wait(
        &mut self,
        service: &Service,
        claim: &AddressClaim,
        pools: &[Pool],
    ) -> Result<Desired> {
        let desired = self.at_site(service, claim, pools, choose);
        if desired.as_ref().map_or(true, |desired| desired.is_partial) {
            self.waiting.insert(service.key());
        }
        desired
    }

    fn handle_service(&mut self, Change { key, old, new, .. }: Change<Service>) {
        let is_replaced = |old: &Arc<Service>| {
            new.as_ref().is_none_or(|new| new.metadata.uid != old.metadata.uid)
        };
        if let Some(old) = old.filter(is_replaced) {
            self.index.forget(&old);
        }
        match new {
            Some(new) => self.index.observe(&new),
            None => _ = self.waiting.remove(&key),
        }
    }

    fn handle_kept(&mut self, change: &Change<ConfigMap>) {
        self.kept = Kept::read(change.new.as_deref(), &self.cluster.id().unwrap_or_default());
        self.index.loosen();
    }

    fn wake_the_waiting(&mut self) {
        if self.index.take_loosened() {
            std::mem::take(&mut self.waiting).iter().for_each(|key| self.cluster.wake_service(key));
        }
    }
}
