//! The plan for a public load balancer: first its address, and then all of its ports side by side.

use ccm_core::{Assignment, Desired, Effect, Notice, Outcome, Plan, Request, Result, Step};

use super::port::Ports;
use super::{access, firewall, notices};
use crate::load_balancer::annotations::{ACQUIRING_SINCE, APPLIED};
use crate::load_balancer::desired::PublicPort;
use crate::load_balancer::marks::{BaseName, Owner, address_name};
use crate::load_balancer::observe::{Held, Ownership, Public, on_another_network};
use crate::load_balancer::write::{AddressRef, Operation, Sequence, Write, tags};

pub fn plan(
    request: &Request<'_>,
    desired: &Desired,
    observed: &Public,
    assignment: &Assignment,
    may_tag: bool,
) -> Result<Plan<Operation>> {
    let (Public { settings, network, target, .. }, service) = (observed, &*desired.service);
    let (base, frontend) = (&BaseName::of(service), &target.frontend);
    let (ip, is_held) = (frontend.address.ip.as_str(), frontend.address.is_usable());
    if frontend.address.is_outside(network) || frontend.network().is_some_and(|id| id != network.id)
    {
        return Err(on_another_network(ip));
    }
    let owns_address = target.ownership == Ownership::Ours;
    let (address, new_port) = match is_held {
        true => (AddressRef::of(&frontend.address), arrival(desired, observed)),
        false => (AddressRef::acquired_for(base), Effect::Opens),
    };
    let ports =
        Ports { request, desired, base, observed, frontend, address, owns_address, new_port };
    let (mut sequences, refusals) = ports.plan(&assignment.taken_ports);
    // Every port is refused, so the Service needs no address.
    if frontend.rules.is_empty() && sequences.is_empty() {
        return Ok(Plan::new(Outcome::Ready(Vec::new())).refusing(refusals));
    }
    let deleted = sequences.iter().flatten();
    let deleted =
        Vec::from_iter(deleted.filter_map(|it| it.operation.subject_of("deleteLoadBalancerRule")));
    let may_be_ruleless = deleted.len() >= frontend.rules.len();
    let wanted = Vec::from_iter(settings.public_ports());
    let is_wanted = |port: &PublicPort| wanted.contains(port);
    let replaced = frontend.rules.iter().filter(|rule| deleted.iter().any(|id| *id == rule.id));
    let replaced = Vec::from_iter(replaced.map(PublicPort::of).filter(is_wanted));
    let abandoned = PublicPort::being_replaced(service).into_iter().filter(|it| !is_wanted(it));
    sequences.extend(firewall::close_bare(frontend, abandoned));
    for stray in &observed.strays {
        sequences.extend(stray.rules.iter().map(|rule| firewall::retire(stray, rule)));
    }
    sequences.extend(access::obsolete_acl_items(&observed.acl_items, base, &wanted));

    // Once one port of such an address is open, the server would refuse the rules of the others.
    let opens_last = network.needs_rules_first() && frontend.firewall.is_empty();
    let openings = Vec::from_iter(sequences.iter_mut().filter(|_| opens_last).map(take_opening));

    let ingress = settings.ingress(ip, ports.is_proxied());
    let during = settings.extras.applied(true, &replaced);
    let after = settings.extras.applied(false, &[]);
    let is_recorded = APPLIED.get(&service.metadata) == during.as_deref();
    let is_tidy = during == after && ACQUIRING_SINCE.get(&service.metadata).is_none();
    let record = Operation::Annotate(vec![(APPLIED.name(), during)]);
    let tidy = Operation::Annotate(vec![(ACQUIRING_SINCE.name(), None), (APPLIED.name(), after)]);
    let mut plan = Plan::new(Outcome::Ready(vec![ingress.clone()]))
        .serving_at(Vec::from_iter(ports.are_served().then(|| ingress.clone())))
        .with_notices(notices(&ports, assignment, may_tag))
        .refusing(refusals)
        .then((!is_recorded).then(|| Write::bookkeeping(record)));
    if !ip.is_empty() {
        plan = plan.holding(format!("address {ip}"));
    }
    if !is_held {
        let last = [tidy, Operation::Publish(base.clone(), ingress)].map(Write::bookkeeping);
        return Ok(acquire(plan, &ports, assignment, may_tag)
            .then_each(sequences)
            .then_each(openings)
            .then(last));
    }
    // An address that has no rule for a moment needs the owner's tags, or it could not be found
    // again after a crash.
    let is_claimed = owns_address || target.ownership.is_likely();
    let owner = Owner { is_proven: owns_address, ..Owner::new(base, request.cluster_id) };
    let is_due = is_claimed && (may_be_ruleless || request.marks_existing);
    let owner = is_due.then(|| tags::set_owner(&frontend.address, owner));
    let name = assignment.mark.as_ref().map(|mark| tags::set_name(&frontend.address, mark));
    Ok(plan
        .then_each([owner, name].into_iter().flatten().filter(|_| may_tag))
        .then_each(sequences)
        .then_each(openings)
        .then((!is_tidy).then(|| Write::bookkeeping(tidy))))
}

