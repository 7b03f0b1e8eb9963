//! The plan for internal load balancers: one object for each port, on an address of the Nodes' tier.
//!
//! The address comes with the first object and goes with the last, so nothing is acquired or released.

use std::net::IpAddr;
use std::time::Duration;

use ccm_core::{Effect, Error, Outcome, Plan, Request, Service};
use ipnet::IpNet;

use super::{access, notices};
use crate::api::{DELETING, Rule, Version};
use crate::load_balancer::marks::{BaseName, Layout, owner};
use crate::load_balancer::observe::Internals;
use crate::load_balancer::write::{NewRule, Operation, RuleRef, commands};

/// From here on an update with no algorithm applies a rule, and before it only one with an algorithm.
const APPLIES_WITH_NO_ALGORITHM: Version = Version(4, 22, 0);

pub fn plan(request: &Request<'_>, service: &Service, observed: &Internals) -> Plan<Operation> {
    let (Internals { settings, members, network, present, acl_items, version }, base) =
        (observed, BaseName::of(service));
    let mut refusals = Vec::from_iter(settings.refusals());
    if request.address.name().is_some() {
        let problem = "the address of an internal load balancer cannot be named or kept";
        refusals.push(Error::invalid(problem).remedy("ask for it with spec.loadBalancerIP"));
    }
    // A status that was copied from elsewhere may hold an address that this tier cannot give.
    let is_on_tier = |ip: &&str| match (network.cidr.parse::<IpNet>(), ip.parse::<IpAddr>()) {
        (Ok(tier), Ok(ip)) => tier.contains(&ip),
        _ => true,
    };
    let former = service.ingress().first().and_then(|it| it.ip.as_deref()).filter(is_on_tier);
    let held = present.iter().map(|it| it.ip.as_str()).min_by_key(|ip| Some(*ip) != former);
    let ip = held.or(former).or(settings.requested.as_deref()).unwrap_or_default();
    let (algorithm, cluster) = (settings.algorithm, (request.cluster_id, request.cluster_name));
    let delete = |it| commands::delete_internal(Effect::Other, it);
    let (mut sequences, mut used) = (Vec::new(), Vec::new());
    // Each create that names no address would pick another.
    for port in settings.ports.values().take(if ip.is_empty() { 1 } else { usize::MAX }) {
        let old = present.iter().find(|it| it.ip == ip && it.public_port == port.port);
        let effect = match (old, &settings.unmet_restriction) {
            (Some(_), _) => Effect::Other,
            (None, Some(error)) => {
                refusals.push(error.clone());
                continue;
            }
            (None, None) if ip.is_empty() => Effect::Acquires,
            (None, None) => Effect::Opens,
        };
        let kept = old.filter(|it: &&Rule| {
            it.algorithm == algorithm && it.private_port == port.node_port && it.state != DELETING
        });
        let rule = RuleRef::new(base.rule_name(Layout::External, "tcp", port.port), kept);
        let description = owner::description("", &service.key(), cluster, false);
        let new = NewRule { name: &rule.name, description, algorithm, port, network: &network.id };
        let mut sequence = Vec::from_iter(old.filter(|_| kept.is_none()).map(delete));
        sequence.extend(kept.is_none().then(|| new.internal(effect, ip)));
        sequence.extend(rule.set_members(members, kept.map_or(&[], |it| &it.members)));
        // A change of members applies it anyway.
        if sequence.is_empty() && kept.is_some_and(Rule::is_unapplied) {
            let algorithm = Some(algorithm).filter(|_| *version < Some(APPLIES_WITH_NO_ALGORITHM));
            let command = rule.command("updateLoadBalancerRule", "id");
            let command = command.with_text("algorithm", algorithm);
            sequence.push(rule.update(command, format!("apply internal rule {}", rule.name)));
        }
        used.extend(old.map(|it| &it.id));
        sequences.push(sequence);
    }
    // They go last, so that the address is never without an object.
    let obsolete = present.iter().filter(|it| !used.contains(&&it.id)).map(|it| vec![delete(it)]);
    let other = settings.requested.as_ref().filter(|requested| !ip.is_empty() && *requested != ip);
    let outcome = if present.is_empty() && sequences.is_empty() {
        // Every port is refused.
        Outcome::Ready(Vec::new())
    } else if ip.is_empty() {
        Outcome::pending(Duration::ZERO, "CloudStack is choosing the address")
    } else {
        Outcome::Ready(vec![settings.ingress(ip, false)])
    };
    let is_shut = |port: &u16| {
        acl_items.as_ref().is_some_and(|items| !items.iter().any(|it| access::lets_in(it, *port)))
    };
    Plan::new(outcome)
        .then_each(sequences)
        .then_each(obsolete)
        .refusing(refusals)
        .with_notices(settings.notices.clone())
        .with_notices(settings.ports.keys().copied().filter(is_shut).map(notices::shut_by_acl))
        .with_notices(other.map(|requested| notices::request_ignored(ip, requested)))
}
