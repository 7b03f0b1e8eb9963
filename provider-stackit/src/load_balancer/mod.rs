//! Network load balancers. [`balancers`] observes, [`plan`] and [`deletion`] decide, and [`execute`]
//! writes.

pub(crate) mod annotations;
mod balancers;
mod deletion;
mod desired;
mod difference;
mod execute;
mod flavors;
mod health_check;
mod labels;
mod names;
mod observed;
mod operation;
mod orphans;
mod plan;
mod public_ip;
mod remote_write;
mod security_groups;
mod status;
mod targets;

use std::sync::Arc;

use ccm_core::{
    Address, Assignment, Instance, LoadBalancers, Locked, Node, Notice, Orphan, Plan, Request,
    Result, Run, Service, Traits, async_trait,
};
use tokio::time::Instant;

pub(crate) use self::balancers::Balancers;
use self::desired::Wanted;
use self::observed::Observed;
use self::operation::Operation;
use self::plan::Serving;
pub(crate) use self::remote_write::RemoteWrite;
use crate::config::Config;
use crate::instances::provider_id;

#[async_trait]
impl LoadBalancers for Balancers {
    type Observed = Observed;
    type Operation = Operation;

    async fn observe(&self, request: &Request<'_>) -> Result<Observed> {
        self.read(request).await
    }

    fn addresses(&self, request: &Request<'_>, observed: &Observed) -> Vec<Address> {
        public_ip::report(request, observed)
    }

    fn plan(
        &self,
        request: &Request<'_>,
        mut observed: Observed,
        assignment: &Assignment,
    ) -> Result<Plan<Operation>> {
        let addresses = self.addresses(request, &observed);
        let (wanted, observed) = (observed.wanted.take(), &observed);
        if observed.is_only_listed {
            let why = "STACKIT lists the load balancer, but responds with 404 when it is read";
            return Ok(Plan::new(status::waiting(why)));
        }
        let Some((desired, wanted)) = request.goal.desired().zip(wanted) else {
            return match (&observed.balancer, &assignment.fates[..]) {
                (Some(it), [fate, ..]) => Ok(deletion::of_balancer(request, observed, it, fate)),
                (_, fates) => deletion::of_remains(request, observed, addresses.iter().zip(fates)),
            };
        };
        let remote_write = &self.remote_write;
        let serving = Serving { request, desired, observed, assignment, remote_write };
        let chosen = assignment.chosen.and_then(|position| addresses.get(position));
        let plan = match &observed.balancer {
            Some(present) if present.is_terminating() => Plan::new(status::terminating()),
            Some(present) => serving.update(wanted, present),
            None => serving.create(wanted, chosen.map(|it| it.ip.as_str())),
        };
        Ok(plan.refusing(remote_write.as_ref().err().cloned()))
    }

    async fn execute(&self, operation: Operation, run: &mut Run) -> Result<()> {
        self.write(operation, run).await
    }

    async fn inventory(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        let (now, balancers) = (Instant::now(), self.all_balancers().await?);
        let credentials = self.all_credentials(now).await?.unwrap_or_default();
        let mut found = orphans::strays(services, &balancers, &credentials);
        match self.all_public_ips(now).await {
            Err(error) if error.is_forbidden() => {
                found.push(Orphan::unlisted("public IPs", &error))
            }
            listing => found.extend(listing?.iter().filter_map(orphans::named_address)),
        }
        Ok(found)
    }

    fn observed_members(&self, observed: &Observed) -> Option<Vec<(String, String)>> {
        let pools = observed.balancer.iter().flat_map(|it| &it.target_pools);
        let targets = pools.flat_map(|pool| pool.targets.iter());
        Some(targets.map(|it| (it.display_name.clone(), it.ip.to_string())).collect())
    }

    async fn live_member(&self, cluster_id: &str, machines: &[Instance]) -> Result<Option<String>> {
        let balancers = self.project.nlb.whole_load_balancers().await?;
        Ok(orphans::live_member(&balancers, cluster_id, machines))
    }

    /// The settings count, so that a reload which breaks them is refused.
    async fn probe(&self) -> Option<Result<()>> {
        Some(self.project.nlb.probe().await.and_then(|()| self.check_settings()))
    }

    /// STACKIT's specification allows 250 targets in a pool. There are reports of 1,000.
    fn traits(&self) -> Traits {
        let health_check: fn(&Service) -> _ = match self.project.config.use_kube_proxy {
            Ok(None | Some(true)) => |service| health_check::kind(service, None),
            Ok(Some(false)) | Err(_) => |service| health_check::kind(service, Some(false)),
        };
        let is_foreign = provider_id::is_foreign;
        Traits { max_members: Some(250), is_foreign, health_check, ..Traits::default() }
    }

    fn forget(&self, service: &Service) {
        self.barred.locked().remove(&names::of_service(service));
    }

    fn members(&self, service: &Service, nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>> {
        targets::members(service, nodes)
    }
}

/// For `check -f`.
pub(crate) fn check(service: &Service) -> Result<Vec<Notice>> {
    let wanted =
        Wanted::new(service, Some(&service.source_ranges()?), &Config::placeholder()?, None);
    wanted.refusal.or(wanted.objection).map_or(Ok(wanted.notices), Err)
}
