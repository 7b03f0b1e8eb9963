//! Our writes on a Service: the finalizer, the addresses and the `LoadBalancerReady` condition.
//!
//! All go to `services/status` as strategic patches, so the spec is never written and others'
//! finalizers and conditions survive. Each is also made on the handle's copy.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::members::RECORDS;
use super::record;
use crate::config::Annotation;
use crate::text::{Clipped, age, roughly};
use crate::{Condition, Diagnosis, Error, Ingress, Patch, Result, Service, ServiceHandle, Traits};

/// Upstream's finalizer. Services hold it, so it never changes.
pub(super) const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
/// Services hold it, so it never changes.
pub(crate) const SERVED_CLASS: Annotation = Annotation::new(
    "ccm.k8s.rs/served-class",
    "a `loadBalancerClass`, or empty for none",
    "written by the controller",
    "The class that the Service had when it was served. If the class changes, this shows which controller must remove the load balancer",
);
const CONDITION: &str = "LoadBalancerReady";
/// Where kube-vip says which Node announces the address.
const ANNOUNCER: &str = "kube-vip.io/vipHost";
const MAX_MESSAGE_CHARACTERS: usize = 1000;

pub(crate) const PROVISIONING: &str = "Provisioning";
pub(crate) const DELETING: &str = "Deleting";
pub(super) const NOT_CONVERGING: &str = "NotConverging";
pub(super) const ADDRESS_LOST: &str = "AddressLost";
pub(crate) const PAUSED: &str = "Paused";
const READY: &str = "Ready";

pub(crate) fn has_finalizer(service: &Service) -> bool {
    service.metadata.finalizers.iter().any(|finalizer| finalizer == FINALIZER)
}

pub(crate) fn condition(service: &Service) -> Option<&Condition> {
    service.status.conditions.iter().find(|condition| condition.kind == CONDITION)
}

pub(crate) fn is_ready(service: &Service) -> bool {
    condition(service).is_some_and(|condition| condition.status == "True")
}

/// Ready, or served by a Go controller, which writes no condition.
pub(crate) fn is_served(service: &Service) -> bool {
    is_ready(service) || (condition(service).is_none() && !service.ingress().is_empty())
}

/// What the Service itself says is wrong.
pub(crate) fn shown(service: &Service) -> Option<Diagnosis> {
    let unseen = || Diagnosis::new(PROVISIONING, "No controller has begun to serve it");
    let of = |it: &Condition| Diagnosis::new(&it.reason, &it.message);
    (!is_served(service)).then(|| condition(service).map_or_else(unseen, of))
}

/// How long it has been since it was Ready or, if it never was, since its creation.
pub(crate) fn unready_for(service: &Service) -> Duration {
    let since = condition(service).and_then(|it| it.last_transition_time.as_deref());
    age(since.or(service.metadata.creation_timestamp.as_deref()))
}

pub(crate) fn pause_reminder(service: &Service) -> String {
    format!(
        "it is paused, and has not been Ready for {}. Its load balancer follows neither edits nor \
         the Nodes; remove the annotation ccm.k8s.rs/paused",
        roughly(if is_ready(service) { Duration::ZERO } else { unready_for(service) })
    )
}

/// The Node that the provider has `found`, or else the one in kube-vip's annotation.
pub(crate) fn announcer(service: &Service, found: Option<&str>) -> Option<String> {
    found.or(service.metadata.annotation(ANNOUNCER)).filter(|it| !it.is_empty()).map(crate::excerpt)
}

/// The diagnosis of a Service with which nothing is wrong.
pub(super) fn ready(ingress: &[Ingress], announcer: Option<String>) -> Diagnosis {
    let place = match list(ingress) {
        addresses if addresses.is_empty() => "ready".to_owned(),
        addresses => format!("at {addresses}"),
    };
    let announcer = announcer.map(|node| format!("; Node {node} announces it")).unwrap_or_default();
    Diagnosis::new(READY, format!("The load balancer is {place}{announcer}"))
}

pub(super) fn shows(service: &Service, diagnosis: &Diagnosis) -> bool {
    condition(service) == Some(&to_condition(service, diagnosis))
}

