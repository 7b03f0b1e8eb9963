//! Addresses for LoadBalancer Services. We only choose them: kube-vip announces an address, and the
//! service proxy carries its traffic and enforces its source ranges.
//!
//! An address is written into the Service's annotation and then into its status. Either one keeps
//! it taken, so a crash between the two loses nothing. Nothing is kept outside the cluster, so
//! there is nothing to mark with its ID and there are no orphans.

mod allocator;
mod annotations;
mod apply;
mod desired;
mod index;
mod plan;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use ccm_core::{
    Cluster, Error, LoadBalancers, Outcome, Plan, Request, Result, ServiceHandle, async_trait,
};

use self::allocator::Allocations;
pub(crate) use self::allocator::Allocator;
pub(crate) use self::annotations::KUBE_VIP_ADDRESSES;
use self::desired::addresses;
use self::plan::Change;
use crate::pool::Pool;

pub(crate) struct Pools {
    pub(crate) pools: Vec<Pool>,
    pub(crate) cluster: Cluster,
    pub(crate) allocator: Arc<Allocator>,
}

#[async_trait]
impl LoadBalancers for Pools {
    type Change = Change;

    async fn plan_ensure(&self, &Request { service, .. }: &Request<'_>) -> Result<Plan<Change>> {
        let plan = |allocations: &mut Allocations| {
            let choices = allocations.choose_or_wait(service, &self.pools)?;
            let plan = plan::ensure(service, &choices)?;
            if plan.steps().is_empty() {
                allocations.index.hand_out(service, &addresses(&choices));
            }
            Ok(plan)
        };
        self.allocator.with(&self.cluster, plan).await
    }

    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        Ok(plan::delete(request.service))
    }

    async fn apply(&self, handle: &mut ServiceHandle, change: Change) -> Result<Outcome> {
        if let Change::Release = change {
            return apply::release(handle).await;
        }
        let service = handle.service();
        let take = |allocations: &mut Allocations| {
            let addresses = addresses(&allocations.choose_or_wait(service, &self.pools)?);
            let is_kept = allocations.index.hand_out(service, &addresses);
            is_kept.then_some(addresses).ok_or_else(|| Error::conflict("the Service has changed"))
        };
        let addresses = self.allocator.with(&self.cluster, take).await?;
        apply::assign(handle, &addresses).await
    }

    fn reads_may_lag(&self) -> bool {
        false
    }

    fn uses_members(&self) -> bool {
        false
    }
}
