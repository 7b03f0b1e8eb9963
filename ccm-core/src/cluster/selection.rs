//! The part of a kind that a store watches.

use std::time::Duration;

/// Which objects of a kind to watch.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub(super) namespace: Option<String>,
    pub(super) name: Option<String>,
    pub(super) labels: Option<String>,
    pub(super) is_optional: bool,
    pub(super) listing_period: Option<Duration>,
}

impl Selection {
    /// Every one in the cluster.
    pub fn all() -> Self {
        Self::default()
    }

    /// Every one in a namespace.
    pub fn namespace(namespace: impl Into<String>) -> Self {
        Self { namespace: Some(namespace.into()), ..Self::default() }
    }

    /// Only the one of this name.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Has the store list again this often, since a watch never shows what its listing left out.
    #[must_use]
    pub fn listed_every(self, period: Duration) -> Self {
        Self { listing_period: Some(period), ..self }
    }

    /// Only those that match this label selector.
    #[must_use]
    pub fn labelled(self, selector: impl Into<String>) -> Self {
        Self { labels: Some(selector.into()), ..self }
    }

    /// Lets the store start empty after a 403, with one log line. Before you act on the absence of
    /// an object, ask [`Store::is_forbidden`](crate::Store::is_forbidden).
    #[must_use]
    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }
}
