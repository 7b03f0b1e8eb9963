//! A Service's load balancer: an HAProxy service in Cattle, with one port rule per port and node.
//!
//! Rules point at external services, one per node, which all balancers share. This file observes and
//! decides; [`plan`] and [`targets`] are the pure part, and [`apply`] and [`sweep`] write.

mod apply;
mod desired;
mod members;
mod names;
mod plan;
mod sweep;
mod targets;
mod usage;
mod waits;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use ccm_core::{
    Cluster, Error, ErrorKind, Ingress, LoadBalancers, Locked, Notice, Orphan, Outcome, Plan,
    Request, Result, Service, ServiceHandle, Snapshot, ago, first_few,
};
use tokio::sync::RwLock;
use tokio::time::Instant;

use self::desired::Desired;
use self::plan::Edits;
use self::sweep::Sweep;
use self::targets::Target;
use self::usage::Usage;
use self::waits::Waits;
use crate::api::Cattle;
use crate::api::wire::{Balancer, External, Links, Resource};
use crate::instances::hosts::Hosts;

const IMAGE_SETTING: &str = "lb.instance.image";

const CHECK_IN: Duration = Duration::from_millis(200);
/// How old a shared listing may be for a Service that is new, or only checking in.
const CHECK_IN_LISTING_AGE: Duration = Duration::from_secs(30);

pub struct Balancers {
    pub cattle: Arc<Cattle>,
    pub hosts: Arc<Hosts>,
    pub shared: Arc<Shared>,
    pub cluster: Cluster,
    pub timeout: Duration,
}

/// What Services have in common. It outlives a reload, during which two clients are at work.
#[derive(Default)]
pub struct Shared {
    externals: Snapshot<Vec<External>>,
    /// Held while the stack or external services are written, so that each is made once.
    creating: tokio::sync::Mutex<()>,
    /// Written to delete external services, and read to start using them.
    deleting: RwLock<()>,
    usage: Mutex<Usage>,
    /// When `usage` last covered the whole project.
    survey: Snapshot<()>,
    waits: Waits,
}

pub struct Change {
    /// A listing begun at or after this is as good as the one that the plan used.
    since: Instant,
    work: Work,
}

enum Work {
    Create {
        stack: Option<String>,
        image: String,
        ports: Vec<String>,
    },
    Update {
        desired: Desired,
        balancer: Box<Balancer>,
    },
    /// The balancer serves at `ingress`, and has left external services behind.
    Tidy {
        sweep: Sweep,
        ingress: Vec<Ingress>,
    },
    Delete {
        balancer: Option<Links>,
        sweep: Sweep,
    },
}

#[async_trait]
impl LoadBalancers for Balancers {
    type Change = Change;

    async fn plan_ensure(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        let name = names::balancer(request.service);
        // Our own writes are in every listing that we are given, so a check-in need not list again.
        // Nor need a Service that has no traffic to lose: Cattle refuses a write that is outdated.
        let is_setting_up =
            self.shared.waits.is_under_way(&name) || request.service.ingress().is_empty();
        let since = if is_setting_up {
            request.since.min(ago(CHECK_IN_LISTING_AGE))
        } else {
            request.since
        };
        let plan =
            self.plan(&name, request, since).await.inspect_err(|_| self.shared.waits.end(&name))?;
        let is_local = request.service.spec.external_traffic_policy == "Local";
        let unprobed = is_local.then(|| {
            let message = "externalTrafficPolicy is Local, but Rancher balancers do not probe healthCheckNodePort, \
                so connections sent to a node with no pod will fail";
            Notice::warning("HealthCheckNodePortIgnored", message)
        });
        Ok(plan.map(|work| Change { since, work }).with_notices(unprobed))
    }

    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<Change>> {
        let (name, since) = (names::balancer(request.service), request.since);
        self.shared.waits.end(&name);
        let mut balancer = self.find(&name).await?;
        if balancer.is_none() {
            // Absence lets the Service go for good. So make sure that the key sees the project, and look
            // once more, for a balancer whose creation was still under way.
            self.hosts
                .require_any(&*self.hosts.since(since.min(ago(CHECK_IN_LISTING_AGE))).await?)?;
            balancer = self.find(&name).await?;
        }
        let (own_stack, externals) =
            tokio::try_join!(self.cattle.stack(names::STACK), self.externals(since))?;
        let sweep = Sweep {
            stack: balancer.as_ref().map(|balancer| balancer.stack_id.clone()),
            own_stack: own_stack.map(|stack| stack.id),
            balancer: name.clone(),
            ..Sweep::default()
        };
        let balancer = balancer.filter(Resource::is_live).map(|balancer| balancer.links);
        let removal = balancer.as_ref().map(|_| format!("delete balancer {name}"));
        let steps: Vec<String> =
            removal.into_iter().chain(self.describe_sweep(&sweep, &externals).await?).collect();
        if steps.is_empty() {
            return Ok(Plan::settled(Outcome::Removed));
        }
        Ok(Plan::change(Change { since, work: Work::Delete { balancer, sweep } }, steps))
    }

