//! A cloud in memory. Each call has a name, such as `apply web`, by which a test fails or holds it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::*;

pub const KEEP_ALIAS: &str = "scripted/keep-ip";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Balancer {
    pub service: String,
    pub address: String,
    pub ports: Vec<u16>,
    /// `name=address`
    pub members: Vec<String>,
}

type Marks = BTreeMap<String, AddressMark>;

#[derive(Default)]
pub struct World {
    pub machines: BTreeMap<String, Instance>,
    /// Machines that only a direct read shows.
    pub unlisted: HashSet<String>,
    /// By the Service's UID.
    pub balancers: BTreeMap<String, Balancer>,
    /// The marks of the named addresses, by address.
    pub marks: Marks,
    /// What reads show in place of the load balancers and the marks.
    pub stale: Option<(BTreeMap<String, Balancer>, Marks)>,
    /// The time of each read of a load balancer, and whether it found one.
    pub reads: Vec<(Instant, bool)>,
    /// The time at which each load balancer was created.
    pub creations: Vec<Instant>,
    /// How long the job of each write runs.
    pub job_time: Duration,
    /// Whether every write is postponed.
    pub is_busy: bool,
    /// Whether a plan for a load balancer that is in order has a write with no step.
    pub keeps_books: bool,
    /// Whether a write that sets the ports loses the members, and the other way round.
    pub alternates: bool,
    /// How often the members were chosen.
    pub member_choices: usize,
    pub routes: Vec<Route>,
    pub calls: Vec<String>,
    pub failures: HashMap<String, Error>,
    pub held: HashSet<String>,
    /// Services whose load balancer is still being provisioned.
    pub pending: HashSet<String>,
    /// Services whose load balancer takes one new member in each write of a plan.
    pub stepwise: HashSet<String>,
    /// Services whose load balancer accepts its ports and does not keep them.
    pub forgetful: HashSet<String>,
    /// What the cloud shows of every load balancer.
    pub outage: Option<Diagnosis>,
    pub announcer: Option<String>,
    /// When the credentials expire that the next `connect` reads.
    pub expiry: Option<k8s_openapi::jiff::Timestamp>,
    /// For new load balancers, in place of the usual one.
    pub next_address: Option<&'static str>,
    /// Whether every call but `connect` fails.
    pub is_down: bool,
    /// Whether the provider vouches for its reads, so that no plan is repeated on a timer.
    pub is_consistent: bool,
    /// Whether the load balancers test their members' node ports.
    pub checks_node_ports: bool,
    pub revoked: HashSet<String>,
    /// Whether two writes for one Service were ever in progress together.
    pub has_overlapped: bool,
    applying: HashSet<String>,
    /// Those of the replica that connected last.
    pub handles: Option<(Cluster, Metrics)>,
}

impl World {
    pub fn add_machine(&mut self, name: &str, address: &str) {
        let mut machine = Instance::new(format!("scripted://{name}"), name);
        (machine.addresses, machine.zone) = (vec![NodeAddress::internal(address)], "north".into());
        self.machines.insert(name.into(), machine);
    }

    pub fn machine(&mut self, name: &str) -> &mut Instance {
        self.machines.get_mut(name).unwrap()
    }

    pub fn balancer(&self, service: &str) -> Option<&Balancer> {
        self.balancers.values().find(|balancer| balancer.service == service)
    }

    pub fn has_members(&self, service: &str, members: &[&str]) -> bool {
        self.balancer(service).is_some_and(|balancer| balancer.members == members)
    }

    pub fn count(&self, call: &str) -> usize {
        self.calls.iter().filter(|made| made.starts_with(call)).count()
    }

    pub fn fail(&mut self, call: &str, error: Error) {
        self.failures.insert(call.into(), error);
    }

    /// From now on, reads show what the cloud holds at this moment.
    pub fn freeze_reads(&mut self) {
        self.stale = Some((self.balancers.clone(), self.marks.clone()));
    }

    pub fn cluster(&self) -> &Cluster {
        &self.handles.as_ref().unwrap().0
    }

    pub fn has_metric(&self, line: &str) -> bool {
        self.handles
            .as_ref()
            .is_some_and(|(_, metrics)| metrics.render().lines().any(|rendered| rendered == line))
    }
}

