//! Decides what becomes of a Node. It reads the cloud and writes nothing.
//!
//! Upstream deletes a Node on one "absent" answer. We ask for more: the Node is not Ready, has our
//! provider ID, a direct read of that ID says gone, and the cloud still shows some other Node of ours.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::{Freshness, Instances, Node, Presence, Result, Taint};

const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
/// Tells our out-of-service taint from an operator's, which is theirs to remove. Nodes hold it, so
/// it never changes.
const OUR_MARK: &str = "machine-stopped";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Not ours, or nothing to do.
    Leave,
    /// Its taints should be these.
    Retaint(Vec<Taint>),
    /// No machine has its name, which is too weak a reason to delete it.
    Unmatched,
    /// Its machine is missing, but so is every other.
    Hold,
    Delete,
}

pub(crate) struct Judge {
    taints_out_of_service: bool,
    /// When a search of the whole cluster that found no machine at all began.
    blind_at: Mutex<Option<Instant>>,
}

impl Judge {
    pub fn new(taints_out_of_service: bool) -> Self {
        Self { taints_out_of_service, blind_at: Mutex::default() }
    }

    pub async fn judge(
        &self,
        instances: &dyn Instances,
        node: &Node,
        all_nodes: impl FnOnce() -> Vec<Arc<Node>>,
        since: Instant,
    ) -> Result<Verdict> {
        if node.is_unmanaged() {
            return Ok(Verdict::Leave);
        }
        if node.is_ready() {
            return Ok(self.taints(node, false));
        }
        match instances.lookup(node, Freshness::Since(since)).await? {
            Presence::Found(instance) => return Ok(self.taints(node, instance.is_stopped)),
            Presence::NotOurs => return Ok(Verdict::Leave),
            Presence::Unlisted | Presence::Gone => {}
        }
        if node.provider_id().is_none() {
            return Ok(Verdict::Unmatched);
        }
        // Asked first, so that a wrong project costs no direct read for each Node.
        if self.is_blind(instances, node, all_nodes(), since).await? {
            return Ok(Verdict::Hold);
        }
        Ok(match instances.lookup(node, Freshness::Direct).await? {
            Presence::Gone => Verdict::Delete,
            Presence::Found(instance) => self.taints(node, instance.is_stopped),
            Presence::Unlisted | Presence::NotOurs => Verdict::Leave,
        })
    }

    /// Whether the cluster has other Nodes of ours, and the cloud shows none of them.
    async fn is_blind(
        &self,
        instances: &dyn Instances,
        node: &Node,
        mut others: Vec<Arc<Node>>,
        since: Instant,
    ) -> Result<bool> {
        let mut blind_at = self.blind_at.lock().await;
        others.retain(|other| {
            other.name() != node.name() && other.provider_id().is_some() && !other.is_unmanaged()
        });
        if !others.is_empty() && blind_at.is_some_and(|at| at >= since) {
            return Ok(true);
        }
        others.sort_by_key(|other| !other.is_ready());
        let (start, mut has_missing) = (Instant::now(), false);
        for other in others {
            match instances.lookup(&other, Freshness::Since(since)).await? {
                Presence::Found(_) => return Ok(false),
                Presence::Unlisted | Presence::Gone => has_missing = true,
                Presence::NotOurs => {}
            }
        }
        *blind_at = has_missing.then_some(start);
        Ok(has_missing)
    }

    fn taints(&self, node: &Node, is_stopped: bool) -> Verdict {
        let mut taints = node.spec.taints.clone();
        let has = |taints: &[Taint], key, effect| {
            taints.iter().any(|taint| taint.key == key && taint.effect == effect)
        };
        if !is_stopped {
            taints.retain(|taint| !is_ours(taint));
        } else if !has(&taints, SHUTDOWN, "NoSchedule") {
            taints.push(Taint {
                key: SHUTDOWN.into(),
                effect: "NoSchedule".into(),
                ..Taint::default()
            });
        }
        if is_stopped && self.taints_out_of_service && !has(&taints, OUT_OF_SERVICE, "NoExecute") {
            let time_added = Some(format!("{:.0}", Timestamp::now()));
            taints.push(Taint {
                key: OUT_OF_SERVICE.into(),
                value: OUR_MARK.into(),
                effect: "NoExecute".into(),
                time_added,
            });
        }
        if taints == node.spec.taints { Verdict::Leave } else { Verdict::Retaint(taints) }
    }
}

pub(super) fn is_ours(taint: &Taint) -> bool {
    (taint.key == SHUTDOWN && taint.effect == "NoSchedule")
        || (taint.key == OUT_OF_SERVICE && taint.value == OUR_MARK)
}

pub(crate) const HOLD_MESSAGE: &str = "The cloud shows neither this Node's machine nor that of any other Node, so the \
    Node is kept; check that the credentials are for the right project, or delete the Node by hand";

impl Verdict {
    /// The writes that it leads to, in words.
    pub fn steps(&self, node: &Node) -> Vec<String> {
        let missing_from = |these: &[Taint], those: &[Taint], verb: &str| -> Vec<String> {
            these
                .iter()
                .filter(|taint| !those.contains(taint))
                .map(|taint| format!("{verb} taint {}", taint.key))
                .collect()
        };
        match self {
            Self::Retaint(taints) => [
                missing_from(taints, &node.spec.taints, "add"),
                missing_from(&node.spec.taints, taints, "remove"),
            ]
            .concat(),
            Self::Delete => {
                vec![format!("delete the Node, since machine {} is gone", node.spec.provider_id)]
            }
            Self::Leave | Self::Unmatched | Self::Hold => Vec::new(),
        }
    }
}
