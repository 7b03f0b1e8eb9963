//! Keeps the ledger level with the cluster's Services, and wakes those that wait for an address.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;

use ccm_core::{Change, Cluster, Locked, Result, Service};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;

use super::ledger::Ledger;

/// Watches nothing until it is first opened, so that a new leader starts from a fresh listing.
#[derive(Default)]
pub(crate) struct Register(OnceLock<(Arc<Mutex<Book>>, JoinSet<()>)>);

pub(super) struct Book {
    pub(super) ledger: Ledger,
    /// The keys of the Services that lack an address which another may give up.
    pub(super) waiting: BTreeSet<String>,
    changes: UnboundedReceiver<Change<Service>>,
    cluster: Cluster,
}

impl Register {
    /// Runs `work` alone, on a ledger that has every change the Service cache has.
    pub(super) async fn with<T>(
        &self,
        cluster: &Cluster,
        work: impl FnOnce(&mut Book) -> Result<T>,
    ) -> Result<T> {
        cluster.services().synced().await?;
        let (book, _follower) = self.0.get_or_init(|| {
            let (changes, cluster) = (cluster.services().changes(), cluster.clone());
            let book = Arc::new(Mutex::new(Book {
                ledger: Ledger::default(),
                waiting: BTreeSet::new(),
                changes,
                cluster,
            }));
            (book.clone(), JoinSet::from_iter([follow(book)]))
        });
        let mut book = book.locked();
        while let Ok(change) = book.changes.try_recv() {
            book.enter(change);
        }
        let result = work(&mut book);
        book.wake_the_waiting();
        result
    }
}

/// A change is received and entered under one lock, so that [`Register::with`] never misses one
/// that is on its way in.
async fn follow(book: Arc<Mutex<Book>>) {
    std::future::poll_fn(|context| {
        let mut book = book.locked();
        while let Poll::Ready(change) = book.changes.poll_recv(context) {
            let Some(change) = change else { return Poll::Ready(()) };
            book.enter(change);
        }
        Poll::Pending
    })
    .await;
}

impl Book {
    fn enter(&mut self, Change { key, old, new, .. }: Change<Service>) {
        let is_replaced = |old: &Arc<Service>| {
            new.as_ref().is_none_or(|new| new.metadata.uid != old.metadata.uid)
        };
        if let Some(old) = old.filter(is_replaced) {
            self.ledger.forget(&old);
        }
        match new {
            Some(new) => self.ledger.observe(&new),
            None => _ = self.waiting.remove(&key),
        }
        self.wake_the_waiting();
    }

    fn wake_the_waiting(&mut self) {
        if self.ledger.take_loosened() {
            std::mem::take(&mut self.waiting).iter().for_each(|key| self.cluster.wake_service(key));
        }
    }
}
