//! The contents of a [`Store`](super::Store): what the watch and our own writes have shown so far.
//!
//! A write's response and the watch's echo of it arrive in either order, so an object only ever moves
//! to a later resource version. A relist is the exception, since etcd may have been restored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use tokio::sync::mpsc;

use super::index::{Entries, Index};
use crate::Object;

/// One object's step from one state to the next.
#[derive(Debug)]
#[non_exhaustive]
pub struct Change<K> {
    /// The object's [key](crate::Meta::key).
    pub key: String,
    /// `None` if it is new.
    pub old: Option<Arc<K>>,
    /// `None` if it was deleted.
    pub new: Option<Arc<K>>,
    /// Whether it was there before the subscriber began to listen.
    pub is_initial: bool,
}

pub(super) struct Cache<K> {
    pub objects: BTreeMap<String, Arc<K>>,
    is_synced: bool,
    /// The keys that the listing in progress has not shown yet.
    unlisted: BTreeSet<String>,
    /// The latest resource version that came from the server's own stream.
    watched_version: u64,
    /// The direct reads that are under way, and that no deletion or listing has overtaken.
    reads: Vec<Weak<str>>,
    subscribers: Vec<mpsc::UnboundedSender<Change<K>>>,
    indexes: Vec<Weak<Entries<K>>>,
}

impl<K> Default for Cache<K> {
    fn default() -> Self {
        let (objects, unlisted, subscribers, indexes) = Default::default();
        let (is_synced, watched_version, reads) = Default::default();
        Self { objects, is_synced, unlisted, watched_version, reads, subscribers, indexes }
    }
}

fn version(object: &impl Object) -> Option<u64> {
    object.meta().resource_version.parse().ok()
}

/// Where versions cannot be compared, the later arrival counts as newer.
fn is_newer<K: Object>(object: &K, than: &K) -> bool {
    match (version(object), version(than)) {
        (Some(object), Some(than)) => object > than,
        _ => true,
    }
}

impl<K: Object> Cache<K> {
    pub fn subscribe(&mut self) -> mpsc::UnboundedReceiver<Change<K>> {
        let (sender, receiver) = mpsc::unbounded_channel();
        if self.is_synced {
            self.replay(&sender);
        }
        self.subscribers.push(sender);
        receiver
    }

    pub fn index(
        &mut self,
        terms_of: impl Fn(&K) -> Vec<String> + Send + Sync + 'static,
    ) -> Index<K> {
        let index = Index::new(terms_of);
        self.objects.iter().for_each(|(key, object)| index.0.replace(key, None, Some(object)));
        self.indexes.retain(|index| index.strong_count() > 0);
        self.indexes.push(Arc::downgrade(&index.0));
        index
    }

    pub fn begin_listing(&mut self) {
        self.unlisted = self.objects.keys().cloned().collect();
        self.watched_version = 0;
    }

    pub fn listed(&mut self, object: Arc<K>) {
        let key = object.meta().key();
        self.unlisted.remove(&key);
        self.note_version(&object);
        let is_same = |old: &Arc<K>| old.meta() == object.meta() && object.is_same_as(old);
        if !self.objects.get(&key).is_some_and(is_same) {
            self.set(key, Some(object));
        }
    }

    pub fn end_listing(&mut self) {
        self.reads.clear();
        for key in std::mem::take(&mut self.unlisted) {
            self.set(key, None);
        }
        if !std::mem::replace(&mut self.is_synced, true) {
            self.subscribers.iter().for_each(|subscriber| self.replay(subscriber));
        }
    }

    pub fn watched(&mut self, object: Arc<K>) {
        let key = object.meta().key();
        self.note_version(&object);
        if self.objects.get(&key).is_none_or(|old| is_newer(&*object, old)) {
            self.set(key, Some(object));
        }
    }

    pub fn deleted(&mut self, object: &K) {
        let key = object.meta().key();
        self.note_version(object);
        self.reads.retain(|read| read.upgrade().is_some_and(|it| *it != key));
        let is_meant = |old: &Arc<K>| old.meta().uid == object.meta().uid || is_newer(object, old);
        if self.objects.get(&key).is_some_and(is_meant) {
            self.set(key, None);
        }
    }

    /// Notes a direct read of this key, for as long as the result is held.
    pub fn begin_read(&mut self, key: &str) -> Arc<str> {
        let read = Arc::from(key);
        self.reads.retain(|read| read.strong_count() > 0);
        self.reads.push(Arc::downgrade(&read));
        read
    }

    /// The response to a direct read. Unless something has overtaken that, an object that the cache
    /// lacks was left out of a listing, and the watch would never show it.
    pub fn fetched(&mut self, read: &Arc<str>, object: Arc<K>) {
        let key = object.meta().key();
        let is_current = self.reads.iter().any(|it| it.ptr_eq(&Arc::downgrade(read)));
        match self.is_synced && is_current && !self.objects.contains_key(&key) {
            true => self.set(key, Some(object)),
            false => self.returned(object),
        }
    }

    /// The response to a write. An absent object that the watch has passed was deleted.
    pub fn returned(&mut self, object: Arc<K>) {
        let key = object.meta().key();
        let is_news = match self.objects.get(&key) {
            Some(old) => is_newer(&*object, old),
            None => {
                self.is_synced
                    && version(&*object).is_some_and(|version| version > self.watched_version)
            }
        };
        if is_news {
            self.set(key, Some(object));
        }
    }

    fn note_version(&mut self, object: &K) {
        self.watched_version = self.watched_version.max(version(object).unwrap_or(0));
    }

