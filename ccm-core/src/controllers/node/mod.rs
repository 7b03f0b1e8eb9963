//! The node controller: gives a new Node its identity, and keeps every Node's addresses current.

pub(crate) mod addresses;
mod plan;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio::time::{Instant, sleep};

use self::plan::{Refresh, Update};
use super::complaints::Complaints;
use super::{Context, Controller, count_flag};
use crate::cluster::wakes::Cue;
use crate::metrics::names::{INITIAL_NODE_SYNC_DELAY, TAINT_REMOVAL_DELAY};
use crate::queue::{Limits, Names, Next, Priority, Queue, Ticket};
use crate::{
    Change, Error, ErrorKind, Flags, Freshness, Instance, Instances, Node, Notice, Patch,
    Permission, Presence, Result,
};

pub(crate) const NAME: &str = "cloud-node-controller";
/// A Node is useless until it is initialised, so its retries stay close together.
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// The kubelet and other controllers are busy with a new Node too.
const TRIES_ON_CONFLICT: usize = 5;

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
    let nodes = context.cluster().nodes();
    if !context.wait_for_capability("instances", |cloud| cloud.instances.is_some()).await
        || context.until_stopped(nodes.ready()).await.is_none()
    {
        return Ok(());
    }
    let mut limits =
        Limits::new(count_flag(context.flags(), "concurrent-node-syncs"), LONGEST_BACKOFF);
    if let refreshers @ 1.. = count_flag(context.flags(), "concurrent-node-status-updates") {
        limits = Limits {
            patient_workers: refreshers,
            routine_workers: refreshers,
            workers: limits.workers.max(refreshers),
            ..limits
        };
    }
    let queue = Queue::new(&context, Names { queue: "Nodes", controller: "cloud-node" }, limits);
    let worker = Arc::new(Worker { context: context.clone(), complaints: Complaints::default() });
    tokio::select! {
        biased;
        () = feed(&context, &queue) => {}
        () = refresh_periodically(&context, &queue) => {}
        () = queue.run(&context.stop, |ticket| worker.clone().turn(ticket)) => {}
    }
    Ok(())
}

async fn feed(context: &Context, queue: &Queue) {
    let take = |cue| match cue {
        Cue::Changed(change) => notice(queue, &change),
        Cue::Woken(name) => queue.add(&name, Priority::Urgent),
        Cue::AllWoken => add_all(context, queue, Priority::Bulk),
    };
    context.cluster().follow_nodes(take).await;
}

