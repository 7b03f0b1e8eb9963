//! The labels that the controller sets. Live load balancers carry them, so no key may ever change.
//!
//! STACKIT allows no slash in a key, so an underscore stands for it.

use ccm_core::Request;

use crate::api::wire::LoadBalancer;
use crate::config::MAX_LABELS;

pub(super) const CLUSTER_ID: &str = "ccm.k8s.rs_cluster-id";
pub(super) const CLUSTER_NAME: &str = "ccm.k8s.rs_cluster-name";
/// Says that we made the address static, to name it or because STACKIT accepted no update
/// otherwise. Unless it is kept, such an address is released with its Service.
pub(super) const MADE_STATIC: &str = "ccm.k8s.rs_made-static";

/// Returns whether the ID is new there; only then is the cluster's name written beside it. Both
/// give way to the operator's own labels.
pub(super) fn put_cluster_id(body: &mut LoadBalancer, request: &Request<'_>) -> bool {
    let [id, name] = [CLUSTER_ID, CLUSTER_NAME].map(|key| body.labels.remove(key));
    let is_new = id.as_deref() != Some(request.cluster_id);
    let name = if is_new { Some(request.cluster_name.to_owned()) } else { name };
    let labels = [(CLUSTER_ID, request.cluster_id.to_owned())].into_iter();
    let labels = labels.chain(name.map(|name| (CLUSTER_NAME, name)));
    let room = MAX_LABELS.saturating_sub(body.labels.len());
    body.labels.extend(labels.take(room).map(|(key, value)| (key.to_owned(), value)));
    is_new && room > 0
}
