//! One round of planning and applying. The controller, the `plan` command and the test harness all
//! call a provider through it.

use std::sync::Arc;

use tokio::time::Instant;

use super::lint::Lint;
use super::status;
use crate::cloud::address::Purpose;
use crate::cloud::load_balancers::{AnyChange, AnyLoadBalancers};
use crate::cloud::plan::{Summary, Work};
use crate::{
    AddressClaim, Cloud, Cluster, Error, Flags, NewAddress, Node, Outcome, Plan, Request, Result,
    Service, ServiceHandle, StepAction,
};

#[derive(Clone)]
pub(crate) struct Round<'a> {
    pub cloud: &'a Cloud,
    pub load_balancers: &'a dyn AnyLoadBalancers,
    pub cluster: &'a Cluster,
    pub flags: &'a Flags,
    pub since: Instant,
    pub purpose: Purpose,
    /// Whether nothing has happened that should call for a write.
    pub is_routine: bool,
}

impl<'a> Round<'a> {
    /// What the cloud said at or after `since` is recent enough for it.
    pub fn new(
        cloud: &'a Cloud,
        cluster: &'a Cluster,
        flags: &'a Flags,
        since: Instant,
    ) -> Result<Self> {
        let load_balancers = cloud.load_balancers.as_deref();
        let load_balancers =
            load_balancers.ok_or_else(|| Error::invalid("the cloud has no load balancers"))?;
        Ok(Self {
            cloud,
            load_balancers,
            cluster,
            flags,
            since,
            purpose: Purpose::Service,
            is_routine: false,
        })
    }

    /// Plans a load balancer with these members or, with `None`, its deletion.
    pub async fn plan(
        &self,
        service: &Service,
        members: Option<&[Arc<Node>]>,
    ) -> Result<Plan<AnyChange>> {
        let (profile, cluster_id) = (&self.cloud.profile, &self.cluster.id()?);
        let lint = members.map(|_| Lint::of(service, profile)).transpose()?.unwrap_or_default();
        if let Some(objection) = lint.objection.as_ref().filter(|_| service.ingress().is_empty()) {
            return Err(objection.clone());
        }
        let peers = Some((self.cluster.named_addresses.clone(), self.cluster.classes.clone()));
        let claim =
            |keep| AddressClaim::new(service, &keep, cluster_id, self.purpose.clone(), peers);
        let request = Request {
            service,
            members: members.unwrap_or_default(),
            since: self.since,
            is_routine: false,
            cluster_id,
            follows_endpoints: self.follows_endpoints(service),
            address: &profile.keep_address().map(claim).unwrap_or_default(),
            marks_existing: self.flags.boolean("mark-existing"),
        };
        let mut routine = None;
        if self.is_routine
            && self.load_balancers.lists_for_routine()
            && members.is_some()
            && status::is_served(service)
        {
            let plan =
                self.load_balancers.plan_ensure(&Request { is_routine: true, ..request }).await;
            routine = plan.ok().filter(|plan| plan.outcome().is_some() && plan.refusal().is_none());
        }
        let mut plan = match members {
            _ if let Some(plan) = routine => plan,
            Some(_) => self.load_balancers.plan_ensure(&request).await?,
            None => self.load_balancers.plan_delete(&request).await?,
        };
        // One empty listing must not give a name a second address.
        if request.address.name().is_some()
            && plan.new_address() == Some(NewAddress::Missing)
            && self.load_balancers.reads_may_lag()
        {
            self.cloud.before_loss(self.cluster, self.since).await?;
            plan = self
                .load_balancers
                .plan_ensure(&Request { since: Instant::now(), ..request })
                .await?;
        }
        // A status may have been copied, so only the plan shows that the Service is served.
        if let Some(objection) = lint.objection.filter(|_| creates_load_balancer(&plan.summary)) {
            return Err(objection);
        }
        plan.summary.notices.extend(lint.warnings);
        plan.summary.notices.extend(members.iter().flat_map(|it| self.member_notices(service, it)));
        let moves = plan.new_address().filter(|_| !service.ingress().is_empty());
        let steps = &mut plan.summary.steps;
        if moves.is_some() && !steps.iter().any(|step| step.is_disruptive) {
            let first = steps.iter().position(|step| step.action == StepAction::Create);
            steps
                .iter_mut()
                .skip(first.unwrap_or(0))
                .take(1)
                .for_each(|it| it.is_disruptive = true);
        }
        let is_gone = members.is_none() && plan.outcome() == Some(&Outcome::Removed);
        if is_gone || moves == Some(NewAddress::Missing) {
            self.cloud.before_loss(self.cluster, self.since).await?;
        } else if !plan.steps().is_empty() {
            self.cloud.before_write(self.cluster).await?;
        }
        Ok(plan)
    }

    /// Carries out a plan, which for a settled one is to say how things stand.
    pub async fn apply(
        &self,
        handle: &mut ServiceHandle,
        plan: Plan<AnyChange>,
    ) -> Result<Outcome> {
        let outcome = match plan.work {
            Work::Settled(outcome) => outcome,
            Work::Change(change) => match self.load_balancers.apply(handle, change).await? {
                // The rest of the plan must not wait out a refusal's long backoff.
                unfinished @ (Outcome::Pending { .. } | Outcome::Busy { .. }) => {
                    return Ok(unfinished);
                }
                // Bookkeeping that ends a deletion is as final as a settled plan.
                Outcome::Removed if plan.summary.steps.is_empty() => {
                    self.cloud.before_loss(self.cluster, self.since).await?;
                    Outcome::Removed
                }
                outcome => outcome,
            },
        };
        plan.summary.refusal.map_or(Ok(outcome), Err)
    }
}

/// Whether a plan gives an address, or creates something for a Service that is not being served.
fn creates_load_balancer(plan: &Summary) -> bool {
    let creates = plan.steps.iter().any(|step| step.action == StepAction::Create);
    plan.new_address.is_some() || (creates && plan.serving_at.is_empty())
}
