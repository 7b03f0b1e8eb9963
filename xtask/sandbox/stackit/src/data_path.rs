//! What a load balancer does with packets.

use std::time::Duration;

use sandbox::{HealthCheck, Listener};
use serde_json::Value;

use crate::balancers::Balancer;
use crate::{Project, spec};

pub(crate) fn listeners(project: &Project, balancer: &Balancer) -> Vec<Listener> {
    // A target that security groups keep closed fails every health check.
    let is_reached = |target: &spec::Target, port| {
        let mut nics = project.servers.values().flat_map(|it| &it.nics);
        project.balancers.settings.open_ports.is_none()
            || nics
                .find(|nic| nic.has(target.ip))
                .is_none_or(|nic| project.balancers.reaches(balancer, nic, port))
    };
    let spec = &balancer.spec;
    let listener = |listener: &spec::Listener| {
        let pool = spec.target_pools.iter().find(|pool| pool.name == listener.target_pool)?;
        // STACKIT does not say what it tests when no check is given. This is the kinder guess.
        let unspecified = (!listener.is_udp()).then_some(HealthCheck::CONNECT);
        Some(Listener {
            address: (balancer.address(), listener.port).into(),
            is_udp: listener.is_udp(),
            sources: spec.sources(),
            targets: pool
                .targets
                .iter()
                .filter(|it| is_reached(it, pool.target_port))
                .map(|it| (it.ip, pool.target_port).into())
                .collect(),
            is_sticky: pool.session_persistence.use_source_ip_address,
            directives: Vec::new(),
            ends_tls: false,
            sends_proxy_header: listener.protocol == "PROTOCOL_TCP_PROXY",
            check: pool.active_health_check.as_ref().map(health_check).or(unspecified),
        })
    };
    spec.listeners.iter().filter(|_| balancer.was_ready).filter_map(listener).collect()
}

fn health_check(check: &Value) -> HealthCheck {
    let default = HealthCheck::CONNECT;
    let duration = |key: &str| {
        Duration::try_from_secs_f64(check[key].as_str()?.strip_suffix('s')?.parse().ok()?).ok()
    };
    HealthCheck {
        port: check["altPort"].as_u64().and_then(|port| port.try_into().ok()),
        path: check["httpHealthChecks"]["path"].as_str().map(str::to_owned),
        interval: duration("interval").unwrap_or(default.interval),
        timeout: duration("timeout").unwrap_or(default.timeout),
        fall: check["unhealthyThreshold"].as_u64().unwrap_or(default.fall),
        rise: check["healthyThreshold"].as_u64().unwrap_or(default.rise),
    }
}
