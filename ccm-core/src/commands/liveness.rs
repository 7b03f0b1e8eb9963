//! Looks for signs that the cluster named by `--cluster-id` still runs.
//!
//! One sign puts all of its resources in doubt. An address that is being acquired, or a load
//! balancer with no member for the moment, shows no life of its own.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::survey::Survey;
use crate::{Cloud, Instance, Node, Orphan, Result, Route, Service, excerpt};

const SECOND_LOOK: Duration = Duration::from_secs(1);

/// Finds a resource whose Service the context has, which shows that the context is the same cluster
/// under a newer ID. `orphans` are what the cluster would have left if it had no Services.
pub(super) async fn of_services(
    survey: &Survey,
    orphans: &[Orphan],
    services: &[Arc<Service>],
) -> Result<Option<String>> {
    let (Ok(planner), [_, ..]) = (survey.planner(), services) else { return Ok(None) };
    let unclaimed: HashSet<_> =
        planner.orphans(services).await?.into_iter().map(|orphan| orphan.resource).collect();
    // Any cluster can have a Service that names an address, so a name shows nothing.
    let mut marked = orphans.iter().filter(|it| it.cluster_id.is_some() && it.named.is_none());
    let claimed = marked.find(|orphan| !unclaimed.contains(&orphan.resource));
    Ok(claimed.map(|orphan| format!("the context has the Service of {}", orphan.resource)))
}

/// Finds a machine that a load balancer or a route may lead to. One empty listing is no proof of
/// death, so it looks twice.
///
/// `others` are the Nodes of a cluster that has none of these load balancers' Services. Their machines
/// are no members, although a rebuilt cluster often has the names and addresses of the old one.
pub(super) async fn of_machines(
    cloud: &Cloud,
    cluster_id: &str,
    orphans: &[Orphan],
    others: &[Arc<Node>],
) -> Result<Option<String>> {
    let others: HashSet<_> = others.iter().filter_map(|node| node.provider_id()).collect();
    for pause in [Duration::ZERO, SECOND_LOOK] {
        sleep(pause).await;
        let mut machines = match cloud.instances() {
            Some(instances) => instances.list().await?,
            None => Vec::new(),
        };
        let mut routes = orphans.iter().filter(|it| it.doubt.is_none()).flat_map(|it| &it.route);
        let next_hop = routes.find_map(|route| machines.iter().find(|it| leads_to(route, it)));
        let next_hop = next_hop.map(|machine| machine.name.clone());
        machines.retain(|machine| !others.contains(&*machine.provider_id));
        let machine = match (next_hop, &cloud.load_balancers) {
            (None, Some(load_balancers)) => {
                load_balancers.live_member(cluster_id, &machines).await?
            }
            (next_hop, _) => next_hop,
        };
        if let Some(name) = machine {
            return Ok(Some(format!("machine {} still exists", excerpt(&name))));
        }
    }
    Ok(None)
}

fn leads_to(route: &Route, machine: &Instance) -> bool {
    (!route.node.is_empty() && route.node.eq_ignore_ascii_case(&machine.name))
        || route.next_hop.is_some_and(|hop| machine.has_address(hop))
}
