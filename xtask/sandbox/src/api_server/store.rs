//! The part of `etcd`: objects, their revisions, the recent past and those who watch.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;

use super::failure::Failure;
use super::selector::Selector;

/// How many changes are kept for watches and listings to continue from.
const HISTORY: usize = 4096;

/// A write that changed an object.
#[derive(Clone, Copy, Debug)]
pub struct Commit<'a> {
    /// Such as `services`.
    pub resource: &'a str,
    /// Who wrote: `admin`, or such as `system:serviceaccount:kube-system:ccm`.
    pub user: &'a str,
    /// The object before, unless it is new.
    pub before: Option<&'a Value>,
    /// The object now, unless it is gone.
    pub after: Option<&'a Value>,
}

/// One version of an object, which is serialised at most once.
pub struct Stored {
    pub value: Arc<Value>,
    json: OnceLock<Bytes>,
}

impl Stored {
    fn at(mut value: Value, revision: u64) -> Arc<Self> {
        value["metadata"]["resourceVersion"] = revision.to_string().into();
        Arc::new(Self { value: Arc::new(value), json: OnceLock::new() })
    }

    pub fn json(&self) -> Bytes {
        self.json
            .get_or_init(|| serde_json::to_vec(&*self.value).unwrap_or_default().into())
            .clone()
    }
}

/// One resource's objects by `namespace/name`.
pub type Collection = BTreeMap<String, Arc<Stored>>;
type Observer = Box<dyn FnMut(&Commit) + Send>;

#[derive(Clone, Default)]
pub struct Snapshot {
    revision: u64,
    collections: BTreeMap<String, Collection>,
}

struct Change {
    revision: u64,
    resource: String,
    key: String,
    before: Option<Arc<Stored>>,
    after: Option<Arc<Stored>>,
}

pub struct Watcher {
    pub resource: String,
    pub selector: Selector,
    /// The revision that the client knows. After a restore it may lie in the future.
    pub since: u64,
    pub lines: UnboundedSender<io::Result<Bytes>>,
}

impl Watcher {
    pub fn send(&self, event: &str, object: &[u8]) {
        self.lines.send(Ok(line(event, object))).ok();
    }

    fn tell(&self, change: &Change) {
        if change.revision <= self.since || change.resource != self.resource {
            return;
        }
        let [before, after] = [&change.before, &change.after]
            .map(|object| object.as_ref().filter(|it| self.selector.matches(&it.value)));
        match (before, after) {
            (None, Some(after)) => self.send("ADDED", &after.json()),
            (Some(_), Some(after)) => self.send("MODIFIED", &after.json()),
            (Some(before), None) => {
                self.send("DELETED", &Stored::at((*before.value).clone(), change.revision).json());
            }
            (None, None) => {}
        }
    }
}

/// One event of a watch, as it is sent.
pub fn line(event: &str, object: &[u8]) -> Bytes {
    [br#"{"type":""#, event.as_bytes(), br#"","object":"#, object, b"}\n"].concat().into()
}

#[derive(Default)]
pub struct Store {
    now: Snapshot,
    /// The newest changes, with no gap between their revisions.
    history: VecDeque<Change>,
    watchers: Vec<Watcher>,
    observers: Vec<Observer>,
}

impl Store {
    pub fn revision(&self) -> u64 {
        self.now.revision
    }

    pub fn get(&self, resource: &str, key: &str) -> Option<&Arc<Stored>> {
        self.now.collections.get(resource)?.get(key)
    }

    pub fn all(&self, resource: &str) -> impl Iterator<Item = &Arc<Stored>> {
        self.now.collections.get(resource).into_iter().flat_map(Collection::values)
    }

    /// A resource's objects as they were at `revision`.
    pub fn as_of(&self, resource: &str, revision: u64) -> Result<Collection, Failure> {
        let mut objects = self.now.collections.get(resource).cloned().unwrap_or_default();
        for change in self.changes_after(revision)?.rev().filter(|it| it.resource == resource) {
            match &change.before {
                Some(before) => objects.insert(change.key.clone(), before.clone()),
                None => objects.remove(&change.key),
            };
        }
        Ok(objects)
    }

    fn changes_after(
        &self,
        revision: u64,
    ) -> Result<impl DoubleEndedIterator<Item = &Change>, Failure> {
        let count = self.revision().saturating_sub(revision) as usize;
        let first = self.history.len().checked_sub(count);
        Ok(self.history.range(first.ok_or_else(|| Failure::expired(revision))?..))
    }

    pub fn put(&mut self, resource: &str, key: String, object: Value, user: &str) -> Arc<Stored> {
        let stored = Stored::at(object, self.revision() + 1);
        self.commit(resource, key, Some(stored.clone()), user);
        stored
    }

    pub fn remove(&mut self, resource: &str, key: String, user: &str) {
        self.commit(resource, key, None, user);
    }

    fn commit(&mut self, resource: &str, key: String, after: Option<Arc<Stored>>, user: &str) {
        self.now.revision += 1;
        let objects = self.now.collections.entry(resource.into()).or_default();
        let before = match &after {
            Some(after) => objects.insert(key.clone(), after.clone()),
            None => objects.remove(&key),
        };
        let change =
            Change { revision: self.revision(), resource: resource.into(), key, before, after };
        self.watchers.retain(|watcher| !watcher.lines.is_closed());
        for watcher in &self.watchers {
            watcher.tell(&change);
        }
        let [before, after] =
            [&change.before, &change.after].map(|object| object.as_ref().map(|it| &*it.value));
        for observer in &mut self.observers {
            observer(&Commit { resource, user, before, after });
        }
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back(change);
    }

    /// Tells `watcher` what it has missed, and every change from now on.
    pub fn watch(&mut self, watcher: Watcher) {
        match self.changes_after(watcher.since) {
            Ok(missed) => missed.for_each(|change| watcher.tell(change)),
            Err(expired) => return watcher.send("ERROR", expired.status().to_string().as_bytes()),
        }
        self.watchers.push(watcher);
    }

    pub fn observe(&mut self, observer: Observer) {
        self.observers.push(observer);
    }

    pub fn end_watches(&mut self) {
        self.watchers.clear();
    }

    pub fn cut_watches(&mut self) {
        for watcher in self.watchers.drain(..) {
            watcher.lines.send(Err(ErrorKind::ConnectionReset.into())).ok();
        }
    }

    pub fn compact(&mut self) {
        self.history.clear();
    }

    pub fn snapshot(&self) -> Snapshot {
        self.now.clone()
    }

    pub fn restore(&mut self, snapshot: Snapshot) {
        self.now = snapshot;
        self.compact();
    }
}
