//! The writes to a Service's annotation. The controller writes the status.

use std::net::IpAddr;

use ccm_core::{Outcome, Result, ServiceHandle};

use super::annotations::{KUBE_VIP_ADDRESSES, announced};
use super::plan;

/// The order and spelling of an annotation that a user wrote are kept.
pub(super) async fn assign(handle: &mut ServiceHandle, addresses: &[IpAddr]) -> Result<Outcome> {
    let announced = announced(handle.service())?;
    let is_announced = announced.len() == addresses.len()
        && addresses.iter().all(|address| announced.contains(address));
    if !is_announced {
        let list = addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(",");
        handle.annotate(&[(KUBE_VIP_ADDRESSES.name(), Some(&list))]).await?;
    }
    Ok(plan::ready(handle.service(), addresses))
}

pub(super) async fn release(handle: &mut ServiceHandle) -> Result<Outcome> {
    handle.annotate(&[(KUBE_VIP_ADDRESSES.name(), None)]).await.map(|()| Outcome::Removed)
}
