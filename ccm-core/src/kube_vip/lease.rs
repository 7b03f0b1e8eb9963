//! What we read of one of kube-vip's Leases.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use crate::{Meta, Object, Resource};

#[derive(Debug, Deserialize)]
pub(super) struct Lease {
    pub metadata: Meta,
    #[serde(default)]
    pub spec: Spec,
    /// When this version reached us. The holder's own clock may be wrong.
    #[serde(skip, default = "Instant::now")]
    seen_at: Instant,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Spec {
    holder_identity: String,
    lease_duration_seconds: u32,
    pub lease_transitions: i64,
}

impl Object for Lease {
    const RESOURCE: Resource = Resource::new("coordination.k8s.io", "v1", "Lease", "leases");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

impl Lease {
    /// The Node that holds it and still renews it.
    pub fn holder(&self) -> Option<&str> {
        let is_live = self.seen_at.elapsed() < self.duration();
        Some(&*self.spec.holder_identity).filter(|node| is_live && !node.is_empty())
    }

    pub fn duration(&self) -> Duration {
        Duration::from_secs(self.spec.lease_duration_seconds.into())
    }
}
