//! What a Service asks of us.

use super::status;
use crate::Service;
use crate::cloud::setup::hash;
use crate::cluster::Claim;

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

pub(crate) fn of(service: &Service, claim: &Claim) -> Duty {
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
