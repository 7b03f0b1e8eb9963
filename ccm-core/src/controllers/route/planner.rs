//! Reads the route table and plans for it. The controller, the commands and the harness all plan here.

use std::collections::HashSet;

use ipnet::IpNet;
use tokio::time::Instant;

use super::attempts::Attempts;
use super::plan::{self, Difference, NodePlan, cluster_cidrs};
use super::writes::{Change, changes};
use crate::{Cloud, Cluster, Error, Flags, Orphan, Result, Routes, Step};

/// The changes that the route table needs, but for those of `busy` destinations.
pub(super) async fn make_plans(
    cloud: &Cloud,
    cluster: &Cluster,
    flags: &Flags,
    since: Instant,
    attempts: &Attempts,
    busy: HashSet<IpNet>,
) -> Result<Vec<Change>> {
    let table = cloud.routes.as_ref().ok_or_else(|| Error::invalid("the cloud has no routes"))?;
    let ours = cluster_cidrs(flags.text("cluster-cidr"))?;
    let mut difference = compare(&**table, cluster, &ours, attempts).await?;
    difference.skip(busy);
    if !difference.stale.is_empty() {
        cloud.before_loss(cluster, None, since).await?;
    } else if difference.nodes.iter().any(|node| !node.missing.is_empty()) {
        cloud.before_write(cluster).await?;
    }
    Ok(changes(table, difference))
}

/// The Nodes are read after the routes, so that no route of a new Node looks stale.
async fn compare(
    routes: &dyn Routes,
    cluster: &Cluster,
    ours: &[IpNet],
    attempts: &Attempts,
) -> Result<Difference> {
    let cluster_id = match routes.is_shared() {
        true => Some(cluster.read_id().await?),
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
    let Some(routes) = cloud.routes.as_deref() else { return Ok(Vec::new()) };
    let ours = Some(flags.text("cluster-cidr"))
        .filter(|it| !it.is_empty())
        .map(cluster_cidrs)
        .transpose()?;
    let Difference { stale, suspect, .. } =
        compare(routes, cluster, &ours.unwrap_or_default(), &Attempts::default()).await?;
    let stale = stale.into_iter().map(|route| Orphan::route(route, None));
    let suspect = suspect.into_iter().map(|it| Orphan::route(it, Some("it carries no cluster ID")));
    Ok(stale.chain(suspect).collect())
}

/// What a pass would do now, and the first thing that would stop it.
pub(crate) async fn preview(
    cloud: &Cloud,
    cluster: &Cluster,
    flags: &Flags,
    since: Instant,
) -> Result<(Vec<Step>, Option<Error>)> {
    let changes =
        make_plans(cloud, cluster, flags, since, &Attempts::default(), HashSet::new()).await?;
    let obstacle =
        |it: &NodePlan| Some(it.obstacle.clone()?.context(format_args!("Node {}", it.node.name())));
    let obstacle = changes.iter().flat_map(|change| &change.node).find_map(obstacle);
    Ok((changes.iter().flat_map(Change::steps).collect(), obstacle))
}

/// One pass with no API server to tell of it, for the test harness. Returns its steps.
#[cfg(any(test, feature = "testing"))]
pub(crate) async fn apply_once(
    cloud: &Cloud,
    cluster: &Cluster,
    flags: &Flags,
) -> Result<Vec<Step>> {
    let changes =
        make_plans(cloud, cluster, flags, Instant::now(), &Attempts::default(), HashSet::new())
            .await?;
    let steps = changes.iter().flat_map(Change::steps).collect();
    let mut result = Ok(steps);
    for Change { plan, node, .. } in changes {
        let failure = crate::executor::Executor::default().execute(plan).await.err();
        if let Some(error) = failure.or(node.and_then(|node| node.obstacle)) {
            result = result.and(Err(error));
        }
    }
    result
}
