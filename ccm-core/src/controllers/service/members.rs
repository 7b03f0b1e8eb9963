//! Which Nodes a load balancer sends traffic to, and when that has changed.

use std::sync::Arc;
use std::time::Duration;

use crate::cloud::load_balancers::AnyLoadBalancers;
use crate::config::Annotation;
use crate::hash::hash;
use crate::text::Clipped;
use crate::{Node, Result, Service};

/// Changes of the Nodes are acted on once there has been none for this long.
pub(super) const QUIET: Duration = Duration::from_millis(500);
/// Nodes that keep changing delay the members by no more than this.
pub(super) const LONGEST_DELAY: Duration = Duration::from_secs(5);

pub(crate) const NODE_SELECTOR: Annotation = Annotation::new(
    "ccm.k8s.rs/node-selector",
    "comma list of `key=value`, `key!=value`, `key` and `!key`",
    "every Node",
    "Only Nodes whose labels match every entry are members. No effect where the cloud carries no traffic",
);

/// The members, in the order of `nodes`, which is not even called for a cloud that has no use for them.
pub(crate) fn choose(
    load_balancers: &dyn AnyLoadBalancers,
    service: &Service,
    nodes: impl FnOnce() -> Vec<Arc<Node>>,
) -> Result<Vec<Arc<Node>>> {
    let selector = NODE_SELECTOR.parse(&service.metadata, parse_selector)?.unwrap_or_default();
    if !load_balancers.uses_members() {
        return Ok(Vec::new());
    }
    let mut nodes = nodes();
    nodes.retain(|node| !node.is_unmanaged() && selector.iter().all(|term| term.admits(node)));
    Ok(load_balancers.members(service, nodes))
}

/// Equal for two member lists that a load balancer cannot tell apart.
pub(super) fn digest(members: &[Arc<Node>]) -> u64 {
    members.iter().fold(0, |digest, node| {
        hash(&(digest, node.name(), &node.spec.provider_id, &node.status.addresses))
    })
}

/// Whether any rule for members could see a difference. A heartbeat makes none.
pub(super) fn may_differ(old: &Node, new: &Node) -> bool {
    old.spec != new.spec
        || old.status != new.status
        || old.metadata.labels != new.metadata.labels
        || old.metadata.deletion_timestamp != new.metadata.deletion_timestamp
}

#[derive(Debug, PartialEq, Eq)]
struct Term {
    key: String,
    value: Option<String>,
    is_negated: bool,
}

impl Term {
    fn admits(&self, node: &Node) -> bool {
        let label = node.metadata.label(&self.key);
        let matches =
            label.is_some_and(|label| self.value.as_ref().is_none_or(|value| value == label));
        matches != self.is_negated
    }
}

fn parse_selector(text: &str) -> Result<Vec<Term>, String> {
    let is_label_text =
        |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    let parse_term = |entry: &str| {
        let (key, value, is_negated) = match (entry.split_once("!="), entry.split_once('=')) {
            (Some((key, value)), _) => (key, Some(value), true),
            (None, Some((key, value))) => {
                (key, Some(value.strip_prefix('=').unwrap_or(value)), false)
            }
            (None, None) => {
                (entry.strip_prefix('!').unwrap_or(entry), None, entry.starts_with('!'))
            }
        };
        let (key, value) = (key.trim(), value.map(str::trim));
        if key.is_empty() || !is_label_text(key) || !value.is_none_or(is_label_text) {
            return Err(format!(
                "\"{}\" is none of key=value, key!=value, key and !key",
                Clipped(entry, 80)
            ));
        }
        Ok(Term { key: key.to_owned(), value: value.map(str::to_owned), is_negated })
    };
    text.split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(parse_term).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::node;

    #[test]
    fn a_selector_reads_as_kubectls_does() {
        let edge = node(json!({"metadata": {"labels": {"role": "edge", "ssd": ""}}}));
        let admits = |text| parse_selector(text).unwrap().iter().all(|term| term.admits(&edge));
        for text in ["", "role=edge", " role == edge , ssd", "role!=db", "zone!=a", "!zone", "ssd="]
        {
            assert!(admits(text), "{text}");
        }
        for text in ["role=db", "role=edge,zone", "!ssd", "role!=edge"] {
            assert!(!admits(text), "{text}");
        }
        for text in ["role in (a,b)", "=a", "role=\"edge\"", "!", "role: edge"] {
            assert!(parse_selector(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_exclusion_and_removal_end_a_membership() {
        let labelled = |value: &str| json!({"metadata": {"labels": {"node.kubernetes.io/exclude-from-external-load-balancers": value}}});
        let is_member = |json: Value| node(json).may_be_member();
        assert_eq!(
            ["", "true", "foo", "false"].map(labelled).map(is_member),
            [false, false, false, true]
        );
        assert!(!is_member(
            json!({"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler"}]}})
        ));
        assert!(!is_member(json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}})));
        assert!(is_member(
            json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}})
        ));
    }

    /// Upstream misses the changed address, and so leaves a stale member behind.
    #[test]
    fn an_address_or_provider_id_changes_the_set_and_readiness_does_not() {
        let set = |id: &str, address: &str, ready: &str| {
            digest(&[node(json!({
                "spec": {"providerID": id},
                "status": {
                    "addresses": [{"type": "InternalIP", "address": address}],
                    "conditions": [{"type": "Ready", "status": ready}],
                },
            }))])
        };
        assert_eq!(set("a", "10.0.0.1", "True"), set("a", "10.0.0.1", "False"));
        assert_ne!(set("a", "10.0.0.1", "True"), set("a", "10.0.0.2", "True"));
        assert_ne!(set("a", "10.0.0.1", "True"), set("", "10.0.0.1", "True"));
    }

    #[test]
    fn a_heartbeat_is_no_difference() {
        let beat = |time: &str| {
            node(json!({
                "metadata": {"resourceVersion": time},
                "status": {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": time}]},
            }))
        };
        assert!(!may_differ(&beat("1"), &beat("2")));
    }
}
