//! From a cloud's member to its Node. Pure.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{Node, excerpt};

/// The name of each Node, by all that a cloud may call it.
pub(crate) struct Aliases(BTreeMap<String, String>);

impl Aliases {
    pub fn of(nodes: &[Arc<Node>]) -> Self {
        let mut aliases = BTreeMap::new();
        for node in nodes {
            let addresses = node.status.addresses.iter().map(|it| it.address.as_str());
            let parts = [node.name().split('.').next(), node.spec.provider_id.rsplit('/').next()];
            for alias in parts.into_iter().flatten().chain(addresses).chain([node.name()]) {
                aliases.insert(alias.to_lowercase(), node.name().to_owned());
            }
        }
        aliases.remove("");
        Self(aliases)
    }

    /// A member's name for people, and whether it is a Node.
    pub fn resolve(&self, (name, id): &(String, String)) -> (String, bool) {
        let node = [id, name].into_iter().find_map(|it| self.0.get(&it.to_lowercase()));
        (node.cloned().unwrap_or_else(|| excerpt(name)), node.is_some())
    }
}
