//! The service links that we have dropped. Cattle removes a link later, in a process of its own,
//! and until then a balancer shows it like any other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

/// A link that still shows after this long is dropped again.
const LONGEST_REMOVAL: Duration = Duration::from_secs(120);

/// By balancer, when its links were last set, and the external services that were left out.
#[derive(Default)]
pub struct DroppedLinks(BTreeMap<String, (Instant, BTreeSet<String>)>);

impl DroppedLinks {
    pub fn record(&mut self, balancer: String, ids: BTreeSet<String>) {
        self.0.insert(balancer, (Instant::now(), ids));
    }

    /// Those that the balancer still shows. The others are forgotten.
    pub fn among(&mut self, balancer: &str, shown: &[String]) -> BTreeSet<String> {
        self.0.retain(|_, (at, ids)| at.elapsed() < LONGEST_REMOVAL && !ids.is_empty());
        let Some((_, ids)) = self.0.get_mut(balancer) else { return BTreeSet::new() };
        *ids = shown.iter().filter(|id| ids.contains(*id)).cloned().collect();
        ids.clone()
    }
}