    async fn apply(
        &self,
        service: &mut ServiceHandle,
        Change { since, work }: Change,
    ) -> Result<Outcome> {
        let name = names::balancer(service.service());
        let waiting = match work {
            Work::Create { stack, image, ports } => self.create(&name, stack, &image, &ports).await,
            Work::Update { desired, balancer } => {
                self.update(&name, &desired, *balancer, since).await
            }
            Work::Tidy { sweep, ingress } => {
                return self.tidy(service.service(), &sweep, ingress, since).await;
            }
            Work::Delete { balancer, sweep } => {
                if let Some(balancer) = balancer {
                    self.cattle.delete(&balancer).await?;
                    self.shared.usage.locked().record_removal(&name);
                }
                return self.sweep(&sweep, since).await.map(|()| Outcome::Removed);
            }
        };
        let why = match waiting {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                self.shared.externals.invalidate();
                error.to_string()
            }
            waiting => waiting.inspect_err(|_| self.shared.waits.end(&name))?,
        };
        self.shared.waits.check(&name, self.timeout, &why).map(|()| Outcome::pending(CHECK_IN, why))
    }

    async fn orphans(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        const DOUBT: &str = "nothing in Cattle says which cluster made it";
        let now = Instant::now();
        let (own_stack, externals) =
            tokio::try_join!(self.cattle.stack(names::STACK), self.externals(now))?;
        self.survey(now, &externals).await?;
        let sweep = Sweep { own_stack: own_stack.map(|stack| stack.id), ..Sweep::default() };
        let unused = self.unused(&sweep, &externals).await?;
        let wanted: HashSet<String> =
            services.iter().map(|service| names::balancer(service)).collect();
        let usage = self.shared.usage.locked();
        let abandoned =
            usage.names().filter(|name| names::is_balancer(name) && !wanted.contains(*name));
        let mut resources: Vec<String> = abandoned.map(|name| format!("balancer {name}")).collect();
        resources.sort();
        resources.extend(
            unused
                .iter()
                .map(|external| format!("external service {} ({})", external.name, external.id)),
        );
        Ok(resources.into_iter().map(|resource| Orphan::uncertain(resource, DOUBT)).collect())
    }
}

impl Balancers {
    /// The image of new balancers, which is the server's choice.
    pub async fn image(cattle: &Cattle) -> Result<String> {
        cattle.setting(IMAGE_SETTING).await?.ok_or_else(|| {
            Error::invalid(format!("Cattle's setting {IMAGE_SETTING} is missing or empty, so no balancer can be created"))
                .remedy("set it under Admin, Settings, Advanced Settings")
        })
    }

    async fn externals(&self, since: Instant) -> Result<Arc<Vec<External>>> {
        self.shared.externals.since(since, self.cattle.externals()).await
    }

    /// The live balancer of this name or, failing that, one that is being removed.
    async fn find(&self, name: &str) -> Result<Option<Balancer>> {
        let start = Instant::now();
        let (mut live, mut leaving): (Vec<_>, Vec<_>) =
            self.cattle.balancers_named(name).await?.into_iter().partition(Resource::is_live);
        if live.len() > 1 {
            let ids: Vec<String> = live.into_iter().map(|balancer| balancer.id).collect();
            let message = format!("several balancers are named {name}: {}", first_few(&ids));
            return Err(Error::invalid(message).remedy("remove or rename all but one"));
        }
        let balancer = live.pop().or(leaving.pop());
        let mut usage = self.shared.usage.locked();
        match &balancer {
            None => usage.record_absence(name),
            Some(balancer) => {
                usage.record(balancer, start);
                usage.adopt(balancer);
            }
        }
        Ok(balancer)
    }

    async fn plan(&self, name: &str, request: &Request<'_>, since: Instant) -> Result<Plan<Work>> {
        let ports = desired::ports(request.service)?;
        // The listings come first, so that waiting for them does not age the read of the balancer.
        let ((members, left_out), _) = tokio::try_join!(
            members::resolve(&self.hosts, request.members, since),
            self.externals(since)
        )?;
        let desired = Desired { ports, members };
        self.shared.waits.begin(name, &desired);
        let plan = match self.find(name).await? {
            None => self.plan_creation(name, desired, since).await?,
            Some(balancer) => self.plan_update(name, desired, balancer, since).await?,
        };
        Ok(plan.with_notices(left_out))
    }

