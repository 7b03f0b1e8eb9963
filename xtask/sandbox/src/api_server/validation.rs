//! The checks of metadata, Nodes and ConfigMaps. An error is the text after "is invalid:".

use serde_json::{Value, json};

use super::kinds::Kind;
use crate::objects::{items, name, text};

pub type Checked = Result<(), String>;

pub fn check(holds: bool, field: &str, rule: &str) -> Checked {
    if holds { Ok(()) } else { Err(format!("{field}: Invalid value: {rule}")) }
}

/// Whether no two items agree in all of these fields.
pub fn are_distinct(items: &[Value], fields: &[&str]) -> bool {
    let agree = |a: &Value, b: &Value| fields.iter().all(|field| a[field] == b[field]);
    items.iter().enumerate().all(|(index, a)| !items[..index].iter().any(|b| agree(a, b)))
}

pub fn is_subdomain(name: &str) -> bool {
    let is_label =
        |label: &str| is_word(label, b"-") && !label.bytes().any(|byte| byte.is_ascii_uppercase());
    name.len() <= 253 && name.split('.').all(is_label)
}

/// Whether `word` has letters and digits, with nothing else but `inner` between them.
fn is_word(word: &str, inner: &[u8]) -> bool {
    let bytes = word.as_bytes();
    [bytes.first(), bytes.last()].iter().all(|end| end.is_some_and(u8::is_ascii_alphanumeric))
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || inner.contains(byte))
}

fn is_label_value(value: &str) -> bool {
    value.is_empty() || (value.len() <= 63 && is_word(value, b"-_."))
}

fn is_qualified_name(key: &str) -> bool {
    let (prefix, name) = key.split_once('/').map_or((None, key), |(a, b)| (Some(a), b));
    prefix.is_none_or(is_subdomain) && !name.is_empty() && is_label_value(name)
}

fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

pub fn metadata(kind: &Kind, object: &Value, old: &Value) -> Checked {
    let (new, old, name) = (&object["metadata"], &old["metadata"], name(object));
    if new == old {
        return Ok(());
    }
    let is_a_name = match &*kind.plural {
        "services" | "namespaces" => name.len() <= 63 && !name.contains('.') && is_subdomain(name),
        _ if kind.group.starts_with("rbac.") || kind.plural == "events" => !name.is_empty(),
        _ => is_subdomain(name),
    };
    check(is_a_name, "metadata.name", "must be a lowercase RFC 1123 name")?;
    check(old.is_null() || new["uid"] == old["uid"], "metadata.uid", "field is immutable")?;
    let labels_are_valid = entries(&new["labels"])
        .all(|(key, value)| is_qualified_name(key) && value.as_str().is_some_and(is_label_value));
    check(labels_are_valid, "metadata.labels", "must be a valid label")?;
    let annotations_are_valid = entries(&new["annotations"])
        .all(|(key, value)| is_qualified_name(&key.to_ascii_lowercase()) && value.is_string());
    check(annotations_are_valid, "metadata.annotations", "must have a qualified name")?;
    let adds_finalizer =
        || items(&new["finalizers"]).iter().any(|it| !items(&old["finalizers"]).contains(it));
    check(
        old["deletionTimestamp"].is_null() || !adds_finalizer(),
        "metadata.finalizers",
        "no new finalizers can be added if the object is being deleted",
    )
}

/// Also makes `podCIDR` and `podCIDRs` agree.
pub fn node(node: &mut Value, old: &Value) -> Checked {
    if node["spec"].is_null() {
        node["spec"] = json!({});
    }
    let spec = &mut node["spec"];
    if spec["podCIDR"].is_string() && spec["podCIDR"] != spec["podCIDRs"][0] {
        spec["podCIDRs"] = json!([spec["podCIDR"]]);
    } else if spec["podCIDRs"].is_array() {
        spec["podCIDR"] = spec["podCIDRs"][0].clone();
    }
    if spec["unschedulable"] == false {
        super::write::copy(spec, &Value::Null, "unschedulable");
    }
    for field in ["providerID", "podCIDRs"] {
        let (new, old) = (&node["spec"][field], &old["spec"][field]);
        check(old.is_null() || new == old, field, "may only change from empty to valid")?;
    }
    let taints = items(&node["spec"]["taints"]);
    check(are_distinct(taints, &["key", "effect"]), "spec.taints", "must be unique")?;
    let addresses = items(&node["status"]["addresses"]);
    let are_unique = old.is_null() || are_distinct(addresses, &["type", "address"]);
    check(are_unique, "status.addresses", "must be unique")
}

pub fn config_map(map: &Value) -> Checked {
    let is_key = |key: &str| {
        (1..=253).contains(&key.len())
            && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    check(entries(&map["data"]).all(|(key, _)| is_key(key)), "data", "must be a valid key")?;
    let size: usize = entries(&map["data"]).map(|(_, value)| text(value).len()).sum();
    check(size <= 1 << 20, "data", "may not be more than 1048576 bytes")
}
