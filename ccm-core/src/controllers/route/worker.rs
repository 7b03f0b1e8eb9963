//! Runs the passes over the route table, and tells each Node how its routes fared.
//!
//! One pass plans at a time. If its writes are slow, later passes run beside it under other queue
//! keys, and leave alone the destinations that it is still writing.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, stream};
use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::attempts::Attempts;
use super::plan::{NETWORK_UNAVAILABLE, NodePlan, Reachability};
use super::planner::Planner;
use super::writes::Change;
use crate::cloud::visibility::HIDDEN_REASON;
use crate::cloud::{READ_LAG, next_check};
use crate::config::parse_bool;
use crate::executor::Executor;
use crate::metrics::names::ROUTE_SYNCS;
use crate::plan::step;
use crate::{
    Backoff, Cloud, Context, Flags, Locked, Node, Notice, Patch, ReconcileRequest, Reconciler,
    Requeue, Result, Runner,
};

const KEY: &str = "routes";
pub(super) const WATCH_GATE: &str = "CloudControllerManagerWatchBasedRoutesReconciliation";
const CHANGES_AT_ONCE: usize = 32;
/// A pass whose writes take longer than this lets other passes run beside it.
pub(super) const SLOW: Duration = Duration::from_secs(3);
/// How often a pass looks again at destinations that another was still writing.
const WHILE_BUSY: Backoff = Backoff { first: SLOW, longest: Duration::from_secs(15) };

pub(super) fn needs_same_routes(old: &Node, new: &Node) -> bool {
    old.metadata.uid == new.metadata.uid
        && old.spec.pod_cidrs == new.spec.pod_cidrs
        && old.status.addresses == new.status.addresses
        && old.is_unmanaged() == new.is_unmanaged()
        && old.is_uninitialized() == new.is_uninitialized()
}

pub(super) struct Worker {
    pub context: Context,
    runner: Runner,
    attempts: Attempts,
    passes: Mutex<Passes>,
    started_at: Instant,
}

/// What the passes know of each other.
#[derive(Default)]
struct Passes {
    /// The queue keys of those that are slow.
    slow: BTreeSet<Arc<str>>,
    /// The destinations of each change, for as long as it runs.
    busy: Vec<Weak<[IpNet]>>,
    /// Whether a pass has been asked for since the last one began.
    is_due: bool,
    written_at: Option<Instant>,
}

#[async_trait]
impl Reconciler for Worker {
    async fn reconcile(&self, request: &ReconcileRequest) -> Result<Requeue> {
        let (Self { context, attempts, passes, .. }, cloud) = (self, &self.context.cloud());
        if cloud.routes.is_none() {
            return Ok(Requeue::NEVER);
        }
        context.metrics.increment(&ROUTE_SYNCS, &[]);
        let (busy, may_be_stale) = passes.locked().begin();
        let is_beside_another = !busy.is_empty();
        let mut planner = Planner::new(cloud, &context.cluster, &context.flags);
        (planner.attempts, planner.busy) = (attempts.clone(), busy);
        let planned = planner.plan(request.since).await;
        if let Some(error) = planned.as_ref().err().filter(|error| error.has_reason(HIDDEN_REASON))
            && let Some(node) = context.cluster.nodes().all().first()
        {
            context.publish(&**node, Notice::warning(HIDDEN_REASON, error.to_string()));
        }
        let changes = planned?;
        passes.locked().busy.extend(changes.iter().map(|it| Arc::downgrade(&it.networks)));

        let results = stream::iter(changes).map(|change| self.execute(change, cloud, request));
        let mut executing = results.buffer_unordered(CHANGES_AT_ONCE).collect::<Vec<_>>();
        let executed = match timeout(SLOW, &mut executing).await {
            Ok(executed) => executed,
            Err(_) => {
                self.make_way(&request.key);
                executing.await
            }
        };
        passes.locked().slow.remove(&request.key);
        executed.into_iter().collect::<Result<()>>()?;
        Ok(match next_check(period(&context.flags), Some(self.started_at)) {
            _ if is_beside_another => Requeue::poll(WHILE_BUSY),
            _ if may_be_stale => Requeue::resume(READ_LAG),
            _ if &*request.key != KEY => Requeue::NEVER,
            Duration::ZERO => Requeue::NEVER,
            period => Requeue::after(period),
        })
    }
}

