//! Reads what Cattle holds for a Service, and decides what comes next. It writes nothing.

use std::time::Duration;

use ccm_core::{
    Error, NewAddress, Notice, Outcome, Plan, Request, Result, Service, Step, ago, excerpt,
};
use tokio::time::Instant;

use super::balancers::Balancers;
use super::change::{Change, Work};
use super::desired::{self, Desired, Member, Port};
use super::plan::{self, Edits, steps};
use super::round::Round;
use super::sweep::Sweep;
use super::targets::{self, Target};
use super::waits::CHECK_IN;
use super::{members, names};
use crate::api::wire::{Balancer, External, Resource};

/// How old a shared listing may be for a Service that is new, or only checking in.
const CHECK_IN_LISTING_AGE: Duration = Duration::from_secs(30);

fn unprobed(service: &Service) -> Option<Notice> {
    let message = "externalTrafficPolicy is Local, but Rancher balancers do not probe healthCheckNodePort, \
        so connections sent to a node with no pod will fail; set --follow-endpoints";
    let is_local = service.spec.external_traffic_policy == "Local";
    is_local.then(|| Notice::warning("HealthCheckNodePortIgnored", message))
}

impl Balancers {
    pub(super) async fn observe(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        let mut round = Round::new(request);
        // Our own writes are in every listing that we are given, so a check-in need not list again.
        // Nor need a Service that has no traffic to lose: Cattle refuses a write that is outdated.
        if self.shared.waits.is_under_way(&round.name) || request.service.ingress().is_empty() {
            round.since = round.since.min(ago(CHECK_IN_LISTING_AGE));
        }
        let plan = self.plan(request, &round).await;
        let plan = plan.inspect_err(|_| self.shared.waits.end(&round.name))?;
        let unprobed = unprobed(request.service).filter(|_| !request.follows_endpoints);
        Ok(plan.map(|work| Change { round, work }).with_notices(unprobed))
    }

    pub(super) async fn observe_deletion(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        let round = Round::new(request);
        self.shared.waits.end(&round.name);
        let balancer = self.find(&round.name).await?;
        // An orphan's Service has no name. `cleanup` has just seen it, and its hosts may all be gone.
        if balancer.is_none() && !request.service.metadata.name.is_empty() {
            // The controller's own test of sight needs Nodes, and a cluster may have none left.
            let listing = self.hosts.since(round.since.min(ago(CHECK_IN_LISTING_AGE))).await?;
            self.hosts.require_any(&listing)?;
        }
        let (own_stack, externals) =
            tokio::try_join!(self.cattle.stack(names::STACK), self.externals(round.since))?;
        let stacks = balancer.iter().map(|balancer| balancer.stack_id.clone());
        let sweep = Sweep {
            balancer: round.name.clone(),
            cluster_id: round.cluster_id.clone(),
            stacks: stacks.chain(own_stack.map(|stack| stack.id)).collect(),
            named: request.service.metadata.uid.clone(),
            ..Sweep::default()
        };
        let balancer = balancer.filter(Resource::is_live).map(|balancer| balancer.links);
        let removal = balancer.as_ref().map(|_| steps::deletion(&round.name));
        let steps: Vec<Step> =
            removal.into_iter().chain(self.plan_sweep(&sweep, &externals).await?).collect();
        if steps.is_empty() {
            return Ok(Plan::settled(Outcome::Removed));
        }
        Ok(Plan::new(Change { round, work: Work::Delete { balancer, sweep } }, steps))
    }

    async fn plan(&self, request: &Request<'_>, round: &Round) -> Result<Plan<Work>> {
        let ports = match desired::ports(request.service) {
            Err(refusal) if request.service.ingress().is_empty() => return Err(refusal),
            ports => ports,
        };
        // The listings come first, so that waiting for them does not age the read of the balancer.
        let ((members, left_out), _) = tokio::try_join!(
            members::resolve(&self.hosts, request.members, round.since),
            self.externals(round.since)
        )?;
        let listed = if round.is_routine { self.take_listed(round).await? } else { None };
        let found = if listed.is_some() { listed } else { self.find(&round.name).await? };
        let plan = match found {
            None => self.plan_creation(round, Desired::new(ports?, members)).await?,
            Some(balancer) => self.plan_existing(round, ports, members, balancer).await?,
        };
        Ok(plan.with_notices(left_out))
    }

