//! Runs a provider with no Kubernetes, for its own tests. It needs the feature `testing`.
//!
//! A [`Harness`] calls a provider step by step. A [`Host`] runs the whole program in memory.

mod host;
mod log;
mod process;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep};

pub use self::host::Host;
pub use self::process::{Exit, Process};
pub(crate) use self::process::{current_process, run_as};
use crate::app::connector::connect;
use crate::client::{Fence, KubeOptions};
use crate::controllers::route;
use crate::controllers::service::attempt::{Attempt, History};
use crate::controllers::service::members::Placement;
use crate::controllers::service::names::Names;
use crate::controllers::service::planner::Planner;
use crate::executor::Executor;
use crate::executor::locks::Held;
use crate::flags::{parser::parse, sections};
use crate::{
    Cloud, Desired, Error, Freshness, Goal, Instance, Kube, Metrics, Node, Notice, Orphan, Outcome,
    Presence, Provider, Read, Result, Service, ServiceHandle, Setup, Step,
};

/// A Node from its JSON.
///
/// # Panics
///
/// If the JSON is not a Node's.
pub fn node(json: Value) -> Arc<Node> {
    Arc::new(serde_json::from_value(json).expect("the JSON of a Node"))
}

/// A Service from its JSON.
///
/// # Panics
///
/// If the JSON is not a Service's.
pub fn service(json: Value) -> Service {
    serde_json::from_value(json).expect("the JSON of a Service")
}

/// What one or more plans did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The steps of every plan.
    pub steps: Vec<Step>,
    /// The notices of every plan, without repeats.
    pub notices: Vec<Notice>,
    /// Why traffic cannot flow, by the last plan.
    pub outages: Vec<crate::Diagnosis>,
    /// How the last plan ended. A refusal is an error, once no further plan has to follow.
    pub outcome: Result<Outcome>,
}

impl Report {
    /// The steps as `plan` prints them.
    pub fn descriptions(&self) -> Vec<&str> {
        self.steps.iter().map(|step| step.description.as_str()).collect()
    }
}

/// A connected provider, called as the controllers call it. Its cluster has no API server: the
/// stores hold what [`set_cluster`](Self::set_cluster) put there, and edits of a Service stay local.
pub struct Harness {
    cloud: Cloud,
    setup: Setup,
    names: Names,
    executor: Executor,
}

impl Harness {
    /// The cluster's ID, until [`set_cluster_id`](Self::set_cluster_id) gives another.
    pub const CLUSTER_ID: &str = "c1a55e00-0000-4000-8000-000000000001";

    /// Connects with these flags, and with this environment in place of the process's.
    pub async fn connect(
        provider: &impl Provider,
        arguments: &[impl AsRef<str>],
        env: &[(&str, &str)],
    ) -> Result<Self> {
        Self::connect_with_ca(provider, arguments, env, "").await
    }

    /// As [`connect`](Self::connect), and every client from [`Setup::http`] also trusts the
    /// certificate authorities in this PEM text.
    pub async fn connect_with_ca(
        provider: &impl Provider,
        arguments: &[impl AsRef<str>],
        env: &[(&str, &str)],
        pem: &str,
    ) -> Result<Self> {
        crate::client::install_crypto();
        let profile = provider.profile();
        let roots = crate::client::parse_chain(pem.as_bytes()).unwrap_or_default();
        let (flags, _) = parse(&sections(&profile, &[])?, arguments)?;
        let options =
            KubeOptions::new(&Metrics::default(), &Fence::opened()).with_profile(&profile);
        let kube = Kube::absent("this test has no API server", options);
        let environment = env.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
        let setup = Setup { roots, ..Setup::new(flags, environment.collect(), kube) };
        let (cloud, names) =
            (connect(provider, &setup).await?, Names::new(setup.cluster(), &profile));
        let harness = Self { cloud, setup, names, executor: Executor::default() };
        harness.set_cluster(&[], &[]);
        harness.set_cluster_id(Self::CLUSTER_ID);
        Ok(harness)
    }

    /// Makes this another cluster, as for a test of two that share a cloud.
    pub fn set_cluster_id(&self, id: &str) {
        self.setup.cluster.identity.assume(id.to_owned());
    }

    /// What the provider built.
    pub fn cloud(&self) -> &Cloud {
        &self.cloud
    }

    /// The words that it gave to [`Cloud::with_scope`].
    pub fn scope(&self) -> &str {
        &self.cloud.scope
    }

