//! Which balancers use which external services, as last seen.
//!
//! Reading every balancer of a large project is costly, and each Service would do it whenever a node
//! leaves. This record lets all but the last of them skip that. It only ever holds a deletion back:
//! what it calls unused is checked against Cattle before it goes.
//!
//! It also keeps a sweep and a plan apart. A sweep spares what an observation has reserved, and an
//! observation cannot reserve what a sweep is deleting.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};

use tokio::time::Instant;

use crate::api::wire::{Balancer, External, Metadata, Resource};

pub type Rows = Vec<Arc<External>>;

/// Ids are kept as hashes, because there is one per node and balancer. A collision can only make an
/// unused external service look used.
#[derive(Default)]
pub struct Usage {
    hasher: RandomState,
    consumers: BTreeMap<String, Consumer>,
    /// Every id that the balancer of one of our Services has been seen to use.
    adopted: HashSet<u64>,
    /// By balancer, the names of the external services that it is about to link.
    reserved: BTreeMap<String, Arc<[u64]>>,
    /// The names of those that the running sweep is deleting.
    sweeping: Weak<HashSet<u64>>,
}

/// A balancer, or another service that links an external one.
pub struct Consumer {
    pub name: String,
    pub metadata: Metadata,
    /// `None` once it is known to be removed.
    url: Option<String>,
    /// When the read that this comes from began.
    seen: Instant,
    used: Arc<[u64]>,
}

impl Usage {
    /// Notes what a service consumes, unless a later read has already said so.
    pub fn record(&mut self, consumer: &Balancer, seen: Instant) {
        if self.consumers.get(&consumer.id).is_some_and(|known| known.seen > seen) {
            return;
        }
        let used = self.hashes(consumer.consumed().filter(|_| consumer.is_live()));
        let url = consumer.links.own.clone().filter(|_| consumer.is_live());
        let (name, metadata) = (consumer.name.clone(), consumer.metadata.clone());
        self.consumers.insert(consumer.id.clone(), Consumer { name, metadata, url, seen, used });
    }

