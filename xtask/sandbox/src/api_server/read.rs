//! Listings and watches.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::{Instant, sleep, timeout_at};

use super::ApiServer;
use super::failure::Failure;
use super::request::Request;
use super::selector::Selector;
use super::store::{Store, Watcher, line};
use crate::lock;

const BOOKMARK_PERIOD: Duration = Duration::from_secs(60);
/// How long a watch that names no timeout lasts, in seconds.
const DEFAULT_TIMEOUT: u64 = 1800;

fn number(request: &Request, name: &str) -> Result<Option<u64>, Failure> {
    let number = request.target.parameter(name).map(|text| text.parse()).transpose();
    Ok(number.map_err(Failure::bad_request)?.filter(|number| *number != 0))
}

/// One page. Every page of a listing shows the revision of the first.
pub fn list(store: &Store, request: &Request) -> Result<Bytes, Failure> {
    let Request { kind, target, .. } = request;
    let token = target.parameter("continue");
    let (revision, first_key) = match &token {
        None => (store.revision(), ""),
        Some(token) => token
            .split_once(':')
            .and_then(|(revision, key)| Some((revision.parse().ok()?, key)))
            .ok_or_else(|| Failure::bad_request("continue key is not valid"))?,
    };
    let (objects, selector) = (store.as_of(&kind.plural, revision)?, Selector::of(target));
    let mut selected = objects
        .iter()
        .filter(|(key, object)| key.as_str() >= first_key && selector.matches(&object.value));
    let limit = number(request, "limit")?.map_or(usize::MAX, |limit| limit as usize);
    let page = Vec::from_iter(selected.by_ref().take(limit).map(|(_, object)| object.json()));
    let mut metadata = json!({"resourceVersion": revision.to_string()});
    if let Some((next_key, _)) = selected.next() {
        metadata["continue"] = format!("{revision}:{next_key}").into();
    }
    let head = format!(
        r#"{{"kind":"{}List","apiVersion":"{}","metadata":{metadata},"items":["#,
        kind.name, kind.api_version
    );
    let page = Vec::from_iter(page.iter().map(|object| &object[..])).join(&b',');
    Ok([head.as_bytes(), &page, b"]}"].concat().into())
}

/// The events after the request's resource version or, if it has none, every object and then those.
pub fn watch(server: &ApiServer, store: &mut Store, request: &Request) -> Result<Body, Failure> {
    let Request { kind, target, .. } = request;
    let since = number(request, "resourceVersion")?;
    let timeout = number(request, "timeoutSeconds")?.unwrap_or(DEFAULT_TIMEOUT);
    let (lines, receiver) = unbounded_channel();
    let watcher = Watcher {
        resource: kind.plural.clone(),
        selector: Selector::of(target),
        since: since.unwrap_or(store.revision()),
        lines,
    };
    if since.is_none() {
        for object in store.all(&kind.plural).filter(|it| watcher.selector.matches(&it.value)) {
            watcher.send("ADDED", &object.json());
        }
    }
    store.watch(watcher);

    let wants_bookmarks = target.parameter("allowWatchBookmarks").is_some_and(|it| it == "true");
    let (state, empty) =
        (Arc::downgrade(&server.0), json!({"kind": kind.name, "apiVersion": kind.api_version}));
    let bookmark = Arc::new(move || {
        let revision = lock(&*state.upgrade()?).store.revision();
        let mut object = empty.clone();
        object["metadata"] = json!({"resourceVersion": revision.to_string()});
        (revision >= since.unwrap_or(0)).then(|| line("BOOKMARK", object.to_string().as_bytes()))
    });
    let start = (receiver, Instant::now() + BOOKMARK_PERIOD);
    let events = stream::unfold(start, move |(mut receiver, mut due)| {
        let bookmark = bookmark.clone();
        async move {
            let line = loop {
                if let Ok(line) = timeout_at(due, receiver.recv()).await {
                    break line?;
                }
                due += BOOKMARK_PERIOD;
                // A bookmark must not overtake an event.
                if wants_bookmarks
                    && receiver.is_empty()
                    && let Some(line) = bookmark()
                {
                    break Ok(line);
                }
            };
            Some((line, (receiver, due)))
        }
    });
    Ok(Body::from_stream(events.take_until(sleep(Duration::from_secs(timeout)))))
}
