//! Rules and addresses under a load balancer's name that no Service of this cluster has.

use std::collections::HashSet;
use std::sync::Arc;

use ccm_core::{Orphan, Result, Service};

use super::marks::{BaseName, Owner, address_name, owner};
use super::observe::Reader;
use crate::api::{Address, Internal, Rule};

/// Without a mark there is only a Service's UID, which does not tell one cluster from another.
const DOUBT: &str = "another cluster in the same account or project may own it";
const UNPROVEN: &str = "only an unanswered request or the status of the Service pointed at it";

pub async fn find(reader: &Reader, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
    let live: HashSet<String> =
        services.iter().map(|service| service.default_load_balancer_name()).collect();
    let is_ownerless = |base: &BaseName| !live.contains(base.as_str());
    let orphan = |resource: String, cluster: Option<&str>| match cluster {
        Some(cluster) => Orphan::marked(resource, cluster),
        None => Orphan::uncertain(resource, DOUBT),
    };
    let (rules, addresses, internals) = tokio::try_join!(
        reader.api.list::<Rule>(&[]),
        reader.addresses(false),
        reader.api.optional(reader.api.list::<Internal>(&[]))
    )?;

    let used: HashSet<&str> = rules.iter().map(|rule| rule.address.as_str()).collect();
    let is_bare = |it: &&Address| {
        !used.contains(it.id.as_str()) && address_name::marks_on(it).next().is_none()
    };
    let bare = addresses.iter().filter(is_bare).filter_map(|address| {
        let owner = Owner::of(address)?;
        let base = BaseName::starting(owner.base).filter(is_ownerless)?;
        let mut orphan = orphan(
            format!("public address {}, acquired for {}", address.ip, owner.base),
            owner.cluster,
        );
        orphan.doubt = orphan.doubt.or((!owner.is_proven).then(|| UNPROVEN.to_owned()));
        Some(orphan.called(base.as_str()))
    });
    let all_rules = rules.iter().map(|it| (&it.name, &it.ip, &it.description));
    let rules = all_rules
        .chain(internals.iter().map(|it| (&it.name, &it.ip, &it.description)))
        .filter_map(|(name, ip, description)| {
            let base = BaseName::starting(name)
                .filter(|base| base.layout_named(name).is_some() && is_ownerless(base))?;
            let orphan = orphan(
                format!("load balancer rule {name} on {ip}"),
                owner::cluster_of(description),
            );
            Some(
                orphan
                    .in_cluster(owner::cluster_name_of(description).unwrap_or_default())
                    .called(base.as_str())
                    .on(ip)
                    .left_by(owner::service_of(description).unwrap_or_default()),
            )
        });
    let named = addresses.iter().flat_map(|address| {
        address_name::marks_on(address).map(|mark| Orphan::named_address(&address.ip, mark))
    });
    Ok(rules.chain(bare).chain(named).collect())
}

/// A VM behind a rule of this cluster's. CloudStack takes a VM out of every rule when it expunges it.
pub async fn live_member(reader: &Reader, cluster_id: &str) -> Result<Option<String>> {
    let is_its = |description: &str| owner::cluster_of(description) == Some(cluster_id);
    let (mut rules, internals) = tokio::try_join!(
        reader.api.list::<Rule>(&[]),
        reader.api.optional(reader.api.list::<Internal>(&[]))
    )?;
    rules.retain(|rule| is_its(&rule.description));
    let internals = internals.into_iter().filter(|it| is_its(&it.description));
    let members = reader.members(&rules).await?.into_values().flatten();
    Ok(members.chain(internals.flat_map(|it| it.members)).map(|member| member.name).min())
}
