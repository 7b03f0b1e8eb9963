//! For providers that only choose an address, which [kube-vip](https://kube-vip.io) then announces.
//!
//! We tell kube-vip the address in an annotation. It binds the address on a Node, names that Node in
//! another annotation, and copies the address into the Service's status.

mod ports;

use std::net::IpAddr;

pub use self::ports::{REFUSED_PORTS, neighbours, refused_ports};
use crate::controllers::service::status;
use crate::{Outcome, Result, Run, Service};

/// The annotation with the addresses to announce, which commas separate.
pub const ADDRESSES: &str = "kube-vip.io/loadbalancerIPs";
/// In place of an address, this tells kube-vip to ask a DHCP server for one.
pub const DHCP: &str = "0.0.0.0";
/// The annotation in which kube-vip keeps the address that DHCP gave it.
pub const FROM_DHCP: &str = "kube-vip.io/requestedIP";
/// The annotation in which kube-vip names the Node that last began to announce the address.
pub const HOST: &str = "kube-vip.io/vipHost";
/// The outcome of a plan that leaves the rest to kube-vip.
pub const HANDED_OVER: Outcome = Outcome::Delegated { to: "kube-vip" };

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

/// The reason of the Service's `LoadBalancerReady` condition.
pub fn reason(service: &Service) -> Option<&str> {
    status::condition(service).map(|condition| condition.reason.as_str())
}

/// Edits the annotations and the labels of the Service that is being worked on, in one write.
pub async fn write(run: &Run, annotations: &[Edit], labels: &[Edit]) -> Result<()> {
    let [annotations, labels] = [annotations, labels]
        .map(|edits| Vec::from_iter(edits.iter().map(|(key, value)| (*key, value.as_deref()))));
    run.service()?.edit(&annotations, &labels).await
}
