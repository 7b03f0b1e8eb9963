//! Notices that a balancer's container has moved or gone, which changes its address.
//!
//! Cattle tells nobody of that. It shows in the ports that each host publishes, and one listing of
//! hosts is far smaller than one of balancers, which have a rule per node.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ccm_core::{Backoff, Cluster, Locked, Service, ago};
use tokio::time::sleep;

use super::balancers::Shared;
use super::names;
use crate::instances::hosts::{Hosts, Listing};

/// The period doubles while Cattle fails.
const PERIOD: Backoff =
    Backoff { first: Duration::from_secs(10), longest: Duration::from_secs(60) };
const LISTING_AGE: Duration = Duration::from_secs(2);
/// The balancer's own record may trail its host's. A difference that outlasts this many reconciles
/// is left to the drift check.
const MOST_TRIGGERS: u32 = 3;

type Addresses = BTreeSet<IpAddr>;

/// Has a Service reconciled whenever its status differs from where the hosts show its balancer.
pub async fn follow_moves(hosts: Arc<Hosts>, shared: Arc<Shared>, cluster: Cluster) {
    let (mut failures, mut differences) = (0, HashMap::<String, (Addresses, u32)>::new());
    loop {
        sleep(PERIOD.doubled(failures)).await;
        let served = served(&shared, &cluster);
        if served.is_empty() {
            continue;
        }
        // The controllers report a Cattle that is down.
        let Ok(listing) = hosts.since(ago(LISTING_AGE)).await else {
            failures += 1;
            continue;
        };
        failures = 0;
        let (mut published, mut earlier) = (published(&listing), std::mem::take(&mut differences));
        for (service, id) in served {
            let (key, found) = (service.key(), published.remove(&*id).unwrap_or_default());
            let shown = service.ingress().iter().filter_map(|it| it.ip.as_ref()?.parse().ok());
            if found == shown.collect() {
                continue;
            }
            let same = earlier.remove(&key).filter(|(addresses, _)| *addresses == found);
            let triggers = same.map_or(0, |(_, triggers)| triggers);
            if triggers < MOST_TRIGGERS {
                cluster.wake_service(&key);
            }
            differences.insert(key, (found, MOST_TRIGGERS.min(triggers + 1)));
        }
    }
}

/// The Services that have an address, each with the id of its balancer.
fn served(shared: &Shared, cluster: &Cluster) -> Vec<(Arc<Service>, String)> {
    let usage = shared.usage.locked();
    let ids: HashMap<_, _> = usage.balancers().map(|(id, it)| (&it.name, id)).collect();
    let services = cluster.services().all().into_iter().filter(|it| !it.ingress().is_empty());
    services.filter_map(|it| ids.get(&names::balancer(&it)).map(|id| (it, (*id).clone()))).collect()
}

/// By the id of a Cattle service.
fn published(listing: &Listing) -> HashMap<&str, Addresses> {
    let mut published = HashMap::<_, Addresses>::new();
    for endpoint in listing.by_uuid.values().flat_map(|host| &host.public_endpoints) {
        published.entry(endpoint.service_id.as_str()).or_default().extend(endpoint.ip_address);
    }
    published
}
