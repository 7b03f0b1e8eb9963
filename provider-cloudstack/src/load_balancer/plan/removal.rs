//! The plan for a load balancer that is to go. It reads no setting that can be invalid.

use ccm_core::config::Annotation;
use ccm_core::{Assignment, Effect, Fate, Keep, Link, Outcome, Plan, Request, Step};

use super::{access, firewall, notices};
use crate::api::{AclItem, Address, Tag};
use crate::load_balancer::annotations::{ACQUIRED, ACQUIRING_SINCE, APPLIED};
use crate::load_balancer::desired::PublicPort;
use crate::load_balancer::marks::{BaseName, Owner, address_name, owner};
use crate::load_balancer::observe::{Frontend, Held, Ownership, Remains, Tagging};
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
    let mut first = access::obsolete_acl_items(&remains.acl_items, &base, &[]);
    let (mut rules, mut last, mut told) = (Vec::new(), Vec::new(), Vec::new());
    for (Held { frontend, ownership, link }, fate) in remains.held.iter().zip(&assignment.fates) {
        let (address, mut own_tags) = (&frontend.address, owner::tags_on(&frontend.address));
        plan = plan.holding(format!("address {}", address.ip));
        let mut own: Vec<_> =
            frontend.rules.iter().map(|it| firewall::retire(frontend, it)).collect();
        let replaced = service.filter(|_| *fate != Fate::Foreign).map(PublicPort::being_replaced);
        own.extend(firewall::close_bare(frontend, replaced.unwrap_or_default()));
        told.extend(frontend.rules.iter().filter_map(|rule| {
            let is_for_rule =
                |it: &&AclItem| it.reason.is_empty() && access::allows(it, PublicPort::of(rule));
            remains.acl_items.iter().find(is_for_rule).map(notices::acl_item_kept)
        }));
        let has_own_tag = Owner::of(address).is_some_and(|owner| owner.base == base.as_str());
        let untag = tags::remove(address, &own_tags).filter(|_| has_own_tag && tagging.is_allowed);
        let untag = Vec::from_iter(untag);
        let bare_ports = match service {
            Some(service) => firewall::left_by_deleted_rules(service, frontend),
            None if request.address.is_forced() && *fate == Fate::Released => {
                firewall::close_bare(frontend, firewall::open_ports(frontend))
            }
            None => Vec::new(),
        };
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
                // A listing may have omitted a firewall rule while the rule behind it was deleted.
                let was_served = matches!(link, Link::Own | Link::Remembered);
                own.extend(bare_ports.into_iter().filter(|_| was_served));
                last.push(untag);
            }
            (_, Ownership::Ours | Ownership::Shared) => {
                own.extend(bare_ports);
                let is_shared = tagging.is_allowed && frontend.is_shared;
                // With the tags, a retry finds the address although its rules are gone.
                let needs_tags = is_shared || (tagging.is_allowed && !frontend.rules.is_empty());
                if *ownership == Ownership::Ours && needs_tags {
                    let owner = Owner { is_shared, ..Owner::new(&base, request.cluster_id) };
                    first.push(tags::set_owner(address, owner));
                    own_tags = owner.tags(address);
                }
                match other_use(frontend, &own) {
                    None if *fate == Fate::Released => last.push(commands::in_turn(
                        base.as_str(),
                        release(&base, address, &own_tags, tagging),
                    )),
                    Some(what) if !is_shared => {
                        told.push(notices::address_in_use(&address.ip, &what))
                    }
                    _ => {}
                }
            }
            // It may have gone back to the pool, and on to someone else.
            (_, Ownership::Advertised) if !frontend.neighbours.is_empty() => {}
            // The tag must not outlive the rules, which say that the address is to stay.
            (_, Ownership::Borrowed) => first.push(untag),
            _ => told.push(notices::address_left(&address.ip)),
        }
        rules.extend(own.into_iter().map(|it| commands::in_turn(base.as_str(), it)));
    }
    let delete = |it| vec![commands::delete_internal(Effect::Releases, it)];
    last.extend(remains.internals.iter().map(delete));
    // Should the Service become a load balancer again, none of these would be true.
    let staying = service.map(|it| &it.metadata).filter(|it| !it.is_terminating());
    let is_set = |key: &&Annotation| staying.is_some_and(|meta| key.get(meta).is_some());
    let stale = [ACQUIRING_SINCE, ACQUIRED, APPLIED];
    let edits = Vec::from_iter(stale.iter().filter(is_set).map(|key| (key.name(), None)));
    let annotate = (!edits.is_empty()).then(|| Write::bookkeeping(Operation::Annotate(edits)));
    plan.then_each(first).then_each(rules).then_each(last).then(annotate).with_notices(told)
}

/// Releases an address that will have `own_tags` by then. They stay to the last, so that a release
/// which fails or is cut short still finds its address.
pub fn release(base: &BaseName, address: &Address, own_tags: &[Tag], tagging: Tagging) -> Sequence {
    let (untag, ip) =
        (tags::remove(address, own_tags).filter(|_| tagging.outlives_release), &address.ip);
    let step = Step::delete(format!("public address {ip}"), format!("release address {ip}"));
    let release = address.allocation().map(|allocation| {
        Operation::Release(base.clone(), allocation)
            .shown_as(Effect::Releases, step.disruptive(address.is_usable()))
    });
    release.into_iter().chain(untag.map(Write::finishing)).collect()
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
