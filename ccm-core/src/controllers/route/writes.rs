//! Turns what differs between the route table and the Nodes into plans for the executor.

use std::collections::BTreeMap;
use std::sync::Arc;

use ipnet::IpNet;
use tokio::sync::OnceCell;

use super::plan::{Difference, NETWORK_UNAVAILABLE, NodePlan, network};
use crate::executor::Action;
use crate::{Effect, Outcome, Plan, Result, Route, Routes, Step, Write};

/// The writes for one Node, or for one route that concerns none. No change waits for another.
pub(crate) struct Change {
    pub node: Option<NodePlan>,
    pub plan: Plan<Action>,
    /// The destinations that it writes. They count as busy until this is dropped.
    pub networks: Arc<[IpNet]>,
}

impl Change {
    /// Its writes, and then the write of its Node's condition.
    pub fn steps(&self) -> impl Iterator<Item = Step> {
        let wrong = self.node.as_ref().filter(|it| !it.goal.is_shown_by(&it.node));
        self.plan.steps().cloned().chain(wrong.map(|NodePlan { node, goal, .. }| {
            let node = format!("Node {}", node.name());
            Step::update(&node, format!("set {NETWORK_UNAVAILABLE}={} on {node}", goal.status))
        }))
    }
}

/// Routes that are created in one call, which the first of their writes makes for all.
struct Batch {
    routes: Vec<Route>,
    result: OnceCell<Result<()>>,
}

pub(super) fn changes(table: &Arc<dyn Routes>, difference: Difference) -> Vec<Change> {
    let mut stale = BTreeMap::<_, Vec<Route>>::new();
    for route in difference.stale {
        stale.entry(network(&route.destination)).or_default().push(route);
    }
    let missing = difference.nodes.iter().flat_map(|node| &node.missing);
    let unblocked =
        Vec::from_iter(missing.filter(|it| !stale.contains_key(&network(&it.destination))));
    let mut batches = BTreeMap::new();
    for chunk in unblocked.chunks(table.batch_size().max(1)).filter(|chunk| chunk.len() > 1) {
        let routes = chunk.iter().copied().cloned().collect();
        let batch = Arc::new(Batch { routes, result: OnceCell::new() });
        batches.extend(chunk.iter().map(|it| (it.destination.clone(), batch.clone())));
    }

    let for_node = |node: NodePlan| {
        // A destination holds one route, so the wrong one goes first. Its pods are cut off meanwhile.
        let sequences = node.missing.iter().map(|route| {
            let replaced = stale.remove(&network(&route.destination)).unwrap_or_default();
            let creation = create(table, route.clone(), batches.get(&route.destination).cloned());
            replaced.into_iter().map(|old| delete(table, old, true)).chain([creation]).collect()
        });
        let plan = Plan::new(Outcome::Ready(Vec::new())).then_each(sequences);
        let networks = node.missing.iter().filter_map(|it| network(&it.destination)).collect();
        Change { node: Some(node), plan, networks }
    };
    let nodes = Vec::from_iter(difference.nodes.into_iter().map(for_node));
    let alone = |route: Route, plan: fn(&Arc<dyn Routes>, Route) -> Plan<Action>| {
        let networks = network(&route.destination).into_iter().collect();
        Change { node: None, plan: plan(table, route), networks }
    };
    let deletions = stale.into_values().flatten().map(|route| alone(route, deletion));
    let marks = difference.unmarked.into_iter().map(|route| alone(route, marking));
    deletions.chain(marks).chain(nodes).collect()
}

/// The plan that deletes a route which nothing replaces.
pub(crate) fn deletion(table: &Arc<dyn Routes>, route: Route) -> Plan<Action> {
    Plan::new(Outcome::Removed).then([delete(table, route, false)])
}

fn delete(table: &Arc<dyn Routes>, route: Route, is_replaced: bool) -> Write<Action> {
    let (table, description) =
        (table.clone(), format!("delete the route for {}", route.destination));
    let step = Step::delete(resource(&route), description).disruptive(is_replaced);
    write(step, || async move { table.delete(&route).await })
}

fn marking(table: &Arc<dyn Routes>, route: Route) -> Plan<Action> {
    let description = format!("mark the route for {} with this cluster's ID", route.destination);
    let (table, step) = (table.clone(), Step::update(resource(&route), description));
    Plan::new(Outcome::Ready(Vec::new()))
        .then([write(step, || async move { table.mark(&route).await })])
}

fn create(table: &Arc<dyn Routes>, route: Route, batch: Option<Arc<Batch>>) -> Write<Action> {
    let description = format!("route {} to Node {}", route.destination, route.node);
    let (table, step) = (table.clone(), Step::create(resource(&route), description));
    write(step, || async move {
        if let Some(Batch { routes, result }) = batch.as_deref() {
            let result = result.get_or_init(|| table.create_batch(routes)).await;
            // A refusal may be for one route alone. After any other failure, all may be there.
            if !result.as_ref().is_err_and(|error| matches!(error.status(), Some(400 | 409))) {
                return result.clone();
            }
        }
        table.create(&route).await
    })
}

fn write<F>(step: Step, call: impl FnOnce() -> F + Send + Sync + 'static) -> Write<Action>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let action: Action = Box::new(|_| Box::pin(call()));
    Write::new(Effect::Other, step, action)
}

fn resource(route: &Route) -> String {
    format!("route {}", route.destination)
}
