//! Allocates addresses one Service at a time, from an index that follows the cluster's Services,
//! and wakes those that wait for an address.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::Duration;

use ccm_core::{AddressClaim, Change, Cluster, Locked, Node, Result, Service};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;

use super::index::Index;
use super::kept::{ConfigMap, Kept, Record, Records};
use super::site::Site;
use crate::pool::Pool;

const RECORDS_PERIOD: Duration = Duration::from_secs(5);

/// The pools of one cloud-config, and the allocator that draws from them.
#[derive(Clone)]
pub(crate) struct Pools {
    pub(crate) pools: Arc<[Pool]>,
    pub(crate) cluster: Cluster,
    pub(crate) allocator: Arc<Allocator>,
    pub(crate) waits_for_kube_vip: bool,
}

/// Watches nothing until it is first used, so that a new leader starts from a fresh listing.
#[derive(Default)]
pub(crate) struct Allocator {
    records: OnceLock<Records>,
    state: OnceLock<(Arc<Mutex<Allocations>>, JoinSet<()>)>,
    /// The labels of the metrics that have been reported, which outlive a pool.
    pub(super) reported: Mutex<BTreeSet<(String, &'static str)>>,
}

pub(super) struct Allocations {
    pub(super) index: Index,
    pub(super) kept: Kept,
    nodes_by_address: ccm_core::Index<Node>,
    service_changes: UnboundedReceiver<Change<Service>>,
    kept_changes: UnboundedReceiver<Change<ConfigMap>>,
    cluster: Cluster,
}

impl Pools {
    pub(super) fn records(&self) -> &Records {
        self.allocator.records.get_or_init(|| Records::new(self.cluster.kube()))
    }

    pub(super) fn is_started(&self) -> bool {
        self.allocator.state.get().is_some()
    }

    /// Runs `work` alone, on an index that has every change that the caches have.
    pub(super) async fn with<T>(&self, work: impl FnOnce(&mut Allocations) -> T) -> Result<T> {
        let (cluster, store) = (&self.cluster, &self.records().store);
        tokio::try_join!(cluster.read_id(), cluster.nodes().synced(), store.synced())?;
        self.records().check_readable(cluster)?;
        let (allocations, _follower) = self.allocator.state.get_or_init(|| {
            let allocations = Arc::new(Mutex::new(Allocations {
                index: Index::default(),
                kept: Kept::default(),
                nodes_by_address: cluster.nodes().index(addresses_of),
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
            allocations.handle_kept(change);
        }
        let result = work(&mut allocations);
        allocations.wake_the_waiting();
        Ok(result)
    }

    /// As [`with`](Self::with), on the site as `service` sees it.
    pub(super) async fn at_site<T>(
        &self,
        service: &Service,
        claim: &AddressClaim,
        work: impl FnOnce(&mut Site<'_>) -> T,
    ) -> Result<T> {
        let (pools, name) = (&self.pools, claim.name().map(|(_, name)| name));
        let at_site = |Allocations { index, kept, nodes_by_address, .. }: &mut Allocations| {
            let node_at = &|address: IpAddr| {
                nodes_by_address.find(&address.to_string()).first().map(|it| it.name().to_owned())
            };
            work(&mut Site { service, name, sharers: claim.sharers(), pools, index, kept, node_at })
        };
        self.with(at_site).await
    }

    pub(super) async fn write_records(
        &self,
        remove: Option<Record>,
        put: Option<Record>,
    ) -> Result<()> {
        let last = self.with(|it| it.kept.map.clone()).await?;
        self.records().write(&self.cluster, last.as_deref(), remove, put).await
    }

    /// Restores the ConfigMap if it is deleted, and keeps its records declared: they may have been
    /// restored or written by an earlier release. It never returns.
    pub(crate) async fn guard_records(self) {
        let store = &self.records().store;
        tokio::join!(store.ready(), self.cluster.services().ready());
        loop {
            if (self.is_started() || !store.all().is_empty())
                && !store.is_forbidden()
                && let Err(error) = self.write_records(None, None).await
            {
                tracing::warn!("{error}");
            }
            tokio::time::sleep(RECORDS_PERIOD).await;
        }
    }
}

fn addresses_of(node: &Node) -> Vec<String> {
    let reported = node.status.addresses.iter().filter_map(|address| address.ip());
    reported.chain(node.provided_ips().unwrap_or_default()).map(|ip| ip.to_string()).collect()
}

/// A change is received and handled under one lock, so that [`Pools::with`] never misses one
/// that is on its way in.
async fn follow(allocations: Arc<Mutex<Allocations>>) {
    std::future::poll_fn(|context| {
        let mut allocations = allocations.locked();
        while let Poll::Ready(Some(change)) = allocations.service_changes.poll_recv(context) {
            allocations.handle_service(change);
        }
        while let Poll::Ready(Some(change)) = allocations.kept_changes.poll_recv(context) {
            allocations.handle_kept(change);
        }
        allocations.wake_the_waiting();
        Poll::Pending
    })
    .await
}

impl Allocations {
    fn handle_service(&mut self, Change { old, new, .. }: Change<Service>) {
        let is_replaced = |old: &Arc<Service>| {
            new.as_ref().is_none_or(|new| new.metadata.uid != old.metadata.uid)
        };
        old.filter(is_replaced).inspect(|old| self.index.forget(old));
        new.inspect(|new| self.index.observe(new));
    }

    /// The records of a ConfigMap that is deleted stay in force, and are written again.
    fn handle_kept(&mut self, change: Change<ConfigMap>) {
        if let Some(map) = change.new {
            self.kept = Kept::read(map, &self.cluster.id().unwrap_or_default());
            self.index.loosen();
        }
    }

    fn wake_the_waiting(&mut self) {
        self.index.take_due().iter().for_each(|key| self.cluster.wake_service(key));
    }
}
