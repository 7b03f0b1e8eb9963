//! From a goal to a plan. The controller, the commands and the test harness all plan here.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::defaults::Defaults;
use super::lint::Lint;
use super::members::{Aliases, Members, Placement, Policy};
use super::names::Names;
use super::{outage, status};
use crate::cloud::READ_LAG;
use crate::cloud::address::claim::Order;
use crate::cloud::load_balancers::AnyLoadBalancers;
use crate::cloud::visibility::HIDDEN_REASON;
use crate::executor::Action;
use crate::object::label_value;
use crate::plan::{Sequence, step};
use crate::{
    AddressClaim, Assignment, Cloud, Cluster, Desired, Effect, Error, Flags, Goal, Ingress, IpMode,
    Node, NodeAddress, Orphan, Outcome, Plan, Read, Request, Result, Service,
};

/// How many other load balancers are looked for, on a cloud that has no machines to look for.
const MOST_OTHERS: usize = 5;

#[derive(Clone)]
pub(crate) struct Planner<'a> {
    pub cloud: &'a Cloud,
    pub load_balancers: &'a dyn AnyLoadBalancers,
    pub cluster: &'a Cluster,
    pub flags: &'a Flags,
    pub names: &'a Names,
    /// What is to be done with an orphan.
    pub order: Order,
    /// Whether a plan names the members that the cloud has, which only a report needs.
    pub lists_members: bool,
    /// What an earlier plan has found: see [`AddressClaim::found_it_kept`].
    pub found_it_kept: bool,
    /// How long a read may fail to show a write.
    pub read_lag: Duration,
    /// How long a served address must stay missing before its Service gets another.
    pub address_change_delay: Duration,
}

impl<'a> Planner<'a> {
    pub fn new(
        cloud: &'a Cloud,
        cluster: &'a Cluster,
        flags: &'a Flags,
        names: &'a Names,
    ) -> Result<Self> {
        let load_balancers = cloud.load_balancers.as_deref();
        let load_balancers =
            load_balancers.ok_or_else(|| Error::invalid("the cloud has no load balancers"))?;
        Ok(Self {
            cloud,
            load_balancers,
            cluster,
            flags,
            names,
            order: Order::Delete,
            lists_members: false,
            found_it_kept: false,
            read_lag: if load_balancers.traits().reads_may_lag { READ_LAG } else { Duration::ZERO },
            address_change_delay: flags.duration("address-change-delay"),
        })
    }

