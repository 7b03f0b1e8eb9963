//! What a Service asks of its balancer, and what Cattle cannot give it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ccm_core::{Error, Problems, Protocol, Result, Service, excerpt};

use crate::api::wire::{Balancer, Host, Route};

pub const PROTOCOL: &str = "tcp";
/// Cattle's health check of the balancer's own container listens here.
const RESERVED_PORT: u16 = 42;

#[derive(Debug, Hash)]
pub struct Desired {
    pub ports: Vec<Port>,
    /// Sorted by node.
    pub members: Vec<Member>,
    /// The Service is refused, so only the balancer's members may change.
    pub is_refused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Port {
    pub port: u16,
    pub node_port: u16,
}

/// A node, and its host's first address.
#[derive(Clone, Debug, Hash)]
pub struct Member {
    pub node: String,
    pub address: IpAddr,
}

impl Desired {
    pub fn new(ports: Vec<Port>, members: Vec<Member>) -> Self {
        Self { ports, members, is_refused: false }
    }

    /// The ports that a balancer has rules for, in place of those of a refused Service.
    pub fn as_served(balancer: &Balancer, members: Vec<Member>) -> Self {
        let port = |route: &Route| {
            let (port, node_port) = (route.source_port.try_into(), route.target_port.try_into());
            Some(Port { port: port.ok()?, node_port: node_port.ok()? })
        };
        let rules = balancer.lb_config.port_rules.iter().filter(|route| route.protocol == PROTOCOL);
        let ports: BTreeSet<Port> = rules.filter_map(port).collect();
        Self { ports: ports.into_iter().collect(), members, is_refused: true }
    }

    /// The entries of `launchConfig.ports`.
    pub fn published_ports(&self) -> Vec<String> {
        self.ports.iter().map(Port::published).collect()
    }
}

impl Port {
    fn published(&self) -> String {
        format!("{0}:{0}/{PROTOCOL}", self.port)
    }
}

/// The Service's ports, or every reason why a balancer could not honour the Service.
pub fn ports(service: &Service) -> Result<Vec<Port>> {
    let spec = &service.spec;
    let mut problems = Problems::default();
    if !spec.load_balancer_ip.is_empty() {
        problems.add("loadBalancerIP cannot be honoured, as a Rancher balancer has its host's address: remove it");
    }
    if !matches!(spec.session_affinity.as_str(), "" | "None") {
        problems.add("sessionAffinity is not supported by Rancher balancers: set it to None");
    }
    let ranges = problems.keep(service.source_ranges()).unwrap_or_default();
    if !ranges.is_empty()
        && !ranges.iter().any(|range| range.prefix_len() == 0 && range.addr().is_ipv4())
    {
        problems.add(
            "loadBalancerSourceRanges cannot be enforced, as a Rancher balancer is open to all: \
             remove the ranges and filter on the hosts",
        );
    }
    if spec.ports.is_empty() {
        problems.add("the Service has no ports: add one");
    }
    for entry in &spec.ports {
        let port = entry.port;
        if entry.protocol != Protocol::Tcp {
            problems.add(format_args!(
                "port {port} is {}, and Rancher balancers carry only TCP",
                entry.protocol
            ));
        }
        if port == RESERVED_PORT {
            problems.add(format_args!(
                "port {port} is reserved for the balancer's health check: choose another"
            ));
        }
        if entry.node_port == 0 {
            problems.add(format_args!(
                "port {port} has no node port to forward to: set allocateLoadBalancerNodePorts"
            ));
        }
    }
    problems.finish()?;
    Ok(spec
        .ports
        .iter()
        .map(|entry| Port { port: entry.port, node_port: entry.node_port })
        .collect())
}

/// Refuses a new port that is taken on a host which runs the balancer. Cattle would accept it, and
/// then try for ever, since it never moves a container because of a port.
pub fn check_free<'a>(
    ports: &[Port],
    balancer: &Balancer,
    hosts: impl Iterator<Item = &'a Host>,
) -> Result<()> {
    let is_new = |port: &&Port| !balancer.launch_config.ports.contains(&port.published());
    let new: BTreeSet<u32> = ports.iter().filter(is_new).map(|it| it.port.into()).collect();
    let carriers: BTreeSet<&String> =
        balancer.public_endpoints.iter().map(|it| &it.host_id).collect();
    let taken = hosts.filter(|host| carriers.contains(&host.id)).flat_map(|host| {
        let others = host.public_endpoints.iter().filter(|it| it.service_id != balancer.id);
        others.filter(|it| new.contains(&it.port)).map(|it| (it.port, &host.hostname))
    });
    taken.min().map_or(Ok(()), |(port, host)| {
        let host = excerpt(host);
        Err(Error::invalid(format!("port {port} is taken on host {host}, which runs the balancer")).remedy(
            "choose another port, or delete the balancer in Rancher to have it made again on another host, at another address",
        ).with_reason("PortConflict"))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(sandbox::seeded())]

        /// The source ranges are the only annotation that is read here.
        #[test]
        fn fuzz_annotations(ranges in r"(0\.0\.0\.0/0|10\.0\.0\.0/8|::/0|[ ,/\n]|.){0,4}", port: u16, node_port: u16) {
            let service = ccm_core::testing::service(json!({
                "metadata": {"annotations": {"service.beta.kubernetes.io/load-balancer-source-ranges": ranges}},
                "spec": {"ports": [{"port": port, "nodePort": node_port}]},
            }));
            match ports(&service) {
                Ok(_) => prop_assert!(!ranges.contains("10.0.0.0/8") || ranges.contains("/0")),
                Err(error) => prop_assert!(!error.to_string().contains('\n')),
            }
        }
    }
}
