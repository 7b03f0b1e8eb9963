//! What a Service tells kube-vip, and what kube-vip writes on it.

use std::net::IpAddr;

use crate::controllers::service::status;
use crate::{Ingress, IngressPort, Service};

/// The annotation with the addresses to announce, which commas separate.
pub const ADDRESSES: &str = "kube-vip.io/loadbalancerIPs";
/// In place of an address, this tells kube-vip to ask a DHCP server for one.
pub const DHCP: &str = "0.0.0.0";
/// The annotation in which kube-vip keeps the address that DHCP gave it.
pub const FROM_DHCP: &str = "kube-vip.io/requestedIP";
/// The annotation in which kube-vip names the Node that last began to announce the address.
pub const HOST: &str = "kube-vip.io/vipHost";

/// An annotation or a label, with its new value or `None` to remove it.
pub type Edit = (&'static str, Option<String>);

/// The text of [`ADDRESSES`], unless it is empty.
pub fn told(service: &Service) -> Option<&str> {
    service.metadata.annotation(ADDRESSES).filter(|text| !text.is_empty())
}

/// The addresses in the Service's status.
pub fn published(service: &Service) -> impl Iterator<Item = IpAddr> {
    service.ingress().iter().filter_map(|ingress| ingress.ip.as_ref()?.parse().ok())
}

/// The status that kube-vip would write for these addresses. It withdraws one that lacks the ports.
pub fn ingress(service: &Service, addresses: impl IntoIterator<Item = IpAddr>) -> Vec<Ingress> {
    let ports = service.spec.ports.iter().map(|it| IngressPort::new(it.port, it.protocol));
    let with_ports = |address| Ingress { ports: ports.clone().collect(), ..Ingress::ip(address) };
    addresses.into_iter().map(with_ports).collect()
}

/// The reason of the Service's `LoadBalancerReady` condition.
pub fn reason(service: &Service) -> Option<&str> {
    status::condition(service).map(|condition| condition.reason.as_str())
}

/// The addresses that kube-vip binds for a Service. It reads the annotation, else the status, and
/// else the spec.
pub(super) fn addresses_of(service: &Service) -> Vec<String> {
    match service.metadata.annotation(ADDRESSES) {
        None if service.ingress().is_empty() => split(&service.spec.load_balancer_ip),
        None => split(&status::list(service.ingress())),
        Some(DHCP) => split(service.metadata.annotation(FROM_DHCP).unwrap_or_default()),
        Some(list) => split(list),
    }
}

/// The addresses in a list, in one spelling and one order.
pub(super) fn split(list: &str) -> Vec<String> {
    let parsed = list.split(',').filter_map(|text| text.trim().parse::<IpAddr>().ok());
    std::collections::BTreeSet::from_iter(parsed).iter().map(IpAddr::to_string).collect()
}

/// Orders Services by age.
pub(super) fn birth(service: &Service) -> (Option<&str>, String) {
    (service.metadata.creation_timestamp.as_deref(), service.key())
}