    pub fn defaults(&self) -> Defaults<'a> {
        Defaults { flags: self.flags, profile: &self.cloud.profile }
    }

    pub fn policy(&self, service: &Service) -> Policy {
        Policy::of(&self.defaults().apply(service), self.flags, self.load_balancers.traits())
    }

    /// The Service's members, from the cluster's Nodes, endpoints and pods as they are now.
    pub async fn members(&self, service: &Service) -> Result<Members> {
        let (policy, Cluster { endpoints, pods, .. }) = (self.policy(service), self.cluster);
        let mut placement = Placement::default();
        if policy.needs_endpoints() {
            placement.endpoints = endpoints.nodes_of(service).await?;
            placement.is_forbidden = endpoints.is_forbidden();
        }
        // If the pods cannot be listed, only those that list the gate have to wait.
        if policy.needs_pods()
            && self.flags.boolean("readiness-gate")
            && pods.store.synced().await.is_ok()
        {
            placement.gated = pods.nodes_of(service);
        }
        let mut members = self.members_among(service, || self.cluster.nodes().all(), &placement);
        let traits = self.load_balancers.traits();
        if traits.uses_members {
            members.outage =
                outage::of_members(&members.nodes, &members.left_out, traits.is_foreign);
        }
        Ok(members)
    }

    pub fn members_among(
        &self,
        service: &Service,
        nodes: impl FnOnce() -> Vec<Arc<Node>>,
        pods: &Placement,
    ) -> Members {
        let usable = |nodes| self.load_balancers.members(service, nodes);
        self.policy(service).choose(service, nodes, usable, pods)
    }

    /// Reads all that the core understands of a Service. What cannot be read becomes a refusal.
    pub fn desired(&self, mut service: Arc<Service>, members: Members) -> Desired {
        if let Cow::Owned(with_defaults) = self.defaults().apply(&service) {
            service = Arc::new(with_defaults);
        }
        let lint = Lint::of(&service, &self.cloud.profile);
        Desired {
            service,
            members: members.nodes,
            spares: members.spares,
            follows_endpoints: members.follows_endpoints,
            source_ranges: lint.source_ranges,
            unread_restriction: lint.unread_restriction,
            refusals: [lint.refusals, members.refusals].concat(),
            objection: lint.objection,
            outage: members.outage,
            notices: [lint.warnings, members.notices].concat(),
        }
    }

    /// Observes and plans, and takes out of the plan what a refusal holds back. It writes nothing.
    pub async fn plan(
        &self,
        goal: Goal<'_>,
        since: Instant,
        read: Read,
    ) -> Result<(Plan<Action>, Assignment)> {
        let (cluster_id, marks_existing) =
            (&self.cluster.read_id().await?, self.flags.boolean("mark-existing"));
        let cluster_name = &label_value(self.flags.text("cluster-name"), '-');
        let claim = self.names.claim(goal, &self.order, cluster_id, cluster_name);
        let address = &AddressClaim { found_it_kept: self.found_it_kept, ..claim };
        let is_in_order =
            |(plan, _): &(Plan<_>, _)| !plan.has_writes() && plan.diagnosis().is_none();
        // A routine read serves only to show that a live Service needs nothing. Where reads cannot
        // lag, it is no cheaper than the normal read that would have to confirm it.
        let is_worthwhile = goal.desired().is_some() && !self.read_lag.is_zero();
        let read = if read == Read::Routine && !is_worthwhile { Read::Normal } else { read };
        let request = Request {
            goal,
            read,
            since,
            cluster_id,
            cluster_name,
            marks_existing,
            address,
            lists_members: self.lists_members,
        };
        let mut planned = self.load_balancers.plan(&request).await;
        if read == Read::Routine && !planned.as_ref().is_ok_and(is_in_order) {
            planned = self.load_balancers.plan(&Request { read: Read::Normal, ..request }).await;
        }
        // A provider that is given no member does not know why, so the core's words replace its own.
        let outage = goal.desired().and_then(|desired| desired.outage.as_ref());
        let explain = |error: Error| match outage.filter(|it| error.has_reason(&it.reason)) {
            Some(outage) => {
                Error::transient(&outage.message).with_reason(error.reason.unwrap_or_default())
            }
            None => error,
        };
        let (mut plan, assignment) = planned.map_err(explain)?;
        plan.locks.extend(assignment.names.iter().cloned().chain(address.key()));
        plan.notices.extend(assignment.notices.iter().cloned());
        if let Goal::Serve(desired) = goal {
            let carries_traffic = self.load_balancers.traits().uses_members;
            plan = hold_back_refused(plan, desired, &assignment, carries_traffic);
        }
        let ready = if let Outcome::Ready(ingress) = &mut plan.outcome {
            &mut ingress[..]
        } else {
            &mut []
        };
        for ingress in ready.iter_mut().chain(&mut plan.serving_at).filter(|it| self.is_on_node(it))
        {
            ingress.ip_mode = Some(IpMode::Proxy);
        }
        Ok((plan, assignment))
    }

    /// Whether the load balancer listens on a Node's own address, which must then not be a VIP.
    /// That Node's kube-proxy would take the traffic to a VIP first, and under `Local` drop it all
    /// unless the Node has a pod.
    pub fn is_on_node(&self, ingress: &Ingress) -> bool {
        let is_same = |it: &NodeAddress| Some(&it.address) == ingress.ip.as_ref();
        self.load_balancers.traits().uses_members
            && self.cluster.nodes().all().iter().any(|it| it.status.addresses.iter().any(is_same))
    }

    /// Whether the cloud shows a load balancer none of whose members is a Node. It writes nothing.
    pub async fn lacks_members(&self, desired: &Desired, since: Instant) -> Result<bool> {
        let planner = Self { lists_members: true, ..self.clone() };
        let (plan, _) = planner.plan(Goal::Serve(desired), since, Read::Normal).await?;
        let nodes = Aliases::of(&self.cluster.nodes().all());
        Ok(plan.members.is_some_and(|members| members.iter().all(|it| !nodes.resolve(it).1)))
    }

    /// Fails unless an absence in the cloud can be believed. If the provider has no machines, the
    /// cloud must show another Service's load balancer before `service` loses an address.
    pub async fn before_loss(&self, service: Option<&Service>, since: Instant) -> Result<()> {
        let has_address = |it: &Service| !it.ingress().is_empty();
        let Some(service) = service.filter(|it| has_address(it) && self.cloud.instances.is_none())
        else {
            return self.cloud.before_loss(self.cluster, service, since).await;
        };
        let mut others = self.cluster.services().all();
        others.retain(|it| has_address(it) && self.cluster.classes.covers(it));
        others.retain(|it| !it.metadata.is_terminating() && it.key() != service.key());
        others.sort_by_key(|it| !status::is_ready(it));
        for other in others.iter().take(MOST_OTHERS) {
            if self.plan(Goal::Delete(other), since, Read::Normal).await?.0.has_steps() {
                return Ok(());
            }
        }
        let error = Error::transient("the cloud shows none of our load balancers, so no address is given up")
            .remedy("check the credentials' project or, if all were deleted, create any LoadBalancer Service");
        if others.is_empty() { Ok(()) } else { Err(error.with_reason(HIDDEN_REASON)) }
    }

    /// This cluster's orphans, those whose owner is unknown, its kept addresses, and its addresses
    /// that share a name.
    pub async fn orphans(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        let (id, mut orphans) =
            (self.cluster.read_id().await?, self.load_balancers.inventory(services).await?);
        orphans.retain(|orphan| orphan.cluster_id.as_ref().is_none_or(|mark| *mark == id));
        Orphan::tell_namesakes_apart(&mut orphans);
        orphans.retain(|it| {
            it.is_kept() || !it.namesakes.is_empty() || self.names.user(it, services).is_none()
        });
        Ok(orphans)
    }
}