    /// Sorted, and shared with any balancer that has the same ones, as most do.
    fn hashes<'a>(&self, texts: impl Iterator<Item = &'a str>) -> Arc<[u64]> {
        let mut hashes = Vec::from_iter(texts.map(|it| self.hasher.hash_one(it)));
        hashes.sort_unstable();
        hashes.dedup();
        let mut others = self.consumers.values().map(|it| &it.used).chain(self.reserved.values());
        others.find(|other| ***other == *hashes).cloned().unwrap_or_else(|| hashes.into())
    }

    /// Keeps sweeps from the external services of these names, in place of those that the balancer
    /// reserved before. Returns false if a sweep is deleting one of them already.
    pub fn reserve<'a>(&mut self, balancer: &str, names: impl Iterator<Item = &'a str>) -> bool {
        let names = self.hashes(names);
        let is_swept =
            self.sweeping.upgrade().is_some_and(|it| names.iter().any(|name| it.contains(name)));
        self.reserved.insert(balancer.to_owned(), names);
        self.reserved.retain(|_, names| !names.is_empty());
        !is_swept
    }

    /// Takes those that are needed out of `doomed`. Nobody can reserve the rest until the result is
    /// dropped.
    pub fn begin_sweep(&mut self, doomed: &mut Rows, except: &str) -> Arc<HashSet<u64>> {
        doomed.retain(|external| !self.is_needed(external, except));
        let names = Arc::new(doomed.iter().map(|it| self.hasher.hash_one(&it.name)).collect());
        self.sweeping = Arc::downgrade(&names);
        names
    }

    /// Whether it is reserved, or any consumer but the balancer named `except` uses it.
    pub fn is_needed(&self, external: &External, except: &str) -> bool {
        let name = self.hasher.hash_one(&external.name);
        self.users(&external.id).any(|it| it.name != except)
            || self.reserved.values().any(|it| it.binary_search(&name).is_ok())
    }

    /// Notes that the balancer of this name is gone.
    pub fn record_removal(&mut self, name: &str) {
        for consumer in self.consumers.values_mut().filter(|consumer| consumer.name == name) {
            (consumer.used, consumer.url, consumer.seen) = (Arc::default(), None, Instant::now());
        }
    }

    /// Notes that what this balancer uses is ours to delete, once nothing does.
    pub fn adopt(&mut self, balancer: &Balancer) {
        self.adopted.extend(balancer.consumed().map(|id| self.hasher.hash_one(id)));
    }

    pub fn is_adopted(&self, id: &str) -> bool {
        self.adopted.contains(&self.hasher.hash_one(id))
    }

    pub fn forget_external(&mut self, id: &str) {
        self.adopted.remove(&self.hasher.hash_one(id));
    }

    /// The consumers of this external service.
    pub fn users(&self, id: &str) -> impl Iterator<Item = &Consumer> {
        let id = self.hasher.hash_one(id);
        self.consumers.values().filter(move |it| it.used.binary_search(&id).is_ok())
    }

    /// The consumers that still exist, each with its id.
    pub fn balancers(&self) -> impl Iterator<Item = (&String, &Consumer)> {
        self.consumers.iter().filter(|(_, consumer)| consumer.url.is_some())
    }

    /// The URL at which a balancer of this name was last seen.
    pub fn link_of(&self, name: &str) -> Option<String> {
        self.consumers.values().filter(|it| it.name == name).find_map(|it| it.url.clone())
    }

    /// The URL of each consumer that no read since `start` has shown, and that may still exist.
    pub fn unseen_since(&self, start: Instant) -> Vec<String> {
        let unseen = self.consumers.values().filter(|consumer| consumer.seen < start);
        unseen.filter_map(|consumer| consumer.url.clone()).collect()
    }

    pub fn forget_unseen_since(&mut self, start: Instant) {
        self.consumers.retain(|_, consumer| consumer.seen >= start);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;
    use crate::api::wire::fixture;

    fn balancer(state: &str, linked: &str, ruled: &str) -> Balancer {
        let (links, config) = (json!({"x": linked}), json!({"portRules": [{"serviceId": ruled}]}));
        fixture(
            json!({"id": "1s1", "name": "lb", "state": state, "linkedServices": links, "lbConfig": config}),
        )
    }

    impl Usage {
        fn is_used(&self, id: &str, except: &str) -> bool {
            self.is_needed(&fixture(json!({"id": id})), except)
        }
    }

    #[test]
    fn a_link_or_a_rule_of_another_live_balancer_is_a_use() {
        let mut usage = Usage::default();
        usage.record(&balancer("inactive", "a", "b"), Instant::now());
        assert_eq!(["a", "b", "c"].map(|id| usage.is_used(id, "other")), [true, true, false]);
        assert!(!usage.is_used("a", "lb"));
        usage.record(&balancer("removing", "a", "b"), Instant::now());
        assert!(!usage.is_used("a", "other"));
    }

    #[test]
    fn a_sweep_spares_what_is_reserved_and_what_it_deletes_cannot_be_reserved() {
        let mut usage = Usage::default();
        let mut doomed =
            ["a", "b"].map(|it| Arc::new(fixture(json!({"id": it, "name": it})))).to_vec();
        assert!(usage.reserve("first", ["a"].into_iter()));
        let sweep = usage.begin_sweep(&mut doomed, "sweeper");
        assert_eq!(Vec::from_iter(doomed.iter().map(|it| &it.name)), ["b"]);
        assert!(
            usage.reserve("second", ["a"].into_iter())
                && !usage.reserve("second", ["a", "b"].into_iter())
        );
        drop(sweep);
        assert!(
            usage.reserve("second", ["b"].into_iter()) && usage.is_needed(&doomed[0], "sweeper")
        );
        assert!(usage.reserve("second", [].into_iter()) && !usage.is_needed(&doomed[0], "sweeper"));
    }

    #[test]
    fn a_slow_read_does_not_undo_a_later_one() {
        let (mut usage, start) = (Usage::default(), Instant::now());
        usage.record(&balancer("active", "new", "new"), start + Duration::from_secs(1));
        usage.record(&balancer("active", "old", "old"), start);
        assert_eq!(["old", "new"].map(|id| usage.is_used(id, "other")), [false, true]);
    }
}
