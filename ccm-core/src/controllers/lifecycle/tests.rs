use serde_json::{Value, json};
use tokio::time::Instant;

use super::*;
use crate::testing::node;
use crate::{Freshness, Instance, Instances, Presence, async_trait};

/// Answers by provider ID, which spells out what a listing and a direct read say.
struct Literal;

#[async_trait]
impl Instances for Literal {
    async fn lookup(&self, node: &Node, freshness: Freshness) -> Result<Presence> {
        let id = node.provider_id().unwrap_or(node.name());
        let (listed, direct) = id.split_once(" then ").unwrap_or((id, id));
        match if freshness == Freshness::Direct { direct } else { listed } {
            state @ ("running" | "stopped") => {
                Ok(Instance { is_stopped: state == "stopped", ..Instance::default() }.into())
            }
            "unlisted" => Ok(Presence::Unlisted),
            "gone" => Ok(Presence::Gone),
            "foreign" => Ok(Presence::NotOurs),
            _ => Err(Error::transient("no answer")),
        }
    }

    async fn list(&self) -> Result<Vec<Instance>> {
        Ok(Vec::new())
    }
}

fn subject(name: &str, id: &str, ready: &str, taints: Value) -> Arc<Node> {
    let conditions = json!([{"type": "Ready", "status": ready}]);
    node(
        json!({"metadata": {"name": name}, "spec": {"providerID": id, "taints": taints}, "status": {"conditions": conditions}}),
    )
}

async fn outcome(node: &Node, others: &[&str]) -> String {
    let others = || others.iter().map(|id| subject("other", id, "True", json!([]))).collect();
    match Judge::new(false).judge(&Literal, node, others, Instant::now()).await {
        Ok(verdict @ Verdict::Retaint(_)) => {
            verdict.steps(node).join("; ").replace("node.cloudprovider.kubernetes.io/", "")
        }
        Ok(verdict) => format!("{verdict:?}"),
        Err(_) => "error".into(),
    }
}

#[tokio::test]
async fn the_verdict_follows_readiness_and_both_answers() {
    for (id, ready, expected) in [
        ("unlisted then gone", "False", "Delete"),
        ("gone", "Unknown", "Delete"),
        ("gone", "True", "Leave"),
        ("stopped", "True", "Leave"),
        ("running", "False", "Leave"),
        ("stopped", "False", "add taint shutdown"),
        ("gone then stopped", "False", "add taint shutdown"),
        ("gone then running", "False", "Leave"),
        ("gone then unlisted", "False", "Leave"),
        ("gone then failure", "False", "error"),
        ("failure then gone", "False", "error"),
        ("foreign then gone", "False", "Leave"),
    ] {
        assert_eq!(
            outcome(&subject("n", id, ready, json!([])), &["running"]).await,
            expected,
            "{id}, {ready}"
        );
    }
}

/// Upstream deletes a Node on a miss by name.
#[tokio::test]
async fn a_node_with_no_provider_id_is_tainted_but_never_deleted() {
    assert_eq!(outcome(&subject("gone", "", "False", json!([])), &["running"]).await, "Unmatched");
    assert_eq!(
        outcome(&subject("stopped", "", "False", json!([])), &[]).await,
        "add taint shutdown"
    );
}

#[tokio::test]
async fn deletion_is_held_only_when_no_other_node_of_ours_is_in_sight() {
    let node = subject("n", "gone", "False", json!([]));
    for (others, expected) in [
        (&[][..], "Delete"),
        (&["foreign", ""], "Delete"),
        (&["unlisted", "stopped"], "Delete"),
        (&["unlisted", "foreign"], "Hold"),
        (&["failure"], "error"),
    ] {
        assert_eq!(outcome(&node, others).await, expected, "{others:?}");
    }
}

#[tokio::test]
async fn only_our_own_taints_are_removed() {
    let shutdown =
        |effect| json!({"key": "node.cloudprovider.kubernetes.io/shutdown", "effect": effect});
    let out_of_service = |value| json!({"key": "node.kubernetes.io/out-of-service", "value": value, "effect": "NoExecute"});
    let theirs = subject(
        "n",
        "failure",
        "True",
        json!([shutdown("NoExecute"), out_of_service("nodeshutdown")]),
    );
    assert_eq!(outcome(&theirs, &[]).await, "Leave");
    let ours = subject(
        "n",
        "failure",
        "True",
        json!([shutdown("NoSchedule"), out_of_service("machine-stopped")]),
    );
    assert_eq!(
        outcome(&ours, &[]).await,
        "remove taint shutdown; remove taint node.kubernetes.io/out-of-service"
    );
}
