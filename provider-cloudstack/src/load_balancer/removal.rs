//! The plan for a Service that needs no load balancer any more. Pure, and it reads no setting that
//! can be invalid.

use ccm_core::{Notice, Request};

use super::access;
use super::desired::PublicPort;
use super::firewall;
use super::marks::{self, Owner};
use super::names::BaseName;
use super::naming::{self, Naming};
use super::notices;
use super::observe::Frontend;
use super::operation::{Operation, Phases, Sequence};
use super::ownership::Ownership;
use crate::api::{AclItem, Address, Rule, Tag};

/// What the key may do with tags, and what the server does with them.
#[derive(Clone, Copy)]
pub struct Tagging {
    pub is_allowed: bool,
    /// A newer server drops them itself. There they stay to the last, so that a release which fails
    /// or is cut short still finds its address.
    pub outlives_release: bool,
}

pub fn plan(
    request: &Request<'_>,
    frontends: &[(Frontend, Ownership)],
    acl_items: &[AclItem],
    naming: Naming<'_>,
    tagging: Tagging,
) -> (Phases, Vec<Notice>) {
    let base = BaseName::of(request.service);
    // Only a rule shows which tier's ACL list to look in, so the items go before the rules.
    let mut first = access::obsolete_acl_items(acl_items, &base, &Default::default());
    let (mut rules, mut last, mut told) = (Vec::new(), Vec::new(), Vec::new());
    for (frontend, ownership) in frontends {
        let (address, mut tags) = (&frontend.address, marks::tags_on(&frontend.address));
        let mut own: Vec<_> = frontend.rules.iter().map(|rule| retire(frontend, rule)).collect();
        told.extend(frontend.rules.iter().filter_map(|rule| {
            let is_for_rule = |item: &&AclItem| {
                item.reason.is_empty() && access::allows(item, PublicPort::of(rule))
            };
            acl_items.iter().find(is_for_rule).map(notices::acl_item_kept)
        }));
        let has_own_tag = Owner::of(address).is_some_and(|owner| owner.base == base.as_str());
        let is_on_it = !frontend.rules.is_empty() || has_own_tag;
        let present = naming::mark_on(address, request.address);
        // A Service that only asked for a named address, and was refused, has no say in its mark.
        let (mark, refusal) = match present.clone().filter(|_| !is_on_it) {
            Some(present) => (Some(request.address.mark_if_unused(present)), None),
            None => naming.mark_for(address, *ownership),
        };
        let staying = mark.filter(|mark| request.address.outlives(mark));
        if let Some(mark) = staying
            .as_ref()
            .filter(|&mark| is_on_it || present.as_ref().is_some_and(|present| present != mark))
        {
            told.extend(refusal);
            first.extend(tagging.is_allowed.then(|| naming::retag(address, mark)));
        }
        match ownership {
            _ if staying.is_some() => {
                own.extend(
                    firewall::left_by_deleted_rules(request.service, frontend)
                        .into_iter()
                        .filter(|_| has_own_tag),
                );
                last.push(Vec::from_iter(
                    untag(address, tags).filter(|_| has_own_tag && tagging.is_allowed),
                ));
            }
            Ownership::Ours | Ownership::Shared => {
                own.extend(firewall::left_by_deleted_rules(request.service, frontend));
                let is_shared =
                    tagging.is_allowed && frontend.neighbours.iter().any(|it| it.is_service);
                // With the tags, a retry finds the address although its rules are gone.
                if *ownership == Ownership::Ours
                    && tagging.is_allowed
                    && (is_shared || !frontend.rules.is_empty())
                {
                    let owner = Owner { is_shared, ..Owner::new(&base, request.cluster_id) };
                    first.push(Operation::retag(address, owner));
                    tags = owner.tags(address);
                }
                match other_use(frontend, &own) {
                    None => last.push(release(address, tags, tagging)),
                    Some(_) if is_shared => {}
                    Some(what) => told.push(notices::address_in_use(&address.ip, &what)),
                }
            }
            // It may have gone back to the pool, and on to someone else.
            Ownership::Advertised if !frontend.neighbours.is_empty() => {}
            Ownership::Advertised | Ownership::Recovered | Ownership::Unproven => {
                told.push(notices::address_left(&address.ip))
            }
            Ownership::Borrowed => {
                last.push(Vec::from_iter(
                    untag(address, tags).filter(|_| has_own_tag && tagging.is_allowed),
                ));
            }
        }
        rules.extend(own);
    }
    (Phases::default().then(first).then(rules).then(last), told)
}

/// Releases an address that will have these tags by then.
pub fn release(address: &Address, tags: Vec<Tag>, tagging: Tagging) -> Sequence {
    let untag = untag(address, tags).filter(|_| tagging.is_allowed && tagging.outlives_release);
    let is_disruptive = address.is_usable();
    let release = address.allocation().map(|address| Operation::Release { address, is_disruptive });
    untag.into_iter().chain(release).collect()
}

fn untag(address: &Address, tags: Vec<Tag>) -> Option<Operation> {
    address.allocation().filter(|_| !tags.is_empty()).map(|it| Operation::Untag(it, tags))
}

/// What would still be on the address after `sequences`.
fn other_use(frontend: &Frontend, sequences: &[Sequence]) -> Option<String> {
    let is_closed = |id: &str| {
        sequences
            .iter()
            .flatten()
            .any(|it| matches!(it, Operation::CloseFirewall { id: closed, .. } if closed == id))
    };
    let open = frontend.firewall.iter().find(|rule| !is_closed(&rule.id));
    let neighbour = frontend.neighbours.first().map(|neighbour| neighbour.what.clone());
    neighbour.or(open.map(|rule| format!("firewall rule {}", rule.id)))
}

/// The firewall rule goes first: until the rule behind it is gone, that shows whose it is.
pub fn retire(frontend: &Frontend, rule: &Rule) -> Sequence {
    firewall::close_all(frontend, PublicPort::of(rule)).chain([delete(rule)]).collect()
}

pub fn delete(rule: &Rule) -> Operation {
    Operation::DeleteRule { id: rule.id.clone(), name: rule.name.clone() }
}
