//! Moves the address of a `Local` Service off a Node whose last pod is terminating.
//!
//! kube-vip announces from that Node until the pod stops counting as serving. That is often seconds
//! after the pod has closed its port, and each connection meanwhile is refused.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::lease::Lease;
use super::leases::lease_of;
use super::state::{ANY, KubeVip};

/// By Lease and draining Node: how often the Lease had changed hands when the Node began to drain.
///
/// The Node gets the Lease back if no kube-vip runs on its successor. It then keeps the Lease,
/// since every further move would interrupt the address.
#[derive(Default)]
pub(super) struct Drains(BTreeMap<(String, String), i64>);

impl Drains {
    /// The Leases that a draining Node holds, each with the Node that should hold it.
    pub fn moves(&mut self, kube_vip: &KubeVip) -> Vec<(Arc<Lease>, String)> {
        let (before, mut moves) = (std::mem::take(&mut self.0), Vec::new());
        for service in kube_vip.announced.find(ANY).iter().filter(|it| it.is_local()) {
            let (key, nodes) = (lease_of(service), kube_vip.cluster.endpoints.placement(service));
            let Some(lease) = kube_vip.leases.as_ref().and_then(|it| it.get(&key)) else {
                continue;
            };
            for node in nodes.terminating.difference(&nodes.ready) {
                let (entry, now) = ((key.clone(), node.clone()), lease.spec.lease_transitions);
                let at_first = before.get(&entry).copied().unwrap_or(now);
                self.0.insert(entry, at_first);
                if now == at_first && lease.holder() == Some(node) {
                    moves.extend(nodes.ready.first().map(|next| (lease.clone(), next.clone())));
                }
            }
        }
        moves
    }
}
