//! The one test of whether the cloud still shows this cluster's machines.
//!
//! Credentials for another project, or a server that responds with empty listings, make everything
//! look gone. So while no machine of any Node is visible, nothing is created, moved or released.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::census::{Census, has_machine};
use super::instances::{Freshness, Instances, Presence};
use crate::{Error, Node, Result, Service, Store};

/// The reason of the Warning, and of a Service's condition.
pub(crate) const HIDDEN_REASON: &str = "MachinesNotVisible";
/// Writes that begin within this time share one check, and none waits longer for it.
const CHECK_PERIOD: Duration = Duration::from_secs(2);

pub(crate) fn hidden() -> Error {
    Error::transient(
        "the cloud shows the machine of none of our Nodes, so nothing is created, moved or released",
    )
    .remedy("check that the credentials are for the right project")
    .with_reason(HIDDEN_REASON)
}

/// A Node whose machine the cloud shows, or `None` if no Node is ours. If there are such Nodes and
/// it shows none of their machines, the error is [`hidden`].
type Found = Result<Option<Arc<Node>>>;

/// It belongs to one [`Cloud`](crate::Cloud), so nothing that was seen outlives a reload.
#[derive(Default)]
pub(crate) struct Visibility {
    /// Whether the node controllers are turned off, so that we need no right to machines.
    pub is_optional: bool,
    /// When the last search that found no machine began.
    hidden_at: Mutex<Option<Instant>>,
    /// When the last check before a write ended, and the last result that was no other failure.
    checked: Mutex<Option<(Instant, Found)>>,
}

impl Visibility {
    /// Looks for the Nodes' machines in a listing begun at or after `since`.
    pub async fn search(
        &self,
        instances: &dyn Instances,
        mut nodes: Vec<Arc<Node>>,
        since: Instant,
    ) -> Found {
        nodes.retain(|node| has_machine(node));
        let (mut hidden_at, start) = (self.hidden_at.lock().await, Instant::now());
        if !nodes.is_empty() && hidden_at.is_some_and(|at| at >= since) {
            return Err(hidden());
        }
        let found = find(instances, nodes, since).await;
        *hidden_at = found.as_ref().is_err_and(|it| it.has_reason(HIDDEN_REASON)).then_some(start);
        found
    }

    /// Before acting on something's absence, which takes a listing as new as `since`. `service` is
    /// given if what is absent is that Service's, and we have not just deleted it ourselves.
    pub async fn before_loss(
        &self,
        instances: &dyn Instances,
        nodes: &Store<Node>,
        service: Option<&Service>,
        since: Instant,
    ) -> Result<()> {
        let is_visible = async {
            nodes.synced().await?;
            let mut found = self.search(instances, nodes.all(), since).await?;
            let has_address = service.is_some_and(|it| !it.ingress().is_empty());
            if found.is_none() && has_address {
                found =
                    find(instances, nodes.all().into_iter().map(by_name).collect(), since).await?;
            }
            let must_list = if found.is_some() {
                service.is_some() && instances.has_second_source()
            } else {
                has_address
            };
            Ok::<_, Error>(!must_list || instances.lists_any().await?)
        };
        match is_visible.await {
            Ok(true) => Ok(()),
            Err(error) if self.is_optional && error.is_forbidden() => Ok(()),
            Err(error) if !error.has_reason(HIDDEN_REASON) => {
                Err(error.context("checking that the cloud shows our machines"))
            }
            _ => Err(hidden()),
        }
    }

    /// Before any other write. It costs one small read, and a failure of that holds nothing up.
    pub async fn before_write(&self, instances: &dyn Instances, nodes: &Store<Node>) -> Result<()> {
        let (asked_at, mut checked) = (Instant::now(), self.checked.lock().await);
        let last = checked.as_ref().map_or(Ok(None), |(_, found)| found.clone());
        if checked.as_ref().is_some_and(|(at, _)| *at + CHECK_PERIOD >= asked_at) {
            return last.map(drop);
        }
        let check = async {
            nodes.synced().await?;
            let (now, nodes) = (Instant::now(), nodes.all());
            let ready = || nodes.iter().find(|node| has_machine(node) && node.is_ready()).cloned();
            // One machine is cheaper to read than a listing, unless a watch has them all.
            if let Some(node) = last.clone().ok().flatten().or_else(ready)
                && !instances.is_watched()
                && let Ok(Presence::Found(_)) = instances.lookup(&node, Freshness::Direct).await
            {
                return Ok(Some(node));
            }
            self.search(instances, nodes, now).await
        };
        let is_telling =
            |it: &Found| it.as_ref().err().is_none_or(|it| it.has_reason(HIDDEN_REASON));
        let found = timeout(CHECK_PERIOD, check).await.ok().filter(is_telling).unwrap_or(last);
        checked.insert((Instant::now(), found)).1.clone().map(drop)
    }
}

async fn find(instances: &dyn Instances, mut nodes: Vec<Arc<Node>>, since: Instant) -> Found {
    nodes.sort_by_key(|node| !node.is_ready());
    let Census { mut found, missing, mut failures } =
        Census::take(instances, nodes, since, 1).await?;
    match (found.pop(), failures.pop()) {
        (None, Some(error)) => Err(error),
        (None, None) if !missing.is_empty() => Err(hidden()),
        (node, _) => Ok(node),
    }
}

/// A Node with another provider's ID, such as RKE2's, may still run on a machine of its name.
fn by_name(mut node: Arc<Node>) -> Arc<Node> {
    Arc::make_mut(&mut node).spec.provider_id.clear();
    node
}

#[cfg(test)]
mod tests;