/// The world, and the key that it is reached with.
#[derive(Clone)]
pub struct Scripted(Arc<Mutex<World>>, String);

impl Scripted {
    pub fn new(world: &Arc<Mutex<World>>) -> Self {
        Self(world.clone(), String::new())
    }

    fn sees_anything(&self) -> bool {
        self.1 != "empty-account"
    }

    async fn call(&self, name: String) -> Result<()> {
        self.0.locked().calls.push(name.clone());
        while self.0.locked().held.contains(&name) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let world = self.0.locked();
        if world.revoked.contains(&self.1) {
            return Err(Error::from_status(401, "the key is not known"));
        }
        if world.is_down && name != "connect" {
            return Err(Error::from_status(503, "the cloud is down"));
        }
        world.failures.get(&name).cloned().map_or(Ok(()), Err)
    }

    fn outcome(&self, service: &Service, address: &str) -> Outcome {
        let has = |annotation| service.metadata.annotation(annotation).is_some();
        match Ingress::ip(address) {
            _ if self.0.locked().pending.contains(&service.metadata.name) => {
                Outcome::pending(Duration::from_millis(50), "the cloud is building it")
            }
            _ if has("delegate") => Outcome::Delegated { to: "kube-vip" },
            ingress if has("proxy") => Outcome::Ready(vec![ingress.with_ip_mode(IpMode::Proxy)]),
            ingress => Outcome::Ready(vec![ingress]),
        }
    }

    /// Each new named address has a number of its own.
    fn new_address(&self, is_named: bool) -> String {
        let world = self.0.locked();
        match is_named {
            true => format!("203.0.113.{}", 100 + world.creations.len()),
            false => world.next_address.unwrap_or("203.0.113.9").to_owned(),
        }
    }

    fn serve(&self, desired: &Desired, observed: Observed, named: &Assignment) -> Plan<Operation> {
        let Service { metadata, spec, .. } = &*desired.service;
        let member = |node: &Arc<Node>| {
            let address = node.status.addresses.iter().find_map(NodeAddress::ip);
            Some(format!("{}={}", node.name(), node.provider_id().and(address)?))
        };
        let chosen = named.chosen.map(|position| &observed.addresses[position]);
        let new_address = || self.new_address(named.mark.is_some());
        let wanted = Balancer {
            address: chosen.map_or_else(new_address, |it| it.ip.clone()),
            service: metadata.name.clone(),
            ports: spec.ports.iter().map(|port| port.port).collect(),
            members: desired.members.iter().filter_map(member).collect(),
        };
        let plan = Plan::new(self.outcome(&desired.service, &wanted.address))
            .refusing(metadata.annotation("refuse").map(Error::invalid))
            .with_notices(metadata.annotation("notice").map(|it| Notice::warning("Noticed", it)));
        let plan = plan.with_outages(self.0.locked().outage.clone());
        let plan = plan.announced_by(self.0.locked().announcer.clone());
        let store = |effect, step, balancer: &Balancer| {
            Write::new(effect, step, Operation::Store(balancer.clone(), named.mark.clone()))
        };
        let Some(present) = observed.balancer else {
            let effect = if chosen.is_some() { Effect::Opens } else { Effect::Acquires };
            return plan.then([store(effect, Step::create("load balancer", "create it"), &wanted)]);
        };
        let (world, mut writes) = (self.0.locked(), Vec::new());
        let update = |text: String| Step::update("load balancer", text);
        if present.ports != wanted.ports {
            let opens = wanted.ports.iter().any(|port| !present.ports.contains(port));
            let effect = if opens { Effect::Opens } else { Effect::Other };
            let step = update(format!("set the ports to {:?}", wanted.ports));
            writes.push(store(effect, step, &wanted));
        } else if present.members != wanted.members {
            let first = match world.stepwise.contains(&metadata.name) {
                true => wanted.members.len().min(present.members.len() + 1),
                false => wanted.members.len(),
            };
            for members in (first..=wanted.members.len()).map(|count| &wanted.members[..count]) {
                let step = update(format!("set the members to {members:?}"));
                let part = Balancer { members: members.to_vec(), ..wanted.clone() };
                writes.push(store(Effect::Other, step, &part));
            }
        } else if chosen.is_some_and(|it| it.mark != named.mark) {
            writes.push(store(Effect::Other, update("mark the address".into()), &wanted));
        } else if world.keeps_books {
            writes.push(Write::bookkeeping(Operation::Store(wanted, named.mark.clone())));
        }
        plan.serving_at(vec![Ingress::ip(&present.address)]).then(writes)
    }

