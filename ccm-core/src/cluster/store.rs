//! A watch cache that shows our own writes at once.

use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use kube::runtime::watcher::Event;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::cache::{Cache, Change};
use super::index::Index;
use super::selection::Selection;
use super::watch::{Watch, Wire};
use crate::backoff::Backoff;
use crate::panics::spawn_vital;
use crate::sync::{Locked, Watched};
use crate::{Error, ErrorKind, Kube, Object, Patch, Result};

const RETRY: Backoff =
    Backoff { first: Duration::from_millis(200), longest: Duration::from_secs(10) };
const RETRY_WHEN_DENIED: Backoff =
    Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(120) };
/// How often a first listing obeys `Retry-After` before it counts as failing.
const PAUSES_GRANTED: u32 = 5;
/// Failures further apart than this are not one streak.
const STREAK_GAP: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
struct SyncState {
    is_synced: bool,
    /// Whether it counts as synced only because it is optional, and has never been listed.
    is_forbidden: bool,
    failure: Option<Error>,
}

struct Shared<K> {
    watcher: Kube,
    selection: Selection,
    cache: Mutex<Cache<K>>,
    state: Watched<SyncState>,
    task: OnceLock<Option<JoinSet<()>>>,
}

/// The objects of one kind, kept current by a watch. The watch starts when someone first waits for
/// it or subscribes, and ends with the last clone.
#[doc(alias("informer", "reflector"))]
pub struct Store<K> {
    shared: Arc<Shared<K>>,
    writer: Kube,
}

impl<K> Clone for Store<K> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), writer: self.writer.clone() }
    }
}

impl<K: Object> Store<K> {
    /// A store that has made no request yet.
    pub fn new(kube: &Kube, selection: Selection) -> Self {
        let (cache, state, task) = (Mutex::default(), Watched::default(), OnceLock::new());
        let shared = Shared { watcher: kube.clone(), selection, cache, state, task };
        Self { shared: Arc::new(shared), writer: kube.clone() }
    }

    /// Waits for the first complete listing, or for an attempt at it to fail. Read nothing from the
    /// store before this has succeeded: an empty cache looks like an empty cluster.
    pub async fn synced(&self) -> Result<()> {
        let state = self.wait_for(|state| state.is_synced || state.failure.is_some()).await;
        state.failure.filter(|_| !state.is_synced).map_or(Ok(()), Err)
    }

    /// Waits for the first complete listing, through any number of failures.
    pub async fn ready(&self) {
        self.wait_for(|state| state.is_synced).await;
    }

    /// Why the watch is failing, in which case the store may be out of date.
    pub fn failure(&self) -> Option<Error> {
        self.shared.state.locked().failure.clone()
    }

    /// Whether an [optional](Selection::optional) store is empty only because every listing so far
    /// was refused. It then says nothing of what exists.
    pub fn is_forbidden(&self) -> bool {
        self.shared.state.locked().is_forbidden
    }

    /// The object with this [key](crate::Meta::key).
    pub fn get(&self, key: &str) -> Option<Arc<K>> {
        self.shared.cache.locked().objects.get(key).cloned()
    }

    /// Every object, sorted by key.
    pub fn all(&self) -> Vec<Arc<K>> {
        self.shared.cache.locked().objects.values().cloned().collect()
    }

    /// Every object as an initial change, once the store is synced, and then every later change.
    /// A change is in the store, and in this channel, before the write that caused it returns. A
    /// Node's heartbeat is no change.
    pub fn changes(&self) -> mpsc::UnboundedReceiver<Change<K>> {
        self.start();
        self.changes_once_started()
    }

    /// As [`changes`](Self::changes), but it leaves starting the watch to others.
    pub(crate) fn changes_once_started(&self) -> mpsc::UnboundedReceiver<Change<K>> {
        self.shared.cache.locked().subscribe()
    }

    /// An index by the terms that `terms_of` gives for each object. It does not start the watch.
    pub fn index(&self, terms_of: impl Fn(&K) -> Vec<String> + Send + Sync + 'static) -> Index<K> {
        self.shared.cache.locked().index(terms_of)
    }

    /// Reads one object from the server: see [`Kube::get`].
    pub async fn fetch(&self, namespace: &str, name: &str) -> Result<Option<Arc<K>>> {
        Ok(self
            .writer
            .get(&K::RESOURCE.path(namespace, name))
            .await?
            .map(|object| self.record(object)))
    }

    /// Creates an object.
    pub async fn create(&self, namespace: &str, object: &Value) -> Result<Arc<K>> {
        Ok(self.record(self.writer.create(&K::RESOURCE.path(namespace, ""), object).await?))
    }

    /// Replaces an object with `whole`, which must hold every field and the resource version.
    pub async fn replace(&self, object: &K, whole: &Value) -> Result<Arc<K>> {
        Ok(self.record(self.writer.replace(&path(object), whole).await?))
    }

    /// Patches an object. It is a [conflict](ErrorKind::Conflict) if another has taken its name.
    pub async fn patch(&self, object: &K, patch: Patch) -> Result<Arc<K>> {
        Ok(self.record(self.writer.patch(&path(object), &pinned(patch, object)).await?))
    }

    /// As [`patch`](Self::patch), on the `status` subresource.
    pub async fn patch_status(&self, object: &K, patch: Patch) -> Result<Arc<K>> {
        Ok(self.record(
            self.writer.patch(&format!("{}/status", path(object)), &pinned(patch, object)).await?,
        ))
    }

