//! Services and their addresses. Harvester reserves an address, we hand it to kube-vip in an
//! annotation, and kube-vip announces it and writes the Service's status.

mod desired;
mod keys;
mod name;
mod plan;
mod sharing;
mod wake;

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use ccm_core::{
    Cluster, ErrorKind, LoadBalancers, Orphan, Outcome, Plan, Request, Result, Service,
    ServiceHandle,
};
pub use keys::ANNOTATIONS;
pub use name::is_rfc1123_label;
use tokio::sync::Mutex;

use self::desired::{Edit, bears_cluster_name, name_for, network_of, service_of};
use self::plan::{Decision, Holder, Observed, Step};
use crate::api::{Balancer, Host};
use crate::index::Index;
use crate::network_mapping::NetworkMapping;
use crate::settings::Settings;

#[derive(Clone)]
pub struct Balancers {
    settings: Arc<Settings>,
    host: Host,
    cluster: Cluster,
    mapping: NetworkMapping,
    balancers_by_service: Arc<Index<Balancer>>,
    secondaries_by_primary: Arc<Index<Service>>,
    /// Secondaries of one primary take the same lock, so that two never claim one port.
    attachments: Arc<[Mutex<()>; 16]>,
}

pub enum Change {
    Decided(Decision),
    /// A secondary's steps, which are decided again once its turn has come.
    Attach {
        primary: String,
    },
}

#[async_trait]
impl LoadBalancers for Balancers {
    type Change = Change;

    async fn plan_ensure(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        let plan = into_plan(self.decide(request.service).await?, request.service)?;
        Ok(match sharing::primary_of(request.service)? {
            Some(primary) => plan.map(|_| Change::Attach { primary }),
            None => plan.map(Change::Decided),
        })
    }

    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        self.synced().await?;
        let service = request.service;
        let mut own = self.holder(Arc::new(service.clone()));
        if own.balancer.is_none() {
            // The finalizer goes next, so a cache that trails a lost answer must not decide.
            own.balancer =
                self.host.fetch(&self.host.balancers, &name_for(service, &self.settings)).await?;
        }
        let present = self.cluster.services().get(&service.key());
        if present.as_ref().is_some_and(|present| present.metadata.uid != service.metadata.uid) {
            // They name the Service that has replaced this one.
            own.secondaries.clear();
        }
        let lives_on = present.is_some_and(|present| {
            present.metadata.uid == service.metadata.uid
                && !present.metadata.is_terminating()
                && !present.is_load_balancer()
        });
        Ok(into_plan(plan::delete(&own, lives_on)?, service)?.map(Change::Decided))
    }

    async fn apply(&self, service: &mut ServiceHandle, change: Change) -> Result<Outcome> {
        match change {
            Change::Decided(decision) => self.carry_out(service, decision).await,
            Change::Attach { primary } => {
                let stripe = crc32fast::hash(primary.as_bytes()) as usize % self.attachments.len();
                let _turn = self.attachments[stripe].lock().await;
                let decision = self.decide(service.service()).await?;
                self.carry_out(service, decision).await
            }
        }
    }

    async fn orphans(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        let wanted: HashSet<_> =
            services.iter().map(|service| name_for(service, &self.settings)).collect();
        let describe = |balancer: Arc<Balancer>| {
            let service = service_of(&balancer).unwrap_or_default();
            let resource = format!(
                "load balancer {} ({}) of Service {service}",
                balancer.meta.key(),
                balancer.allocated_ip
            );
            if self.settings.has_own_cluster_name() {
                Orphan::certain(resource)
            } else {
                Orphan::uncertain(
                    resource,
                    "another cluster with no --cluster-name may share the namespace",
                )
            }
        };
        let ours = self.under_our_name().await?.into_iter();
        Ok(ours.filter(|balancer| !wanted.contains(&balancer.meta.name)).map(describe).collect())
    }

    fn uses_members(&self) -> bool {
        false
    }
}

