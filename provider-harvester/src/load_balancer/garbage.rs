//! Deletes the load balancers that outlived their Service because Harvester was still booking.
//!
//! It remembers nothing, so a restart loses none. It takes only what carries this cluster's ID and
//! has never been announced; any other load balancer with no Service is only reported.

use std::sync::Arc;
use std::time::Duration;

use ccm_core::{Index, Result, excerpt};
use tokio::time::sleep;

use super::observe::Observer;
use super::ownership::{made_under, mark_of, name_mark, service_of};
use crate::api::Balancer;

/// A pass reads only the caches, unless there is something to delete.
const PERIOD: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);
const CLEANUP_FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";

/// It never returns.
pub async fn collect(observer: Arc<Observer>) {
    let unannounced = observer.host.balancers.index(|balancer| {
        let is_candidate = balancer.address.is_empty()
            && !balancer.meta.is_terminating()
            && name_mark(balancer).is_none();
        Vec::from_iter(mark_of(balancer).filter(|_| is_candidate).map(str::to_owned))
    });
    tokio::join!(observer.host.balancers.ready(), observer.cluster.services().ready());
    loop {
        sleep(PERIOD).await;
        if let Err(error) = pass(&observer, &unannounced).await {
            tracing::warn!("deleting a load balancer whose Service is gone: {error}");
            sleep(PAUSE_AFTER_FAILURE).await;
        }
    }
}

async fn pass(observer: &Observer, unannounced: &Index<Balancer>) -> Result<()> {
    let (host, Ok(id)) = (&observer.host, observer.cluster.id()) else { return Ok(()) };
    let mut result = Ok(());
    for balancer in unannounced.find(&id) {
        if !is_garbage(observer, &balancer) {
            continue;
        }
        match host.balancers.delete(&balancer).await {
            Ok(()) => tracing::info!(
                "deleted load balancer {}, whose Service is gone",
                excerpt(&balancer.meta.name)
            ),
            Err(error) => result = Err(host.explain(error)),
        }
    }
    result
}

fn is_garbage(observer: &Observer, balancer: &Balancer) -> bool {
    let (services, clock) = (observer.cluster.services(), observer.clock());
    let Some(key) = service_of(balancer) else { return false };
    let is_wanted = services.get(&key).is_some_and(|service| {
        let is_served = service.is_load_balancer()
            || service.metadata.finalizers.iter().any(|it| it == CLEANUP_FINALIZER);
        (is_served && made_under(balancer, &service, &observer.config).is_some())
            || !observer.cluster.may_let_go(&service)
    });
    // With no watch, a deletion would never show, and would be sent again at every pass.
    let is_watching = services.failure().is_none() && observer.host.balancers.failure().is_none();
    // A controller for another class of Services may have seen a new one before we have.
    let is_settled = clock.now - balancer.seen_at >= PERIOD;
    is_watching && is_settled && !is_wanted && clock.may_delete(balancer)
}
