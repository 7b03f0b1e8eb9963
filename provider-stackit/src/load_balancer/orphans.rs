//! Load balancers and credentials under our names that no Service has, and the named addresses. Pure.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use ccm_core::{Instance, Orphan, Service, excerpt};

use super::labels::{CLUSTER_ID, CLUSTER_NAME};
use super::{names, public_ip};
use crate::api::wire::{Credential, LoadBalancer, PublicIp, Summary};

const UNMARKED: &str = "it carries no cluster ID, so another cluster in this project may own it";

pub(super) fn strays(
    services: &[Arc<Service>],
    balancers: &[Summary],
    logins: &[Credential],
) -> Vec<Orphan> {
    let uids: HashSet<_> = services.iter().map(|it| it.metadata.uid.as_str()).collect();
    // A credential has no labels, so it is whose its load balancer is.
    let marks: HashMap<_, _> = balancers.iter().map(|it| (&it.name, &it.labels)).collect();
    let stray = |name: &String, resource: String| {
        names::service_uid(name).filter(|uid| !uids.contains(uid))?;
        let label = |key| marks.get(name).and_then(|it| it.get(key)).map_or("", String::as_str);
        let orphan = match label(CLUSTER_ID) {
            "" => Orphan::uncertain(resource, UNMARKED),
            id => Orphan::marked(resource, excerpt(id)).in_cluster(label(CLUSTER_NAME)),
        };
        Some(orphan.called(name).left_by(names::service_name(name)))
    };
    let balancers = balancers.iter().filter_map(|Summary { name, external_address, .. }| {
        Some(stray(name, format!("load balancer {name}"))?.on(external_address))
    });
    let logins =
        logins.iter().filter_map(|Credential { display_name, credentials_ref, .. }| {
            stray(display_name, format!("credential {display_name} ({credentials_ref})"))
        });
    balancers.chain(logins).collect()
}

pub(super) fn named_address(ip: &PublicIp) -> Option<Orphan> {
    Some(Orphan::named_address(&ip.ip, public_ip::mark_on(ip)?))
}

/// A server that has the address or the name of a target of this cluster's.
pub(super) fn live_member(
    balancers: &[LoadBalancer],
    cluster_id: &str,
    machines: &[Instance],
) -> Option<String> {
    let is_its = |it: &&LoadBalancer| it.labels.get(CLUSTER_ID).is_some_and(|id| id == cluster_id);
    let pools = balancers.iter().filter(is_its).flat_map(|it| &it.target_pools);
    let targets: BTreeSet<_> = pools.flat_map(|pool| pool.targets.iter()).collect();
    let is_target = |machine: &&Instance| {
        targets.iter().any(|it| machine.has_address(it.ip) || machine.name == it.display_name)
    };
    machines.iter().find(is_target).map(|machine| machine.name.clone())
}
