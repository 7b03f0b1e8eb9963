//! Creating, updating, patching and deleting.

use std::sync::Arc;

use http::{HeaderMap, StatusCode, header};
use serde_json::{Value, json};

use super::failure::Failure;
use super::request::Request;
use super::store::Stored;
use super::{State, Written, patch, services, validation};
use crate::objects::{items, merged, name, text, uid};

const MODIFIED: &str =
    "the object has been modified; please apply your changes to the latest version and try again";
/// The metadata that only the server sets.
const SERVERS_FIELDS: [&str; 5] = [
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "generation",
    "resourceVersion",
];

impl State {
    pub(super) fn existing(&self, request: &Request) -> Result<Arc<Stored>, Failure> {
        let Request { kind, target, .. } = request;
        let found = self.store.get(&kind.plural, &request.key(target.name)).cloned();
        found.ok_or_else(|| Failure::not_found(kind, target.name))
    }

    pub(super) fn create(&mut self, request: &Request, mut object: Value) -> Written {
        let kind = request.kind;
        decode(request, &mut object)?;
        let metadata = &mut object["metadata"];
        if !metadata["resourceVersion"].is_null() {
            let message = "resourceVersion should not be set on objects to be created";
            return Err(Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "", message));
        }
        if let (None, Some(prefix)) = (metadata["name"].as_str(), metadata["generateName"].as_str())
        {
            let suffix = String::from_iter((0..5).map(|_| fastrand::lowercase()));
            metadata["name"] = format!("{prefix}{suffix}").into();
        }
        let key = request.key(text(&metadata["name"]));
        if self.store.get(&kind.plural, &key).is_some() {
            return Err(Failure::already_exists(kind, name(&object)));
        }
        for field in SERVERS_FIELDS {
            copy(metadata, &Value::Null, field);
        }
        metadata["uid"] = crate::uuid().to_string().into();
        metadata["creationTimestamp"] = timestamp();
        if kind.has_generation() {
            metadata["generation"] = 1.into();
        }
        // A kubelet registers its Node with a status.
        if kind.has_status && kind.plural != "nodes" {
            copy(&mut object, &Value::Null, "status");
        }
        self.admit(request, &mut object, &Value::Null)?;
        Ok((StatusCode::CREATED, self.put(request, key, object).json()))
    }

    pub(super) fn update(&mut self, request: &Request, mut object: Value) -> Written {
        let Request { kind, target, .. } = request;
        decode(request, &mut object)?;
        let old = self.existing(request);
        if old.is_ok() || kind.is_created_by_update() {
            let stored_uid = old.as_ref().map_or("", |old| uid(&old.value));
            require(request, "UID", uid(&object), stored_uid)?;
        }
        match old {
            Ok(_) if kind.needs_version() && object["metadata"]["resourceVersion"].is_null() => {
                let why = "metadata.resourceVersion: must be specified for an update";
                Err(Failure::invalid(kind, target.name, why))
            }
            Ok(old) => self.replace(request, object, &old),
            Err(_) if kind.is_created_by_update() && target.subresource.is_empty() => {
                copy(&mut object["metadata"], &Value::Null, "resourceVersion");
                self.create(request, object)
            }
            Err(missing) => Err(missing),
        }
    }

    /// Server-side apply is taken as a merge patch that may create, which serves the sandbox.
    pub(super) fn patch(&mut self, request: &Request, headers: &HeaderMap, body: Value) -> Written {
        let format = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let old = self.existing(request);
        let apply: fn(Value, Value) -> Value = match format.unwrap_or_default() {
            "application/apply-patch+yaml" if old.is_err() => return self.create(request, body),
            "application/apply-patch+yaml" | "application/merge-patch+json" => merged,
            "application/strategic-merge-patch+json" if !request.kind.is_custom => {
                |base, body| patch::strategic(base, body, "")
            }
            format => {
                let message = format!("the body of the request was in an unknown format: {format}");
                let status = StatusCode::UNSUPPORTED_MEDIA_TYPE;
                return Err(Failure::new(status, "UnsupportedMediaType", message));
            }
        };
        let old = old?;
        let mut object = apply((*old.value).clone(), body);
        decode(request, &mut object)?;
        self.replace(request, object, &old)
    }

    fn replace(&mut self, request: &Request, mut object: Value, stored: &Stored) -> Written {
        let (Request { kind, target, .. }, old) = (request, &*stored.value);
        let version = &object["metadata"]["resourceVersion"];
        if !version.is_null() && *version != old["metadata"]["resourceVersion"] {
            return Err(Failure::conflict(kind, target.name, MODIFIED));
        }
        // The status subresource of a built-in kind can change the metadata too.
        let kept: &[&str] = match target.subresource {
            "status" if kind.is_custom => &["metadata", "spec"],
            "status" => &["spec"],
            _ if kind.has_status => &["status"],
            _ => &[],
        };
        for part in kept {
            copy(&mut object, old, part);
        }
        for field in SERVERS_FIELDS.into_iter().chain(uid(&object).is_empty().then_some("uid")) {
            copy(&mut object["metadata"], &old["metadata"], field);
        }
        self.admit(request, &mut object, old)?;
        if object == *old {
            return Ok((StatusCode::OK, stored.json()));
        }
        let differs = |part: &String| {
            part != "metadata"
                && !(kind.has_status && part == "status")
                && object[part] != old[part]
        };
        if [&object, old].iter().filter_map(|it| it.as_object()).flatten().any(|it| differs(it.0)) {
            next_generation(&mut object);
        }
        let (key, metadata) = (request.key(target.name), &object["metadata"]);
        if metadata["deletionTimestamp"].is_string() && items(&metadata["finalizers"]).is_empty() {
            self.remove(request, key);
            return Ok((StatusCode::OK, object.to_string().into()));
        }
        Ok((StatusCode::OK, self.put(request, key, object).json()))
    }

    pub(super) fn delete(&mut self, request: &Request, options: &Value) -> Written {
        let (Request { kind, target, .. }, stored) = (request, self.existing(request)?);
        let (key, metadata) = (request.key(target.name), &stored.value["metadata"]);
        for (title, field) in [("UID", "uid"), ("ResourceVersion", "resourceVersion")] {
            require(
                request,
                title,
                text(&options["preconditions"][field]),
                text(&metadata[field]),
            )?;
        }
        let body = if items(&metadata["finalizers"]).is_empty() {
            self.remove(request, key);
            let details = json!({"name": target.name, "kind": kind.plural, "uid": metadata["uid"]});
            let success = json!({
                "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success",
                "details": details,
            });
            if kind.plural == "services" { stored.json() } else { success.to_string().into() }
        } else if metadata["deletionTimestamp"].is_string() {
            stored.json()
        } else {
            let mut object = (*stored.value).clone();
            object["metadata"]["deletionTimestamp"] = timestamp();
            object["metadata"]["deletionGracePeriodSeconds"] = 0.into();
            next_generation(&mut object);
            self.put(request, key, object).json()
        };
        Ok((StatusCode::OK, body))
    }

    /// Fills in what the server does, and validates. `old` is null for a new object.
    fn admit(&self, request: &Request, object: &mut Value, old: &Value) -> Result<(), Failure> {
        let outcome =
            validation::metadata(request.kind, object, old).and_then(|()| {
                match &*request.kind.plural {
                    "services" => services::admit(&self.store, object, old),
                    "nodes" => validation::node(object, old),
                    "configmaps" => validation::config_map(object),
                    _ => Ok(()),
                }
            });
        outcome.map_err(|why| Failure::invalid(request.kind, name(object), &why))
    }

    fn put(&mut self, request: &Request, key: String, object: Value) -> Arc<Stored> {
        if request.kind.plural == "customresourcedefinitions" {
            self.kinds.define(&object);
        }
        self.access.note_write(request.kind);
        self.store.put(&request.kind.plural, key, object, request.user)
    }

    fn remove(&mut self, request: &Request, key: String) {
        self.access.note_write(request.kind);
        self.store.remove(&request.kind.plural, key, request.user);
    }
}

