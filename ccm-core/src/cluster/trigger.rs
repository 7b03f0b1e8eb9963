//! The two reasons to look at an object: it has changed, or a provider says that its cloud side has.

use std::sync::{Arc, Mutex};

use tokio::sync::mpsc;

use super::cache::Change;
use super::store::Store;
use crate::{Locked, Object};

pub(crate) enum Trigger<K> {
    Changed(Change<K>),
    /// The cloud side of the object with this key has changed.
    Key(String),
    /// That of any object may have.
    All,
}

/// The triggers from the cloud's side, for one kind of object. Every follower gets each one.
#[derive(Clone, Default)]
pub(super) struct Triggers(Arc<Mutex<Vec<mpsc::UnboundedSender<Option<String>>>>>);

impl Triggers {
    /// `None` stands for all of the kind.
    pub fn send(&self, key: Option<&str>) {
        self.0.locked().retain(|follower| follower.send(key.map(str::to_owned)).is_ok());
    }

    pub async fn follow<K: Object>(&self, store: &Store<K>, mut handle: impl FnMut(Trigger<K>)) {
        let ((sender, mut keys), mut changes) = (mpsc::unbounded_channel(), store.changes());
        self.0.locked().push(sender);
        // Handled without yielding, so that all are queued before a worker starts, and one listing of
        // the cloud is recent enough for all of them.
        while let Ok(change) = changes.try_recv() {
            handle(Trigger::Changed(change));
        }
        loop {
            handle(tokio::select! {
                biased;
                Some(change) = changes.recv() => Trigger::Changed(change),
                Some(key) = keys.recv() => key.map_or(Trigger::All, Trigger::Key),
            });
        }
    }
}
