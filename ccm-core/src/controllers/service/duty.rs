//! What a Service asks of us.

use super::status;
use crate::Service;
use crate::cluster::ClassFilter;
use crate::hash::hash;

/// Upstream's finalizer. Services hold it, so it never changes.
pub(crate) const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Duty {
    Ensure,
    /// Remove its load balancer, then the finalizer.
    CleanUp,
    Nothing,
}

pub(crate) fn has_finalizer(service: &Service) -> bool {
    service.metadata.finalizers.iter().any(|finalizer| finalizer == FINALIZER)
}

pub(crate) fn of(service: &Service, claim: &ClassFilter) -> Duty {
    let was_ours = match service.is_load_balancer() {
        true => claim.covers(service),
        // A change of type erases the class. Other controllers use the same finalizer, so when they
        // own the classless Services, only our condition shows that this one was ours.
        false => claim.takes_classless || status::condition(service).is_some(),
    };
    match claim.covers(service) && !service.metadata.is_terminating() {
        true => Duty::Ensure,
        false if was_ours && has_finalizer(service) => Duty::CleanUp,
        false => Duty::Nothing,
    }
}

/// Equal for two states of a Service that call for the same work.
pub(super) fn digest(service: &Service) -> u64 {
    let condition = status::condition(service)
        .map(|condition| (&condition.status, &condition.reason, &condition.message));
    hash(&(request_digest(service), has_finalizer(service), service.ingress(), condition))
}

/// The part of [`digest`] that the Service's owner writes.
pub(super) fn request_digest(service: &Service) -> u64 {
    let meta = &service.metadata;
    hash(&(&meta.uid, &meta.annotations, &meta.labels, meta.is_terminating(), &service.spec))
}

#[cfg(test)]
mod tests {
    use sandbox::objects::merged;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::service;

    fn held(patch: Value) -> Service {
        let base = json!({"metadata": {"finalizers": [FINALIZER]}, "spec": {"type": "LoadBalancer", "ports": [{"port": 80}]}});
        service(merged(base, patch))
    }

    #[test]
    fn the_duty_follows_type_class_and_finalizer() {
        use Duty::{CleanUp, Ensure, Nothing};
        let claims = [(None, true), (Some("ours"), true), (Some("ours"), false)].map(
            |(class, takes_classless)| ClassFilter {
                class: class.map(str::to_owned),
                takes_classless,
            },
        );
        let terminating = json!({"deletionTimestamp": "2026-01-01T00:00:00Z"});
        let ours = json!({"conditions": [{"type": "LoadBalancerReady"}]});
        for (patch, expected) in [
            (json!({}), [Ensure, Ensure, Nothing]),
            (json!({"spec": {"loadBalancerClass": "ours"}}), [Nothing, Ensure, Ensure]),
            (json!({"metadata": terminating}), [CleanUp, CleanUp, Nothing]),
            (
                json!({"metadata": terminating, "spec": {"loadBalancerClass": "theirs"}, "status": ours}),
                [Nothing; 3],
            ),
            (
                json!({"metadata": merged(terminating.clone(), json!({"finalizers": ["other"]}))}),
                [Nothing; 3],
            ),
            (json!({"spec": {"type": "ClusterIP"}}), [CleanUp, CleanUp, Nothing]),
            (json!({"spec": {"type": "ClusterIP"}, "status": ours}), [CleanUp; 3]),
            (json!({"spec": {"type": "ClusterIP"}, "metadata": {"finalizers": []}}), [Nothing; 3]),
        ] {
            assert_eq!(
                claims.each_ref().map(|claim| of(&held(patch.clone()), claim)),
                expected,
                "{patch}"
            );
        }
    }

    #[test]
    fn every_field_that_upstream_reacts_to_is_a_change() {
        let is_change = |patch: Value| digest(&held(patch)) != digest(&held(json!({})));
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
        ] {
            assert!(is_change(json!({"spec": spec})), "{spec}");
        }
        assert!(
            is_change(json!({"metadata": {"uid": "new"}}))
                && is_change(json!({"metadata": {"annotations": {"any": ""}}}))
        );
        assert!(!is_change(
            json!({"metadata": {"resourceVersion": "2"}, "spec": {"selector": {"app": "new"}}})
        ));
    }
}
