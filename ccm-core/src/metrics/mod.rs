//! Prometheus metrics. A [`Metric`] constant is the one source of a series and of its reference entry.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::{Family, MetricConstructor};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::sync::Locked;

pub(crate) mod names;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Counter,
    Gauge,
    Histogram(&'static [f64]),
}

/// The definition of a metric: its full name, its label names and what it means.
#[derive(Clone, Copy, Debug)]
pub struct Metric {
    pub(crate) name: &'static str,
    pub(crate) labels: &'static [&'static str],
    pub(crate) help: &'static str,
    pub(crate) kind: Kind,
}

impl Metric {
    /// A count that only rises. Its name ends in `_total`.
    pub const fn counter(
        name: &'static str,
        labels: &'static [&'static str],
        help: &'static str,
    ) -> Self {
        Self { name, labels, help, kind: Kind::Counter }
    }

    /// A value that goes up and down.
    pub const fn gauge(
        name: &'static str,
        labels: &'static [&'static str],
        help: &'static str,
    ) -> Self {
        Self { name, labels, help, kind: Kind::Gauge }
    }

    /// A distribution of durations, with bucket bounds in seconds.
    pub const fn histogram(
        name: &'static str,
        labels: &'static [&'static str],
        buckets: &'static [f64],
        help: &'static str,
    ) -> Self {
        Self { name, labels, help, kind: Kind::Histogram(buckets) }
    }
}

type Labels = Vec<(&'static str, String)>;

#[derive(Clone)]
struct Buckets(&'static [f64]);

impl MetricConstructor<Histogram> for Buckets {
    fn new_metric(&self) -> Histogram {
        Histogram::new(self.0.iter().copied())
    }
}

enum Series {
    Counter(Family<Labels, Counter>),
    Gauge(Family<Labels, Gauge<f64, AtomicU64>>),
    Histogram(Family<Labels, Histogram, Buckets>),
}

#[derive(Default)]
struct Registered {
    registry: Registry,
    series: HashMap<&'static str, Series>,
}

type Refresh = Box<dyn Fn(&Metrics) + Send>;

/// The process's metrics. A series appears when it is first used. Label values are given in the
/// order of the definition, and must come from a small fixed set.
#[derive(Clone, Default)]
pub struct Metrics {
    registered: Arc<Mutex<Registered>>,
    refreshers: Arc<Mutex<Vec<Refresh>>>,
}

impl Metrics {
    /// Adds one to a counter.
    pub fn increment(&self, metric: &Metric, labels: &[&str]) {
        self.record(metric, labels, 1.0);
    }

    /// Shows a counter of one label at zero, since Prometheus sees no increase in a series that begins at 1.
    pub(crate) fn declare(&self, metric: &Metric, values: &[&str]) {
        values.iter().for_each(|value| self.record(metric, &[value], 0.0));
    }

    /// Sets a gauge.
    pub fn set(&self, metric: &Metric, labels: &[&str], value: f64) {
        self.record(metric, labels, value);
    }

    /// Drops every series of a gauge.
    pub(crate) fn clear(&self, metric: &Metric) {
        if let Some(Series::Gauge(family)) = self.registered.locked().series.get(metric.name) {
            family.clear();
        }
    }

    /// Adds a duration to a histogram.
    pub fn observe(&self, metric: &Metric, labels: &[&str], duration: Duration) {
        self.record(metric, labels, duration.as_secs_f64());
    }

    /// Everything, in the Prometheus text format.
    pub fn render(&self) -> String {
        // The lock is held throughout, so that one scrape does not clear what another is encoding.
        let refreshers = self.refreshers.locked();
        refreshers.iter().for_each(|refresh| refresh(self));
        let mut text = String::new();
        // Writing to a String cannot fail.
        let _ = prometheus_client::encoding::prometheus_text::encode(
            &mut text,
            &self.registered.locked().registry,
        );
        text
    }

    /// Runs before each [`render`](Self::render), for gauges that are cheaper to compute than to track.
    pub(crate) fn before_render(&self, refresh: impl Fn(&Self) + Send + 'static) {
        self.refreshers.locked().push(Box::new(refresh));
    }

    fn record(&self, metric: &Metric, values: &[&str], amount: f64) {
        debug_assert_eq!(metric.labels.len(), values.len(), "labels of {}", metric.name);
        let labels: Labels = metric
            .labels
            .iter()
            .copied()
            .zip(values.iter().map(|&value| value.to_owned()))
            .collect();
        let Registered { registry, series } = &mut *self.registered.locked();
        match series.entry(metric.name).or_insert_with(|| register(registry, metric)) {
            Series::Counter(family) => drop(family.get_or_create(&labels).inc_by(amount as u64)),
            Series::Gauge(family) => drop(family.get_or_create(&labels).set(amount)),
            Series::Histogram(family) => family.get_or_create(&labels).observe(amount),
        }
    }
}

fn register(registry: &mut Registry, metric: &Metric) -> Series {
    match metric.kind {
        Kind::Counter => {
            let family = Family::default();
            // The library appends the suffix itself.
            registry.register(metric.name.trim_end_matches("_total"), metric.help, family.clone());
            Series::Counter(family)
        }
        Kind::Gauge => {
            let family = Family::default();
            registry.register(metric.name, metric.help, family.clone());
            Series::Gauge(family)
        }
        Kind::Histogram(bounds) => {
            let family = Family::new_with_constructor(Buckets(bounds));
            registry.register(metric.name, metric.help, family.clone());
            Series::Histogram(family)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_appear_under_their_full_names() {
        let metrics = Metrics::default();
        metrics.increment(&names::CLOUD_REQUESTS, &["list", "200"]);
        metrics.increment(&names::CLOUD_REQUESTS, &["list", "200"]);
        metrics.observe(&names::CLOUD_REQUEST_DURATION, &["list"], Duration::from_millis(20));
        let text = metrics.render();
        assert!(
            text.contains("ccm_cloud_requests_total{operation=\"list\",code=\"200\"} 2\n"),
            "{text}"
        );
        assert!(
            text.contains("ccm_cloud_request_duration_seconds_count{operation=\"list\"} 1\n"),
            "{text}"
        );
    }

    #[test]
    fn label_values_stay_text() {
        let metrics = Metrics::default();
        metrics.set(&names::LEADER, &["a\"}\nb"], 1.0);
        let text = metrics.render();
        assert!(text.contains(r#"{name="a\"}\nb"}"#), "{text}");
    }
}
