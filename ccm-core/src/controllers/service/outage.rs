//! What the Nodes alone show: why one is no member, and that a load balancer can reach none.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::members::Policy;
use crate::{Diagnosis, Hop, Node};

/// What keeps a Node that is no member out. The words follow the Node's name.
pub(crate) fn why_left_out(node: &Node, policy: &Policy) -> &'static str {
    match () {
        () if node.is_unmanaged() => "has the label ccm.k8s.rs/unmanaged",
        () if !policy.admits(node) => "does not match the annotation ccm.k8s.rs/node-selector",
        () if node.metadata.is_terminating() => "is being deleted",
        () if node.has_exclusion_label() => {
            "has the label node.kubernetes.io/exclude-from-external-load-balancers"
        }
        () if node.has_taint(Node::SHUTDOWN) => "has a stopped machine",
        () if node.is_leaving() => "is being drained",
        () if !node.is_ready() => "is not Ready",
        () if policy.needs_endpoints() => "has no ready endpoint, or is of no use to this cloud",
        () => "is beyond --max-members, or is of no use to this cloud",
    }
}

/// A Node that is only not Ready may well carry traffic, so that is no outage. The text names no
/// Node, so that it stays the same while Nodes come and go.
pub(super) fn of_members(
    members: &[Arc<Node>],
    all: impl FnOnce() -> Vec<Arc<Node>>,
    policy: &Policy,
) -> Option<Diagnosis> {
    if !members.is_empty() {
        let (cause, remedy) =
            ("the machine of every member is stopped", "start one, or add a Node");
        let are_stopped = members.iter().all(|node| node.has_taint(Node::SHUTDOWN));
        return are_stopped
            .then(|| Diagnosis::outage(Hop::Members, "MembersStopped", cause, remedy));
    }
    let causes = BTreeSet::from_iter(all().iter().map(|node| why_left_out(node, policy)));
    let (cause, remedy) = match Vec::from_iter(causes).join(" or ") {
        none if none.is_empty() => ("the cluster has none".to_owned(), "add a Node"),
        causes => (format!("each {causes}"), "change that, or add a Node"),
    };
    let cause = format!("no Node may be a member, since {cause}");
    Some(Diagnosis::outage(Hop::Members, "NoEligibleNodes", cause, remedy))
}