    async fn plan_creation(
        &self,
        name: &str,
        desired: Desired,
        since: Instant,
    ) -> Result<Plan<Work>> {
        let (image, stack, externals) = tokio::try_join!(
            Self::image(&self.cattle),
            self.cattle.stack(names::STACK),
            self.externals(since)
        )?;
        if let Some(stack) = stack.as_ref().filter(|stack| !stack.is_live()) {
            return Ok(self.wait(name, format!("stack {} is {}", stack.name, stack.state)));
        }
        let (stack, ports) = (stack.map(|stack| stack.id), desired.published_ports());
        let targets = targets::assign(&desired.members, &externals, stack.as_deref());
        let mut steps =
            Vec::from_iter(stack.is_none().then(|| format!("create stack {}", names::STACK)));
        steps.push(format!("create balancer {name} from {image}, publishing {}", ports.join(", ")));
        steps.extend(plan::describe(name, &targets, &Edits::new(&desired, &targets, None)));
        Ok(Plan::change(Work::Create { stack, image, ports }, steps))
    }

    async fn plan_update(
        &self,
        name: &str,
        desired: Desired,
        balancer: Balancer,
        since: Instant,
    ) -> Result<Plan<Work>> {
        if !targets::accepts_updates(&balancer) {
            return Ok(self.wait(name, plan::describe_state(&balancer)));
        }
        let (stack, start) = (Some(balancer.stack_id.as_str()), Instant::now());
        let mut externals = &self.externals(since).await?;
        let mut targets = targets::assign(&desired.members, externals, stack);
        let newer;
        if !targets.iter().all(|target| target.is_serving() || target.repair().is_some()) {
            newer = self.externals(start).await?;
            (externals, targets) = (&newer, targets::assign(&desired.members, &newer, stack));
        }

        let edits = Edits::new(&desired, &targets, Some(&balancer));
        if let Some(addresses) =
            plan::addresses(&desired, &targets, &balancer).filter(|_| edits.is_empty())
        {
            self.shared.waits.end(name);
            let ingress = addresses.into_iter().map(Ingress::ip).collect();
            let sweep = Sweep {
                balancer: name.to_owned(),
                stack: Some(balancer.stack_id.clone()),
                own_stack: None,
                keep: targets.iter().filter_map(Target::id).map(str::to_owned).collect(),
            };
            return Ok(match self.describe_sweep(&sweep, externals).await? {
                None => Plan::settled(Outcome::Ready(ingress)),
                step => Plan::change(Work::Tidy { sweep, ingress }, step),
            });
        }
        let edits = edits.ignoring_fading_links(self.shared.waits.links_were_sent(name));
        let can_edit = !edits.is_empty() && plan::can_route(&targets, &balancer);
        if !can_edit && targets.iter().all(|target| target.repair().is_none()) {
            return Ok(self.wait(name, plan::waiting_for(&targets, &balancer)));
        }
        let steps = plan::describe(name, &targets, &edits);
        Ok(Plan::change(Work::Update { desired, balancer: Box::new(balancer) }, steps))
    }

    fn wait(&self, name: &str, why: String) -> Plan<Work> {
        let overdue = self.shared.waits.check(name, self.timeout, &why).err();
        overdue.into_iter().fold(Plan::settled(Outcome::pending(CHECK_IN, why)), Plan::refusing)
    }

    async fn describe_sweep(
        &self,
        sweep: &Sweep,
        externals: &[External],
    ) -> Result<Option<String>> {
        let names: Vec<String> =
            self.unused(sweep, externals).await?.iter().map(|found| found.name.clone()).collect();
        Ok(plan::on_externals("delete unused", &names))
    }

    /// A failure to tidy up must not keep a new address out of the status, so it is tried again afterwards.
    async fn tidy(
        &self,
        service: &Service,
        sweep: &Sweep,
        ingress: Vec<Ingress>,
        since: Instant,
    ) -> Result<Outcome> {
        if let Err(error) = self.sweep(sweep, since).await {
            if service.ingress().iter().map(|known| &known.ip).eq(ingress.iter().map(|new| &new.ip))
            {
                return Err(error);
            }
            self.cluster.wake_service(&service.key());
        }
        Ok(Outcome::Ready(ingress))
    }
}
