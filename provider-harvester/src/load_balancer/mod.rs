//! Services and their addresses. Harvester reserves an address, we hand it to kube-vip in an
//! annotation, and kube-vip announces it and writes the Service's status.

pub mod annotations;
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

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use ccm_core::kube_vip::{self, DHCP, KubeVip};
use ccm_core::{
    Address, Assignment, Cluster, Desired, Error, Instance, LoadBalancers, Notice, Orphan, Request,
    Result, Run, Service, Traits,
};

use self::desired::Owner;
use self::observe::{Observed, Observer};
pub use self::ownership::is_given;
use self::ownership::{bears_cluster_name, mark_of, name_mark, service_of};
use self::plan::{Plan, Planner};
use self::write::{Operation, Write};
use crate::api::{BALANCER_API, Balancer, Host};
use crate::config::Config;
use crate::network_mapping::NetworkMapping;

#[derive(Clone)]
pub struct Balancers {
    observer: Arc<Observer>,
    kube_vip: KubeVip,
}

#[async_trait]
impl LoadBalancers for Balancers {
    type Observed = Observed;
    type Operation = Operation;

    async fn observe(&self, request: &Request<'_>) -> Result<Observed> {
        let observed = self.observer.host.if_served(self.observer.observe(request).await).await?;
        let Some(desired) = request.goal.desired() else { return Ok(observed.unwrap_or_default()) };
        let announcement = self.kube_vip.observe(&desired.service).await;
        let needs_record = self.kube_vip.elects();
        Ok(Observed { needs_record, announcement, ..observed.ok_or_else(no_api)? })
    }

    fn addresses(&self, request: &Request<'_>, observed: &Observed) -> Vec<Address> {
        match request.goal.desired().zip(observed.primary.as_ref()) {
            Some((desired, primary)) => Vec::from_iter(primary.address_for(&desired.service)),
            None => observed.balancers.iter().map(|(_, address)| address.clone()).collect(),
        }
    }

    fn plan(
        &self,
        request: &Request<'_>,
        observed: Observed,
        assignment: &Assignment,
    ) -> Result<Plan> {
        let &Request { goal, cluster_id, marks_existing, address, .. } = request;
        let owner = Owner { config: &self.observer.config, cluster_id, marks_existing };
        let (is_named, clock) = (address.name().is_some(), self.observer.clock());
        let planner = Planner { owner, observed: &observed, assignment, is_named, clock };
        let Some(Desired { service, .. }) = goal.desired() else {
            let edit = |annotations| Operation::EditService { annotations, labels: Vec::new() };
            let last = self.kube_vip.before_deletion(goal.service()).map(edit);
            return Ok(planner.delete(goal.service())?.then(last.map(Write::bookkeeping)));
        };
        let ip = match assignment.chosen {
            Some(chosen) => self.addresses(request, &observed).swap_remove(chosen).ip,
            None if desired::ipam_of(service) == Ok("dhcp") => DHCP.to_owned(),
            None => String::new(),
        };
        let plan = planner.serve(service)?.refusing(self.kube_vip.refusal(service, &ip));
        Ok(observed.announcement.tell(plan))
    }

    async fn execute(&self, operation: Operation, run: &mut Run) -> Result<()> {
        let Observer { host, cluster, .. } = &*self.observer;
        write::execute(host, cluster, &self.kube_vip, &operation, run).await
    }

    async fn live_member(&self, cluster_id: &str, machines: &[Instance]) -> Result<Option<String>> {
        let host = &self.observer.host;
        tokio::try_join!(host.synced(&host.balancers), host.synced(&host.vms))?;
        let names: HashSet<_> = machines.iter().map(|machine| &machine.name).collect();
        let mut vms = host.vms.all();
        vms.retain(|vm| names.contains(&vm.meta.name));
        Ok(ownership::live_member(&host.balancers.all(), &vms, cluster_id))
    }

    async fn inventory(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        let Observer { host, config, .. } = &*self.observer;
        host.if_served(host.synced(&host.balancers).await).await?;
        let owned =
            services.iter().flat_map(|it| self.observer.balancers_of(it).into_iter().zip(0..));
        let ranks: HashMap<_, usize> = owned.map(|(it, rank)| (it.meta.key(), rank)).collect();
        let orphans = host.balancers.all().into_iter().filter_map(|balancer| {
            if let Some(mark) = name_mark(&balancer).filter(|_| !balancer.is_going()) {
                let orphan = Orphan::named_address(&balancer.allocated_ip, mark);
                return Some(orphan.in_cluster(ownership::cluster_name_of(&balancer)));
            }
            let rank = ranks.get(&balancer.meta.key());
            let is_unused = rank != Some(&0) && !balancer.is_going();
            is_unused.then(|| ownership::orphan(&balancer, rank.is_some(), config))?
        });
        Ok(orphans.collect())
    }

    async fn probe(&self) -> Option<Result<()>> {
        let host = &self.observer.host;
        // A missing API is no outage, and Services must still be able to go.
        Some(host.if_served(host.lists_any::<Balancer>("load balancers").await).await.map(drop))
    }

    /// A load balancer that the cache lacks is read from Harvester's API server itself.
    fn traits(&self) -> Traits {
        let first_annotations = kube_vip::hide;
        Traits { reads_may_lag: false, uses_members: false, first_annotations, ..Traits::default() }
    }
}

impl Balancers {
    pub fn new(
        config: &Arc<Config>,
        host: &Host,
        cluster: &Cluster,
        mapping: &NetworkMapping,
        kube_vip: KubeVip,
    ) -> Self {
        Self { observer: Arc::new(Observer::new(config, host, cluster, mapping)), kube_vip }
    }

    /// The work that goes on beside the service controller. It never returns.
    pub async fn run(self) {
        let Self { observer, kube_vip } = self;
        tokio::join!(
            triggers::follow(observer.clone()),
            garbage::collect(observer),
            kube_vip.run()
        );
    }

    /// For `check`: whether the load balancers can be read, and whether each has its address.
    pub async fn diagnose(self) -> Result<String> {
        let Observer { host, config, cluster, .. } = &*self.observer;
        host.if_served(host.synced(&host.balancers).await).await?.ok_or_else(no_api)?;
        // `check` reports by itself if the cluster cannot be read.
        let id = cluster.read_id().await.ok();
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
            .find_map(|balancer| Some((service_of(balancer)?, booking::refusal(balancer)?)));
        match refused {
            Some((service, refusal)) => Err(refusal.context(format!("Service {service}"))),
            None => Ok(format!(
                "{} for cluster {:?}, none refused an address",
                balancers.len(),
                config.cluster_name
            )),
        }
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
    Error::transient(format!("Harvester does not serve the API {BALANCER_API}"))
        .remedy("install its load balancer controller, or give the Service a loadBalancerClass")
}
