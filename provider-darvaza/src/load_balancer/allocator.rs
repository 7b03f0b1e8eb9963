//! Allocates addresses one Service at a time, from an index that follows the cluster's Services,
//! and wakes those that wait for an address.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ccm_core::kube_vip::KubeVip;
use ccm_core::{AddressClaim, Change, Cluster, Locked, Node, Result, Service, Store};
use tokio::sync::mpsc::UnboundedReceiver;

use super::annotations::sharing_key;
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
    pub(crate) kube_vip: KubeVip,
    pub(crate) waits_for_kube_vip: bool,
}

/// Watches nothing until it is first used, so that a new leader starts from a fresh listing.
#[derive(Default)]
pub(crate) struct Allocator {
    records: OnceLock<Records>,
    state: OnceLock<Mutex<Allocations>>,
    /// The labels of the metrics that have been reported, which outlive a pool.
    pub(super) reported: Mutex<BTreeSet<(String, &'static str)>>,
}

pub(super) struct Allocations {
    pub(super) index: Index,
    pub(super) kept: Kept,
    nodes_by_address: ccm_core::Index<Node>,
    services_by_sharing_key: ccm_core::Index<Service>,
    service_changes: UnboundedReceiver<Change<Service>>,
    kept_changes: UnboundedReceiver<Change<ConfigMap>>,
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
        let (id, ..) =
            tokio::try_join!(cluster.read_id(), cluster.nodes().synced(), store.synced())?;
        self.records().check_readable(cluster)?;
        let start = || Mutex::new(Allocations::new(cluster, store));
        let mut allocations = self.allocator.state.get_or_init(start).locked();
        allocations.catch_up(&id);
        let result = work(&mut allocations);
        allocations.index.take_due().iter().for_each(|key| cluster.wake_service(key));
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
        let at_site = |it: &mut Allocations| {
            let node_at = &|address: IpAddr| {
                Some(it.nodes_by_address.find(&address.to_string()).first()?.name().to_owned())
            };
            let key_sharers = sharing_key(service).map(|key| it.services_by_sharing_key.find(key));
            let (sharers, key_sharers) = (claim.sharers(), key_sharers.unwrap_or_default());
            let (index, kept) = (&mut it.index, &it.kept);
            work(&mut Site { service, name, sharers, key_sharers, pools, index, kept, node_at })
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

    /// Wakes the waiting Services when another Service or a record lets an address go. It never
    /// returns.
    pub(crate) async fn follow(self) {
        let (mut services, mut maps) =
            (self.cluster.services().changes(), self.records().store.changes());
        loop {
            tokio::select! {
                biased;
                _ = services.recv() => {}
                _ = maps.recv() => {}
            }
            // Every plan meets the same failure, and reports it.
            self.with(|_| ()).await.ok();
        }
    }

    /// Restores the ConfigMap if it is deleted, and keeps its records declared: they may have been
    /// restored or written by an earlier release. It never returns.
    pub(crate) async fn guard_records(self) {
        let store = &self.records().store;
        tokio::join!(store.ready(), self.cluster.services().ready());
        loop {
            if !store.is_forbidden()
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

impl Allocations {
    fn new(cluster: &Cluster, records: &Store<ConfigMap>) -> Self {
        let keys = |it: &Service| Vec::from_iter(sharing_key(it).map(str::to_owned));
        Self {
            index: Index::default(),
            kept: Kept::default(),
            nodes_by_address: cluster.nodes().index(addresses_of),
            services_by_sharing_key: cluster.services().index(keys),
            service_changes: cluster.services().changes(),
            kept_changes: records.changes(),
        }
    }

    fn catch_up(&mut self, cluster_id: &str) {
        while let Ok(Change { old, new, is_initial, .. }) = self.service_changes.try_recv() {
            let uid = new.as_ref().map(|new| &new.metadata.uid);
            old.filter(|old| Some(&old.metadata.uid) != uid).inspect(|old| self.index.forget(old));
            new.inspect(|new| self.index.observe(new, is_initial));
        }
        // The records of a ConfigMap that is deleted stay in force, and are written again.
        let changes = std::iter::from_fn(|| self.kept_changes.try_recv().ok());
        if let Some(map) = changes.filter_map(|change| change.new).last() {
            let old = std::mem::replace(&mut self.kept, Kept::read(map, cluster_id));
            // A restore of etcd, or an edit by hand, may have undone what a Service asks for.
            let undone =
                old.by_key.iter().filter(|(key, it)| self.kept.by_key.get(*key) != Some(*it));
            undone.flat_map(|(_, it)| &it.addresses).for_each(|it| self.index.await_at(*it));
            self.index.loosen();
        }
    }
}
