//! Finds a store's objects by something other than their name.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use ccm_core::{Change, Locked, Object, Store};
use tokio::sync::mpsc::UnboundedReceiver;

/// It takes in the store's changes before each search, so it is never behind the store. Whoever
/// follows the store must call [`catch_up`](Self::catch_up), or changes pile up between searches.
pub struct Index<K> {
    store: Store<K>,
    terms_of: fn(&K) -> Vec<String>,
    /// Absent until first used, since subscribing starts the watch.
    state: Mutex<Option<State<K>>>,
}

struct State<K> {
    changes: UnboundedReceiver<Change<K>>,
    /// Pairs of a term and an object's key.
    entries: BTreeSet<(String, String)>,
}

impl<K: Object> Index<K> {
    pub fn new(store: &Store<K>, terms_of: fn(&K) -> Vec<String>) -> Self {
        Self { store: store.clone(), terms_of, state: Mutex::default() }
    }

    /// The objects that have this term, sorted by key.
    pub fn find(&self, term: &str) -> Vec<Arc<K>> {
        let mut state = self.state.locked();
        let entries = self.current(&mut state).range((term.to_owned(), String::new())..);
        entries
            .take_while(|(found, _)| found == term)
            .filter_map(|(_, key)| self.store.get(key))
            .collect()
    }

    pub fn catch_up(&self) {
        self.current(&mut self.state.locked());
    }

    fn current<'a>(&self, state: &'a mut Option<State<K>>) -> &'a BTreeSet<(String, String)> {
        let State { changes, entries } = state.get_or_insert_with(|| State {
            changes: self.store.changes(),
            entries: BTreeSet::new(),
        });
        while let Ok(Change { key, old, new, .. }) = changes.try_recv() {
            let entries_of = |object: Option<Arc<K>>| {
                let terms = object.map(|object| (self.terms_of)(&object)).unwrap_or_default();
                terms.into_iter().map(|term| (term, key.clone()))
            };
            for entry in entries_of(old) {
                entries.remove(&entry);
            }
            entries.extend(entries_of(new));
        }
        entries
    }
}
