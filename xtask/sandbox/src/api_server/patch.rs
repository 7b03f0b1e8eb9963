//! The strategic merge patch.

use serde_json::Value;

use crate::objects::items;

/// The key by which the list at a path is merged; empty for a list of strings. Others are replaced.
fn merge_key(parent: &str, field: &str) -> Option<&'static str> {
    match (parent, field) {
        ("status", "conditions" | "addresses") => Some("type"),
        ("spec", "ports") => Some("port"),
        ("metadata", "ownerReferences") => Some("uid"),
        ("metadata", "finalizers") | ("spec", "podCIDRs") => Some(""),
        _ => None,
    }
}

/// `base` with a strategic merge patch applied. `name` is the field that holds them, if one does.
pub fn strategic(mut base: Value, patch: Value, name: &str) -> Value {
    let Value::Object(mut changes) = patch else { return patch };
    if changes.remove("$patch").is_some_and(|directive| directive == "replace") {
        return changes.into();
    }
    let mut fields = base.as_object_mut().map(std::mem::take).unwrap_or_default();
    for (field, change) in changes {
        if let Some(list) = field.strip_prefix("$deleteFromPrimitiveList/") {
            if let Some(Value::Array(list)) = fields.get_mut(list) {
                list.retain(|item| !items(&change).contains(item));
            }
            continue;
        }
        let old = fields.remove(&field).unwrap_or_default();
        let new = match (change, merge_key(name, &field)) {
            (Value::Null, _) => continue,
            (Value::Array(changes), Some(key)) => merge_lists(items(&old), changes, key).into(),
            (change, _) => strategic(old, change, &field),
        };
        fields.insert(field, new);
    }
    fields.into()
}

fn merge_lists(old: &[Value], mut changes: Vec<Value>, key: &str) -> Vec<Value> {
    if let Some(index) = changes.iter().position(|change| change["$patch"] == "replace") {
        changes.remove(index);
        return changes;
    }
    let is_same = |a: &Value, b: &Value| if key.is_empty() { a == b } else { a[key] == b[key] };
    let is_untouched = |item: &Value| !changes.iter().any(|change| is_same(item, change));
    let mut untouched = old.iter().enumerate().filter(|(_, item)| is_untouched(item)).peekable();
    let mut merged = Vec::new();
    // An item that was there keeps its place, and a new one goes before those that are left.
    for change in changes.iter().filter(|change| change["$patch"] != "delete") {
        let place = old.iter().position(|item| is_same(item, change));
        while let Some((_, item)) = untouched.next_if(|(index, _)| Some(*index) < place) {
            merged.push(item.clone());
        }
        let base = place.map(|place| old[place].clone()).unwrap_or_default();
        merged.push(strategic(base, change.clone(), ""));
    }
    merged.extend(untouched.map(|(_, item)| item.clone()));
    merged
}
