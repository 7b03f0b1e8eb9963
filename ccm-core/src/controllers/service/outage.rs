//! The ways in which a load balancer can be left with no Node to forward to.

use std::sync::Arc;

use super::members::LeftOut;
use crate::{Diagnosis, Hop, Node};

pub(super) const MEMBERS_MISSING: &str = "MembersMissing";

/// For a load balancer whose members are all gone from the cluster, after a drift or a pause.
pub(crate) fn members_missing(remedy: &str) -> Diagnosis {
    let cause = "its load balancer forwards to no Node of this cluster";
    Diagnosis::outage(Hop::Members, MEMBERS_MISSING, cause, remedy)
}

/// A Node that is only not Ready may well carry traffic, so that is no outage. The text names no
/// Node, so that it stays the same while Nodes come and go.
pub(super) fn of_members(
    members: &[Arc<Node>],
    left_out: &LeftOut,
    is_foreign: fn(&str) -> bool,
) -> Option<Diagnosis> {
    if !members.is_empty() {
        let (cause, remedy) =
            ("the machine of every member is stopped", "start one, or add a Node");
        // The cloud may have no way to another provider's Node, so that makes up for no stopped one.
        let is_stopped = |node: &Arc<Node>| node.has_taint(Node::SHUTDOWN);
        let are_stopped = members.iter().any(is_stopped)
            && members.iter().all(|node| is_stopped(node) || is_foreign(&node.spec.provider_id));
        return are_stopped
            .then(|| Diagnosis::outage(Hop::Members, "MembersStopped", cause, remedy));
    }
    let (cause, remedy) = match Vec::from_iter(left_out.keys().copied()).join(" or ") {
        none if none.is_empty() => ("the cluster has none".to_owned(), "add a Node"),
        causes => (format!("each {causes}"), "change that, or add a Node"),
    };
    let cause = format!("no Node may be a member, since {cause}");
    Some(Diagnosis::outage(Hop::Members, "NoEligibleNodes", cause, remedy))
}