    async fn plan_creation(&self, round: &Round, desired: Desired) -> Result<Plan<Work>> {
        self.shared.waits.begin(&round.name, &desired);
        let (image, stack, externals) = tokio::try_join!(
            Self::image(&self.cattle),
            self.cattle.stack(names::STACK),
            self.externals(round.since)
        )?;
        if let Some(stack) = stack.as_ref().filter(|stack| !stack.is_live()) {
            return Ok(
                self.wait(round, excerpt(&format!("stack {} is {}", stack.name, stack.state)))
            );
        }
        let (stack, ports) = (stack.map(|stack| stack.id), desired.published_ports());
        let targets = self.assign(round, &desired, &externals, stack.as_deref());
        let mut steps = steps::creation(&round.name, stack.is_some(), &image, &ports);
        steps.extend(steps::update(&round.name, &targets, &Edits::new(&desired, &targets, None)));
        // Cattle chooses the host, so an earlier balancer's address cannot be asked for.
        let plan = Plan::new(Work::Create { stack, image, ports }, steps);
        Ok(plan.with_new_address(NewAddress::Missing))
    }

    /// A refused Service keeps the ports that it is served on, and goes on following the Nodes.
    async fn plan_existing(
        &self,
        round: &Round,
        ports: Result<Vec<Port>>,
        members: Vec<Member>,
        balancer: Balancer,
    ) -> Result<Plan<Work>> {
        let hosts = self.hosts.since(round.since).await?;
        let ports = ports.and_then(|ports| {
            let hosts = hosts.all().map(|host| &host.row);
            desired::check_free(&ports, &balancer, hosts).map(|()| ports)
        });
        drop(hosts);
        let (desired, refusal): (_, Option<Error>) = match ports {
            Ok(ports) => (Desired::new(ports, members), None),
            Err(refusal) => (Desired::as_served(&balancer, members), Some(refusal)),
        };
        let serving_at = plan::serving_at(&balancer);
        let mut plan = self.plan_update(round, desired, balancer).await?;
        if refusal.is_some() || !matches!(plan.outcome(), Some(Outcome::Ready(_))) {
            plan = plan.serving_at(serving_at);
        }
        Ok(refusal.into_iter().fold(plan, Plan::refusing))
    }

    async fn plan_update(
        &self,
        round: &Round,
        desired: Desired,
        balancer: Balancer,
    ) -> Result<Plan<Work>> {
        let (name, waits) = (&round.name, &self.shared.waits);
        waits.begin(name, &desired);
        let takes_updates = targets::accepts_updates(&balancer);
        if !takes_updates && !plan::is_running(&balancer) {
            return Ok(self.wait(round, plan::describe_state(&balancer)));
        }
        let (stack, start) = (Some(balancer.stack_id.as_str()), Instant::now());
        let mut externals = &self.externals(round.since).await?;
        let mut targets = self.assign(round, &desired, externals, stack);
        let newer;
        if !targets.iter().all(|target| target.is_serving() || target.repair().is_some()) {
            newer = self.externals(start).await?;
            (externals, targets) = (&newer, self.assign(round, &desired, &newer, stack));
        }

        let edits = Edits::new(&desired, &targets, Some(&balancer)).marking(round, &balancer);
        let needs_repair = targets.iter().any(|target| target.repair().is_some());
        if edits.is_empty() && !needs_repair && plan::is_serving(&desired, &targets, &balancer) {
            waits.end(name);
            let ingress = plan::addresses(&balancer);
            let sweep = Sweep {
                balancer: name.clone(),
                cluster_id: round.cluster_id.clone(),
                stacks: vec![balancer.stack_id.clone()],
                keep: targets.iter().filter_map(Target::id).map(str::to_owned).collect(),
                ..Sweep::default()
            };
            return Ok(match self.plan_sweep(&sweep, externals).await? {
                None => Plan::settled(Outcome::Ready(ingress)),
                step => Plan::new(Work::Tidy { sweep, ingress }, step),
            });
        }
        let edits = edits.ignoring_fading_links(waits.links_were_sent(name));
        let can_edit = takes_updates && !edits.is_empty() && plan::can_route(&targets, &balancer);
        if !can_edit && !needs_repair {
            return Ok(self.wait(round, plan::waiting_for(&targets, &balancer)));
        }
        let steps = steps::update(name, &targets, &edits);
        Ok(Plan::new(Work::Update { desired, balancer: Box::new(balancer) }, steps))
    }

    fn wait(&self, Round { name, .. }: &Round, why: String) -> Plan<Work> {
        let waits = &self.shared.waits;
        match waits.check(name, self.timeout, &why) {
            // As part of an apply, the wait keeps newer members from overtaking the work in hand.
            Ok(_) if waits.has_written(name) => Plan::new(Work::Wait(why), []),
            Ok(_) => Plan::settled(Outcome::pending(CHECK_IN, why)),
            Err(overdue) => Plan::settled(Outcome::pending(CHECK_IN, why)).refusing(overdue),
        }
    }

    async fn plan_sweep(&self, sweep: &Sweep, externals: &[External]) -> Result<Option<Step>> {
        Ok(steps::sweep(&self.unused(sweep, externals).await?))
    }
}
