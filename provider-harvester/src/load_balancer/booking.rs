//! When a load balancer can be deleted without leaking its address.
//!
//! Harvester's controller makes three writes: it books an address in the pool, records it in the
//! object's status, and adds its finalizer. A deletion between the first and the last leaves the
//! address booked for good, and our role can neither read nor repair a pool.

use std::time::Duration;

use ccm_core::{Error, excerpt};
use tokio::time::Instant;

use crate::api::Balancer;

/// How long nothing must change before Harvester counts as idle.
pub const QUIET: Duration = Duration::from_secs(5);

/// The refusals that last until something else changes, each with its remedy. Any other is a
/// passing conflict, whose retry may have booked an address already.
const LASTING: [(&str, &str); 2] = [
    (
        "no IP addresses available",
        "the IP pool is full: widen it in Harvester, or delete a Service that uses it",
    ),
    ("no matched IPPool", "create an IP pool for that network and scope in Harvester"),
];

/// The times that a decision goes by.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    pub now: Instant,
    /// When any load balancer of the namespace last changed.
    pub last_change: Instant,
}

impl Clock {
    /// Whether Harvester has left this object alone for a while.
    pub fn is_idle(self, balancer: &Balancer) -> bool {
        self.now - balancer.seen_at >= QUIET
    }

    pub fn may_delete(self, balancer: &Balancer) -> bool {
        // Any other deletion may have freed an address, which Harvester is booking for this one.
        let is_quiet = self.is_idle(balancer) && self.now - self.last_change >= QUIET;
        let is_refused = remedy(balancer).is_some();
        balancer.ipam == "dhcp" || is_recorded(balancer) || (is_refused && is_quiet)
    }
}

/// Whether Harvester has an address for it, and has finished writing that down.
pub fn is_recorded(balancer: &Balancer) -> bool {
    !balancer.allocated_ip.is_empty() && !balancer.awaits_finalizer
}

/// Why Harvester has no address for it, if it has said so. Its own words are all there is to go on.
pub fn refusal(balancer: &Balancer) -> Option<Error> {
    let words = excerpt(balancer.refusal.as_ref()?);
    let message = format!("Harvester has no address to give: {words}");
    Some(match remedy(balancer) {
        Some(remedy) => Error::invalid(message).remedy(remedy),
        None => Error::transient(message).remedy("Harvester keeps trying"),
    })
}

fn remedy(balancer: &Balancer) -> Option<&'static str> {
    let refusal = balancer.refusal.as_ref()?;
    // Of a pool that Harvester selected itself, this means only that it is not loaded yet.
    if refusal.contains("fail to get allocator") && !balancer.pool.is_empty() {
        return Some("no IP pool has that name: correct the annotation ccm.k8s.rs/pool");
    }
    LASTING.iter().find(|(words, _)| refusal.contains(words)).map(|(_, remedy)| *remedy)
}
