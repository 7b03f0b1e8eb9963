//! The writes to a Service's annotations. The controller writes the status.

use std::net::IpAddr;

use ccm_core::{Outcome, Result, ServiceHandle};

use super::annotations::{HANDLED_REQUEST, KUBE_VIP_ADDRESSES, VIP_HOST, announced};
use super::desired::{Desired, is_same};

/// The order and spelling of an annotation that a user wrote are kept.
pub(super) async fn assign(handle: &mut ServiceHandle, desired: &Desired) -> Result<()> {
    let addresses = desired.addresses();
    let list = addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(",");
    let mut edits = vec![(HANDLED_REQUEST.name(), Some(desired.request.as_str()))];
    let before = announced(handle.service())?;
    if !is_same(&before, &addresses) {
        edits.push((KUBE_VIP_ADDRESSES.name(), Some(&list)));
        // It tells of the old address, and kube-vip writes it again with the new one.
        edits.extend((!before.is_empty()).then_some((VIP_HOST, None)));
    }
    handle.annotate(&edits).await
}

pub(super) async fn release(handle: &mut ServiceHandle) -> Result<Outcome> {
    if !handle.service().metadata.is_terminating() {
        let keys = [KUBE_VIP_ADDRESSES.name(), HANDLED_REQUEST.name(), VIP_HOST];
        handle.annotate(&keys.map(|key| (key, None))).await?;
    }
    Ok(Outcome::Removed)
}
