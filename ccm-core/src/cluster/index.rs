//! Finds a store's objects by something other than their key.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::sync::Locked;

/// An index of a [`Store`](crate::Store), which changes in the same instant as the store.
pub struct Index<K>(pub(super) Arc<Entries<K>>);

type Terms<K> = dyn Fn(&K) -> Vec<String> + Send + Sync;

pub(super) struct Entries<K> {
    terms_of: Box<Terms<K>>,
    /// By a term and the object's key.
    objects: Mutex<BTreeMap<(String, String), Arc<K>>>,
}

impl<K> Index<K> {
    pub(super) fn new(terms_of: impl Fn(&K) -> Vec<String> + Send + Sync + 'static) -> Self {
        Self(Arc::new(Entries { terms_of: Box::new(terms_of), objects: Mutex::default() }))
    }

    /// The objects that have this term, sorted by key.
    pub fn find(&self, term: &str) -> Vec<Arc<K>> {
        let objects = self.0.objects.locked();
        let from_term = objects.range((term.to_owned(), String::new())..);
        from_term.take_while(|((found, _), _)| found == term).map(|(_, it)| it.clone()).collect()
    }
}

impl<K> Entries<K> {
    pub fn replace(&self, key: &str, old: Option<&Arc<K>>, new: Option<&Arc<K>>) {
        let mut objects = self.objects.locked();
        for term in old.into_iter().flat_map(|old| (self.terms_of)(old)) {
            objects.remove(&(term, key.to_owned()));
        }
        if let Some(new) = new {
            let entry = |term| ((term, key.to_owned()), new.clone());
            objects.extend((self.terms_of)(new).into_iter().map(entry));
        }
    }
}
