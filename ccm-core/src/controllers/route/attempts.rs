//! The routes whose creation failed, and which may be there all the same.
//!
//! Where a route gets its cluster ID in a second call, nothing else tells such a route from another
//! cluster's once its Node has moved or gone.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::Route;
use crate::sync::Locked;

/// Far longer than any cloud's job for a route.
const MEMORY: Duration = Duration::from_secs(3600);

/// A route's destination and next hop.
type Key = (String, Option<IpAddr>);

#[derive(Clone, Default)]
pub(super) struct Attempts(Arc<Mutex<HashMap<Key, Instant>>>);

impl Attempts {
    pub fn failed(&self, routes: &[Route]) {
        let mut attempts = self.0.locked();
        attempts.retain(|_, at| at.elapsed() < MEMORY);
        attempts.extend(
            routes.iter().map(|it| ((it.destination.clone(), it.next_hop), Instant::now())),
        );
    }

    /// Gives `cluster_id` to each listed route that has none and was attempted, and returns those.
    pub fn claim(&self, listed: &mut [Route], cluster_id: &str) -> Vec<Route> {
        let attempts = self.0.locked();
        let is_ours = |it: &&mut Route| {
            it.cluster_id.is_empty()
                && attempts.contains_key(&(it.destination.clone(), it.next_hop))
        };
        let claim = |route: &mut Route| {
            cluster_id.clone_into(&mut route.cluster_id);
            route.clone()
        };
        listed.iter_mut().filter(is_ours).map(claim).collect()
    }
}
