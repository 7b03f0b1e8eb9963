//! Keeps a Service that has no address from holding up the others.
//!
//! From v1.2.0, kube-vip stops for 30 s at every event of such a Service, to wait for an address. It
//! skips the events of a Service that it is told to ignore, but a wait that has begun ends only
//! when the annotation for addresses exists. So we write that annotation too, and leave it empty.
//! Even then each wait takes a second, so a new Service is hidden in our first write to it.

use super::service::{ADDRESSES, Edit, reason};
use crate::Service;
use crate::config::Annotation;

const IGNORE: &str = "kube-vip.io/ignore";

/// Services hold it, so its form never changes.
pub(super) const MARK: Annotation = Annotation::new(
    "ccm.k8s.rs/waits-for-address",
    "written by the controller",
    "none",
    "Says that the controller set `kube-vip.io/ignore`, and will remove it when the Service gets an address",
);

fn has_address(service: &Service) -> bool {
    service.metadata.annotation(ADDRESSES).is_some()
        || !service.ingress().is_empty()
        || !service.spec.load_balancer_ip.is_empty()
}

/// The annotations that make kube-vip skip a Service with no address, unless its owner has done so.
/// They are the [first annotations](crate::Traits::first_annotations) of a provider that calls
/// [`KubeVip::run`](super::KubeVip::run).
pub fn hide(service: &Service) -> Vec<(&'static str, &'static str)> {
    let is_owners =
        service.metadata.annotation(IGNORE).is_some() && MARK.get(&service.metadata).is_none();
    match has_address(service) || is_owners {
        true => Vec::new(),
        false => vec![(MARK.name(), "true"), (IGNORE, "true")],
    }
}

/// The edits that a Service needs now. `is_ours` is false for another class, and `is_given` says
/// whether the Service has been given its addresses.
pub(super) fn edits(service: &Service, is_ours: bool, is_given: bool) -> Vec<Edit> {
    let hiding = hide(service);
    if is_ours && reason(service).is_some() && !hiding.is_empty() {
        let values = hiding.into_iter().chain([(ADDRESSES, "")]);
        return values.map(|(key, value)| (key, Some(value.to_owned()))).collect();
    }
    let is_empty = service.metadata.annotation(ADDRESSES) == Some("");
    let is_over = !service.is_load_balancer() || (is_ours && is_given && !is_empty);
    let mut edits = if is_over { resume(service) } else { Vec::new() };
    edits.extend((is_empty && !edits.is_empty()).then_some((ADDRESSES, None)));
    edits
}

/// The edits that let kube-vip see the Service again. An `ignore` that its owner wrote stays.
pub(super) fn resume(service: &Service) -> Vec<Edit> {
    let edits = MARK.get(&service.metadata).map(|_| vec![(MARK.name(), None), (IGNORE, None)]);
    edits.unwrap_or_default()
}
