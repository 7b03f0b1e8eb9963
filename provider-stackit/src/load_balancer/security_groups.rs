//! Whether the servers' security groups let a load balancer reach its targets. Pure.
//!
//! STACKIT calls a load balancer ready even if they do not. It makes a group that would, but often
//! leaves it to the user to attach that.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::{Diagnosis, Hop, Notice, excerpt, first_few};
use ipnet::IpNet;

use crate::api::wire::{Listener, LoadBalancer, Pool, Rule, SecurityGroup, Target};
use crate::instances::Interfaces;

/// The reason of the condition and of the Warning.
const UNREACHABLE: &str = "TargetsUnreachable";

/// What we may read of the servers' security groups. The default knows nothing.
#[derive(Clone, Default)]
pub(crate) struct SecurityGroups {
    interfaces: Arc<Interfaces>,
    /// By the ID of their group.
    rules: HashMap<String, Vec<Rule>>,
    /// Whether the latest listing failed, so that the next may show more. A forbidden one never does.
    pub(super) has_failed: bool,
}

/// A port on the targets.
#[derive(Clone, Copy)]
pub(super) struct Port {
    pub number: u16,
    pub is_udp: bool,
}

/// A port that some targets keep closed.
struct Closed<'a> {
    port: Port,
    targets: Vec<&'a Target>,
    is_everywhere: bool,
}

impl SecurityGroups {
    pub(super) fn new(interfaces: Arc<Interfaces>, groups: Vec<SecurityGroup>) -> Self {
        let rules = groups.into_iter().filter_map(|group| Some((group.id, group.rules?)));
        Self { interfaces, rules: rules.collect(), has_failed: false }
    }

    pub(super) fn after_failure(earlier: Option<&Self>) -> Self {
        Self { has_failed: true, ..earlier.cloned().unwrap_or_default() }
    }

    /// Whether the load balancer reaches this port of a target, or `None` if we cannot tell.
    pub(super) fn admit(&self, balancer: &LoadBalancer, ip: IpAddr, port: Port) -> Option<bool> {
        let Some(groups) = self.interfaces.get(&ip)? else { return Some(true) };
        let admits = |id| {
            self.rules
                .get(id)
                .is_some_and(|rules| rules.iter().any(|it| matches(it, balancer, ip, port)))
        };
        if groups.contains(&balancer.target_security_group.id) || groups.iter().any(admits) {
            return Some(true);
        }
        groups.iter().all(|id| self.rules.contains_key(id)).then_some(false)
    }

    /// Whether every target is known to be reached.
    pub(super) fn admit_all(&self, balancer: &LoadBalancer) -> bool {
        ports(balancer).all(|(pool, port)| {
            pool.targets.iter().all(|it| self.admit(balancer, it.ip, port) == Some(true))
        })
    }

    /// Whether it shows servers, but not every one of the targets.
    pub(super) fn lack_some(&self, targets: &[Target]) -> bool {
        !self.interfaces.is_empty()
            && targets.iter().any(|it| !self.interfaces.contains_key(&it.ip))
    }

    /// Whether to ask STACKIT to attach its group to the targets of a new load balancer. That cannot
    /// be changed later and rules out targets on other networks, so it is asked only where it helps.
    pub(super) fn are_to_be_assigned(&self, new: &LoadBalancer) -> bool {
        let is_local =
            |pool: &Pool| pool.targets.iter().all(|it| self.interfaces.contains_key(&it.ip));
        new.networks.len() == 1 && new.target_pools.iter().all(is_local) && !self.admit_all(new)
    }

    /// Whether some target is known to keep the load balancer out.
    pub(super) fn keep_out(&self, balancer: &LoadBalancer) -> bool {
        self.closed(balancer).is_some()
    }

    /// Fails if a port reaches no target, and gives a Warning if it misses some.
    pub(super) fn check(&self, balancer: &LoadBalancer) -> Result<Option<Notice>, Diagnosis> {
        let Some(Closed { port, targets, is_everywhere }) = self.closed(balancer) else {
            return Ok(None);
        };
        let (protocol, number) = (if port.is_udp { "UDP" } else { "TCP" }, port.number);
        let nodes = excerpt(&first_few(targets.iter().map(|it| &it.display_name)));
        let problem = format!(
            "the security groups of {nodes} keep the load balancer from port {number}/{protocol}"
        );
        let outage = Diagnosis::outage(Hop::Members, UNREACHABLE, problem, remedy(balancer));
        if is_everywhere {
            Err(outage)
        } else {
            Ok(Some(Notice::warning(UNREACHABLE, outage.message)))
        }
    }

