//! The route controller: every Node's pod network gets a route, and no other route of ours remains.
//!
//! The route table is one object, so it has one queue key. A pass follows each change of the Nodes
//! that bears on a route, and one that fails in any part is retried.

mod plan;

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use self::plan::{NETWORK_UNAVAILABLE, NodePlan, Reachability, cluster_cidrs, plan};
use crate::backoff::jitter;
use crate::config::parse_bool;
use crate::metrics::names::ROUTE_SYNCS;
use crate::queue::{Limits, Names, Next, Priority, Queue};
use crate::{
    Change, Cloud, Context, Controller, Error, Flags, Node, Notice, Patch, Permission, Result,
    Route, Routes,
};

const KEY: &str = "routes";
const WATCH_GATE: &str = "CloudControllerManagerWatchBasedRoutesReconciliation";
const CALLS_AT_ONCE: usize = 32;
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// Nodes that join together share passes, and so listings.
const PAUSE_BETWEEN_TRIGGERS: Duration = Duration::from_millis(250);

pub(super) fn controller() -> Controller {
    let controller = Controller::new("node-route-controller", run)
        .with_alias("route")
        .with_client_name("route-controller")
        .with_permissions(&[Permission::new(&["patch"], "", "nodes/status")]);
    // The underscore is upstream's.
    Controller { event_source: "route_controller", applies, ..controller }
}

fn applies(cloud: &Cloud, flags: &Flags) -> bool {
    flags.boolean("configure-cloud-routes") && cloud.routes().is_some()
}

/// What a pass would do now, for the `plan` command.
pub(crate) async fn preview(
    cloud: &Cloud,
    flags: &Flags,
    nodes: &[Arc<Node>],
) -> Result<Vec<String>> {
    let Some(routes) = cloud.routes().filter(|_| applies(cloud, flags)) else {
        return Ok(Vec::new());
    };
    Ok(plan(&cluster_cidrs(flags.text("cluster-cidr"))?, nodes, list(routes).await?).steps())
}

async fn run(context: Context) -> Result<()> {
    let has_routes = |cloud: &Cloud| cloud.routes().is_some();
    if !context.flags.boolean("configure-cloud-routes")
        || !context.wait_for_capability("routes", has_routes).await
    {
        return Ok(());
    }
    let ours: Arc<[IpNet]> = cluster_cidrs(context.flags.text("cluster-cidr"))?.into();
    // A pass over an empty cache would delete every route.
    if context.until_stopped(context.cluster.nodes().ready()).await.is_none() {
        return Ok(());
    }
    let queue = Queue::new(
        &context,
        Names { queue: "Routes", controller: "route" },
        Limits::new(1, LONGEST_BACKOFF),
    );
    let rest = match period(&context.flags) {
        Duration::ZERO => None,
        period => Some(period),
    };
    let work = |_| {
        let (context, ours) = (context.clone(), ours.clone());
        async move {
            match pass(&context, &ours).await {
                Ok(()) => {
                    rest.map_or(Next::Rest, |period| Next::After(jitter(period), Priority::Routine))
                }
                Err(error) => {
                    tracing::warn!("{error}; trying again");
                    Next::Retry(error)
                }
            }
        }
    };
    tokio::join!(queue.run(&context.stop, work), context.until_stopped(trigger(&context, &queue)));
    Ok(())
}

/// Go lists the routes every 10 s unless its gate is on. Since changes are watched, we poll that
/// often only when told to, and otherwise look for drift as rarely as with load balancers.
fn period(flags: &Flags) -> Duration {
    let mut gates = flags.list("feature-gates").iter().filter_map(|gate| gate.split_once('='));
    let gate = gates
        .rfind(|(name, _)| name.trim() == WATCH_GATE)
        .and_then(|(_, on)| parse_bool(on.trim()).ok());
    let polls =
        gate.map_or(flags.is_given("route-reconciliation-period"), |watches_only| !watches_only);
    flags.duration(if polls { "route-reconciliation-period" } else { "drift-check-period" })
}

async fn trigger(context: &Context, queue: &Queue) {
    let (mut changes, mut cloud) = (context.cluster.nodes().changes(), context.cloud.clone());
    loop {
        // The pass reads the cache, which holds every change that has been sent by now.
        while changes.try_recv().is_ok() {}
        queue.add(KEY, Priority::Urgent);
        tokio::time::sleep(PAUSE_BETWEEN_TRIGGERS).await;
        let relevant =
            async { while changes.recv().await.is_some_and(|change| !bears_on_routes(&change)) {} };
        tokio::select! {
            () = relevant => {}
            Ok(()) = cloud.changed() => {}
        }
    }
}

