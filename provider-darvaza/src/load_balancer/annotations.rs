//! What a Service says of its addresses: in our annotations, in kube-vip's and in MetalLB's.

use std::net::IpAddr;

use ccm_core::config::Annotation;
use ccm_core::{Error, Result, Service, kube_vip};

const ADDRESSES: &str = "an IP address, or one of each family joined by a comma";

pub(crate) const KUBE_VIP_ADDRESSES: Annotation = Annotation::new(
    kube_vip::ADDRESSES,
    ADDRESSES,
    "the lowest free address of each family",
    "The Service's addresses, which kube-vip announces. Set it yourself to ask for particular ones",
);

pub(super) const POOL: Annotation = Annotation::new(
    "ccm.k8s.rs/pool",
    "a pool's name",
    "any pool that serves the Service",
    "Draw the address from this pool. It does not move a Service that has one",
)
.with_aliases(&["metallb.io/address-pool", "metallb.universe.tf/address-pool"])
.restricting_access();

const METALLB_ADDRESSES: Annotation = Annotation::new(
    "metallb.io/loadBalancerIPs",
    ADDRESSES,
    "none",
    "Ask for these addresses, in place of `spec.loadBalancerIP`",
)
.with_aliases(&["metallb.universe.tf/loadBalancerIPs"]);

const SHARING_KEY: Annotation = Annotation::new(
    "metallb.io/allow-shared-ip",
    "any text",
    "none",
    "Share an address with Services that have the same text, in any namespace",
)
.with_aliases(&["metallb.universe.tf/allow-shared-ip"]);

/// Services hold it, so its form never changes.
pub(super) const HANDLED_REQUEST: Annotation = Annotation::new(
    "ccm.k8s.rs/darvaza-request",
    "written by the controller",
    "none",
    "The IP families and addresses that the Service asked for when it was last served. The address moves only if the request differs from this",
);

/// Services hold it, so its form never changes.
pub(super) const ASSIGNED: Annotation = Annotation::new(
    "ccm.k8s.rs/darvaza-assigned",
    "written by the controller",
    "none",
    "The Service's UID and the addresses that it was given. With these the controller recognises a copied Service, and an address that you edited",
);

pub(crate) const ALL: &[Annotation] =
    &[KUBE_VIP_ADDRESSES, POOL, METALLB_ADDRESSES, SHARING_KEY, HANDLED_REQUEST, ASSIGNED];

/// MetalLB's controller writes these.
pub(crate) const IGNORED: &[&str] =
    &["metallb.io/ip-allocated-from-pool", "metallb.universe.tf/ip-allocated-from-pool"];

pub(super) fn join(addresses: &[IpAddr]) -> String {
    Vec::from_iter(addresses.iter().map(IpAddr::to_string)).join(",")
}

pub(super) fn parse_addresses(text: &str) -> Result<Vec<IpAddr>, &'static str> {
    let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let addresses = entries.take(3).map(str::parse).collect::<Result<Vec<IpAddr>, _>>().ok();
    addresses
        .filter(|all| all.len() < 2 || matches!(all[..], [a, b] if a.is_ipv4() != b.is_ipv4()))
        .ok_or("write one IP address, or one of each family joined by a comma")
}

/// The addresses in kube-vip's annotation, whether we wrote it or a user did.
pub(super) fn announced(service: &Service) -> Result<Vec<IpAddr>> {
    Ok(KUBE_VIP_ADDRESSES.parse(&service.metadata, parse_addresses)?.unwrap_or_default())
}

/// The addresses that the Service asks for in places that only users write, as they are written.
pub(super) fn asked_text(service: &Service) -> &str {
    let annotated = METALLB_ADDRESSES.get(&service.metadata).filter(|text| !text.trim().is_empty());
    annotated.unwrap_or(&service.spec.load_balancer_ip).trim()
}

pub(super) fn asked(service: &Service) -> Result<Vec<IpAddr>> {
    let annotated =
        METALLB_ADDRESSES.parse(&service.metadata, parse_addresses)?.unwrap_or_default();
    let text = service.spec.load_balancer_ip.trim();
    if text.is_empty() || !annotated.is_empty() {
        return Ok(annotated);
    }
    let problem = "spec.loadBalancerIP is not an IP address; correct or remove it";
    Ok(vec![text.parse().map_err(|_| Error::invalid(problem))?])
}

pub(super) fn pool(service: &Service) -> Option<&str> {
    POOL.get(&service.metadata).map(str::trim).filter(|name| !name.is_empty())
}

pub(super) fn sharing_key(service: &Service) -> Option<&str> {
    SHARING_KEY.get(&service.metadata).filter(|key| !key.is_empty())
}

/// The value of [`HANDLED_REQUEST`] for a Service that has been dealt with in these families.
pub(super) fn request(service: &Service, families: &[&str]) -> String {
    format!("{};{:.100}", families.join(","), asked_text(service))
}

/// Whether the addresses that the Service asks for are those that it asked for when it was last served.
pub(super) fn asks_as_before(service: &Service) -> bool {
    let handled = HANDLED_REQUEST.get(&service.metadata);
    handled.is_some_and(|handled| handled.ends_with(&request(service, &[])))
}