    /// The port that is closed on the most targets. Until the load balancer has settled, STACKIT may
    /// still attach its group.
    fn closed<'a>(&self, balancer: &'a LoadBalancer) -> Option<Closed<'a>> {
        let closed = ports(balancer).map(|(pool, port)| {
            let is_closed = |it: &&Target| self.admit(balancer, it.ip, port) == Some(false);
            let targets = Vec::from_iter(pool.targets.iter().filter(is_closed));
            Closed { port, is_everywhere: targets.len() == pool.targets.len(), targets }
        });
        let is_settled = [LoadBalancer::READY, LoadBalancer::ERROR].contains(&&*balancer.status);
        closed.filter(|it| is_settled && !it.targets.is_empty()).max_by_key(|it| it.targets.len())
    }
}

pub(super) fn remedy(balancer: &LoadBalancer) -> String {
    match excerpt(&balancer.target_security_group.id).as_str() {
        "" => "open the node ports to the load balancer's network".to_owned(),
        group => format!("attach the security group {group} to the nodes' servers"),
    }
}

/// Each pool with the port that its traffic goes to, and with the one that its health check probes.
fn ports(balancer: &LoadBalancer) -> impl Iterator<Item = (&Pool, Port)> {
    balancer.target_pools.iter().flat_map(|pool| {
        let is_udp = balancer
            .listeners
            .iter()
            .filter(|it| it.target_pool == pool.name)
            .any(Listener::is_udp);
        let probed = pool.probed_port().map(|number| Port { number, is_udp: false });
        probed
            .into_iter()
            .chain([Port { number: pool.target_port, is_udp }])
            .map(move |port| (pool, port))
    })
}

/// STACKIT does not say from which address a load balancer connects, only that it is on the
/// targets' network. So a range counts if it has the target or the load balancer's private address.
fn matches(rule: &Rule, balancer: &LoadBalancer, target: IpAddr, port: Port) -> bool {
    let (name, number) = if port.is_udp { ("udp", 17) } else { ("tcp", 6) };
    let has_protocol = rule.protocol.as_ref().is_none_or(|it| {
        it.name.as_ref().map_or(it.number.is_none_or(|it| it == number), |it| it == name)
    });
    let sources = [Some(target), balancer.private_address.parse().ok()];
    let has_source = |range: IpNet| sources.iter().flatten().any(|ip| range.contains(ip));
    rule.direction == "ingress"
        && (rule.ethertype.as_deref() == Some("IPv6")) == target.is_ipv6()
        && has_protocol
        && rule.port_range.as_ref().is_none_or(|it| (it.min..=it.max).contains(&port.number))
        && rule.ip_range.as_ref().and_then(|it| it.parse().ok()).is_none_or(has_source)
        && rule
            .remote_security_group_id
            .as_ref()
            .is_none_or(|id| *id == balancer.load_balancer_security_group.id)
}

#[cfg(test)]
mod tests {
    use sandbox::objects::merged;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_rule_admits_the_load_balancer_only_if_each_of_its_parts_does() {
        let balancer = json!({"name": "a", "privateAddress": "10.0.9.9", "loadBalancerSecurityGroup": {"id": "lb"}});
        let (balancer, target) = (serde_json::from_value(balancer).unwrap(), [10, 0, 0, 1].into());
        for (patch, expected) in [
            (json!({}), true),
            (json!({"direction": "egress"}), false),
            (json!({"ethertype": "IPv6"}), false),
            (json!({"protocol": {"name": "tcp", "number": 6}}), true),
            (json!({"protocol": {"name": "udp"}}), false),
            (json!({"protocol": {"number": 6}}), true),
            (json!({"protocol": {"number": 17}}), false),
            (json!({"portRange": {"min": 30000, "max": 30080}}), true),
            (json!({"portRange": {"min": 22, "max": 22}}), false),
            (json!({"ipRange": "10.0.0.0/24"}), true),
            (json!({"ipRange": "10.0.9.9/32"}), true),
            (json!({"ipRange": "10.244.0.0/16"}), false),
            (json!({"remoteSecurityGroupId": "lb"}), true),
            (json!({"remoteSecurityGroupId": "nodes"}), false),
        ] {
            let rule = merged(json!({"direction": "ingress"}), patch);
            let port = Port { number: 30080, is_udp: false };
            let parsed = serde_json::from_value(rule.clone()).unwrap();
            assert_eq!(matches(&parsed, &balancer, target, port), expected, "{rule}");
        }
    }
}
