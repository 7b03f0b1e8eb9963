//! The writes that bring a balancer's links, rules and ports in line.
//!
//! Lists are compared as sets, so that a balancer that is right in any order is left alone.

use std::collections::{BTreeSet, HashSet};
use std::fmt::{self, Display};

use crate::api::wire::{Balancer, PortRule, Route};
use crate::load_balancer::desired::{Desired, PROTOCOL};
use crate::load_balancer::round::Round;
use crate::load_balancer::targets::Target;

/// The writes that a balancer needs, once its targets exist.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Edits {
    pub links: Option<Delta>,
    pub rules: Option<Delta>,
    pub ports: Option<Vec<String>>,
    pub activate: bool,
    /// Whether the cluster ID is to be written for its own sake.
    pub mark: bool,
    /// Whether a port that has rules now is left with none.
    pub closes_port: bool,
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
    #[allow(clippy::disallowed_methods, reason = "the sets are only counted")]
    pub fn new(desired: &Desired, targets: &[Target], balancer: Option<&Balancer>) -> Self {
        let wanted = Wanted::new(desired, targets);
        let links: HashSet<&str> =
            balancer.iter().flat_map(|found| &found.linked_services).map(String::as_str).collect();
        let routes: HashSet<&Route> =
            balancer.iter().flat_map(|found| &found.lb_config.port_rules).collect();
        let kept_routes = routes.iter().filter(|route| wanted.includes(route)).count();
        let ports = desired.published_ports();
        let differs = |found: &Balancer| {
            BTreeSet::from_iter(&found.launch_config.ports) != BTreeSet::from_iter(&ports)
        };
        let stays_open = |route: &&Route| {
            !targets.is_empty()
                && desired.ports.iter().any(|it| route.source_port == u32::from(it.port))
        };
        Self {
            mark: false,
            closes_port: !routes.iter().all(stays_open),
            links: Delta::between(
                links.len(),
                links.intersection(&wanted.ids).count(),
                targets.len(),
            ),
            rules: Delta::between(routes.len(), kept_routes, targets.len() * desired.ports.len()),
            activate: !desired.is_refused && balancer.is_none_or(|found| found.state == "inactive"),
            ports: (!desired.is_refused && balancer.is_some_and(differs)).then_some(ports),
        }
    }

    /// Under `--mark-existing`, a balancer that lacks this cluster's ID gets it.
    pub fn marking(self, round: &Round, balancer: &Balancer) -> Self {
        let is_marked = balancer.metadata.cluster_id() == Some(&round.cluster_id);
        Self { mark: round.marks_existing && !is_marked, ..self }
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
    present.retain(|rule| wanted.includes(rule));
    let kept: HashSet<&Route> = present.iter().map(|rule| &**rule).collect();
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
