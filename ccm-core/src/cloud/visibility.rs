//! The one test of whether the cloud still shows this cluster's machines.
//!
//! Credentials for another project, or a server that responds with empty listings, make everything
//! look gone. So while no machine of any Node is visible, nothing is created, moved or released.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::instances::{Freshness, Instances, Presence};
use crate::{Error, ErrorKind, Node, Result, Store};

/// The reason of the Warning, and of a Service's condition.
pub(crate) const HIDDEN_REASON: &str = "MachinesNotVisible";
/// Writes that begin within this time share one look, and none waits longer for it.
const GLANCE: Duration = Duration::from_secs(2);
const MOST_FAILURES: usize = 5;

pub(crate) fn hidden() -> Error {
    Error::transient(
        "the cloud shows the machine of none of our Nodes, so nothing is created, moved or released",
    )
    .remedy("check that the credentials are for the right project")
    .with_reason(HIDDEN_REASON)
}

#[derive(Clone, Debug)]
pub(crate) enum Sight {
    /// The cloud shows the machine of this Node.
    Visible(Arc<Node>),
    /// There are Nodes of ours, and it shows none of their machines.
    Hidden,
    /// No Node has one of our provider IDs.
    NoNodes,
}

/// It belongs to one [`Cloud`](crate::Cloud), so nothing that was seen outlives a reload.
#[derive(Default)]
pub(crate) struct Visibility {
    /// Whether the node controllers are turned off, so that we need no right to machines.
    pub is_optional: bool,
    /// When the last search that found no machine began.
    hidden_at: Mutex<Option<Instant>>,
    last_glance: Mutex<Option<(Instant, Sight)>>,
}

impl Visibility {
    /// Looks in a listing begun at or after `since`. The Node named `except` is left out.
    pub async fn search(
        &self,
        instances: &dyn Instances,
        mut nodes: Vec<Arc<Node>>,
        except: &str,
        since: Instant,
    ) -> Result<Sight> {
        nodes.retain(|node| has_machine(node) && node.name() != except);
        nodes.sort_by_key(|node| !node.is_ready());
        let mut hidden_at = self.hidden_at.lock().await;
        if !nodes.is_empty() && hidden_at.is_some_and(|at| at >= since) {
            return Ok(Sight::Hidden);
        }
        let (start, mut sight, mut failures) =
            (Instant::now(), Sight::NoNodes, Failures::default());
        for node in nodes {
            match instances.lookup(&node, Freshness::Since(since)).await {
                Ok(Presence::Found(_)) => return Ok(Sight::Visible(node)),
                Ok(Presence::Unlisted | Presence::Gone) => sight = Sight::Hidden,
                Ok(Presence::NotOurs) => {}
                Err(error) => failures.note(error)?,
            }
        }
        failures.0.pop().map_or(Ok(()), Err)?;
        *hidden_at = matches!(sight, Sight::Hidden).then_some(start);
        Ok(sight)
    }

    /// Before acting on something's absence, which takes a listing as new as `since`.
    pub async fn before_loss(
        &self,
        instances: &dyn Instances,
        nodes: &Store<Node>,
        since: Instant,
    ) -> Result<()> {
        let search = async {
            nodes.synced().await?;
            self.search(instances, nodes.all(), "", since).await
        };
        match search.await {
            Ok(Sight::Hidden) => Err(hidden()),
            Err(error) if !(self.is_optional && error.status() == Some(403)) => {
                Err(error.context("checking that the cloud shows our machines"))
            }
            _ => Ok(()),
        }
    }

    /// Before any other write. It costs one small read, and a failure of that holds nothing up.
    pub async fn before_write(&self, instances: &dyn Instances, nodes: &Store<Node>) -> Result<()> {
        let (asked_at, mut last) = (Instant::now(), self.last_glance.lock().await);
        if last.as_ref().is_none_or(|(at, _)| *at + GLANCE < asked_at) {
            let known = last.take().map(|(_, sight)| sight);
            let sight = timeout(GLANCE, self.glance(instances, nodes, known.as_ref())).await;
            let sight = sight.ok().and_then(Result::ok).or(known).unwrap_or(Sight::NoNodes);
            *last = Some((Instant::now(), sight));
        }
        if matches!(*last, Some((_, Sight::Hidden))) { Err(hidden()) } else { Ok(()) }
    }

    async fn glance(
        &self,
        instances: &dyn Instances,
        nodes: &Store<Node>,
        known: Option<&Sight>,
    ) -> Result<Sight> {
        nodes.synced().await?;
        let (now, nodes) = (Instant::now(), nodes.all());
        let likely = match known {
            Some(Sight::Visible(node)) => Some(node),
            _ => nodes.iter().find(|node| has_machine(node) && node.is_ready()),
        };
        // One machine is cheaper to read than a listing, unless a watch has them all.
        if let Some(node) = likely.filter(|_| !instances.is_watched())
            && let Ok(Presence::Found(_)) = instances.lookup(node, Freshness::Direct).await
        {
            return Ok(Sight::Visible(node.clone()));
        }
        self.search(instances, nodes, "", now).await
    }
}

/// The look-ups that failed in a pass over the Nodes. One bad Node never ends the pass.
#[derive(Default)]
pub(crate) struct Failures(Vec<Error>);

impl Failures {
    /// Fails once there are so many that the cloud must be at fault.
    pub fn note(&mut self, error: Error) -> Result<()> {
        // A provider ID that cannot be used says nothing about the cloud.
        if error.kind() != ErrorKind::Invalid || error.status().is_some() {
            self.0.push(error);
        }
        self.0.get(MOST_FAILURES).cloned().map_or(Ok(()), Err)
    }
}

pub(crate) fn has_machine(node: &Node) -> bool {
    node.provider_id().is_some() && !node.is_unmanaged()
}
