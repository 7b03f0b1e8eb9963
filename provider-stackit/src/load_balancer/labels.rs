//! The labels that the controller sets. Live load balancers carry them, so no key may ever change.
//!
//! STACKIT allows no slash in a key, so an underscore stands for it.

use ccm_core::Request;

use crate::api::wire::LoadBalancer;
use crate::config::MAX_LABELS;

pub(super) const CLUSTER_ID: &str = "ccm.k8s.rs_cluster-id";
/// Says that an ephemeral address became static because STACKIT accepted no update otherwise.
pub(super) const MADE_STATIC: &str = "ccm.k8s.rs_made-static";

/// This cluster's mark.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark<'a> {
    pub cluster_id: &'a str,
    /// Whether its absence is by itself a reason to write.
    pub is_required: bool,
}

impl<'a> Mark<'a> {
    pub fn of(request: &Request<'a>) -> Self {
        Self { cluster_id: request.cluster_id, is_required: request.marks_existing }
    }

    /// Returns whether the mark is new there. It gives way to the operator's own labels.
    pub fn put_on(self, body: &mut LoadBalancer) -> bool {
        let old = body.labels.remove(CLUSTER_ID);
        let has_room = body.labels.len() < MAX_LABELS;
        if has_room {
            body.labels.insert(CLUSTER_ID.to_owned(), self.cluster_id.to_owned());
        }
        has_room && old.as_deref() != Some(self.cluster_id)
    }
}
