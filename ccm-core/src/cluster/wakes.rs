//! The two reasons to look at an object: it has changed, or a provider says that its cloud side has.

use std::sync::{Arc, Mutex};

use tokio::sync::mpsc;

use crate::{Change, Locked, Object, Store};

pub(crate) enum Cue<K> {
    Changed(Change<K>),
    /// The object with this key.
    Woken(String),
    AllWoken,
}

/// The wakes for one kind of object. Every follower gets each one.
#[derive(Clone, Default)]
pub(super) struct Wakes(Arc<Mutex<Vec<mpsc::UnboundedSender<Option<String>>>>>);

impl Wakes {
    /// `None` wakes all of the kind.
    pub fn send(&self, key: Option<&str>) {
        self.0.locked().retain(|follower| follower.send(key.map(str::to_owned)).is_ok());
    }

    pub async fn follow<K: Object>(&self, store: &Store<K>, mut take: impl FnMut(Cue<K>)) {
        let ((sender, mut wakes), mut changes) = (mpsc::unbounded_channel(), store.changes());
        self.0.locked().push(sender);
        // Taken without yielding, so that all are queued before a worker starts, and one listing of
        // the cloud is recent enough for all of them.
        while let Ok(change) = changes.try_recv() {
            take(Cue::Changed(change));
        }
        loop {
            take(tokio::select! {
                Some(change) = changes.recv() => Cue::Changed(change),
                Some(key) = wakes.recv() => key.map_or(Cue::AllWoken, Cue::Woken),
            });
        }
    }
}
