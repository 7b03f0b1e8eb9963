//! The difference between the addresses that a Service should have and those that it records.

use std::net::IpAddr;

use ccm_core::{Ingress, NewAddress, Outcome, Plan, Result, Service, Step, excerpt};

use super::annotations::{KUBE_VIP_ADDRESSES, announced};
use super::desired::{Choice, addresses, family_of};
use super::index::published;
use crate::quote::quote;

pub(crate) enum Change {
    /// Names no address: one is drawn only as it is handed out, so that two plans cannot share it.
    Assign,
    Release,
}

pub(super) fn ensure(service: &Service, choices: &[Choice<'_>]) -> Result<Plan<Change>> {
    let (wanted, announced) = (addresses(choices), announced(service)?);
    let served: Vec<IpAddr> = published(service).collect();
    let kept = served.iter().filter(|address| wanted.contains(address)).count();
    let loses_address = kept < service.ingress().len();

    let gain = |&Choice { address, drawn_from }: &Choice<'_>| {
        let family = family_of(&address);
        let step = match drawn_from {
            Some(pool) => Step::create(
                format!("address {family}"),
                format!("assign an {family} address from pool {}", quote(pool)),
            ),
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
    let steps: Vec<Step> = choices.iter().filter_map(gain).chain(drops).collect();
    if steps.is_empty() {
        return Ok(Plan::settled(ready(service, &wanted)));
    }

    let plan = Plan::new(Change::Assign, steps);
    let new: Vec<_> = choices.iter().filter(|choice| !served.contains(&choice.address)).collect();
    // An address in a second family joins the first, and so moves nothing.
    Ok(if new.is_empty() || (kept > 0 && !loses_address) {
        plan
    } else if new.iter().all(|choice| choice.drawn_from.is_some()) {
        plan.with_new_address(NewAddress::Missing)
    } else {
        plan.with_new_address(NewAddress::Requested)
    })
}

/// A deleted Service takes its record with it; one that changed its type has to give it back.
pub(super) fn delete(service: &Service) -> Plan<Change> {
    match KUBE_VIP_ADDRESSES.get(&service.metadata) {
        Some(addresses) if !service.metadata.is_terminating() => {
            Plan::new(Change::Release, [release(&excerpt(addresses), true)])
        }
        _ => Plan::settled(Outcome::Removed),
    }
}

fn release(address: &str, is_served: bool) -> Step {
    Step::delete(format!("address {address}"), format!("release {address}")).disruptive(is_served)
}

/// kube-vip writes the status too, in the annotation's order and with ports. A status that has the
/// right addresses therefore stays as it is, or the two would overwrite each other for ever.
pub(super) fn ready(service: &Service, addresses: &[IpAddr]) -> Outcome {
    let is_right = service.ingress().len() == addresses.len()
        && addresses.iter().all(|address| published(service).any(|known| known == *address));
    Outcome::Ready(if is_right {
        service.ingress().to_vec()
    } else {
        addresses.iter().map(Ingress::ip).collect()
    })
}
