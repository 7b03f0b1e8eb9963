//! Reads the route table and plans for it. The controller, the commands and the harness all plan here.

use std::collections::HashSet;

use ipnet::IpNet;
use tokio::time::Instant;

use super::attempts::Attempts;
use super::plan::{self, Difference, NodePlan, cluster_cidrs};
use super::writes::{Change, changes};
use crate::{Cloud, Cluster, Error, Flags, Orphan, Result, Route, Routes, Step};

pub(crate) struct Planner<'a> {
    cloud: &'a Cloud,
    cluster: &'a Cluster,
    cluster_cidr: &'a str,
    /// What the controller's earlier passes tried to create.
    pub(super) attempts: Attempts,
    /// The destinations that other passes are still writing.
    pub(super) busy: HashSet<IpNet>,
}

impl<'a> Planner<'a> {
    pub fn new(cloud: &'a Cloud, cluster: &'a Cluster, flags: &'a Flags) -> Self {
        let (cluster_cidr, (attempts, busy)) = (flags.text("cluster-cidr"), Default::default());
        Self { cloud, cluster, cluster_cidr, attempts, busy }
    }

    /// The changes that the route table needs, but for those of busy destinations.
    pub async fn plan(self, since: Instant) -> Result<Vec<Change>> {
        let Self { cloud, cluster, .. } = self;
        let table =
            cloud.routes.as_ref().ok_or_else(|| Error::invalid("the cloud has no routes"))?;
        let mut difference = self.compare(&**table, &cluster_cidrs(self.cluster_cidr)?).await?;
        difference.skip(self.busy);
        if !difference.stale.is_empty() {
            cloud.before_loss(cluster, None, since).await?;
        } else if difference.nodes.iter().any(|node| !node.missing.is_empty()) {
            cloud.before_write(cluster).await?;
        }
        Ok(changes(table, difference))
    }

    /// What a pass would do now, and the first thing that would stop it.
    pub async fn preview(self, since: Instant) -> Result<(Vec<Step>, Option<Error>)> {
        let changes = self.plan(since).await?;
        let obstacle = changes.iter().flat_map(|change| &change.node).find_map(NodePlan::blame);
        Ok((changes.iter().flat_map(Change::steps).collect(), obstacle))
    }

    /// For `cleanup`: the routes that serve no Node. Without `--cluster-cidr`, only marked ones are found.
    pub async fn orphans(self) -> Result<Vec<Orphan>> {
        let Some(routes) = self.cloud.routes.as_deref() else { return Ok(Vec::new()) };
        let ours = Some(self.cluster_cidr).filter(|it| !it.is_empty()).map(cluster_cidrs);
        let found = self.compare(routes, &ours.transpose()?.unwrap_or_default()).await?;
        let unmarked = |route| Orphan::route(route, Some("it carries no cluster ID"));
        let stale = found.stale.into_iter().map(|route| Orphan::route(route, None));
        Ok(stale.chain(found.suspect.into_iter().map(unmarked)).collect())
    }

    /// The Nodes are read after the routes, so that no route of a new Node looks stale.
    async fn compare(&self, routes: &dyn Routes, ours: &[IpNet]) -> Result<Difference> {
        let id = if routes.is_shared() { Some(self.cluster.read_id().await?) } else { None };
        let mut listed =
            routes.list().await.map_err(|error| error.context("listing the routes"))?;
        self.cluster.nodes().synced().await?;
        let claimed = Vec::from_iter(id.iter().flat_map(|id| self.attempts.claim(&mut listed, id)));
        let mut plan = plan::plan(ours, &self.cluster.nodes().all(), listed, id.as_deref());
        let stays = |route: &Route| plan.stale.iter().all(|stale| stale.name != route.name);
        plan.unmarked.extend(claimed.into_iter().filter(stays));
        Ok(plan)
    }
}
