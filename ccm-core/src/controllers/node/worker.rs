//! Looks a Node's machine up, and writes the update that follows.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use serde_json::json;
use tokio::time::Instant;

use super::addresses;
use super::observation::Observation;
use super::plan::{self, Refresh, Update};
use crate::controllers::{Context, Reconciler};
use crate::metrics::names::{INITIAL_NODE_SYNC_DELAY, TAINT_REMOVAL_DELAY};
use crate::plan::step;
use crate::{Error, ErrorKind, Locked, Node, Notice, Patch, ReconcileRequest, Requeue, Result};

/// The kubelet and other controllers are busy with a new Node too.
const TRIES_ON_CONFLICT: usize = 5;
/// A guest agent may leave an address out of one report, as while a DHCP lease is renewed.
const FAMILY_LOSS_DELAY: Duration = Duration::from_secs(10);

pub(super) struct Worker {
    context: Context,
    /// By Node, since when its machine has lacked one of its address families.
    family_lost_at: Mutex<HashMap<Arc<str>, Instant>>,
}

#[async_trait]
impl Reconciler for Worker {
    async fn reconcile(&self, request: &ReconcileRequest) -> Result<Requeue> {
        let nodes = self.context.cluster().nodes();
        let Some(node) = nodes.get(&request.key).filter(|node| !node.is_unmanaged()) else {
            self.family_lost_at.locked().remove(&request.key);
            return Ok(Requeue::NEVER);
        };
        let result = self.sync(&node, request).await;
        match result {
            Err(error) if error.is_not_found() && nodes.get(&request.key).is_none() => {
                Ok(Requeue::NEVER)
            }
            result => result.inspect_err(|error| self.report(&node, error)),
        }
    }
}

impl Worker {
    pub fn new(context: Context) -> Self {
        Self { context, family_lost_at: Mutex::default() }
    }

    async fn sync(&self, node: &Node, request: &ReconcileRequest) -> Result<Requeue> {
        if !request.is_forced && !node.is_uninitialized() {
            self.update(node, |node| plan::maintain(node, None, Refresh::Nothing)).await?;
            return Ok(Requeue::AS_BEFORE);
        }
        let cloud = self.context.cloud();
        let Some(instances) = cloud.instances() else { return Ok(Requeue::NEVER) };
        let lookup = Observation::make(instances, self.context.flags(), node, request.since);
        let observation = self.context.breakers.instances.call(lookup).await?;
        if let Some(warning) = observation.warning(node) {
            self.context.publish(node, warning);
        }
        let wait = self.wait_for_family(node, &observation.plan(node)?, &request.key);
        let plan = |node: &Node| {
            let update = observation.plan(node)?;
            Ok(Update { addresses: update.addresses.filter(|_| wait.is_zero()), ..update })
        };
        self.update(node, plan).await?;
        Ok(if wait.is_zero() { Requeue::NEVER } else { Requeue::resume(wait) })
    }

    /// How long the update's addresses must still stand before they are believed.
    fn wait_for_family(&self, node: &Node, update: &Update, key: &Arc<str>) -> Duration {
        let mut lost_at = self.family_lost_at.locked();
        let loses_family = |new: &Vec<_>| addresses::loses_family(&node.status.addresses, new);
        if node.is_uninitialized() || !update.addresses.as_ref().is_some_and(loses_family) {
            lost_at.remove(key);
            return Duration::ZERO;
        }
        FAMILY_LOSS_DELAY
            .saturating_sub(lost_at.entry(key.clone()).or_insert_with(Instant::now).elapsed())
    }

    async fn update(&self, node: &Node, plan: impl Fn(&Node) -> Result<Update>) -> Result<()> {
        let (nodes, mut tries) = (self.context.cluster().nodes(), 0);
        // The look-up may have been slow, so start from the newest copy.
        let mut latest = nodes.get(node.name());
        while let Some(current) = latest.filter(|current| is_same_machine(node, current)) {
            tries += 1;
            match self.write(&current, plan(&current)?).await {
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
            let written = nodes.patch_status(&node, patch).await;
            node = written.map_err(|error| error.context("writing the addresses"))?;
        }
        if update.changes_spec_or_labels() {
            let mut patch = json!({"metadata": {"labels": update.labels}});
            if let Some(id) = &update.provider_id {
                patch["spec"]["providerID"] = id.as_str().into();
            }
            if update.removes_taint {
                let kept = node.spec.taints.iter().filter(|it| it.key != Node::UNINITIALIZED);
                patch["spec"]["taints"] = json!(Vec::from_iter(kept));
                patch["metadata"]["resourceVersion"] =
                    node.metadata.resource_version.as_str().into();
            }
            let written = nodes.patch(&node, Patch::Merge(patch)).await;
            node = written.map_err(|error| error.context("updating the Node"))?;
        }
        if update.removes_taint {
            self.record_initialization(&node);
        } else if update != Update::default() {
            tracing::info!(object = node.name(), "{}", step::describe(&update.steps(&node)));
        }
        Ok(())
    }

    fn record_initialization(&self, node: &Node) {
        tracing::info!(object = node.name(), provider_id = node.spec.provider_id, "initialised");
        self.context.publish(
            node,
            Notice::normal("Synced", "The Node has its provider ID, addresses and labels"),
        );
        if let Some(Ok(created)) = node.metadata.creation_timestamp.as_deref().map(str::parse)
            && let Ok(age) = crate::now().duration_since(created).try_into()
        {
            self.context.metrics().observe(&TAINT_REMOVAL_DELAY, &[], age);
            self.context.metrics().observe(&INITIAL_NODE_SYNC_DELAY, &[], age);
        }
    }

    /// A cloud outage is no news about a Node that is working, so it earns that Node no event.
    fn report(&self, node: &Node, error: &Error) {
        let reason =
            if node.is_uninitialized() { "InitializingNodeFailed" } else { "RefreshingNodeFailed" };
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
