//! The labels of IaaS resources.

use std::collections::BTreeMap;

use serde_json::Value;

/// In a patch, null removes a key.
pub(crate) type Labels = BTreeMap<String, Option<String>>;

pub(crate) fn read(value: &Value) -> Result<Labels, String> {
    let labels: Option<Labels> =
        serde_json::from_value(value.clone()).map_err(|it| it.to_string())?;
    let is_valid = |text: &str| {
        let is_inner = |c: char| "-_.".contains(c);
        text.len() <= 63
            && text.chars().all(|c| c.is_ascii_alphanumeric() || is_inner(c))
            && text.trim_matches(is_inner) == text
    };
    let labels = labels.unwrap_or_default();
    let is_wrong = |(key, value): &(&String, &Option<String>)| {
        key.is_empty()
            || key.starts_with("stackit-")
            || !is_valid(key)
            || !value.as_deref().is_none_or(is_valid)
    };
    match labels.iter().find(is_wrong) {
        Some((key, _)) => Err(format!("label {key} is not valid")),
        None => Ok(labels),
    }
}
