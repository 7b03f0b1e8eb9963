//! Addresses for LoadBalancer Services. We only choose them: kube-vip announces an address, and the
//! service proxy carries its traffic and enforces its source ranges.
//!
//! An address is written into the Service's annotation and then into its status. Either one keeps
//! it taken, so a crash between the two loses nothing. Nothing is kept outside the cluster, so
//! there is nothing to mark with its ID, and kept addresses are all that outlives a Service.

mod allocator;
pub(crate) mod annotations;
mod desired;
mod execute;
pub(crate) mod history;
mod index;
pub(crate) mod kept;
mod observe;
mod plan;
pub(crate) mod retirement;
mod site;
#[cfg(test)]
mod tests;
pub(crate) mod usage;

use std::sync::Arc;

use ccm_core::{
    Address, Assignment, LoadBalancers, Notice, Orphan, Request, Result, Run, Service, Traits,
    Write, async_trait, kube_vip,
};

pub(crate) use self::allocator::{Allocator, Pools};
use self::kept::Record;
use self::observe::Observed;
use self::plan::{Operation, Plan};

/// For `check -f`.
pub(crate) fn check(service: &Service) -> Result<Vec<Notice>> {
    service.source_ranges()?;
    annotations::announced(service).and(annotations::asked(service)).map(|_| Vec::new())
}

#[async_trait]
impl LoadBalancers for Pools {
    type Observed = Observed;
    type Operation = Operation;

    async fn observe(&self, request: &Request<'_>) -> Result<Observed> {
        observe::observe(self, request).await
    }

    fn addresses(&self, _: &Request<'_>, observed: &Observed) -> Vec<Address> {
        observed.addresses.clone()
    }

    fn plan(
        &self,
        request: &Request<'_>,
        observed: Observed,
        assignment: &Assignment,
    ) -> Result<Plan> {
        let (claim, waits) = (request.address, self.waits_for_kube_vip);
        let Some(desired) = request.goal.desired() else {
            let service = request.goal.service();
            let last = self.kube_vip.before_deletion(service).map(Operation::Annotate);
            let plan = plan::delete(service, claim, &observed, assignment)?;
            return Ok(plan.then(last.map(Write::bookkeeping)));
        };
        let (service, held) = (&desired.service, annotations::join(&observed.held));
        let asked = kube_vip::told(service).filter(|it| *it == kube_vip::DHCP);
        let refusal = self.kube_vip.refusal(service, asked.unwrap_or(&held));
        let plan = plan::serve(service, claim, &observed, assignment, waits)?;
        Ok(observed.announcement.tell(plan.refusing(refusal)))
    }

    async fn execute(&self, operation: Operation, run: &mut Run) -> Result<()> {
        execute::execute(self, operation, run).await
    }

    async fn inventory(&self, _services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        let orphan =
            |it: &Record| Orphan::named_address(&annotations::join(&it.addresses), it.mark.clone());
        self.with(|it| it.kept.by_key.values().map(orphan).collect()).await
    }

    fn traits(&self) -> Traits {
        let traits = Traits { reads_may_lag: false, uses_members: false, ..Traits::default() };
        match self.waits_for_kube_vip {
            true => Traits { first_annotations: kube_vip::hide, ..traits },
            false => traits,
        }
    }
}
