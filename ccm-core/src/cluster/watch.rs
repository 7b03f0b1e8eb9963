//! Keeps a cache current: it lists, watches from that version, and lists again after any failure.
//!
//! While we were cut off, etcd may have been restored. The API server would then accept our resource
//! version, which lies in its future, and send nothing. kube's watcher would resume there, and it
//! has neither a deadline nor a limit for a listing.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http_body_util::BodyExt;
use kube::core::{ListMeta, WatchEvent};
use serde::Deserialize;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::cache::Cache;
use super::selection::Selection;
use crate::client::paging::{MAX_ITEMS, MAX_PAGES, over_limit};
use crate::client::{is_too_large, status_error};
use crate::panics::contain;
use crate::sync::Watched;
use crate::{Backoff, Error, ErrorKind, Kube, Locked, Object, Result, null_as_default};

/// Half the usual page, since a page of full Nodes is the largest thing that we ever hold. It
/// shrinks whenever a page is over the size limit.
const PAGE_SIZE: u32 = 250;
/// A watch never shows what its listing left out, so an empty listing is believed only this long.
const EMPTY_FOR: Duration = Duration::from_secs(240);
/// The server is asked to end a watch after 290 s, so one that is silent for longer is dead.
const LONGEST_SILENCE: Duration = Duration::from_secs(295);
/// Watches start at least this far apart, in case a server ends each one at once.
const SPACING: Duration = Duration::from_secs(1);
const RETRY: Backoff =
    Backoff { first: Duration::from_millis(200), longest: Duration::from_secs(10) };
const RETRY_WHEN_DENIED: Backoff =
    Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(120) };
/// How often a first listing obeys `Retry-After` before it counts as failing.
const PAUSES_GRANTED: u32 = 5;
/// A watch that has lasted this long ends a streak of failures.
const STREAK_GAP: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub(super) struct SyncState {
    pub is_synced: bool,
    /// Whether it counts as synced only because it is optional, and has never been listed.
    pub is_forbidden: bool,
    pub failure: Option<Error>,
}

pub(super) struct Watch<K> {
    kube: Kube,
    selection: Selection,
    pub cache: Mutex<Cache<K>>,
    pub state: Watched<SyncState>,
}

#[derive(Deserialize)]
struct Page<K> {
    metadata: ListMeta,
    #[serde(deserialize_with = "null_as_default", bound = "K: Deserialize<'de>")]
    items: Vec<K>,
}

impl<K: Object> Watch<K> {
    pub fn new(kube: Kube, selection: Selection) -> Self {
        Self { kube, selection, cache: Mutex::default(), state: Watched::default() }
    }

    /// It never returns.
    pub async fn run(self: Arc<Self>) {
        let (mut failures, mut page_size) = (0, PAGE_SIZE);
        loop {
            let mut listing = self.list(page_size).await;
            // An empty listing would blind the store until the next one, so it is asked for twice.
            let is_doubtful = |count| count == 0 && self.selection.name.is_none();
            if listing.as_ref().is_ok_and(|(_, count)| is_doubtful(*count)) {
                listing = self.list(page_size).await;
            }
            let error = match listing {
                Ok((version, count)) => {
                    self.cache.locked().end_listing();
                    self.succeed();
                    let start = Instant::now();
                    let period = self.selection.listing_period.unwrap_or(Duration::MAX);
                    let lifetime = if is_doubtful(count) { EMPTY_FOR } else { period };
                    let ended = timeout(lifetime, self.follow(version)).await;
                    failures = if start.elapsed() > STREAK_GAP { 0 } else { failures };
                    let Ok(error) = ended else { continue };
                    error
                }
                Err(error) if is_too_large(&error) && page_size > 1 => {
                    page_size = (page_size / 4).max(1);
                    let kind = K::RESOURCE.plural;
                    tracing::info!("watching {kind}: {error}; asking for {page_size} at a time");
                    continue;
                }
                Err(error) => error,
            };
            failures += 1;
            let is_asked_to_wait = error.retry_after().is_some() && !self.state.locked().is_synced;
            // An expired resource version is routine.
            if error.status() != Some(410) && (!is_asked_to_wait || failures > PAUSES_GRANTED) {
                self.fail(error.clone());
            }
            let backoff = if error.kind() == ErrorKind::Denied { RETRY_WHEN_DENIED } else { RETRY };
            sleep(backoff.after(failures).max(error.retry_after().unwrap_or_default())).await;
        }
    }

    /// Puts each page into the cache. Returns the listing's version, and how many objects it had.
    async fn list(&self, page_size: u32) -> Result<(String, usize)> {
        self.check_right_to_watch().await?;
        self.cache.locked().begin_listing();
        let (limit, mut position) = (page_size.to_string(), String::new());
        let (mut count, mut kept) = (0, 0);
        for _ in 0..MAX_PAGES {
            let path = self.path(&[("limit", &limit), ("continue", &position)]);
            let Page::<K> { metadata, mut items } = self.kube.page(&path).await?;
            count += items.len();
            items.retain(K::is_of_interest);
            kept += items.len();
            if kept > MAX_ITEMS {
                return Err(over_limit(MAX_ITEMS, "objects"));
            }
            items.into_iter().for_each(|object| self.cache.locked().listed(Arc::new(object)));
            position = metadata.continue_.unwrap_or_default();
            if position.is_empty() {
                return Ok((given(metadata.resource_version.unwrap_or_default())?, count));
            }
        }
        Err(over_limit(MAX_PAGES, "pages"))
    }

