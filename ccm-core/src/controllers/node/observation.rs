//! What the cloud says about one Node, from which its update follows.

use tokio::time::Instant;

use super::plan::{self, Refresh, Update};
use crate::{Error, Flags, Freshness, Instances, Node, Notice, Presence, Result, Step};

pub(crate) struct Observation {
    presence: Presence,
    refresh: Refresh,
}

impl Observation {
    pub async fn make(
        instances: &dyn Instances,
        flags: &Flags,
        node: &Node,
        since: Instant,
    ) -> Result<Self> {
        let refresh = match (instances.keeps_labels_current(), flags.boolean("refresh-node-labels"))
        {
            (true, _) => Refresh::Everything,
            (false, true) => Refresh::TypeAndTopology,
            (false, false) => Refresh::Nothing,
        };
        let presence = match node.is_unmanaged() {
            true => Presence::NotOurs,
            false => instances.lookup(node, Freshness::Since(since)).await?,
        };
        Ok(Self { presence, refresh })
    }

    pub(super) fn plan(&self, node: &Node) -> Result<Update> {
        match (&self.presence, node.is_uninitialized()) {
            (Presence::NotOurs, _) => Ok(Update::default()),
            (Presence::Found(instance), true) => plan::initialize(node, instance, self.refresh),
            (Presence::Found(instance), false) => {
                plan::maintain(node, Some(instance), self.refresh)
            }
            (Presence::Unlisted | Presence::Gone, true) => Err(no_machine(node)),
            (Presence::Unlisted | Presence::Gone, false) => {
                plan::maintain(node, None, self.refresh)
            }
        }
    }

    pub fn steps(&self, node: &Node) -> Result<Vec<Step>> {
        Ok(self.plan(node)?.steps(node))
    }

    /// What only its operator can mend. A Node that outlives its machine, as after a restore under
    /// the same name, is one missed heartbeat from deletion.
    pub fn warning(&self, node: &Node) -> Option<Notice> {
        if node.is_unmanaged() && node.is_uninitialized() {
            let message = format!(
                "The Node is unmanaged, so nothing removes its start-up taint; run its kubelet without \
                 --cloud-provider=external, and `kubectl taint node {} {}-`",
                node.name(),
                Node::UNINITIALIZED
            );
            return Some(Notice::warning("UnmanagedNodeTainted", message));
        }
        if let Presence::Found(instance) = &self.presence {
            return plan::unusable_label(node, instance);
        }
        let id =
            node.provider_id().filter(|_| self.presence == Presence::Gone && node.is_ready())?;
        let message = format!(
            "The cloud says that machine {id} is gone, so the Node is deleted once it is not Ready; \
             if the machine was made again, delete the Node and restart its kubelet"
        );
        Some(Notice::warning("MachineGone", message))
    }
}

pub(crate) fn no_machine(node: &Node) -> Error {
    let missing = match node.provider_id() {
        Some(id) => format!("the cloud shows no machine {id}"),
        None => format!("the cloud shows no machine named {}", node.name()),
    };
    Error::transient(missing).remedy(format!(
        "check the name and the project. If another controller is to serve the Node, give its \
         kubelet that one's --provider-id; only if none is, label it {}=true",
        Node::UNMANAGED
    ))
}
