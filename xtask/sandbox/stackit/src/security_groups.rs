//! The servers' security groups. Every interface has the nodes' own group, and may have the one that
//! a load balancer makes for its targets.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use serde_json::{Value, json};

use crate::balancers::{Balancer, Balancers};
use crate::{NETWORK, Nic};

const NODES: &str = "5ec00000-0000-4000-8000-a00000000000";

impl Balancers {
    fn open_ports(&self) -> RangeInclusive<u16> {
        self.settings.open_ports.clone().unwrap_or(1..=u16::MAX)
    }

    fn assigns_to(&self, balancer: &Balancer, nic: &Nic) -> bool {
        let mut targets = balancer.spec.target_pools.iter().flat_map(|pool| &pool.targets);
        !(balancer.spec.disable_target_security_group_assignment || self.settings.assigns_no_groups)
            && nic.network_id == NETWORK
            && targets.any(|target| nic.has(target.ip))
    }

    pub fn groups_of(&self, nic: &Nic) -> Vec<String> {
        let assigned = self.by_name.values().filter(|it| self.assigns_to(it, nic));
        let own = nic.security_groups.iter().cloned().chain([NODES.to_owned()]);
        own.chain(assigned.map(Balancer::target_group)).collect()
    }

    pub fn reaches(&self, balancer: &Balancer, nic: &Nic, port: u16) -> bool {
        self.open_ports().contains(&port) || self.groups_of(nic).contains(&balancer.target_group())
    }

    pub fn list_security_groups(&self) -> Value {
        let (min, max) = self.open_ports().into_inner();
        let open = |name| {
            json!({
                "direction": "ingress", "ethertype": "IPv4", "protocol": {"name": name},
                "portRange": {"min": min, "max": max},
            })
        };
        let among_nodes = json!({"direction": "ingress", "remoteSecurityGroupId": NODES});
        let rules = json!([{"direction": "egress"}, among_nodes, open("tcp"), open("udp")]);
        let of_balancers = self
            .by_name
            .values()
            .map(|it| json!({"id": it.target_group(), "name": "backend-port", "rules": []}));
        let nodes = json!({"id": NODES, "name": "nodes", "rules": rules});
        json!({"items": Value::from_iter(of_balancers.chain([nodes]))})
    }
}

impl Nic {
    pub(crate) fn has(&self, ip: IpAddr) -> bool {
        self.ipv4.iter().chain(&self.ipv6).any(|it| it.parse() == Ok(ip))
    }
}