    /// A Go controller's role may grant `list` without `watch`. An optional store would then be
    /// minutes out of date, and would list the whole cluster's objects at every retry.
    async fn check_right_to_watch(&self) -> Result<()> {
        let SyncState { is_synced, is_forbidden, .. } = *self.state.locked();
        let is_wide = self.selection.is_optional && self.selection.name.is_none();
        if !is_wide || (is_synced && !is_forbidden) {
            return Ok(());
        }
        // A watch from an expired version costs the server nothing.
        let opened =
            self.kube.stream(&self.path(&[("watch", "true"), ("resourceVersion", "1")])).await;
        opened.err().filter(Error::is_forbidden).map_or(Ok(()), Err)
    }

    /// Opens one watch after another, and returns the first failure.
    async fn follow(&self, mut version: String) -> Error {
        loop {
            let start = Instant::now();
            if let Err(error) = self.watch(&mut version).await {
                return error;
            }
            sleep_until(start + SPACING).await;
        }
    }

    async fn watch(&self, version: &mut String) -> Result<()> {
        let path = self.path(&[
            ("watch", "true"),
            ("timeoutSeconds", "290"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
        ]);
        let mut body = self.kube.stream(&path).await?.into_body();
        // A watch is endless by design, so each line counts as a response.
        let (mut line, mut reservation) = (Vec::new(), self.kube.reserve());
        while let Ok(Some(frame)) = timeout(LONGEST_SILENCE, body.frame()).await {
            if frame.as_ref().is_err_and(was_closed) {
                break;
            }
            for part in frame?.into_data().unwrap_or_default().split_inclusive(|&it| it == b'\n') {
                reservation.grow(part)?;
                line.extend_from_slice(part);
                if part.ends_with(b"\n") {
                    match contain(|| Ok(serde_json::from_slice(&line)))? {
                        Ok(event) => *version = self.apply(event)?,
                        // A new listing would fail on the same object, so the watch goes on.
                        Err(cause) if cause.is_data() => self.fail(Error::from_source(cause)),
                        Err(cause) => return Err(Error::from_source(cause)),
                    }
                    (line, reservation) = (Vec::new(), self.kube.reserve());
                }
            }
        }
        // A proxy may answer with a page of its own while the API server is down for a restore.
        if line.is_empty() {
            Ok(())
        } else {
            Err(Error::transient("the response ends with no whole event"))
        }
    }

    /// Returns the event's resource version.
    fn apply(&self, event: WatchEvent<K>) -> Result<String> {
        let version = match &event {
            WatchEvent::Added(it) | WatchEvent::Modified(it) | WatchEvent::Deleted(it) => {
                given(it.meta().resource_version.clone())?
            }
            WatchEvent::Bookmark(bookmark) => given(bookmark.metadata.resource_version.clone())?,
            WatchEvent::Error(status) => return Err(status_error(status)),
        };
        match event {
            WatchEvent::Added(it) | WatchEvent::Modified(it) if it.is_of_interest() => {
                self.cache.locked().watched(Arc::new(it))
            }
            WatchEvent::Deleted(it) => self.cache.locked().deleted(&it),
            _ => {}
        }
        self.succeed();
        Ok(version)
    }

    /// The collection's path, with the parameters that have a value.
    fn path(&self, parameters: &[(&str, &str)]) -> String {
        let Selection { namespace, name, labels, .. } = &self.selection;
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(parameters.iter().filter(|(_, value)| !value.is_empty()));
        query.extend_pairs(name.iter().map(|it| ("fieldSelector", format!("metadata.name={it}"))));
        query.extend_pairs(labels.iter().map(|it| ("labelSelector", it)));
        let collection = K::RESOURCE.path(namespace.as_deref().unwrap_or_default(), "");
        format!("{collection}?{}", query.finish())
    }

    pub fn succeed(&self) {
        self.state.set(SyncState { is_synced: true, ..SyncState::default() });
    }

    /// A refusal never empties a store: what has been listed stays, as after any other failure.
    fn fail(&self, error: Error) {
        let error = error.context(format!("watching {}", K::RESOURCE.plural));
        let SyncState { is_synced, is_forbidden, failure } = self.state.locked().clone();
        let is_excused = self.selection.is_optional
            && (error.is_forbidden() || self.kube.options().is_absent)
            && (is_forbidden || !is_synced);
        if failure.as_ref() != Some(&error) {
            let next = if is_excused { "carrying on without them" } else { "trying again" };
            tracing::warn!("{error}; {next}");
        }
        if is_excused && !is_synced {
            let mut cache = self.cache.locked();
            cache.begin_listing();
            cache.end_listing();
        }
        let (is_synced, is_forbidden) = (is_synced || is_excused, is_forbidden || is_excused);
        self.state.set(SyncState { is_synced, is_forbidden, failure: Some(error) });
    }
}

/// A watch from no version would start at the present, and miss what came before.
fn given(version: String) -> Result<String> {
    let version = Some(version).filter(|version| !version.is_empty());
    version.ok_or_else(|| Error::transient("the response has no resource version"))
}

/// Whether the other side closed the connection in mid-stream, as a proxy does with an old one.
fn was_closed(error: &Error) -> bool {
    std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source())
        .filter_map(|cause| cause.downcast_ref::<std::io::Error>())
        .any(|cause| cause.kind() == std::io::ErrorKind::UnexpectedEof)
}
