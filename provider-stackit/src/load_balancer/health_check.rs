//! The health check that makes `externalTrafficPolicy: Local` work.
//!
//! A pool carries no mark of who set its check, so ours is known by its exact settings. Changing
//! them would make the checks on live pools look like someone else's.

use serde_json::{Value, json};

use crate::api::wire::Pool;

/// Asks the service proxy on each node whether that node has a ready pod.
pub(super) fn on_port(health_check_node_port: u16) -> Value {
    json!({
        "altPort": health_check_node_port,
        "httpHealthChecks": {"path": "/healthz", "okStatuses": ["200"]},
        "interval": "3s",
        "intervalJitter": "1s",
        "timeout": "2s",
        "healthyThreshold": 1,
        "unhealthyThreshold": 2,
    })
}

pub(super) fn is_ours(pool: &Pool) -> bool {
    let check = &pool.active_health_check;
    let port = check["altPort"].as_u64().and_then(|port| u16::try_from(port).ok());
    port.is_some_and(|port| includes(check, &on_port(port)))
}

/// The check that a pool should end up with. Only our own is ever taken away.
pub(super) fn merge(wanted: &Value, present: &Pool) -> Value {
    let is_fine = match wanted {
        Value::Null => !is_ours(present),
        _ => includes(&present.active_health_check, wanted),
    };
    if is_fine { present.active_health_check.clone() } else { wanted.clone() }
}

/// Whether `whole` says all that `part` says. The API may fill in more.
fn includes(whole: &Value, part: &Value) -> bool {
    match part {
        Value::Object(fields) => fields.iter().all(|(key, field)| includes(&whole[key], field)),
        _ => whole == part,
    }
}