impl Passes {
    /// Returns the busy destinations, and whether a listing may still miss one of our writes.
    fn begin(&mut self) -> (HashSet<IpNet>, bool) {
        self.is_due = false;
        self.busy.retain(|networks| networks.strong_count() > 0);
        let busy = self.busy.iter().filter_map(Weak::upgrade).flat_map(|it| it.to_vec());
        (busy.collect(), self.written_at.is_some_and(|at| at.elapsed() < READ_LAG))
    }
}

impl Worker {
    pub fn new(context: Context, runner: Runner) -> Self {
        let (attempts, passes) = Default::default();
        Self { context, runner, attempts, passes, started_at: Instant::now() }
    }

    /// Asks for a pass, under the first key that no slow pass has.
    pub fn enqueue(&self) {
        let (mut passes, mut key) = (self.passes.locked(), KEY.to_owned());
        while passes.slow.contains(key.as_str()) {
            key.push('+');
        }
        passes.is_due = true;
        self.runner.enqueue(&key);
    }

    /// Gives up the worker of a slow pass, and with it the queue's deadline.
    fn make_way(&self, key: &Arc<str>) {
        self.passes.locked().slow.insert(key.clone());
        self.runner.queue.free_worker(key);
        if self.passes.locked().is_due {
            self.enqueue();
        }
    }

    /// The queue retries a pass only once it has ended, so a failure beside a slow change needs another.
    fn retry_beside(&self, key: &str) {
        let mut passes = self.passes.locked();
        passes.is_due = true;
        let running = passes.busy.iter().filter(|it| it.strong_count() > 0).take(2).count();
        if passes.slow.contains(key) && running > 1 {
            drop(passes);
            self.enqueue();
        }
    }

    /// Runs one change, and tells its Node how that went.
    async fn execute(
        &self,
        change: Change,
        cloud: &Arc<Cloud>,
        request: &ReconcileRequest,
    ) -> Result<()> {
        let (Change { node, plan, networks: _busy }, context) = (change, &self.context);
        let (clouds, used, nodes) =
            (context.cloud.clone(), cloud.clone(), context.cluster.nodes().clone());
        let planned_for = node.as_ref().map(|it| it.node.clone());
        let is_outdated = Arc::new(move || {
            let is_current = |old: &Arc<Node>| {
                nodes.get(old.name()).is_some_and(|new| needs_same_routes(old, &new))
            };
            !Arc::ptr_eq(&clouds.get(), &used) || !planned_for.as_ref().is_none_or(is_current)
        });
        let steps = step::describe(plan.steps());
        let executed = Executor { is_outdated, ..Executor::default() }.execute(plan).await;
        let is_complete = executed.as_ref().is_ok_and(|it| it.is_complete);
        self.passes.locked().written_at = Some(Instant::now());
        if is_complete && !steps.is_empty() {
            tracing::info!(object = node.as_ref().map_or(KEY, |it| it.node.name()), "{steps}");
        }
        let Some(NodePlan { node, missing, obstacle, goal }) = node else {
            return executed.map(drop);
        };
        if !is_complete {
            self.attempts.failed(&missing);
        }
        match executed.err().or(obstacle) {
            // Whatever changed the goal has asked for another pass.
            None if !is_complete => Ok(()),
            None => write_condition(context, &node, goal).await,
            Some(error) => {
                self.retry_beside(&request.key);
                context.publish(&*node, Notice::warning("FailedToCreateRoute", error.to_string()));
                // The condition taints the Node, and one bad listing must not do that to all of them.
                if request.failures > 0 || !Reachability::ROUTED.is_shown_by(&node) {
                    write_condition(context, &node, Reachability::UNROUTED).await?;
                }
                Err(error)
            }
        }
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

/// Go lists the routes every 10 s unless its gate is on. Since changes are watched, we poll that
/// often only when told to, and otherwise look for drift as rarely as with load balancers.
pub(super) fn period(flags: &Flags) -> Duration {
    let mut gates = flags.list("feature-gates").iter().filter_map(|gate| gate.split_once('='));
    let gate = gates
        .rfind(|(name, _)| name.trim() == WATCH_GATE)
        .and_then(|(_, on)| parse_bool(on.trim()).ok());
    let polls =
        gate.map_or(flags.is_given("route-reconciliation-period"), |watches_only| !watches_only);
    flags.duration(if polls { "route-reconciliation-period" } else { "drift-check-period" })
}
