//! Harvester's objects as plain JSON: where they live, their keys, and a VM to make tests from.

use sandbox::objects::text;
use serde_json::{Value, json};

/// The one Harvester namespace that the guest cluster lives in.
pub const NAMESPACE: &str = "tenant";
/// The guest cluster's name, on its VMs and in `--cluster-name`.
pub const CLUSTER: &str = "guest";
/// The network of a VM's first NIC, whose guest interface is `enp1s0`.
pub const NETWORK: &str = "default/vlan1";

/// The API path of the namespace's `VirtualMachine` objects.
pub const VMS: &str = "/apis/kubevirt.io/v1/namespaces/tenant/virtualmachines";
/// The API path of the namespace's `VirtualMachineInstance` objects.
pub const VMIS: &str = "/apis/kubevirt.io/v1/namespaces/tenant/virtualmachineinstances";
/// The API path of the namespace's `LoadBalancer` objects.
pub const BALANCERS: &str =
    "/apis/loadbalancer.harvesterhci.io/v1beta1/namespaces/tenant/loadbalancers";

pub(crate) const CREATOR: &str = "harvesterhci.io/creator";
pub(crate) const NODE_DRIVER: &str = "docker-machine-driver-harvester";
pub(crate) const GUEST_CLUSTER: &str = "guestcluster.harvesterhci.io/name";
/// Where a simulated VMI keeps the hostname that its guest agent reports.
pub(crate) const HOSTNAME: &str = "sandbox.ccm.k8s.rs/hostname";

pub(crate) fn label<'a>(object: &'a Value, key: &str) -> &'a str {
    text(&object["metadata"]["labels"][key])
}

pub(crate) fn annotation<'a>(object: &'a Value, key: &str) -> &'a str {
    text(&object["metadata"]["annotations"][key])
}

pub(crate) fn is_terminating(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

/// A VM as Rancher's node driver makes it.
#[derive(Clone, Debug)]
pub struct Vm {
    /// The name of the VM and of its VMI.
    pub name: String,
    /// The guest cluster that it is labelled for.
    pub cluster: String,
    /// What the guest agent calls the machine, or `None` while no agent responds.
    pub hostname: Option<String>,
    /// The addresses of its NIC.
    pub ips: Vec<String>,
    /// The zone of its host.
    pub zone: String,
}

impl Vm {
    /// A VM of the guest cluster whose hostname is its name.
    pub fn new(name: &str, ip: &str) -> Self {
        Self {
            name: name.into(),
            cluster: CLUSTER.into(),
            hostname: Some(name.into()),
            ips: vec![ip.into()],
            zone: "north-1".into(),
        }
    }

    fn labels(&self) -> Value {
        json!({ CREATOR: NODE_DRIVER, GUEST_CLUSTER: self.cluster })
    }

    fn template() -> Value {
        json!({
            "domain": { "devices": {} },
            "networks": [{ "name": "nic-0", "multus": { "networkName": NETWORK } }],
        })
    }

    pub(crate) fn machine(&self) -> Value {
        json!({
            "apiVersion": "kubevirt.io/v1",
            "kind": "VirtualMachine",
            "metadata": { "name": self.name, "labels": self.labels() },
            "spec": { "runStrategy": "RerunOnFailure", "template": { "spec": Self::template() } },
            "status": { "created": true, "ready": true, "printableStatus": "Running" },
        })
    }

    pub(crate) fn instance(&self) -> Value {
        let mut annotations = json!({
            "topology.kubernetes.io/region": "north",
            "topology.kubernetes.io/zone": self.zone,
        });
        if let Some(hostname) = &self.hostname {
            annotations[HOSTNAME] = json!(hostname);
        }
        // The address and the interface's name both come from the guest agent.
        let interface = match self.ips.first() {
            Some(first) => json!({
                "name": "nic-0", "interfaceName": "enp1s0", "ipAddress": first, "ipAddresses": self.ips,
            }),
            None => json!({ "name": "nic-0" }),
        };
        json!({
            "apiVersion": "kubevirt.io/v1",
            "kind": "VirtualMachineInstance",
            "metadata": { "name": self.name, "labels": self.labels(), "annotations": annotations },
            "spec": Self::template(),
            "status": { "phase": "Running", "interfaces": [interface] },
        })
    }
}
