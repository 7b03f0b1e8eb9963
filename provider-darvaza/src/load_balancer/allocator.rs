//! Allocates addresses one Service at a time, from an index that follows the cluster's Services,
//! and wakes those that wait for an address.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;

use ccm_core::{Change, Cluster, Locked, Result, Service};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;

use super::desired::{Choice, choose};
use super::index::Index;
use crate::pool::Pool;

/// Watches nothing until it is first used, so that a new leader starts from a fresh listing.
#[derive(Default)]
pub(crate) struct Allocator(OnceLock<(Arc<Mutex<Allocations>>, JoinSet<()>)>);

pub(super) struct Allocations {
    pub(super) index: Index,
    /// The keys of the Services that lack an address which another may give up.
    waiting: BTreeSet<String>,
    changes: UnboundedReceiver<Change<Service>>,
    cluster: Cluster,
}

impl Allocator {
    /// Runs `work` alone, on an index that has every change the Service cache has.
    pub(super) async fn with<T>(
        &self,
        cluster: &Cluster,
        work: impl FnOnce(&mut Allocations) -> Result<T>,
    ) -> Result<T> {
        cluster.services().synced().await?;
        let (allocations, _follower) = self.0.get_or_init(|| {
            let (changes, cluster) = (cluster.services().changes(), cluster.clone());
            let allocations = Arc::new(Mutex::new(Allocations {
                index: Index::default(),
                waiting: BTreeSet::new(),
                changes,
                cluster,
            }));
            (allocations.clone(), JoinSet::from_iter([follow(allocations)]))
        });
        let mut allocations = allocations.locked();
        while let Ok(change) = allocations.changes.try_recv() {
            allocations.handle_event(change);
        }
        let result = work(&mut allocations);
        allocations.wake_the_waiting();
        result
    }
}

/// A change is received and handled under one lock, so that [`Allocator::with`] never misses one
/// that is on its way in.
async fn follow(allocations: Arc<Mutex<Allocations>>) {
    std::future::poll_fn(|context| {
        let mut allocations = allocations.locked();
        while let Poll::Ready(change) = allocations.changes.poll_recv(context) {
            let Some(change) = change else { return Poll::Ready(()) };
            allocations.handle_event(change);
        }
        Poll::Pending
    })
    .await;
}

impl Allocations {
    /// A Service that does not get all that it asks for is woken when an address is freed.
    pub(super) fn choose_or_wait<'a>(
        &mut self,
        service: &Service,
        pools: &'a [Pool],
    ) -> Result<Vec<Choice<'a>>> {
        let choices = choose(service, pools, &self.index);
        if !choices.as_ref().is_ok_and(|choices| choices.len() >= service.spec.ip_families.len()) {
            self.waiting.insert(service.key());
        }
        choices
    }

    fn handle_event(&mut self, Change { key, old, new, .. }: Change<Service>) {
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
        self.wake_the_waiting();
    }

    fn wake_the_waiting(&mut self) {
        if self.index.take_loosened() {
            std::mem::take(&mut self.waiting).iter().for_each(|key| self.cluster.wake_service(key));
        }
    }
}
