//! What a Service asks of its balancer, and what Cattle cannot give it.

use ccm_core::ipnet::IpNet;
use ccm_core::{Error, Notice, Problems, Protocol, Result, Service, ServicePort};

use super::ranges::Ranges;

pub const PROTOCOL: &str = "tcp";
/// Cattle's health check of the balancer's own container listens here.
const RESERVED_PORT: u16 = 42;

#[derive(Debug, Default)]
pub struct Spec {
    /// Those that a balancer can carry.
    pub ports: Vec<Port>,
    /// Whether each client is to stay with one member.
    pub is_sticky: bool,
    /// The clients that may connect.
    pub ranges: Ranges,
    /// Every reason why a balancer cannot honour the Service.
    pub refusal: Option<Error>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    pub port: u16,
    pub node_port: u16,
}

impl Port {
    /// Its entry in `launchConfig.ports`.
    pub fn published(&self) -> String {
        format!("{0}:{0}/{PROTOCOL}", self.port)
    }

    pub fn all_published(ports: &[Self]) -> Vec<String> {
        ports.iter().map(Self::published).collect()
    }
}

/// For `check -f`.
pub fn check(service: &Service) -> Result<Vec<Notice>> {
    let spec = Spec::new(service, &service.source_ranges()?);
    spec.refusal.clone().map_or_else(|| Ok(Vec::from_iter(spec.notice())), Err)
}

impl Spec {
    pub fn new(service: &Service, ranges: &[IpNet]) -> Self {
        let (spec, mut problems) = (&service.spec, Problems::default());
        if !spec.load_balancer_ip.is_empty() {
            problems.add("loadBalancerIP cannot be honoured, as a Rancher balancer has its host's address: remove it");
        }
        if spec.ports.is_empty() {
            problems.add("the Service has no ports: add one");
        }
        let ports = spec.ports.iter().filter_map(|it| problems.keep(carried(it))).collect();
        let (is_sticky, ranges) = (spec.session_affinity == "ClientIP", Ranges::of_service(ranges));
        Self { ports, is_sticky, ranges, refusal: problems.finish().err() }
    }

    pub fn notice(&self) -> Option<Notice> {
        let message = "Every source range is IPv6, and a Rancher balancer has an IPv4 address, so it admits nobody";
        self.ranges.is_nobody().then(|| Notice::warning("NoClientAdmitted", message))
    }
}

fn carried(&ServicePort { port, node_port, protocol, .. }: &ServicePort) -> Result<Port, String> {
    let problem = if protocol != Protocol::Tcp {
        &format!("is {protocol}, and Rancher balancers carry only TCP: remove the port")
    } else if port == RESERVED_PORT {
        "is reserved for the balancer's health check: choose another"
    } else if node_port == 0 {
        "has no node port to forward to: set allocateLoadBalancerNodePorts"
    } else {
        return Ok(Port { port, node_port });
    };
    Err(format!("port {port} {problem}"))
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
            match check(&service) {
                Ok(_) => {
                    let is_open = Spec::new(&service, &service.source_ranges().unwrap()).ranges.is_everyone();
                    prop_assert!(!is_open || !ranges.contains("10.0.0.0/8") || ranges.contains("/0"));
                }
                Err(error) => prop_assert!(!error.to_string().contains('\n')),
            }
        }
    }
}
