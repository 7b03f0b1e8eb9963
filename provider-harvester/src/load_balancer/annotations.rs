//! The annotations and labels on Services and `LoadBalancer` objects. All are frozen: Harvester,
//! kube-vip, Rancher's UI and the Go controller read them.

use ccm_core::config::Annotation;
use ccm_core::kube_vip;

pub const PREFIX: &str = "cloudprovider.harvesterhci.io/";

pub const IPAM: Annotation = Annotation::new(
    "cloudprovider.harvesterhci.io/ipam",
    "`pool` or `dhcp`",
    "`pool`",
    "Where the address comes from. `dhcp` needs kube-vip's `svc_election` to be false. Fixed once the load balancer has an address",
);
pub const NETWORK: Annotation = Annotation::new(
    "cloudprovider.harvesterhci.io/network",
    "`namespace/name` of a VM network",
    "`--management-network`, else a VM's first network",
    "The network of the address. Fixed once the load balancer has an address",
);
/// A secondary also gets a label of this name, whose value has a dot for the slash.
pub const PRIMARY: Annotation = Annotation::new(
    "cloudprovider.harvesterhci.io/primary-service",
    "`namespace/name` of a Service",
    "none",
    "Share that Service's address, on other ports",
);
pub const PROJECT: Annotation = Annotation::new(
    "cloudprovider.harvesterhci.io/project",
    "text",
    "none",
    "Has no effect. It is passed on as Go does, and Harvester overwrites it",
);
pub const NAMESPACE: Annotation = Annotation::new(
    "cloudprovider.harvesterhci.io/namespace",
    "text",
    "none",
    "Has no effect. It is passed on as Go does, and Harvester overwrites it",
);
pub const VIP: Annotation = Annotation::new(
    kube_vip::ADDRESSES,
    "an IP, or `0.0.0.0` for DHCP",
    "none",
    "Written by the controller: the address for kube-vip to announce",
);
pub const INTERFACE: Annotation = Annotation::new(
    "kube-vip.io/serviceInterface",
    "an interface's name",
    "kube-vip's default",
    "The guest interface for the address. Written by the controller when the network is mapped",
);

pub const ASSIGNED: Annotation = Annotation::new(
    "ccm.k8s.rs/harvester-assigned",
    "written by the controller",
    "none",
    "The Service's UID, and the load balancer whose address it was given. With these the controller recognises a copied Service",
);

pub const POOL: Annotation = Annotation::new(
    "ccm.k8s.rs/pool",
    "the name of an IP pool in Harvester",
    "the pool that Harvester selects",
    "Draw the address from this pool. It does not move a Service that has one",
)
.restricting_access();

pub const ANNOTATIONS: &[Annotation] =
    &[IPAM, NETWORK, POOL, PRIMARY, PROJECT, NAMESPACE, VIP, INTERFACE, ASSIGNED];

/// Labels of a `LoadBalancer`.
pub mod label {
    pub const CLUSTER_ID: &str = "ccm.k8s.rs/cluster-id";
    pub const CLUSTER: &str = "cloudprovider.harvesterhci.io/cluster";
    pub const SERVICE_NAMESPACE: &str = "cloudprovider.harvesterhci.io/serviceNamespace";
    pub const SERVICE_NAME: &str = "cloudprovider.harvesterhci.io/serviceName";
}

/// Annotations of a `LoadBalancer`.
pub mod annotation {
    pub const CLUSTER: &str = "loadbalancer.harvesterhci.io/cluster";
    pub const MANAGEMENT_NETWORK: &str = "cloudprovider.harvesterhci.io/managementNetwork";
    /// What the Service asked for when the object was made. Go's releases up to v0.2.6 wrote none.
    pub const REQUESTED_NETWORK: &str = "cloudprovider.harvesterhci.io/lb-network";
    // Harvester's webhook owns these three once the object exists.
    pub const NETWORK: &str = "loadbalancer.harvesterhci.io/network";
    pub const PROJECT: &str = "loadbalancer.harvesterhci.io/project";
    pub const NAMESPACE: &str = "loadbalancer.harvesterhci.io/namespace";
}
