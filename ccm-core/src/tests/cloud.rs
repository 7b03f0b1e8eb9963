//! A cloud in memory. Each call has a name, such as `apply web`, by which a test fails or holds it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::*;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Balancer {
    pub service: String,
    pub ports: Vec<u16>,
    /// `name=address`
    pub members: Vec<String>,
}

#[derive(Default)]
pub struct World {
    pub machines: BTreeMap<String, Instance>,
    /// Machines that only a direct read shows.
    pub unlisted: HashSet<String>,
    /// By the Service's UID.
    pub balancers: BTreeMap<String, Balancer>,
    pub calls: Vec<String>,
    pub failures: HashMap<String, Error>,
    pub held: HashSet<String>,
    /// Services whose load balancer is still being provisioned.
    pub pending: HashSet<String>,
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

    pub fn cluster(&self) -> &Cluster {
        &self.handles.as_ref().unwrap().0
    }

    pub fn has_metric(&self, line: &str) -> bool {
        self.handles
            .as_ref()
            .is_some_and(|(_, metrics)| metrics.render().lines().any(|rendered| rendered == line))
    }
}

#[derive(Clone)]
pub struct Scripted(pub Arc<Mutex<World>>);

impl Scripted {
    async fn call(&self, name: String) -> Result<()> {
        self.0.locked().calls.push(name.clone());
        while self.0.locked().held.contains(&name) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        self.0.locked().failures.get(&name).cloned().map_or(Ok(()), Err)
    }

    fn outcome(&self, service: &Service) -> Outcome {
        if self.0.locked().pending.contains(&service.metadata.name) {
            return Outcome::pending(Duration::from_millis(50), "the cloud is building it");
        }
        let is_proxy = service.metadata.annotation("proxy").is_some();
        let ingress = Ingress::ip("203.0.113.9");
        Outcome::Ready(vec![if is_proxy { ingress.with_ip_mode(IpMode::Proxy) } else { ingress }])
    }
}

#[async_trait]
impl Provider for Scripted {
    fn profile(&self) -> Profile {
        Profile::new("scripted", "a scripted cloud")
    }

    async fn connect(&self, setup: &Setup) -> Result<Cloud> {
        let parse = |text: &str| match text.split_whitespace().next() {
            Some(project) if project.starts_with("project-") => Ok(project.to_owned()),
            _ => Err(Error::invalid("it names no project")),
        };
        let project = setup.cloud_config(parse)?.unwrap_or_default();
        self.call("connect".into()).await?;
        self.0.locked().handles = Some((setup.cluster().clone(), setup.metrics().clone()));
        let leader = self.clone();
        Ok(Cloud::new()
            .with_scope(project)
            .with_instances(self.clone())
            .with_load_balancers(self.clone())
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
        Ok(machine.cloned().map_or(Presence::Gone, Presence::from))
    }

    async fn list(&self) -> Result<Vec<Instance>> {
        Ok(self.0.locked().machines.values().cloned().collect())
    }
}

#[async_trait]
impl LoadBalancers for Scripted {
    type Change = Option<Balancer>;

    async fn plan_ensure(&self, request: &Request<'_>) -> Result<Plan<Self::Change>> {
        let Service { metadata, spec, .. } = request.service;
        self.call(format!("plan {}", metadata.name)).await?;
        request.service.source_ranges()?;
        let member = |node: &Arc<Node>| {
            Some(format!(
                "{}={}",
                node.name(),
                node.provider_id().and(node.status.addresses.iter().find_map(NodeAddress::ip))?
            ))
        };
        let wanted = Balancer {
            service: metadata.name.clone(),
            ports: spec.ports.iter().map(|port| port.port).collect(),
            members: request.members.iter().filter_map(member).collect(),
        };
        let is_settled = self.0.locked().balancers.get(&metadata.uid) == Some(&wanted);
        let plan = if is_settled {
            Plan::settled(self.outcome(request.service))
        } else {
            Plan::change(Some(wanted), ["write it"])
        };
        Ok(plan.with_notices(
            metadata.annotation("notice").map(|text| Notice::warning("Noticed", text)),
        ))
    }

    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<Self::Change>> {
        self.call(format!("plan-delete {}", request.service.metadata.name)).await?;
        let exists = self.0.locked().balancers.contains_key(&request.service.metadata.uid);
        Ok(if exists { Plan::change(None, ["delete it"]) } else { Plan::settled(Outcome::Removed) })
    }

    async fn apply(&self, handle: &mut ServiceHandle, change: Self::Change) -> Result<Outcome> {
        let Meta { name, uid, .. } = handle.service().metadata.clone();
        let is_alone = self.0.locked().applying.insert(name.clone());
        self.0.locked().has_overlapped |= !is_alone;
        let called = self.call(format!("apply {name}")).await;
        self.0.locked().applying.remove(&name);
        called?;
        let Some(balancer) = change else {
            self.0.locked().balancers.remove(&uid);
            return Ok(Outcome::Removed);
        };
        handle.annotate(&[("scripted/intent", Some("written"))]).await?;
        self.0.locked().balancers.insert(uid, balancer);
        Ok(self.outcome(handle.service()))
    }
}