/// It has a transition time only if that stays as it is.
fn to_condition(service: &Service, Diagnosis { reason, message, .. }: &Diagnosis) -> Condition {
    let status = if reason == READY { "True" } else { "False" };
    let unchanged = condition(service).filter(|old| old.status == status);
    Condition {
        kind: CONDITION.into(),
        status: status.into(),
        reason: reason.clone(),
        message: Clipped(message, MAX_MESSAGE_CHARACTERS).to_string(),
        observed_generation: service.metadata.generation,
        last_transition_time: unchanged.and_then(|old| old.last_transition_time.clone()),
    }
}

/// The step that writes these addresses. If they are the same as before, it names what differs.
pub(crate) fn describe_write(service: &Service, ingress: &[Ingress]) -> String {
    let (addresses, mut pairs) = (list(ingress), service.ingress().iter().zip(ingress));
    match pairs.find(|(old, new)| old.ip_mode.is_some() && old.ip_mode != new.ip_mode) {
        _ if addresses != list(service.ingress()) => format!("write the status: {addresses}"),
        Some((_, new)) => format!("write the status: ipMode {} for {new}", json!(new.ip_mode)),
        None => format!("write the status: the ports of {addresses}"),
    }
}

pub(crate) fn list(ingress: &[Ingress]) -> String {
    ingress.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

/// Whether writing these addresses would take one away from the Service.
pub(crate) fn loses_address(service: &Service, ingress: &[Ingress]) -> bool {
    let stays = |old: &Ingress| ingress.iter().any(|new| new.to_string() == old.to_string());
    !service.ingress().iter().all(stays)
}

/// The addresses to write, unless the Service has them already.
pub(crate) fn changed_ingress(service: &Service, ingress: &[Ingress]) -> Option<Vec<Ingress>> {
    let wanted: Vec<_> = ingress.iter().cloned().map(Ingress::defaulted).collect();
    // A server before 1.30 drops the mode, and a later one never leaves it out.
    let is_stored = |(wanted, stored): (&Ingress, &Ingress)| {
        *stored == Ingress { ip_mode: stored.ip_mode.and(wanted.ip_mode), ..wanted.clone() }
    };
    let stored = service.ingress();
    (wanted.len() != stored.len() || !wanted.iter().zip(stored).all(is_stored)).then_some(wanted)
}

/// Adds the finalizer, a first condition and the provider's first annotations in one write.
pub(super) async fn add_finalizer(handle: &ServiceHandle, traits: Traits) -> Result<()> {
    let service = handle.service().await;
    let first = Diagnosis::new(PROVISIONING, "The load balancer is being set up");
    let first = condition(&service).is_none().then_some(&first);
    let annotations = Value::from_iter((traits.first_annotations)(&service));
    let patch = json!({"metadata": {"finalizers": [FINALIZER], "annotations": annotations}});
    let written = write(handle, patch, first, None, true).await;
    written.map_err(|error| error.context("adding the finalizer"))
}

/// Writes the condition and, if given, the addresses. `serves` is false during a deletion.
pub(super) async fn publish(
    handle: &ServiceHandle,
    diagnosis: &Diagnosis,
    ingress: Option<Vec<Ingress>>,
    serves: bool,
) -> Result<()> {
    let mut patch = json!({});
    // With the version, the server refuses to call a Service Ready that has been edited meanwhile.
    if diagnosis.reason == READY {
        let version = handle.unedited_version().await;
        let version = version.ok_or_else(|| Error::conflict("the Service has been edited"))?;
        patch["metadata"]["resourceVersion"] = json!(version);
    }
    unless_gone(write(handle, patch, Some(diagnosis), ingress, serves).await)
        .map_err(|error| error.context("writing the status"))
}

async fn write(
    handle: &ServiceHandle,
    mut patch: Value,
    diagnosis: Option<&Diagnosis>,
    ingress: Option<Vec<Ingress>>,
    serves: bool,
) -> Result<()> {
    let service = handle.service().await;
    let mut condition = diagnosis.map(|diagnosis| to_condition(&service, diagnosis));
    if let Some(condition) = &mut condition {
        condition.last_transition_time.get_or_insert_with(|| format!("{:.0}", crate::now()));
        patch["status"]["conditions"] = json!([condition]);
    }
    if let Some(ingress) = &ingress {
        patch["status"]["loadBalancer"]["ingress"] = json!(ingress);
    }
    // The class goes along with another write, so that an upgrade stays silent.
    if serves {
        let class = service.spec.load_balancer_class.as_deref().unwrap_or_default();
        patch["metadata"]["annotations"][SERVED_CLASS.name()] = json!(class);
    }
    let annotations: BTreeMap<String, String> =
        Deserialize::deserialize(&patch["metadata"]["annotations"]).unwrap_or_default();
    let adds_finalizer = patch["metadata"]["finalizers"].is_array();
    let apply = |Service { metadata, status, .. }: &mut Service, stored: Option<&Service>| {
        metadata.finalizers.extend(adds_finalizer.then(|| FINALIZER.to_owned()));
        metadata.annotations.extend(annotations);
        status.conditions.retain(|other| condition.is_none() || other.kind != CONDITION);
        status.conditions.extend(condition);
        if let Some(ingress) = ingress {
            // The server may have dropped a field, which must not look like another program's write.
            status.load_balancer.ingress = stored.map_or(ingress, |it| it.ingress().to_vec());
        }
    };
    handle.write(Patch::Strategic(patch), apply).await
}

/// Takes back all that we wrote, in one write. `is_anothers` spares the addresses, which the
/// Service's new controller may have written by now.
pub(super) async fn remove_finalizer(handle: &ServiceHandle, is_anothers: bool) -> Result<()> {
    let service = handle.service().await;
    let mut patch = json!({"metadata": {
        "$deleteFromPrimitiveList/finalizers": [FINALIZER],
        "annotations": {SERVED_CLASS.name(): null},
    }});
    for annotation in RECORDS {
        patch["metadata"]["annotations"][annotation.name()] = Value::Null;
    }
    if is_anothers {
        // If that controller is another of ours, the finalizer and the condition may be its own now.
        patch["metadata"]["resourceVersion"] = json!(service.metadata.resource_version);
    } else {
        patch["status"]["loadBalancer"]["ingress"] = Value::Null;
    }
    if condition(&service).is_some() {
        patch["status"]["conditions"] =
            json!([{"type": CONDITION, "$patch": "delete"}, record::deletion()]);
    }
    unless_gone(handle.write(Patch::Strategic(patch), |_, _| ()).await)
        .map_err(|error| error.context("removing the finalizer"))
}

fn unless_gone(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.is_not_found() { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::IpMode;
    use crate::testing::service;

    #[test]
    fn a_write_of_the_same_address_names_the_field_that_differs() {
        let stored = json!([{"ip": "192.0.2.1", "ipMode": "VIP"}]);
        let service = service(json!({"status": {"loadBalancer": {"ingress": stored}}}));
        let step = |new: Ingress| describe_write(&service, &[new.defaulted()]);
        let proxy = Ingress::ip("192.0.2.1").with_ip_mode(IpMode::Proxy);
        assert_eq!(step(proxy), r#"write the status: ipMode "Proxy" for 192.0.2.1"#);
        assert_eq!(step(Ingress::ip("192.0.2.2")), "write the status: 192.0.2.2");
    }

    #[test]
    fn a_mode_that_the_server_drops_is_not_written_again() {
        let differs = |stored: Value| {
            let service = service(json!({"status": {"loadBalancer": {"ingress": stored}}}));
            changed_ingress(&service, &[Ingress::ip("192.0.2.1").with_ip_mode(IpMode::Proxy)])
                .is_some()
        };
        assert!(!differs(json!([{"ip": "192.0.2.1"}])));
        assert!(!differs(json!([{"ip": "192.0.2.1", "ipMode": "Proxy"}])));
        assert!(differs(json!([{"ip": "192.0.2.1", "ipMode": "VIP"}])));
        assert!(differs(json!([{"ip": "192.0.2.2"}])) && differs(json!([])));
    }
}
