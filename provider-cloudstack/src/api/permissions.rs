//! Remembers the extras that the key is refused, so that each is logged once, and a refused write
//! is not planned again at every reconcile.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use ccm_core::{Error, Locked, Result};
use tokio::time::Instant;

use super::response::Cause;

/// After this, a role may have been widened.
const RETRY_AFTER: Duration = Duration::from_secs(3600);

/// The permission to write tags.
pub const TAGGING: &str = "createTags";

/// The permission to add to an ACL list. For a global one, only a root admin has it.
pub fn acl_permission(list: &str) -> String {
    format!("createNetworkACL {list}")
}

/// An extra is named by its command, and by what it acts on if that matters.
#[derive(Default)]
pub struct Permissions {
    refused_at: Mutex<HashMap<String, Instant>>,
}

impl Permissions {
    pub fn allow(&self, extra: &str) -> bool {
        self.refused_at.locked().get(extra).is_none_or(|at| at.elapsed() > RETRY_AFTER)
    }

    pub fn record_refusal(&self, extra: &str, error: &Error) {
        if self.refused_at.locked().insert(extra.to_owned(), Instant::now()).is_none() {
            tracing::warn!(%error, "going on without an optional command");
        }
    }

    /// The result of a read that the provider can do without; `None` if the key's role lacks it.
    ///
    /// The read is tried every time. A refusal may have been brief, and what the read shows can be
    /// the reason not to delete something.
    pub async fn optional<T>(
        &self,
        extra: &str,
        call: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        match call.await {
            Err(error) if Cause::of(&error) == Some(Cause::OutsideRole) => {
                self.record_refusal(extra, &error);
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}
