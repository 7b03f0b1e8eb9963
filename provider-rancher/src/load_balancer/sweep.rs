//! Deleting external services that nothing uses any more.
//!
//! Removing one strips its rules from every balancer of the project, so it goes only when the record of
//! [usage](super::usage), a fresh survey of the balancers and its own list of consumers all agree.

use std::collections::HashSet;
use std::time::Duration;

use ccm_core::{Locked, Result, ago};
use tokio::time::Instant;

use super::apply::run_all;
use super::{Balancers, targets};
use crate::api::wire::{Balancer, External, Resource};

/// How long a survey may stand for the balancers that none of our Services reads.
const SURVEY_LIFETIME: Duration = Duration::from_secs(600);
/// A balancer has a rule per node, so pages shrink as the cluster grows.
const NODES_PER_PAGE: usize = 10_000;

/// Which external services a Service may delete, if they are unused.
#[derive(Default)]
pub struct Sweep {
    /// Its balancer, whose own use does not count.
    pub balancer: String,
    /// The balancer's stack.
    pub stack: Option<String>,
    /// The provider's own stack, when what an interrupted Go controller left there is to go too.
    pub own_stack: Option<String>,
    /// The ids that the balancer still needs.
    pub keep: HashSet<String>,
}

/// Whether it has the shape that this provider and the Go one give a node's external service.
fn stands_for_a_node(external: &External) -> bool {
    external.external_ip_addresses.len() == 1
        && external.hostname.is_empty()
        && external.description.is_empty()
}

impl Balancers {
    /// What [`sweep`](Self::sweep) would delete, by the record.
    pub(super) async fn unused<'a>(
        &self,
        sweep: &Sweep,
        externals: &'a [External],
    ) -> Result<Vec<&'a External>> {
        let mut candidates = self.deletable(sweep, externals);
        if !candidates.is_empty() {
            self.survey(ago(SURVEY_LIFETIME), externals).await?;
            self.retain_unused(sweep, &mut candidates);
        }
        Ok(candidates)
    }

    pub(super) async fn sweep(&self, sweep: &Sweep, since: Instant) -> Result<()> {
        if self.unused(sweep, &self.externals(since).await?).await?.is_empty() {
            return Ok(());
        }
        let _alone = self.shared.deleting.write().await;
        let (locked_at, externals) = (Instant::now(), self.externals(since).await?);
        let mut doomed = self.unused(sweep, &externals).await?;
        if doomed.is_empty() {
            return Ok(());
        }
        self.survey(locked_at, &externals).await?;
        self.retain_unused(sweep, &mut doomed);
        let outcome = run_all(
            doomed.into_iter().map(|external| self.delete_unless_linked(sweep, external)).collect(),
        )
        .await;
        self.shared.externals.invalidate();
        outcome
    }

    /// Brings the record of every balancer in the project up to `since`.
    pub(super) async fn survey(&self, since: Instant, externals: &[External]) -> Result<()> {
        let survey = async {
            let (start, usage) = (Instant::now(), &self.shared.usage);
            let page_size = (NODES_PER_PAGE / externals.len().max(1)).clamp(1, 100);
            self.cattle
                .visit_balancers(page_size, |balancer| usage.locked().record(&balancer, start))
                .await?;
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

    /// Those that we can show to be ours.
    fn deletable<'a>(&self, sweep: &Sweep, externals: &'a [External]) -> Vec<&'a External> {
        let usage = self.shared.usage.locked();
        let is_ours = |external: &External| {
            let [in_stack, in_own_stack] =
                [&sweep.stack, &sweep.own_stack].map(|id| id.as_ref() == Some(&external.stack_id));
            let is_known =
                || targets::marked_node(external).is_some() || usage.is_adopted(&external.id);
            (in_own_stack && stands_for_a_node(external))
                || ((in_stack || in_own_stack) && is_known())
        };
        externals
            .iter()
            .filter(|found| found.is_live() && !sweep.keep.contains(&found.id) && is_ours(found))
            .collect()
    }

    fn retain_unused(&self, sweep: &Sweep, externals: &mut Vec<&External>) {
        let usage = self.shared.usage.locked();
        externals.retain(|external| !usage.is_used(&external.id, &sweep.balancer));
    }

    /// A survey shows balancers only, and an operator's service of another kind may link it too.
    async fn delete_unless_linked(&self, sweep: &Sweep, external: &External) -> Result<()> {
        let (start, mut is_linked) = (Instant::now(), false);
        let note = |consumer: Balancer| {
            if consumer.is_live() && consumer.name != sweep.balancer {
                is_linked = true;
                self.shared.usage.locked().record(&consumer, start);
            }
        };
        self.cattle.visit_consumers(&external.links, note).await?;
        if !is_linked {
            let outcome = self.cattle.delete(&external.links).await;
            outcome.map_err(|error| {
                error.context(format_args!("external service {}", external.name))
            })?;
            self.shared.usage.locked().forget_external(&external.id);
        }
        Ok(())
    }
}
