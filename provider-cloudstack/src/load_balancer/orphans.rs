//! Rules and addresses under a load balancer's name that no Service of this cluster has.

use std::collections::HashSet;
use std::sync::Arc;

use ccm_core::{Orphan, Result, Service, excerpt};

use super::marks::{self, Owner};
use super::names::BaseName;
use crate::api::{Address, Api, Rule};

/// Without a mark there is only a Service's UID, which does not tell one cluster from another.
const DOUBT: &str = "another cluster in the same account or project may own it";

pub async fn find(api: &Api, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
    let live: HashSet<String> =
        services.iter().map(|service| service.default_load_balancer_name()).collect();
    let is_ownerless = |base: &BaseName| !live.contains(base.as_str());
    let orphan = |resource: String, cluster: Option<&str>| match cluster {
        Some(cluster) => Orphan::marked(excerpt(&resource), cluster),
        None => Orphan::uncertain(excerpt(&resource), DOUBT),
    };
    let (rules, addresses) = tokio::try_join!(api.list::<Rule>(&[]), api.list::<Address>(&[]))?;

    let used: HashSet<&str> = rules.iter().map(|rule| rule.address.as_str()).collect();
    let unused = addresses.iter().filter(|address| !used.contains(address.id.as_str()));
    let addresses = unused.filter_map(|address| {
        let owner = Owner::of(address)?;
        BaseName::starting(owner.base).filter(is_ownerless)?;
        Some(orphan(
            format!("public address {}, acquired for {}", address.ip, owner.base),
            owner.cluster,
        ))
    });
    let rules = rules.iter().filter_map(|rule| {
        BaseName::of_rule(rule).filter(is_ownerless)?;
        Some(orphan(
            format!("load balancer rule {} on {}", rule.name, rule.ip),
            marks::cluster_of(rule),
        ))
    });
    Ok(rules.chain(addresses).collect())
}
