//! The difference between what a Service asks for and what Cattle holds. Nothing here does I/O.
//!
//! Lists are compared as sets, so that a balancer that is right in any order is left alone.

#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::fmt::{self, Display};
use std::net::IpAddr;

use ccm_core::first_few;

use super::desired::{Desired, Port};
use super::targets::{Repair, Target};
use crate::api::wire::{Balancer, PortRule, Route};

const PROTOCOL: &str = "tcp";

/// The writes that a balancer needs, once its targets exist.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Edits {
    pub links: Option<Delta>,
    pub rules: Option<Delta>,
    pub ports: Option<Vec<String>>,
    pub activate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delta {
    pub added: usize,
    pub dropped: usize,
}

impl Delta {
    fn between(present: usize, kept: usize, wanted: usize) -> Option<Self> {
        let delta = Self { added: wanted.saturating_sub(kept), dropped: present - kept };
        (delta.added + delta.dropped > 0).then_some(delta)
    }
}

impl Display for Delta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} added, {} dropped", self.added, self.dropped)
    }
}

impl Edits {
    /// `balancer` is `None` for one that is yet to be created, which gets its ports at once.
    pub fn new(desired: &Desired, targets: &[Target], balancer: Option<&Balancer>) -> Self {
        let wanted = Wanted::new(desired, targets);
        let links: HashSet<&str> =
            balancer.iter().flat_map(|found| &found.linked_services).map(String::as_str).collect();
        let routes: HashSet<&Route> = balancer
            .iter()
            .flat_map(|found| &found.lb_config.port_rules)
            .map(|rule| &rule.route)
            .collect();
        let kept_routes = routes.iter().filter(|route| wanted.includes(route)).count();
        let ports = desired.published_ports();
        let differs = |found: &Balancer| {
            BTreeSet::from_iter(&found.launch_config.ports) != BTreeSet::from_iter(&ports)
        };
        Self {
            links: Delta::between(
                links.len(),
                links.intersection(&wanted.ids).count(),
                targets.len(),
            ),
            rules: Delta::between(routes.len(), kept_routes, targets.len() * desired.ports.len()),
            activate: balancer.is_none_or(|found| found.state == "inactive"),
            ports: balancer.is_some_and(differs).then_some(ports),
        }
    }

    /// Dropped links show for a while. Once they were sent, sending them again would change nothing.
    pub fn ignoring_fading_links(self, were_sent: bool) -> Self {
        Self { links: self.links.filter(|delta| !were_sent || delta.added > 0), ..self }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

struct Wanted<'a> {
    desired: &'a Desired,
    ids: HashSet<&'a str>,
}

impl<'a> Wanted<'a> {
    fn new(desired: &'a Desired, targets: &[Target<'a>]) -> Self {
        Self { desired, ids: targets.iter().filter_map(Target::id).collect() }
    }

    fn includes(&self, route: &Route) -> bool {
        let ends = (route.source_port, route.target_port);
        route.protocol == PROTOCOL
            && self.ids.contains(route.service_id.as_str())
            && self
                .desired
                .ports
                .iter()
                .any(|port| ends == (port.port.into(), port.node_port.into()))
    }
}

/// One rule per target and port. Those among `present` that are right stay as they are.
pub fn port_rules(
    desired: &Desired,
    targets: &[Target],
    mut present: Vec<PortRule>,
) -> Vec<PortRule> {
    let wanted = Wanted::new(desired, targets);
    present.retain(|rule| wanted.includes(&rule.route));
    let kept: HashSet<&Route> = present.iter().map(|rule| &rule.route).collect();
    let routes = targets.iter().filter_map(Target::id).flat_map(|id| {
        desired.ports.iter().map(move |port| Route {
            source_port: port.port.into(),
            target_port: port.node_port.into(),
            protocol: PROTOCOL.to_owned(),
            service_id: id.to_owned(),
        })
    });
    let added: Vec<PortRule> =
        routes.filter(|route| !kept.contains(route)).map(PortRule::from).collect();
    present.reserve_exact(added.len());
    present.extend(added);
    present
}

/// Whether the balancer can be pointed at these targets now.
///
/// A new target need not be active yet, so a joining node holds nothing up. But a balancer that has
/// rules keeps them until at least one target can take over.
pub fn can_route(targets: &[Target], balancer: &Balancer) -> bool {
    let nothing_to_lose = targets.is_empty() || balancer.lb_config.port_rules.is_empty();
    targets.iter().all(|target| target.id().is_some())
        && (nothing_to_lose || targets.iter().any(Target::is_serving))
}

/// The addresses of a balancer that is serving every port, from targets that are all serving too.
pub fn addresses(
    desired: &Desired,
    targets: &[Target],
    balancer: &Balancer,
) -> Option<BTreeSet<IpAddr>> {
    let endpoints = || {
        balancer.public_endpoints.iter().filter_map(|found| Some((found.ip_address?, found.port)))
    };
    let is_published = |wanted: &Port| endpoints().any(|(_, port)| port == u32::from(wanted.port));
    let is_serving = balancer.state == "active" && targets.iter().all(Target::is_serving);
    (is_serving && desired.ports.iter().all(is_published))
        .then(|| endpoints().map(|(address, _)| address).collect())
}

/// What a balancer that is not ready is waiting for.
pub fn waiting_for(targets: &[Target], balancer: &Balancer) -> String {
    match targets.iter().find(|target| !target.is_serving()) {
        Some(Target { name, existing, .. })
            if matches!(balancer.state.as_str(), "active" | "inactive") =>
        {
            format!(
                "external service {name} is {}",
                existing.map_or("not listed yet", |external| &external.state)
            )
        }
        None if balancer.state == "active" => {
            format!(
                "balancer {} does not show its new links or public endpoints yet",
                balancer.name
            )
        }
        _ => describe_state(balancer),
    }
}

pub fn describe_state(balancer: &Balancer) -> String {
    let Balancer { name, state, .. } = balancer;
    match balancer.transitioning_message.as_deref() {
        None | Some("" | "In Progress") => format!("balancer {name} is {state}"),
        Some(message) => format!("balancer {name} is {state}: {message:.300}"),
    }
}

/// The steps for a balancer and its targets, as a person reads them.
pub fn describe(name: &str, targets: &[Target], edits: &Edits) -> Vec<String> {
    let (mut create, mut readdress, mut activate) = (Vec::new(), Vec::new(), Vec::new());
    for target in targets {
        let addressed = || format!("{} ({})", target.name, target.member.address);
        match target.repair() {
            Some(Repair::Create) => create.push(addressed()),
            Some(Repair::Readdress(_)) => readdress.push(addressed()),
            Some(Repair::Activate(_)) => activate.push(target.name.to_string()),
            None => {}
        }
    }
    let steps = [
        on_externals("create and activate", &create),
        on_externals("change the address of", &readdress),
        on_externals("activate", &activate),
        edits.links.map(|delta| format!("set the service links of {name}: {delta}")),
        edits.rules.map(|delta| format!("set the port rules of {name}: {delta}")),
        edits.ports.as_ref().map(|ports| format!("publish {} on {name}", ports.join(", "))),
        edits.activate.then(|| format!("activate balancer {name}")),
    ];
    steps.into_iter().flatten().collect()
}

/// One step for any number of external services.
pub fn on_externals(verb: &str, names: &[String]) -> Option<String> {
    let plural = if names.len() > 1 { "s" } else { "" };
    (!names.is_empty()).then(|| format!("{verb} external service{plural} {}", first_few(names)))
}