/// Takes off a sequence its first new firewall rule, and all that follows that.
fn take_opening(sequence: &mut Sequence) -> Sequence {
    let opens = |write: &Write| write.operation.subject_of("createFirewallRule").is_some();
    sequence.split_off(sequence.iter().position(opens).unwrap_or(sequence.len()))
}

/// The effect of the first write that serves the Service on its target.
fn arrival(desired: &Desired, Public { target, former_ip, settings, .. }: &Public) -> Effect {
    let Held { frontend, ownership, .. } = target;
    let is_own = !frontend.rules.is_empty() || *ownership == Ownership::Ours || former_ip.is_none();
    if (is_own && frontend.address.is_usable()) || former_ip.as_ref() == Some(&frontend.address.ip)
    {
        Effect::Opens
    } else if settings.requested.is_some() && desired.service.ingress().is_empty() {
        Effect::Moves
    } else {
        // Even a request moves no Service whose rules are there, so this rests on their absence too.
        Effect::Acquires
    }
}

/// The server locks the account while it records the address, which is then tagged while its job runs.
fn acquire(
    plan: Plan<Operation>,
    &Ports { request, desired, base, observed, owns_address, .. }: &Ports<'_>,
    assignment: &Assignment,
    may_tag: bool,
) -> Plan<Operation> {
    let Held { frontend, link, .. } = &observed.target;
    let (resource, description) = match frontend.address.ip.as_str() {
        "" => ("public address".into(), "acquire a public address".into()),
        ip => (format!("public address {ip}"), format!("acquire public address {ip}")),
    };
    let (address, network) = (Box::new(frontend.address.clone()), observed.network.clone());
    let acquire = Operation::Acquire(base.clone(), address, *link, network)
        .shown_as(arrival(desired, observed), Step::create(&resource, description))
        .locking("account");
    let cluster = owns_address.then(|| request.cluster_id.to_owned());
    let mark = assignment.mark.clone().filter(|_| may_tag);
    let step = match (may_tag && owns_address, mark.as_ref().map(|mark| mark.describe())) {
        (true, Some(name)) => Some(format!("its owner and the name {name}")),
        (true, None) => Some("its owner".to_owned()),
        (false, name) => name.map(|name| format!("the name {name}")),
    };
    let step = step.map(|tags| Step::update(resource, format!("tag the new address with {tags}")));
    let claim = Operation::Claim { base: base.clone(), cluster, mark };
    let claim = Write { step, ..Write::bookkeeping(claim) };
    let job = Write::bookkeeping(Operation::AwaitAcquisition);
    plan.then([acquire]).then_each([job, claim].map(|write| vec![write.finishing()]))
}

fn notices(ports: &Ports<'_>, assignment: &Assignment, may_tag: bool) -> Vec<Notice> {
    let (Public { settings, network, strays, target, may_edit_acl, .. }, frontend) =
        (ports.observed, ports.frontend);
    let mut told = settings.notices.clone();
    told.extend(strays.iter().map(|stray| notices::address_left(&stray.address.ip)));
    let lacks_item = settings.public_ports().any(|port| ports.missing_acl_item(port).is_some());
    let read_only = network.acl.as_deref().filter(|_| lacks_item && !may_edit_acl);
    told.extend(read_only.map(notices::acl_read_only));
    let ip = frontend.address.ip.as_str();
    if !frontend.address.is_usable() {
        return told;
    }

    let mark = address_name::mark_on(&frontend.address, ports.request.address);
    if !may_tag && assignment.mark != mark {
        told.push(notices::untaggable(ip, Some(&ports.desired.service)));
    }
    let by_hand = frontend.rules.iter().filter(|rule| settings.extras.is_set_by_hand(rule));
    told.extend(by_hand.map(|rule| notices::tls_set_by_hand(rule.public_port)));
    let other = settings.requested.as_ref().filter(|requested| *requested != ip);
    told.extend(other.map(|requested| notices::request_ignored(ip, requested)));
    told.extend(target.ownership.is_likely().then(|| notices::unproven(ip, ports.base)));
    if let Ok(filters) = ports.filters() {
        for port in settings.public_ports() {
            let wider = firewall::wider_range(frontend, port, &filters.firewall);
            told.extend(wider.map(|rule| notices::bypassed(rule, port.number)));
        }
    }
    told
}
