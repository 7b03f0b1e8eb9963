//! The state that all Services share, and the reads that keep it up to date.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use ccm_core::{Error, Locked, Result, Snapshot, excerpt, first_few};
use futures::StreamExt;
use tokio::time::Instant;

use super::dropped_links::DroppedLinks;
use super::shared_writes::SharedWrites;
use super::usage::Usage;
use crate::api::Cattle;
use crate::api::wire::{Balancer, External, Resource};
use crate::config::Config;
use crate::instances::hosts::Hosts;

/// A balancer has a rule per node, so pages shrink as the cluster grows.
const NODES_PER_PAGE: usize = 10_000;
/// Calls in flight while many external services are made or deleted.
const PARALLEL_WRITES: usize = 16;

/// A balancer has a rule for each port and node. This many take a few MiB.
const MOST_LISTED_RULES: usize = 30_000;

/// With fewer balancers on a page, a listing saves too few calls to be worth its memory.
const SMALLEST_PAGE: usize = 5;

pub struct Balancers {
    pub cattle: Arc<Cattle>,
    pub hosts: Arc<Hosts>,
    pub shared: Arc<Shared>,
    pub config: Config,
}

/// It outlives a reload, during which two clients are at work.
#[derive(Default)]
pub struct Shared {
    pub(super) externals: Snapshot<Externals>,
    pub(super) writes: SharedWrites,
    pub(super) usage: Mutex<Usage>,
    pub(super) dropped_links: Mutex<DroppedLinks>,
    /// When `usage` last covered the whole project.
    survey: Snapshot<()>,
    /// The live balancers of a routine check by name, each until its Service has taken it.
    listed: Snapshot<Mutex<HashMap<String, Vec<Balancer>>>>,
}

/// The external services of every stack.
pub(super) struct Externals {
    pub listed_at: Instant,
    pub rows: Vec<Arc<External>>,
}

impl Externals {
    fn balancers_per_page(&self) -> usize {
        (NODES_PER_PAGE / self.rows.len().max(1)).clamp(1, 100)
    }
}

impl Balancers {
    pub(super) async fn externals(&self, since: Instant) -> Result<Arc<Externals>> {
        let list = async {
            self.shared.writes.forget_old();
            let (listed_at, rows) = (Instant::now(), self.cattle.externals().await?);
            Ok(Externals { listed_at, rows: rows.into_iter().map(Arc::new).collect() })
        };
        self.shared.externals.since(since, list).await
    }

    /// The live balancer of this name or, failing that, one that is being removed.
    pub(super) async fn find(&self, name: &str) -> Result<Option<Balancer>> {
        let start = Instant::now();
        let mut found = self.cattle.balancers_named(name).await?;
        let known = self.shared.usage.locked().link_of(name);
        // An empty listing proves nothing of a balancer that we have seen, but its own URL does.
        if let Some(link) = known.filter(|_| found.is_empty()) {
            found.extend(self.cattle.balancer_at(&link).await?.filter(|it| it.holds_name(name)));
        }
        let (mut live, mut leaving): (Vec<_>, Vec<_>) =
            found.into_iter().partition(Resource::is_live);
        if live.len() > 1 {
            let ids = first_few(live.iter().map(|balancer| excerpt(&balancer.id)));
            return Err(Error::invalid(format!("several balancers are named {name}: {ids}"))
                .remedy("remove or rename all but one"));
        }
        let balancer = live.pop().or(leaving.pop());
        match &balancer {
            None => self.shared.usage.locked().record_removal(name),
            Some(balancer) => self.shared.usage.locked().record(balancer, start),
        }
        Ok(balancer)
    }

    /// The Service's balancer from a listing of all, unless they are too large to hold.
    pub(super) async fn take_listed(
        &self,
        name: &str,
        since: Instant,
        externals: &Externals,
    ) -> Result<Option<Balancer>> {
        if externals.balancers_per_page() < SMALLEST_PAGE {
            return Ok(None);
        }
        let list = async {
            let (start, mut listed, mut rules) = (Instant::now(), HashMap::<_, Vec<_>>::new(), 0);
            let keep = |balancer: Balancer| {
                self.shared.usage.locked().record(&balancer, start);
                rules += balancer.lb_config.port_rules.len();
                if balancer.is_live() && rules <= MOST_LISTED_RULES {
                    listed.entry(balancer.name.clone()).or_default().push(balancer);
                }
            };
            self.cattle.visit_balancers(externals.balancers_per_page(), keep).await?;
            Ok(Mutex::new(listed))
        };
        let named = self.shared.listed.since(since, list).await?.locked().remove(name);
        Ok(named.filter(|named| named.len() == 1).and_then(|mut named| named.pop()))
    }

    /// Brings the record of every balancer in the project up to `since`.
    pub(super) async fn survey(&self, since: Instant, externals: &Externals) -> Result<()> {
        let survey = async {
            let (start, usage) = (Instant::now(), &self.shared.usage);
            let record = |balancer| usage.locked().record(&balancer, start);
            self.cattle.visit_balancers(externals.balancers_per_page(), record).await?;
            // A removal between two pages hides a balancer, so a known one must be seen to be gone.
            let unseen = usage.locked().unseen_since(start);
            for link in unseen {
                if let Some(balancer) = self.cattle.balancer_at(&link).await? {
                    usage.locked().record(&balancer, start);
                }
            }
            usage.locked().forget_unseen_since(start);
            Ok(())
        };
        self.shared.survey.since(since, survey).await.map(drop)
    }
}

/// Runs a job for every item, so that one which keeps failing starves no other, and returns the
/// first error. A job takes kilobytes, so it exists only while it runs.
pub async fn run_all<'a, T, F: Future<Output = Result<()>>>(
    items: &'a [T],
    job: impl Fn(&'a T) -> F,
) -> Result<()> {
    /// With this many failures Cattle itself is in trouble, and more calls would not help it.
    const MOST_FAILURES: usize = PARALLEL_WRITES;
    let jobs = (0..items.len()).map(|index| job(&items[index]));
    let outcomes = futures::stream::iter(jobs).buffer_unordered(PARALLEL_WRITES);
    let failures: Vec<Error> =
        outcomes.filter_map(async |outcome| outcome.err()).take(MOST_FAILURES).collect().await;
    failures.into_iter().next().map_or(Ok(()), Err)
}
