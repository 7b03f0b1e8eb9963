//! Holds back the deletion of Nodes when many machines look gone at once, or when no machine is
//! left to show that the cloud sees ours. Either is more often a partial listing than a disaster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::cloud::visibility::{Failures, has_machine};
use crate::{Freshness, Instances, Node, Presence, Result};

/// This many Nodes may go at once, however small the cluster, if another machine is in sight.
const FEW: usize = 3;

pub(super) struct Brake {
    pub delay: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    counted_at: Option<Instant>,
    /// By UID, the Nodes that looked gone then.
    missing: BTreeSet<String>,
    /// By UID, since when each held Node has looked gone. It stays held when others return or go.
    held: BTreeMap<String, Instant>,
}

impl Brake {
    pub fn new(delay: Duration) -> Self {
        Self { delay, state: Mutex::default() }
    }

    /// Whether a Node whose machine is unlisted must wait.
    pub async fn holds(
        &self,
        instances: &dyn Instances,
        node: &Node,
        nodes: Vec<Arc<Node>>,
        since: Instant,
    ) -> Result<bool> {
        if self.delay.is_zero() {
            return Ok(false);
        }
        let mut state = self.state.lock().await;
        if state.counted_at.is_none_or(|at| at < since)
            || !state.missing.contains(&node.metadata.uid)
        {
            let start = Instant::now();
            let (ours, missing) = count(instances, nodes, since).await?;
            let is_mass =
                missing.len() == ours || (missing.len() > FEW && missing.len() * 3 > ours);
            let held_since = |uid: String| {
                let since = state.held.get(&uid).copied().or(is_mass.then_some(start))?;
                Some((uid, since))
            };
            let held = missing.iter().cloned().filter_map(held_since).collect();
            *state = State { counted_at: Some(start), missing, held };
        }
        // A Node whose own look-up failed during the count has not been shown to be one of few.
        let uid = &node.metadata.uid;
        Ok(!state.missing.contains(uid)
            || state.held.get(uid).is_some_and(|since| since.elapsed() < self.delay))
    }

    /// Says that a Node's machine was seen, so that a later absence is timed anew.
    pub async fn release(&self, node: &Node) {
        let mut state = self.state.lock().await;
        state.held.remove(&node.metadata.uid);
        state.missing.remove(&node.metadata.uid);
    }
}

/// How many Nodes are ours, and the UIDs of those that look gone. Ready ones count, since a kubelet
/// takes longer to be missed than its machine.
async fn count(
    instances: &dyn Instances,
    nodes: Vec<Arc<Node>>,
    since: Instant,
) -> Result<(usize, BTreeSet<String>)> {
    let (mut found, mut missing, mut failures) = (0, BTreeSet::new(), Failures::default());
    for node in nodes.iter().filter(|node| has_machine(node)) {
        match instances.lookup(node, Freshness::Since(since)).await {
            Ok(Presence::Found(_)) => found += 1,
            Ok(Presence::Unlisted | Presence::Gone) => {
                missing.insert(node.metadata.uid.clone());
            }
            Ok(Presence::NotOurs) => {}
            Err(error) => failures.note(error)?,
        }
    }
    Ok((found + missing.len(), missing))
}