    /// What the provider was given, with its metrics and cluster.
    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    /// Replaces the contents of the cluster's stores. An object counts as changed when its resource
    /// version has.
    pub fn set_cluster(&self, nodes: &[Arc<Node>], services: &[Service]) {
        self.setup.cluster.nodes().fill(nodes.iter().cloned());
        self.setup.cluster.services().fill(services.iter().cloned().map(Arc::new));
    }

    /// Starts the provider's background tasks, which run until the result is dropped.
    pub fn start_tasks(&self) -> impl Drop + use<> {
        self.cloud.take_tasks(true).into_iter().collect::<tokio::task::JoinSet<()>>()
    }

    /// A look-up that accepts no listing begun before now.
    pub async fn lookup(&self, node: &Node) -> Result<Presence> {
        self.instances()?.lookup(node, Freshness::Since(Instant::now())).await
    }

    /// The look-up that precedes a Node's deletion.
    pub async fn lookup_directly(&self, node: &Node) -> Result<Presence> {
        self.instances()?.lookup(node, Freshness::Direct).await
    }

    /// Every machine.
    pub async fn list(&self) -> Result<Vec<Instance>> {
        self.instances()?.list().await
    }

    /// The steps that `plan` would print.
    pub async fn plan(&self, service: &Service, nodes: &[Arc<Node>]) -> Result<Vec<String>> {
        let steps = self.plan_steps(service, nodes).await?;
        Ok(steps.into_iter().map(|step| step.description).collect())
    }

    /// As [`plan`](Self::plan), with every field of each step.
    pub async fn plan_steps(&self, service: &Service, nodes: &[Arc<Node>]) -> Result<Vec<Step>> {
        let planner = self.planner()?;
        let desired = desired(&planner, Arc::new(service.clone()), nodes);
        let (plan, _) = planner.plan(Goal::Serve(&desired), Instant::now(), Read::Normal).await?;
        plan.refusal().map_or(Ok(plan.steps().cloned().collect()), Err)
    }

    /// Makes one plan and executes it. The Service gets the provider's edits and its new status.
    pub async fn ensure_once(&self, service: &mut Service, nodes: &[Arc<Node>]) -> Report {
        self.run(service, Some(nodes), 1, usize::MAX).await
    }

    /// Up to 500 plans, at most 20 ms apart, until the outcome is no longer pending.
    pub async fn ensure(&self, service: &mut Service, nodes: &[Arc<Node>]) -> Report {
        self.run(service, Some(nodes), 500, usize::MAX).await
    }

    /// As [`ensure_once`](Self::ensure_once), but it stops after this many writes, as after an edit.
    pub async fn ensure_partly(
        &self,
        service: &mut Service,
        nodes: &[Arc<Node>],
        writes: usize,
    ) -> Report {
        self.run(service, Some(nodes), 1, writes).await
    }

    /// As [`ensure_once`](Self::ensure_once), for a deletion.
    pub async fn delete_once(&self, service: &mut Service) -> Report {
        self.run(service, None, 1, usize::MAX).await
    }

    /// As [`ensure`](Self::ensure), for a deletion.
    pub async fn delete(&self, service: &mut Service) -> Report {
        self.run(service, None, 500, usize::MAX).await
    }

    /// As [`ensure_partly`](Self::ensure_partly), for a deletion.
    pub async fn delete_partly(&self, service: &mut Service, writes: usize) -> Report {
        self.run(service, None, 1, writes).await
    }

    /// The orphans of a cluster that has these Services.
    pub async fn orphans(&self, services: &[Service]) -> Result<Vec<Orphan>> {
        let services: Vec<_> = services.iter().cloned().map(Arc::new).collect();
        self.planner()?.orphans(&services).await
    }

    /// The steps that would bring the routes in line with these Nodes, which replace those in the
    /// cluster's store. It needs `--cluster-cidr`.
    pub async fn plan_routes(&self, nodes: &[Arc<Node>]) -> Result<Vec<Step>> {
        Ok(self.route_planner(nodes).preview(Instant::now()).await?.0)
    }

