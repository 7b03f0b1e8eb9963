//! Load balancers and credentials under our names that no Service has, and the named addresses. Pure.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use ccm_core::{Instance, Orphan, Service};

use super::{labels, names, public_ip};
use crate::api::wire::{Credential, LoadBalancer, PublicIp, Summary};

const UNMARKED: &str = "it carries no cluster ID, so another cluster in this project may own it";

pub(super) fn find(
    services: &[Arc<Service>],
    balancers: &[Summary],
    credentials: &[Credential],
    ips: &[PublicIp],
) -> Vec<Orphan> {
    let uids: HashSet<_> = services.iter().map(|it| it.metadata.uid.as_str()).collect();
    // A credential has no labels, so it is whose its load balancer is.
    let marks: HashMap<_, _> = balancers.iter().map(|it| (&it.name, &it.labels)).collect();
    let balancers = balancers
        .iter()
        .map(|it| (&it.name, format!("load balancer {}", it.name), &*it.external_address));
    let credentials =
        credentials.iter().map(|Credential { display_name, credentials_ref, .. }| {
            (display_name, format!("credential {display_name} ({credentials_ref})"), "")
        });
    let strays = balancers.chain(credentials).filter_map(|(name, resource, address)| {
        names::service_uid(name).filter(|uid| !uids.contains(uid))?;
        let orphan = match marks.get(name).filter(|it| !it.cluster_id.is_empty()) {
            Some(it) => Orphan::marked(resource, &it.cluster_id).in_cluster(&it.cluster_name),
            None => Orphan::uncertain(resource, UNMARKED),
        };
        Some(orphan.called(name).on(address).left_by(names::service_name(name)))
    });
    let named =
        ips.iter().filter_map(|ip| Some(Orphan::named_address(&ip.ip, public_ip::mark_on(ip)?)));
    strays.chain(named).collect()
}

/// A server that has the address or the name of a target of this cluster's.
pub(super) fn live_member(
    balancers: &[LoadBalancer],
    cluster_id: &str,
    machines: &[Instance],
) -> Option<String> {
    let is_its =
        |it: &&LoadBalancer| it.labels.get(labels::CLUSTER_ID).is_some_and(|id| id == cluster_id);
    let pools = balancers.iter().filter(is_its).flat_map(|it| &it.target_pools);
    let targets: BTreeSet<_> = pools.flat_map(|pool| pool.targets.iter()).collect();
    let is_target = |machine: &&Instance| {
        targets.iter().any(|it| machine.has_address(it.ip) || machine.name == it.display_name)
    };
    machines.iter().find(is_target).map(|machine| machine.name.clone())
}
