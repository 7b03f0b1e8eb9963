//! A host as an instance, whether Cattle or the metadata service told of it.

use std::net::IpAddr;

use ccm_core::{Instance, NodeAddress, is_label_value};

use super::identity;
use crate::api::wire::HostLabels;

// What the Go provider reports for every host. Volumes and selectors may hold these.
const INSTANCE_TYPE: &str = "rancher";
const DEFAULT_ZONE: &str = "FailureDomain1";
const DEFAULT_REGION: &str = "Region1";

pub fn instance(
    uuid: &str,
    hostname: &str,
    state: &str,
    addresses: &[IpAddr],
    labels: &HostLabels,
) -> Instance {
    let mut instance = Instance::new(identity::provider_id(uuid), hostname);
    state.clone_into(&mut instance.state);
    INSTANCE_TYPE.clone_into(&mut instance.instance_type);
    instance.zone = label_or(labels.zone.as_deref(), DEFAULT_ZONE);
    instance.region = label_or(labels.region.as_deref(), DEFAULT_REGION);
    instance.addresses = addresses
        .iter()
        .flat_map(|ip| [NodeAddress::internal(ip), NodeAddress::external(ip)])
        .chain((!hostname.is_empty()).then(|| NodeAddress::hostname(hostname)))
        .collect();
    instance
}

/// Rancher's labels hold any text.
fn label_or(text: Option<&str>, default: &str) -> String {
    text.filter(|text| !text.is_empty() && is_label_value(text)).unwrap_or(default).to_owned()
}
