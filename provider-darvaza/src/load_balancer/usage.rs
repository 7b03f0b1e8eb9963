//! How full the pools are, for the metrics and for `check`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ccm_core::{Error, Locked, Metric, Metrics, Result};

use super::allocator::{Allocations, Pools};
use crate::pool::Pool;
use crate::quote::quote;

const LABELS: &[&str] = &["pool", "family"];
const SIZE: Metric = Metric::gauge("ccm_pool_addresses", LABELS, "Addresses in a pool");
const USED: Metric = Metric::gauge(
    "ccm_pool_addresses_used",
    LABELS,
    "Addresses of a pool that Services have or ask for, or that are kept",
);
pub(crate) const METRICS: &[Metric] = &[SIZE, USED];

const PERIOD: Duration = Duration::from_secs(5);

/// The addresses in use and all addresses, by pool and family.
type Usage = BTreeMap<(String, &'static str), (u128, u128)>;

fn measure(pools: &[Pool], allocations: &Allocations) -> Usage {
    let mut usage = Usage::new();
    for (pool, range) in
        pools.iter().flat_map(|pool| pool.ranges.iter().map(move |range| (pool, range)))
    {
        let kept =
            allocations.kept.keys_by_address.range(range.addresses()).map(|(address, _)| address);
        let (used, size) = usage.entry((pool.name.clone(), range.family())).or_default();
        *used += BTreeSet::from_iter(allocations.index.held_in(range).chain(kept)).len() as u128;
        *size = size.saturating_add(range.size());
    }
    usage
}

/// It never returns. It starts no watch, so it reports once there has been a Service to serve.
pub(crate) async fn report(pools: Pools, metrics: Metrics) {
    loop {
        if pools.is_started()
            && let Ok(usage) = pools.with(|it| measure(&pools.pools, it)).await
        {
            let mut reported = pools.allocator.reported.locked();
            reported.extend(usage.keys().cloned());
            for key @ (pool, family) in reported.iter() {
                let (used, size) = usage.get(key).copied().unwrap_or_default();
                metrics.set(&USED, &[pool, family], used as f64);
                metrics.set(&SIZE, &[pool, family], size as f64);
            }
        }
        tokio::time::sleep(PERIOD).await;
    }
}

/// A full pool is an error.
pub(crate) async fn check(pools: Pools) -> Result<String> {
    let usage = pools.with(|it| measure(&pools.pools, it)).await?;
    let lines = usage.iter().map(|((pool, family), (used, size))| {
        format!("{} uses {used} of {size} {family} addresses", quote(pool))
    });
    let text = Vec::from_iter(lines).join("; ");
    let is_full = usage.values().any(|(used, size)| used >= size);
    if is_full { Err(Error::invalid(text)) } else { Ok(text) }
}
