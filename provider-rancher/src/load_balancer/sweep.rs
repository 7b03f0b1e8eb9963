//! Deleting external services that nothing uses any more.
//!
//! Removing one strips its rules from every balancer of the project, so it goes only when the record of
//! [usage](super::usage), a fresh survey of the balancers and its own list of consumers all agree.

use std::collections::BTreeSet;
use std::time::Duration;

use ccm_core::{Goal, Locked, Request, Result, ago, excerpt};
use tokio::time::Instant;

use super::balancers::{Balancers, Externals, run_all};
use super::usage::Rows;
use crate::api::wire::{Balancer, External, Resource};

/// How long a survey may stand for the balancers that none of our Services reads.
const SURVEY_LIFETIME: Duration = Duration::from_secs(600);

impl Balancers {
    /// The candidates that are ours to delete and that, by the record, no other balancer than
    /// `balancer` needs. Ours are those that carry this cluster's ID, that one of its Services'
    /// balancers has used, or that the operator has named.
    pub(super) async fn unused(
        &self,
        request: &Request<'_>,
        balancer: &str,
        externals: &Externals,
        is_candidate: impl Fn(&External) -> bool,
    ) -> Result<Rows> {
        let is_ours = |it: &External| {
            it.metadata.is_of(request.cluster_id)
                || self.shared.usage.locked().is_adopted(&it.id)
                || matches!(request.goal, Goal::Discard(orphan) if orphan.id == it.id)
        };
        let candidates = externals.rows.iter().filter(|it| it.is_live() && is_candidate(it));
        let mut candidates = Vec::from_iter(candidates.filter(|it| is_ours(it)).cloned());
        if !candidates.is_empty() {
            self.survey(ago(SURVEY_LIFETIME), externals).await?;
        }
        let usage = self.shared.usage.locked();
        candidates.retain(|external| !usage.is_needed(external, balancer));
        Ok(candidates)
    }

    /// Deletes those of `ids` that are still there and still unused. One sweep runs at a time.
    pub(super) async fn sweep(&self, balancer: &str, ids: &BTreeSet<String>) -> Result<()> {
        let (start, externals) = (Instant::now(), self.externals(ago(SURVEY_LIFETIME)).await?);
        let planned = externals.rows.iter().filter(|it| it.is_live() && ids.contains(&it.id));
        let mut doomed = Vec::from_iter(planned.cloned());
        if doomed.is_empty() {
            return Ok(());
        }
        self.survey(start, &externals).await?;
        let _sweeping = self.shared.usage.locked().begin_sweep(&mut doomed, balancer);
        let outcome = run_all(&doomed, |it| self.delete_unless_linked(balancer, it)).await;
        self.shared.externals.invalidate();
        outcome
    }

    /// A survey shows balancers only, and an operator's service of another kind may link it too.
    async fn delete_unless_linked(&self, balancer: &str, external: &External) -> Result<()> {
        let (start, mut is_linked) = (Instant::now(), false);
        let record = |consumer: Balancer| {
            if consumer.is_live() && consumer.name != balancer {
                is_linked = true;
                self.shared.usage.locked().record(&consumer, start);
            }
        };
        self.cattle.visit_consumers(external, record).await?;
        if !is_linked {
            let outcome = self.cattle.delete(&external.links).await;
            outcome.map_err(|error| error.context(excerpt(&external.name)))?;
            self.shared.usage.locked().forget_external(&external.id);
        }
        Ok(())
    }
}
