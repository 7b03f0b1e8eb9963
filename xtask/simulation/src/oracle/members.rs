//! Which Nodes a load balancer must forward to, and which it may.

use std::collections::BTreeSet;

use sandbox::objects::{addresses, items, name, text};
use serde_json::Value;

use super::exposure::of_block;
use super::violation::Kind;
use super::want::Want;
use super::{ClusterView, View};
use crate::keys::{self, has_label, key_of, node_of, service_of};

/// Sets of the Nodes' addresses.
pub struct Members<'a> {
    /// The eligible Nodes that can serve and that no rule leaves out.
    pub required: BTreeSet<&'a str>,
    /// The design lets each cloud decide whether a Node that cannot serve stays a member, since
    /// some have health checks. So those are allowed too.
    pub allowed: BTreeSet<&'a str>,
    /// The Nodes that are leaving with the last pods of a Service that follows them. They are enough.
    last_pods: BTreeSet<&'a str>,
    max: Option<usize>,
}

impl<'a> Members<'a> {
    pub fn of(want: &Want, view: &'a View, cluster: usize, service: &Value) -> Self {
        let (ClusterView { slices, pods, .. }, key) = (&view.clusters[cluster], key_of(service));
        let gated = Vec::from_iter(pods.iter().filter(|pod| service_of(pod) == key));
        let ready =
            slices.iter().filter(|it| key_of(it) == key).flat_map(|it| items(&it["endpoints"]));
        let mut endpoints = BTreeSet::from_iter(ready.map(|it| text(&it["nodeName"])));
        endpoints.extend(gated.iter().map(|pod| node_of(pod)));
        // The manual lists every Node if the cloud asks `healthCheckNodePort`, or is too slow for pods with no gate.
        let mut checks = of_block(&view.listeners, want.block).filter_map(|it| it.check.as_ref());
        let is_probed = checks.any(|check| check.path.is_some());
        let lists_all =
            want.uses_default && (is_probed || (want.has_slow_jobs && gated.is_empty()));
        let has_pod = |node: &Value| want.is_local && endpoints.contains(name(node));
        let can_serve = |node: &Value| view.machines.get(name(node)).is_some_and(|it| it.is_ready);
        let all = || view.clusters[cluster].nodes.iter().map(|node| &**node);
        let mut nodes = Vec::from_iter(all().filter(|node| {
            !has_label(node, keys::EXCLUDED)
                && !has_label(node, keys::UNMANAGED)
                && (!want.selects_edge || has_label(node, keys::EDGE_POOL))
        }));
        // No rule may leave only Nodes that cannot serve.
        let mut narrow = |is_preferred: &dyn Fn(&Value) -> bool| {
            if nodes.iter().any(|node| is_preferred(node) && can_serve(node)) {
                nodes.retain(|node| is_preferred(node));
            }
        };
        if want.drains && !lists_all {
            narrow(&|node| node["spec"]["unschedulable"] != true || has_pod(node));
        }
        if want.follows && !lists_all {
            narrow(&has_pod);
        }
        let of_machine = |node: &Value| Some(view.machines.get(name(node))?.cloud.address.as_str());
        let required = nodes.iter().filter(|node| can_serve(node)).filter_map(|it| of_machine(it));
        // A Node that leaves may stay while it has a pod, so that no request is lost.
        let allowed = nodes.iter().copied().chain(all().filter(|node| has_pod(node)));
        let allowed =
            allowed.flat_map(|it| addresses(it, "InternalIP").into_iter().chain(of_machine(it)));
        let has_last_pods = want.follows && !nodes.iter().any(|node| has_pod(node));
        let last_pods = all().filter(|node| has_last_pods && has_pod(node) && can_serve(node));
        let last_pods = last_pods.filter_map(of_machine).collect();
        let (required, allowed) = (required.collect(), allowed.collect());
        Self { required, allowed, last_pods, max: want.max_members }
    }

    /// What is wrong with a port that forwards to these addresses.
    pub fn judge(&self, actual: &BTreeSet<&str>) -> Option<Kind> {
        if !actual.is_empty() && actual.is_subset(&self.last_pods) {
            return None;
        }
        let is_right_size = match self.max {
            Some(max) if actual.len() >= max => actual.len() == max,
            Some(_) => actual.is_superset(&self.required),
            // With a limit that cannot be read, nothing says how many there should be.
            None => true,
        };
        if !is_right_size || !actual.is_subset(&self.allowed) {
            return Some(Kind::WrongMembers);
        }
        actual.is_disjoint(&self.required).then_some(Kind::NoLiveMember)
    }
}

impl std::fmt::Display for Members<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}", self.required)?;
        if let Some(max) = self.max.filter(|max| *max < usize::MAX) {
            write!(f, ", of which at most {max}")?;
        }
        let optional = Vec::from_iter(self.allowed.difference(&self.required));
        if optional.is_empty() { Ok(()) } else { write!(f, ", and perhaps {optional:?}") }
    }
}
