//! Remembers the API server's decisions for a while. Callers choose the keys, so the size is bounded.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use ring::digest::{SHA256, digest};
use tokio::time::Instant;

use crate::sync::Locked;

const CAPACITY: usize = 1024;

/// Questions are kept as digests: they may hold a token, and may be long.
type Key = Box<[u8]>;

pub(super) struct Cache<V>(Mutex<BTreeMap<Key, (V, Instant)>>);

impl<V: Clone> Cache<V> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    pub(super) fn get(&self, question: &str) -> Option<V> {
        let entries = self.0.locked();
        let (decision, expires) = entries.get(&key(question))?;
        (Instant::now() < *expires).then(|| decision.clone())
    }

    pub(super) fn put(&self, question: &str, decision: V, ttl: Duration) {
        let mut entries = self.0.locked();
        if entries.len() >= CAPACITY {
            let soonest =
                entries.iter().min_by_key(|(_, (_, expires))| *expires).map(|(key, _)| key.clone());
            entries.remove(&soonest.unwrap_or_default());
        }
        entries.insert(key(question), (decision, Instant::now() + ttl));
    }
}

fn key(question: &str) -> Key {
    digest(&SHA256, question.as_bytes()).as_ref().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TTL: Duration = Duration::from_secs(10);

    #[tokio::test(start_paused = true)]
    async fn a_decision_lasts_for_its_time_to_live() {
        let cache = Cache::new();
        cache.put("kept", true, TTL);
        cache.put("not kept", true, Duration::ZERO);
        assert_eq!((cache.get("kept"), cache.get("not kept")), (Some(true), None));
        tokio::time::advance(TTL).await;
        assert_eq!(cache.get("kept"), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_cache_drops_what_expires_first() {
        let cache = Cache::new();
        cache.put("short", 0, TTL / 2);
        for number in 0..CAPACITY {
            cache.put(&number.to_string(), number, TTL);
        }
        assert_eq!(cache.0.locked().len(), CAPACITY);
        assert_eq!((cache.get("short"), cache.get("0")), (None, Some(0)));
    }
}
