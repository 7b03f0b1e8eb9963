//! Compares load balancers, and builds the body of an update. Pure.
//!
//! An update replaces the whole object, so it starts from what was read: labels, health checks and
//! log shipping that others have set survive it. The order of a list never counts as a difference.

use std::collections::BTreeSet;
use std::fmt::Display;

use ccm_core::{Problems, Result, excerpt, first_few};
use ipnet::IpNet;

use super::annotations::{EXTERNAL_ADDRESS, INTERNAL, LISTENER_NETWORK};
use super::health_check;
use super::labels::MADE_STATIC;
use crate::api::wire::{Listener, LoadBalancer, Pool, Target};
use crate::config::RESERVED_LABEL_PREFIX;

/// Fails if `wanted` differs from `present` in something that STACKIT cannot change.
pub(super) fn check_mutable(wanted: &LoadBalancer, present: &LoadBalancer) -> Result<()> {
    let mut problems = Problems::default();
    let mut fixed = |field: &str, now: &str, source: &str| {
        problems.add(format!(
            "{field} is {now} and cannot be changed; set {source} to match, or recreate the Service"
        ));
    };
    let (internal, address) = (present.options.private_network_only, &present.external_address);
    let annotation = format!("the annotation {}", EXTERNAL_ADDRESS.name());
    if wanted.options.private_network_only != internal {
        let source = format!("the annotation {}", INTERNAL.name());
        fixed(".options.privateNetworkOnly", &internal.to_string(), &source);
    } else if !wanted.external_address.is_empty() && wanted.external_address != *address {
        let now = if address.is_empty() { "not assigned yet" } else { address };
        fixed(".externalAddress", now, &format!("{annotation} or spec.loadBalancerIP"));
    } else if wanted.options.ephemeral_address && !present.options.ephemeral_address {
        fixed(".options.ephemeralAddress", &format!("false (static {address})"), &annotation);
    }

    let (want, have) = (set(&wanted.networks), set(&present.networks));
    if want != have {
        let separate = |it: &LoadBalancer| {
            it.networks.iter().find(|network| network.role == "ROLE_LISTENERS").cloned()
        };
        let source = match separate(wanted) == separate(present) {
            true => "loadBalancer.networkId in the cloud-config".to_owned(),
            false => format!("the annotation {}", LISTENER_NETWORK.name()),
        };
        let now = first_few(have.iter().map(|it| format!("{} ({})", it.network_id, it.role)));
        fixed(".networks", &now, &source);
    }
    problems.finish()
}

/// The body of an update that changes nothing.
pub(super) fn unchanged(present: &LoadBalancer) -> LoadBalancer {
    let mut body = present.clone();
    if body.options.ephemeral_address {
        body.external_address.clear();
    }
    body.labels.retain(|key, _| !key.starts_with(RESERVED_LABEL_PREFIX));
    body
}

/// The body of an update to `wanted`. What STACKIT cannot change stays as it is.
pub(super) fn updated(wanted: LoadBalancer, present: &LoadBalancer) -> LoadBalancer {
    let mut body = unchanged(present);
    if wanted.is_static() && wanted.external_address == present.external_address {
        body.set_static(&wanted.external_address);
    }
    body.plan_id = wanted.plan_id;
    body.labels.extend(wanted.labels);
    body.options.access_control = wanted.options.access_control;
    body.listeners = wanted.listeners;
    body.target_pools = wanted.target_pools;
    for pool in &mut body.target_pools {
        if let Some(old) = find_pool(present, &pool.name) {
            pool.active_health_check = health_check::merge(&pool.active_health_check, old);
        }
    }
    body
}

/// Whether an update with `body` lets in traffic that `present` keeps out.
pub(super) fn opens(body: &LoadBalancer, present: &LoadBalancer) -> bool {
    widens(body, present) || body.listeners.iter().any(|it| !present.listens(it.port, it.is_udp()))
}

fn widens(body: &LoadBalancer, present: &LoadBalancer) -> bool {
    let old = ranges(present);
    ranges(body).iter().any(|new| !old.iter().any(|old| old.contains(new)))
}

/// Takes new ports and wider ranges out of `body`, and returns whether it had any.
pub(super) fn hold_openings(body: &mut LoadBalancer, present: &LoadBalancer) -> bool {
    let had_any = opens(body, present);
    body.listeners.retain(|it| present.listens(it.port, it.is_udp()));
    body.target_pools.retain(|pool| body.listeners.iter().any(|it| it.target_pool == pool.name));
    if widens(body, present) {
        let (new, old) = (ranges(body), ranges(present));
        let within = |inner: &[IpNet], outer: &[IpNet]| {
            set(inner
                .iter()
                .filter(|it| outer.iter().any(|outer| outer.contains(*it)))
                .map(IpNet::to_string))
        };
        let common = &within(&new, &old) | &within(&old, &new);
        // An empty list would admit everyone.
        body.options.access_control = present.options.access_control.clone();
        if !common.is_empty() {
            body.options.access_control.allowed_source_ranges = Vec::from_iter(common);
        }
    }
    had_any
}

fn ranges(balancer: &LoadBalancer) -> Vec<IpNet> {
    sources(balancer).iter().filter_map(|range| range.parse().ok()).collect()
}

