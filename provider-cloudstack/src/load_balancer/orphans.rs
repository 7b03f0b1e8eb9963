//! Rules and addresses under a load balancer's name that no Service of this cluster has.

use std::collections::HashSet;
use std::sync::Arc;

use ccm_core::{Orphan, Result, Service};

use super::names::{BaseName, OWNER_TAG};
use crate::api::{Address, Api, Rule};

/// Names hold only a Service's UID, so nothing tells this cluster's from another's.
const DOUBT: &str = "another cluster in the same account or project may own it";

pub async fn find(api: &Api, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
    let live: HashSet<String> =
        services.iter().map(|service| service.default_load_balancer_name()).collect();
    let ownerless =
        |name: &str| BaseName::starting(name).filter(|base| !live.contains(base.as_str()));
    let (rules, addresses) = tokio::try_join!(api.list::<Rule>(&[]), api.list::<Address>(&[]))?;

    let used: HashSet<&str> = rules.iter().map(|rule| rule.address.as_str()).collect();
    let addresses = addresses
        .iter()
        .filter(|address| !used.contains(address.id.as_str()))
        .filter_map(|address| {
            let base = ownerless(address.tag(OWNER_TAG)?)?;
            Some(format!("public address {}, acquired for {}", address.ip, base.as_str()))
        });
    let rules =
        rules.iter().filter(|rule| ownerless(&rule.name).is_some_and(|base| base.owns(rule)));
    let rules = rules.map(|rule| format!("load balancer rule {} on {}", rule.name, rule.ip));
    Ok(rules.chain(addresses).map(|resource| Orphan::uncertain(resource, DOUBT)).collect())
}
