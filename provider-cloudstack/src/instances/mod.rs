//! Finds a Node's VM, and says what the Node should show of it.

pub mod inventory;
pub mod provider_id;

use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::{
    AddressKind, Error, Freshness, Instance, Instances, Node, NodeAddress, Presence, Result,
    async_trait, label_value,
};
use tokio::time::Instant;

pub use self::inventory::Inventory;
use self::provider_id::Reference;
use crate::api::{Api, Vm, is_uuid};

const LONGEST_LABEL: usize = 63;

pub struct Machines {
    pub api: Arc<Api>,
    pub inventory: Arc<Inventory>,
    /// The configured region of every Node.
    pub region: Option<String>,
}

#[async_trait]
impl Instances for Machines {
    async fn lookup(&self, node: &Node, freshness: Freshness) -> Result<Presence> {
        let since = match (Reference::parse(&node.spec.provider_id), freshness) {
            (Reference::Foreign, _) => return Ok(Presence::NotOurs),
            (Reference::Id(id), Freshness::Direct) if is_uuid(id) => {
                let vm = self.api.get(&id.to_ascii_lowercase(), &[inventory::DETAILS]).await?;
                return vm.map_or(Ok(Presence::Gone), |vm| self.presence(node, &vm));
            }
            (_, Freshness::Direct) => Instant::now(),
            (_, Freshness::Since(since)) => since,
        };
        match self.inventory.since(since).await?.of_node(node)? {
            Some(vm) if !vm.is_destroyed() => self.presence(node, vm),
            _ => Ok(Presence::Unlisted),
        }
    }

    async fn list(&self) -> Result<Vec<Instance>> {
        let vms = self.inventory.since(Instant::now()).await?;
        let mut instances: Vec<_> =
            vms.iter().map(|vm| instance(vm, self.region.as_deref(), &[])).collect();
        instances.sort_by(|a, b| (&a.name, &a.provider_id).cmp(&(&b.name, &b.provider_id)));
        Ok(instances)
    }
}

impl Machines {
    fn presence(&self, node: &Node, vm: &Vm) -> Result<Presence> {
        if vm.is_destroyed() {
            Ok(Presence::Gone)
        } else if vm.nics.is_empty() {
            let name = &vm.name;
            Err(Error::transient(format!("VM {name} has no NIC, so its Node can have no address")))
        } else {
            // The controller reports an annotation that cannot be read.
            let node_ips = node.provided_ips().unwrap_or_default();
            let mut instance = instance(vm, self.region.as_deref(), &node_ips);
            instance.addresses.extend(vm.hypervisor.as_ref().and_then(|_| restored_hostname(node)));
            Ok(instance.into())
        }
    }
}

/// With an admin's key, the Go controller replaced a Node's `Hostname` with the name of a hypervisor.
/// The core would keep that, so the kubelet's own is given in its place.
fn restored_hostname(node: &Node) -> Option<NodeAddress> {
    let own = node.metadata.label("kubernetes.io/hostname").unwrap_or(node.name());
    let mut shown = node.status.addresses.iter().filter(|it| it.kind == AddressKind::Hostname);
    shown.any(|it| it.address != own).then(|| NodeAddress::hostname(own))
}

/// Unlike the Go controller, it gives no `Hostname` address: a VM's `hostname` is its hypervisor's.
/// An IPv6 address or a further NIC counts only if the kubelet's `--node-ip` names it, so that no Node
/// gains an address.
fn instance(vm: &Vm, region: Option<&str>, node_ips: &[IpAddr]) -> Instance {
    let mut ips = vm.nics.iter().flat_map(|nic| [&nic.ip, &nic.ipv6]);
    let first = ips.next().into_iter().flatten().map(NodeAddress::internal);
    let named = ips.filter_map(|ip| ip.as_ref()?.parse().ok()).filter(|ip| node_ips.contains(ip));
    let internal = first.chain(named.map(NodeAddress::internal));
    let mut instance = Instance::new(provider_id::of_vm(&vm.id), &vm.name);
    instance.addresses = internal.chain(vm.public_ip.as_ref().map(NodeAddress::external)).collect();
    instance.addresses.retain(|address| !address.address.is_empty());
    instance.is_stopped = vm.state == "Stopped";
    instance.state.clone_from(&vm.state);
    // Dropping even `-` and `.` is the Go controller's rule, on which node selectors depend.
    instance.instance_type =
        vm.offering.chars().filter(char::is_ascii_alphanumeric).take(LONGEST_LABEL).collect();
    instance.zone = label(&vm.zone);
    instance.region = label(region.unwrap_or(&vm.zone));
    instance
}

/// A name of which nothing would be left stays as it is, so that the core can warn of it.
fn label(name: &str) -> String {
    Some(label_value(name, '_'))
        .filter(|value| !value.is_empty())
        .unwrap_or_else(|| name.to_owned())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn described(vm: serde_json::Value, region: Option<&str>) -> Instance {
        instance(&serde_json::from_value(vm).unwrap(), region, &[])
    }

    #[test]
    fn addresses_are_the_first_nics_and_the_static_nat_one() {
        let nics =
            json!([{"ipaddress": "10.1.0.5", "ip6address": "fd00::5"}, {"ipaddress": "10.0.0.5"}]);
        let plain = described(json!({"nic": nics, "hostname": "hypervisor-7"}), None);
        assert_eq!(plain.addresses, [NodeAddress::internal("10.1.0.5")]);
        let mapped = described(json!({"nic": nics, "publicip": "192.0.2.5"}), None);
        assert_eq!(
            mapped.addresses,
            [NodeAddress::internal("10.1.0.5"), NodeAddress::external("192.0.2.5")]
        );
    }

    #[test]
    fn the_type_keeps_letters_and_digits_only() {
        let long = "x".repeat(70);
        for (offering, label) in [
            ("Small Instance (4 GB / 2 CPU)", "SmallInstance4GB2CPU"),
            ("m1.large", "m1large"),
            (&long, &long[..63]),
        ] {
            assert_eq!(
                described(json!({"serviceofferingname": offering}), None).instance_type,
                label
            );
        }
    }

    #[test]
    fn the_region_is_the_configured_one_or_the_zone() {
        for (zone, region, labels) in [
            ("ch-gva_2.a", None, ("ch-gva_2.a", "ch-gva_2.a")),
            ("(Zone A)", None, ("Zone_A", "Zone_A")),
            ("Zürich", Some("Europe West"), ("Z_rich", "Europe_West")),
            ("", Some("eu"), ("", "eu")),
        ] {
            let instance = described(json!({"zonename": zone}), region);
            assert_eq!((instance.zone.as_str(), instance.region.as_str()), labels);
        }
    }

    #[test]
    fn only_stopped_is_stopped() {
        for state in ["Stopped", "Running", "Starting", "Stopping", "Migrating", "Error", "Unknown"]
        {
            assert_eq!(described(json!({"state": state}), None).is_stopped, state == "Stopped");
        }
    }
}
