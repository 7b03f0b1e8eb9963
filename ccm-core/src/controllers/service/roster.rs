//! Spares a Service that is waiting for the cloud the choice of its members at every check, which
//! looks at every Node.

use std::sync::{Arc, Mutex, Weak};

use super::{duty, members};
use crate::{Locked, Node, Result, Service};

pub(super) struct Members {
    pub nodes: Vec<Arc<Node>>,
    pub digest: u64,
}

/// The members of one Service, and what they were chosen from.
pub(super) struct Choice {
    members: Arc<Members>,
    epoch: u64,
    request: u64,
}

#[derive(Default)]
pub(super) struct Roster(Mutex<State>);

#[derive(Default)]
struct State {
    epoch: u64,
    /// Most Services have the same members, and then share one list.
    latest: Weak<Members>,
}

impl Roster {
    /// A number that changes whenever the Nodes may give other members.
    pub fn epoch(&self) -> u64 {
        self.0.locked().epoch
    }

    /// Says that any choice made so far may be out of date.
    pub fn outdate(&self) {
        let mut state = self.0.locked();
        *state = State { epoch: state.epoch + 1, latest: Weak::new() };
    }

    /// The members in `kept` if they still hold. Otherwise it calls `choose`, and keeps those.
    pub fn members(
        &self,
        service: &Service,
        kept: &mut Option<Choice>,
        choose: impl FnOnce() -> Result<Vec<Arc<Node>>>,
    ) -> Result<Arc<Members>> {
        let mut state = self.0.locked();
        let (epoch, request) = (state.epoch, duty::request_digest(service));
        let holds = |choice: &Choice| (choice.epoch, choice.request) == (epoch, request);
        if let Some(choice) = kept.take().filter(holds) {
            return Ok(kept.insert(choice).members.clone());
        }
        let nodes = choose()?;
        let digest = members::digest(&nodes);
        let shared = state.latest.upgrade().filter(|latest| latest.digest == digest);
        let members = shared.unwrap_or_else(|| Arc::new(Members { nodes, digest }));
        state.latest = Arc::downgrade(&members);
        *kept = Some(Choice { members: members.clone(), epoch, request });
        Ok(members)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{node, service};

    #[test]
    fn a_choice_holds_until_the_nodes_or_the_service_change() {
        let (roster, mut kept) = (Roster::default(), None);
        let (plain, edited) = (service(json!({})), service(json!({"spec": {"type": "NodePort"}})));
        let ask = |service: &Service, kept: &mut Option<Choice>, name: &str| {
            let choose = || Ok(vec![node(json!({"metadata": {"name": name}}))]);
            roster.members(service, kept, choose).unwrap()
        };
        let first = ask(&plain, &mut kept, "a");
        assert!(Arc::ptr_eq(&first, &ask(&plain, &mut None, "a")));
        assert_eq!(ask(&plain, &mut kept, "b").nodes[0].name(), "a");
        assert_eq!(ask(&edited, &mut kept, "c").nodes[0].name(), "c");
        roster.outdate();
        assert_eq!(ask(&edited, &mut kept, "d").nodes[0].name(), "d");
    }
}
