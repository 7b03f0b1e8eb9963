//! KubeVirt's `VirtualMachine` and `VirtualMachineInstance`, cut down to what is read. Their labels
//! and annotations can run to kilobytes, so the few that matter become fields and the rest is dropped.

use std::collections::HashMap;

use ccm_core::{Meta, Object, Resource, null_as_default};
use serde::Deserialize;

const GUEST_CLUSTER: &str = "guestcluster.harvesterhci.io/name";

/// A machine, running or not. Its UID is what a provider ID holds.
#[derive(Debug, Deserialize)]
#[serde(from = "Wire")]
pub struct Vm {
    pub meta: Meta,
    /// The guest cluster that it is labelled for; empty if none.
    pub cluster: String,
    pub is_ready: bool,
    pub state: String,
}

/// One run of the VM of the same name.
#[derive(Debug, Deserialize)]
#[serde(from = "Wire")]
pub struct Vmi {
    pub meta: Meta,
    /// The guest cluster that it is labelled for; empty if none.
    pub cluster: String,
    /// Whether Rancher's node driver made it.
    pub is_from_node_driver: bool,
    pub is_running: bool,
    /// Whether it has stopped for good, and so holds no volume.
    pub has_ended: bool,
    pub is_migrating: bool,
    pub region: String,
    pub zone: String,
    /// Its NICs on VM networks, in the order of its spec. The pod network never counts.
    pub nics: Vec<Nic>,
}

/// The guest's name for the interface and its addresses come from the guest agent, late or never.
#[derive(Debug, PartialEq, Eq)]
pub struct Nic {
    pub network: String,
    pub interface: String,
    pub ips: Vec<String>,
}

impl Object for Vm {
    const RESOURCE: Resource =
        Resource::new("kubevirt.io", "v1", "VirtualMachine", "virtualmachines");

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl Object for Vmi {
    const RESOURCE: Resource =
        Resource::new("kubevirt.io", "v1", "VirtualMachineInstance", "virtualmachineinstances");

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

/// The fields of either kind.
#[derive(Deserialize)]
struct Wire {
    metadata: Meta,
    #[serde(default)]
    spec: Spec,
    #[serde(default, deserialize_with = "null_as_default")]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(deserialize_with = "null_as_default")]
    networks: Vec<Network>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Network {
    name: String,
    multus: Option<Multus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Multus {
    network_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    ready: bool,
    printable_status: String,
    phase: String,
    migration_state: Option<Migration>,
    #[serde(deserialize_with = "null_as_default")]
    interfaces: Vec<Interface>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Migration {
    completed: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Interface {
    name: String,
    interface_name: String,
    ip_address: String,
    #[serde(deserialize_with = "null_as_default")]
    ip_addresses: Vec<String>,
}

fn bare(mut meta: Meta) -> Meta {
    (meta.labels, meta.annotations, meta.finalizers) = Default::default();
    meta
}

impl From<Wire> for Vm {
    fn from(Wire { metadata, status, .. }: Wire) -> Self {
        Self {
            cluster: metadata.label(GUEST_CLUSTER).unwrap_or_default().to_owned(),
            is_ready: status.ready,
            state: status.printable_status,
            meta: bare(metadata),
        }
    }
}

impl From<Wire> for Vmi {
    fn from(Wire { metadata, spec, status }: Wire) -> Self {
        let by_name = |interface: Interface| (interface.name.clone(), interface);
        let mut reported: HashMap<_, _> =
            status.interfaces.into_iter().rev().map(by_name).collect();
        let nic = |network: Network| {
            let Interface { interface_name, ip_address, mut ip_addresses, .. } =
                reported.remove(&network.name).unwrap_or_default();
            if ip_addresses.is_empty() && !ip_address.is_empty() {
                ip_addresses = vec![ip_address];
            }
            Some(Nic {
                network: network.multus?.network_name,
                interface: interface_name,
                ips: ip_addresses,
            })
        };
        let annotation = |key| metadata.annotation(key).unwrap_or_default().to_owned();
        Self {
            cluster: metadata.label(GUEST_CLUSTER).unwrap_or_default().to_owned(),
            is_from_node_driver: metadata.label("harvesterhci.io/creator")
                == Some("docker-machine-driver-harvester"),
            is_running: status.phase == "Running" && !metadata.is_terminating(),
            has_ended: matches!(status.phase.as_str(), "Succeeded" | "Failed"),
            is_migrating: status
                .migration_state
                .as_ref()
                .is_some_and(|migration| !migration.completed),
            region: annotation("topology.kubernetes.io/region"),
            zone: annotation("topology.kubernetes.io/zone"),
            nics: spec.networks.into_iter().filter_map(nic).collect(),
            meta: bare(metadata),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::parse;

    #[test]
    fn nics_join_the_spec_to_the_status_and_leave_out_the_pod_network() {
        let vmi: Vmi = parse(json!({
            "metadata": {"name": "a"},
            "spec": {"networks": [
                {"name": "pod", "pod": {}},
                {"name": "one", "multus": {"networkName": "default/one"}},
                {"name": "two", "multus": {"networkName": "default/two"}},
                {"name": "late", "multus": {"networkName": "default/late"}},
            ]},
            "status": {"interfaces": [
                {"name": "two", "interfaceName": "eth2", "ipAddress": "192.0.2.2", "ipAddresses": null},
                {"name": "pod", "ipAddress": "10.52.0.9"},
                {"interfaceName": "cni0", "ipAddress": "10.42.0.1"},
                {"name": "one", "interfaceName": "eth1", "ipAddress": "192.0.2.9", "ipAddresses": ["192.0.2.1"]},
            ]},
        }));
        let nics =
            vmi.nics.iter().map(|nic| format!("{} {} {:?}", nic.network, nic.interface, nic.ips));
        assert_eq!(
            Vec::from_iter(nics),
            [
                r#"default/one eth1 ["192.0.2.1"]"#,
                r#"default/two eth2 ["192.0.2.2"]"#,
                "default/late  []"
            ]
        );
    }

    /// Otherwise one object of a megabyte could take gigabytes.
    #[test]
    fn an_interface_is_kept_once_however_many_networks_name_it() {
        let network = json!({"name": "one", "multus": {}});
        let vmi: Vmi = parse(json!({
            "metadata": {},
            "spec": {"networks": vec![network; 100]},
            "status": {"interfaces": [{"name": "one", "ipAddresses": vec!["192.0.2.1"; 100]}]},
        }));
        assert_eq!(vmi.nics.iter().map(|nic| nic.ips.len()).sum::<usize>(), 100);
    }

    #[test]
    fn a_vm_with_no_status_is_not_ready() {
        let vm: Vm = parse(json!({"metadata": {"name": "a", "annotations": {"large": "text"}}}));
        assert!(!vm.is_ready && vm.meta.annotations.is_empty());
    }
}
