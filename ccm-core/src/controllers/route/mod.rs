//! The route controller: every Node's pod network gets a route, and no other route of ours remains.
//!
//! The route table is one object, so it has one queue key. A pass follows each change of the Nodes
//! that bears on a route, and one that fails in any part is retried.

mod apply;
mod attempts;
mod plan;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;
use tokio::time::Instant;

use self::apply::apply;
use self::attempts::Attempts;
use self::plan::{NETWORK_UNAVAILABLE, NodePlan, Plan, Reachability, cluster_cidrs};
use crate::cloud::{READ_LAG, visibility};
use crate::config::parse_bool;
use crate::metrics::names::ROUTE_SYNCS;
use crate::queue::Limits;
use crate::{
    Change, Cloud, Cluster, Context, Controller, Error, Flags, Locked, Node, Notice, Orphan, Patch,
    Permission, ReconcileRequest, Reconciler, Requeue, Result, Routes, Runner, Step,
};

pub(crate) const NAME: &str = "node-route-controller";
const KEY: &str = "routes";
const WATCH_GATE: &str = "CloudControllerManagerWatchBasedRoutesReconciliation";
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
    flags.boolean("configure-cloud-routes") && cloud.routes().is_some()
}

/// Compares the route table with the Nodes, for the controller, `plan` and the test harness.
async fn make_plan(
    cloud: &Cloud,
    cluster: &Cluster,
    flags: &Flags,
    since: Instant,
    attempts: &Attempts,
) -> Result<Plan> {
    let routes = cloud.routes().ok_or_else(|| Error::invalid("the cloud has no routes"))?;
    let ours = cluster_cidrs(flags.text("cluster-cidr"))?;
    let plan = compare(routes, cluster, &ours, attempts).await?;
    if !plan.stale.is_empty() {
        cloud.before_loss(cluster, since).await?;
    } else if plan.nodes.iter().any(|node| !node.missing.is_empty()) {
        cloud.before_write(cluster).await?;
    }
    Ok(plan)
}

/// The Nodes are read after the routes, so that no route of a new Node looks stale.
async fn compare(
    routes: &dyn Routes,
    cluster: &Cluster,
    ours: &[IpNet],
    attempts: &Attempts,
) -> Result<Plan> {
    let cluster_id = match routes.is_shared() {
        true => Some(cluster.services().synced().await.and_then(|()| cluster.id())?),
        false => None,
    };
    let mut listed = routes.list().await.map_err(|error| error.context("listing the routes"))?;
    cluster.nodes().synced().await?;
    let mut claimed =
        cluster_id.as_ref().map(|id| attempts.claim(&mut listed, id)).unwrap_or_default();
    let mut plan = plan::plan(ours, &cluster.nodes().all(), listed, cluster_id.as_deref());
    claimed.retain(|route| plan.stale.iter().all(|stale| stale.name != route.name));
    plan.unmarked.extend(claimed);
    Ok(plan)
}

/// For `cleanup`: the routes that serve no Node. Without `--cluster-cidr`, only marked ones are found.
pub(crate) async fn orphans(
    cloud: &Cloud,
    cluster: &Cluster,
    flags: &Flags,
) -> Result<Vec<Orphan>> {
    let Some(routes) = cloud.routes() else { return Ok(Vec::new()) };
    let ours = Some(flags.text("cluster-cidr"))
        .filter(|it| !it.is_empty())
        .map(cluster_cidrs)
        .transpose()?;
    let Plan { stale, suspect, .. } =
        compare(routes, cluster, &ours.unwrap_or_default(), &Attempts::default()).await?;
    let stale = stale.into_iter().map(|route| Orphan::route(route, None));
    Ok(stale
        .chain(
            suspect.into_iter().map(|route| Orphan::route(route, Some("it carries no cluster ID"))),
        )
        .collect())
}

/// What a pass would do now, and the first thing that would stop it.
pub(crate) async fn preview(
    cloud: &Cloud,
    cluster: &Cluster,
    flags: &Flags,
    since: Instant,
) -> Result<(Vec<Step>, Option<Error>)> {
    let plan = make_plan(cloud, cluster, flags, since, &Attempts::default()).await?;
    let obstacle =
        |it: &NodePlan| Some(it.obstacle.clone()?.context(format_args!("Node {}", it.node.name())));
    Ok((plan.steps(), plan.nodes.iter().find_map(obstacle)))
}

/// One pass with no API server to tell of it, for the test harness. Returns its steps.
#[cfg(any(test, feature = "testing"))]
pub(crate) async fn apply_once(
    cloud: &Cloud,
    cluster: &Cluster,
    flags: &Flags,
) -> Result<Vec<Step>> {
    let plan = make_plan(cloud, cluster, flags, Instant::now(), &Attempts::default()).await?;
    let steps = plan.steps();
    apply(cloud, plan, |_, created| std::future::ready(created)).await.map(|()| steps)
}

