//! The writes that create a balancer and bring it in line. Each function does what Cattle's states
//! allow now, and returns what there is to wait for.

use std::mem::take;
use std::sync::Arc;

use ccm_core::{Error, Result};
use futures::StreamExt;
use tokio::time::Instant;

use super::desired::Desired;
use super::plan::{self, Edits};
use super::targets::{self, Repair, Target};
use super::{Balancers, names};
use crate::api::BalancerUpdate;
use crate::api::wire::{Balancer, External, LaunchConfig, LbConfig};

/// Calls in flight while many external services are made or deleted.
const PARALLEL_WRITES: usize = 16;

/// Runs every job, so that one which keeps failing starves no other, and returns the first error.
pub async fn run_all(jobs: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    /// With this many failures Cattle itself is in trouble, and more calls would not help it.
    const MOST_FAILURES: usize = PARALLEL_WRITES;
    let outcomes = futures::stream::iter(jobs).buffer_unordered(PARALLEL_WRITES);
    let failures: Vec<Error> =
        outcomes.filter_map(async |outcome| outcome.err()).take(MOST_FAILURES).collect().await;
    failures.into_iter().next().map_or(Ok(()), Err)
}

impl Balancers {
    pub(super) async fn create(
        &self,
        name: &str,
        stack: Option<String>,
        image: &str,
        ports: &[String],
    ) -> Result<String> {
        let stack = match stack {
            Some(stack) => stack,
            None => self.create_stack().await?,
        };
        Ok(plan::describe_state(&self.cattle.create_balancer(name, &stack, image, ports).await?))
    }

    async fn create_stack(&self) -> Result<String> {
        let _alone = self.shared.creating.lock().await;
        match self.cattle.stack(names::STACK).await? {
            Some(stack) => Ok(stack.id),
            None => Ok(self.cattle.create_stack(names::STACK, names::STACK_EXTERNAL_ID).await?.id),
        }
    }

    pub(super) async fn update(
        &self,
        name: &str,
        desired: &Desired,
        mut balancer: Balancer,
        since: Instant,
    ) -> Result<String> {
        // Held until the links are set, since an external service that nothing links looks unused.
        let _no_deletions = self.shared.deleting.read().await;
        let stack = balancer.stack_id.as_str();
        let mut externals = self.externals(since).await?;
        let mut targets = targets::assign(&desired.members, &externals, Some(stack));
        if targets.iter().any(|target| target.repair().is_some()) {
            // Many Services may wait for their turn, and should hold no listing meanwhile.
            drop(targets);
            drop(externals);
            externals = self.repair_targets(desired, stack, since).await?;
            targets = targets::assign(&desired.members, &externals, Some(stack));
        }
        if !plan::can_route(&targets, &balancer) {
            return Ok(plan::waiting_for(&targets, &balancer));
        }
        let waits = &self.shared.waits;
        let edits = Edits::new(desired, &targets, Some(&balancer))
            .ignoring_fading_links(waits.links_were_sent(name));
        if edits.links.is_some() {
            self.cattle.set_links(&balancer.actions, targets.iter().filter_map(Target::id)).await?;
            waits.note_links_sent(name);
        }
        if edits.rules.is_some() || edits.ports.is_some() {
            let (LbConfig { port_rules, rest }, launch) =
                (take(&mut balancer.lb_config), take(&mut balancer.launch_config));
            let update = BalancerUpdate {
                lb_config: edits.rules.map(|_| LbConfig {
                    port_rules: plan::port_rules(desired, &targets, port_rules),
                    rest,
                }),
                launch_config: edits.ports.map(|ports| LaunchConfig { ports, ..launch }),
            };
            balancer = self.cattle.update_balancer(&balancer.links, update).await?;
        }
        if balancer.state == "inactive" {
            self.cattle.activate(&balancer.actions).await?;
            "activating".clone_into(&mut balancer.state);
        }
        Ok(plan::waiting_for(&targets, &balancer))
    }

    /// Creates, repoints and activates external services, and returns a listing that shows it.
    ///
    /// Services that want the same ones take turns, and each decides again on its turn: the first does
    /// the work, and the others find none left.
    async fn repair_targets(
        &self,
        desired: &Desired,
        stack: &str,
        since: Instant,
    ) -> Result<Arc<Vec<External>>> {
        let _alone = self.shared.creating.lock().await;
        let externals = self.externals(since).await?;
        let targets = targets::assign(&desired.members, &externals, Some(stack));
        let repairs =
            targets.iter().filter_map(|target| Some(self.repair(target, target.repair()?, stack)));
        let repairs: Vec<_> = repairs.collect();
        if repairs.is_empty() {
            return Ok(externals.clone());
        }
        let outcome = run_all(repairs).await;
        self.shared.externals.invalidate();
        outcome?;
        self.externals(since).await
    }

    async fn repair(&self, target: &Target<'_>, repair: Repair<'_>, stack: &str) -> Result<()> {
        let (address, mark) = (target.member.address, targets::mark(&target.member.node));
        let outcome = match repair {
            Repair::Create => {
                self.cattle.create_external(&target.name, stack, address, &mark).await
            }
            Repair::Activate(external) => self.cattle.activate(&external.actions).await,
            Repair::Readdress(External { links, description, .. }) => {
                self.cattle
                    .readdress_external(
                        links,
                        address,
                        if description.is_empty() { &mark } else { description },
                    )
                    .await
            }
        };
        outcome.map_err(|error| error.context(format_args!("external service {}", target.name)))
    }
}
