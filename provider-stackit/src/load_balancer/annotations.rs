//! The annotations of a Service, and how each combines with its alias from yawol.

use std::net::Ipv4Addr;

use ccm_core::config::{Annotation, parse_bool, parse_duration};
use ccm_core::{Error, Meta, Result};

const BOOLEAN: &str = "boolean";

pub(crate) const INTERNAL: Annotation = Annotation::new(
    "lb.stackit.cloud/internal-lb",
    BOOLEAN,
    "`false`",
    "Gives the load balancer a private address only. Cannot be changed",
)
.with_aliases(&["yawol.stackit.cloud/internalLB"])
.restricting_access();

pub(super) const EXTERNAL_ADDRESS: Annotation = Annotation::new(
    "lb.stackit.cloud/external-address",
    "IPv4 address",
    "an ephemeral address",
    "A public IP of the project. Naming the present ephemeral address makes it static; no other \
     change is possible",
)
.with_aliases(&["yawol.stackit.cloud/existingFloatingIP"]);

pub(super) const PLAN: Annotation = Annotation::new(
    "lb.stackit.cloud/service-plan-id",
    "`p10`, `p50`, `p250` or `p750`",
    "`p10`",
    "The size of the load balancer",
);

pub(super) const FLAVOR: Annotation = Annotation::new(
    "yawol.stackit.cloud/flavorId",
    "flavor ID",
    "none",
    "Picks the nearest plan when `service-plan-id` is absent",
);

pub(super) const TCP_IDLE_TIMEOUT: Annotation = Annotation::new(
    "lb.stackit.cloud/tcp-idle-timeout",
    "duration up to `1h`",
    "`1h`",
    "When an idle TCP connection is closed",
)
.with_aliases(&["yawol.stackit.cloud/tcpIdleTimeout"])
.changing_in_place();

pub(super) const UDP_IDLE_TIMEOUT: Annotation = Annotation::new(
    "lb.stackit.cloud/udp-idle-timeout",
    "duration up to `2m`",
    "`2m`",
    "When an idle UDP session is forgotten",
)
.with_aliases(&["yawol.stackit.cloud/udpIdleTimeout"])
.changing_in_place();

pub(super) const PROXY_PROTOCOL: Annotation = Annotation::new(
    "lb.stackit.cloud/tcp-proxy-protocol",
    BOOLEAN,
    "`false`",
    "Sends the PROXY protocol on TCP ports",
)
.with_aliases(&["yawol.stackit.cloud/tcpProxyProtocol"]);

pub(super) const PROXY_PORTS: Annotation = Annotation::new(
    "lb.stackit.cloud/tcp-proxy-protocol-ports-filter",
    "comma list of ports",
    "every TCP port",
    "Limits the PROXY protocol to these Service ports; an empty value means none",
)
.with_aliases(&["yawol.stackit.cloud/tcpProxyProtocolPortsFilter"]);

pub(super) const SESSION_PERSISTENCE: Annotation = Annotation::new(
    "lb.stackit.cloud/session-persistence-with-source-ip",
    BOOLEAN,
    "`true` under `sessionAffinity: ClientIP`",
    "Sends each client to the same node",
);

pub(super) const IP_MODE_PROXY: Annotation = Annotation::new(
    "lb.stackit.cloud/ip-mode-proxy",
    BOOLEAN,
    "`true` with the PROXY protocol",
    "Reports `ipMode: Proxy`, so that pods also connect through the load balancer",
);

pub(super) const LISTENER_NETWORK: Annotation = Annotation::new(
    "lb.stackit.cloud/listener-network",
    "network ID",
    "`loadBalancer.networkId`",
    "A separate network to listen on, which STACKIT does not support officially. Cannot be changed",
);

pub(super) const YAWOL_SOURCE_RANGES: Annotation = Annotation::new(
    "yawol.stackit.cloud/loadBalancerSourceRanges",
    "comma list of CIDRs",
    "everyone",
    "Clients that may connect, when `spec.loadBalancerSourceRanges` is empty",
)
.restricting_access();

pub(super) const USE_HEALTH_CHECK: Annotation = Annotation::new(
    "ccm.k8s.rs/use-health-check-node-port",
    BOOLEAN,
    "`true`, unless a port is UDP",
    "With `false`, the load balancer does not ask the service proxy which Nodes should get traffic",
);

pub(super) const USE_LOAD_BALANCER_IP: Annotation = Annotation::new(
    "ccm.k8s.rs/use-load-balancer-ip",
    BOOLEAN,
    "`true`",
    "With `false`, `spec.loadBalancerIP` is ignored",
);

pub(super) const USE_SESSION_AFFINITY: Annotation = Annotation::new(
    "ccm.k8s.rs/use-session-affinity",
    BOOLEAN,
    "`true`",
    "With `false`, `sessionAffinity` is ignored",
);