/// What an update with `body` would change, in words. Empty if nothing.
pub(super) fn describe(body: &LoadBalancer, present: &LoadBalancer) -> Vec<String> {
    let mut changes = Vec::new();
    if body.plan_id != present.plan_id {
        changes.push(format!("plan {}", body.plan_id));
    }
    if body.options.ephemeral_address != present.options.ephemeral_address {
        changes.push(format!("make {} static", body.external_address));
    }
    if sources(body) != sources(present) {
        changes.push(format!("admit {}", first_few(sources(body))));
    }
    let labels = body.labels.iter().filter(|(key, value)| present.labels.get(*key) != Some(value));
    changes.extend(labels.map(|(key, value)| format!("label {key}={value}")));
    if present.labels.contains_key(MADE_STATIC) && !body.labels.contains_key(MADE_STATIC) {
        changes.push(format!("let {} outlive the Service", body.external_address));
    }
    let metrics = &body.options.observability.metrics;
    if *metrics != present.options.observability.metrics {
        let verb = if metrics.push_url.is_empty() { "stop shipping" } else { "ship" };
        changes.push(format!("{verb} metrics"));
    }

    let listeners = |it: &LoadBalancer| set(it.listeners.iter().map(describe_listener));
    changes.extend(exchange("listeners", &listeners(body), &listeners(present)));
    let pools = |it: &LoadBalancer| set(it.target_pools.iter().map(describe_pool));
    changes.extend(exchange("pools", &pools(body), &pools(present)));
    for pool in &body.target_pools {
        let Some(old) = find_pool(present, &pool.name) else { continue };
        if pool.active_health_check != old.active_health_check {
            let verb = if pool.active_health_check.is_null() { "remove" } else { "set" };
            changes.push(format!("{verb} the health check of {}", pool.name));
        }
        // Pools usually change alike, which is then said once.
        for change in exchange("targets", &set(&*pool.targets), &set(&*old.targets)) {
            if !changes.contains(&change) {
                changes.push(change);
            }
        }
    }
    changes.iter().map(|change| excerpt(change)).collect()
}

/// Whether an update with `body` closes a port, changes its protocol or leaves it with no target.
pub(super) fn interrupts(body: &LoadBalancer, present: &LoadBalancer) -> bool {
    let ports = |it: &LoadBalancer| {
        let served =
            set(it.target_pools.iter().filter(|it| !it.targets.is_empty()).map(|it| &it.name));
        let listeners = it.listeners.iter().filter(|it| served.contains(&it.target_pool));
        set(listeners.map(|listener| (listener.port, listener.protocol.clone())))
    };
    !ports(present).is_subset(&ports(body))
}

/// The pools of `body` that have other targets than now, or `None` if anything else differs.
pub(super) fn only_targets<'a>(
    body: &'a LoadBalancer,
    present: &LoadBalancer,
) -> Option<Vec<&'a Pool>> {
    let (mut rest, mut pools) = (body.clone(), Vec::new());
    for (pool, copy) in body.target_pools.iter().zip(&mut rest.target_pools) {
        copy.targets = find_pool(present, &pool.name)?.targets.clone();
        if set(&*pool.targets) != set(&*copy.targets) {
            pools.push(pool);
        }
    }
    describe(&rest, present).is_empty().then_some(pools)
}

/// A new load balancer in words.
pub(super) fn summarize(body: &LoadBalancer) -> String {
    let address = match (body.options.private_network_only, body.external_address.as_str()) {
        (true, _) => "internal",
        (false, "") if body.options.ephemeral_address => "ephemeral address",
        (false, "") => "that public IP",
        (false, address) => address,
    };
    let ports = first_few(body.listeners.iter().map(|listener| listener.port));
    let targets = body.target_pools.first().map_or(0, |pool| pool.targets.len());
    let sources = first_few(sources(body));
    format!("{address}; plan {}; ports {ports}; {targets} targets; admit {sources}", body.plan_id)
}

fn find_pool<'a>(balancer: &'a LoadBalancer, name: &str) -> Option<&'a Pool> {
    balancer.target_pools.iter().find(|pool| pool.name == name)
}

/// The source ranges in one spelling. A load balancer holds them as a user once wrote them.
pub(super) fn sources(balancer: &LoadBalancer) -> BTreeSet<String> {
    let masked = |range: &String| {
        range.trim().parse::<IpNet>().map_or_else(|_| range.clone(), |it| it.trunc().to_string())
    };
    match &balancer.options.access_control.allowed_source_ranges[..] {
        [] => set(["0.0.0.0/0".to_owned()]),
        ranges => set(ranges.iter().map(masked)),
    }
}

fn describe_listener(listener: &Listener) -> String {
    let Listener { display_name, port, protocol, target_pool, .. } = listener;
    let (protocol, idle) = (protocol.trim_start_matches("PROTOCOL_"), listener.idle_timeout());
    format!("{display_name} ({protocol} {port} to pool {target_pool}, idle {idle})")
}

fn describe_pool(pool: &Pool) -> String {
    let sticky = if pool.session_persistence.use_source_ip_address { ", by source IP" } else { "" };
    format!("{} (node port {}{sticky})", pool.name, pool.target_port)
}

impl Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.display_name, self.ip)
    }
}

fn exchange<T: Ord + Display>(what: &str, new: &BTreeSet<T>, old: &BTreeSet<T>) -> Vec<String> {
    let sides =
        [("add", first_few(new.difference(old))), ("remove", first_few(old.difference(new)))];
    let changed = sides.into_iter().filter(|(_, items)| !items.is_empty());
    changed.map(|(verb, items)| format!("{verb} {what} {items}")).collect()
}

fn set<T: Ord>(items: impl IntoIterator<Item = T>) -> BTreeSet<T> {
    items.into_iter().collect()
}

#[cfg(test)]
mod tests;
