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
    let live = HashSet::<_>::from_iter(services.iter().map(|service| BaseName::of(service)));
    let orphan = |resource: String, cluster: Option<&str>| match cluster {
        Some(cluster) => Orphan::marked(resource, cluster),
        None => Orphan::uncertain(resource, DOUBT),
    };
    let (rules, addresses) = tokio::try_join!(all_rules(reader), reader.addresses())?;

    let of_rule = |rule @ Rule { name, ip, description, .. }: &Rule| {
        let base = BaseName::of_rule(rule).filter(|base| !live.contains(base))?;
        let resource = format!("load balancer rule {name} on {ip}");
        let orphan = orphan(resource, owner::cluster_of(description))
            .in_cluster(owner::cluster_name_of(description).unwrap_or_default())
            .left_by(owner::service_of(description).unwrap_or_default());
        Some(orphan.called(base.as_str()).on(ip))
    };
    let of_address = |address: &Address| {
        let owner = Owner::of(address)?;
        let base = BaseName::starting(owner.base).filter(|base| !live.contains(base))?;
        let resource = format!("public address {}, acquired for {}", address.ip, owner.base);
        let mut orphan = orphan(resource, owner.cluster);
        orphan.doubt = orphan.doubt.or((!owner.is_proven).then(|| UNPROVEN.to_owned()));
        Some(orphan.called(base.as_str()))
    };
    let used: HashSet<&String> = rules.iter().map(|rule| &rule.address).collect();
    let bare = addresses.iter().filter(|it| !used.contains(&it.id) && !address_name::is_named(it));
    let named = addresses.iter().flat_map(|address| {
        address_name::names_of(address).map(|mark| Orphan::named_address(&address.ip, mark))
    });
    Ok(rules.iter().filter_map(of_rule).chain(bare.filter_map(of_address)).chain(named).collect())
}

/// A VM behind a rule of this cluster's. CloudStack takes a VM out of every rule when it expunges it.
pub async fn live_member(reader: &Reader, cluster_id: &str) -> Result<Option<String>> {
    let mut rules = all_rules(reader).await?;
    rules.retain(|rule| owner::cluster_of(&rule.description) == Some(cluster_id));
    reader.add_members(&mut rules).await?;
    Ok(rules.into_iter().flat_map(|rule| rule.members).map(|member| member.name).min())
}

/// The account's public and internal rules.
async fn all_rules(Reader { api, .. }: &Reader) -> Result<Vec<Rule>> {
    let (public, internal) =
        tokio::try_join!(api.list::<Rule>(&[]), api.list_if_allowed::<Internal>(&[]))?;
    Ok(public.into_iter().chain(internal.into_iter().map(Rule::from)).collect())
}