    /// As [`plan_routes`](Self::plan_routes), and carries the steps out, but for a Node's condition.
    pub async fn ensure_routes(&self, nodes: &[Arc<Node>]) -> Result<Vec<Step>> {
        let changes = self.route_planner(nodes).plan(Instant::now()).await?;
        let (steps, mut failure) = (changes.iter().flat_map(|it| it.steps()).collect(), None);
        for change in changes {
            let executed = self.executor.execute(change.plan).await;
            failure = failure.or(executed.err()).or(change.node.and_then(|it| it.obstacle));
        }
        failure.map_or(Ok(steps), Err)
    }

    fn route_planner(&self, nodes: &[Arc<Node>]) -> route::Planner<'_> {
        self.setup.cluster.nodes().fill(nodes.iter().cloned());
        route::Planner::new(&self.cloud, &self.setup.cluster, &self.setup.flags)
    }

    /// With no Nodes given, the goal is a deletion.
    async fn run(
        &self,
        service: &mut Service,
        nodes: Option<&[Arc<Node>]>,
        plans: usize,
        writes: usize,
    ) -> Report {
        let mut report = Report {
            steps: Vec::new(),
            notices: Vec::new(),
            outages: Vec::new(),
            outcome: Ok(Outcome::Removed),
        };
        let (mut history, started) = (History::default(), Arc::new(AtomicUsize::new(0)));
        for _ in 0..plans {
            let (handle, started) =
                (ServiceHandle::new(Arc::new(service.clone()), None), started.clone());
            let is_outdated = Arc::new(move || started.fetch_add(1, Ordering::Relaxed) >= writes);
            let executor =
                Executor { service: Some(handle.clone()), is_outdated, ..self.executor.clone() };
            report.outcome =
                self.attempt(service, nodes, &executor, &mut history, &mut report).await;
            service.metadata = handle.service().await.metadata.clone();
            match &report.outcome {
                Ok(Outcome::Ready(ingress)) => {
                    service.status.load_balancer.ingress.clone_from(ingress)
                }
                Ok(Outcome::Removed) => service.status.load_balancer.ingress.clear(),
                Ok(Outcome::Pending { check_in, .. }) if plans > 1 => {
                    sleep(Duration::from_millis(20).min(*check_in)).await;
                    continue;
                }
                _ => {}
            }
            break;
        }
        report
    }

    async fn attempt(
        &self,
        service: &mut Service,
        nodes: Option<&[Arc<Node>]>,
        executor: &Executor,
        history: &mut History,
        report: &mut Report,
    ) -> Result<Outcome> {
        let (planner, copy, mut held) =
            (self.planner()?, Arc::new(service.clone()), Held::default());
        let desired = nodes.map(|nodes| desired(&planner, copy.clone(), nodes));
        let goal = desired.as_ref().map_or(Goal::Delete(&copy), Goal::Serve);
        let mut attempt =
            Attempt::new(&planner, executor, history, &mut held, goal, Instant::now());
        let guarded = attempt.plan(Read::Normal).await?;
        if let Some(problem) = guarded.problem {
            return Err(Error::transient(problem.message).with_reason(problem.reason));
        }
        let (plan, refusal) = (&guarded.plan, guarded.plan.refusal());
        report.steps.extend(plan.steps().cloned());
        report.outages = plan.outages().to_vec();
        let news = plan.notices().iter().filter(|it| !report.notices.contains(it));
        report.notices.extend(Vec::from_iter(news.cloned()));
        if let Some(ingress) = plan.early_ingress(service.ingress()) {
            service.status.load_balancer.ingress = ingress;
        }
        let outcome = attempt.execute(guarded.plan).await?;
        if outcome == Outcome::Removed {
            planner.load_balancers.forget(&copy);
        }
        refusal.filter(|_| !outcome.is_pending()).map_or(Ok(outcome), Err)
    }

    fn planner(&self) -> Result<Planner<'_>> {
        let planner =
            Planner::new(&self.cloud, &self.setup.cluster, &self.setup.flags, &self.names)?;
        Ok(Planner { read_lag: Duration::ZERO, address_change_delay: Duration::ZERO, ..planner })
    }

    fn instances(&self) -> Result<&dyn crate::Instances> {
        self.cloud.instances().ok_or_else(|| Error::invalid("the cloud has no instances"))
    }
}

fn desired(planner: &Planner<'_>, service: Arc<Service>, nodes: &[Arc<Node>]) -> Desired {
    let mut nodes = nodes.to_vec();
    nodes.sort_by(|a, b| a.name().cmp(b.name()));
    let members = planner.members_among(&service, || nodes, &Placement::default());
    planner.desired(service, members)
}
