//! What the cloud and the clusters must hold once the faults have stopped.

use std::collections::BTreeSet;
use std::net::IpAddr;

use sandbox::objects::{
    SHUTDOWN, addresses, condition, has_finalizer, has_taint, is_initialized, items, name, text,
    uid,
};
use sandbox::{Listener, Naming};
use serde_json::Value;

use super::addresses::title_of;
use super::exposure::{is_within, of_block};
use super::members::Members;
use super::violation::{Kind, Violation};
use super::want::{Want, covers, is_ready, parse_ranges, shown_address};
use super::{Oracle, View, is_foreign};
use crate::keys::{key_of, namespace};
use crate::provider::Provider;
use crate::script::CLUSTERS;

type Problem = (Kind, String);

impl Oracle<'_> {
    /// `held` is every address that the cloud holds for the clusters.
    pub fn differences(&self, view: &View, held: &BTreeSet<String>) -> Vec<Violation> {
        let mut found = Vec::new();
        for (index, cluster) in view.clusters.iter().enumerate() {
            found.extend(cluster.nodes.iter().filter_map(|node| self.node_difference(view, node)));
            found.extend(
                cluster.pods.iter().filter_map(|pod| self.gate_difference(view, index, pod)),
            );
            for service in &cluster.services {
                let problem = self.service_difference(view, index, service, held);
                let title = format!("{} {}", CLUSTERS[index], key_of(service));
                found.extend(problem.map(|(kind, what)| kind.because(format!("{title} {what}"))));
            }
        }
        found.extend(route_difference(view));
        for (key, address) in self.addresses.kept().filter(|(_, it)| !held.contains(*it)) {
            let what = format!("{address} was kept as {}, and is gone", title_of(key));
            found.push(Kind::KeptLost.because(what));
        }
        found
    }

    pub(super) fn node_difference(&self, view: &View, node: &Value) -> Option<Violation> {
        let shown = (text(&node["spec"]["providerID"]), addresses(node, "InternalIP"));
        let problem = match view.machines.get(name(node)) {
            None if is_foreign(node) => return None,
            None => "outlives its machine".to_owned(),
            // Some clouds show no address for a machine that is off.
            Some(machine) if !machine.is_running && !is_initialized(node) => return None,
            Some(machine)
                if !is_initialized(node) || has_taint(node, SHUTDOWN) == machine.is_running =>
            {
                format!("has the taints {}", node["spec"]["taints"])
            }
            Some(machine) if !machine.is_running => return None,
            Some(it) if shown == (&it.cloud.provider_id, vec![&it.cloud.address]) => return None,
            Some(machine) => format!("shows {shown:?} for {:?}", machine.cloud),
        };
        Some(Kind::WrongNode.because(format!("Node {} {problem}", name(node))))
    }

    fn service_difference(
        &self,
        view: &View,
        cluster: usize,
        service: &Value,
        held: &BTreeSet<String>,
    ) -> Option<Problem> {
        let want = Want::of(service, self.setup);
        let said = text(&condition(service, "LoadBalancerReady")["message"]);
        if want.is_paused {
            return None;
        }
        if !want.is_wanted {
            return has_finalizer(service)
                .then(|| (Kind::NeverDeleted, format!("keeps its finalizer: {said}")));
        }
        let members = view.members(cluster, service, &want);
        if is_ready(service) && !self.has_way(view, &want, &members) {
            return Some((Kind::ReadyInVain, format!("is Ready with no way for traffic: {said}")));
        }
        if want.is_refused || self.is_starved(&members) {
            return self.partial_difference(view, &want, &members);
        }
        let Some(address) = shown_address(service).filter(|_| is_ready(service)) else {
            let kind = self.why_unready(view, cluster, service, &want)?;
            return Some((kind, format!("is not Ready: {said}")));
        };
        if !held.contains(address) {
            return Some((
                Kind::WrongAddress,
                format!("shows {address}, which the cloud does not hold"),
            ));
        }
        self.listener_difference(view, &want, &members, address)
    }

    /// Whether each port that is asked for leads to an eligible Node whose machine may be running.
    /// The controller learns that one is off only once its Node is initialised.
    fn has_way(&self, view: &View, want: &Want, members: &Members) -> bool {
        let nodes = || view.clusters.iter().flat_map(|cluster| &cluster.nodes);
        let is_off = |address: &str| {
            let mut known = nodes()
                .filter(|it| is_initialized(it))
                .filter_map(|it| view.machines.get(name(it)));
            known.any(|machine| machine.cloud.address == address && !machine.is_running)
        };
        let may_serve = |address: &str| members.allowed.contains(address) && !is_off(address);
        let leads_on = |port: &(u16, bool)| {
            let listeners = of_block(&view.listeners, want.block)
                .filter(|it| (it.address.port(), it.is_udp) == *port);
            listeners.flat_map(|it| &it.targets).any(|target| may_serve(&target.ip().to_string()))
        };
        // While a Node can serve, the rules for ports and members say more exactly what is wrong.
        !self.is_starved(members) || want.ports.keys().all(leads_on)
    }

    /// With no eligible Node that can serve, the design leaves the members open.
    pub(super) fn is_starved(&self, members: &Members) -> bool {
        self.setup.provider.has_members() && members.required.is_empty()
    }

    /// A refusal holds back only what is refused: ports still close, and members follow the Nodes.
    fn partial_difference(&self, view: &View, want: &Want, members: &Members) -> Option<Problem> {
        let own = || of_block(&view.listeners, want.block);
        let stays_open = |listener: &&Listener| {
            let is_removed = !want.ports.contains_key(&(listener.address.port(), listener.is_udp));
            // CloudStack's internal load balancer has no filter, so there is no step that narrows it.
            let has_no_filter = self.setup.provider == Provider::Cloudstack
                && matches!(listener.address.ip(), IpAddr::V4(ip) if ip.is_private());
            let is_wider = self.setup.provider.has_members()
                && !has_no_filter
                && !is_within(listener, &want.ranges);
            (is_removed && !listener.sources.is_empty()) || is_wider
        };
        if let Some(Listener { address, sources, .. }) = own().find(stays_open) {
            return Some((Kind::LeftOpen, format!("still admits {sources:?} at {address}")));
        }
        let problem = own().filter(|_| !self.is_starved(members)).find_map(|it| judge(it, members));
        problem.map(|(_, what)| (Kind::RefusedMembers, what))
    }

    /// `None` if it may wait.
    fn why_unready(
        &self,
        view: &View,
        cluster: usize,
        service: &Value,
        want: &Want,
    ) -> Option<Kind> {
        // On darvaza a copied annotation asks for the original's address, which may be taken.
        if self.setup.provider == Provider::Darvaza && self.copies.contains(uid(service)) {
            return None;
        }
        let Some(address_name) = &want.address_name else { return Some(Kind::NeverReady) };
        let others = view.clusters[cluster].services.iter();
        let others =
            others.filter(|it| namespace(it) == namespace(service) && uid(it) != uid(service));
        let mut sharers = Vec::from_iter(others.map(|other| (other, Want::of(other, self.setup))));
        sharers.retain(|(_, theirs)| theirs.address_name == want.address_name);
        let key = (cluster, format!("{}/{address_name}", namespace(service)));
        // Where an address has one Service at a time, the second is rightly refused.
        // One that was paused while the cloud built its load balancer has no status, and may have no port.
        let is_in_use = sharers.iter().any(|(other, theirs)| {
            shown_address(other).is_some()
                || (theirs.is_paused && has_finalizer(other))
                || of_block(&view.listeners, theirs.block).next().is_some()
        });
        if self.naming == Naming::Exclusive && (is_in_use || self.addresses.is_ambiguous(&key)) {
            return None;
        }
        // A restore of etcd can bring back a Service that darvaza served at what is now a kept address.
        let said = text(&condition(service, "LoadBalancerReady")["message"]);
        let is_holder = |other: &std::sync::Arc<Value>| {
            let refusal = |it| format!("{it} is in use by Service {}", key_of(other));
            shown_address(other).is_some_and(|it| said.starts_with(&refusal(it)))
        };
        if self.addresses.is_ambiguous(&key)
            && view.clusters[cluster].services.iter().any(is_holder)
        {
            return None;
        }
        let is_stuck = |(other, theirs): &(&std::sync::Arc<Value>, Want)| {
            !theirs.is_servable() || self.is_starved(&view.members(cluster, other, theirs))
        };
        Some(if sharers.iter().any(is_stuck) { Kind::HeldUp } else { Kind::NeverReady })
    }

    /// How the ports differ from those of a Service that is served in full at `address`.
    pub(super) fn listener_difference(
        &self,
        view: &View,
        want: &Want,
        members: &Members,
        address: &str,
    ) -> Option<Problem> {
        if !self.setup.provider.has_members() {
            return None;
        }
        let own = Vec::from_iter(of_block(&view.listeners, want.block));
        let mut ports = Vec::from_iter(own.iter().map(|it| (it.address.port(), it.is_udp)));
        ports.sort_unstable();
        if !ports.iter().eq(want.ports.keys()) {
            return Some((
                Kind::WrongPorts,
                format!("asks for {:?}, and has {ports:?}", want.ports.keys()),
            ));
        }
        own.iter().find_map(|listener @ Listener { address: at, sources, targets, .. }| {
            let node_port = want.ports[&(at.port(), listener.is_udp)];
            if at.ip().to_string() != address {
                Some((Kind::WrongAddress, format!("shows {address}, and listens at {at}")))
            } else if !is_within(listener, &want.ranges)
                || !covers(&parse_ranges(sources), &want.ranges)
            {
                Some((
                    Kind::WrongPorts,
                    format!("allows {:?}, and admits {sources:?}", want.ranges),
                ))
            } else if targets.iter().any(|target| target.port() != node_port) {
                Some((
                    Kind::WrongPorts,
                    format!("has node port {node_port}, and leads to {targets:?}"),
                ))
            } else {
                judge(listener, members)
            }
        })
    }
}

