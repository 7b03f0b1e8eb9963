//! Decides what becomes of a Node. It reads the cloud and writes nothing.
//!
//! Upstream deletes a Node on one "absent" response. We ask for more: the Node is not Ready, has our
//! provider ID, the cloud still shows some other Node of ours, not too many look gone at once, and
//! a direct read of that ID says gone. One of many, or the only Node of ours, must stay gone for a while.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::brake::Brake;
use crate::cloud::visibility::HIDDEN_REASON;
use crate::{Cloud, Freshness, Instance, Node, Presence, Result, Step, Taint};

const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
/// Tells our out-of-service taint from an operator's, which is theirs to remove. Nodes hold it, so
/// it never changes.
const OUR_MARK: &str = "machine-stopped";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    /// Not ours, or nothing to do.
    Leave,
    /// Its taints should be these.
    Retaint(Vec<Taint>),
    /// No machine has its name, which is too weak a reason to delete it.
    Unmatched,
    /// Its machine is missing, but it is kept for this reason.
    Hold(String),
    Delete,
}

pub(crate) struct Decider {
    taints_out_of_service: bool,
    brake: Brake,
}

impl Decider {
    pub fn new(taints_out_of_service: bool, mass_deletion_delay: Duration) -> Self {
        Self { taints_out_of_service, brake: Brake::new(mass_deletion_delay) }
    }

    pub async fn decide(
        &self,
        cloud: &Cloud,
        node: &Node,
        all_nodes: impl Fn() -> Vec<Arc<Node>>,
        since: Instant,
    ) -> Result<Decision> {
        let Some(instances) = cloud.instances().filter(|_| !node.is_unmanaged()) else {
            return Ok(Decision::Leave);
        };
        if node.is_ready() {
            self.brake.release(node).await;
            return Ok(self.taints(node, None));
        }
        let mut presence = instances.lookup(node, Freshness::Since(since)).await?;
        if let Presence::Unlisted | Presence::Gone = presence {
            if node.provider_id().is_none() {
                return Ok(Decision::Unmatched);
            }
            // Asked first, so that a wrong project costs no direct read for each Node.
            let mut others = all_nodes();
            others.retain(|other| other.name() != node.name());
            match cloud.visibility.search(instances, others, since).await {
                Err(error) if error.has_reason(HIDDEN_REASON) => {
                    return Ok(Decision::Hold(HIDDEN.to_owned()));
                }
                found => found?,
            };
            if self.brake.holds(instances, node, all_nodes(), since).await? {
                return Ok(Decision::Hold(format!(
                    "Many or all of this cluster's machines look gone at once, so the Node is kept until \
                     its own has stayed gone for {:?} (--mass-deletion-delay)",
                    self.brake.delay
                )));
            }
            presence = instances.lookup(node, Freshness::Direct).await?;
        }
        Ok(match presence {
            Presence::Gone => Decision::Delete,
            Presence::Found(instance) => {
                self.brake.release(node).await;
                self.taints(node, Some(&*instance).filter(|instance| instance.is_stopped))
            }
            Presence::Unlisted | Presence::NotOurs => Decision::Leave,
        })
    }

    fn taints(&self, node: &Node, stopped: Option<&Instance>) -> Decision {
        let mut taints = node.spec.taints.clone();
        let mut add = |key: &str, value: &str, effect: &str, time_added| {
            if !taints.iter().any(|taint| taint.key == key && taint.effect == effect) {
                let (key, value, effect) = (key.into(), value.into(), effect.into());
                taints.push(Taint { key, value, effect, time_added });
            }
        };
        if let Some(machine) = stopped {
            add(Node::SHUTDOWN, "", "NoSchedule", None);
            if machine.is_paused {
                taints.retain(|taint| taint.key != OUT_OF_SERVICE || !is_ours(taint));
            } else if self.taints_out_of_service {
                add(OUT_OF_SERVICE, OUR_MARK, "NoExecute", Some(format!("{:.0}", crate::now())));
            }
        } else {
            taints.retain(|taint| !is_ours(taint));
        }
        if taints == node.spec.taints { Decision::Leave } else { Decision::Retaint(taints) }
    }
}

pub(super) fn is_ours(taint: &Taint) -> bool {
    (taint.key == Node::SHUTDOWN && taint.effect == "NoSchedule")
        || (taint.key == OUT_OF_SERVICE && taint.value == OUR_MARK)
}

const HIDDEN: &str = "The cloud shows neither this Node's machine nor that of any other Node, so the \
    Node is kept; check that the credentials are for the right project, or delete the Node by hand";

impl Decision {
    /// The writes that it leads to.
    pub fn steps(&self, node: &Node) -> Vec<Step> {
        let resource = format!("Node {}", node.name());
        match self {
            Self::Retaint(new) => {
                let old = &node.spec.taints;
                let added = new.iter().filter(|it| !old.contains(it)).map(|it| ("add", it));
                let removed = old.iter().filter(|it| !new.contains(it)).map(|it| ("remove", it));
                let texts =
                    added.chain(removed).map(|(verb, it)| format!("{verb} taint {}", it.key));
                texts.map(|text| Step::update(&resource, text)).collect()
            }
            Self::Delete => {
                let why =
                    format!("delete the Node, since machine {} is gone", node.spec.provider_id);
                vec![Step::delete(resource, why).disruptive(true)]
            }
            Self::Leave | Self::Unmatched | Self::Hold(_) => Vec::new(),
        }
    }
}
