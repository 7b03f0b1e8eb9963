//! Holds back the deletion of Nodes when many machines look gone at once, or when no machine is
//! left to show that the cloud sees ours. Either is more often a partial listing than a disaster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::cloud::census::{Census, has_machine};
use crate::{Instances, Node, Result};

/// This many Nodes may go at once, however small the cluster, if another machine is visible.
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
        mut nodes: Vec<Arc<Node>>,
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
            // Ready Nodes count too, since a kubelet takes longer to be missed than its machine.
            nodes.retain(|node| has_machine(node));
            let Census { found, missing, .. } =
                Census::take(instances, nodes, since, usize::MAX).await?;
            let ours = found.len() + missing.len();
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
