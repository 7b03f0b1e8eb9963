//! The rules of Harvester's admission webhook for `LoadBalancer` objects of a guest cluster.

use sandbox::objects::{name, text};
use serde_json::{Value, json};

use crate::objects::{
    CREATOR, GUEST_CLUSTER, NAMESPACE, NODE_DRIVER, annotation, is_terminating, label,
};

const PROJECT: &str = "c-local/p-tenant";
pub const REMOVAL: &str = "harvesterhci.io/removeAllPersistentVolumeClaims";

/// Fills in the annotations that select a pool. `vmis` are the namespace's running machines.
pub fn mutate<'a>(balancer: &mut Value, vmis: impl Iterator<Item = &'a Value> + Clone) {
    if balancer["spec"]["workloadType"] != "cluster" {
        return;
    }
    let cluster = annotation(balancer, "loadbalancer.harvesterhci.io/cluster");
    let stated =
        ["loadbalancer.harvesterhci.io/network", "cloudprovider.harvesterhci.io/managementNetwork"]
            .map(|key| annotation(balancer, key));
    let vmis = vmis.filter(|_| !cluster.is_empty());
    let labelled = vmis.clone().filter(|vmi| label(vmi, GUEST_CLUSTER) == cluster);
    let named =
        vmis.filter(|vmi| label(vmi, CREATOR) == NODE_DRIVER && name(vmi).starts_with(cluster));
    let network = match stated.into_iter().find(|network| !network.is_empty()) {
        Some(network) => json!(network),
        None => json!(labelled.chain(named).find_map(first_network).unwrap_or_default()),
    };
    let annotations = &mut balancer["metadata"]["annotations"];
    annotations["loadbalancer.harvesterhci.io/network"] = network;
    annotations["loadbalancer.harvesterhci.io/namespace"] = json!(NAMESPACE);
    annotations["loadbalancer.harvesterhci.io/project"] = json!(PROJECT);
}

fn first_network(vmi: &Value) -> Option<&str> {
    let networks = vmi["spec"]["networks"].as_array()?;
    networks.iter().find_map(|network| network["multus"]["networkName"].as_str())
}

/// Whether Rancher has marked `vm` as part of a cluster that it is removing.
pub fn is_doomed(vm: &Value) -> bool {
    annotation(vm, REMOVAL) == "true" && label(vm, CREATOR) == NODE_DRIVER
}

/// Why a new load balancer is refused, if it is.
pub fn deny_create<'a>(
    balancer: &Value,
    mut doomed: impl Iterator<Item = &'a Value>,
) -> Option<String> {
    let cluster = label(balancer, "cloudprovider.harvesterhci.io/cluster");
    if matches!(cluster, "" | "kubernetes") {
        return None;
    }
    let vm = doomed.find(|vm| label(vm, GUEST_CLUSTER) == cluster)?;
    Some(format!("the vm {NAMESPACE}/{} shows guest cluster {cluster} is being removed", name(vm)))
}

/// Why an update is refused, if it is.
pub fn deny_update(old: &Value, new: &Value) -> Option<String> {
    if is_terminating(old) {
        return None;
    }
    [("ipam", "IPAM", "dhcp"), ("workloadType", "WorkloadType", "cluster")].into_iter().find_map(
        |(field, title, fixed)| {
            let (from, to) = (text(&old["spec"][field]), text(&new["spec"][field]));
            ((from == fixed) != (to == fixed))
                .then(|| format!("can't change the {title} from {from} to {to}"))
        },
    )
}

/// How the API server words a denial.
pub fn denial(reason: &str) -> String {
    let webhook = "validator.harvester-system.harvester-load-balancer-webhook";
    format!("admission webhook \"{webhook}\" denied the request: {reason}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::{NETWORK, Vm};

    #[test]
    fn the_network_is_the_stated_one_then_the_management_network_then_a_vms() {
        let vmis = [Vm::new("node", "192.0.2.1").instance()];
        for (stated, management, cluster, network) in [
            ("a/b", "c/d", "guest", "a/b"),
            ("", "c/d", "guest", "c/d"),
            ("", "", "guest", NETWORK),
            ("", "", "no", NETWORK),
            ("", "", "other", ""),
            ("", "", "", ""),
        ] {
            let mut balancer = json!({ "spec": { "workloadType": "cluster" }, "metadata": { "annotations": {
                "loadbalancer.harvesterhci.io/network": stated,
                "loadbalancer.harvesterhci.io/cluster": cluster,
                "cloudprovider.harvesterhci.io/managementNetwork": management,
            }}});
            mutate(&mut balancer, vmis.iter());
            assert_eq!(annotation(&balancer, "loadbalancer.harvesterhci.io/network"), network);
        }
    }

    #[test]
    fn dhcp_can_be_neither_entered_nor_left() {
        let with = |ipam: &str| json!({ "spec": { "ipam": ipam, "workloadType": "cluster" } });
        assert_eq!(deny_update(&with(""), &with("pool")), None);
        assert_eq!(
            deny_update(&with("pool"), &with("dhcp")).unwrap(),
            "can't change the IPAM from pool to dhcp"
        );
        assert!(deny_update(&with("dhcp"), &with("pool")).is_some());
    }
}
