//! Rules and addresses under a load balancer's name that no Service of this cluster has.

use std::collections::HashSet;
use std::sync::Arc;

use ccm_core::{Ingress, Orphan, Result, Service, excerpt};

use super::marks::{self, Owner};
use super::names::BaseName;
use super::naming;
use super::observe::Observer;
use crate::api::{Address, Internal, Rule};

/// Without a mark there is only a Service's UID, which does not tell one cluster from another.
const DOUBT: &str = "another cluster in the same account or project may own it";
const UNPROVEN: &str = "it only appeared when a request of the Service went unanswered";

pub async fn find(observer: &Observer, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
    let live: HashSet<String> =
        services.iter().map(|service| service.default_load_balancer_name()).collect();
    let is_ownerless = |base: &BaseName| !live.contains(base.as_str());
    let orphan = |resource: String, cluster: Option<&str>| match cluster {
        Some(cluster) => Orphan::marked(excerpt(&resource), cluster),
        None => Orphan::uncertain(excerpt(&resource), DOUBT),
    };
    let (rules, addresses, internals) = tokio::try_join!(
        observer.api.list::<Rule>(&[]),
        observer.addresses(false),
        observer.optional(observer.api.list::<Internal>(&[]))
    )?;

    let used: HashSet<&str> = rules.iter().map(|rule| rule.address.as_str()).collect();
    let is_bare =
        |it: &&Address| !used.contains(it.id.as_str()) && naming::marks_on(it).next().is_none();
    let bare = addresses.iter().filter(is_bare).filter_map(|address| {
        let owner = Owner::of(address)?;
        let base = BaseName::starting(owner.base).filter(is_ownerless)?;
        let mut orphan = orphan(
            format!("public address {}, acquired for {}", address.ip, owner.base),
            owner.cluster,
        );
        orphan.doubt = orphan.doubt.or((!owner.is_proven).then(|| UNPROVEN.to_owned()));
        let mut service = former_service(&base, None);
        service.status.load_balancer.ingress.push(Ingress::ip(&address.ip));
        Some(orphan.left_by(base.as_str(), service))
    });
    let all_rules = rules.iter().map(|it| (&it.name, &it.ip, &it.description));
    let rules = all_rules
        .chain(internals.iter().map(|it| (&it.name, &it.ip, &it.description)))
        .filter_map(|(name, ip, description)| {
            let base = BaseName::starting(name)
                .filter(|base| base.layout_named(name).is_some() && is_ownerless(base))?;
            let orphan = orphan(
                format!("load balancer rule {name} on {ip}"),
                marks::cluster_of(description),
            );
            Some(
                orphan
                    .left_by(base.as_str(), former_service(&base, marks::service_of(description))),
            )
        });
    let named = addresses.iter().flat_map(|address| {
        naming::marks_on(address).map(|mark| Orphan::named_address(&address.ip, mark))
    });
    Ok(rules.chain(bare).chain(named).collect())
}

/// A VM behind a rule of this cluster's. CloudStack takes a VM out of every rule when it expunges it.
#[allow(clippy::disallowed_methods, reason = "the least name is the same in any order")]
pub async fn live_member(observer: &Observer, cluster_id: &str) -> Result<Option<String>> {
    let is_its = |description: &str| marks::cluster_of(description) == Some(cluster_id);
    let (mut rules, internals) = tokio::try_join!(
        observer.api.list::<Rule>(&[]),
        observer.optional(observer.api.list::<Internal>(&[]))
    )?;
    rules.retain(|rule| is_its(&rule.description));
    let internals = internals.into_iter().filter(|it| is_its(&it.description));
    let members = observer.members(&rules).await?.into_values().flatten();
    Ok(members.chain(internals.flat_map(|it| it.members)).map(|member| member.name).min())
}

fn former_service(base: &BaseName, key: Option<(&str, &str)>) -> Service {
    let (mut service, (namespace, name)) = (Service::default(), key.unwrap_or_default());
    service.metadata.uid = base.as_str().chars().skip(1).collect();
    (service.metadata.namespace, service.metadata.name) = (namespace.into(), name.into());
    // It may have asked for its address by number, so only a tag can show that to be its own.
    service.spec.load_balancer_ip = "unknown".into();
    service
}