pub(super) const STORED_LOGIN: Annotation = Annotation::new(
    "ccm.k8s.rs/remote-write-login",
    "written by the controller",
    "none",
    "A salted digest of the remote-write login that STACKIT holds. If you change the value, the controller sends the login again",
);

pub(super) const NAMED_ADDRESS: Annotation = Annotation::new(
    "ccm.k8s.rs/stackit-named-address",
    "written by the controller",
    "none",
    "The named public IP that the Service uses, so that it is found after the load balancer is gone",
);

/// Every annotation, for the reference page.
pub(crate) const ALL: &[Annotation] = &[
    INTERNAL,
    EXTERNAL_ADDRESS,
    PLAN,
    FLAVOR,
    TCP_IDLE_TIMEOUT,
    UDP_IDLE_TIMEOUT,
    PROXY_PROTOCOL,
    PROXY_PORTS,
    SESSION_PERSISTENCE,
    IP_MODE_PROXY,
    LISTENER_NETWORK,
    YAWOL_SOURCE_RANGES,
    USE_HEALTH_CHECK,
    USE_LOAD_BALANCER_IP,
    USE_SESSION_AFFINITY,
    STORED_LOGIN,
    NAMED_ADDRESS,
];

/// yawol's settings that have no counterpart.
pub(crate) const UNSUPPORTED: [&str; 12] = [
    "yawol.stackit.cloud/imageId",
    "yawol.stackit.cloud/defaultNetworkID",
    "yawol.stackit.cloud/floatingNetworkID",
    "yawol.stackit.cloud/skipCloudControllerDefaultNetworkID",
    "yawol.stackit.cloud/availabilityZone",
    "yawol.stackit.cloud/debug",
    "yawol.stackit.cloud/debugsshkey",
    "yawol.stackit.cloud/replicas",
    "yawol.stackit.cloud/logForward",
    "yawol.stackit.cloud/logForwardLokiURL",
    "yawol.stackit.cloud/serverGroupPolicy",
    "yawol.stackit.cloud/additionalNetworks",
];

/// Gardener sets it on Services, and the Go controller once chose its Services by it.
pub(crate) const YAWOL_CLASS: &str = "yawol.stackit.cloud/className";

/// Reads an annotation whose alias, if both are present, must be the same text.
pub(super) fn same_text<'a>(annotation: &Annotation, service: &'a Meta) -> Result<Option<&'a str>> {
    match annotation.entries(service).collect::<Vec<_>>()[..] {
        [(name, first), (alias, second)] if first != second => Err(disagreement(name, alias)),
        _ => Ok(annotation.get(service)),
    }
}

/// Reads an annotation whose alias, if both are present, must have the same value.
///
/// yawol passed over values that it could not read, and Services that have one are live. So a bad
/// value under the alias alone is no error: it is handed to `ignored`, and reads as absent.
pub(super) fn same_value<T: Default + PartialEq>(
    annotation: &Annotation,
    service: &Meta,
    parse: fn(&str) -> Result<T>,
    ignored: impl FnOnce(Error),
) -> Result<Option<T>> {
    let first = annotation.parse(service, parse);
    match annotation.entries(service).collect::<Vec<_>>()[..] {
        [(name, _), (alias, text)] => match first? {
            value if value == Some(parse(text).unwrap_or_default()) => Ok(value),
            _ => Err(disagreement(name, alias)),
        },
        [(alias, _)] if alias != annotation.name() => Ok(first.map_err(ignored).ok().flatten()),
        _ => first,
    }
}

fn disagreement(name: &str, alias: &str) -> Error {
    Error::invalid(format!("annotations {name} and {alias} disagree")).remedy("remove the second")
}

pub(super) fn switch(annotation: &Annotation, service: &Meta) -> Result<Option<bool>> {
    annotation.parse(service, parse_bool)
}

/// A duration in whole seconds. A half rounds to even, which is what live listeners hold.
pub(super) fn parse_seconds(text: &str) -> Result<u64> {
    Ok(parse_duration(text)?.as_secs_f64().round_ties_even() as u64)
}

pub(super) fn parse_ipv4(text: &str) -> Result<Ipv4Addr> {
    let refusal = |_| Error::invalid("not an IPv4 address").remedy("write one such as 192.0.2.10");
    text.parse().map_err(refusal)
}

pub(super) fn parse_ports(text: &str) -> Result<Vec<u16>> {
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let port = |item: &str| item.parse().ok().filter(|_| !item.starts_with('+'));
    text.split(',').map(str::trim).map(port).collect::<Option<_>>().ok_or_else(|| {
        Error::invalid("not a list of ports up to 65535").remedy("write one such as 80,443")
    })
}
