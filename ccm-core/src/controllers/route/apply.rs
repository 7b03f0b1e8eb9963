//! Carries out a plan of the route table.

use std::future::ready;

use futures::{StreamExt, stream};

use super::plan::{NodePlan, Plan, is_same_network};
use crate::{Cloud, Error, Result, Route, Routes};

const CALLS_AT_ONCE: usize = 32;

/// Does all that it can, and then returns the first failure. `report` hears how each Node's routes fared.
pub(super) async fn apply<F: Future<Output = Result<()>>>(
    cloud: &Cloud,
    plan: Plan,
    report: impl Fn(NodePlan, Result<()>) -> F,
) -> Result<()> {
    let Some(routes) = cloud.routes() else { return Ok(()) };
    let deletions =
        stream::iter(plan.stale).map(|route| delete(routes, route)).buffer_unordered(CALLS_AT_ONCE);
    let stuck: Vec<_> = deletions.filter_map(ready).collect().await;
    let marks = stream::iter(plan.unmarked).map(|route| async move { routes.mark(&route).await });
    let marked: Vec<_> = marks.buffer_unordered(CALLS_AT_ONCE).collect().await;

    // A Node has up to one route of each family.
    let batches = stream::iter(plan.nodes).chunks((routes.batch_size() / 2).max(1));
    let created =
        batches.map(|batch| create_batch(routes, batch, &stuck)).buffer_unordered(CALLS_AT_ONCE);
    let reports = created.flat_map(stream::iter).map(|(plan, result)| report(plan, result));
    let results: Vec<_> = reports.buffer_unordered(CALLS_AT_ONCE).collect().await;
    stuck.into_iter().map(|(_, error)| Err(error)).chain(results).chain(marked).collect()
}

/// Returns the route if it is still there, and why.
async fn delete(routes: &dyn Routes, route: Route) -> Option<(Route, Error)> {
    let Err(error) = routes.delete(&route).await else {
        tracing::info!(object = route.node, "deleted the route for {}", route.destination);
        return None;
    };
    let error = error.context(format!("deleting the route for {}", route.destination));
    Some((route, error))
}

async fn create_batch(
    routes: &dyn Routes,
    batch: Vec<NodePlan>,
    stuck: &[(Route, Error)],
) -> Vec<(NodePlan, Result<()>)> {
    let all = Vec::from_iter(batch.iter().flat_map(|plan| plan.missing.clone()));
    let mut together = None;
    if routes.batch_size() > 1
        && all.len() > 1
        && all.iter().all(|route| blocker(route, stuck).is_none())
    {
        // A refusal may be for one route alone. After any other failure, all may be there.
        let result =
            routes.create_batch(&all).await.map_err(|error| error.context("creating the routes"));
        together = Some(result)
            .filter(|it| !it.as_ref().is_err_and(|it| matches!(it.status(), Some(400 | 409))));
        if together == Some(Ok(())) {
            tracing::info!("created {} routes", all.len());
        }
    }
    let mut results = Vec::new();
    for plan in batch {
        let created = match &together {
            Some(result) if !plan.missing.is_empty() => result.clone(),
            _ => create(routes, &plan.missing, stuck).await,
        };
        let result = created.and(plan.obstacle.clone().map_or(Ok(()), Err));
        results.push((plan, result));
    }
    results
}

/// Why a route that still holds this one's destination could not be deleted.
fn blocker<'a>(route: &Route, stuck: &'a [(Route, Error)]) -> Option<&'a Error> {
    stuck
        .iter()
        .find(|(old, _)| is_same_network(&old.destination, &route.destination))
        .map(|(_, error)| error)
}

/// Creates one Node's missing routes.
async fn create(routes: &dyn Routes, missing: &[Route], stuck: &[(Route, Error)]) -> Result<()> {
    let mut result = Ok(());
    for route in missing {
        let created = match blocker(route, stuck) {
            Some(error) => Err(error.clone()),
            None => routes.create(route).await,
        };
        match created {
            Ok(()) => {
                tracing::info!(object = route.node, "created the route for {}", route.destination)
            }
            Err(error) => {
                result = Err(error.context(format!("creating the route for {}", route.destination)))
            }
        }
    }
    result
}
