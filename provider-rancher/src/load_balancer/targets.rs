//! Which external service stands for which node, and what each still needs.
//!
//! A node has one external service per stack, shared by its cluster's balancers there. So the choice must come
//! out the same for Services with different members: it rests on what Cattle holds, and an external
//! service that we create or repoint says in its description whose it is.

use std::borrow::Cow;
use std::collections::HashMap;

use super::desired::Member;
use super::names;
use super::round::Round;
use crate::api::wire::{External, Resource};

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
#[derive(Debug)]
pub struct Target<'a> {
    pub member: &'a Member,
    pub name: Cow<'a, str>,
    pub existing: Option<&'a External>,
    /// Whether a missing cluster ID is by itself a reason to write.
    marks_existing: bool,
}

/// The next write that a target needs.
#[derive(Clone, Copy, Debug)]
pub enum Repair<'a> {
    Create,
    Readdress(&'a External),
    Activate(&'a External),
    Mark(&'a External),
}

impl<'a> Target<'a> {
    /// `None` also while a transition must end first.
    pub fn repair(&self) -> Option<Repair<'a>> {
        let Some(external) = self.existing else { return Some(Repair::Create) };
        if !accepts_updates(external) {
            None
        } else if !points_at(external, self.member) {
            Some(Repair::Readdress(external))
        } else if external.state == "inactive" {
            Some(Repair::Activate(external))
        } else {
            let is_unmarked = external.metadata.cluster_id().is_none();
            (self.marks_existing && is_unmarked).then_some(Repair::Mark(external))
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

/// Whether a service of either kind may be sent a PUT. Where this is too hopeful, Cattle gives 409.
pub fn accepts_updates(service: &impl Resource) -> bool {
    let (state, _) = service.life();
    service.is_live()
        && !matches!(
            state,
            "requested"
                | "registering"
                | "updating-inactive"
                | "deactivating"
                | "restarting"
                | "upgraded"
                | "canceled-upgrade"
        )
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
/// `is_adopted` says whether the balancer of one of our Services has been seen to use one.
pub fn assign<'a>(
    round: &Round,
    members: &'a [Member],
    externals: &'a [External],
    stack: Option<&str>,
    is_adopted: impl Fn(&External) -> bool,
) -> Vec<Target<'a>> {
    // Another cluster may have a node of the same name, and must never find its own repointed.
    let may_use = |found: &External, member| match found.metadata.cluster_id() {
        Some(id) => id == round.cluster_id || (points_at(found, member) && is_adopted(found)),
        None => points_at(found, member) || is_adopted(found),
    };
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
        (fits(existing) && existing.is_none_or(|found| may_use(found, member))).then(|| {
            *place = Place::Claimed;
            Target { member, name, existing, marks_existing: round.marks_existing }
        })
    };

    // Members that an external service already belongs to go first, so that a newcomer cannot take it.
    let mut settled = |member: &'a Member| {
        let is_own = |found: &External| {
            described_node(found)
                .map_or_else(|| points_at(found, member), |node| node == member.node)
        };
        names::external_candidates(&member.node)
            .take(2)
            .find_map(|name| claim(member, name, &|found| found.is_some_and(is_own)))
    };
    let settled: Vec<_> = members.iter().map(&mut settled).collect();

    let newcomer = |(member, settled): (&'a Member, Option<Target<'a>>)| {
        let is_free = |found: &External| {
            described_node(found).map_or(found.hostname.is_empty(), |node| node == member.node)
        };
        settled.or_else(|| {
            names::external_candidates(&member.node)
                .find_map(|name| claim(member, name, &|found| found.is_none_or(is_free)))
        })
    };
    members.iter().zip(settled).filter_map(newcomer).collect()
}
