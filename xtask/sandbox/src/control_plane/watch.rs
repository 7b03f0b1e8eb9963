//! Following a collection, across restarts of the API server.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures::TryStreamExt;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::ControlPlane;
use crate::lock;
use crate::objects::{items, name, text, uid};

/// What happened to an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// It was there at the start, or was added or modified.
    Applied,
    /// It is gone.
    Deleted,
}

/// A running watch, which ends when dropped.
#[derive(Debug)]
pub struct Watch {
    _task: AbortOnDropHandle<()>,
}

/// The objects of a collection by name, kept current by a watch.
#[derive(Debug)]
pub struct Mirror {
    objects: Arc<Mutex<BTreeMap<String, Value>>>,
    _watch: Watch,
}

impl Mirror {
    /// The object of this name.
    pub fn get(&self, name: &str) -> Option<Value> {
        lock(&self.objects).get(name).cloned()
    }

    /// Every object.
    pub fn all(&self) -> Vec<Value> {
        lock(&self.objects).values().cloned().collect()
    }

    /// How many objects pass `test`.
    pub fn count(&self, test: impl Fn(&Value) -> bool) -> usize {
        lock(&self.objects).values().filter(|object| test(object)).count()
    }
}

impl ControlPlane {
    /// Calls `on_change` for every object at `path` before it returns, and for every change after.
    /// After a broken watch it lists again, so an object may be reported twice.
    pub async fn watch(
        &self,
        path: &str,
        on_change: impl FnMut(Change, Value) + Send + 'static,
    ) -> Result<Watch> {
        let mut follower = Follower {
            cluster: self.clone(),
            path: path.to_owned(),
            known: BTreeMap::new(),
            on_change: Box::new(on_change),
        };
        let mut version = follower.list().await?;
        // Virtual outages are long, and virtual seconds are free.
        let pause = Duration::from_millis(if self.model().is_some() { 1000 } else { 100 });
        let task = tokio::spawn(async move {
            loop {
                follower.follow(&version).await.ok();
                version = loop {
                    tokio::time::sleep(pause).await;
                    if let Ok(version) = follower.list().await {
                        break version;
                    }
                };
            }
        });
        Ok(Watch { _task: AbortOnDropHandle::new(task) })
    }

    /// Mirrors the collection at `path`, whose names must be distinct.
    pub async fn mirror(&self, path: &str) -> Result<Mirror> {
        let objects = Arc::new(Mutex::new(BTreeMap::new()));
        let shared = objects.clone();
        let watch = self.watch(path, move |change, object| {
            match change {
                Change::Applied => lock(&shared).insert(name(&object).to_owned(), object),
                Change::Deleted => lock(&shared).remove(name(&object)),
            };
        });
        Ok(Mirror { objects, _watch: watch.await? })
    }
}

struct Follower {
    cluster: ControlPlane,
    path: String,
    /// The metadata of each object by UID, to report what vanished while no watch ran.
    known: BTreeMap<String, Value>,
    on_change: Box<dyn FnMut(Change, Value) + Send>,
}

impl Follower {
    async fn list(&mut self) -> Result<String> {
        let listing = self.cluster.get(&self.path).await?;
        let mut vanished = std::mem::take(&mut self.known);
        for object in items(&listing["items"]) {
            vanished.remove(uid(object));
        }
        for metadata in vanished.into_values() {
            self.report(Change::Deleted, serde_json::json!({"metadata": metadata}));
        }
        for object in items(&listing["items"]) {
            self.report(Change::Applied, object.clone());
        }
        Ok(text(&listing["metadata"]["resourceVersion"]).to_owned())
    }

    async fn follow(&mut self, version: &str) -> Result<()> {
        let separator = if self.path.contains('?') { '&' } else { '?' };
        let path = format!("{}{separator}watch=1&resourceVersion={version}", self.path);
        let request = self.cluster.request(http::Method::GET, &path).body(Bytes::new())?;
        let response = self.cluster.send(request).await?;
        ensure!(response.status().is_success(), "the watch is refused");
        let mut chunks = response.into_body().into_data_stream();
        let mut pending = Vec::new();
        while let Some(chunk) = chunks.try_next().await? {
            pending.extend_from_slice(&chunk);
            let Some(end) = pending.iter().rposition(|byte| *byte == b'\n') else { continue };
            let rest = pending.split_off(end + 1);
            for event in
                serde_json::Deserializer::from_slice(&std::mem::replace(&mut pending, rest))
                    .into_iter()
            {
                let mut event: Value = event?;
                match text(&event["type"]) {
                    "ADDED" | "MODIFIED" => self.report(Change::Applied, event["object"].take()),
                    "DELETED" => self.report(Change::Deleted, event["object"].take()),
                    _ => return Ok(()),
                }
            }
        }
        Ok(())
    }

    fn report(&mut self, change: Change, mut object: Value) {
        object["metadata"].as_object_mut().map(|metadata| metadata.remove("managedFields"));
        match change {
            Change::Applied => {
                self.known.insert(uid(&object).to_owned(), object["metadata"].clone())
            }
            Change::Deleted => self.known.remove(uid(&object)),
        };
        (self.on_change)(change, object);
    }
}
