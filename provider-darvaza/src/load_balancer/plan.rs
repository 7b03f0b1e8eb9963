//! The difference between the addresses that a Service should have and those that it records.

use std::net::IpAddr;
use std::time::Duration;

use ccm_core::kube_vip::{self, Edit, HANDED_OVER, published};
use ccm_core::{
    AddressClaim, AddressMark, Assignment, Effect, Error, Fate, Ingress, Keep, Link, Notice,
    Outcome, Result, Service, Step, Write, first_few,
};

use super::annotations::{ASSIGNED, HANDLED_REQUEST, announced, join};
use super::desired::{Choice, Desired, is_same};
use super::history::{Assigned, take_back};
use super::kept::Record;
use super::observe::Observed;
use crate::pool::family_of;
use crate::quote::quote;

/// This is only a safety net, since kube-vip's write wakes the Service at once.
const CHECK_IN: Duration = Duration::from_secs(10);

pub(super) type Plan = ccm_core::Plan<Operation>;

pub(crate) enum Operation {
    /// Hands out the addresses, and writes them on the Service. One that is to come from a pool is
    /// drawn only then. `name` is the name that they have.
    Assign {
        desired: Desired,
        claim: AddressClaim,
        name: Option<String>,
    },
    /// Changes the records in one write, so that a renamed address is never without one.
    Keep {
        remove: Option<Record>,
        put: Option<Record>,
    },
    Annotate(Vec<Edit>),
}

pub(super) fn serve(
    service: &Service,
    claim: &AddressClaim,
    observed: &Observed,
    assignment: &Assignment,
    waits_for_kube_vip: bool,
) -> Result<Plan> {
    // To kube-vip, an unspecified address is the order to ask DHCP.
    if announced(service)?.iter().any(|address| address.is_unspecified()) {
        return Ok(Plan::new(HANDED_OVER));
    }
    let (wanted, mark) = (&observed.held, assignment.mark.as_ref());
    let is_ours = !wanted.is_empty() && mark.is_none_or(|mark| claim.owns(mark));
    let keeping = if is_ours { keep(observed, mark) } else { Ok(None) };
    let plan = match observed.desired.clone().transpose() {
        Ok(Some(desired)) => {
            let name = mark.map(|mark| mark.name.clone());
            let assigned = Assigned::text(service, wanted, name.clone());
            let is_recorded = observed.is_handed_out
                && HANDLED_REQUEST.get(&service.metadata) == Some(&desired.request)
                && ASSIGNED.get(&service.metadata) == Some(&assigned);
            // kube-vip rewrites the status only while the Service has endpoints. With no kube-vip, a
            // step that lacks only the status would be repeated in vain if that awaited its success.
            let is_own = observed.addresses.iter().any(|it| it.link == Link::Own);
            let is_due = (waits_for_kube_vip || is_recorded)
                && is_own
                && desired.choices.iter().all(|it| it.drawn_from.is_none());
            let (step, effect) =
                (step(service, &desired, waits_for_kube_vip), effect(service, &desired));
            let operation = Operation::Assign { desired, claim: claim.clone(), name };
            Plan::new(outcome(service, wanted, waits_for_kube_vip))
                .with_notices(observed.notices.clone())
                .serving_at(if is_due { ingress(service, wanted) } else { Vec::new() })
                .then(mark.filter(|_| !is_own).and_then(|mark| mark_first(observed, mark)))
                .then(match step {
                    Some(step) => Some(Write::new(effect, step, operation)),
                    None => (!is_recorded).then(|| Write::bookkeeping(operation)),
                })
        }
        // kube-vip may have copied the refused address into the status, and would do so again.
        refused => Plan::new(HANDED_OVER).refusing(refused.err()),
    };
    let (key, ports) = kube_vip::refused_ports(&observed.taken_ports);
    let note = (service.metadata.annotation(key) != ports.as_deref())
        .then(|| Write::bookkeeping(Operation::Annotate(vec![(key, ports)])));
    let plan = holding_own(plan, observed).refusing(keeping.as_ref().err().cloned());
    Ok(plan.then(keeping.ok().flatten()).then(note))
}

/// Services on one address may ask for different names, and the address must get only one record.
fn holding_own(plan: Plan, observed: &Observed) -> Plan {
    let own =
        observed.held.iter().filter(|_| observed.addresses.iter().any(|it| it.link == Link::Own));
    own.fold(plan, |plan, address| plan.holding(format!("address {address}")))
}

/// All that changes of a Service's addresses is one write, and so one step.
fn step(service: &Service, desired: &Desired, waits_for_kube_vip: bool) -> Option<Step> {
    let (wanted, announced) = (desired.addresses(), announced(service).unwrap_or_default());
    let served = Vec::from_iter(published(service));
    let gain = |Choice { address, drawn_from }: &Choice| {
        let (family, resource) = (family_of(address), format!("address {address}"));
        match drawn_from {
            Some(pool) => Some(Step::create(
                format!("address {family}"),
                format!("assign an {family} address from pool {}", quote(pool)),
            )),
            // kube-vip has been told, and the status is its to write.
            None if waits_for_kube_vip && served.is_empty() && announced.contains(address) => None,
            None if !served.contains(address) => {
                Some(Step::create(resource, format!("assign {address}")))
            }
            None if announced.contains(address) => None,
            None => Some(Step::update(resource, format!("have kube-vip announce {address}"))),
        }
    };
    let unserved = announced.iter().filter(|address| !served.contains(address));
    let dropped = served.iter().chain(unserved).filter(|address| !wanted.contains(address));
    let steps = desired.choices.iter().filter_map(gain).chain(dropped.map(|it| release(&[*it])));
    let step = steps.reduce(|mut all, next| {
        all.description += &format!(" and {}", next.description);
        all
    })?;
    Some(step.disruptive(staying(service, &wanted) < service.ingress().len()))
}

