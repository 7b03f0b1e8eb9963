//! Where a balancer should send traffic, and how its links and rules differ from that.
//!
//! Lists are compared as sets, so that a balancer that is right in any order is left alone.

use std::collections::{BTreeSet, HashSet};
use std::fmt::{self, Display};

use ccm_core::{Result, Run};

use crate::api::wire::{Balancer, PortRule, Route};
use crate::load_balancer::spec::{PROTOCOL, Port};
use crate::load_balancer::targets::Target;

/// Every port goes to every external service.
#[derive(Debug)]
pub struct Routing {
    pub ports: Vec<Port>,
    pub ids: Vec<String>,
    /// The names of the external services that have no ID yet.
    pub new: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delta {
    pub added: usize,
    pub kept: usize,
    pub dropped: usize,
}

impl Delta {
    /// Between what is `present`, and the `wanted` number of things that `fit`.
    fn between<'a, T: Ord + 'a>(
        present: impl IntoIterator<Item = &'a T>,
        wanted: usize,
        fit: impl Fn(&T) -> bool,
    ) -> Self {
        let present = BTreeSet::from_iter(present);
        let kept = present.iter().filter(|it| fit(it)).count();
        Self { added: wanted.saturating_sub(kept), kept, dropped: present.len() - kept }
    }

    pub fn is_change(self) -> bool {
        self.added + self.dropped > 0
    }
}

impl Display for Delta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} added, {} dropped", self.added, self.dropped)
    }
}

impl Routing {
    pub fn new<'a>(ports: Vec<Port>, targets: impl IntoIterator<Item = &'a Target>) -> Self {
        let mut routing = Self { ports, ids: Vec::new(), new: Vec::new() };
        for target in targets {
            match target.id() {
                Some(id) => routing.ids.push(id.to_owned()),
                None => routing.new.push(target.name.clone()),
            }
        }
        routing
    }

    /// These ports, on external services that the balancer has now.
    pub fn keeping<'a>(ports: Vec<Port>, ids: impl Iterator<Item = &'a str>) -> Self {
        let ids: BTreeSet<&str> = ids.filter(|id| !id.is_empty()).collect();
        Self { ports, ids: ids.into_iter().map(str::to_owned).collect(), new: Vec::new() }
    }

    /// The same, with the IDs that earlier writes have given to the new external services.
    pub fn resolve(&self, run: &Run) -> Result<Self> {
        let ids = self.ids.iter().cloned().map(Ok).chain(self.new.iter().map(|name| run.id(name)));
        Ok(Self { ports: self.ports.clone(), ids: ids.collect::<Result<_>>()?, new: Vec::new() })
    }

    /// The links in `dropped` still show, and count as gone.
    pub fn compare_links(&self, balancer: &Balancer, dropped: &BTreeSet<String>) -> Delta {
        let ids = HashSet::<&String>::from_iter(&self.ids);
        let present = balancer.linked_services.iter().filter(|id| !dropped.contains(*id));
        Delta::between(present, self.ids.len() + self.new.len(), |id| ids.contains(id))
    }

    pub fn unwanted_links(&self, balancer: &Balancer) -> BTreeSet<String> {
        let ids = HashSet::<&String>::from_iter(&self.ids);
        balancer.linked_services.iter().filter(|id| !ids.contains(id)).cloned().collect()
    }

    pub fn compare_rules(&self, balancer: &Balancer) -> Delta {
        let ids = HashSet::<&String>::from_iter(&self.ids);
        let wanted = (self.ids.len() + self.new.len()) * self.ports.len();
        let fits = |route: &Route| self.has_port(route) && ids.contains(&route.service_id);
        Delta::between(&balancer.lb_config.port_rules, wanted, fits)
    }

    /// Whether a rule leads from one of the ports to its node port.
    pub fn has_port(&self, route: &Route) -> bool {
        let ends = (route.source_port, route.target_port);
        route.protocol == PROTOCOL
            && self.ports.iter().any(|it| ends == (it.port.into(), it.node_port.into()))
    }

    /// Whether a port that has rules now is left with none.
    pub fn closes_port(&self, balancer: &Balancer) -> bool {
        let has_members = !self.ids.is_empty() || !self.new.is_empty();
        let stays = |port| has_members && self.ports.iter().any(|it| u32::from(it.port) == port);
        !balancer.lb_config.port_rules.iter().all(|route| stays(route.source_port))
    }

    /// One rule per external service and port. Those among `present` that are right stay as they are.
    pub fn port_rules(&self, mut present: Vec<PortRule>) -> Vec<PortRule> {
        let ids = HashSet::<&String>::from_iter(&self.ids);
        present.retain(|rule| self.has_port(rule) && ids.contains(&rule.service_id));
        let kept: HashSet<&Route> = present.iter().map(|rule| &**rule).collect();
        let routes = self.ids.iter().flat_map(|id| {
            self.ports.iter().map(move |port| Route {
                source_port: port.port.into(),
                target_port: port.node_port.into(),
                protocol: PROTOCOL.to_owned(),
                service_id: id.clone(),
            })
        });
        let added: Vec<PortRule> =
            routes.filter(|route| !kept.contains(route)).map(PortRule::from).collect();
        present.reserve_exact(added.len());
        present.extend(added);
        present
    }
}
