//! The health check that asks the service proxy on each Node whether to send traffic there.
//!
//! A pool carries no mark of who set its check, so ours is known by its exact settings. Settings
//! that a release has written must therefore stay known.

use ccm_core::{HealthCheck, Protocol, Result, Service};
use serde_json::{Value, json};

use super::annotations::{USE_HEALTH_CHECK, switch};
use crate::api::wire::{LoadBalancer, Pool};
use crate::config::Config;

/// Where kube-proxy says whether it is healthy and its Node is staying.
const KUBE_PROXY_PORT: u16 = 10256;

/// The port to probe for a Service. `use_kube_proxy` is the setting of the cloud-config.
pub(super) fn port(service: &Service, use_kube_proxy: Option<bool>) -> Result<Option<u16>> {
    let local = service.health_check_node_port();
    let port = local.or((use_kube_proxy == Some(true)).then_some(KUBE_PROXY_PORT));
    let Some(port) = port else { return Ok(None) };
    // STACKIT does not say what a check does to a UDP pool, so such a Service has to ask for one.
    let has_udp = service.spec.ports.iter().any(|it| it.protocol == Protocol::Udp);
    let default = use_kube_proxy != Some(false) && !has_udp;
    Ok(switch(&USE_HEALTH_CHECK, &service.metadata)?.unwrap_or(default).then_some(port))
}

/// Whether someone has asked for the check in so many words, and so vouches for its port.
pub(super) fn is_requested(service: &Service, config: &Config) -> bool {
    matches!(switch(&USE_HEALTH_CHECK, &service.metadata), Ok(Some(true)))
        || matches!(config.use_kube_proxy, Ok(Some(true)))
}

/// The port of a check of ours that `wanted` has and `present` lacks.
pub(super) fn new_port(wanted: &LoadBalancer, present: &LoadBalancer) -> Option<u16> {
    let port = wanted.target_pools.iter().filter(|it| is_ours(it)).find_map(Pool::probed_port)?;
    present.target_pools.iter().all(|it| it.probed_port() != Some(port)).then_some(port)
}

/// What the core may count on when it chooses the members.
pub(super) fn kind(service: &Service, use_kube_proxy: Option<bool>) -> HealthCheck {
    match (port(service, use_kube_proxy), service.health_check_node_port()) {
        (Ok(Some(_)), Some(_)) => HealthCheck::Endpoints,
        _ => HealthCheck::None,
    }
}

/// It drops a Node within 4 s, so that a pod with a `preStop` of 5 s loses no request.
pub(super) fn on_port(port: u16) -> Value {
    with_timing(port, "1s", "1s")
}

fn with_timing(port: u16, interval: &str, timeout: &str) -> Value {
    json!({
        "altPort": port,
        "httpHealthChecks": {"path": "/healthz", "okStatuses": ["200"]},
        "interval": interval,
        "intervalJitter": "1s",
        "timeout": timeout,
        "healthyThreshold": 1,
        "unhealthyThreshold": 2,
    })
}

pub(super) fn is_ours(pool: &Pool) -> bool {
    let written = pool.probed_port().map(|port| [on_port(port), with_timing(port, "3s", "2s")]);
    written.iter().flatten().any(|ours| includes(&pool.active_health_check, ours))
}

/// The check that a pool should end up with. Only our own is ever taken away, and another's stays if
/// it asks the same question at its own pace.
pub(super) fn merge(wanted: &Value, present: &Pool) -> Value {
    let check = &present.active_health_check;
    let is_alike = ["/altPort", "/httpHealthChecks/path"]
        .iter()
        .all(|it| check.pointer(it) == wanted.pointer(it));
    let is_fine = match is_ours(present) {
        true => !wanted.is_null() && includes(check, wanted),
        false => wanted.is_null() || is_alike,
    };
    if is_fine { check.clone() } else { wanted.clone() }
}

/// Whether `whole` says all that `part` says. The API may fill in more.
fn includes(whole: &Value, part: &Value) -> bool {
    match part {
        Value::Object(fields) => fields.iter().all(|(key, field)| includes(&whole[key], field)),
        _ => whole == part,
    }
}
