//! What the commands share: their view of the cluster and the cloud, and the form of their result.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use serde_json::Value;
use tokio::time::Instant;

use super::inheritance::Inheritance;
use super::terminal::redraw;
use crate::cluster::endpoints::Endpoints;
use crate::controllers::service::names::Names;
use crate::controllers::service::ownership::duty;
use crate::controllers::service::planner::Planner;
use crate::controllers::service::status;
use crate::executor::Action;
use crate::{
    Assignment, Cloud, Cluster, Controller, Desired, Effect, Flags, Freshness, Goal, Instances,
    Node, Notice, Plan, Presence, Read, Result, Service, Setup,
};

/// The reason of the Warning that a plan's members may not be those that the controller chooses.
pub(super) const UNREAD: &str = "Unread";
const AT_ONCE: usize = 32;
const REDRAW_PERIOD: Duration = Duration::from_millis(200);

/// A command's result, which has a form for people and one for programs.
pub(super) struct Report {
    pub text: String,
    pub json: Value,
    pub exit_code: u8,
}

/// An error counts for more than work that is left to do.
pub(super) fn exit_code(errors: usize, to_do: usize) -> u8 {
    match (errors, to_do) {
        (1.., _) => 1,
        (0, 1..) => 2,
        (0, 0) => 0,
    }
}

/// What a command works with.
pub(super) struct Survey {
    pub setup: Setup,
    pub cloud: Cloud,
    /// Those that are enabled and have something to do.
    pub controllers: Vec<Controller>,
    /// The context's cluster, while `setup` has an empty one for `--cluster-id` in its place. It may
    /// be that cluster's replacement, or the same cluster under a newer ID.
    pub context: Option<Cluster>,
    pub names: Names,
    /// One listing made after this serves the whole command.
    pub since: Instant,
    pub inheritance: Inheritance,
    /// As far as we may read them. The cluster's own are refused if they are to the leader.
    pub endpoints: Endpoints,
}

impl Survey {
    pub fn flags(&self) -> &Flags {
        self.setup.flags()
    }

    pub fn cluster(&self) -> &Cluster {
        self.setup.cluster()
    }

    pub fn runs(&self, name: &str) -> bool {
        self.controllers.iter().any(|controller| controller.name == name)
    }

    pub fn planner(&self) -> Result<Planner<'_>> {
        Planner::new(&self.cloud, self.cluster(), self.flags(), &self.names)
    }

    /// The Service's plan as the controller would make it. With no `desired`, it is a deletion.
    pub async fn plan(
        &self,
        service: &Service,
        desired: Option<&Desired>,
    ) -> Result<(Plan<Action>, Assignment)> {
        let planner = Planner { lists_members: true, ..self.planner()? };
        let goal = desired.map_or(Goal::Delete(service), Goal::Serve);
        let read = if status::is_served(service) { Read::Routine } else { Read::Normal };
        let (mut plan, mut assignment) = planner.plan(goal, self.since, read).await?;
        // Like the controller, a command looks again before it says that an address is lost.
        if plan.has(|effect| effect == Effect::Acquires) && !service.ingress().is_empty() {
            (plan, assignment) = planner.plan(goal, self.since, Read::Direct).await?;
        }
        if plan.has_steps() || desired.is_none() {
            self.cloud.before_write(self.cluster()).await?;
        }
        let (Cluster { endpoints, pods, .. }, policy) = (self.cluster(), planner.policy(service));
        let unread = [
            ("EndpointSlices", policy.needs_endpoints() && endpoints.is_forbidden()),
            ("pods", policy.needs_pods() && pods.store.is_forbidden()),
        ];
        let unread =
            unread.into_iter().filter(|it| it.1 && self.inheritance.watches(it.0) == Some(true));
        let warnings = unread.map(|(kind, _)| {
            let message = format!(
                "you may not list {kind}, so the controller may choose other members than these"
            );
            Notice::warning(UNREAD, message)
        });
        Ok((plan.with_notices(warnings), assignment))
    }

    pub async fn nodes(&self) -> Result<Vec<Arc<Node>>> {
        let nodes = self.cluster().nodes();
        nodes.synced().await.map(|()| nodes.all())
    }

    /// The Services that ask something of us, and whose key is wanted.
    pub async fn services(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<Arc<Service>>> {
        let cluster = self.cluster();
        tokio::try_join!(cluster.services().synced(), cluster.nodes().synced())?;
        let mut services = cluster.services().all();
        services.retain(|it| duty(it, &cluster.classes).is_some() && is_wanted(&it.key()));
        Ok(services)
    }

    /// What the cloud knows of a Node. An unmanaged one is not asked about.
    pub async fn presence(&self, instances: &dyn Instances, node: &Node) -> Result<Presence> {
        match node.is_unmanaged() {
            true => Ok(Presence::NotOurs),
            false => instances.lookup(node, Freshness::Since(self.since)).await,
        }
    }

    pub async fn presences(
        &self,
        of: &dyn Instances,
    ) -> Result<Vec<(Arc<Node>, Result<Presence>)>> {
        let look_up = async |node: Arc<Node>| (node.clone(), self.presence(of, &node).await);
        Ok(each("Nodes", self.nodes().await?, look_up).await)
    }
}

/// Works through `items` side by side, and returns the results in order. A counter appears if that
/// takes a while.
pub(super) async fn each<T, R>(what: &str, items: Vec<T>, work: impl AsyncFn(T) -> R) -> Vec<R> {
    let (total, mut results, mut drawn_at) = (items.len(), Vec::new(), Instant::now());
    let mut pending = stream::iter(items).map(|item| work(item)).buffered(AT_ONCE);
    while let Some(result) = pending.next().await {
        results.push(result);
        if drawn_at.elapsed() > REDRAW_PERIOD {
            redraw(&format!("{what}: {} of {total}", results.len()));
            drawn_at = Instant::now();
        }
    }
    redraw("");
    results
}

pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