async fn run(context: Context) -> Result<()> {
    let has_routes = |cloud: &Cloud| cloud.routes().is_some();
    if !context.flags.boolean("configure-cloud-routes")
        || !context.wait_for_capability("routes", has_routes).await
    {
        return Ok(());
    }
    cluster_cidrs(context.flags.text("cluster-cidr"))?;
    // A pass over an empty cache would delete every route.
    if context.until_stopped(context.cluster.nodes().ready()).await.is_none() {
        return Ok(());
    }
    let runner = Runner::named(&context, "Routes", Limits::new(1, LONGEST_BACKOFF));
    let (attempts, written_at) = Default::default();
    let worker = Worker { context: context.clone(), attempts, written_at };
    runner.run(Arc::new(worker), trigger(&context, &runner)).await;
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

async fn trigger(context: &Context, runner: &Runner) {
    let mut changes = context.cluster.nodes().changes();
    loop {
        let reloaded = context.cloud.changed();
        // The pass reads the cache, which holds every change that has been sent by now.
        while changes.try_recv().is_ok() {}
        runner.enqueue(KEY);
        tokio::time::sleep(PAUSE_BETWEEN_TRIGGERS).await;
        let relevant =
            async { while changes.recv().await.is_some_and(|change| !bears_on_routes(&change)) {} };
        tokio::select! {
            biased;
            () = relevant => {}
            () = reloaded => {}
        }
    }
}

fn bears_on_routes(change: &Change<Node>) -> bool {
    let (Some(old), Some(new)) = (&change.old, &change.new) else { return true };
    old.metadata.uid != new.metadata.uid
        || old.spec.pod_cidrs != new.spec.pod_cidrs
        || old.status.addresses != new.status.addresses
        || old.is_unmanaged() != new.is_unmanaged()
        || old.is_uninitialized() != new.is_uninitialized()
}

struct Worker {
    context: Context,
    attempts: Attempts,
    written_at: Mutex<Option<Instant>>,
}

#[async_trait]
impl Reconciler for Worker {
    async fn reconcile(&self, request: &ReconcileRequest) -> Result<Requeue> {
        let (Self { context, attempts, written_at }, cloud) = (self, self.context.cloud());
        if cloud.routes().is_none() {
            return Ok(Requeue::NEVER);
        }
        context.metrics.increment(&ROUTE_SYNCS, &[]);
        let may_be_stale = written_at.locked().is_some_and(|at| at.elapsed() < READ_LAG);
        let plan =
            make_plan(&cloud, &context.cluster, &context.flags, request.since, attempts).await;
        if let Some(error) = plan.as_ref().err().filter(|error| **error == visibility::hidden())
            && let Some(node) = context.cluster.nodes().all().first()
        {
            context.publish(&**node, Notice::warning(visibility::HIDDEN_REASON, error.to_string()));
        }
        let report = |plan: NodePlan, created: Result<()>| async move {
            if let Err(error) = &created {
                attempts.failed(&plan.missing);
                context.publish(
                    &*plan.node,
                    Notice::warning("FailedToCreateRoute", error.to_string()),
                );
            }
            // The condition taints the Node, and one bad listing must not do that to all of them.
            if created.is_err()
                && request.failures == 0
                && Reachability::ROUTED.is_shown_by(&plan.node)
            {
                return created;
            }
            let reachability = if created.is_ok() { plan.goal } else { Reachability::UNROUTED };
            created.and(write_condition(context, &plan.node, reachability).await)
        };
        let plan = plan?;
        let writes = !plan.steps().is_empty();
        let applied = apply(&cloud, plan, report).await;
        if writes {
            *written_at.locked() = Some(Instant::now());
        }
        applied?;
        Ok(match period(&context.flags) {
            _ if may_be_stale => Requeue::resume(READ_LAG),
            Duration::ZERO => Requeue::NEVER,
            period => Requeue::after(period),
        })
    }
}

async fn write_condition(context: &Context, node: &Node, reachability: Reachability) -> Result<()> {
    if reachability.is_shown_by(node) {
        return Ok(());
    }
    let (Reachability { status, reason, message }, now) = (reachability, Time(crate::now()));
    let patch = json!({"status": {"conditions": [{
        "type": NETWORK_UNAVAILABLE,
        "status": status,
        "reason": reason,
        "message": message,
        "lastHeartbeatTime": now,
        "lastTransitionTime": now,
    }]}});
    match context.cluster.nodes().patch_status(node, Patch::Strategic(patch)).await {
        Err(error) if !error.is_not_found() => {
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