/// Checks a precondition, which holds if none is `given`.
fn require(request: &Request, title: &str, given: &str, stored: &str) -> Result<(), Failure> {
    if given.is_empty() || given == stored {
        return Ok(());
    }
    let why = format!(
        "Precondition failed: {title} in precondition: {given}, {title} in object meta: {stored}"
    );
    Err(Failure::conflict(request.kind, request.target.name, &why))
}

/// Leaves of a body what the server's types would, and puts it where the path says.
fn decode(request: &Request, object: &mut Value) -> Result<(), Failure> {
    let Request { kind, target, .. } = request;
    let is_object_or_absent = |part| object[part].is_object() || object[part].is_null();
    if !object["metadata"].is_object() || !["spec", "status"].into_iter().all(is_object_or_absent) {
        return Err(Failure::bad_request("the body is no object of this kind"));
    }
    omit_empty(if kind.is_custom { &mut object["metadata"] } else { object });
    let namespace = text(&object["metadata"]["namespace"]);
    let is_elsewhere = kind.is_namespaced && !namespace.is_empty() && namespace != target.namespace;
    let is_renamed =
        !target.name.is_empty() && request.key(name(object)) != request.key(target.name);
    if is_elsewhere || is_renamed {
        return Err(Failure::bad_request("the object's name or namespace does not match the URL"));
    }
    (object["apiVersion"], object["kind"]) = (json!(kind.api_version), json!(kind.name));
    let place = json!({"namespace": kind.is_namespaced.then_some(target.namespace)});
    copy(&mut object["metadata"], &place, "namespace");
    Ok(())
}

/// Drops the fields that Go's types cannot tell from absent ones.
fn omit_empty(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(omit_empty),
        Value::Object(fields) => fields.retain(|field, value| match (&**field, value) {
            ("labels" | "annotations" | "data" | "selector", Value::Object(map)) => !map.is_empty(),
            // These are pointers, or are required.
            ("holderIdentity" | "message" | "reason", Value::String(_)) => true,
            (_, Value::String(text)) => !text.is_empty(),
            (_, Value::Null) => false,
            (_, value) => {
                omit_empty(value);
                value.as_array().is_none_or(|items| !items.is_empty())
            }
        }),
        _ => {}
    }
}

/// Makes a field of `to` what it is in `from`, which may be absent.
pub fn copy(to: &mut Value, from: &Value, field: &str) {
    match &from[field] {
        Value::Null => drop(to.as_object_mut().map(|fields| fields.remove(field))),
        value => to[field] = value.clone(),
    }
}

fn next_generation(object: &mut Value) {
    if let Some(generation) = object["metadata"]["generation"].as_u64() {
        object["metadata"]["generation"] = (generation + 1).into();
    }
}

fn timestamp() -> Value {
    format!("{:.0}", crate::now()).into()
}
