//! The circumstances of one plan and its apply.

use ccm_core::Request;
use tokio::time::Instant;

use super::names;

pub struct Round {
    /// The balancer's name.
    pub name: String,
    pub cluster_id: String,
    pub marks_existing: bool,
    pub is_routine: bool,
    /// A listing begun at or after this is recent enough.
    pub since: Instant,
}

impl Round {
    pub fn new(request: &Request<'_>) -> Self {
        Self {
            name: names::balancer(request.service),
            cluster_id: request.cluster_id.to_owned(),
            marks_existing: request.marks_existing,
            is_routine: request.is_routine,
            since: request.since,
        }
    }
}
