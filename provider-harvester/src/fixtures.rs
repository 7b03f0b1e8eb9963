//! Objects and settings that the unit tests share.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub fn parse<T: DeserializeOwned>(object: Value) -> T {
    serde_json::from_value(object).unwrap()
}

/// A running VMI of the cluster `guest`. Each NIC is a network, a guest interface and addresses; an
/// empty network is the pod network.
pub fn vmi(nics: &[(&str, &str, &[&str])]) -> Value {
    let (mut networks, mut interfaces) = (Vec::new(), Vec::new());
    for (number, (network, interface, ips)) in nics.iter().enumerate() {
        let name = format!("nic-{number}");
        networks.push(match *network {
            "" => json!({"name": name, "pod": {}}),
            network => json!({"name": name, "multus": {"networkName": network}}),
        });
        interfaces.push(json!({"name": name, "interfaceName": interface, "ipAddresses": ips}));
    }
    json!({
        "metadata": {"name": "vm", "labels": {"guestcluster.harvesterhci.io/name": "guest"}},
        "spec": {"networks": networks},
        "status": {"phase": "Running", "interfaces": interfaces},
    })
}
