//! The route controller: every Node's pod network gets a route, and no other route of ours remains.
//!
//! This file turns events into passes. A pass follows each change of the Nodes that bears on a
//! route, and one that fails in any part is retried.

mod attempts;
mod plan;
mod planner;
#[cfg(test)]
mod tests;
mod worker;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use self::plan::{cluster_cidrs, loses_condition};
pub(crate) use self::planner::Planner;
use self::worker::{Worker, needs_same_routes};
pub(crate) use self::writes::deletion;
use crate::queue::Limits;
use crate::{Change, Cloud, Context, Controller, Flags, Node, Permission, Result, Runner};

pub(crate) const NAME: &str = "node-route-controller";
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// Nodes that join together share passes, and so listings.
const PAUSE_BETWEEN_TRIGGERS: Duration = Duration::from_millis(250);

pub(super) fn controller() -> Controller {
    let controller = Controller::new(NAME, run)
        .with_alias("route")
        .with_client_name("route-controller")
        .with_permissions(&[Permission::new(&["patch"], "", "nodes/status")]);
    // The underscore is upstream's.
    Controller { event_source: "route_controller", applies, ..controller }
}

fn applies(cloud: &Cloud, flags: &Flags) -> bool {
    flags.boolean("configure-cloud-routes") && cloud.routes.is_some()
}

async fn run(context: Context) -> Result<()> {
    if !context.flags.boolean("configure-cloud-routes") {
        return Ok(());
    }
    let has_routes = context.wait_for_capability("routes", |cloud| cloud.routes.is_some());
    let Some(()) = context.until_stopped(has_routes).await else { return Ok(()) };
    cluster_cidrs(context.flags.text("cluster-cidr"))?;
    // A pass over an empty cache would delete every route.
    let Some(()) = context.until_stopped(context.cluster.nodes().ready()).await else {
        return Ok(());
    };
    let runner = Runner::named(&context, "Routes", Limits::new(1, LONGEST_BACKOFF));
    let worker = Arc::new(Worker::new(context, runner.clone()));
    runner.run(worker.clone(), trigger(&worker)).await;
    Ok(())
}

async fn trigger(worker: &Worker) {
    let context = &worker.context;
    let mut changes = context.cluster.nodes().changes();
    loop {
        let reloaded = context.cloud.changed();
        // The pass reads the cache, which holds every change that has been sent by now.
        while changes.try_recv().is_ok() {}
        worker.enqueue();
        tokio::time::sleep(PAUSE_BETWEEN_TRIGGERS).await;
        let is_idle = |it: Change<Node>| {
            it.old.zip(it.new).is_some_and(|(old, new)| {
                needs_same_routes(&old, &new) && !loses_condition(&old, &new)
            })
        };
        let relevant = async { while changes.recv().await.is_some_and(is_idle) {} };
        tokio::select! {
            biased;
            () = relevant => {}
            () = reloaded => {}
        }
    }
}
