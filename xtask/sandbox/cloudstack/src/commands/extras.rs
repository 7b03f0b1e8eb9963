//! Stickiness policies and certificates. The server checks the names of parameters, and few values.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::rules::existing;
use crate::call::{COLUMN_LENGTH, Call, listing};
use crate::fault::{Fault, Response};
use crate::jobs::success;
use crate::{Cloud, Policy};

const METHODS: [(&str, &[&str]); 3] = [
    ("LbCookie", &["cookie-name", "mode", "nocache", "indirect", "postonly", "domain"]),
    ("AppCookie", &["cookie-name", "length", "holdtime", "request-learn", "prefix", "mode"]),
    ("SourceBased", &["tablesize", "expire"]),
];

/// The capability `SupportedStickinessMethods`.
pub fn methods() -> String {
    let method = |(name, parameters): (&str, &[&str])| json!({"methodname": name, "paramlist": Value::from_iter(parameters.iter().map(|it| json!({"paramname": it})))});
    Value::from_iter(METHODS.map(method)).to_string()
}

pub fn policies(cloud: &mut Cloud, call: &Call) -> Response {
    let id = call.required("lbruleid")?;
    let show = |it: &Policy| json!({"id": it.id, "name": it.name, "description": it.description, "methodname": it.method, "params": it.parameters});
    let policies = Vec::from_iter(existing(cloud, id)?.policy.iter().map(show));
    Ok(listing(
        "stickinesspolicies",
        1,
        vec![json!({"lbruleid": id, "stickinesspolicy": policies})],
    ))
}

pub fn create_policy(cloud: &mut Cloud, call: &Call) -> Response {
    let (rule, method) = (call.required("lbruleid")?.to_owned(), call.required("methodname")?);
    let part =
        |index: usize, part: &str| call.get(&format!("param[{index}].{part}")).map(str::to_owned);
    let parameters: BTreeMap<_, _> =
        (0..).map_while(|index| part(index, "name").zip(part(index, "value"))).collect();
    let is_known = |(name, known): &(&str, &[&str])| {
        *name == method && parameters.keys().all(|key| known.contains(&key.as_str()))
    };
    Fault::when(
        !METHODS.iter().any(is_known),
        "Failed to match Stickiness method name or a parameter",
    )?;
    Fault::when(
        parameters.get("tablesize").is_some_and(|size| !size.ends_with(['k', 'm', 'g'])),
        "tablesize is not in size format",
    )?;
    // They are stored as one text, which the column cuts without an error.
    let text = String::from_iter(parameters.iter().map(|(key, value)| format!("{key}={value}&")));
    let text = String::from_iter(text.chars().take(COLUMN_LENGTH));
    let stored = text.split('&').filter_map(|pair| pair.split_once('='));
    let parameters = stored.map(|(key, value)| (key.into(), value.into())).collect();
    existing(cloud, &rule)?;
    let policy = Policy {
        id: cloud.new_id(),
        name: call.required("name")?.into(),
        description: call.get("description").map(str::to_owned),
        method: method.into(),
        parameters,
    };
    cloud.start_job(call, Some(policy.id.clone()), move |cloud| {
        existing(cloud, &rule)?.policy = Some(policy);
        Ok(json!({"stickinesspolicies": {"lbruleid": rule}}))
    })
}

pub fn delete_policy(cloud: &mut Cloud, call: &Call) -> Response {
    let id = call.required("id")?.to_owned();
    cloud.start_job(call, None, move |cloud| {
        let deleted =
            cloud.rules.values_mut().find_map(|rule| rule.policy.take_if(|it| it.id == id));
        Fault::when(deleted.is_none(), "Invalid Stickiness policy id value")
            .and_then(|()| success())
    })
}

pub fn certificates(cloud: &mut Cloud, call: &Call) -> Response {
    let id = match call.get("lbruleid") {
        Some(rule) => existing(cloud, rule)?.certificate.clone(),
        None => Some(call.required("certid")?.to_owned()),
    };
    if id.as_ref().is_some_and(|id| cloud.foreign_certificates.contains(id)) {
        return Err(Fault::new(530, "Account does not have permission to operate with resource"));
    }
    Fault::when(
        id.as_ref().is_some_and(|id| !cloud.certificates.contains(id)),
        "Invalid certificate id",
    )?;
    let found = Vec::from_iter(id.map(|id| json!({"id": id, "name": "certificate"})));
    Ok(listing("sslcert", found.len(), found))
}

pub fn bind(cloud: &mut Cloud, call: &Call) -> Response {
    let (id, certificate) =
        (call.required("lbruleid")?.to_owned(), call.required("certid")?.to_owned());
    let is_forced = call.get("forced") == Some("true");
    cloud.start_job(call, None, move |cloud| {
        Fault::when(!cloud.is_at_least(22), "Ssl termination not supported by the loadbalancer")?;
        Fault::when(!cloud.certificates.contains(&certificate), "Invalid certificate id")?;
        let rule = existing(cloud, &id)?;
        Fault::when(rule.protocol.as_deref() != Some("ssl"), "Bad LB protocol: expected ssl")?;
        Fault::when(
            rule.certificate.is_some() && !is_forced,
            "Another certificate is already bound to the LB",
        )?;
        rule.certificate = Some(certificate);
        success()
    })
}
