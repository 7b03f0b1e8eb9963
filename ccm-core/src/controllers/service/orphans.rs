//! Finds and counts what the cloud holds for no Service. Only the `cleanup` command deletes it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::names::Names;
use super::planner::Planner;
use super::status;
use crate::metrics::names::ORPHANS;
use crate::{Context, Result, Service};

/// A count lists the whole cloud, so a short `--drift-check-period` does not make it frequent.
const SHORTEST_PERIOD: Duration = Duration::from_secs(10);

/// Those that may have something in the cloud, whatever their class.
pub(crate) fn owners(mut services: Vec<Arc<Service>>) -> Vec<Arc<Service>> {
    services.retain(|service| service.is_load_balancer() || status::has_finalizer(service));
    services
}

/// It never returns. The first count waits too, so that a restart stays cheap.
pub(super) async fn count_periodically(context: &Context, names: &Names) {
    let period = context.flags().duration("drift-check-period");
    loop {
        sleep(if period.is_zero() { Duration::MAX } else { period.max(SHORTEST_PERIOD) }).await;
        if let Err(error) = count(context, names).await {
            tracing::debug!("counting orphans: {error}");
        }
    }
}

async fn count(context: &Context, names: &Names) -> Result<()> {
    let (cloud, cluster) = (context.cloud(), context.cluster());
    let planner = Planner::new(&cloud, cluster, context.flags(), names)?;
    let services = owners(cluster.services().all());
    let mut orphans = planner.orphans(&services).await?;
    orphans.retain(|it| !it.is_unlisted && (it.is_kept() || names.user(it, &services).is_none()));
    let kept = orphans.extract_if(.., |it| it.is_kept()).count();
    let marked = orphans.iter().filter(|it| it.doubt.is_none()).count();
    for (label, count) in [("marked", marked), ("unmarked", orphans.len() - marked), ("kept", kept)]
    {
        context.metrics().set(&ORPHANS, &[label], count as f64);
    }
    Ok(())
}
