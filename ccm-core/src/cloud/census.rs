//! Looks up the machines of many Nodes. One bad Node never ends the count.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::instances::{Freshness, Instances, Presence};
use crate::{Error, ErrorKind, Node, Result};

/// With more failed look-ups than this, the cloud must be at fault.
const MOST_FAILURES: usize = 5;

#[derive(Default)]
pub(crate) struct Census {
    pub found: Vec<Arc<Node>>,
    /// The UIDs of the Nodes whose machines the cloud does not show.
    pub missing: BTreeSet<String>,
    pub failures: Vec<Error>,
}

impl Census {
    /// Uses a listing begun at or after `since`, and stops once it has found `enough` machines.
    pub async fn take(
        instances: &dyn Instances,
        nodes: Vec<Arc<Node>>,
        since: Instant,
        enough: usize,
    ) -> Result<Self> {
        let mut census = Self::default();
        for node in nodes {
            if census.found.len() == enough {
                break;
            } else if node.is_unmanaged() {
                continue;
            }
            match instances.lookup(&node, Freshness::Since(since)).await {
                Ok(Presence::Found(_)) => census.found.push(node),
                Ok(Presence::Unlisted | Presence::Gone) => {
                    census.missing.insert(node.metadata.uid.clone());
                }
                Ok(Presence::NotOurs) => {}
                // A provider ID that cannot be used says nothing about the cloud.
                Err(error) if error.kind() == ErrorKind::Invalid && error.status().is_none() => {}
                Err(error) if census.failures.len() == MOST_FAILURES => return Err(error),
                Err(error) => census.failures.push(error),
            }
        }
        Ok(census)
    }
}

pub(crate) fn has_machine(node: &Node) -> bool {
    node.provider_id().is_some() && !node.is_unmanaged()
}
