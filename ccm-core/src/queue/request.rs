//! What a reconcile is given, and what it answers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::backoff::Backoff;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// Somebody is waiting for this object.
    Urgent,
    /// Something changed that concerns many objects.
    Bulk,
    /// Start-up and periodic checks.
    Routine,
}

/// A request to reconcile one key.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReconcileRequest {
    /// The key that was enqueued, such as an object's [`namespace/name`](crate::Meta::key).
    pub key: Arc<str>,
    /// What the cloud said at or after this time is recent enough: see [`Snapshot`](crate::Snapshot).
    pub since: Instant,
    /// False if only hints led here, so that the work may be skipped when nothing changed.
    pub(crate) is_forced: bool,
    /// Failures since the key last succeeded.
    pub(crate) failures: u32,
    pub(crate) queued_at: Instant,
}

/// When a key is reconciled again if nothing enqueues it sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Requeue(pub(super) When);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum When {
    Never,
    AsBefore,
    After(Duration),
    Round(Duration),
    Recheck(Backoff),
    Resume(Duration),
    Poll(Backoff),
}

impl Requeue {
    /// It succeeded, and is not looked at again.
    pub const NEVER: Self = Self(When::Never);
    /// The reconcile was skipped, so an earlier timer stands.
    pub(crate) const AS_BEFORE: Self = Self(When::AsBefore);

    /// It succeeded, and is checked again after about this long, behind all other work.
    pub fn after(period: Duration) -> Self {
        Self(When::After(period))
    }

    /// As [`after`](Self::after), and at the same moment as every other key, so that they share listings.
    pub(crate) fn next_round(period: Duration) -> Self {
        Self(When::Round(period))
    }

    /// As [`after`](Self::after), and less often for as long as every reconcile ends this way.
    pub(crate) fn recheck(backoff: Backoff) -> Self {
        Self(When::Recheck(backoff))
    }

    /// It has neither succeeded nor failed yet, and goes on after this long at the same priority.
    pub fn resume(delay: Duration) -> Self {
        Self(When::Resume(delay))
    }

    /// As [`resume`](Self::resume), and less often for as long as every reconcile ends this way.
    pub(crate) fn poll(backoff: Backoff) -> Self {
        Self(When::Poll(backoff))
    }
}