    /// Deletes an object, unless another of that name has replaced it. Gone already is a success. It
    /// leaves the store when the watch says so.
    pub async fn delete(&self, object: &K) -> Result<()> {
        self.writer.delete(&path(object), &object.meta().uid).await
    }

    /// The same cache, written to under another identity.
    pub(crate) fn written_by(&self, writer: &Kube) -> Self {
        Self { shared: self.shared.clone(), writer: writer.clone() }
    }

    /// Keeps from the subscribers each new version for which `is_heartbeat(new, old)` holds.
    pub(crate) fn ignore_heartbeats(&self, is_heartbeat: fn(&K, &K) -> bool) {
        self.shared.cache.locked().is_heartbeat = is_heartbeat;
    }

    /// Whether it has been asked for and is not synced yet.
    pub(crate) fn is_loading(&self) -> bool {
        self.shared.task.get().is_some() && !self.shared.state.locked().is_synced
    }

    /// Makes these the store's contents in place of a watch, where there is no API server.
    pub(crate) fn fill(&self, objects: impl IntoIterator<Item = Arc<K>>) {
        self.shared.task.get_or_init(|| None);
        let mut cache = self.shared.cache.locked();
        cache.begin_listing();
        objects.into_iter().for_each(|object| cache.listed(object));
        cache.end_listing();
        self.shared.state.set(SyncState { is_synced: true, ..SyncState::default() });
    }

    fn record(&self, object: K) -> Arc<K> {
        let object = Arc::new(object);
        self.shared.cache.locked().returned(object.clone());
        object
    }

    fn start(&self) {
        self.shared.task.get_or_init(|| {
            let watch = Watch::new(self.shared.watcher.clone(), self.shared.selection.clone());
            Some(spawn_vital(follow(Arc::downgrade(&self.shared), watch)))
        });
    }

    async fn wait_for(&self, condition: impl Fn(&SyncState) -> bool) -> SyncState {
        self.start();
        self.shared.state.wait_for(condition).await;
        self.shared.state.locked().clone()
    }
}

fn path<K: Object>(object: &K) -> String {
    K::RESOURCE.path(&object.meta().namespace, &object.meta().name)
}

fn pinned(mut patch: Patch, object: &impl Object) -> Patch {
    let (Patch::Merge(body) | Patch::Strategic(body)) = &mut patch;
    body["metadata"]["uid"] = object.meta().uid.as_str().into();
    patch
}

async fn follow<K: Object>(store: Weak<Shared<K>>, mut watch: Watch<K>) {
    let (mut failures, mut retried_at) = (0, Instant::now());
    loop {
        // A watch that has recovered may have nothing to say, so silence ends a failure too.
        let quiet_for =
            if failures > 0 && !watch.is_listing() { STREAK_GAP } else { Duration::MAX };
        let event = timeout(quiet_for, watch.next()).await;
        let Some(shared) = store.upgrade() else { return };
        let error = match event {
            Ok(Ok(event)) => {
                shared.apply(event);
                continue;
            }
            Err(_) => {
                failures = 0;
                shared.state.locked().failure = None;
                continue;
            }
            Ok(Err(error)) => error,
        };
        let is_new_streak = retried_at.elapsed() > STREAK_GAP && !watch.is_listing();
        failures = if is_new_streak { 1 } else { failures + 1 };
        let is_asked_to_wait = error.retry_after().is_some() && !shared.state.locked().is_synced;
        if !is_asked_to_wait || failures > PAUSES_GRANTED {
            shared.fail(&error);
        }
        drop(shared);
        let backoff = if error.kind() == ErrorKind::Denied { RETRY_WHEN_DENIED } else { RETRY };
        sleep(backoff.after(failures).max(error.retry_after().unwrap_or_default())).await;
        retried_at = Instant::now();
    }
}

impl<K: Object> Shared<K> {
    fn apply(&self, event: Event<Wire<K>>) {
        let mut cache = self.cache.locked();
        let is_listing = matches!(event, Event::Init | Event::InitApply(_));
        match event {
            Event::Init => cache.begin_listing(),
            Event::InitApply(wire) => cache.listed(wire.object),
            Event::InitDone => cache.end_listing(),
            Event::Apply(wire) => cache.watched(wire.object),
            Event::Delete(wire) => cache.deleted(&wire.object),
        }
        if !is_listing {
            self.state.set(SyncState { is_synced: true, ..SyncState::default() });
        }
    }

    fn fail(&self, error: &Error) {
        // An expired resource version is routine: the watcher lists again.
        if error.status() == Some(410) {
            return;
        }
        // A refusal never empties a store: what has been listed stays, as after any other failure.
        let SyncState { is_synced, is_forbidden, .. } = *self.state.locked();
        let is_excused = self.selection.is_optional
            && (error.is_forbidden() || self.watcher.options().is_absent)
            && (is_forbidden || !is_synced);
        if self.state.locked().failure.as_ref() != Some(error) {
            tracing::warn!(
                "{error}; {}",
                if is_excused { "carrying on without them" } else { "trying again" }
            );
        }
        if is_excused && !is_synced {
            let mut cache = self.cache.locked();
            cache.begin_listing();
            cache.end_listing();
        }
        self.state.update(|state| {
            state.is_synced |= is_excused;
            state.is_forbidden |= is_excused;
            state.failure = Some(error.clone());
        });
    }
}