    /// Returns whether the cloud has kept all of it.
    fn store(&self, uid: &str, wanted: &Balancer, mark: Option<AddressMark>) -> bool {
        let (mut world, mut balancer) = (self.0.locked(), wanted.clone());
        let old = world.balancers.get(uid).cloned();
        if old.as_ref().is_none_or(|old| old.address != balancer.address) {
            world.creations.push(Instant::now());
        }
        match old.is_some_and(|old| old.ports == balancer.ports) {
            _ if world.forgetful.contains(&balancer.service) => balancer.ports.clear(),
            true if world.alternates => balancer.ports.clear(),
            false if world.alternates => balancer.members.clear(),
            _ => {}
        }
        world.calls.push(format!("finish {} with {}", balancer.service, balancer.members.len()));
        world.marks.extend(mark.map(|mark| (balancer.address.clone(), mark)));
        world.balancers.insert(uid.to_owned(), balancer.clone());
        balancer == *wanted
    }
}

pub struct Observed {
    balancer: Option<Balancer>,
    addresses: Vec<Address>,
}

pub enum Operation {
    Store(Balancer, Option<AddressMark>),
    /// With the addresses that are released.
    Delete(Vec<String>),
}

#[async_trait]
impl Provider for Scripted {
    fn profile(&self) -> Profile {
        Profile::new("scripted", "a scripted cloud").with_named_addresses(&[KEEP_ALIAS])
    }

    async fn connect(&self, setup: &Setup) -> Result<Cloud> {
        let parse = |text: &str| match text.trim().split_once(' ').unwrap_or((text.trim(), "")) {
            (project, key) if project.starts_with("project-") => {
                Ok((project.to_owned(), key.to_owned()))
            }
            _ => Err(Error::invalid("it names no project")),
        };
        let (project, key) = setup.cloud_config(parse)?.unwrap_or_default();
        self.call("connect".into()).await?;
        self.0.locked().handles = Some((setup.cluster().clone(), setup.metrics().clone()));
        let (leader, client) = (self.clone(), Self(self.0.clone(), key));
        let expiry = self.0.locked().expiry;
        Ok(expiry
            .into_iter()
            .fold(Cloud::new(), Cloud::with_expiry)
            .with_scope(project)
            .with_instances(client.clone())
            .with_routes(client.clone())
            .with_load_balancers(client)
            .with_task(async move { leader.0.locked().calls.push("task".into()) }))
    }
}

#[async_trait]
impl Instances for Scripted {
    async fn lookup(&self, node: &Node, freshness: Freshness) -> Result<Presence> {
        let Some(name) =
            node.provider_id().map_or(Some(node.name()), |id| id.strip_prefix("scripted://"))
        else {
            return Ok(Presence::NotOurs);
        };
        let is_direct = freshness == Freshness::Direct;
        self.call(format!("{} {name}", if is_direct { "read" } else { "lookup" })).await?;
        let world = self.0.locked();
        // Even a listing says "gone" here, which the framework must not believe.
        let machine =
            world.machines.get(name).filter(|_| is_direct || !world.unlisted.contains(name));
        Ok(machine.filter(|_| self.sees_anything()).cloned().map_or(Presence::Gone, Presence::from))
    }

    async fn list(&self) -> Result<Vec<Instance>> {
        self.call("list".into()).await?;
        Ok(self.0.locked().machines.values().filter(|_| self.sees_anything()).cloned().collect())
    }
}

#[async_trait]
impl LoadBalancers for Scripted {
    type Observed = Observed;
    type Operation = Operation;

    fn traits(&self) -> Traits {
        let world = self.0.locked();
        let mut traits = Traits { reads_may_lag: !world.is_consistent, ..Traits::default() };
        if world.checks_node_ports {
            traits.health_check = |_| HealthCheck::NodePort;
        }
        traits
    }

