//! Tells who changed a Service since the last reconcile, if anyone did.

use super::status;
use crate::Service;
use crate::hash::hash;

/// Equal for two states of a Service that call for the same work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fingerprint {
    /// What the Service's owner writes.
    pub request: u64,
    /// The finalizer and the condition, which only we should write.
    pub bookkeeping: u64,
    /// Written by us or, if the provider says so, by another program.
    pub ingress: u64,
}

impl Fingerprint {
    pub fn of(service: &Service) -> Self {
        let condition = status::condition(service)
            .map(|condition| (&condition.status, &condition.reason, &condition.message));
        Self {
            request: service.digest(),
            bookkeeping: hash(&(status::has_finalizer(service), condition)),
            ingress: hash(&service.ingress()),
        }
    }
}

#[cfg(test)]
mod tests {
    use sandbox::objects::merged;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::service;

    fn digest(patch: Value) -> Fingerprint {
        let base = json!({"spec": {"type": "LoadBalancer", "ports": [{"port": 80}]}});
        Fingerprint::of(&service(merged(base, patch)))
    }

    #[test]
    fn every_field_that_upstream_reacts_to_is_a_change() {
        let is_change = |patch: Value| digest(patch) != digest(json!({}));
        for spec in [
            json!({"type": "NodePort"}),
            json!({"ports": [{"port": 81}]}),
            json!({"ports": [{"port": 80, "targetPort": "http"}]}),
            json!({"ports": [{"port": 80, "appProtocol": "h2c"}]}),
            json!({"ports": [{"port": 80, "protocol": "SCTP"}]}),
            json!({"externalIPs": ["192.0.2.1"]}),
            json!({"loadBalancerIP": "192.0.2.1"}),
            json!({"loadBalancerSourceRanges": ["192.0.2.0/24"]}),
            json!({"externalTrafficPolicy": "Local"}),
            json!({"healthCheckNodePort": 30000}),
            json!({"sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 1}}}),
            json!({"ipFamilies": ["IPv4", "IPv6"]}),
            json!({"selector": {"app": "new"}}),
        ] {
            assert!(is_change(json!({"spec": spec})), "{spec}");
        }
        assert!(
            is_change(json!({"metadata": {"uid": "new"}}))
                && is_change(json!({"metadata": {"annotations": {"any": ""}}}))
        );
        assert!(!is_change(
            json!({"metadata": {"resourceVersion": "2"}, "spec": {"clusterIP": "10.96.0.9"}})
        ));
    }
}
