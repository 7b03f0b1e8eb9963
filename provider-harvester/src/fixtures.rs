//! Objects that the unit tests share.

use proptest::prelude::*;
use proptest::sample::Index;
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

/// Text that is often nearly right.
pub fn any_text() -> impl Strategy<Value = String> {
    prop_oneof![
        3 => "(pool|dhcp|default/web|default/vlan1|192\\.0\\.2\\.50|0\\.0\\.0\\.0|fd00::1|)[\n,/%]?",
        1 => "(?s).{0,80}",
    ]
}

/// `original` with up to three values, at any depth, replaced by others of any type.
pub fn mutated(original: Value) -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any_text().prop_map(Value::from),
    ];
    let value = leaf.prop_recursive(2, 6, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec(("name|ip|type|.{0,3}", inner), 0..3).prop_map(Value::from_iter),
        ]
    });
    let changes = prop::collection::vec((prop::collection::vec(any::<Index>(), 1..6), value), 0..4);
    changes.prop_map(move |changes| {
        let mut object = original.clone();
        changes.into_iter().for_each(|(path, value)| replace(&mut object, &path, value));
        object
    })
}

fn replace(target: &mut Value, path: &[Index], value: Value) {
    let mut children: Vec<&mut Value> = match target {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    match path.split_first().filter(|_| !children.is_empty()) {
        Some((step, rest)) => {
            replace(children.swap_remove(step.index(children.len())), rest, value)
        }
        None => *target = value,
    }
}
