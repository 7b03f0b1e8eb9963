//! The node controller: gives a new Node its identity, and keeps every Node's addresses current.

pub(crate) mod addresses;
pub(crate) mod observation;
mod plan;
#[cfg(test)]
mod tests;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use futures::future::join;
use tokio::time::sleep;

use self::worker::Worker;
use super::runner::Runner;
use super::{Context, Controller, count_flag, trouble};
use crate::cluster::trigger::Trigger;
use crate::queue::{Limits, Priority, Queue};
use crate::{Change, Node, Permission, Result};

pub(crate) const NAME: &str = "cloud-node-controller";
/// A Node is useless until it is initialised, so its retries stay close together.
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

pub(super) fn controller() -> Controller {
    let permissions = [
        Permission::new(&["list", "watch", "get", "patch"], "", "nodes"),
        Permission::new(&["patch"], "", "nodes/status"),
    ];
    Controller { applies: |cloud, _| cloud.instances.is_some(), ..Controller::new(NAME, run) }
        .with_alias("cloud-node")
        .with_client_name("node-controller")
        .with_permissions(&permissions)
}

async fn run(context: Context) -> Result<()> {
    let Some(()) = context.until_stopped(context.wait_for_nodes()).await else { return Ok(()) };
    trouble::measure_nodes(&context);
    let mut limits =
        Limits::new(count_flag(context.flags(), "concurrent-node-syncs"), LONGEST_BACKOFF);
    if let refreshers @ 1.. = count_flag(context.flags(), "concurrent-node-status-updates") {
        (limits.bulk_workers, limits.routine_workers) = (refreshers, refreshers);
        limits.workers = limits.workers.max(refreshers);
    }
    let runner = Runner::named(&context, "Nodes", limits);
    let queue = &runner.queue;
    let triggers = context.cluster().follow_nodes(|trigger| match trigger {
        Trigger::Changed(change) => handle_change(queue, &change),
        Trigger::Key(name) => queue.add(&name, Priority::Urgent),
        Trigger::All => add_all(&context, queue, Priority::Bulk),
    });
    let worker = Arc::new(Worker::new(context.clone()));
    runner.run(worker, join(triggers, refresh_periodically(&context, queue))).await;
    Ok(())
}

fn handle_change(queue: &Queue, change: &Change<Node>) {
    let Some(new) = &change.new else { return };
    let is_routine = change.is_initial && !new.is_uninitialized();
    let priority = if is_routine { Priority::Routine } else { Priority::Urgent };
    let is_same_case = |old: &&Arc<Node>| {
        old.metadata.uid == new.metadata.uid
            && old.is_unmanaged() == new.is_unmanaged()
            && old.metadata.annotation(Node::PROVIDED_IP)
                == new.metadata.annotation(Node::PROVIDED_IP)
            && (old.is_uninitialized() || !new.is_uninitialized())
    };
    let Some(old) = change.old.as_ref().filter(is_same_case) else {
        return queue.add(&change.key, priority);
    };
    let may_need_work = if new.is_uninitialized() {
        old.status.addresses != new.status.addresses || old.spec.provider_id != new.spec.provider_id
    } else {
        old.metadata.labels != new.metadata.labels
    };
    if may_need_work {
        queue.hint(&change.key, priority);
    }
}

async fn refresh_periodically(context: &Context, queue: &Queue) {
    let period = context.flags().duration("node-status-update-frequency");
    loop {
        sleep(if period.is_zero() { Duration::MAX } else { period }).await;
        add_all(context, queue, Priority::Routine);
    }
}

fn add_all(context: &Context, queue: &Queue, priority: Priority) {
    context.cluster().nodes().all().iter().for_each(|node| queue.add(node.name(), priority));
}
