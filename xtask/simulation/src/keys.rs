//! The labels and annotations that the workload writes and the oracle reads, as the manual spells them.

use sandbox::objects::{name, text};
use serde_json::Value;

pub use sandbox::objects::{ADDRESS_NAME, KEEP_ADDRESS, PAUSED};

pub const NODE_SELECTOR: &str = "ccm.k8s.rs/node-selector";
pub const MAX_MEMBERS: &str = "ccm.k8s.rs/max-members";
pub const DRAIN: &str = "ccm.k8s.rs/drain-cordoned-nodes";
pub const FOLLOW: &str = "ccm.k8s.rs/follow-endpoints";
pub const SLOW_JOBS: &str = "ccm.k8s.rs/slow-jobs";
pub const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
pub const YAWOL_SOURCE_RANGES: &str = "yawol.stackit.cloud/loadBalancerSourceRanges";
pub const LEASEWEB_KEEP: &str = "service.beta.kubernetes.io/cloudstack-load-balancer-keep-ip";
pub const CERTIFICATE: &str = "service.beta.kubernetes.io/cloudstack-load-balancer-ssl-cert-id";
pub const TLS_PORTS: &str = "service.beta.kubernetes.io/cloudstack-load-balancer-ssl-ports";
pub const INTERNAL: &str = "service.beta.kubernetes.io/cloudstack-load-balancer-internal";
pub const ACQUIRING_SINCE: &str = "ccm.k8s.rs/cloudstack-acquiring-since";
pub const KUBE_VIP_ADDRESSES: &str = "kube-vip.io/loadbalancerIPs";

pub const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
pub const UNMANAGED: &str = "ccm.k8s.rs/unmanaged";
/// The one label that Services select Nodes by.
pub const EDGE_POOL: &str = "example.com/edge";

/// A certificate that the cloud does not have.
pub const UNKNOWN_CERTIFICATE: &str = "0b1f6c0e-5a51-4c53-9d0b-7c0f4a3e2d11";
/// How the provider ID of another provider's Node begins.
pub const FOREIGN_SCHEME: &str = "other://";

pub fn annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][key].as_str()
}

pub fn has_label(object: &Value, key: &str) -> bool {
    object["metadata"]["labels"][key].is_string()
}

pub fn namespace(object: &Value) -> &str {
    text(&object["metadata"]["namespace"])
}

pub fn node_of(pod: &Value) -> &str {
    text(&pod["spec"]["nodeName"])
}

/// The key of the one Service that selects a pod.
pub fn service_of(pod: &Value) -> String {
    format!("{}/{}", namespace(pod), text(&pod["metadata"]["labels"]["app"]))
}

/// `namespace/name`
pub fn key_of(object: &Value) -> String {
    format!("{}/{}", namespace(object), name(object))
}
