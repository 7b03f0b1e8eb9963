//! Core `v1` Events, which every installed role may write, sent from a bounded background queue.
//!
//! Publishing never waits. Events give way to real work for a few seconds, and a repeat of the same
//! event is only counted, so a stuck object makes one write every few minutes.

use std::collections::HashMap;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use crate::hash::hash;
use crate::text::Clipped;
use crate::{ErrorKind, Kube, Meta, Notice, Object, Patch, Resource, Result};

const EVENTS: Resource = Resource::new("", "v1", "Event", "events");
/// One for each Node at Kubernetes' ceiling, with room for the Services.
const CAPACITY: usize = 8192;
const MAX_MESSAGE_CHARACTERS: usize = 1000;
const LONGEST_DEFERRAL: Duration = Duration::from_secs(5);
const REPEAT_INTERVAL: Duration = Duration::from_secs(300);
/// Upstream's allowance for one object: this many events, then one for each interval.
const BURST: u32 = 25;

struct Event {
    kube: Kube,
    source: &'static str,
    resource: Resource,
    namespace: String,
    name: String,
    uid: String,
    notice: Notice,
    at: Timestamp,
    queued_at: Instant,
}

enum Message {
    Event(Box<Event>),
    Flush(oneshot::Sender<()>),
}

/// Publishes events under one source name and identity.
#[derive(Clone)]
pub(crate) struct Events {
    queue: mpsc::Sender<Message>,
    kube: Kube,
    source: &'static str,
}

impl Events {
    /// The publisher, and the future that does its sending.
    pub fn new(kube: &Kube, source: &'static str) -> (Self, impl Future<Output = ()> + use<>) {
        let (queue, receiver) = mpsc::channel(CAPACITY);
        (Self { queue, kube: kube.clone(), source }, send_all(receiver))
    }

    pub fn as_source(&self, kube: &Kube, source: &'static str) -> Self {
        Self { queue: self.queue.clone(), kube: kube.clone(), source }
    }

    pub fn publish<K: Object>(&self, object: &K, notice: Notice) {
        self.publish_on(K::RESOURCE, object.meta(), notice);
    }

    pub fn publish_on(&self, resource: Resource, object: &Meta, notice: Notice) {
        let event = Event {
            kube: self.kube.clone(),
            source: self.source,
            resource,
            namespace: object.namespace.clone(),
            name: object.name.clone(),
            uid: object.uid.clone(),
            notice,
            at: crate::now(),
            queued_at: Instant::now(),
        };
        if self.queue.try_send(Message::Event(Box::new(event))).is_err() {
            tracing::debug!(object = object.key(), "dropped an event, since too many are waiting");
        }
    }

    /// Waits until everything published so far has been sent.
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        if self.queue.send(Message::Flush(done)).await.is_ok() {
            let _ = flushed.await;
        }
    }
}

/// The last event sent about one object, and what is left of its allowance.
struct Correlator {
    digest: u64,
    event_name: String,
    count: u32,
    sent_at: Instant,
    allowance_full_at: Instant,
}

async fn send_all(mut queue: mpsc::Receiver<Message>) {
    let mut correlators: HashMap<u64, Correlator> = HashMap::new();
    let (mut pruned_at, mut was_refused) = (Instant::now(), false);
    let mut last_at = Timestamp::UNIX_EPOCH;
    while let Some(message) = queue.recv().await {
        let mut event = match message {
            Message::Event(event) => event,
            Message::Flush(done) => {
                let _ = done.send(());
                continue;
            }
        };
        // The time is part of an event's name, so of two with one time the second would be lost.
        if event.at <= last_at && last_at.duration_since(event.at).as_secs() == 0 {
            event.at = last_at + Duration::from_nanos(1);
        }
        last_at = event.at;
        give_way(&event).await;
        if pruned_at.elapsed() > Duration::from_secs(60) {
            correlators.retain(|_, correlator| correlator.sent_at.elapsed() < REPEAT_INTERVAL * 3);
            pruned_at = Instant::now();
        }
        match send(&event, &mut correlators).await {
            Ok(()) => was_refused = false,
            Err(error) if std::mem::replace(&mut was_refused, true) => {
                tracing::debug!("writing an event: {error}")
            }
            Err(error) => tracing::warn!("writing an event: {error}"),
        }
    }
}

