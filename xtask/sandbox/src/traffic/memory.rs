//! Earlier responses, from which stale reads are served.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use axum::response::Response;
use bytes::Bytes;
use http::response::Parts;
use tokio::time::Instant;

use super::Call;
use crate::lock;

/// By default, a response that changed longer ago than this has reached every replica.
pub const LONGEST_LAG: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Memory(Mutex<HashMap<String, Versions>>);

struct Versions {
    newest: (Parts, Bytes),
    /// The one before, and when it was last seen to be true.
    older: Option<((Parts, Bytes), Instant)>,
    seen: Instant,
}

impl Memory {
    /// Keeps `response`, and returns it or the one before, if that was true less than `lag` ago.
    pub async fn pass(&self, call: &Call, response: Response, lag: Duration) -> Option<Response> {
        let (parts, body) = response.into_parts();
        let now = (parts, axum::body::to_bytes(body, usize::MAX).await.ok()?);
        let mut all = lock(&self.0);
        let versions = all.entry(question(call)).or_insert_with(|| Versions {
            newest: now.clone(),
            older: None,
            seen: call.at,
        });
        // The headers can differ under one body, as when they name the caller's account.
        let last = std::mem::replace(&mut versions.newest, now);
        if last.1 != versions.newest.1 {
            versions.older = Some((last, versions.seen));
        }
        versions.seen = call.at;
        let older = versions.older.as_ref().filter(|(_, seen)| seen.elapsed() < lag);
        let (parts, body) = older.map_or(&versions.newest, |(older, _)| older).clone();
        Some(Response::from_parts(parts, body.into()))
    }
}

/// The request without the parameters that differ each time.
fn question(call: &Call) -> String {
    let request = format!("{}&{}", call.uri, String::from_utf8_lossy(&call.body));
    let is_lasting = |part: &&str| !part.starts_with("signature=") && !part.starts_with("expires=");
    Vec::from_iter(request.split(['?', '&']).filter(is_lasting)).join("&")
}