pub(super) fn effect(service: &Service, desired: &Desired) -> Effect {
    let is_new = |choice: &&Choice| published(service).all(|it| it != choice.address);
    let new = Vec::from_iter(desired.choices.iter().filter(is_new));
    let staying = staying(service, &desired.addresses());
    // An address in a second family joins the first, and so moves nothing.
    if new.is_empty() || (staying > 0 && staying == service.ingress().len()) {
        Effect::Other
    } else if !desired.has_foreign_status && new.iter().all(|it| it.drawn_from.is_some()) {
        Effect::Acquires
    } else {
        Effect::Moves
    }
}

/// How many of the addresses in the Service's status are among `wanted`.
fn staying(service: &Service, wanted: &[IpAddr]) -> usize {
    published(service).filter(|address| wanted.contains(address)).count()
}

/// The mark for a Service that arrives at a kept address can differ from the one that it would get
/// once it is there, so the mark is written before the address is given.
fn mark_first(observed: &Observed, mark: &AddressMark) -> Option<Write<Operation>> {
    let old = observed.record.as_ref().filter(|it| it.mark.key() == mark.key())?;
    let put = Some(Record { mark: mark.clone(), ..old.clone() });
    let is_due = mark.keep != Keep::No && old.mark.service != mark.service;
    is_due.then(|| Write::bookkeeping(Operation::Keep { remove: None, put }))
}

/// The write that makes the records agree with `mark`. It fails if a record cannot be added.
fn keep(observed: &Observed, mark: Option<&AddressMark>) -> Result<Option<Write<Operation>>> {
    let remove = observed.record.clone();
    let put = mark.filter(|mark| mark.keep != Keep::No).map(|mark| {
        let addresses = remove.as_ref().map(|it| it.addresses.clone()).unwrap_or_default();
        Record { addresses, mark: mark.clone() }.with(&observed.held)
    });
    let resource = |it: &Record| format!("kept address {}", it.mark.key());
    let step = match (&remove, &put, &observed.cannot_keep) {
        (None, Some(_), Some(error)) => return Err(error.clone()),
        (_, Some(new), _) if put != remove => {
            Step::update(resource(new), format!("keep the address as {}", new.mark.key()))
        }
        (Some(old), None, _) => Step::delete(
            resource(old),
            format!("stop keeping {} as {}", first_few(&old.addresses), old.mark.key()),
        ),
        _ => return Ok(None),
    };
    let effect = if put.is_none() { Effect::Releases } else { Effect::Other };
    Ok(Some(Write::new(effect, step, Operation::Keep { remove, put })))
}

/// A deleted Service takes its annotations with it; one that changed its type has to give them back.
pub(super) fn delete(
    service: Option<&Service>,
    claim: &AddressClaim,
    observed: &Observed,
    assignment: &Assignment,
) -> Result<Plan> {
    let keeping = match assignment.fates.first() {
        Some(Fate::Stays(Some(mark))) if !claim.owns(mark) => {
            let (address, key) = (observed.addresses.first().map_or("", |it| &it.ip), mark.key());
            let problem = "each darvaza cluster has its own records, and cannot write another's";
            return Err(Error::invalid(problem).remedy(format_args!(
                "run `hand-over {address} {key}` with the other cluster's context, and leave the \
                 address kept here for as long as a pool of this cluster has it"
            )));
        }
        Some(Fate::Stays(mark)) => keep(observed, mark.as_ref()),
        Some(Fate::Released) => keep(observed, None),
        _ => Ok(None),
    };
    // The address was never kept, and a Service that cannot be deleted would block its namespace.
    let warn =
        |error| Notice::warning("AddressNotKept", format!("The address is not kept: {error}"));
    let plan = Plan::new(Outcome::Removed).with_notices(keeping.as_ref().err().map(warn));
    let (edits, ours) =
        service.filter(|it| !it.metadata.is_terminating()).map(take_back).unwrap_or_default();
    let edit = (!edits.is_empty()).then_some(Operation::Annotate(edits)).map(|it| match ours[..] {
        [] => Write::bookkeeping(it),
        _ => Write::new(Effect::Releases, release(&ours).disruptive(true), it),
    });
    Ok(holding_own(plan, observed).then(keeping.ok().flatten()).then(edit))
}

fn release(addresses: &[IpAddr]) -> Step {
    Step::delete(format!("address {}", join(addresses)), format!("release {}", join(addresses)))
}

pub(super) fn outcome(
    service: &Service,
    addresses: &[IpAddr],
    waits_for_kube_vip: bool,
) -> Outcome {
    let is_announced =
        service.metadata.annotation(kube_vip::HOST).is_some() && has_status(service, addresses);
    match waits_for_kube_vip {
        false => Outcome::Ready(ingress(service, addresses)),
        true if is_announced || service.ingress().is_empty() => HANDED_OVER,
        true => Outcome::pending(
            CHECK_IN,
            format!("Waiting for kube-vip to announce {}", first_few(addresses)),
        ),
    }
}

fn has_status(service: &Service, addresses: &[IpAddr]) -> bool {
    service.ingress().len() == addresses.len()
        && is_same(addresses, &Vec::from_iter(published(service)))
}

/// kube-vip writes the status too, in the annotation's order. A status that has the right addresses
/// therefore stays as it is, or the two would overwrite each other for ever.
fn ingress(service: &Service, addresses: &[IpAddr]) -> Vec<Ingress> {
    match has_status(service, addresses) {
        true => service.ingress().to_vec(),
        false => kube_vip::ingress(service, addresses.iter().copied()),
    }
}