fn bears_on_routes(change: &Change<Node>) -> bool {
    let (Some(old), Some(new)) = (&change.old, &change.new) else { return true };
    old.metadata.uid != new.metadata.uid
        || old.spec.pod_cidrs != new.spec.pod_cidrs
        || old.status.addresses != new.status.addresses
        || old.is_unmanaged() != new.is_unmanaged()
}

async fn list(routes: &dyn Routes) -> Result<Vec<Route>> {
    routes.list().await.map_err(|error| error.context("listing the routes"))
}

/// Does all that it can, and then returns the first failure.
async fn pass(context: &Context, ours: &[IpNet]) -> Result<()> {
    let cloud = context.cloud();
    let Some(routes) = cloud.routes() else { return Ok(()) };
    context.metrics.increment(&ROUTE_SYNCS, &[]);
    let listed = list(routes).await?;
    let plan = plan(ours, &context.cluster.nodes().all(), listed);
    let deletions =
        stream::iter(plan.stale).map(|route| delete(routes, route)).buffer_unordered(CALLS_AT_ONCE);
    let stuck: Vec<_> = deletions.filter_map(std::future::ready).collect().await;
    let nodes = stream::iter(plan.nodes).map(|plan| connect(context, routes, plan, &stuck));
    let results: Vec<_> = nodes.buffer_unordered(CALLS_AT_ONCE).collect().await;
    stuck.into_iter().map(|(_, error)| Err(error)).chain(results).collect()
}

/// Returns the route if it is still there, and why.
async fn delete(routes: &dyn Routes, route: Route) -> Option<(Route, Error)> {
    let Err(error) = routes.delete(&route).await else {
        tracing::info!(node = route.node, "deleted the route for {}", route.destination);
        return None;
    };
    let error = error.context(format!("deleting the route for {}", route.destination));
    Some((route, error))
}

/// Creates one Node's missing routes, then says on the Node whether it has them all.
async fn connect(
    context: &Context,
    routes: &dyn Routes,
    plan: NodePlan,
    stuck: &[(Route, Error)],
) -> Result<()> {
    let (node, mut result) = (&*plan.node, Ok(()));
    for route in &plan.missing {
        let created = match stuck
            .iter()
            .find(|(old, _)| plan::is_same_network(&old.destination, &route.destination))
        {
            Some((_, error)) => Err(error.clone()),
            None => routes.create(route).await,
        };
        match created
            .map_err(|error| error.context(format!("creating the route for {}", route.destination)))
        {
            Ok(()) => {
                tracing::info!(node = node.name(), "created the route for {}", route.destination)
            }
            Err(error) => {
                context.publish(node, Notice::warning("FailedToCreateRoute", error.to_string()));
                result = Err(error);
            }
        }
    }
    let reachability = if result.is_ok() { plan.goal } else { Reachability::UNROUTED };
    result.and(report(context, node, reachability).await)
}

async fn report(context: &Context, node: &Node, reachability: Reachability) -> Result<()> {
    if reachability.is_shown_by(node) {
        return Ok(());
    }
    let (Reachability { status, reason, message }, now) = (reachability, Time(Timestamp::now()));
    let patch = json!({"status": {"conditions": [{
        "type": NETWORK_UNAVAILABLE,
        "status": status,
        "reason": reason,
        "message": message,
        "lastHeartbeatTime": now,
        "lastTransitionTime": now,
    }]}});
    match context.cluster.nodes().patch_status(node, Patch::Strategic(patch)).await {
        Err(error) if error.status() != Some(404) => {
            Err(error.context(format!("setting {NETWORK_UNAVAILABLE} on Node {}", node.name())))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flags::common::CONTROLLERS;
    use crate::flags::parser::{Section, parse};

    #[test]
    fn routes_are_polled_only_on_request() {
        let seconds = |arguments: &[&str]| {
            period(&parse(&[Section::new("", CONTROLLERS)], arguments).unwrap().0).as_secs()
        };
        let [on, off] =
            [true, false].map(|value| format!("--feature-gates=Other=true,{WATCH_GATE}={value}"));
        assert_eq!(seconds(&[]), 600);
        assert_eq!(seconds(&["--route-reconciliation-period=30s"]), 30);
        assert_eq!(
            seconds(&["--route-reconciliation-period=30s", &on, "--drift-check-period=1h"]),
            3600
        );
        assert_eq!(seconds(&[&off]), 10);
    }
}
