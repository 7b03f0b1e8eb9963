//! Feeds a cache from kube's watcher, which does the paging, bookmarks and relisting.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::core::{DynamicResourceScope, ObjectMeta};
use kube::runtime::watcher::{self, Event};
use serde::{Deserialize, Deserializer};
use tokio::time::{Instant, timeout};

use super::selection::Selection;
use crate::client::paging::{MAX_ITEMS, MAX_PAGES, over_limit};
use crate::client::{error_from_kube, is_too_large};
use crate::panics::contain_async;
use crate::{Error, ErrorKind, Kube, Object, Result};

/// Half the usual page, since a page of full Nodes is the largest thing that we ever hold. It
/// shrinks whenever a page is over the size limit.
const PAGE_SIZE: u32 = 250;
/// While watching, the watcher notices a dead stream by itself; a listing has no such guard.
const PAGE_DEADLINE: Duration = Duration::from_secs(60);
/// A watch never shows what its listing left out, so an empty listing is believed only this long.
const EMPTY_FOR: Duration = Duration::from_secs(240);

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

/// The watcher's events, within our limits. It tries again at once after an error; pausing is up to
/// its reader.
pub(super) struct Watch<K> {
    kube: Kube,
    selection: Selection,
    events: Events<K>,
    page_size: u32,
    /// How many objects the listing in progress has shown.
    listed: Option<usize>,
    has_doubted: bool,
    /// When to list again, if the last listing was empty.
    relist_at: Option<Instant>,
}

type Events<K> = BoxStream<'static, watcher::Result<Event<Wire<K>>>>;

impl<K: Object> Watch<K> {
    pub fn new(kube: Kube, selection: Selection) -> Self {
        let events = events(&kube, &selection, PAGE_SIZE);
        let (page_size, listed, relist_at) = (PAGE_SIZE, None, None);
        Self { kube, selection, events, page_size, listed, has_doubted: false, relist_at }
    }

    pub fn is_listing(&self) -> bool {
        self.listed.is_some()
    }

    pub async fn next(&mut self) -> Result<Event<Wire<K>>> {
        let until_relist =
            self.relist_at.map_or(Duration::MAX, |at| at.duration_since(Instant::now()));
        let deadline = if self.is_listing() { PAGE_DEADLINE } else { until_relist };
        let next = contain_async(async {
            let event = timeout(deadline, self.events.next()).await.ok().flatten();
            event.ok_or_else(|| Error::transient(format!("no response within {PAGE_DEADLINE:?}")))
        });
        let event = match next.await {
            Ok(Ok(event)) => event,
            Ok(Err(failure)) => return self.recover(failure),
            Err(_) if self.relist_at.is_some_and(|at| at <= Instant::now()) => {
                self.restart();
                return Ok(Event::Init);
            }
            Err(error) => return Err(self.give_up(error)),
        };
        self.listed = match (&event, self.listed) {
            (Event::Init, _) => Some(0),
            (Event::InitApply(_), Some(MAX_ITEMS)) => {
                return Err(self
                    .give_up(Error::transient(format!("over the limit of {MAX_ITEMS} objects"))));
            }
            (Event::InitApply(_), listed) => listed.map(|listed| listed + 1),
            // An empty listing would blind the store until the next one, so it is asked for twice.
            (Event::InitDone, Some(0)) if !self.has_doubted && self.selection.name.is_none() => {
                self.has_doubted = true;
                self.restart();
                return Ok(Event::Init);
            }
            (Event::InitDone, Some(0)) if self.selection.name.is_none() => {
                self.relist_at = Some(Instant::now() + EMPTY_FOR);
                None
            }
            _ => None,
        };
        self.has_doubted &= self.is_listing();
        Ok(event)
    }

    fn recover(&mut self, failure: watcher::Error) -> Result<Event<Wire<K>>> {
        let is_one_bad_object =
            matches!(failure, watcher::Error::WatchFailed(kube::Error::SerdeError(_)));
        let error = explain(failure).context(format!("watching {}", K::RESOURCE.plural));
        if self.is_listing() && is_too_large(&error) && self.page_size > 1 {
            self.page_size = (self.page_size / 4).max(1);
            tracing::info!("{error}; asking for {} at a time", self.page_size);
            self.restart();
            return Ok(Event::Init);
        }
        // While we were cut off, etcd may have been restored. The API server would then accept our
        // resource version, which lies in its future, and send nothing.
        if !is_one_bad_object && error.kind() != ErrorKind::Throttled {
            self.restart();
        }
        Err(error)
    }

    fn give_up(&mut self, why: Error) -> Error {
        self.restart();
        why.context(format!("listing {}", K::RESOURCE.plural))
    }

    /// Makes the next event begin a listing.
    fn restart(&mut self) {
        self.events = events(&self.kube, &self.selection, self.page_size);
        self.relist_at = None;
    }
}

fn events<K: Object>(kube: &Kube, selection: &Selection, page_size: u32) -> Events<K> {
    let client = with_page_limit(kube.clone());
    let api = match &selection.namespace {
        Some(namespace) => kube::Api::namespaced_with(client, namespace, &()),
        None => kube::Api::all_with(client, &()),
    };
    let config = watcher::Config {
        field_selector: selection.name.as_ref().map(|name| format!("metadata.name={name}")),
        page_size: Some(page_size),
        ..watcher::Config::default()
    };
    watcher::watcher(api, config).boxed()
}

/// The watcher follows pages without a word, so empty ones can only be counted beneath it.
fn with_page_limit(kube: Kube) -> kube::Client {
    let mut pages = 0;
    let send = move |request: http::Request<kube::client::Body>| {
        let continues = request.uri().query().is_some_and(|query| query.contains("continue="));
        pages = if continues { pages + 1 } else { 1 };
        let (kube, is_over) = (kube.clone(), pages > MAX_PAGES);
        async move {
            if is_over { Err(over_limit(MAX_PAGES, "pages")) } else { kube.stream(request).await }
        }
    };
    kube::Client::new(tower::service_fn(send), "default")
}

fn explain(error: watcher::Error) -> Error {
    match error {
        watcher::Error::InitialListFailed(cause)
        | watcher::Error::WatchStartFailed(cause)
        | watcher::Error::WatchFailed(cause) => error_from_kube(cause),
        watcher::Error::WatchError(status) => error_from_kube(kube::Error::Api(status)),
        other => Error::from_source(other),
    }
}