async fn give_way(event: &Event) {
    const POLL: Duration = Duration::from_millis(50);
    // The work that raised an event usually has a write or two still to come.
    sleep(POLL.saturating_sub(event.queued_at.elapsed())).await;
    while event.kube.in_flight() > 0 && event.queued_at.elapsed() < LONGEST_DEFERRAL {
        sleep(POLL).await;
    }
}

async fn send(event: &Event, correlators: &mut HashMap<u64, Correlator>) -> Result<()> {
    // Events of objects that have no namespace live in `default`.
    let namespace = if event.namespace.is_empty() { "default" } else { &event.namespace };
    let (now, at) = (Instant::now(), format!("{:.0}", event.at));
    let digest = hash(&event.notice);
    let fresh = || Correlator {
        digest: !digest,
        event_name: String::new(),
        count: 0,
        sent_at: now,
        allowance_full_at: now,
    };
    let correlator = correlators
        .entry(hash(&(&event.uid, event.source, event.notice.is_warning)))
        .or_insert_with(fresh);
    let debt = correlator.allowance_full_at.saturating_duration_since(now);
    let is_repeat = correlator.digest == digest;
    correlator.count += u32::from(is_repeat);
    if debt >= REPEAT_INTERVAL * BURST
        || (is_repeat && event.notice.is_warning && now < correlator.sent_at + REPEAT_INTERVAL)
    {
        return Ok(());
    }
    (correlator.sent_at, correlator.allowance_full_at) = (now, now + debt + REPEAT_INTERVAL);
    if is_repeat {
        let patch = Patch::Merge(json!({"count": correlator.count, "lastTimestamp": at}));
        match event
            .kube
            .patch::<IgnoredAny>(&EVENTS.path(namespace, &correlator.event_name), &patch)
            .await
        {
            Err(error) if error.status() == Some(404) => {}
            result => return result.map(drop),
        }
    }
    let prefix = event.name.get(..230).unwrap_or(&event.name).trim_end_matches(['.', '-']);
    let name = format!("{prefix}.{:x}", event.at.as_nanosecond());
    let body = json!({
        "metadata": {"name": name},
        "involvedObject": {
            "apiVersion": event.resource.api_version(),
            "kind": event.resource.kind,
            "namespace": event.namespace,
            "name": event.name,
            "uid": event.uid,
        },
        "type": if event.notice.is_warning { "Warning" } else { "Normal" },
        "reason": event.notice.reason,
        "message": Clipped(&event.notice.message, MAX_MESSAGE_CHARACTERS).to_string(),
        "source": {"component": event.source},
        "reportingComponent": event.source,
        "firstTimestamp": at,
        "lastTimestamp": at,
        "count": 1,
    });
    create(event, &EVENTS.path(namespace, ""), &body).await?;
    (correlator.digest, correlator.event_name, correlator.count) = (digest, name, 1);
    Ok(())
}

/// Rides out a short absence of the API server. The fixed name makes a second attempt harmless.
async fn create(event: &Event, path: &str, body: &serde_json::Value) -> Result<()> {
    loop {
        match event.kube.create::<IgnoredAny>(path, body).await {
            Err(error) if error.kind() == ErrorKind::Conflict => return Ok(()),
            Err(error)
                if error.status().is_none()
                    && event.queued_at.elapsed() < Duration::from_secs(120) =>
            {
                sleep(Duration::from_secs(2)).await;
            }
            result => return result.map(drop),
        }
    }
}
