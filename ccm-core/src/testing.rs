//! Runs a provider with no Kubernetes, for its own tests. It needs the feature `testing`.
//!
//! A [`Harness`] calls a provider step by step. A [`Host`] runs the whole program in memory.

mod host;
mod log;
mod process;

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep};

pub use self::host::Host;
pub use self::process::{Exit, Process};
pub(crate) use self::process::{current_process, run_as};
use crate::client::{Fence, KubeOptions};
use crate::cloud::load_balancers::AnyChange;
use crate::controllers::route;
use crate::controllers::service::round::Round;
use crate::controllers::service::status;
use crate::{
    Cloud, Error, Freshness, Instance, Kube, Locked, Metrics, Node, Notice, Orphan, Outcome, Plan,
    Presence, Provider, Result, Service, ServiceHandle, Setup, Step,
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

/// What one or more rounds of planning and applying did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The steps of every round.
    pub steps: Vec<String>,
    /// The same steps, with every field.
    pub details: Vec<Step>,
    /// The notices of every round, without repeats.
    pub notices: Vec<Notice>,
    /// How the last round ended.
    pub outcome: Result<Outcome>,
}

/// A connected provider, called as the controllers call it. Its cluster has no API server: the
/// stores hold what [`set_cluster`](Self::set_cluster) put there, and edits of a Service stay local.
pub struct Harness {
    cloud: Cloud,
    setup: Setup,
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
        Self::start(provider, arguments, env, Vec::new()).await
    }

    /// As [`connect`](Self::connect), and every client from [`Setup::http`] also trusts the
    /// certificate authorities in this PEM text.
    pub async fn connect_with_ca(
        provider: &impl Provider,
        arguments: &[impl AsRef<str>],
        env: &[(&str, &str)],
        pem: &str,
    ) -> Result<Self> {
        let roots =
            reqwest::Certificate::from_pem_bundle(pem.as_bytes()).map_err(Error::from_source)?;
        Self::start(provider, arguments, env, roots).await
    }

    async fn start(
        provider: &impl Provider,
        arguments: &[impl AsRef<str>],
        env: &[(&str, &str)],
        roots: Vec<reqwest::Certificate>,
    ) -> Result<Self> {
        crate::client::install_crypto();
        let (flags, _) = crate::flags::parser::parse(
            &crate::flags::sections(&provider.profile(), &[])?,
            arguments,
        )?;
        let options = KubeOptions::new(&Metrics::default(), &Fence::opened())
            .with_profile(&provider.profile());
        // With this status, an optional store counts as empty.
        let kube =
            Kube::unavailable(Error::from_status(403, "this test has no API server"), options);
        let environment = env.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
        let setup = Setup { roots, ..Setup::new(flags, environment.collect(), kube) };
        let harness = Self { cloud: Cloud::of(provider, &setup).await?, setup };
        harness.set_cluster(&[], &[]);
        harness.set_cluster_id(Self::CLUSTER_ID);
        Ok(harness)
    }

    /// Makes this another cluster, as for a test of two that share a cloud.
    pub fn set_cluster_id(&self, id: &str) {
        *self.setup.cluster.id.locked() = Some(id.to_owned());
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
        self.cloud.take_tasks().into_iter().collect::<tokio::task::JoinSet<()>>()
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
        let plan = make_plan(&self.round()?, service, Some(nodes)).await?;
        plan.summary.refusal.map_or(Ok(plan.summary.steps), Err)
    }

    /// One round of planning and applying. The Service gets the provider's edits and its new status.
    pub async fn ensure_once(&self, service: &mut Service, nodes: &[Arc<Node>]) -> Report {
        self.run(service, Some(nodes), 1).await
    }

    /// Up to 500 rounds, at most 20 ms apart, until the outcome is no longer pending.
    pub async fn ensure(&self, service: &mut Service, nodes: &[Arc<Node>]) -> Report {
        self.run(service, Some(nodes), 500).await
    }

    /// As [`ensure_once`](Self::ensure_once), for a deletion.
    pub async fn delete_once(&self, service: &mut Service) -> Report {
        self.run(service, None, 1).await
    }

    /// As [`ensure`](Self::ensure), for a deletion.
    pub async fn delete(&self, service: &mut Service) -> Report {
        self.run(service, None, 500).await
    }

    /// The orphans of a cluster that has these Services.
    pub async fn orphans(&self, services: &[Service]) -> Result<Vec<Orphan>> {
        let services: Vec<_> = services.iter().cloned().map(Arc::new).collect();
        self.round()?.orphans(&services).await
    }

    /// The steps that would bring the routes in line with these Nodes, which replace those in the
    /// cluster's store. It needs `--cluster-cidr`.
    pub async fn plan_routes(&self, nodes: &[Arc<Node>]) -> Result<Vec<Step>> {
        self.setup.cluster.nodes().fill(nodes.iter().cloned());
        route::preview(&self.cloud, &self.setup.cluster, &self.setup.flags, Instant::now())
            .await
            .map(|(steps, _)| steps)
    }

    /// As [`plan_routes`](Self::plan_routes), and carries the steps out, but for a Node's condition.
    pub async fn ensure_routes(&self, nodes: &[Arc<Node>]) -> Result<Vec<Step>> {
        self.setup.cluster.nodes().fill(nodes.iter().cloned());
        route::apply_once(&self.cloud, &self.setup.cluster, &self.setup.flags).await
    }

    async fn run(
        &self,
        service: &mut Service,
        nodes: Option<&[Arc<Node>]>,
        rounds: usize,
    ) -> Report {
        let mut report = Report {
            steps: Vec::new(),
            details: Vec::new(),
            notices: Vec::new(),
            outcome: Ok(Outcome::Removed),
        };
        for _ in 0..rounds {
            report.outcome = self.run_round(service, nodes, &mut report).await;
            match &report.outcome {
                Ok(Outcome::Pending { check_in, .. }) if rounds > 1 => {
                    sleep(Duration::from_millis(20).min(*check_in)).await
                }
                _ => break,
            }
        }
        report
    }

    async fn run_round(
        &self,
        service: &mut Service,
        nodes: Option<&[Arc<Node>]>,
        report: &mut Report,
    ) -> Result<Outcome> {
        let round = self.round()?;
        let plan = make_plan(&round, service, nodes).await?;
        report.steps.extend(plan.steps().iter().map(|step| step.description.clone()));
        report.details.extend_from_slice(plan.steps());
        let news: Vec<_> =
            plan.notices().iter().filter(|it| !report.notices.contains(it)).cloned().collect();
        report.notices.extend(news);
        let serving_at = &plan.summary.serving_at;
        if !serving_at.is_empty() && status::loses_address(service, serving_at) {
            service.status.load_balancer.ingress.clone_from(serving_at);
        }
        let mut handle = ServiceHandle { service: service.clone(), store: None };
        let outcome = round.apply(&mut handle, plan).await;
        *service = handle.service;
        match &outcome {
            Ok(Outcome::Ready(ingress)) => service.status.load_balancer.ingress.clone_from(ingress),
            Ok(Outcome::Removed) => service.status.load_balancer.ingress.clear(),
            // Tests that were written before `Busy` wait for `Pending`.
            Ok(Outcome::Busy { check_in, why }) => return Ok(Outcome::pending(*check_in, why)),
            _ => {}
        }
        outcome
    }

    fn round(&self) -> Result<Round<'_>> {
        Round::new(&self.cloud, &self.setup.cluster, &self.setup.flags, Instant::now())
    }

    fn instances(&self) -> Result<&dyn crate::Instances> {
        self.cloud.instances().ok_or_else(|| Error::invalid("the cloud has no instances"))
    }
}

/// With no Nodes given, the plan of a deletion.
async fn make_plan(
    round: &Round<'_>,
    service: &Service,
    nodes: Option<&[Arc<Node>]>,
) -> Result<Plan<AnyChange>> {
    let choose = |nodes: &[Arc<Node>]| {
        let mut nodes = nodes.to_vec();
        nodes.sort_by(|a, b| a.name().cmp(b.name()));
        round.members(service, None, || nodes)
    };
    round.plan(service, nodes.map(choose).transpose()?.as_deref()).await
}
