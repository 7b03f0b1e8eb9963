//! The node lifecycle controller: taints the Node of a stopped machine, and deletes that of a
//! vanished one. A Ready Node costs no cloud call.

mod brake;
pub(crate) mod decision;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::json;

use self::decision::{Decider, Decision};
use super::node::observation::no_machine;
use super::runner::{Reconciler, Runner};
use super::{Context, Controller, count_flag};
use crate::backoff::Backoff;
use crate::cluster::trigger::Trigger;
use crate::metrics::names::NODE_DELETIONS;
use crate::plan::step;
use crate::queue::{Limits, ReconcileRequest, Requeue};
use crate::{Change, ErrorKind, Flags, Node, Notice, Patch, Permission, Result};

pub(crate) const NAME: &str = "cloud-node-lifecycle-controller";
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);
/// A Node that stays unready is checked this many times less often than at first.
const SLOWDOWN: u32 = 6;

pub(super) fn controller() -> Controller {
    let permissions = [
        Permission::new(&["list", "watch", "patch"], "", "nodes"),
        Permission::new(&["delete"], "", "nodes").optional("the Node of a deleted machine stays"),
    ];
    Controller { applies: |cloud, _| cloud.instances.is_some(), ..Controller::new(NAME, run) }
        .with_alias("cloud-node-lifecycle")
        .with_client_name("node-controller")
        .with_permissions(&permissions)
}

async fn run(context: Context) -> Result<()> {
    let Some(()) = context.until_stopped(context.wait_for_nodes()).await else { return Ok(()) };
    context.metrics().declare(&NODE_DELETIONS, &["deleted", "held", "failed"]);
    let flag = match context.flags().integer("concurrent-node-lifecycle-syncs") {
        0 => "concurrent-node-syncs",
        _ => "concurrent-node-lifecycle-syncs",
    };
    let limits = Limits::new(count_flag(context.flags(), flag), LONGEST_BACKOFF);
    let runner = Runner::named(&context, "node_lifecycle", limits);
    let first = context.flags().duration("node-monitor-period").max(Duration::from_millis(100));
    let worker = Worker {
        decider: decider(context.flags()),
        recheck: Backoff { first, longest: first.saturating_mul(SLOWDOWN) },
        context: context.clone(),
    };
    let nodes = context.cluster().nodes();
    let enqueue = |node: Arc<Node>| {
        if needs_attention(&node) {
            runner.enqueue(node.name());
        }
    };
    let events = context.cluster().follow_nodes(|trigger| match trigger {
        Trigger::Changed(change) if bears_on_life_cycle(&change) => runner.enqueue(&change.key),
        Trigger::Changed(_) => {}
        Trigger::Key(name) => nodes.get(&name).into_iter().for_each(enqueue),
        Trigger::All => nodes.all().into_iter().for_each(enqueue),
    });
    runner.run(Arc::new(worker), events).await;
    Ok(())
}

pub(crate) fn decider(flags: &Flags) -> Decider {
    Decider::new(flags.boolean("taint-out-of-service"), flags.duration("mass-deletion-delay"))
}

fn needs_attention(node: &Node) -> bool {
    !node.is_unmanaged() && (!node.is_ready() || node.spec.taints.iter().any(decision::is_ours))
}

fn bears_on_life_cycle(change: &Change<Node>) -> bool {
    let case =
        |node: &Arc<Node>| (node.metadata.uid.clone(), node.is_ready(), needs_attention(node));
    change.old.iter().chain(&change.new).any(|node| needs_attention(node))
        && change.old.as_ref().map(case) != change.new.as_ref().map(case)
}

struct Worker {
    context: Context,
    decider: Decider,
    recheck: Backoff,
}

#[async_trait]
impl Reconciler for Worker {
    async fn reconcile(&self, request: &ReconcileRequest) -> Result<Requeue> {
        let (cloud, nodes) = (self.context.cloud(), self.context.cluster().nodes());
        let Some(node) = nodes.get(&request.key) else { return Ok(Requeue::NEVER) };
        let deciding = self.decider.decide(&cloud, &node, || nodes.all(), request.since);
        if node.is_ready() || node.is_unmanaged() {
            // This makes no call, so it goes on during an outage.
            return self.carry_out(&node, deciding.await?).await.map(|()| Requeue::NEVER);
        }
        let decision = self.context.breakers.instances.call(deciding).await?;
        self.carry_out(&node, decision).await.map(|()| Requeue::recheck(self.recheck))
    }
}

impl Worker {
    async fn carry_out(&self, node: &Node, decision: Decision) -> Result<()> {
        match &decision {
            Decision::Leave => {}
            // The node controller reports on a Node that it cannot initialise.
            Decision::Unmatched if node.is_uninitialized() => {}
            Decision::Unmatched => self
                .context
                .publish(node, Notice::warning("InstanceNotFound", no_machine(node).to_string())),
            Decision::Hold(why) => {
                self.context.metrics().increment(&NODE_DELETIONS, &["held"]);
                self.context.publish(node, Notice::warning("DeletingNodeHeld", why));
            }
            Decision::Retaint(taints) => {
                let patch = json!({"metadata": {"resourceVersion": node.metadata.resource_version}, "spec": {"taints": taints}});
                let written = self.context.cluster().nodes().patch(node, Patch::Merge(patch)).await;
                written.map_err(|error| error.context("writing the taints"))?;
                tracing::info!(object = node.name(), "{}", step::describe(&decision.steps(node)));
            }
            Decision::Delete => self.delete(node).await?,
        }
        Ok(())
    }

    async fn delete(&self, node: &Node) -> Result<()> {
        let nodes = self.context.cluster().nodes();
        let has_recovered = |latest: Arc<Node>| {
            latest.is_ready() || latest.is_unmanaged() || latest.metadata.is_terminating()
        };
        if nodes.get(node.name()).is_none_or(has_recovered) {
            return Ok(());
        }
        let message = format!("Deleting the Node, since machine {} is gone", node.spec.provider_id);
        self.context.publish(node, Notice::normal("DeletingNode", message));
        let Err(error) = nodes.delete(node).await else {
            let (object, provider_id) = (node.name(), &node.spec.provider_id);
            tracing::info!(object, provider_id, "deleted, since its machine is gone");
            self.context.metrics().increment(&NODE_DELETIONS, &["deleted"]);
            return Ok(());
        };
        let error = match error.kind() {
            ErrorKind::Conflict => return Err(error),
            // Nothing but a change of the role can help, so there is no hurry.
            ErrorKind::Denied => error
                .remedy("grant delete on nodes, or delete the Node by hand")
                .with_retry_after(LONGEST_BACKOFF / 5),
            _ => error,
        };
        self.context.metrics().increment(&NODE_DELETIONS, &["failed"]);
        self.context.publish(node, Notice::warning("DeletingNodeFailed", error.to_string()));
        Err(error.context("deleting the Node"))
    }
}
