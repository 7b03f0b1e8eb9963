//! The plan for a load balancer that is to go. It reads no setting that can be invalid.

use ccm_core::{Assignment, Effect, Fate, Keep, Link, Outcome, Plan, Request, Step};

use super::{access, firewall, notices};
use crate::api::{AclItem, Address, Tag};
use crate::load_balancer::annotations::{ACQUIRED, ACQUIRING_SINCE, APPLIED};
use crate::load_balancer::desired::PublicPort;
use crate::load_balancer::marks::{BaseName, Owner, address_name, owner};
use crate::load_balancer::observe::{Acquired, Frontend, Held, Ownership, Remains, Tagging};
use crate::load_balancer::write::{Operation, Sequence, Write, commands, tags};

pub fn plan(
    request: &Request<'_>,
    remains: &Remains,
    assignment: &Assignment,
    tagging: Tagging,
) -> Plan<Operation> {
    let (base, service) = (BaseName::of_goal(request.goal), request.goal.service());
    let mut plan = Plan::new(Outcome::Removed);
    // Only a rule shows which tier's ACL list to look in, so the items go before the rules.
    let mut first = access::obsolete_acl_items(&remains.acl_items, &base, &Default::default());
    let (mut rules, mut last, mut told) = (Vec::new(), Vec::new(), Vec::new());
    for (Held { frontend, ownership, link }, fate) in remains.held.iter().zip(&assignment.fates) {
        let (address, mut own_tags) = (&frontend.address, owner::tags_on(&frontend.address));
        plan = plan.holding(format!("address {}", address.ip));
        let mut own: Vec<_> =
            frontend.rules.iter().map(|it| firewall::retire(frontend, it)).collect();
        let replaced = service.filter(|_| *fate != Fate::Foreign).map(PublicPort::being_replaced);
        own.extend(firewall::close_bare(frontend, replaced.unwrap_or_default()));
        if *ownership == Ownership::Ours && !own.is_empty() {
            first.push(Vec::from_iter(remember(&base, address, true)));
        }
        told.extend(frontend.rules.iter().filter_map(|rule| {
            let is_for_rule =
                |it: &&AclItem| it.reason.is_empty() && access::allows(it, PublicPort::of(rule));
            remains.acl_items.iter().find(is_for_rule).map(notices::acl_item_kept)
        }));
        let has_own_tag = Owner::of(address).is_some_and(|owner| owner.base == base.as_str());
        let untag = Vec::from_iter(
            tags::remove(address, &own_tags).filter(|_| has_own_tag && tagging.is_allowed),
        );
        let bare_ports =
            service.map(|it| firewall::left_by_deleted_rules(it, frontend)).unwrap_or_default();
        // An address that stays only for its neighbours is treated like one with no name.
        let is_for_neighbours =
            !frontend.neighbours.is_empty() && request.address.sharers().is_empty();
        match (fate, ownership) {
            (Fate::Foreign, _) => {}
            (Fate::Stays(Some(mark)), _) if mark.keep != Keep::No || !is_for_neighbours => {
                let is_new = address_name::mark_on(address, request.address).as_ref() != Some(mark);
                if tagging.is_allowed && (is_new || *link == Link::Own) {
                    first.push(tags::set_name(address, mark));
                } else if is_new {
                    told.push(notices::untaggable(&address.ip, service));
                }
                own.extend(bare_ports.into_iter().filter(|_| has_own_tag));
                last.push(untag);
            }
            (_, Ownership::Ours | Ownership::Shared) => {
                own.extend(bare_ports);
                let is_shared = tagging.is_allowed && frontend.is_shared;
                // With the tags, a retry finds the address although its rules are gone.
                if *ownership == Ownership::Ours
                    && tagging.is_allowed
                    && (is_shared || !frontend.rules.is_empty())
                {
                    let owner = Owner { is_shared, ..Owner::new(&base, request.cluster_id) };
                    first.push(tags::set_owner(address, owner));
                    own_tags = owner.tags(address);
                }
                match other_use(frontend, &own) {
                    None if *fate == Fate::Released => {
                        last.push(release(&base, address, &own_tags, tagging))
                    }
                    Some(what) if !is_shared => {
                        told.push(notices::address_in_use(&address.ip, &what))
                    }
                    _ => {}
                }
            }
            // It may have gone back to the pool, and on to someone else.
            (_, Ownership::Advertised) if !frontend.neighbours.is_empty() => {}
            (_, Ownership::Borrowed) => last.push(untag),
            _ => told.push(notices::address_left(&address.ip)),
        }
        rules.extend(own);
    }
    last.extend(
        remains.internals.iter().map(|it| vec![commands::delete_internal(Effect::Releases, it)]),
    );
    // Should the Service become a load balancer again, none of these would be true.
    let mut stale = vec![ACQUIRING_SINCE, ACQUIRED, APPLIED];
    stale.retain(|key| {
        service.is_some_and(|it| !it.metadata.is_terminating() && key.get(&it.metadata).is_some())
    });
    let edits = Vec::from_iter(stale.iter().map(|key| (key.name(), None)));
    let annotate = (!edits.is_empty()).then(|| Write::bookkeeping(Operation::Annotate(edits)));
    plan.then_each(first).then_each(rules).then_each(last).then(annotate).with_notices(told)
}

/// Records that the address is the Service's, which may be all that shows it once its rules are gone.
pub fn remember(base: &BaseName, address: &Address, is_proven: bool) -> Option<Write> {
    let allocation = address.allocation()?;
    let acquired = Acquired { is_proven, ..Acquired::new(&allocation.id, Some(&allocation.time)) };
    Some(Write::bookkeeping(Operation::Remember(base.clone(), acquired)))
}

/// Releases an address that will have `own_tags` by then.
pub fn release(base: &BaseName, address: &Address, own_tags: &[Tag], tagging: Tagging) -> Sequence {
    let (untag, ip) =
        (tags::remove(address, own_tags).filter(|_| tagging.outlives_release), &address.ip);
    let step = Step::delete(format!("public address {ip}"), format!("release address {ip}"));
    let release = address.allocation().map(|allocation| {
        Operation::Release(base.clone(), allocation)
            .shown_as(Effect::Releases, step.disruptive(address.is_usable()))
    });
    untag.into_iter().chain(release).collect()
}

/// What would still be on the address after `sequences`.
fn other_use(frontend: &Frontend, sequences: &[Sequence]) -> Option<String> {
    let closed = || {
        sequences.iter().flatten().filter_map(|it| it.operation.subject_of("deleteFirewallRule"))
    };
    let open = frontend.firewall.iter().find(|rule| closed().all(|id| id != rule.id));
    let neighbour = frontend.neighbours.first().map(|neighbour| neighbour.name.clone());
    neighbour.or(open.map(|rule| format!("firewall rule {}", rule.id)))
}
