//! How the clouds differ in carrying traffic.

use crate::provider::Provider;

#[derive(Clone, Copy)]
pub struct Cloud {
    pub provider: Provider,
    pub uses_haproxy: bool,
    /// Whether only the cloud's routes lead to the pods.
    pub has_routes: bool,
    /// Whether the simulator shows a change as soon as it is accepted, so that the data path has to
    /// wait for the job time itself.
    pub lags: bool,
    /// False if every Node is a member already, so that a readiness gate opens at once.
    pub gate_waits: bool,
    /// Annotations, each to be set to `true`.
    pub proxy_protocol: Option<&'static str>,
    pub affinity: Option<&'static str>,
}

impl Cloud {
    pub fn of(provider: Provider) -> Self {
        let plain = Self {
            provider,
            uses_haproxy: true,
            has_routes: false,
            lags: true,
            gate_waits: true,
            proxy_protocol: None,
            affinity: None,
        };
        match provider {
            Provider::Cloudstack => Self {
                lags: false,
                proxy_protocol: Some(
                    "service.beta.kubernetes.io/cloudstack-load-balancer-proxy-protocol",
                ),
                ..plain
            },
            Provider::Stackit => Self {
                uses_haproxy: false,
                gate_waits: false,
                proxy_protocol: Some("lb.stackit.cloud/tcp-proxy-protocol"),
                affinity: Some("lb.stackit.cloud/session-persistence-with-source-ip"),
                ..plain
            },
            Provider::Rancher | Provider::Harvester | Provider::Darvaza => plain,
        }
    }
}
