//! The annotations that the controller writes on a Service in order to remember a decision.
//!
//! `kubectl replace` drops every annotation that the manifest lacks, and leaves the status alone.
//! So a condition holds a copy of ours, from which they are restored.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{Condition, Patch, Result, Service, ServiceHandle};

/// Services hold it, so it never changes. Its message is a JSON object.
const CONDITION: &str = "ccm.k8s.rs/WrittenAnnotations";

/// The annotations that we have written, whether or not the Service still has them.
pub(super) fn of(service: &Service) -> BTreeMap<String, String> {
    let copy = service.status.conditions.iter().find(|it| it.kind == CONDITION);
    copy.and_then(|it| serde_json::from_str(&it.message).ok()).unwrap_or_default()
}

/// Sets these annotations, or removes those with no value, and updates the copy in the same write.
pub(super) async fn write(
    handle: &ServiceHandle,
    edits: BTreeMap<String, Option<String>>,
) -> Result<()> {
    let service = handle.service().await;
    let mut copy = of(&service);
    let is_done = |(key, value): (&String, &Option<String>)| {
        service.metadata.annotations.get(key) == value.as_ref()
            && (value.is_some() || !copy.contains_key(key))
    };
    if edits.iter().all(is_done) {
        return Ok(());
    }
    edit(&mut copy, &edits);
    let condition = (!copy.is_empty()).then(|| Condition {
        kind: CONDITION.into(),
        status: "True".into(),
        reason: "WrittenByController".into(),
        message: json!(copy).to_string(),
        observed_generation: 0,
        last_transition_time: Some(format!("{:.0}", crate::now())),
    });
    let written = condition.as_ref().map_or_else(deletion, |it| json!(it));
    let patch = json!({"metadata": {"annotations": edits}, "status": {"conditions": [written]}});
    let apply = |Service { metadata, status, .. }: &mut Service, _: Option<&Service>| {
        edit(&mut metadata.annotations, &edits);
        status.conditions.retain(|it| it.kind != CONDITION);
        status.conditions.extend(condition);
    };
    let written = handle.write(Patch::Strategic(patch), apply).await;
    written.map_err(|error| error.context("annotating the Service"))
}

/// The entry of a strategic patch's conditions that deletes the copy.
pub(super) fn deletion() -> Value {
    json!({"type": CONDITION, "$patch": "delete"})
}

fn edit(annotations: &mut BTreeMap<String, String>, edits: &BTreeMap<String, Option<String>>) {
    for (key, value) in edits {
        annotations.remove(key);
        annotations.extend(value.clone().map(|value| (key.clone(), value)));
    }
}
