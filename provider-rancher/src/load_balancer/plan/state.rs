//! What a balancer's state and endpoints say about its traffic.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ccm_core::{Diagnosis, Hop, Ingress, excerpt};

use crate::api::wire::{Balancer, Resource};
use crate::load_balancer::spec::Port;
use crate::load_balancer::targets::Target;

/// Whether the balancer can be pointed at these targets now.
///
/// A new target need not be active yet, so a joining node holds nothing up. But a balancer that has
/// rules keeps them until at least one target can take over.
pub fn can_route(targets: &[Target], balancer: &Balancer) -> bool {
    let nothing_to_lose = targets.is_empty() || balancer.lb_config.port_rules.is_empty();
    targets.iter().all(|target| target.existing.as_ref().is_none_or(|it| it.is_live()))
        && (nothing_to_lose || targets.iter().any(Target::is_serving))
}

/// An upgrade rests, and goes on serving, until a person finishes it.
pub fn is_mid_upgrade(balancer: &Balancer) -> bool {
    matches!(balancer.state.as_str(), "upgraded" | "canceled-upgrade")
}

/// Cattle calls a balancer active once its container has started, which is before HAProxy listens.
fn is_initializing(balancer: &Balancer) -> bool {
    balancer.health_state.as_deref() == Some("initializing")
}

/// Whether it serves every port, from targets that are all serving too.
pub fn is_serving(ports: &[Port], targets: &[Target], balancer: &Balancer) -> bool {
    let is_published = |wanted: &Port| {
        let mut endpoints = balancer.public_endpoints.iter();
        endpoints.any(|it| it.ip_address.is_some() && it.port == u32::from(wanted.port))
    };
    (balancer.state == "active" || is_mid_upgrade(balancer))
        && !is_initializing(balancer)
        && targets.iter().all(Target::is_serving)
        && ports.iter().all(is_published)
}

/// The distinct addresses of its containers, sorted.
pub fn addresses(balancer: &Balancer) -> Vec<Ingress> {
    let addresses: BTreeSet<IpAddr> =
        balancer.public_endpoints.iter().filter_map(|endpoint| endpoint.ip_address).collect();
    addresses.into_iter().map(Ingress::ip).collect()
}

fn is_stopped(balancer: &Balancer) -> bool {
    matches!(balancer.state.as_str(), "inactive" | "deactivating" | "updating-inactive")
}

/// Why a balancer that has served carries no traffic. A host whose agent is disconnected is no
/// reason, since its containers go on running.
pub fn outage(balancer: &Balancer) -> Option<Diagnosis> {
    let (problem, remedy) = if is_stopped(balancer) || !balancer.is_live() {
        ("is stopped", "it is started again unless the Service is refused")
    } else if addresses(balancer).is_empty() {
        ("has no container on any host", "check in Rancher that a host has its ports free")
    } else if balancer.health_state.as_deref() == Some("unhealthy") {
        ("fails Cattle's health check", "look at its container and its host in Rancher")
    } else {
        return None;
    };
    let cause = format!("balancer {} {problem}", excerpt(&balancer.name));
    Some(Diagnosis::outage(Hop::LoadBalancer, "LoadBalancerFailed", cause, remedy))
}

/// Where it carries traffic as it is now, if anywhere.
pub fn serving_at(balancer: &Balancer) -> Vec<Ingress> {
    let is_stopped = is_stopped(balancer);
    let has_rules = !balancer.lb_config.port_rules.is_empty();
    if balancer.is_live() && !is_stopped && has_rules { addresses(balancer) } else { Vec::new() }
}

/// What a balancer that is not ready is waiting for: a stage that changes whenever Cattle makes
/// progress, and the same in words.
pub fn waiting_for(targets: &[Target], balancer: &Balancer) -> (String, String) {
    let Balancer { name, state, .. } = balancer;
    let target = targets.iter().find(|target| !target.is_serving());
    let target = target.filter(|_| matches!(state.as_str(), "active" | "inactive"));
    let target_state = target.and_then(|it| it.existing.as_ref()).map_or("new", |it| &it.state);
    let why = match (target, balancer.transitioning_message.as_deref()) {
        (Some(target), _) => format!("external service {} is {target_state}", target.name),
        _ if state == "active" && is_initializing(balancer) => {
            format!("balancer {name} has yet to pass Cattle's health check")
        }
        _ if state == "active" => {
            format!("balancer {name} does not show its new links or public endpoints yet")
        }
        _ if is_mid_upgrade(balancer) => {
            format!("balancer {name} is {state}; finish or roll back its upgrade in Rancher")
        }
        (_, None | Some("" | "In Progress")) => format!("balancer {name} is {state}"),
        (_, Some(message)) => format!("balancer {name} is {state}: {message}"),
    };
    (excerpt(&format!("{state} {target_state}")), excerpt(&why))
}
