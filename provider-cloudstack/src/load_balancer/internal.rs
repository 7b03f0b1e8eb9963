//! Internal load balancers: one object for each port, on an address of the Nodes' tier. Pure.
//!
//! The address comes with the first object and goes with the last, so nothing is acquired or released.

use ccm_core::config::parse_bool;
use std::net::IpAddr;

use ccm_core::{Error, NewAddress, Problems, Request, Result, Service};
use ipnet::IpNet;

use super::annotations::{INTERNAL, PROXY_PROTOCOL};
use super::desired::{Desired, Transport};
use super::marks;
use super::members::Members;
use super::names::{BaseName, Layout};
use super::operation::{NewRule, Operation, Phases, RuleRef};
use super::sources::Sources;
use crate::api::{DELETING, Internal, Network};

/// Whether the network has load balancers of the scheme `Internal` or `Public`. An older server names none.
pub fn offers(network: &Network, scheme: &str) -> bool {
    match network.lb_capability("LbSchemes") {
        "" => scheme == "Public",
        schemes => schemes.split(',').any(|it| it.trim().eq_ignore_ascii_case(scheme)),
    }
}

pub fn check_scheme(network: &Network, is_internal: bool) -> Result<()> {
    let (scheme, remedy) = match is_internal {
        true => (
            "Internal",
            "use a VPC tier that does, or remove the annotation that makes the Service internal"
                .to_owned(),
        ),
        false => ("Public", format!("set the annotation {} to \"true\"", INTERNAL.name())),
    };
    match offers(network, scheme) {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "the Nodes' network offers no {} load balancers",
            scheme.to_lowercase()
        ))
        .remedy(remedy)),
    }
}

/// Whether a deletion has to see the internal load balancers, which not every role may list. A
/// change of type clears the status, so only a Service that keeps its type shows that it had none.
pub fn may_have_been_served(service: &Service) -> bool {
    let is_internal =
        INTERNAL.get(&service.metadata).is_some_and(|text| parse_bool(text.trim()) != Ok(false));
    is_internal && !(service.is_load_balancer() && service.ingress().is_empty())
}

pub fn cannot_switch() -> Error {
    Error::invalid("a load balancer cannot change between public and internal").remedy(
        format_args!("restore the annotation {}, or create the Service anew", INTERNAL.name()),
    )
}

/// Adds what an internal load balancer cannot do.
pub fn refuse(service: &Service, desired: &Desired, problems: &mut Problems) {
    let refusals = [
        (
            !(desired.source_ranges.is_everyone() && desired.source_cidrs.is_everyone()),
            "restrict its sources",
        ),
        (desired.ports.values().any(|port| port.transport == Transport::Udp), "carry UDP"),
        (PROXY_PROTOCOL.get(&service.metadata) == Some("true"), "send the PROXY protocol"),
        (!desired.extras.is_empty(), "end TLS or have a stickiness policy"),
    ];
    for (_, what) in refusals.into_iter().filter(|(is_asked, _)| *is_asked) {
        problems.add(format_args!("an internal load balancer cannot {what}"));
    }
}

pub struct Planned {
    pub phases: Phases,
    /// Empty until the first object has given the Service one.
    pub ip: String,
    pub new_address: Option<NewAddress>,
}

pub fn plan(
    request: &Request<'_>,
    desired: &Desired,
    members: &Members,
    network: &Network,
    present: &[Internal],
) -> Result<Planned> {
    if request.address.name().is_some() {
        return Err(Error::invalid(
            "the address of an internal load balancer cannot be named or kept",
        )
        .remedy("ask for it with spec.loadBalancerIP"));
    }
    // A status that was copied from elsewhere may hold an address that this tier cannot give.
    let is_on_tier = |ip: &&str| match (network.cidr.parse::<IpNet>(), ip.parse::<IpAddr>()) {
        (Ok(tier), Ok(ip)) => tier.contains(&ip),
        _ => true,
    };
    let (base, former) = (
        BaseName::of(request.service),
        request.service.ingress().first().and_then(|it| it.ip.as_deref()).filter(is_on_tier),
    );
    let held = present.iter().map(|it| it.ip.as_str()).min_by_key(|ip| Some(*ip) != former);
    let ip = held.or(former).or(desired.requested.as_deref()).unwrap_or_default();
    let (mut sequences, mut used) = (Vec::new(), Vec::new());
    // Each create that names no address would pick another.
    for (&number, port) in desired.ports.iter().take(if ip.is_empty() { 1 } else { usize::MAX }) {
        let old =
            present.iter().find(|it| it.ip == ip && it.ports.iter().any(|it| it.source == number));
        let fits = |it: &&Internal| {
            it.algorithm == desired.algorithm
                && it.ports.iter().all(|it| it.instance == port.node_port && it.state != DELETING)
        };
        let (kept, name) = (old.filter(fits), base.rule_name(Layout::External, "tcp", number));
        let mut sequence = Vec::from_iter(old.filter(|_| kept.is_none()).map(delete));
        let new = NewRule {
            name: name.clone(),
            description: marks::description("", &request.service.key(), request.cluster_id, false),
            algorithm: desired.algorithm,
            protocol: "tcp",
            public_port: number,
            private_port: port.node_port,
            network: network.id.clone(),
            sources: Sources::everyone(),
        };
        sequence.extend(
            kept.is_none().then(|| Operation::CreateInternal(Box::new(new), ip.to_owned())),
        );
        let rule = RuleRef { name, id: kept.map(|it| it.id.clone()) };
        sequence.extend(members.changes(&rule, kept.map_or(&[], |it| &it.members)));
        used.extend(old.map(|it| &it.id));
        sequences.push(sequence);
    }
    // They go last, so that the address is never without an object.
    let obsolete = present.iter().filter(|it| !used.contains(&&it.id)).map(|it| vec![delete(it)]);
    let phases = Phases::default().then(sequences).then(obsolete);
    Ok(Planned {
        phases,
        ip: ip.to_owned(),
        new_address: ip.is_empty().then_some(NewAddress::Missing),
    })
}

pub fn delete(balancer: &Internal) -> Operation {
    Operation::DeleteInternal { id: balancer.id.clone(), name: balancer.name.clone() }
}
