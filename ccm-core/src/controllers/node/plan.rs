//! What to write on a Node, given its machine. No I/O.

use std::collections::BTreeMap;

use super::addresses;
use crate::{
    AddressKind, Error, Instance, Node, NodeAddress, Notice, Result, Step, is_label_value,
};

/// Each stable label with its beta twin, in the order type, zone, region.
const TWINS: [(&str, &str); 3] = [
    ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"),
    ("topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"),
    ("topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"),
];

/// Which labels follow the machine after initialisation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refresh {
    Nothing,
    TypeAndTopology,
    Everything,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Update {
    /// Written first, so that no untainted Node is ever seen without them.
    pub addresses: Option<Vec<NodeAddress>>,
    pub provider_id: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub removes_taint: bool,
}

impl Update {
    pub fn changes_spec_or_labels(&self) -> bool {
        self.provider_id.is_some() || !self.labels.is_empty() || self.removes_taint
    }

    pub fn steps(&self, node: &Node) -> Vec<Step> {
        let step = |description: String| Step::update(format!("Node {}", node.name()), description);
        let addresses = self.addresses.iter().map(|new| {
            let moves = addresses::primary(&node.status.addresses)
                .is_some_and(|old| Some(old) != addresses::primary(new));
            step(format!("set addresses to {}", addresses::list(new)))
                .disruptive(moves && !node.is_uninitialized())
        });
        let provider_id = self.provider_id.iter().map(|id| format!("set provider ID to {id}"));
        let labels = self.labels.iter().map(|(key, value)| format!("label {key}={value}"));
        let taint = self.removes_taint.then(|| "remove the uninitialized taint".to_owned());
        addresses.chain(provider_id.chain(labels).chain(taint).map(step)).collect()
    }
}

/// For a Node that has the start-up taint.
pub(super) fn initialize(node: &Node, instance: &Instance, refresh: Refresh) -> Result<Update> {
    if node.provider_id().is_none() && instance.provider_id.is_empty() {
        return Err(Error::transient("the cloud gives no provider ID for the machine"));
    }
    if !has_address(instance) {
        return Err(Error::transient(format!(
            "the cloud shows no address for machine {} yet",
            instance.name
        )));
    }
    Ok(Update {
        addresses: changed_addresses(node, instance)?,
        provider_id: node.provider_id().is_none().then(|| instance.provider_id.clone()),
        labels: differing(node, machine_labels(node, instance, refresh, true)),
        removes_taint: true,
    })
}

/// For any other Node. Without its machine, only beta labels are copied to their stable twins.
pub(super) fn maintain(
    node: &Node,
    instance: Option<&Instance>,
    refresh: Refresh,
) -> Result<Update> {
    let beta = |&(stable, beta): &(&str, &str)| {
        Some((stable.to_owned(), node.metadata.label(beta)?.to_owned()))
    };
    let mut labels: BTreeMap<String, String> = TWINS.iter().filter_map(beta).collect();
    if let Some(instance) = instance.filter(|_| refresh != Refresh::Nothing) {
        labels.extend(machine_labels(node, instance, refresh, false));
    }
    let addresses =
        instance.map(|instance| changed_addresses(node, instance)).transpose()?.flatten();
    Ok(Update { addresses, labels: differing(node, labels), ..Update::default() })
}

/// Nothing can reach a Node by a host name alone.
fn has_address(instance: &Instance) -> bool {
    instance.addresses.iter().any(|address| address.kind != AddressKind::Hostname)
}

fn changed_addresses(node: &Node, instance: &Instance) -> Result<Option<Vec<NodeAddress>>> {
    if !has_address(instance) {
        return Ok(None);
    }
    let mut from_cloud = instance.addresses.clone();
    if !node.is_uninitialized() && !instance.has_configured_order {
        addresses::keep_primary(&node.status.addresses, &mut from_cloud);
    }
    Ok(Some(addresses::desired(node, &from_cloud)?)
        .filter(|desired| *desired != node.status.addresses))
}

fn machine_labels(
    node: &Node,
    instance: &Instance,
    refresh: Refresh,
    is_new: bool,
) -> BTreeMap<String, String> {
    let may_write = |key: &str| {
        refresh == Refresh::Everything || (is_new && node.metadata.label(key).is_none())
    };
    let mut labels = instance.labels.clone();
    labels.retain(|key, _| !is_reserved(key) && may_write(key));
    for ((stable, beta), value) in
        TWINS.into_iter().zip([&instance.instance_type, &instance.zone, &instance.region])
    {
        if !value.is_empty() {
            labels.extend([stable, beta].map(|key| (key.to_owned(), value.clone())));
        }
    }
    // The API server would refuse the whole Node for one bad value.
    labels.retain(|_, value| is_label_value(value));
    labels
}

/// The Warning for a type, zone or region that the Node lacks because no label can hold it.
pub(super) fn unusable_label(node: &Node, instance: &Instance) -> Option<Notice> {
    let values = [&instance.instance_type, &instance.zone, &instance.region];
    let mut labels = TWINS.into_iter().map(|(stable, _)| stable).zip(values);
    let (key, value) =
        labels.find(|(key, value)| !is_label_value(value) && node.metadata.label(key).is_none())?;
    let message = format!(
        "The Node gets no label {key}, since \"{}\" cannot be a label's value; name it in ASCII letters \
         and digits in the cloud-config or the cloud, and label this Node yourself",
        crate::excerpt(value)
    );
    Some(Notice::warning("InvalidLabel", message))
}

fn is_reserved(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    let is_under = |root| {
        domain.strip_suffix(root).is_some_and(|rest: &str| rest.is_empty() || rest.ends_with('.'))
    };
    is_under("kubernetes.io") || is_under("k8s.io")
}

fn differing(node: &Node, mut labels: BTreeMap<String, String>) -> BTreeMap<String, String> {
    labels.retain(|key, value| node.metadata.label(key) != Some(value));
    labels
}
