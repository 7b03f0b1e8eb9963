//! Whose a `LoadBalancer` object is.
//!
//! Only its name ties it to a Service, through a checksum that covers the Service's UID. Its labels
//! say where to look, but two clusters in one namespace can write the very same ones.

use std::collections::BTreeSet;
use std::sync::Arc;

use ccm_core::{AddressClaim, AddressMark, Orphan, Service, kube_vip};

use super::annotations::{ASSIGNED, PRIMARY, label};
use super::name::balancer_name;
use crate::api::{Balancer, Vm};
use crate::config::Config;

/// The name of a Service's load balancer, if it is made under this cluster name.
pub fn name_under(cluster_name: &str, service: &Service) -> String {
    let meta = &service.metadata;
    balancer_name(cluster_name, &meta.namespace, &meta.name, &meta.uid)
}

/// The cluster name under which `balancer` was made for `service`; `None` if it is another's.
pub fn made_under<'a>(
    balancer: &'a Balancer,
    service: &Service,
    config: &'a Config,
) -> Option<&'a str> {
    let names = [Some(config.cluster_name.as_str()), balancer.meta.label(label::CLUSTER)];
    names.into_iter().flatten().find(|name| name_under(name, service) == balancer.meta.name)
}

/// The key of the Service that an object was made for, by its labels.
pub fn service_of(balancer: &Balancer) -> Option<String> {
    let label = |key| balancer.meta.label(key);
    Some(format!("{}/{}", label(label::SERVICE_NAMESPACE)?, label(label::SERVICE_NAME)?))
}

/// The ID of the cluster that made or marked it.
pub fn mark_of(balancer: &Balancer) -> Option<&str> {
    balancer.meta.label(label::CLUSTER_ID)
}

/// The name of that cluster, or empty.
pub fn cluster_name_of(balancer: &Balancer) -> &str {
    balancer.meta.label(label::CLUSTER).unwrap_or_default()
}

/// Whether it has gone to another cluster or namespace, although its name still fits the Service
/// that it was made for. If only its cluster's ID has changed, it keeps the labels checked here.
pub fn is_handed_over(balancer: &Balancer, claim: &AddressClaim, config: &Config) -> bool {
    name_mark(balancer).is_some_and(|mark| !claim.owns(&mark))
        && !(bears_cluster_name(balancer, config) && service_of(balancer).is_some())
}

/// The value of [`ASSIGNED`] for a Service that is given this load balancer's address.
pub fn assignment(service: &Service, balancer: &Balancer) -> String {
    format!("{}/{}", service.metadata.uid, balancer.meta.name)
}

/// Whether the Service's annotations were written for another Service or another load balancer, as
/// after a copy or a restore. It may be announced at the address, but it was not given that.
pub fn is_copy(service: &Service, balancer: &Balancer) -> bool {
    ASSIGNED.get(&service.metadata).is_some_and(|it| it != assignment(service, balancer))
}

/// Whether we gave the Service the address. Releases up to 0.2.0 left only the condition to say so.
pub fn was_given(service: &Service, balancer: &Balancer) -> bool {
    match ASSIGNED.get(&service.metadata) {
        Some(text) => text == assignment(service, balancer),
        None => !matches!(kube_vip::reason(service), None | Some("Provisioning")),
    }
}

/// Whether the address that a Service shows kube-vip is one that we or the Go controller wrote for it.
pub fn is_given(service: &Service) -> bool {
    let is_recorded = match ASSIGNED.get(&service.metadata) {
        Some(text) => text.starts_with(&service.metadata.uid),
        None => address_of(service).is_some() || service.metadata.label(PRIMARY.name()).is_some(),
    };
    is_recorded && (kube_vip::told(service).is_some() || address_of(service).is_some())
}

/// What a named load balancer says of itself. It is then no longer one Service's.
pub fn name_mark(balancer: &Balancer) -> Option<AddressMark> {
    AddressMark::from_values(AddressMark::LABELS.map(|key| balancer.meta.label(key)))
}

pub fn bears_cluster_name(balancer: &Balancer, config: &Config) -> bool {
    balancer.meta.label(label::CLUSTER) == Some(&config.cluster_name)
}

/// The address that kube-vip published for a Service.
pub fn address_of(service: &Service) -> Option<&str> {
    service.ingress().first()?.ip.as_deref()
}

/// Those of `candidates` that are the Service's, the one in use first. There are several if an
/// earlier controller ran under more than one cluster name.
pub fn owned_by(
    service: &Service,
    mut candidates: Vec<Arc<Balancer>>,
    config: &Config,
) -> Vec<Arc<Balancer>> {
    candidates.retain(|balancer| made_under(balancer, service, config).is_some());
    candidates.sort_by_cached_key(|balancer| {
        let lacks = |address| address != Some(balancer.allocated_ip.as_str());
        (
            lacks(address_of(service)),
            lacks(kube_vip::told(service)),
            !bears_cluster_name(balancer, config),
            balancer.meta.name.clone(),
        )
    });
    candidates.dedup_by(|a, b| a.meta.name == b.meta.name);
    candidates
}

/// A VM that may be a Node of the cluster with this ID. A load balancer lists no members, so only a
/// label that names another guest cluster rules a VM out, and the default name rules out none.
pub fn live_member(
    balancers: &[Arc<Balancer>],
    vms: &[Arc<Vm>],
    cluster_id: &str,
) -> Option<String> {
    // An address that was only handed to the cluster does not have its ID in this label.
    let is_its = |it: &&Arc<Balancer>| mark_of(it) == Some(cluster_id);
    let labels = balancers.iter().filter(is_its).map(|it| it.meta.label(label::CLUSTER));
    let names: BTreeSet<_> = labels.map(Option::unwrap_or_default).collect();
    let may_belong = |vm: &&Arc<Vm>| {
        names.iter().any(|name| {
            vm.cluster.is_empty() || vm.cluster == *name || matches!(*name, "" | "kubernetes")
        })
    };
    vms.iter().find(may_belong).map(|vm| vm.meta.name.clone())
}

/// What to report of a load balancer that no Service uses. `is_spare` is for one that belongs to a
/// Service all the same.
pub fn orphan(balancer: &Balancer, is_spare: bool, config: &Config) -> Option<Orphan> {
    let (key, service) = (balancer.meta.key(), service_of(balancer).unwrap_or_default());
    let resource = format!("load balancer {key} ({}) of Service {service}", balancer.allocated_ip);
    let orphan = match mark_of(balancer) {
        _ if is_spare => Orphan::certain(format!("{resource}, which uses another")),
        Some(id) => Orphan::marked(resource, id).in_cluster(cluster_name_of(balancer)),
        None if !bears_cluster_name(balancer, config) => return None,
        None => Orphan::uncertain(resource, "another cluster of this name may share the namespace"),
    };
    Some(orphan.called(&balancer.meta.name).left_by(service))
}
