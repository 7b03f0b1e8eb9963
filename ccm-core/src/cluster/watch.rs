//! Feeds a cache from kube's watcher, which does the paging, bookmarks and relisting.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use futures::{Stream, StreamExt};
use kube::core::{DynamicResourceScope, ObjectMeta};
use kube::runtime::watcher::{self, Event};
use serde::{Deserialize, Deserializer};

use super::Selection;
use crate::client::error_from_kube;
use crate::{Error, Kube, Object, Result};

/// Half the usual page, since a page of full Nodes is the largest thing that we ever hold.
const PAGE_SIZE: u32 = 250;

/// A slim object in the shape that the watcher asks for.
pub(super) struct Wire<K> {
    pub object: Arc<K>,
    meta: ObjectMeta,
}

impl<K> Clone for Wire<K> {
    fn clone(&self) -> Self {
        Self { object: self.object.clone(), meta: self.meta.clone() }
    }
}

impl<K> fmt::Debug for Wire<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.meta.fmt(f)
    }
}

impl<'de, K: Object> Deserialize<'de> for Wire<K> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let object = K::deserialize(input)?;
        let meta = ObjectMeta {
            resource_version: Some(object.meta().resource_version.clone()),
            ..ObjectMeta::default()
        };
        Ok(Self { object: Arc::new(object), meta })
    }
}

impl<K: Object> kube::Resource for Wire<K> {
    type DynamicType = ();
    type Scope = DynamicResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        K::RESOURCE.kind.into()
    }

    fn group((): &()) -> Cow<'_, str> {
        K::RESOURCE.group.into()
    }

    fn version((): &()) -> Cow<'_, str> {
        K::RESOURCE.version.into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        K::RESOURCE.plural.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}

/// An endless stream that retries at once after an error; pausing is up to its reader.
pub(super) fn events<K: Object>(
    kube: &Kube,
    selection: &Selection,
) -> impl Stream<Item = Result<Event<Wire<K>>>> + use<K> {
    let api = match &selection.namespace {
        Some(namespace) => kube::Api::namespaced_with(kube.client(), namespace, &()),
        None => kube::Api::all_with(kube.client(), &()),
    };
    let config = watcher::Config {
        field_selector: selection.name.as_ref().map(|name| format!("metadata.name={name}")),
        page_size: Some(PAGE_SIZE),
        ..watcher::Config::default()
    };
    watcher::watcher(api, config).map(|event| {
        event.map_err(|error| explain(error).context(format!("watching {}", K::RESOURCE.plural)))
    })
}

fn explain(error: watcher::Error) -> Error {
    match error {
        watcher::Error::InitialListFailed(cause)
        | watcher::Error::WatchStartFailed(cause)
        | watcher::Error::WatchFailed(cause) => error_from_kube(cause),
        watcher::Error::WatchError(status) => error_from_kube(kube::Error::Api(status)),
        other => Error::from_cause(&other),
    }
}
