use serde_json::{Value, json};
use tokio::time::Instant;

use super::*;
use crate::testing::node;
use crate::{Cloud, Error, Freshness, Instance, Instances, Presence, async_trait};

/// Answers by provider ID, which spells out what a listing and a direct read say.
struct Literal;

#[async_trait]
impl Instances for Literal {
    async fn lookup(&self, node: &Node, freshness: Freshness) -> Result<Presence> {
        let id = node.provider_id().unwrap_or(node.name());
        let (listed, direct) = id.split_once(" then ").unwrap_or((id, id));
        match if freshness == Freshness::Direct { direct } else { listed } {
            state @ ("running" | "stopped" | "paused") => Ok(Instance {
                is_stopped: state != "running",
                is_paused: state == "paused",
                ..Instance::default()
            }
            .into()),
            "unlisted" => Ok(Presence::Unlisted),
            "gone" => Ok(Presence::Gone),
            "foreign" => Ok(Presence::NotOurs),
            "misspelt" => Err(Error::invalid("that is another region")),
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
        json!({"metadata": {"name": name, "uid": name}, "spec": {"providerID": id, "taints": taints}, "status": {"conditions": conditions}}),
    )
}

const DELAY: Duration = Duration::from_secs(300);

async fn outcome(node: &Arc<Node>, others: &[&str]) -> String {
    outcome_with(&Decider::new(false, DELAY), node, others).await
}

async fn outcome_with(decider: &Decider, node: &Arc<Node>, others: &[&str]) -> String {
    let other =
        |(index, id): (usize, &&str)| subject(&format!("other-{index}"), id, "True", json!([]));
    let all = || others.iter().enumerate().map(other).chain([node.clone()]).collect();
    match decider.decide(&Cloud::new().with_instances(Literal), node, all, Instant::now()).await {
        Ok(decision @ Decision::Retaint(_)) => {
            step::describe(&decision.steps(node)).replace("node.cloudprovider.kubernetes.io/", "")
        }
        Ok(Decision::Hold(why)) if why.contains("--mass-deletion-delay") => "Brake".into(),
        Ok(Decision::Hold(_)) => "Hold".into(),
        Ok(decision) => format!("{decision:?}"),
        Err(_) => "error".into(),
    }
}

#[tokio::test]
async fn the_decision_follows_readiness_and_both_answers() {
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
        (&[][..], "Brake"),
        (&["foreign", ""], "Brake"),
        (&["misspelt"], "Brake"),
        (&["unlisted", "stopped"], "Delete"),
        (&["unlisted", "foreign"], "Hold"),
        (&["failure"], "error"),
        // One bad Node never stops the others.
        (&["misspelt", "running"], "Delete"),
        (&["failure", "running"], "Delete"),
        (&["misspelt", "unlisted"], "Hold"),
        (&["failure", "unlisted"], "error"),
    ] {
        assert_eq!(outcome(&node, others).await, expected, "{others:?}");
    }
}

#[tokio::test]
async fn the_brake_takes_more_than_three_nodes_and_more_than_a_third() {
    let node = subject("n", "gone", "False", json!([]));
    for (gone, running, delay, expected) in [
        (3, 1, DELAY, "Delete"),
        (4, 1, DELAY, "Brake"),
        (4, 7, DELAY, "Brake"),
        (4, 8, DELAY, "Delete"),
        (19, 1, Duration::ZERO, "Delete"),
    ] {
        let others =
            [vec!["unlisted"; gone - 1], vec!["running"; running], vec!["foreign"; 9]].concat();
        let outcome = outcome_with(&Decider::new(false, delay), &node, &others).await;
        assert_eq!(outcome, expected, "{gone} gone and {running} running");
    }
}

#[tokio::test(start_paused = true)]
async fn a_held_node_must_stay_gone_for_the_whole_delay() {
    let (decider, many) = (Decider::new(false, DELAY), ["gone", "gone", "gone", "running"]);
    let after = async |seconds, id, others: &[&str]| {
        tokio::time::advance(Duration::from_secs(seconds)).await;
        outcome_with(&decider, &subject("n", id, "False", json!([])), others).await
    };
    assert_eq!(after(0, "gone", &many).await, "Brake");
    assert_eq!(after(200, "running", &many).await, "Leave");
    assert_eq!(after(200, "gone", &many).await, "Brake");
    assert_eq!(after(299, "gone", &["running"]).await, "Brake");
    assert_eq!(after(1, "gone", &many).await, "Delete");
}

/// That taint detaches volumes by force, which a paused machine still holds.
#[tokio::test]
async fn a_paused_machine_is_never_out_of_service() {
    let decider = Decider::new(true, DELAY);
    let taints =
        async |id| outcome_with(&decider, &subject("n", id, "False", json!([])), &[]).await;
    assert_eq!(taints("paused").await, "add taint shutdown");
    assert_eq!(
        taints("stopped").await,
        "add taint shutdown; add taint node.kubernetes.io/out-of-service"
    );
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
