//! Which addresses a Service has been given. kube-vip copies any annotation into the status, and a
//! Service can be copied with both, so our own annotation, which names the UID, has the last word.

use std::net::IpAddr;

use ccm_core::kube_vip::{self, Edit, published, reason};
use ccm_core::{Service, serde_json};
use serde::{Deserialize, Serialize};

use super::annotations::{ASSIGNED, HANDLED_REQUEST, KUBE_VIP_ADDRESSES, announced, join};

/// The value of [`ASSIGNED`]. Services hold it, so its form never changes.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Assigned {
    uid: String,
    addresses: Vec<IpAddr>,
    /// Those of them that we put into kube-vip's annotation. The user wrote the others.
    written: Vec<IpAddr>,
    /// What the status showed when they were assigned, and may show until it is written.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    former: Vec<IpAddr>,
    /// The name that the addresses have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) name: Option<String>,
}

impl Assigned {
    pub(super) fn of(service: &Service) -> Option<Self> {
        serde_json::from_str(ASSIGNED.get(&service.metadata)?).ok()
    }

    /// The annotation's value for a Service that gets these addresses.
    pub(super) fn text(service: &Service, addresses: &[IpAddr], name: Option<String>) -> String {
        let (announced, ours) = (announced(service).unwrap_or_default(), written(service));
        let mut written = addresses.to_vec();
        written.retain(|it| ours.contains(it) || !announced.contains(it));
        let former = match Self::of(service).filter(|old| old.addresses == addresses) {
            Some(old) => old.former,
            None => published(service).filter(|it| !addresses.contains(it)).collect(),
        };
        let (uid, addresses) = (service.metadata.uid.clone(), addresses.to_vec());
        serde_json::json!(Self { uid, addresses, written, former, name }).to_string()
    }
}

/// The addresses that we have given the Service or, if there are none, that another controller has.
pub(super) fn served(service: &Service) -> Vec<IpAddr> {
    match Assigned::of(service) {
        Some(copied) if copied.uid != service.metadata.uid => Vec::new(),
        Some(assigned) if !has_moved(service, &assigned) => assigned.addresses,
        _ => {
            // Unless we called it Ready, the status of a Service that we have dealt with may only
            // repeat kube-vip's annotation.
            let is_proof = matches!(reason(service), Some("Ready" | "Paused"))
                || (HANDLED_REQUEST.get(&service.metadata).is_none()
                    && !matches!(reason(service), Some("InvalidConfiguration" | "PortConflict")));
            let announced = announced(service).unwrap_or_default();
            published(service).filter(|it| is_proof || !announced.contains(it)).collect()
        }
    }
}

/// Whether the addresses that a Service shows kube-vip are those that it was given, or come from DHCP.
pub(crate) fn is_given(service: &Service) -> bool {
    let (Ok(announced), served) = (announced(service), served(service)) else { return false };
    announced.iter().any(IpAddr::is_unspecified)
        || (!served.is_empty() && announced.iter().all(|it| served.contains(it)))
}

/// Whether it was we who gave the Service what [`served`] returns. Releases up to 0.2.0 left only
/// the condition to say so.
pub(super) fn is_confirmed(service: &Service) -> bool {
    Assigned::of(service).map_or(reason(service) == Some("Ready"), |it| !has_moved(service, &it))
}

/// False for a Service that is new to us, or that another controller has moved since we served it.
pub(super) fn is_in_our_care(service: &Service) -> bool {
    // The controller gives these reasons to any Service, before the first plan.
    let is_known = !matches!(reason(service), None | Some("Provisioning" | "Paused"))
        || HANDLED_REQUEST.get(&service.metadata).is_some();
    Assigned::of(service).map_or(is_known, |it| !has_moved(service, &it))
}

/// Whether the status has addresses that neither we nor kube-vip can have written.
fn has_moved(service: &Service, Assigned { addresses, former, .. }: &Assigned) -> bool {
    let known =
        [addresses.clone(), former.clone(), announced(service).unwrap_or_default()].concat();
    reason(service) == Some("Ready")
        && published(service).next().is_some()
        && published(service).all(|it| !known.contains(&it))
}

/// The addresses that we put into kube-vip's annotation. Releases up to 0.2.0 did not record that,
/// and took them all for their own.
pub(super) fn written(service: &Service) -> Vec<IpAddr> {
    if let Some(assigned) = Assigned::of(service) {
        return assigned.written;
    }
    let was_served = is_confirmed(service) || HANDLED_REQUEST.get(&service.metadata).is_some();
    let announced = announced(service).unwrap_or_default().into_iter();
    announced.filter(|it| was_served && !it.is_unspecified()).collect()
}

/// The edits that take back what we wrote on a Service, and the addresses that they release.
pub(super) fn take_back(service: &Service) -> (Vec<Edit>, Vec<IpAddr>) {
    let (announced, written) = (announced(service).unwrap_or_default(), written(service));
    let (ours, users): (Vec<_>, Vec<_>) =
        announced.into_iter().partition(|it| written.contains(it));
    let keys =
        [ASSIGNED.name(), HANDLED_REQUEST.name(), kube_vip::REFUSED_PORTS.name(), kube_vip::HOST];
    let mut edits = Vec::from(keys.map(|key| (key, None)));
    edits.retain(|(key, _)| service.metadata.annotation(key).is_some());
    if !ours.is_empty() {
        edits.push((KUBE_VIP_ADDRESSES.name(), (!users.is_empty()).then(|| join(&users))));
    }
    (edits, ours)
}
