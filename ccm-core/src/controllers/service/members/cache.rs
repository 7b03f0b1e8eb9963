//! Spares a Service the choice of its members at every reconcile, which looks at every Node.

use std::sync::{Arc, Mutex, Weak};

use crate::cluster::endpoints::NodeNames;
use crate::hash::hash;
use crate::{Locked, Node, Result};

pub(crate) struct Members {
    pub nodes: Vec<Arc<Node>>,
    pub digest: u64,
}

/// One Service's part of the cache.
#[derive(Default)]
pub(crate) struct Entry {
    /// Kept only while work is in progress, since it holds on to old copies of the Nodes.
    pub members: Option<Result<Arc<Members>>>,
    digest: Option<u64>,
    epoch: u64,
    /// A hash of the endpoints that the choice was made for.
    endpoints: u64,
}

#[derive(Default)]
pub(crate) struct MemberCache(Mutex<State>);

#[derive(Default)]
struct State {
    /// It changes whenever the Nodes may give other members.
    epoch: u64,
    /// Most Services have the same members, and then share one list.
    latest: Weak<Members>,
}

impl MemberCache {
    /// Says that any choice made so far may be out of date.
    pub fn invalidate(&self) {
        let mut state = self.0.locked();
        *state = State { epoch: state.epoch + 1, latest: Weak::new() };
    }

    pub fn is_current(&self, entry: &Entry, endpoints: Option<&NodeNames>) -> bool {
        self.0.locked().epoch == entry.epoch && hash(&endpoints) == entry.endpoints
    }

    /// Puts a new choice into the entry, and returns whether it differs from the last.
    pub fn update(
        &self,
        entry: &mut Entry,
        endpoints: Option<&NodeNames>,
        chosen: Result<Vec<Arc<Node>>>,
    ) -> bool {
        let mut state = self.0.locked();
        let members = chosen.map(|nodes| {
            let digest = super::digest(&nodes);
            let shared = state.latest.upgrade().filter(|latest| latest.digest == digest);
            let members = shared.unwrap_or_else(|| Arc::new(Members { nodes, digest }));
            state.latest = Arc::downgrade(&members);
            members
        });
        let (old, digest) = (entry.digest, members.as_ref().ok().map(|members| members.digest));
        *entry = Entry {
            members: Some(members),
            digest,
            epoch: state.epoch,
            endpoints: hash(&endpoints),
        };
        digest != old
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::node;

    #[test]
    fn equal_choices_share_a_list_until_the_nodes_change() {
        let (cache, mut web, mut db) = (MemberCache::default(), Entry::default(), Entry::default());
        let chosen = |name: &str| Ok(vec![node(json!({"metadata": {"name": name}}))]);
        let list = |entry: &Entry| entry.members.clone().unwrap().unwrap();
        assert!(
            cache.update(&mut web, None, chosen("a")) && cache.update(&mut db, None, chosen("a"))
        );
        assert!(Arc::ptr_eq(&list(&web), &list(&db)) && cache.is_current(&web, None));
        cache.invalidate();
        assert!(!cache.is_current(&web, None) && !cache.update(&mut web, None, chosen("a")));
        assert!(cache.is_current(&web, None) && cache.update(&mut web, None, chosen("b")));
        assert!(!cache.is_current(&web, Some(&NodeNames::new())));
    }
}
