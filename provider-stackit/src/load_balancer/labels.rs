//! The labels that the controller sets. Live load balancers carry them, so no key may ever change.
//!
//! STACKIT allows no slash in a key, so an underscore stands for it.

use crate::api::wire::LoadBalancer;
use crate::config::MAX_LABELS;

pub(super) const CLUSTER_ID: &str = "ccm.k8s.rs_cluster-id";
/// Says that we made the address static, to name it or because STACKIT accepted no update
/// otherwise. Unless it is kept, such an address is released with its Service.
pub(super) const MADE_STATIC: &str = "ccm.k8s.rs_made-static";

/// Returns whether the label is new there. It gives way to the operator's own labels.
pub(super) fn put_cluster_id(body: &mut LoadBalancer, cluster_id: &str) -> bool {
    let old = body.labels.remove(CLUSTER_ID);
    let has_room = body.labels.len() < MAX_LABELS;
    if has_room {
        body.labels.insert(CLUSTER_ID.to_owned(), cluster_id.to_owned());
    }
    has_room && old.as_deref() != Some(cluster_id)
}
