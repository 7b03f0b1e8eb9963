//! The Service annotations that this provider reads or writes.

use ccm_core::config::Annotation;

pub const PROXY_PROTOCOL: Annotation = Annotation::new(
    "service.beta.kubernetes.io/cloudstack-load-balancer-proxy-protocol",
    "`true`, `false`",
    "`false`",
    "Send the PROXY protocol on TCP ports. Any other value gives a Warning and leaves existing rules as they are",
);

pub const HOSTNAME: Annotation = Annotation::new(
    "service.beta.kubernetes.io/cloudstack-load-balancer-hostname",
    "DNS name",
    "none",
    "Shown in the status in place of the address, so that traffic from pods also passes the load balancer",
);

pub const SOURCE_CIDRS: Annotation = Annotation::new(
    "service.beta.kubernetes.io/cloudstack-load-balancer-source-cidrs",
    "comma list of CIDRs",
    "everyone",
    "Clients that the load balancer rules admit. With source ranges too, a client must be in both",
);

pub const ACQUIRED: Annotation = Annotation::new(
    "service.beta.kubernetes.io/cloudstack-load-balancer-ip-associated-by-controller",
    "`true`",
    "none",
    "Set by the controller when it acquires `spec.loadBalancerIP`. Remove it to keep the address after the Service",
);

pub const ACQUIRING_SINCE: Annotation = Annotation::new(
    "ccm.k8s.rs/cloudstack-acquiring-since",
    "RFC 3339 time",
    "none",
    "Set by the controller while it acquires an address, so that the address is found after a crash",
);

pub const ALL: &[Annotation] = &[PROXY_PROTOCOL, HOSTNAME, SOURCE_CIDRS, ACQUIRED, ACQUIRING_SINCE];
