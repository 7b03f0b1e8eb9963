//! The difference between what a Service asks for and what Cattle holds. Nothing here does I/O.

mod edits;
#[cfg(test)]
mod fuzz;
pub mod steps;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::IpAddr;

use ccm_core::{Ingress, excerpt};

pub use self::edits::{Edits, port_rules};
use super::desired::{Desired, Port};
use super::targets::Target;
use crate::api::wire::{Balancer, Resource};

/// Whether the balancer can be pointed at these targets now.
///
/// A new target need not be active yet, so a joining node holds nothing up. But a balancer that has
/// rules keeps them until at least one target can take over.
pub fn can_route(targets: &[Target], balancer: &Balancer) -> bool {
    let nothing_to_lose = targets.is_empty() || balancer.lb_config.port_rules.is_empty();
    targets.iter().all(|target| target.id().is_some())
        && (nothing_to_lose || targets.iter().any(Target::is_serving))
}

/// Whether its containers run, with no process at work on them. An upgrade rests until a person
/// finishes it.
pub fn is_running(balancer: &Balancer) -> bool {
    balancer.state == "active" || is_mid_upgrade(balancer)
}

fn is_mid_upgrade(balancer: &Balancer) -> bool {
    matches!(balancer.state.as_str(), "upgraded" | "canceled-upgrade")
}

/// Whether it serves every port, from targets that are all serving too.
pub fn is_serving(desired: &Desired, targets: &[Target], balancer: &Balancer) -> bool {
    let is_published = |wanted: &Port| {
        let mut endpoints = balancer.public_endpoints.iter();
        endpoints.any(|it| it.ip_address.is_some() && it.port == u32::from(wanted.port))
    };
    is_running(balancer)
        && targets.iter().all(Target::is_serving)
        && desired.ports.iter().all(is_published)
}

/// The distinct addresses of its containers, sorted.
pub fn addresses(balancer: &Balancer) -> Vec<Ingress> {
    let addresses: BTreeSet<IpAddr> =
        balancer.public_endpoints.iter().filter_map(|endpoint| endpoint.ip_address).collect();
    addresses.into_iter().map(Ingress::ip).collect()
}

/// Where it carries traffic as it is now, if anywhere.
pub fn serving_at(balancer: &Balancer) -> Vec<Ingress> {
    let is_stopped =
        matches!(balancer.state.as_str(), "inactive" | "deactivating" | "updating-inactive");
    let has_rules = !balancer.lb_config.port_rules.is_empty();
    if balancer.is_live() && !is_stopped && has_rules { addresses(balancer) } else { Vec::new() }
}

/// What a balancer that is not ready is waiting for.
pub fn waiting_for(targets: &[Target], balancer: &Balancer) -> String {
    let (name, state) = (&balancer.name, balancer.state.as_str());
    match (targets.iter().find(|target| !target.is_serving()), state) {
        (Some(Target { name, existing, .. }), "active" | "inactive") => {
            let state = existing.map_or("not listed yet", |external| &external.state);
            excerpt(&format!("external service {name} is {state}"))
        }
        (None, "active") => {
            excerpt(&format!("balancer {name} does not show its new links or public endpoints yet"))
        }
        _ => describe_state(balancer),
    }
}

pub fn describe_state(balancer: &Balancer) -> String {
    let Balancer { name, state, .. } = balancer;
    excerpt(&match balancer.transitioning_message.as_deref() {
        _ if is_mid_upgrade(balancer) => {
            format!("balancer {name} is {state}; finish or roll back its upgrade in Rancher")
        }
        None | Some("" | "In Progress") => format!("balancer {name} is {state}"),
        Some(message) => format!("balancer {name} is {state}: {message}"),
    })
}
