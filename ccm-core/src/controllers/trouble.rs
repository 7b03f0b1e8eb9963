//! The metrics that name what is in trouble. They are computed at each scrape from what the objects
//! themselves say, so they last as long as their cause and outlast a change of leader.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::jiff::Timestamp;
use tokio::time::timeout;

use super::context::Context;
use super::service::{ownership, status};
use crate::metrics::names::{
    CREDENTIALS_REMAINING, NODE_UNINITIALIZED, SERVICE_NOT_READY, SERVICE_WITHOUT_POD,
    SERVICES_PENDING,
};
use crate::sync::Watched;
use crate::text::{age, roughly};
use crate::{Cloud, Cluster, Metric, Metrics, Notice, Service};

/// A metric names this many objects, those that have been in trouble longest.
const MOST_SERIES: usize = 100;
/// The chart's alert has the same limit.
const EXPIRY_NOTICE: Duration = Duration::from_secs(7 * 24 * 3600);
/// An event is kept this long.
const EVENT_LIFETIME: Duration = Duration::from_secs(3600);

pub(super) fn measure_services(context: &Context) {
    let cluster = context.cluster().clone();
    context.metrics().before_render(move |metrics| {
        let (mut pending, mut unready) = (0, Vec::new());
        for service in cluster.services().all() {
            let is_waiting = !status::is_ready(&service) && !ownership::is_paused(&service);
            pending += u32::from(is_waiting && cluster.classes.covers(&service));
            let diagnosis =
                ownership::duty(&service, &cluster.classes).and_then(|_| status::shown(&service));
            unready.extend(
                diagnosis.map(|it| (status::unready_for(&service), [service.key(), it.reason])),
            );
        }
        metrics.set(&SERVICES_PENDING, &[], pending.into());
        set_longest(metrics, &SERVICE_NOT_READY, unready);
        metrics.clear(&SERVICE_WITHOUT_POD);
        let services = cluster.services().all().into_iter();
        for service in services.filter(|it| lacks_pod(&cluster, it)).take(MOST_SERIES) {
            metrics.set(&SERVICE_WITHOUT_POD, &[&service.key()], 1.0);
        }
    });
}

/// The first scrape starts the watch of EndpointSlices, so a cluster with no monitoring needs none.
fn lacks_pod(cluster: &Cluster, service: &Service) -> bool {
    let nodes = || cluster.endpoints.nodes_of(service).now_or_never()?.ok()?;
    cluster.classes.covers(service)
        && status::is_ready(service)
        && !service.spec.selector.is_empty()
        && nodes().is_some_and(|nodes| nodes.is_empty())
}

pub(super) fn measure_nodes(context: &Context) {
    let nodes = context.cluster().nodes().clone();
    context.metrics().before_render(move |metrics| {
        let tainted = nodes.all().into_iter().filter(|node| node.is_uninitialized());
        let tainted =
            tainted.map(|it| (age(it.metadata.creation_timestamp.as_deref()), [it.name().into()]));
        set_longest(metrics, &NODE_UNINITIALIZED, tainted.collect());
    });
}

fn set_longest<const N: usize>(
    metrics: &Metrics,
    metric: &Metric,
    mut all: Vec<(Duration, [String; N])>,
) {
    all.sort();
    metrics.clear(metric);
    for (time, labels) in all.iter().rev().take(MOST_SERIES) {
        metrics.set(metric, &labels.each_ref().map(String::as_str), time.as_secs() as f64);
    }
}

/// Zero once they have expired.
fn remaining(expiry: Timestamp) -> Duration {
    expiry.duration_since(crate::now()).try_into().unwrap_or_default()
}

/// The Warning about credentials that are near their end.
pub(crate) fn expiry_warning(cloud: &Cloud) -> Option<Notice> {
    let left = remaining(cloud.expiry?);
    let when =
        if left.is_zero() { "have expired".into() } else { format!("expire in {}", roughly(left)) };
    let message = format!("The cloud's credentials {when}; put new ones into the cloud-config");
    (left < EXPIRY_NOTICE).then(|| Notice::warning("CredentialsExpiring", message))
}

/// The leader's task. It never returns.
pub(crate) async fn watch_expiry(
    cloud: &Arc<Watched<Arc<Cloud>>>,
    metrics: &Metrics,
    warn: impl Fn(Notice),
) {
    let measured = Arc::downgrade(cloud);
    metrics.before_render(move |metrics| {
        metrics.clear(&CREDENTIALS_REMAINING);
        if let Some(expiry) = measured.upgrade().and_then(|cloud| cloud.get().expiry) {
            metrics.set(&CREDENTIALS_REMAINING, &[], remaining(expiry).as_secs() as f64);
        }
    });
    loop {
        let reloaded = cloud.changed();
        if let Some(warning) = expiry_warning(&cloud.get()) {
            tracing::warn!("{}", warning.message);
            warn(warning);
        }
        let _ = timeout(EVENT_LIFETIME, reloaded).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_metric_names_only_the_hundred_that_are_in_trouble_longest() {
        let metrics = Metrics::default();
        let names = |count: u64| {
            let all = (0..count).map(|it| (Duration::from_secs(it), [it.to_string()]));
            set_longest(&metrics, &NODE_UNINITIALIZED, all.collect());
            metrics.render()
        };
        let many = names(150);
        assert_eq!(many.matches("{name=").count(), 100);
        assert!(many.contains(r#"{name="50"} 50"#) && !many.contains(r#""49""#), "{many}");
        assert_eq!(names(1).matches("{name=").count(), 1);
    }
}