fn notice(queue: &Queue, change: &Change<Node>) {
    let Some(new) = &change.new else { return };
    let priority = if change.is_initial && !new.is_uninitialized() {
        Priority::Routine
    } else {
        Priority::Urgent
    };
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

/// What the cloud said about one Node, from which its update follows.
struct Observation {
    instance: Option<Box<Instance>>,
    refresh: Refresh,
}

impl Observation {
    const NOT_ASKED: Self = Self { instance: None, refresh: Refresh::Nothing };

    /// `None` for a Node that is not ours.
    async fn make(
        instances: &dyn Instances,
        flags: &Flags,
        node: &Node,
        since: Instant,
    ) -> Result<Option<Self>> {
        let refresh = match (instances.keeps_labels_current(), flags.boolean("refresh-node-labels"))
        {
            (true, _) => Refresh::Everything,
            (false, true) => Refresh::TypeAndTopology,
            (false, false) => Refresh::Nothing,
        };
        Ok(match instances.lookup(node, Freshness::Since(since)).await? {
            Presence::Found(instance) => Some(Self { instance: Some(instance), refresh }),
            Presence::Unlisted | Presence::Gone => Some(Self { instance: None, refresh }),
            Presence::NotOurs => None,
        })
    }

    fn plan(&self, node: &Node) -> Result<Update> {
        match (&self.instance, node.is_uninitialized()) {
            (Some(instance), true) => plan::initialize(node, instance, self.refresh),
            (None, true) => Err(no_machine(node)),
            (instance, false) => plan::maintain(node, instance.as_deref(), self.refresh),
        }
    }
}

pub(crate) fn no_machine(node: &Node) -> Error {
    let missing = match node.provider_id() {
        Some(id) => format!("the cloud shows no machine {id}"),
        None => format!("the cloud shows no machine named {}", node.name()),
    };
    Error::transient(missing).remedy(format!(
        "check the name and the project, or label the Node {}=true if it is not ours",
        Node::UNMANAGED
    ))
}

/// The steps that the controller would take now.
pub(crate) async fn preview(
    instances: &dyn Instances,
    flags: &Flags,
    node: &Node,
    since: Instant,
) -> Result<Vec<String>> {
    if node.is_unmanaged() {
        return Ok(Vec::new());
    }
    match Observation::make(instances, flags, node, since).await? {
        Some(observation) => Ok(observation.plan(node)?.steps()),
        None => Ok(Vec::new()),
    }
}

struct Worker {
    context: Context,
    complaints: Complaints,
}

impl Worker {
    async fn turn(self: Arc<Self>, ticket: Ticket) -> Next {
        let node = self.context.cluster().nodes().get(&ticket.key);
        let Some(node) = node.filter(|node| !node.is_unmanaged()) else { return Next::Rest };
        let asks_cloud = ticket.is_forced || node.is_uninitialized();
        match self.sync(&node, asks_cloud.then_some(ticket.since)).await {
            Ok(()) if asks_cloud => Next::Rest,
            Ok(()) => Next::Unchanged,
            Err(error)
                if error.status() == Some(404)
                    && self.context.cluster().nodes().get(&ticket.key).is_none() =>
            {
                Next::Rest
            }
            Err(error) => {
                self.report(&node, &error);
                Next::Retry(error)
            }
        }
    }

    async fn sync(&self, node: &Arc<Node>, ask_since: Option<Instant>) -> Result<()> {
        let cloud = self.context.cloud();
        let observation = match (cloud.instances(), ask_since) {
            (Some(instances), Some(since)) => {
                Observation::make(instances, self.context.flags(), node, since).await?
            }
            _ => Some(Observation::NOT_ASKED),
        };
        let Some(observation) = observation else { return Ok(()) };
        let (nodes, mut tries) = (self.context.cluster().nodes(), 0);
        // The look-up may have been slow, so start from the newest copy.
        let mut latest = nodes.get(node.name());
        while let Some(current) = latest.filter(|current| is_same_machine(node, current)) {
            tries += 1;
            match self.write(&current, observation.plan(&current)?).await {
                Err(error) if error.kind() == ErrorKind::Conflict && tries < TRIES_ON_CONFLICT => {}
                result => return result,
            }
            latest = nodes.fetch("", node.name()).await?;
        }
        Ok(())
    }

    async fn write(&self, node: &Arc<Node>, update: Update) -> Result<()> {
        let (nodes, mut node) = (self.context.cluster().nodes(), node.clone());
        if let Some(addresses) = &update.addresses {
            // A strategic patch would merge the list by `type`, which is not unique.
            let patch = Patch::Merge(json!({"status": {"addresses": addresses}}));
            node = nodes
                .patch_status(&node, patch)
                .await
                .map_err(|error| error.context("writing the addresses"))?;
        }
        if update.changes_spec_or_labels() {
            let mut patch = json!({"metadata": {"labels": update.labels}});
            if let Some(id) = &update.provider_id {
                patch["spec"]["providerID"] = id.as_str().into();
            }
            if update.removes_taint {
                let kept: Vec<_> = node
                    .spec
                    .taints
                    .iter()
                    .filter(|taint| taint.key != Node::UNINITIALIZED)
                    .collect();
                patch["spec"]["taints"] = json!(kept);
                patch["metadata"]["resourceVersion"] =
                    node.metadata.resource_version.as_str().into();
            }
            node = nodes
                .patch(&node, Patch::Merge(patch))
                .await
                .map_err(|error| error.context("updating the Node"))?;
        }
        if update.removes_taint {
            self.celebrate(&node);
        } else if update != Update::default() {
            tracing::info!(node = node.name(), "{}", update.steps().join("; "));
        }
        Ok(())
    }

    fn celebrate(&self, node: &Node) {
        tracing::info!(node = node.name(), provider_id = node.spec.provider_id, "initialised");
        self.context.publish(
            node,
            Notice::normal("Synced", "The Node has its provider ID, addresses and labels"),
        );
        let created = node
            .metadata
            .creation_timestamp
            .as_ref()
            .and_then(|time| time.parse::<Timestamp>().ok());
        if let Some(age) =
            created.and_then(|created| Timestamp::now().duration_since(created).try_into().ok())
        {
            self.context.metrics().observe(&TAINT_REMOVAL_DELAY, &[], age);
            self.context.metrics().observe(&INITIAL_NODE_SYNC_DELAY, &[], age);
        }
    }

    /// A cloud outage is no news about a Node that is working, so it earns that Node no event.
    fn report(&self, node: &Node, error: &Error) {
        let (doing, reason) = match node.is_uninitialized() {
            true => ("initialising the Node", "InitializingNodeFailed"),
            false => ("refreshing the Node", "RefreshingNodeFailed"),
        };
        self.complaints.log(doing, node.name(), error);
        if error.kind() == ErrorKind::Invalid
            || (node.is_uninitialized() && error.kind() != ErrorKind::Conflict)
        {
            self.context.publish(node, Notice::warning(reason, error.to_string()));
        }
    }
}

/// Whether a look-up made for `asked` still speaks of `current`. If not, the change has queued it again.
fn is_same_machine(asked: &Node, current: &Node) -> bool {
    asked.metadata.uid == current.metadata.uid
        && asked.spec.provider_id == current.spec.provider_id
        && (asked.is_uninitialized() || !current.is_uninitialized())
        && !current.is_unmanaged()
}