/// Nothing is created for a Service that is refused, and nothing opens on a restriction that could
/// not be read. All else runs, so a load balancer that exists keeps following the Nodes.
fn hold_back_refused<O>(
    plan: Plan<O>,
    desired: &Desired,
    assignment: &Assignment,
    carries_traffic: bool,
) -> Plan<O> {
    let opens = plan.has(Effect::lets_traffic_in);
    let objection = desired.objection.clone().filter(|_| !assignment.is_served);
    let unread = desired.unread_restriction.clone().filter(|_| opens);
    let mut plan = plan
        .refusing(assignment.refusals.iter().chain(&desired.refusals).cloned())
        .refusing(objection.into_iter().chain(unread.clone()))
        .with_outages(desired.outage.clone())
        .with_notices(desired.notices.iter().cloned());
    if opens && !assignment.is_served && !plan.refusals.is_empty() {
        // An address in the status was copied or is gone, unless the Service may return to it. Where
        // the cloud carries no traffic, the provider takes it away from the program that does.
        let may_return = assignment.chosen.is_some() && !assignment.is_status_foreign;
        let is_stale = carries_traffic && !may_return && !desired.service.ingress().is_empty();
        plan.phases.clear();
        plan.outcome = if is_stale { Outcome::Removed } else { Outcome::Ready(Vec::new()) };
    } else if unread.is_some() {
        if plan.has(Effect::gives_address) {
            plan.outcome = Outcome::Ready(plan.serving_at.clone());
        }
        let opens = |it: &mut Sequence<O>| it.iter().any(|it| it.effect.lets_traffic_in());
        let held = plan.phases.iter_mut().flat_map(|phase| phase.extract_if(.., opens));
        let steps = Vec::from_iter(held.flatten().filter_map(|write| write.step));
        plan.refusals.push(Error::invalid(format!("held back: {}", step::describe(&steps))));
    }
    let moves = plan.phases.iter_mut().flatten().flatten().filter(|it| it.effect.gives_address());
    for step in moves.filter_map(|write| write.step.as_mut()) {
        step.is_disruptive |= !desired.service.ingress().is_empty();
    }
    plan
}
