//! The Service annotations that this provider reads or writes.

use ccm_core::Service;
use ccm_core::config::Annotation;
use k8s_openapi::jiff::Timestamp;

pub const PREFIX: &str = "service.beta.kubernetes.io/cloudstack-";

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
)
.restricting_access();

pub const ACQUIRED: Annotation = Annotation::new(
    "service.beta.kubernetes.io/cloudstack-load-balancer-ip-associated-by-controller",
    "`true`",
    "none",
    "Set by the controller when it acquires `spec.loadBalancerIP`. Remove it to keep the address after the Service is deleted",
);

pub const ACQUIRING_SINCE: Annotation = Annotation::new(
    "ccm.k8s.rs/cloudstack-acquiring-since",
    "RFC 3339 time",
    "none",
    "Set by the controller while it acquires an address. After a crash, the controller uses this time to find the job and its address",
);

pub const INTERNAL: Annotation = Annotation::new(
    "service.beta.kubernetes.io/cloudstack-load-balancer-internal",
    "boolean",
    "`false`",
    "Serve on an address of the Nodes' VPC tier, which must offer internal load balancers. Cannot be changed",
)
.restricting_access();

pub const STICKINESS: Annotation = Annotation::new(
    "service.beta.kubernetes.io/cloudstack-load-balancer-stickiness-method-name",
    "`LbCookie` or `SourceBased`",
    "none",
    "Send each client to the same Node. `LbCookie` is only for ports that have `appProtocol: http`, or on which TLS ends",
);

pub const STICKINESS_PARAMETERS: Annotation = Annotation::new(
    "service.beta.kubernetes.io/cloudstack-load-balancer-stickiness-method-param",
    "comma list of `key=value`",
    "the router's",
    "For `LbCookie`: `cookie-name`, `mode`, `domain`, `nocache`, `indirect`, `postonly`. For `SourceBased`: `tablesize`, `expire`",
);

pub const CERTIFICATE: Annotation = Annotation::new(
    "service.beta.kubernetes.io/cloudstack-load-balancer-ssl-cert-id",
    "UUID",
    "none",
    "End TLS at the load balancer with this certificate, and send plain HTTP to the Nodes",
);

pub const TLS_PORTS: Annotation = Annotation::new(
    "service.beta.kubernetes.io/cloudstack-load-balancer-ssl-ports",
    "comma list of port numbers or names",
    "`443`",
    "The ports on which TLS ends",
);

/// Services hold it, so its form never changes.
pub const APPLIED: Annotation = Annotation::new(
    "ccm.k8s.rs/cloudstack-applied",
    "written by the controller",
    "none",
    "The stickiness and TLS ports that the controller has set, and the ports whose rule it is replacing. The controller removes only the settings that are recorded here",
);

pub const ADDRESS: Annotation = Annotation::new(
    "service.beta.kubernetes.io/cloudstack-load-balancer-address",
    "IPv4 address",
    "none",
    "From leaseweb's controller. Acts like `spec.loadBalancerIP`, which is used if both are set",
);

pub const KEEP_IP: Annotation = Annotation::new(
    "service.beta.kubernetes.io/cloudstack-load-balancer-keep-ip",
    "boolean",
    "`false`",
    "From leaseweb's controller. Acts like `ccm.k8s.rs/keep-address`",
);

pub const KEEP_ALIASES: &[&str] = &[KEEP_IP.name()];

/// The id of the address, which leaseweb's controller writes. It releases that address with the Service.
pub const ADDRESS_ID: &str = "service.beta.kubernetes.io/cloudstack-load-balancer-id";

/// leaseweb's controller writes these for its own use.
pub const IGNORED: &[&str] =
    &[ADDRESS_ID, "service.beta.kubernetes.io/cloudstack-load-balancer-network-id"];

pub const ALL: &[Annotation] = &[
    PROXY_PROTOCOL,
    HOSTNAME,
    SOURCE_CIDRS,
    INTERNAL,
    STICKINESS,
    STICKINESS_PARAMETERS,
    CERTIFICATE,
    TLS_PORTS,
    ADDRESS,
    KEEP_IP,
    ACQUIRED,
    ACQUIRING_SINCE,
    APPLIED,
];

/// When the Service asked for an address, unless it has been served since.
pub fn asked_at(service: &Service) -> Option<Timestamp> {
    ACQUIRING_SINCE.get(&service.metadata)?.parse().ok()
}

/// The entries of [`APPLIED`].
pub fn applied(service: &Service) -> impl Iterator<Item = &str> {
    APPLIED.get(&service.metadata).unwrap_or_default().split(',').filter(|it| !it.is_empty())
}

/// The address that the Service asks for by number, as it is written; empty if none.
pub fn requested(service: &Service) -> &str {
    match service.spec.load_balancer_ip.as_str() {
        "" => ADDRESS.get(&service.metadata).unwrap_or_default().trim(),
        ip => ip,
    }
}