    fn members(&self, _: &Service, mut nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>> {
        self.0.locked().member_choices += 1;
        nodes.retain(|node| node.may_be_member());
        nodes
    }

    async fn observe(&self, request: &Request<'_>) -> Result<Observed> {
        let Meta { name, uid, .. } = &request.goal.service().unwrap().metadata;
        let call = if request.goal.desired().is_some() { "plan" } else { "plan-delete" };
        self.call(format!("{call} {name}")).await?;
        let mut world = self.0.locked();
        let current = || (world.balancers.clone(), world.marks.clone());
        let (mut balancers, marks) = world.stale.clone().unwrap_or_else(current);
        let balancer = balancers.remove(uid).filter(|_| self.sees_anything());
        world.reads.push((Instant::now(), balancer.is_some()));
        let own = balancer.as_ref().map(|it| &it.address);
        let named =
            marks.iter().filter(|(ip, mark)| request.address.is_for(mark) && Some(*ip) != own);
        let addresses = (own.map(|ip| (ip, Link::Own)).into_iter())
            .chain(named.map(|(ip, _)| (ip, Link::Named)))
            .map(|(ip, link)| Address::new(ip, link, marks.get(ip).cloned()))
            .collect();
        Ok(Observed { balancer, addresses })
    }

    fn addresses(&self, _: &Request<'_>, observed: &Observed) -> Vec<Address> {
        observed.addresses.clone()
    }

    fn plan(
        &self,
        request: &Request<'_>,
        observed: Observed,
        assignment: &Assignment,
    ) -> Result<Plan<Operation>> {
        if let Goal::Serve(desired) = request.goal {
            return Ok(self.serve(desired, observed, assignment));
        }
        let fates = observed.addresses.into_iter().zip(&assignment.fates);
        let released = fates.filter(|(_, fate)| **fate == Fate::Released).map(|(it, _)| it.ip);
        let released = Vec::from_iter(released);
        let effect = if released.is_empty() { Effect::Other } else { Effect::Releases };
        let is_needed = observed.balancer.is_some() || !released.is_empty();
        let step = Step::delete("load balancer", "delete it");
        let deletion = Write::new(effect, step, Operation::Delete(released));
        Ok(Plan::new(Outcome::Removed).then(is_needed.then_some(deletion)))
    }

    async fn execute(&self, operation: Operation, run: &mut Run) -> Result<()> {
        let Meta { name, uid, .. } = run.service()?.service().await.metadata.clone();
        let is_alone = self.0.locked().applying.insert(name.clone());
        self.0.locked().has_overlapped |= !is_alone;
        let called = self.call(format!("apply {name}")).await;
        self.0.locked().applying.remove(&name);
        called?;
        if self.0.locked().is_busy {
            run.postpone(Duration::from_secs(1), "another change is in progress");
            return Ok(());
        }
        let done_at = Instant::now() + self.0.locked().job_time;
        if done_at > Instant::now() {
            run.await_job(|| async { Ok((Instant::now() >= done_at).then_some(())) }).await?;
        }
        match operation {
            Operation::Store(balancer, mark) => {
                run.service()?.annotate(&[("scripted/intent", Some("written"))]).await?;
                if !self.store(&uid, &balancer, mark) {
                    run.report(Outcome::pending(Duration::from_millis(20), "it is changing"));
                }
            }
            Operation::Delete(released) => {
                let mut world = self.0.locked();
                world.balancers.remove(&uid);
                world.marks.retain(|address, _| !released.contains(address));
            }
        }
        Ok(())
    }

    async fn inventory(&self, _: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        let marks = self.0.locked().marks.clone();
        Ok(marks.into_iter().map(|(address, mark)| Orphan::named_address(&address, mark)).collect())
    }
}

#[async_trait]
impl Routes for Scripted {
    async fn list(&self) -> Result<Vec<Route>> {
        Ok(self.0.locked().routes.clone())
    }

    async fn create(&self, route: &Route) -> Result<()> {
        self.0.locked().routes.push(route.clone());
        Ok(())
    }

    async fn delete(&self, route: &Route) -> Result<()> {
        self.0.locked().routes.retain(|other| other != route);
        Ok(())
    }
}
