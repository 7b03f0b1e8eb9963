//! The difference between the addresses that a Service should have and those that it records.

use std::net::IpAddr;
use std::time::Duration;

use ccm_core::{
    AddressClaim, Error, Ingress, IngressPort, Keep, NewAddress, Notice, Outcome, Plan, Result,
    Service, Step, excerpt, first_few,
};

use super::annotations::{HANDLED_REQUEST, KUBE_VIP_ADDRESSES, VIP_HOST, announced};
use super::desired::{self, Choice, Desired, is_same};
use super::history::published;
use super::kept::{Record, Update};
use super::site::Site;
use crate::pool::family_of;
use crate::quote::quote;

/// Only a safety net: kube-vip's write wakes the Service at once.
const CHECK_IN: Duration = Duration::from_secs(10);
pub(super) const HANDED_OVER: Outcome = Outcome::Delegated { to: "kube-vip" };

pub(crate) enum Change {
    /// Names no address: one is drawn only as it is handed out, so that two plans cannot share it.
    Assign(AddressClaim),
    Release(Box<Update>),
}

pub(super) fn ensure(
    site: &Site<'_>,
    desired: &Desired,
    waits_for_kube_vip: bool,
) -> Result<Plan<Change>> {
    let (service, choices) = (site.service, &desired.choices);
    let (wanted, announced) = (desired.addresses(), announced(service)?);
    let served: Vec<IpAddr> = published(service).collect();
    let kept = served.iter().filter(|address| wanted.contains(address)).count();
    let loses_address = kept < service.ingress().len();

    let gain = |&Choice { address, ref drawn_from }: &Choice| {
        let family = family_of(&address);
        let step = match drawn_from {
            Some(pool) => Step::create(
                format!("address {family}"),
                format!("assign an {family} address from pool {}", quote(pool)),
            ),
            // kube-vip has been told, and the status is its to write.
            None if waits_for_kube_vip && served.is_empty() && announced.contains(&address) => {
                return None;
            }
            None if !served.contains(&address) => {
                Step::create(format!("address {address}"), format!("assign {address}"))
            }
            None if announced.contains(&address) => return None,
            None => {
                let description = format!("have kube-vip announce {address}");
                return Some(Step::update(format!("address {address}"), description));
            }
        };
        Some(step.disruptive(loses_address))
    };
    let unserved = announced.iter().filter(|address| !served.contains(address));
    let dropped = served.iter().chain(unserved).filter(|address| !wanted.contains(address));
    let drops = dropped.map(|address| release(&address.to_string(), served.contains(address)));
    let (update, notice) = keeping(site, &wanted);
    let steps: Vec<Step> =
        choices.iter().filter_map(gain).chain(drops).chain(update_step(&update)).collect();
    let notices = desired::notices(site, &wanted).into_iter().chain(notice);
    if steps.is_empty() && HANDLED_REQUEST.get(&service.metadata) == Some(&desired.request) {
        return Ok(
            Plan::settled(outcome(service, &wanted, waits_for_kube_vip)).with_notices(notices)
        );
    }

    let mut plan = Plan::new(Change::Assign(site.claim.clone()), steps).with_notices(notices);
    // kube-vip rewrites the status only while the Service has endpoints.
    if waits_for_kube_vip && choices.iter().all(|choice| choice.drawn_from.is_none()) {
        plan = plan.serving_at(ingress(service, &wanted));
    }
    let new: Vec<_> = choices.iter().filter(|choice| !served.contains(&choice.address)).collect();
    // An address in a second family joins the first, and so moves nothing.
    Ok(if new.is_empty() || (kept > 0 && !loses_address) {
        plan
    } else if !desired.shows_a_node && new.iter().all(|choice| choice.drawn_from.is_some()) {
        plan.with_new_address(NewAddress::Missing)
    } else {
        plan.with_new_address(NewAddress::Requested)
    })
}

