//! Which external service stands for which node, and what each still needs.
//!
//! A node has one external service per stack, shared by its cluster's balancers there. So the choice must come
//! out the same for Services with different members: it rests on what Cattle holds, and an external
//! service that we create or repoint says in its description whose it is.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::members::Member;
use super::names;
use crate::api::wire::{External, Resource};

const BUSY_STATES: [&str; 7] = [
    "requested",
    "registering",
    "updating-inactive",
    "deactivating",
    "restarting",
    "upgraded",
    "canceled-upgrade",
];
const DESCRIPTION: &str = "Kubernetes node ";

/// The description of this node's external service.
pub fn description(node: &str) -> String {
    format!("{DESCRIPTION}{node}")
}

/// The node that an external service is described as. The Go provider describes none.
pub fn described_node(external: &External) -> Option<&str> {
    external.description.strip_prefix(DESCRIPTION)
}

/// A member and its external service.
#[derive(Clone, Debug)]
pub struct Target {
    pub member: Member,
    pub name: String,
    pub existing: Option<Arc<External>>,
}

/// The next write that a target needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repair {
    Create,
    Readdress,
    Activate,
    Mark,
}

impl Target {
    /// `None` also while a transition must end first. `marks_existing` makes a missing cluster ID a
    /// reason to write.
    pub fn repair(&self, marks_existing: bool) -> Option<Repair> {
        let Some(external) = self.existing.as_deref() else { return Some(Repair::Create) };
        if !accepts_updates(external) {
            None
        } else if !points_at(external, &self.member) {
            Some(Repair::Readdress)
        } else if external.state == "inactive" {
            Some(Repair::Activate)
        } else {
            (marks_existing && external.metadata.cluster_id.is_none()).then_some(Repair::Mark)
        }
    }

    /// The id that links and rules may name.
    pub fn id(&self) -> Option<&str> {
        self.existing.as_deref().filter(|it| it.is_live()).map(|it| it.id.as_str())
    }

    pub fn is_serving(&self) -> bool {
        matches!(&self.existing, Some(it) if it.state == "active" && points_at(it, &self.member))
    }

    pub fn is_in_transition(&self) -> bool {
        !self.is_serving() && self.repair(false).is_none()
    }
}

/// Whether a service of either kind may be sent a PUT. Where this is too hopeful, Cattle gives 409.
pub fn accepts_updates(service: &impl Resource) -> bool {
    service.is_live() && !BUSY_STATES.contains(&service.life().0)
}

fn points_at(external: &External, member: &Member) -> bool {
    matches!(&external.external_ip_addresses[..], [address] if address.parse() == Ok(member.address))
}

/// Cattle compares names in any case.
fn lower_case(name: Cow<'_, str>) -> Cow<'_, str> {
    let has_capitals = name.bytes().any(|byte| byte.is_ascii_uppercase());
    if has_capitals { name.to_ascii_lowercase().into() } else { name }
}

/// Gives every member a name of its own among the external services of `stack`.
/// `is_adopted` says whether the balancer of one of our Services has been seen to use one.
pub fn assign<'a>(
    cluster_id: &str,
    members: &'a [Member],
    externals: &'a [Arc<External>],
    stack: &str,
    is_adopted: impl Fn(&External) -> bool,
) -> Vec<Target> {
    // Another cluster may have a node of the same name, and must never find its own repointed.
    let may_use = |found: &External, member| match &found.metadata.cluster_id {
        Some(id) => id == cluster_id || (points_at(found, member) && is_adopted(found)),
        None => points_at(found, member) || is_adopted(found),
    };
    let is_own = |found: &External, member: &Member| {
        described_node(found).map_or_else(|| points_at(found, member), |node| node == member.node)
    };
    let is_free = |found: &External| described_node(found).is_none() && found.hostname.is_empty();
    let in_stack = externals.iter().filter(|external| external.stack_id == stack);
    let held: HashMap<_, _> =
        in_stack.map(|it| (lower_case(it.name.as_str().into()), it)).collect();
    let mut claimed = HashSet::with_capacity(members.len());
    let mut claim = |member: &'a Member, name: Cow<'a, str>, only_own: bool| {
        let key = lower_case(name.clone());
        let existing = held.get(&key).copied();
        let fits = existing.map_or(!only_own, |found| {
            may_use(found, member) && (is_own(found, member) || (!only_own && is_free(found)))
        });
        (fits && claimed.insert(key)).then(|| {
            let name = existing.map_or_else(|| name.into_owned(), |found| found.name.clone());
            Target { member: member.clone(), name, existing: existing.cloned() }
        })
    };

    // Members that an external service already belongs to go first, so that a newcomer cannot take it.
    let names = |member: &'a Member| names::external_candidates(&member.node);
    let settle = |member| names(member).take(2).find_map(|name| claim(member, name, true));
    let settled = Vec::from_iter(members.iter().map(settle));
    let place = |(member, settled): (&'a Member, Option<Target>)| {
        settled.or_else(|| names(member).find_map(|name| claim(member, name, false)))
    };
    members.iter().zip(settled).filter_map(place).collect()
}
