//! What the caller's account may do.

/// All that the "Project Kubernetes Service Role" allows, of the commands that are simulated.
pub(crate) const FOR_KUBERNETES_SERVICE: [&str; 19] = [
    "queryAsyncJobResult",
    "listVirtualMachines",
    "listNetworks",
    "listPublicIpAddresses",
    "associateIpAddress",
    "disassociateIpAddress",
    "listLoadBalancerRules",
    "createLoadBalancerRule",
    "updateLoadBalancerRule",
    "deleteLoadBalancerRule",
    "listLoadBalancerRuleInstances",
    "assignToLoadBalancerRule",
    "removeFromLoadBalancerRule",
    "listFirewallRules",
    "createFirewallRule",
    "deleteFirewallRule",
    "listNetworkACLs",
    "createNetworkACL",
    "deleteNetworkACL",
];

/// The role of the key's account.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Sees hypervisor names, may edit global ACL lists, and is never throttled.
    RootAdmin,
    /// The stock role of a tenant.
    User,
    /// What the CloudStack Kubernetes Service gives a cluster in a project, from 4.19.3 and 4.20.1.
    KubernetesService,
}

impl Role {
    pub(crate) fn allows(self, command: &str) -> bool {
        match self {
            Self::RootAdmin => true,
            _ if command == "listManagementServersMetrics" => false,
            Self::User => true,
            Self::KubernetesService => FOR_KUBERNETES_SERVICE.contains(&command),
        }
    }
}