/// What the record of kept addresses needs, for a Service that has `addresses`.
pub(super) fn keeping(site: &Site<'_>, addresses: &[IpAddr]) -> (Update, Option<Notice>) {
    let key = site.claim.name().map(|name| format!("{}/{name}", site.service.metadata.namespace));
    let named = key.and_then(|key| site.kept.by_key.get(&key));
    let present = addresses
        .iter()
        .find_map(|address| site.kept.at(*address))
        .or(named.filter(|_| addresses.is_empty()));
    let (mark, notice) =
        site.claim.mark(present.map(|it| &it.mark), false, named.is_some() && named != present);
    if present.is_some_and(|record| !site.claim.is_within_reach(&record.mark)) {
        return (Update::default(), notice);
    }
    // A Service with one family leaves the record's other address as it is.
    let is_other = |it: &&IpAddr| addresses.iter().all(|own| family_of(own) != family_of(it));
    let mut all: Vec<_> = present
        .iter()
        .flat_map(|it| &it.addresses)
        .filter(is_other)
        .chain(addresses)
        .copied()
        .collect();
    all.sort();
    let put = mark
        .filter(|mark| mark.keep != Keep::No && !all.is_empty())
        .map(|mark| Record { addresses: all, mark });
    let update = if put.as_ref() == present {
        Update::default()
    } else {
        Update { remove: present.cloned(), put }
    };
    (update, notice)
}

fn update_step(update: &Update) -> Option<Step> {
    let Record { mark, .. } = update.put.as_ref().or(update.remove.as_ref())?;
    let resource = format!("kept address {}", mark.key());
    Some(match (&update.remove, &update.put) {
        (Some(old), None) => Step::delete(
            resource,
            format!("stop keeping {} as {}", first_few(&old.addresses), mark.key()),
        ),
        _ => Step::update(resource, format!("keep the address as {}", mark.key())),
    })
}

/// A deleted Service takes its record with it; one that changed its type has to give it back.
pub(super) fn delete(site: &Site<'_>) -> Result<Plan<Change>> {
    let (meta, given) = (&site.service.metadata, site.index.given(site.service));
    let (mut update, _) = keeping(site, &given);
    if update.put.as_ref().is_some_and(|record| !site.claim.is_within_reach(&record.mark)) {
        return Err(Error::invalid("no cluster can write into another's ConfigMap").remedy(
            "ask for the address there with spec.loadBalancerIP, and release it here with cleanup",
        ));
    }
    // A Service that never got the address has no say in whether it is kept.
    if given.is_empty() && !site.claim.is_forced() {
        update = Update::default();
    }
    let addresses = KUBE_VIP_ADDRESSES.get(meta).filter(|_| !meta.is_terminating());
    let steps = Vec::from_iter(
        update_step(&update).into_iter().chain(addresses.map(|it| release(&excerpt(it), true))),
    );
    Ok(match steps.is_empty() {
        true => Plan::settled(Outcome::Removed),
        false => Plan::new(Change::Release(Box::new(update)), steps),
    })
}

fn release(address: &str, is_served: bool) -> Step {
    Step::delete(format!("address {address}"), format!("release {address}")).disruptive(is_served)
}

pub(super) fn outcome(
    service: &Service,
    addresses: &[IpAddr],
    waits_for_kube_vip: bool,
) -> Outcome {
    let is_announced =
        service.metadata.annotation(VIP_HOST).is_some() && has_status(service, addresses);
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
/// therefore stays as it is, or the two would overwrite each other for ever. A new one has the
/// ports, without which kube-vip withdraws the address.
fn ingress(service: &Service, addresses: &[IpAddr]) -> Vec<Ingress> {
    if has_status(service, addresses) {
        return service.ingress().to_vec();
    }
    let with_ports = |address| {
        let mut ingress = Ingress::ip(address);
        ingress
            .ports
            .extend(service.spec.ports.iter().map(|it| IngressPort::new(it.port, it.protocol)));
        ingress
    };
    addresses.iter().map(with_ports).collect()
}
