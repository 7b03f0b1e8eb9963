//! A watch cache that shows our own writes at once.

use std::sync::{Arc, OnceLock};

use serde_json::Value;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::cache::Change;
use super::index::Index;
use super::selection::Selection;
use super::watch::{SyncState, Watch};
use crate::panics::spawn_vital;
use crate::{Error, Kube, Locked, Object, Patch, Result};

/// The objects of one kind, kept current by a watch. The watch starts when someone first waits for
/// it or subscribes, and ends with the last clone.
#[doc(alias("informer", "reflector"))]
pub struct Store<K> {
    watch: Arc<Watch<K>>,
    task: Arc<OnceLock<Option<JoinSet<()>>>>,
    writer: Kube,
}

impl<K> Clone for Store<K> {
    fn clone(&self) -> Self {
        Self { watch: self.watch.clone(), task: self.task.clone(), writer: self.writer.clone() }
    }
}

impl<K: Object> Store<K> {
    /// A store that has made no request yet.
    pub fn new(kube: &Kube, selection: Selection) -> Self {
        let watch = Arc::new(Watch::new(kube.clone(), selection));
        let store = Self { watch, task: Arc::default(), writer: kube.clone() };
        if kube.options().is_empty {
            store.fill([]);
        }
        store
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
        self.watch.state.locked().failure.clone()
    }

    /// Whether an [optional](Selection::optional) store is empty only because it has always been
    /// refused. It then says nothing of what exists.
    pub fn is_forbidden(&self) -> bool {
        self.watch.state.locked().is_forbidden
    }

    /// The object with this [key](crate::Meta::key).
    pub fn get(&self, key: &str) -> Option<Arc<K>> {
        self.watch.cache.locked().objects.get(key).cloned()
    }

    /// Every object, sorted by key.
    pub fn all(&self) -> Vec<Arc<K>> {
        self.watch.cache.locked().objects.values().cloned().collect()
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
        self.watch.cache.locked().subscribe()
    }

    /// An index by the terms that `terms_of` gives for each object. It does not start the watch.
    pub fn index(&self, terms_of: impl Fn(&K) -> Vec<String> + Send + Sync + 'static) -> Index<K> {
        self.watch.cache.locked().index(terms_of)
    }

    /// Reads one object from the server: see [`Kube::get`].
    pub async fn fetch(&self, namespace: &str, name: &str) -> Result<Option<Arc<K>>> {
        let key = if namespace.is_empty() { name } else { &format!("{namespace}/{name}") };
        let read = self.watch.cache.locked().begin_read(key);
        let object = self.writer.get::<K>(&K::RESOURCE.path(namespace, name)).await?.map(Arc::new);
        Ok(object.inspect(|it| self.watch.cache.locked().fetched(&read, it.clone())))
    }

    /// Creates an object.
    pub async fn create(&self, namespace: &str, object: &Value) -> Result<Arc<K>> {
        Ok(self.record(self.writer.create(&K::RESOURCE.path(namespace, ""), object).await?))
    }

    /// Replaces an object with `whole`, which must hold every field and the resource version.
    pub async fn replace(&self, object: &K, whole: &Value) -> Result<Arc<K>> {
        Ok(self.record(self.writer.replace(&path(object), whole).await?))
    }

    /// Patches an object. It is a [conflict](crate::ErrorKind::Conflict) if another has taken its name.
    pub async fn patch(&self, object: &K, patch: Patch) -> Result<Arc<K>> {
        Ok(self.record(self.writer.patch(&path(object), &pinned(patch, object)).await?))
    }

    /// As [`patch`](Self::patch), on the `status` subresource.
    pub async fn patch_status(&self, object: &K, patch: Patch) -> Result<Arc<K>> {
        let status = format!("{}/status", path(object));
        Ok(self.record(self.writer.patch(&status, &pinned(patch, object)).await?))
    }

    /// Deletes an object, unless another of that name has replaced it. Gone already is a success. It
    /// leaves the store when the watch says so.
    pub async fn delete(&self, object: &K) -> Result<()> {
        self.writer.delete(&path(object), &object.meta().uid).await
    }

    /// The same cache, written to under another identity.
    pub(crate) fn written_by(&self, writer: &Kube) -> Self {
        Self { writer: writer.clone(), ..self.clone() }
    }

    /// Whether it has been asked for and is not synced yet.
    pub(crate) fn is_loading(&self) -> bool {
        self.task.get().is_some() && !self.watch.state.locked().is_synced
    }

    /// Makes these the store's contents in place of a watch, where there is no API server.
    pub(crate) fn fill(&self, objects: impl IntoIterator<Item = Arc<K>>) {
        self.task.get_or_init(|| None);
        let mut cache = self.watch.cache.locked();
        cache.begin_listing();
        objects.into_iter().for_each(|object| cache.listed(object));
        cache.end_listing();
        self.watch.succeed();
    }

    /// Makes it an optional store whose listing is refused, in place of a watch.
    pub(crate) fn refuse(&self) {
        self.fill([]);
        self.watch.state.locked().is_forbidden = true;
    }

    fn record(&self, object: K) -> Arc<K> {
        let object = Arc::new(object);
        self.watch.cache.locked().returned(object.clone());
        object
    }

    fn start(&self) {
        self.task.get_or_init(|| Some(spawn_vital(self.watch.clone().run())));
    }

    async fn wait_for(&self, condition: impl Fn(&SyncState) -> bool) -> SyncState {
        self.start();
        self.watch.state.wait_for(condition).await;
        self.watch.state.locked().clone()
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