impl Balancers {
    pub fn new(
        settings: &Arc<Settings>,
        host: &Host,
        cluster: &Cluster,
        mapping: &NetworkMapping,
    ) -> Self {
        Self {
            settings: settings.clone(),
            host: host.clone(),
            cluster: cluster.clone(),
            mapping: mapping.clone(),
            balancers_by_service: Arc::new(Index::new(&host.balancers, |balancer| {
                Vec::from_iter(service_of(balancer))
            })),
            secondaries_by_primary: Arc::new(Index::new(cluster.services(), sharing::primaries_of)),
            attachments: Arc::default(),
        }
    }

    /// For `check`: whether the load balancers can be read, and whether each has its address.
    pub async fn diagnose(self) -> Result<String> {
        let balancers = self.under_our_name().await?;
        let refused = balancers
            .iter()
            .find_map(|balancer| Some((service_of(balancer)?, balancer.refusal.as_ref()?)));
        match refused {
            Some((service, refusal)) => {
                Err(plan::explain_refusal(refusal).context(format!("Service {service}")))
            }
            None => Ok(format!(
                "{} for cluster {:?}, none refused an address",
                balancers.len(),
                self.settings.cluster_name
            )),
        }
    }

    async fn under_our_name(&self) -> Result<Vec<Arc<Balancer>>> {
        self.host.synced(&self.host.balancers).await?;
        let mut balancers = self.host.balancers.all();
        balancers.retain(|balancer| {
            bears_cluster_name(balancer, &self.settings) && !balancer.meta.is_terminating()
        });
        Ok(balancers)
    }

    async fn synced(&self) -> Result<()> {
        tokio::try_join!(self.host.synced(&self.host.balancers), self.cluster.services().synced())
            .map(drop)
    }

    fn holder(&self, service: Arc<Service>) -> Holder {
        Holder {
            balancer: self.host.cached(&self.host.balancers, &name_for(&service, &self.settings)),
            secondaries: self.secondaries_by_primary.find(&service.key()),
            service,
        }
    }

    async fn decide(&self, service: &Service) -> Result<Decision> {
        self.synced().await?;
        let interface = match network_of(service) {
            "" => None,
            network => self.mapping.interface(network).await?,
        };
        let primary =
            sharing::primary_of(service)?.and_then(|key| self.cluster.services().get(&key));
        let own_name = name_for(service, &self.settings);
        let mut predecessors = self.balancers_by_service.find(&service.key());
        // F17: two clusters with the default name look alike, so neither may remove the other's.
        predecessors.retain(|balancer| {
            self.settings.has_own_cluster_name()
                && bears_cluster_name(balancer, &self.settings)
                && balancer.meta.name != own_name
        });
        let own = self.holder(Arc::new(service.clone()));
        let observed = Observed {
            own,
            primary: primary.map(|primary| self.holder(primary)),
            predecessors,
            interface,
        };
        plan::ensure(&observed, &self.settings)
    }

    async fn carry_out(&self, service: &mut ServiceHandle, decision: Decision) -> Result<Outcome> {
        let store = &self.host.balancers;
        for step in &decision.steps {
            let (name, result) = match step {
                Step::EditService { annotations, labels } => {
                    service.edit(&borrowed(annotations), &borrowed(labels)).await?;
                    continue;
                }
                Step::Create { name, object, .. } => {
                    (name, store.create(self.host.namespace(), object).await.map(drop))
                }
                Step::Update { balancer, object, .. } => {
                    (&balancer.meta.name, store.replace(balancer, object).await.map(drop))
                }
                Step::Delete { balancer, .. } => {
                    (&balancer.meta.name, store.delete(balancer).await)
                }
            };
            if let Err(error) = result {
                if error.kind() == ErrorKind::Conflict {
                    // The cache trails Harvester; this brings it level for the next plan.
                    self.host.fetch(store, name).await?;
                }
                return Err(self.host.explain(error).context(step));
            }
        }
        decision.outcome
    }
}

fn into_plan(decision: Decision, service: &Service) -> Result<Plan<Decision>> {
    if decision.steps.is_empty() {
        return decision.outcome.map(Plan::settled);
    }
    let news = decision.steps.iter().filter(|step| !step.is_bookkeeping(service));
    let lines = Vec::from_iter(news.map(Step::to_string));
    Ok(Plan::change(decision, lines))
}

fn borrowed(edits: &[Edit]) -> Vec<(&str, Option<&str>)> {
    edits.iter().map(|(key, value)| (*key, value.as_deref())).collect()
}
