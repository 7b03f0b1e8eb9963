//! Whether a Service is ours, and what we owe it. The controller and `plan` both ask here.

use super::status::{self, SERVED_CLASS};
use crate::Service;
use crate::cluster::{ClassFilter, Cluster};
use crate::config::{Annotation, parse_bool};

pub(crate) const PAUSED: Annotation = Annotation::new(
    "ccm.k8s.rs/paused",
    "boolean",
    "`false`",
    "Change nothing in the cloud for this Service, even if it is deleted",
);

/// What we owe a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Duty {
    Serve,
    /// Remove its load balancer, then the finalizer.
    Delete,
    /// Remove the load balancer of a Service that went, or became another controller's, with no
    /// finalizer of ours to hold it. Only a process that saw it go can know.
    DeleteDeparted,
}

/// `None` for a Service that needs nothing from us.
pub(crate) fn duty(service: &Service, classes: &ClassFilter) -> Option<Duty> {
    if classes.covers(service) && !service.metadata.is_terminating() {
        return Some(Duty::Serve);
    }
    let is_ours = classes.covers(service) || was_ours(service, classes);
    (is_ours && status::has_finalizer(service)).then_some(Duty::Delete)
}

impl Cluster {
    /// Whether a provider's [own task](crate::Cloud::with_service_task) may delete this Service's
    /// load balancer or remove its finalizer: its class is or was ours, and it is not paused.
    pub fn may_let_go(&self, service: &Service) -> bool {
        (self.classes.covers(service) || was_ours(service, &self.classes)) && !is_paused(service)
    }
}

/// Leaving a Service alone is the safe reading of a typo.
pub(crate) fn is_paused(service: &Service) -> bool {
    PAUSED.get(&service.metadata).is_some_and(|text| parse_bool(text.trim()) != Ok(false))
}

/// Whether `earlier`, which was ours, has departed, given what now has its name.
pub(super) fn has_departed(
    earlier: &Service,
    now: Option<&Service>,
    classes: &ClassFilter,
) -> bool {
    now.filter(|now| now.metadata.uid == earlier.metadata.uid)
        .is_none_or(|now| !classes.covers(now) && duty(now, classes).is_none())
}

/// Every controller uses the same finalizer, and a change of type erases the class.
fn was_ours(service: &Service, classes: &ClassFilter) -> bool {
    let has_condition = status::condition(service).is_some();
    match SERVED_CLASS.get(&service.metadata).filter(|_| has_condition) {
        Some(class) => classes.takes(Some(class).filter(|class| !class.is_empty())),
        // Go's controllers and our first release wrote no such annotation. A change of type also
        // erases the addresses, so a Service that is Ready with none has lost its controller.
        None if service.is_load_balancer() => {
            status::is_ready(service) && service.ingress().is_empty()
        }
        None => classes.takes_classless || has_condition,
    }
}

#[cfg(test)]
mod tests {
    use sandbox::objects::merged;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::service;

    #[test]
    fn the_duty_follows_type_class_finalizer_and_who_served_it() {
        let (ensure, delete) = (Some(Duty::Serve), Some(Duty::Delete));
        let filters = [(None, true), (Some("ours"), true), (Some("ours"), false)].map(
            |(class, takes_classless)| ClassFilter {
                class: class.map(str::to_owned),
                takes_classless,
            },
        );
        let held = json!({"metadata": {"finalizers": [status::FINALIZER]}, "spec": {"type": "LoadBalancer"}});
        let terminating = json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}});
        let stripped = json!({"metadata": {"finalizers": ["other"]}});
        let cluster_ip = json!({"spec": {"type": "ClusterIP"}});
        let class = |class| json!({"spec": {"loadBalancerClass": class}});
        let served = |class| json!({"metadata": {"annotations": {SERVED_CLASS.name(): class}}});
        let message = "The load balancer is at 192.0.2.1";
        let ready = json!({"status": {"conditions": [{"type": "LoadBalancerReady", "status": "True", "message": message}]}});
        let address = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}});
        for (patches, expected) in [
            (vec![], [ensure, ensure, None]),
            (vec![&class("ours")], [None, ensure, ensure]),
            (vec![&terminating], [delete, delete, None]),
            (vec![&terminating, &stripped], [None; 3]),
            (vec![&cluster_ip], [delete, delete, None]),
            (vec![&cluster_ip, &stripped], [None; 3]),
            (vec![&cluster_ip, &ready], [delete; 3]),
            (vec![&cluster_ip, &ready, &served("ours")], [None, delete, delete]),
            // It went through ClusterIP to another class.
            (vec![&class("theirs"), &ready, &served("")], [delete, delete, None]),
            (vec![&class("theirs"), &ready, &address, &served("ours")], [None, delete, delete]),
            (vec![&class("theirs"), &ready], [delete; 3]),
            // Another controller serves it: one of ours, our first release, or Go's.
            (vec![&class("theirs"), &ready, &served("theirs"), &terminating], [None; 3]),
            (vec![&class("theirs"), &ready, &address], [None; 3]),
            (vec![&class("theirs"), &served("")], [None; 3]),
        ] {
            let json: Value = patches.into_iter().cloned().fold(held.clone(), merged);
            let service = service(json.clone());
            assert_eq!(filters.each_ref().map(|filter| duty(&service, filter)), expected, "{json}");
        }
    }
}