    fn set(&mut self, key: String, new: Option<Arc<K>>) {
        let old = match &new {
            Some(object) => self.objects.insert(key.clone(), object.clone()),
            None => self.objects.remove(&key),
        };
        for index in self.indexes.iter().filter_map(Weak::upgrade) {
            index.replace(&key, old.as_ref(), new.as_ref());
        }
        let is_same = new.as_ref().zip(old.as_ref()).is_some_and(|(new, old)| new.is_same_as(old));
        if self.is_synced && !is_same && (old.is_some() || new.is_some()) {
            let change = || Change {
                key: key.clone(),
                old: old.clone(),
                new: new.clone(),
                is_initial: false,
            };
            self.subscribers.retain(|subscriber| subscriber.send(change()).is_ok());
        }
    }

    fn replay(&self, subscriber: &mpsc::UnboundedSender<Change<K>>) {
        for (key, object) in &self.objects {
            // A subscriber that has gone is dropped at the next change.
            let _ = subscriber.send(Change {
                key: key.clone(),
                old: None,
                new: Some(object.clone()),
                is_initial: true,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Node;

    fn node(name: &str, uid: &str, version: u32) -> Arc<Node> {
        crate::testing::node(
            json!({"metadata": {"name": name, "uid": uid, "resourceVersion": version.to_string()}}),
        )
    }

    #[test]
    fn a_listing_shows_another_state_under_a_version_that_was_seen() {
        let (mut cache, before) = (Cache::default(), node("a", "1", 7));
        list(&mut cache, std::slice::from_ref(&before));
        let mut restored = (*before).clone();
        restored.spec.unschedulable = true;
        list(&mut cache, &[Arc::new(restored)]);
        assert!(cache.objects["a"].spec.unschedulable);
    }

    fn list(cache: &mut Cache<Node>, nodes: &[Arc<Node>]) {
        cache.begin_listing();
        nodes.iter().for_each(|node| cache.listed(node.clone()));
        cache.end_listing();
    }

    fn drain(changes: &mut mpsc::UnboundedReceiver<Change<Node>>) -> Vec<String> {
        let describe = |change: Change<Node>| {
            format!(
                "{}@{}",
                change.key,
                change.new.as_ref().map_or("gone", |node| &node.metadata.resource_version)
            )
        };
        std::iter::from_fn(|| changes.try_recv().ok()).map(describe).collect()
    }

    #[test]
    fn a_restarted_relist_still_reports_what_vanished() {
        let mut cache = Cache::default();
        let mut changes = cache.subscribe();
        list(&mut cache, &[node("a", "1", 1), node("b", "2", 2)]);
        cache.begin_listing();
        cache.listed(node("b", "2", 2));
        list(&mut cache, &[node("a", "1", 1), node("c", "3", 3)]);
        assert_eq!(drain(&mut changes), ["a@1", "b@2", "c@3", "b@gone"]);
    }

    #[test]
    fn an_index_follows_every_change() {
        let mut cache = Cache::default();
        list(&mut cache, &[node("a", "1", 1), node("b", "1", 2)]);
        let by_uid = cache.index(|node| vec![node.metadata.uid.clone()]);
        let names = |uid| by_uid.find(uid).iter().map(|node| node.name()).collect::<String>();
        assert_eq!(names("1"), "ab");
        cache.watched(node("a", "10", 3));
        cache.deleted(&node("b", "1", 4));
        assert_eq!([names("1"), names("10")], ["", "a"]);
    }

    #[test]
    fn a_write_and_its_echo_make_one_change_and_never_go_back() {
        let mut cache = Cache::default();
        list(&mut cache, &[node("a", "1", 1)]);
        let mut changes = cache.subscribe();
        let edited = |version: u32| {
            let mut node = Arc::unwrap_or_clone(node("a", "1", version));
            node.metadata.generation = version.into();
            Arc::new(node)
        };
        cache.returned(edited(3));
        cache.watched(edited(2));
        cache.watched(edited(3));
        assert_eq!(drain(&mut changes), ["a@1", "a@3"]);
    }

    #[test]
    fn a_heartbeat_moves_the_version_and_wakes_nobody() {
        let mut cache = Cache::default();
        list(&mut cache, &[node("a", "1", 1)]);
        let mut changes = cache.subscribe();
        cache.watched(node("a", "1", 2));
        assert_eq!(cache.objects["a"].metadata.resource_version, "2");
        for (version, value) in [(3, "x"), (4, "y")] {
            let mut labelled = Arc::unwrap_or_clone(node("a", "1", version));
            labelled.metadata.labels.insert("rack".into(), value.into());
            cache.watched(Arc::new(labelled));
        }
        assert_eq!(drain(&mut changes), ["a@1", "a@3", "a@4"]);
    }

    #[test]
    fn a_direct_read_adds_what_a_listing_left_out_unless_a_deletion_overtook_it() {
        let mut cache = Cache::default();
        list(&mut cache, &[node("a", "1", 9)]);
        let [of_a, of_omitted] = ["a", "omitted"].map(|key| cache.begin_read(key));
        cache.deleted(&node("a", "1", 10));
        cache.fetched(&of_a, node("a", "1", 9));
        cache.fetched(&of_omitted, node("omitted", "2", 2));
        assert_eq!(drain(&mut cache.subscribe()), ["omitted@2"]);
    }

    #[test]
    fn a_late_response_revives_nothing_and_a_late_deletion_spares_a_successor() {
        let mut cache = Cache::default();
        list(&mut cache, &[node("a", "1", 1), node("b", "2", 2)]);
        cache.deleted(&node("a", "1", 5));
        cache.returned(node("a", "1", 4));
        cache.returned(node("b", "successor", 7));
        cache.deleted(&node("b", "2", 6));
        assert_eq!(drain(&mut cache.subscribe()), ["b@7"]);
    }
}
