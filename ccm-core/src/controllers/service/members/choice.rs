//! The Nodes that are still in the running, and the rule that left out each of the others.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::Node;

/// The Nodes that are no members, by the reason. A reason's words follow a Node's name.
pub(crate) type LeftOut = BTreeMap<&'static str, Vec<Arc<Node>>>;

#[derive(Default)]
pub(super) struct Choice {
    pub nodes: Vec<Arc<Node>>,
    pub left_out: LeftOut,
}

impl Choice {
    pub fn keep(&mut self, is_wanted: impl Fn(&Node) -> bool, why: &'static str) {
        for node in self.nodes.extract_if(.., |node| !is_wanted(node)) {
            self.left_out.entry(why).or_default().push(node);
        }
    }

    /// Goes on with the Nodes that `select` returns, which must leave them in their order.
    pub fn select(
        &mut self,
        select: impl FnOnce(Vec<Arc<Node>>) -> Vec<Arc<Node>>,
        why: impl Fn(&Node) -> &'static str,
    ) {
        let selected = select(self.nodes.clone());
        let before = std::mem::replace(&mut self.nodes, selected);
        let mut kept = self.nodes.iter().peekable();
        for node in before {
            if kept.next_if(|it| it.name() == node.name()).is_none() {
                self.left_out.entry(why(&node)).or_default().push(node);
            }
        }
    }
}
