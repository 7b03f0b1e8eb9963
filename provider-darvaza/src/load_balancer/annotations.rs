//! The annotation through which kube-vip learns a Service's addresses.

use std::net::IpAddr;

use ccm_core::config::Annotation;
use ccm_core::{Result, Service};

pub(crate) const KUBE_VIP_ADDRESSES: Annotation = Annotation::new(
    "kube-vip.io/loadbalancerIPs",
    "an IP address, or one of each family joined by a comma",
    "the lowest free address of each family",
    "The Service's addresses, which kube-vip announces. Set it yourself to ask for particular ones",
);

/// The addresses in the annotation, whether we wrote it or a user did.
pub(super) fn announced(service: &Service) -> Result<Vec<IpAddr>> {
    let parse = |text: &str| {
        let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let addresses = entries.take(3).map(str::parse).collect::<Result<Vec<IpAddr>, _>>().ok();
        addresses
            .filter(|all| all.len() < 2 || matches!(all[..], [a, b] if a.is_ipv4() != b.is_ipv4()))
            .ok_or("write one IP address, or one of each family joined by a comma")
    };
    Ok(KUBE_VIP_ADDRESSES.parse(&service.metadata, parse)?.unwrap_or_default())
}
