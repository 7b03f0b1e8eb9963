//! What a Service's status proves. kube-vip copies any annotation into it, so the controller's own
//! condition, which a user cannot write, has the last word.

use std::net::IpAddr;

use ccm_core::{Condition, Service};

use super::annotations::HANDLED_REQUEST;

fn condition(service: &Service) -> Option<&Condition> {
    service.status.conditions.iter().find(|condition| condition.kind == "LoadBalancerReady")
}

fn words(condition: &Condition) -> impl Iterator<Item = Option<IpAddr>> {
    condition.message.split([' ', ',', ';']).map(|word| word.parse().ok())
}

/// The addresses in a Service's status.
pub(super) fn published(service: &Service) -> impl Iterator<Item = IpAddr> {
    service.ingress().iter().filter_map(|ingress| ingress.ip.as_ref()?.parse().ok())
}

/// Those of them that we have not refused. The message of a refusal starts with its address.
pub(super) fn served(service: &Service) -> impl Iterator<Item = IpAddr> {
    let refused =
        condition(service).filter(|it| it.status != "True").and_then(|it| words(it).next()?);
    published(service).filter(move |address| Some(*address) != refused)
}

/// Whether we have called the Service ready at this address.
pub(super) fn is_confirmed(service: &Service, address: IpAddr) -> bool {
    condition(service)
        .is_some_and(|it| it.status == "True" && words(it).any(|word| word == Some(address)))
}

/// False for a Service that is new to us, or that another controller has moved since we served it.
pub(super) fn is_in_our_care(service: &Service) -> bool {
    match condition(service) {
        Some(it) if it.status == "True" => {
            service.ingress().is_empty()
                || published(service).any(|address| is_confirmed(service, address))
        }
        // The controller says that of any Service, before the first plan.
        Some(it) if it.reason != "Provisioning" && it.reason != "Paused" => true,
        _ => HANDLED_REQUEST.get(&service.metadata).is_some(),
    }
}
