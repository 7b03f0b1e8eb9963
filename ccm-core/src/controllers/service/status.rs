//! Our writes on a Service: the finalizer, the addresses and the `LoadBalancerReady` condition.
//!
//! All go to `services/status` as strategic patches, so the spec is never written and others'
//! finalizers and conditions survive. Each is also made on the handle's copy.

use serde_json::{Value, json};

use super::members::RECORDS;
use crate::config::Annotation;
use crate::text::Clipped;
use crate::{Condition, Error, ErrorKind, Ingress, Notice, Patch, Result, Service, ServiceHandle};

/// Upstream's finalizer. Services hold it, so it never changes.
pub(super) const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
/// Services hold it, so it never changes.
pub(crate) const SERVED_CLASS: Annotation = Annotation::new(
    "ccm.k8s.rs/served-class",
    "a `loadBalancerClass`, or empty for none",
    "written by the controller",
    "The class under which the Service was served. It tells whose finalizer this is after the class has changed",
);
const CONDITION: &str = "LoadBalancerReady";
/// Where kube-vip says which Node announces the address.
const ANNOUNCER: &str = "kube-vip.io/vipHost";
const MAX_MESSAGE_CHARACTERS: usize = 1000;

pub(super) const PROVISIONING: &str = "Provisioning";
pub(super) const DELETING: &str = "Deleting";
pub(super) const NOT_CONVERGING: &str = "NotConverging";
pub(super) const ADDRESS_LOST: &str = "AddressLost";
pub(super) const PAUSED: &str = "Paused";
pub(super) const INVALID_CONFIGURATION: &str = "InvalidConfiguration";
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

/// Whether an unready condition tells of work in progress or a pause, and not of a failure.
pub(crate) fn is_wait(condition: &Condition) -> bool {
    [PROVISIONING, DELETING, PAUSED].contains(&condition.reason.as_str())
}

/// What the condition should say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Readiness {
    pub reason: &'static str,
    pub message: String,
}

impl Readiness {
    pub fn ready(service: &Service, ingress: &[Ingress]) -> Self {
        let mut message = match list(ingress) {
            addresses if addresses.is_empty() => "The load balancer is ready".to_owned(),
            addresses => format!("The load balancer is at {addresses}"),
        };
        if let Some(node) = service.metadata.annotation(ANNOUNCER).filter(|node| !node.is_empty()) {
            message += &format!("; Node {} announces it", crate::excerpt(node));
        }
        Self { reason: READY, message }
    }

    pub fn of(problem: &Notice) -> Self {
        Self { reason: problem.reason, message: problem.message.clone() }
    }

    pub fn failed(error: &Error) -> Self {
        let reason = match error.kind() {
            ErrorKind::Invalid => INVALID_CONFIGURATION,
            ErrorKind::Denied => "AccessDenied",
            ErrorKind::Throttled => "Throttled",
            ErrorKind::Transient | ErrorKind::Conflict => "CloudError",
        };
        Self { reason: error.reason.unwrap_or(reason), message: error.to_string() }
    }

    pub fn is_shown_by(&self, service: &Service) -> bool {
        condition(service) == Some(&self.to_condition(service))
    }

    /// It has a transition time only if that stays as it is.
    fn to_condition(&self, service: &Service) -> Condition {
        let status = if self.reason == READY { "True" } else { "False" };
        let unchanged = condition(service).filter(|old| old.status == status);
        Condition {
            kind: CONDITION.into(),
            status: status.into(),
            reason: self.reason.into(),
            message: Clipped(&self.message, MAX_MESSAGE_CHARACTERS).to_string(),
            observed_generation: service.metadata.generation,
            last_transition_time: unchanged.and_then(|old| old.last_transition_time.clone()),
        }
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

/// Adds the finalizer, and a first condition in the same write.
pub(super) async fn add_finalizer(handle: &ServiceHandle) -> Result<()> {
    let first =
        Readiness { reason: PROVISIONING, message: "The load balancer is being set up".into() };
    let first = condition(&*handle.service().await).is_none().then_some(&first);
    let patch = json!({"metadata": {"finalizers": [FINALIZER]}});
    let written = write(handle, patch, first, None, true).await;
    written.map_err(|error| error.context("adding the finalizer"))
}

/// Writes the condition and, if given, the addresses. `serves` is false during a deletion.
pub(super) async fn publish(
    handle: &ServiceHandle,
    readiness: &Readiness,
    ingress: Option<Vec<Ingress>>,
    serves: bool,
) -> Result<()> {
    let mut patch = json!({});
    // With the version, the server refuses to call a Service Ready that has been edited meanwhile.
    if readiness.reason == READY {
        let version = handle.unedited_version().await;
        let version = version.ok_or_else(|| Error::conflict("the Service has been edited"))?;
        patch["metadata"]["resourceVersion"] = json!(version);
    }
    unless_gone(write(handle, patch, Some(readiness), ingress, serves).await)
        .map_err(|error| error.context("writing the status"))
}

async fn write(
    handle: &ServiceHandle,
    mut patch: Value,
    readiness: Option<&Readiness>,
    ingress: Option<Vec<Ingress>>,
    serves: bool,
) -> Result<()> {
    let service = handle.service().await;
    let mut condition = readiness.map(|readiness| readiness.to_condition(&service));
    if let Some(condition) = &mut condition {
        condition.last_transition_time.get_or_insert_with(|| format!("{:.0}", crate::now()));
        patch["status"]["conditions"] = json!([condition]);
    }
    if let Some(ingress) = &ingress {
        patch["status"]["loadBalancer"]["ingress"] = json!(ingress);
    }
    // The class goes along with another write, so that an upgrade stays silent.
    let class = serves.then(|| service.spec.load_balancer_class.clone().unwrap_or_default());
    if let Some(class) = &class {
        patch["metadata"]["annotations"][SERVED_CLASS.name()] = json!(class);
    }
    let adds_finalizer = patch["metadata"]["finalizers"].is_array();
    let apply = |Service { metadata, status, .. }: &mut Service, stored: Option<&Service>| {
        metadata.finalizers.extend(adds_finalizer.then(|| FINALIZER.to_owned()));
        metadata.annotations.extend(class.map(|class| (SERVED_CLASS.name().to_owned(), class)));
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
    for record in RECORDS {
        patch["metadata"]["annotations"][record.name()] = Value::Null;
    }
    if is_anothers {
        // If that controller is another of ours, the finalizer and the condition may be its own now.
        patch["metadata"]["resourceVersion"] = json!(service.metadata.resource_version);
    } else {
        patch["status"]["loadBalancer"]["ingress"] = Value::Null;
    }
    if condition(&service).is_some() {
        patch["status"]["conditions"] = json!([{"type": CONDITION, "$patch": "delete"}]);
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