fn judge(listener: &Listener, members: &Members) -> Option<Problem> {
    let targets = Vec::from_iter(listener.targets.iter().map(|target| target.ip().to_string()));
    let kind = members.judge(&targets.iter().map(String::as_str).collect())?;
    Some((kind, format!("forwards {} to {targets:?}, in place of {members}", listener.address)))
}

/// One IPv4 route for each Node. No simulated machine has an IPv6 address to route to.
pub fn wanted_routes(view: &View) -> BTreeSet<(String, String)> {
    let route = |node: &Value| {
        let mut networks = items(&node["spec"]["podCIDRs"]).iter().map(text);
        let network = networks.find(|cidr| !cidr.contains(':'))?;
        Some((network.to_owned(), (*addresses(node, "InternalIP").first()?).to_owned()))
    };
    view.clusters.iter().flat_map(|it| &it.nodes).filter_map(|node| route(node)).collect()
}

fn route_difference(view: &View) -> Option<Violation> {
    let (routes, want) = (view.routes.as_ref()?, wanted_routes(view));
    let have = BTreeSet::from_iter(routes.iter().cloned());
    let [missing, extra] = [want.difference(&have), have.difference(&want)].map(Vec::from_iter);
    let what = format!("the routes lack {missing:?}, and should not include {extra:?}");
    (want != have || routes.len() != want.len()).then(|| Kind::WrongRoutes.because(what))
}
