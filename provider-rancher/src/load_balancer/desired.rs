//! What a Service asks of its balancer, and what Cattle cannot give it.

use std::net::IpAddr;

use ccm_core::{Problems, Protocol, Result, Service};

/// Cattle's health check of the balancer's own container listens here.
const RESERVED_PORT: u16 = 42;

#[derive(Debug, Hash)]
pub struct Desired {
    pub ports: Vec<Port>,
    /// Sorted by node.
    pub members: Vec<Member>,
}

#[derive(Clone, Copy, Debug, Hash)]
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
    /// The entries of `launchConfig.ports`.
    pub fn published_ports(&self) -> Vec<String> {
        self.ports.iter().map(|Port { port, .. }| format!("{port}:{port}/tcp")).collect()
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
