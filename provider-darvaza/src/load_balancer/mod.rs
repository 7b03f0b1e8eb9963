//! Addresses for LoadBalancer Services. We only choose them: kube-vip announces an address, and the
//! service proxy carries its traffic and enforces its source ranges.
//!
//! An address is written into the Service's annotation and then into its status. Either one keeps
//! it taken, so a crash between the two loses nothing. Nothing is kept outside the cluster, so
//! there is nothing to mark with its ID, and kept addresses are all that outlives a Service.

mod allocator;
pub(crate) mod annotations;
mod apply;
mod desired;
mod history;
mod index;
pub(crate) mod kept;
mod plan;
pub(crate) mod retirement;
mod site;
#[cfg(test)]
mod tests;
pub(crate) mod usage;

use std::sync::Arc;
use std::time::Duration;

use ccm_core::{
    Cluster, Error, LoadBalancers, Notice, Orphan, Outcome, Plan, Request, Result, Service,
    ServiceHandle, async_trait,
};

use self::allocator::Allocations;
pub(crate) use self::allocator::Allocator;
use self::plan::Change;
use crate::pool::Pool;

const ACQUIRER_POLL: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(crate) struct Pools {
    pub(crate) pools: Arc<[Pool]>,
    pub(crate) cluster: Cluster,
    pub(crate) allocator: Arc<Allocator>,
    pub(crate) waits_for_kube_vip: bool,
}

/// For `check -f`.
pub(crate) fn check(service: &Service) -> Result<Vec<Notice>> {
    service.source_ranges()?;
    annotations::announced(service).and(annotations::asked(service)).map(|_| Vec::new())
}

#[async_trait]
impl LoadBalancers for Pools {
    type Change = Change;

    async fn plan_ensure(
        &self,
        &Request { service, address: claim, .. }: &Request<'_>,
    ) -> Result<Plan<Change>> {
        // To kube-vip, an unspecified address is the order to ask DHCP.
        if annotations::announced(service)?.iter().any(|address| address.is_unspecified()) {
            return Ok(Plan::settled(plan::HANDED_OVER));
        }
        let plan = |allocations: &mut Allocations| {
            let has_nothing = |site: &mut site::Site<'_>| {
                site.index.given(service).is_empty() && desired::named(site).is_empty()
            };
            if let Some(why) = claim
                .wait_for_acquirer()
                .filter(|_| allocations.at_site(service, claim, &self.pools, has_nothing))
            {
                return Ok(Plan::settled(Outcome::pending(ACQUIRER_POLL, why)));
            }
            let desired = allocations.choose_or_wait(service, claim, &self.pools)?;
            let plan = allocations.at_site(service, claim, &self.pools, |site| {
                plan::ensure(site, &desired, self.waits_for_kube_vip)
            })?;
            if plan.outcome().is_some() {
                allocations.index.hand_out(service, &desired.addresses());
            }
            Ok(plan)
        };
        self.allocator.with(&self.cluster, plan).await
    }

    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        let plan = |it: &mut Allocations| {
            it.at_site(request.service, request.address, &self.pools, |site| plan::delete(site))
        };
        self.allocator.with(&self.cluster, plan).await
    }

    async fn apply(&self, handle: &mut ServiceHandle, change: Change) -> Result<Outcome> {
        let store = self.allocator.store(&self.cluster);
        let claim = match change {
            Change::Assign(claim) => claim,
            Change::Release(update) => {
                update.apply(store, &self.cluster).await?;
                return apply::release(handle).await;
            }
        };
        let service = handle.service();
        let take = |allocations: &mut Allocations| {
            let desired = allocations.choose_or_wait(service, &claim, &self.pools)?;
            let addresses = desired.addresses();
            let (update, _) = allocations
                .at_site(service, &claim, &self.pools, |site| plan::keeping(site, &addresses));
            let is_kept = allocations.index.hand_out(service, &addresses);
            is_kept
                .then_some((desired, update))
                .ok_or_else(|| Error::conflict("the Service has changed"))
        };
        let (desired, update) = self.allocator.with(&self.cluster, take).await?;
        update.apply(store, &self.cluster).await?;
        apply::assign(handle, &desired).await?;
        Ok(plan::outcome(handle.service(), &desired.addresses(), self.waits_for_kube_vip))
    }

    async fn orphans(&self, _services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        let kept = |allocations: &mut Allocations| {
            let orphan = |record: &kept::Record| {
                let addresses = Vec::from_iter(record.addresses.iter().map(ToString::to_string));
                Orphan::named_address(&addresses.join(","), record.mark.clone())
            };
            Ok(allocations.kept.by_key.values().map(orphan).collect())
        };
        self.allocator.with(&self.cluster, kept).await
    }

    fn reads_may_lag(&self) -> bool {
        false
    }

    fn uses_members(&self) -> bool {
        false
    }
}
