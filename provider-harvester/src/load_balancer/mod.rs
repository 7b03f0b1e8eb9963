//! Services and their addresses. Harvester reserves an address, we hand it to kube-vip in an
//! annotation, and kube-vip announces it and writes the Service's status.

pub mod annotations;
mod apply;
mod booking;
mod desired;
mod garbage;
mod name;
mod observe;
mod ownership;
mod plan;
mod sharing;
mod triggers;
mod write;

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use ccm_core::{
    Cluster, Error, Instance, LoadBalancers, Notice, Orphan, Outcome, Plan, Request, Result,
    Service, ServiceHandle,
};
use tokio::sync::Mutex;

use self::desired::Mark;
use self::observe::Observer;
use self::ownership::{bears_cluster_name, mark_of, name_mark, service_of};
use self::plan::{Context, Decision};
use crate::api::Host;
use crate::config::Config;
use crate::network_mapping::NetworkMapping;

#[derive(Clone)]
pub struct Balancers {
    observer: Arc<Observer>,
    /// Secondaries of one primary take the same lock, so that two never claim one port.
    attachments: Arc<[Mutex<()>; 16]>,
}

pub enum Change {
    Decided(Decision),
    /// A secondary's writes, which are decided again once it has the lock.
    Attach {
        primary: String,
        mark: Box<Mark>,
    },
}

#[async_trait]
impl LoadBalancers for Balancers {
    type Change = Change;

    async fn plan_ensure(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        let (service, mark) = (request.service, Mark::of(request));
        let observed = match self.observer.for_ensure(service, &mark.claim).await {
            Err(error) if self.observer.host.lacks_balancer_api(&error).await => Err(no_api()),
            observed => observed,
        }?;
        let plan = plan::ensure(&observed, &self.context(&mark))?.into_plan(service)?;
        let plan = plan.with_notices(plan::notices(&observed.own, &mark.claim));
        Ok(match sharing::primary_of(service)? {
            Some(primary) => plan.map(|_| Change::Attach { primary, mark: mark.into() }),
            None => plan.map(Change::Decided),
        })
    }

    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        let (observer, service, mark) = (&self.observer, request.service, Mark::of(request));
        let own = match observer.for_delete(service, &mark.claim).await {
            Err(error) if observer.host.lacks_balancer_api(&error).await => {
                return Ok(Plan::settled(Outcome::Removed));
            }
            own => own?,
        };
        let decision = plan::delete(&own, observer.lives_on(service), &self.context(&mark))?;
        Ok(decision.into_plan(service)?.map(Change::Decided))
    }

    async fn apply(&self, service: &mut ServiceHandle, change: Change) -> Result<Outcome> {
        let (_lock, decision) = match change {
            Change::Decided(decision) => (None, decision),
            Change::Attach { primary, mark } => {
                let stripe = crc32fast::hash(primary.as_bytes()) as usize % self.attachments.len();
                let lock = self.attachments[stripe].lock().await;
                let observed = self.observer.for_ensure(service.service(), &mark.claim).await?;
                (Some(lock), plan::ensure(&observed, &self.context(&mark))?)
            }
        };
        apply::apply(&self.observer.host, service, decision).await
    }

    async fn live_member(&self, cluster_id: &str, _: &[Instance]) -> Result<Option<String>> {
        let host = &self.observer.host;
        tokio::try_join!(host.synced(&host.balancers), host.synced(&host.vms))?;
        Ok(ownership::live_member(&host.balancers.all(), &host.vms.all(), cluster_id))
    }

    async fn orphans(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        let Observer { host, config, .. } = &*self.observer;
        match host.synced(&host.balancers).await {
            Err(error) if host.lacks_balancer_api(&error).await => return Ok(Vec::new()),
            synced => synced?,
        }
        let owned =
            services.iter().flat_map(|it| self.observer.balancers_of(it).into_iter().zip(0..));
        let ranks: HashMap<_, usize> = owned.map(|(it, rank)| (it.meta.key(), rank)).collect();
        let orphans = host.balancers.all().into_iter().filter_map(|balancer| {
            if let Some(mark) = name_mark(&balancer).filter(|_| !balancer.meta.is_terminating()) {
                return Some(Orphan::named_address(&balancer.allocated_ip, mark));
            }
            let rank = ranks.get(&balancer.meta.key());
            let is_unused = rank != Some(&0) && !balancer.meta.is_terminating();
            is_unused.then(|| ownership::orphan(&balancer, rank.is_some(), config))?
        });
        Ok(orphans.collect())
    }

    async fn probe(&self) -> Option<Result<()>> {
        let host = &self.observer.host;
        Some(match host.probe_balancers().await {
            // That is no outage, and Services must still be able to go.
            Err(error) if host.lacks_balancer_api(&error).await => Ok(()),
            result => result,
        })
    }

    /// A load balancer that the cache lacks is read from Harvester's API server itself.
    fn reads_may_lag(&self) -> bool {
        false
    }

    fn uses_members(&self) -> bool {
        false
    }
}

impl Balancers {
    pub fn new(
        config: &Arc<Config>,
        host: &Host,
        cluster: &Cluster,
        mapping: &NetworkMapping,
    ) -> Self {
        let observer = Arc::new(Observer::new(config, host, cluster, mapping));
        Self { observer, attachments: Arc::default() }
    }

    /// The work that goes on beside the service controller. It never returns.
    pub async fn run(self) {
        tokio::join!(triggers::follow(self.observer.clone()), garbage::collect(self.observer));
    }

    /// For `check`: whether the load balancers can be read, and whether each has its address.
    pub async fn diagnose(self) -> Result<String> {
        let Observer { host, config, cluster, .. } = &*self.observer;
        match host.synced(&host.balancers).await {
            Err(error) if host.lacks_balancer_api(&error).await => return Err(no_api()),
            synced => synced?,
        }
        // `check` reports by itself if the cluster cannot be read.
        let id = cluster.services().synced().await.and_then(|()| cluster.id()).ok();
        let mut balancers = host.balancers.all();
        balancers.retain(|balancer| {
            let is_ours = match mark_of(balancer).zip(id.as_deref()) {
                Some((mark, id)) => mark == id,
                None => bears_cluster_name(balancer, config),
            };
            is_ours && !balancer.meta.is_terminating()
        });
        let refused = balancers
            .iter()
            .find_map(|balancer| Some((service_of(balancer)?, balancer.refusal.as_ref()?)));
        match refused {
            Some((service, refusal)) => {
                Err(booking::explain_refusal(refusal).context(format!("Service {service}")))
            }
            None => Ok(format!(
                "{} for cluster {:?}, none refused an address",
                balancers.len(),
                config.cluster_name
            )),
        }
    }

    fn context<'a>(&'a self, mark: &'a Mark) -> Context<'a> {
        Context { config: &self.observer.config, mark, clock: self.observer.clock() }
    }
}

/// For `check -f`.
pub fn check(service: &Service) -> Result<Vec<Notice>> {
    desired::ipam_of(service)?;
    sharing::primary_of(service)?.map(|primary| sharing::label_for(&primary)).transpose()?;
    service.source_ranges()?;
    Ok(plan::ignored_addresses(service, ""))
}

fn no_api() -> Error {
    Error::transient("Harvester does not serve the API loadbalancer.harvesterhci.io/v1beta1")
        .remedy("install its load balancer controller, or give the Service a loadBalancerClass")
}
