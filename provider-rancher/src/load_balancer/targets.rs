//! Which external service stands for which node, and what each still needs.
//!
//! A node has one external service per stack, shared by every balancer there. So the choice must come
//! out the same for Services with different members: it rests on what Cattle holds, and an external
//! service that we create or repoint says in its description whose it is.

use std::borrow::Cow;
use std::collections::HashMap;

use super::desired::Member;
use super::names;
use crate::api::wire::{External, Resource};

const MARK: &str = "Kubernetes node ";

/// The description that marks an external service as this node's.
pub fn mark(node: &str) -> String {
    format!("{MARK}{node}")
}

/// The node that an external service is marked for. The Go provider marks none.
pub fn marked_node(external: &External) -> Option<&str> {
    external.description.strip_prefix(MARK)
}

/// A member and its external service.
#[derive(Debug)]
pub struct Target<'a> {
    pub member: &'a Member,
    pub name: Cow<'a, str>,
    pub existing: Option<&'a External>,
}

/// The next write that a target needs.
#[derive(Clone, Copy, Debug)]
pub enum Repair<'a> {
    Create,
    Readdress(&'a External),
    Activate(&'a External),
}

impl<'a> Target<'a> {
    /// `None` also while a transition must end first.
    pub fn repair(&self) -> Option<Repair<'a>> {
        let Some(external) = self.existing else { return Some(Repair::Create) };
        if !accepts_updates(external) {
            None
        } else if !points_at(external, self.member) {
            Some(Repair::Readdress(external))
        } else {
            (external.state == "inactive").then_some(Repair::Activate(external))
        }
    }

    /// The id that links and rules may name.
    pub fn id(&self) -> Option<&'a str> {
        self.existing.filter(|external| external.is_live()).map(|external| external.id.as_str())
    }

    pub fn is_serving(&self) -> bool {
        self.existing
            .is_some_and(|external| external.state == "active" && points_at(external, self.member))
    }
}

/// Whether a service of either kind may be sent a PUT. Where this is too hopeful, Cattle answers 409.
pub fn accepts_updates(service: &impl Resource) -> bool {
    let (state, _) = service.life();
    service.is_live()
        && !matches!(state, "requested" | "registering" | "updating-inactive" | "deactivating")
}

fn points_at(external: &External, member: &Member) -> bool {
    matches!(&external.external_ip_addresses[..], [address] if address.parse() == Ok(member.address))
}

/// What stands under a name. Cattle compares names in any case.
enum Place<'a> {
    Empty,
    Held(&'a External),
    Claimed,
}

fn lower_case(name: Cow<'_, str>) -> Cow<'_, str> {
    let has_capitals = name.bytes().any(|byte| byte.is_ascii_uppercase());
    if has_capitals { name.to_ascii_lowercase().into() } else { name }
}

/// Gives every member a name of its own among the external services of `stack`, which may not exist yet.
pub fn assign<'a>(
    members: &'a [Member],
    externals: &'a [External],
    stack: Option<&str>,
) -> Vec<Target<'a>> {
    let in_stack = externals.iter().filter(|external| Some(external.stack_id.as_str()) == stack);
    let mut places = HashMap::with_capacity(externals.len().max(members.len()));
    places
        .extend(in_stack.map(|found| (lower_case(found.name.as_str().into()), Place::Held(found))));
    let mut claim = |member, name: Cow<'a, str>, fits: &dyn Fn(Option<&External>) -> bool| {
        let place = places.entry(lower_case(name.clone())).or_insert(Place::Empty);
        let existing = match *place {
            Place::Claimed => return None,
            Place::Empty => None,
            Place::Held(found) => Some(found),
        };
        fits(existing).then(|| {
            *place = Place::Claimed;
            Target { member, name, existing }
        })
    };

    // Members that an external service already belongs to go first, so that a newcomer cannot take it.
    let mut settled = |member: &'a Member| {
        let is_own = |found: &External| {
            marked_node(found).map_or_else(|| points_at(found, member), |node| node == member.node)
        };
        names::external_candidates(&member.node)
            .take(2)
            .find_map(|name| claim(member, name, &|found| found.is_some_and(is_own)))
    };
    let settled: Vec<_> = members.iter().map(&mut settled).collect();

    let newcomer = |(member, settled): (&'a Member, Option<Target<'a>>)| {
        let is_free = |found: &External| {
            marked_node(found).map_or(found.hostname.is_empty(), |node| node == member.node)
        };
        settled.or_else(|| {
            names::external_candidates(&member.node)
                .find_map(|name| claim(member, name, &|found| found.is_none_or(is_free)))
        })
    };
    members.iter().zip(settled).filter_map(newcomer).collect()
}
