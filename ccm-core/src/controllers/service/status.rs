//! Our writes on a Service: the finalizer, the addresses and the `LoadBalancerReady` condition.
//!
//! All go to `services/status` as strategic patches, so the spec is never written and others'
//! finalizers and conditions survive. Each is also made on the handle's copy.

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::duty::FINALIZER;
use crate::text::Clipped;
use crate::{Condition, Error, ErrorKind, Ingress, Patch, Result, Service, ServiceHandle};

const CONDITION: &str = "LoadBalancerReady";
const MAX_MESSAGE_CHARACTERS: usize = 1000;

pub(super) const PROVISIONING: &str = "Provisioning";
pub(super) const DELETING: &str = "Deleting";
const READY: &str = "Ready";

pub(crate) fn condition(service: &Service) -> Option<&Condition> {
    service.status.conditions.iter().find(|condition| condition.kind == CONDITION)
}

pub(crate) fn is_ready(service: &Service) -> bool {
    condition(service).is_some_and(|condition| condition.status == "True")
}

/// Whether an unready condition tells of work in progress, and not of a failure.
pub(crate) fn is_wait(condition: &Condition) -> bool {
    [PROVISIONING, DELETING].contains(&condition.reason.as_str())
}

/// What the condition should say.
pub(super) struct Standing {
    pub reason: &'static str,
    pub message: String,
}

impl Standing {
    pub fn ready(ingress: &[Ingress]) -> Self {
        let message = match list(ingress) {
            addresses if addresses.is_empty() => "The load balancer is ready".to_owned(),
            addresses => format!("The load balancer is at {addresses}"),
        };
        Self { reason: READY, message }
    }

    pub fn failed(error: &Error) -> Self {
        let reason = match error.kind() {
            ErrorKind::Invalid => "InvalidConfiguration",
            ErrorKind::Denied => "AccessDenied",
            ErrorKind::Throttled => "Throttled",
            ErrorKind::Transient | ErrorKind::Conflict => "CloudError",
        };
        Self { reason, message: error.to_string() }
    }

    /// The condition to write, unless the Service has it already.
    pub fn news_for(&self, service: &Service) -> Option<Condition> {
        let status = if self.reason == READY { "True" } else { "False" };
        let old = condition(service);
        let unchanged_since =
            old.filter(|old| old.status == status).and_then(|old| old.last_transition_time.clone());
        let new = Condition {
            kind: CONDITION.into(),
            status: status.into(),
            reason: self.reason.into(),
            message: Clipped(&self.message, MAX_MESSAGE_CHARACTERS).to_string(),
            observed_generation: service.metadata.generation,
            last_transition_time: unchanged_since
                .or_else(|| Some(format!("{:.0}", Timestamp::now()))),
        };
        (old != Some(&new)).then_some(new)
    }
}

pub(crate) fn list(ingress: &[Ingress]) -> String {
    ingress.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

/// The addresses to write, unless the Service has them already.
pub(crate) fn changed_ingress(service: &Service, ingress: &[Ingress]) -> Option<Vec<Ingress>> {
    let defaulted =
        |list: &[Ingress]| list.iter().cloned().map(Ingress::defaulted).collect::<Vec<_>>();
    Some(defaulted(ingress)).filter(|wanted| *wanted != defaulted(service.ingress()))
}

/// Adds the finalizer, and a first condition in the same write.
pub(super) async fn claim(handle: &mut ServiceHandle) -> Result<()> {
    let standing =
        Standing { reason: PROVISIONING, message: "The load balancer is being set up".into() };
    let first = standing.news_for(&handle.service).filter(|_| condition(&handle.service).is_none());
    let mut patch = json!({"metadata": {"finalizers": [FINALIZER]}});
    if let Some(first) = &first {
        patch["status"]["conditions"] = json!([first]);
    }
    handle
        .write(Patch::Strategic(patch))
        .await
        .map_err(|error| error.context("adding the finalizer"))?;
    handle.service.metadata.finalizers.push(FINALIZER.into());
    handle.service.status.conditions.extend(first);
    Ok(())
}

/// Writes the condition and, if given, the addresses, as far as they differ.
pub(super) async fn publish(
    handle: &mut ServiceHandle,
    standing: &Standing,
    ingress: Option<&[Ingress]>,
) -> Result<()> {
    let ingress = ingress.and_then(|ingress| changed_ingress(&handle.service, ingress));
    let condition = standing.news_for(&handle.service);
    let mut patch = json!({});
    if let Some(ingress) = &ingress {
        patch["status"]["loadBalancer"]["ingress"] = json!(ingress);
    }
    if let Some(condition) = &condition {
        patch["status"]["conditions"] = json!([condition]);
    }
    if ingress.is_some() || condition.is_some() {
        unless_gone(handle.write(Patch::Strategic(patch)).await)
            .map_err(|error| error.context("writing the status"))?;
    }
    let status = &mut handle.service.status;
    if let Some(ingress) = ingress {
        status.load_balancer.ingress = ingress;
    }
    if let Some(condition) = condition {
        status.conditions.retain(|other| other.kind != CONDITION);
        status.conditions.push(condition);
    }
    Ok(())
}

/// Takes back the finalizer, the addresses and the condition in one write.
pub(super) async fn release(handle: &ServiceHandle) -> Result<()> {
    let mut patch = json!({
        "metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]},
        "status": {"loadBalancer": {"ingress": null}},
    });
    if condition(&handle.service).is_some() {
        patch["status"]["conditions"] = json!([{"type": CONDITION, "$patch": "delete"}]);
    }
    unless_gone(handle.write(Patch::Strategic(patch)).await)
        .map_err(|error| error.context("removing the finalizer"))
}

fn unless_gone(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.status() == Some(404) { Ok(()) } else { Err(error) })
}
