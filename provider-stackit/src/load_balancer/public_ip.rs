//! The addresses that concern a goal, as the core needs to know them. Pure.
//!
//! A named address is a static public IP with the mark in its labels. A new one is created with its
//! labels. The address of a load balancer that exists is made static first, and labelled once the
//! project lists it.

use ccm_core::{Address, AddressMark, Goal, Link, Neighbour, Request, Service, is_label_value};

use super::annotations::{EXTERNAL_ADDRESS, NAMED_ADDRESS};
use super::labels::{CLUSTER_NAME, MADE_STATIC};
use super::names;
use super::observed::Observed;
use crate::api::wire::{Labels, LoadBalancer, PublicIp};

/// STACKIT allows no slash in a key, so an underscore stands for it.
fn keys() -> [String; 5] {
    AddressMark::LABELS.map(|key| key.replace('/', "_"))
}

pub(super) fn labels(mark: &AddressMark) -> Labels {
    let labels = keys().into_iter().zip(mark.values());
    let labels = labels.chain([(CLUSTER_NAME.to_owned(), &*mark.cluster_name)]);
    labels.map(|(key, value)| (key, Some(value.to_owned()))).collect()
}

pub(super) fn mark_on(ip: &PublicIp) -> Option<AddressMark> {
    let label = |key: &str| ip.labels.get(key)?.as_deref();
    let mut mark = AddressMark::from_values(keys().map(|key| label(&key)))?;
    mark.cluster_name =
        label(CLUSTER_NAME).filter(|it| is_label_value(it)).unwrap_or_default().into();
    Some(mark)
}

/// The named address that we have recorded on the Service. A copy of the Service has it too.
pub(super) fn recorded(goal: Goal<'_>) -> Option<&str> {
    NAMED_ADDRESS.get(&goal.service()?.metadata)
}

/// Whether the goal cannot be reached without the project's public IPs.
pub(super) fn are_needed(request: &Request<'_>) -> bool {
    request.address.name().is_some() || recorded(request.goal).is_some()
}

/// An address that is asked for by number is the user's own.
pub(super) fn is_requested(service: &Service, address: &str) -> bool {
    EXTERNAL_ADDRESS.get(&service.metadata) == Some(address)
        || service.spec.load_balancer_ip == address
}

/// Why a listed address that is not asked for by number concerns the goal, if it does. `name` is
/// that of the goal's load balancer.
pub(super) fn link(request: &Request<'_>, name: &str, ip: &PublicIp) -> Option<Link> {
    let mark = mark_on(ip)?;
    let is_recorded = recorded(request.goal) == Some(&ip.ip);
    let is_remembered = match request.goal {
        Goal::Serve(desired) => is_recorded && desired.service.is_at(&ip.ip),
        _ => is_recorded || names::service_uid(name) == Some(&mark.name),
    };
    match is_remembered {
        true => Some(Link::Remembered),
        false => request.address.is_for(&mark).then_some(Link::Named),
    }
}

/// The address of a load balancer that exists comes first, and otherwise the one that the Service
/// asks for by number.
pub(super) fn report(request: &Request<'_>, observed: &Observed) -> Vec<Address> {
    let requested = observed.wanted.as_ref().map_or("", |it| &it.balancer.external_address);
    let unused = |address: &str, link| {
        let ip = observed.public_ip(address);
        let mut reported = Address::new(address, link, ip.and_then(mark_on));
        reported.is_borrowed = link == Link::Requested;
        reported.neighbours.extend(ip.and_then(|ip| neighbour(request, ip)));
        reported
    };
    let first = match &observed.balancer {
        Some(present) => Some(own(request, observed, present)),
        None => (!requested.is_empty()).then(|| unused(requested, Link::Requested)),
    };
    let taken = first.as_ref().map(|it| it.ip.clone());
    let others = observed.public_ips.iter().flatten().filter(|it| Some(&it.ip) != taken.as_ref());
    let others = others.filter_map(|it| Some(unused(&it.ip, link(request, &observed.name, it)?)));
    let mut addresses = Vec::from_iter(first.into_iter().chain(others));
    for ip in &observed.taken {
        if addresses.iter().all(|it| it.ip != *ip) {
            let mut copied = Address::new(ip, Link::Remembered, None);
            copied.is_anothers = true;
            addresses.push(copied);
        }
    }
    addresses
}

fn own(request: &Request<'_>, observed: &Observed, present: &LoadBalancer) -> Address {
    let mark = observed.public_ip(present.address()).and_then(mark_on);
    let mut address = Address::new(present.address(), Link::Own, mark);
    let is_ours = present.options.ephemeral_address
        || present.labels.contains_key(MADE_STATIC)
        || address.mark.is_some()
        || request.address.name().is_some();
    address.is_borrowed =
        !is_ours || request.goal.service().is_some_and(|it| is_requested(it, &address.ip));
    let is_missing = observed.public_ips.is_ok() && observed.public_ip(&address.ip).is_none();
    address.is_unlisted = is_missing && present.is_static() && !address.is_borrowed;
    address
}

/// Whoever has an address has all of its ports. A new load balancer takes a while to attach its
/// address, so another Service that we have given the address to counts as well.
fn neighbour(request: &Request<'_>, ip: &PublicIp) -> Option<Neighbour> {
    let is_attached = !ip.network_interface.is_empty();
    if !is_attached && recorded(request.goal) == Some(&ip.ip) {
        return None;
    }
    let sharers = request.address.sharers();
    let user = match sharers.iter().find(|it| NAMED_ADDRESS.get(&it.metadata) == Some(&ip.ip)) {
        Some(sharer) => format!("Service {}", sharer.key()),
        None if is_attached => "another load balancer or a server".to_owned(),
        None => return None,
    };
    let name = format!("{user}, and STACKIT gives an address to one load balancer only");
    Some(Neighbour { name, ports: 0..=u16::MAX, protocol: None })
}
