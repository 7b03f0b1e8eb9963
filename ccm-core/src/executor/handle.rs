//! Our writes on the Service that is being worked on.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::client::Patch;
use crate::cluster::Store;
use crate::error::Result;
use crate::object::Service;

/// The Service being worked on. A write through it does not count as an edit of the Service.
pub struct ServiceHandle {
    /// As it was read, plus our own writes. Others' edits are left out, so that they are noticed.
    service: Mutex<Arc<Service>>,
    /// `None` when the Service no longer exists, so that writes stay local.
    store: Option<Store<Service>>,
}

impl ServiceHandle {
    pub(crate) fn new(service: Arc<Service>, store: Option<Store<Service>>) -> Arc<Self> {
        Arc::new(Self { service: Mutex::new(service), store })
    }

    /// The Service that was planned for, with the writes made through this handle.
    pub async fn service(&self) -> Arc<Service> {
        self.service.lock().await.clone()
    }

    /// Sets or, for `None`, removes annotations. Nothing is written if all of them hold already.
    pub async fn annotate(&self, annotations: &[(&str, Option<&str>)]) -> Result<()> {
        self.edit(annotations, &[]).await
    }

    /// As [`annotate`](Self::annotate), for annotations and labels in one write. It goes through
    /// `services/status`, which every controller's role may patch.
    pub async fn edit(
        &self,
        annotations: &[(&str, Option<&str>)],
        labels: &[(&str, Option<&str>)],
    ) -> Result<()> {
        let meta = &self.service().await.metadata;
        if annotations.iter().all(|&(key, value)| meta.annotation(key) == value)
            && labels.iter().all(|&(key, value)| meta.label(key) == value)
        {
            return Ok(());
        }
        let object = |edits: &[(&str, Option<&str>)]| Value::from_iter(edits.iter().copied());
        let patch =
            json!({"metadata": {"annotations": object(annotations), "labels": object(labels)}});
        let apply = |Service { metadata: meta, .. }: &mut Service, _: Option<&Service>| {
            for &(key, value) in annotations {
                meta.annotations.remove(key);
                meta.annotations.extend(value.map(|value| (key.to_owned(), value.to_owned())));
            }
            for &(key, value) in labels {
                match value {
                    Some(value) => meta.labels.insert(key.to_owned(), value.to_owned()),
                    None => meta.labels.remove(key),
                }
            }
        };
        let written = self.write(Patch::Merge(patch), apply).await;
        written.map_err(|error| error.context("annotating the Service"))
    }

    /// Sends a patch. `apply` then makes the same change to our copy, given what the server stored.
    pub(crate) async fn write(
        &self,
        patch: Patch,
        apply: impl FnOnce(&mut Service, Option<&Service>),
    ) -> Result<()> {
        let mut service = self.service.lock().await;
        let stored = match &self.store {
            Some(store) => Some(store.patch_status(&service, patch).await?),
            None => None,
        };
        apply(Arc::make_mut(&mut service), stored.as_deref());
        Ok(())
    }

    /// Whether someone else has edited or deleted the Service since it was read.
    pub(crate) async fn is_edited(&self) -> bool {
        self.store.is_some() && self.unedited_version().await.is_none()
    }

    /// The resource version of the newest copy, if that asks for the same as ours.
    pub(crate) async fn unedited_version(&self) -> Option<String> {
        let service = self.service.lock().await;
        let latest = self.store.as_ref()?.get(&service.key())?;
        (latest.digest() == service.digest()).then(|| latest.metadata.resource_version.clone())
    }
}
