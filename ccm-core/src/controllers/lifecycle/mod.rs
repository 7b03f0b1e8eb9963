//! The node lifecycle controller: taints the Node of a stopped machine, and deletes that of a
//! vanished one. A Ready Node costs no cloud call.

#[cfg(test)]
mod tests;
pub(crate) mod verdict;

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use self::verdict::{HOLD_MESSAGE, Judge, Verdict};
use super::complaints::Complaints;
use super::node::no_machine;
use super::{Context, Controller, count_flag};
use crate::backoff::Backoff;
use crate::cluster::wakes::Cue;
use crate::metrics::names::NODE_DELETIONS;
use crate::queue::{Limits, Names, Next, Priority, Queue, Ticket};
use crate::{Change, Error, ErrorKind, Node, Notice, Patch, Permission, Result};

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
    if !context.wait_for_capability("instances", |cloud| cloud.instances.is_some()).await
        || context.until_stopped(context.cluster().nodes().ready()).await.is_none()
    {
        return Ok(());
    }
    let limits = Limits::new(count_flag(context.flags(), "concurrent-node-syncs"), LONGEST_BACKOFF);
    let queue = Queue::new(
        &context,
        Names { queue: "node_lifecycle", controller: "cloud-node-lifecycle" },
        limits,
    );
    let first = context.flags().duration("node-monitor-period").max(Duration::from_millis(100));
    let worker = Arc::new(Worker {
        judge: Judge::new(context.flags().boolean("taint-out-of-service")),
        recheck: Backoff { first, longest: first.saturating_mul(SLOWDOWN) },
        context: context.clone(),
        complaints: Complaints::default(),
    });
    tokio::select! {
        biased;
        () = feed(&context, &queue) => {}
        () = queue.run(&context.stop, |ticket| worker.clone().turn(ticket)) => {}
    }
    Ok(())
}

async fn feed(context: &Context, queue: &Queue) {
    let nodes = context.cluster().nodes();
    let wake = |node: Arc<Node>| {
        if needs_attention(&node) {
            queue.add(node.name(), Priority::Urgent);
        }
    };
    let take = |cue| match cue {
        Cue::Changed(change) => notice(queue, &change),
        Cue::Woken(name) => nodes.get(&name).into_iter().for_each(wake),
        Cue::AllWoken => nodes.all().into_iter().for_each(wake),
    };
    context.cluster().follow_nodes(take).await;
}

fn needs_attention(node: &Node) -> bool {
    !node.is_unmanaged() && (!node.is_ready() || node.spec.taints.iter().any(verdict::is_ours))
}

fn notice(queue: &Queue, change: &Change<Node>) {
    let case =
        |node: &Arc<Node>| (node.metadata.uid.clone(), node.is_ready(), needs_attention(node));
    if change.old.iter().chain(&change.new).any(|node| needs_attention(node))
        && change.old.as_ref().map(case) != change.new.as_ref().map(case)
    {
        queue.add(&change.key, Priority::Urgent);
    }
}

struct Worker {
    context: Context,
    judge: Judge,
    recheck: Backoff,
    complaints: Complaints,
}

impl Worker {
    async fn turn(self: Arc<Self>, ticket: Ticket) -> Next {
        let node = self.context.cluster().nodes().get(&ticket.key);
        let Some(node) = node.filter(|node| needs_attention(node)) else { return Next::Rest };
        match self.sync(&node, &ticket).await {
            Ok(()) if node.is_ready() => Next::Rest,
            Ok(()) => Next::Poll(self.recheck, Priority::Routine),
            Err(error) => {
                self.complaints.log("checking the Node's machine", node.name(), &error);
                Next::Retry(error)
            }
        }
    }

    async fn sync(&self, node: &Node, ticket: &Ticket) -> Result<()> {
        let (cloud, nodes) = (self.context.cloud(), self.context.cluster().nodes());
        let Some(instances) = cloud.instances() else { return Ok(()) };
        let verdict = self.judge.judge(instances, node, || nodes.all(), ticket.since).await?;
        match &verdict {
            Verdict::Leave => {}
            // The node controller reports on a Node that it cannot initialise.
            Verdict::Unmatched if node.is_uninitialized() => {}
            Verdict::Unmatched => self
                .context
                .publish(node, Notice::warning("InstanceNotFound", no_machine(node).to_string())),
            Verdict::Hold => {
                self.complaints.log("keeping the Node", node.name(), &Error::invalid(HOLD_MESSAGE));
                self.context.metrics().increment(&NODE_DELETIONS, &["held"]);
                self.context.publish(node, Notice::warning("DeletingNodeHeld", HOLD_MESSAGE));
            }
            Verdict::Retaint(taints) => {
                let patch = json!({"metadata": {"resourceVersion": node.metadata.resource_version}, "spec": {"taints": taints}});
                nodes
                    .patch(node, Patch::Merge(patch))
                    .await
                    .map_err(|error| error.context("writing the taints"))?;
                tracing::info!(node = node.name(), "{}", verdict.steps(node).join("; "));
            }
            Verdict::Delete => self.delete(node).await?,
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
            tracing::info!(
                node = node.name(),
                provider_id = node.spec.provider_id,
                "deleted, since its machine is gone"
            );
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
