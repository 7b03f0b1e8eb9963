//! What a provider does for load balancers: it observes, plans, executes one write, and lists its
//! inventory. The core does the rest.

use std::sync::Arc;

use async_trait::async_trait;

use super::address::assignment::{Assignment, assign};
use super::address::observed::Address;
use super::instances::Instance;
use super::orphan::Orphan;
use super::request::Request;
use crate::error::Result;
use crate::executor::{Action, Run};
use crate::object::{Node, Service};
use crate::plan::Plan;

/// What sets a cloud's load balancers apart. The defaults are safe on every cloud.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// False if a read always shows every earlier write. The core then does not wait before it
    /// looks a second time.
    pub reads_may_lag: bool,
    /// False for a cloud that carries no traffic: it gets no members, and Node changes cost nothing.
    pub uses_members: bool,
    /// The most members that one load balancer can have, which is the default of `--max-members`.
    pub max_members: Option<usize>,
    /// Whether a provider ID is another provider's. The cloud may have no way to reach such a Node,
    /// so it never takes the place of one of ours among the members.
    pub is_foreign: fn(&str) -> bool,
    /// How this Service's load balancer tests its members. That decides whether Nodes with no pod
    /// can stay members under `externalTrafficPolicy: Local`.
    pub health_check: fn(&Service) -> HealthCheck,
    /// True if a Node needs slow work in the cloud before it can be a member. The provider then gets
    /// the [spares](crate::Desired::spares) too, so that it can do that work before a pod arrives.
    pub prepares_members: bool,
    /// The annotations that a new Service gets in the controller's first write to it.
    pub first_annotations: fn(&Service) -> Vec<(&'static str, &'static str)>,
}

/// How a load balancer finds out that a member cannot serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HealthCheck {
    /// It does not, so every member gets its share of the traffic.
    None,
    /// It connects to the node port, and so notices only after requests have been lost.
    NodePort,
    /// It asks `healthCheckNodePort`, which fails as soon as a Node's pods begin to terminate.
    Endpoints,
}

impl Default for Traits {
    fn default() -> Self {
        Self {
            reads_may_lag: true,
            uses_members: true,
            max_members: None,
            is_foreign: |_| false,
            health_check: |_| HealthCheck::None,
            prepares_members: false,
            first_annotations: |_| Vec::new(),
        }
    }
}

/// The cloud's load balancers. Plans for one Service never overlap.
#[async_trait]
pub trait LoadBalancers: Send + Sync + 'static {
    /// What the cloud holds for one goal.
    type Observed: Send;
    /// What [`execute`](Self::execute) needs in order to make one write.
    type Operation: Send + Sync + 'static;

    /// Reads what the cloud holds for the goal. It writes nothing, and a setting that it refuses
    /// is no reason to fail.
    async fn observe(&self, request: &Request<'_>) -> Result<Self::Observed>;

    /// The addresses that concern the goal. Report the address of a load balancer that exists even
    /// if the cloud has no named addresses, since the core's guards go by it.
    fn addresses(&self, request: &Request<'_>, observed: &Self::Observed) -> Vec<Address>;

    /// Compares the goal with the observation. An error holds back every write, so put what is
    /// wrong with a served Service into [`Plan::refusing`].
    fn plan(
        &self,
        request: &Request<'_>,
        observed: Self::Observed,
        assignment: &Assignment,
    ) -> Result<Plan<Self::Operation>>;

    /// Makes one write, and awaits its job if it starts one. The process may end at any point, and
    /// the next plan then starts from what it finds.
    async fn execute(&self, operation: Self::Operation, run: &mut Run) -> Result<()>;

    /// Every named address, and the resources under our names or marks that belong to none of
    /// `services`. Only the `cleanup` command deletes one.
    async fn inventory(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>>;

    /// What sets this cloud's load balancers apart.
    fn traits(&self) -> Traits {
        Traits::default()
    }

    /// Chooses the members from the Nodes that the Service's node selector admits, and leaves them
    /// in their order. Options such as `--max-members` may narrow the choice. A change of the
    /// members, or of a member's provider ID or addresses, causes a new plan.
    fn members(&self, _service: &Service, mut nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>> {
        nodes.retain(|node| node.may_be_member());
        nodes
    }

    /// For `status`, the members that the observed load balancer forwards to. Each has a name, and
    /// an IP address or the end of a provider ID, either of which may lead to its Node.
    fn observed_members(&self, _observed: &Self::Observed) -> Option<Vec<(String, String)>> {
        None
    }

    /// The name of a machine that exists and that a load balancer with this cluster ID sends traffic
    /// to. `machines` is a fresh listing, less those known to be another cluster's.
    /// While there is one, `cleanup --cluster-id` does not take
    /// the cluster for dead. By default any machine counts.
    async fn live_member(
        &self,
        _cluster_id: &str,
        machines: &[Instance],
    ) -> Result<Option<String>> {
        Ok(machines.first().map(|machine| machine.name.clone()))
    }

    /// One cheap read that fails whenever the load balancers' API is down, and never because of one
    /// load balancer. With `None`, the listing of machines stands in for it.
    async fn probe(&self) -> Option<Result<()>> {
        None
    }

    /// Drops whatever the provider has cached of a Service whose load balancer is gone.
    fn forget(&self, _service: &Service) {}
}

/// [`LoadBalancers`] with its own types hidden, so that the controllers are compiled once.
#[async_trait]
pub(crate) trait AnyLoadBalancers: Send + Sync {
    async fn plan(&self, request: &Request<'_>) -> Result<(Plan<Action>, Assignment)>;
    async fn inventory(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>>;
    fn traits(&self) -> Traits;
    fn members(&self, service: &Service, nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>>;
    async fn live_member(&self, cluster_id: &str, machines: &[Instance]) -> Result<Option<String>>;
    async fn probe(&self) -> Option<Result<()>>;
    fn forget(&self, service: &Service);
}

#[async_trait]
impl<T: LoadBalancers> AnyLoadBalancers for Arc<T> {
    async fn plan(&self, request: &Request<'_>) -> Result<(Plan<Action>, Assignment)> {
        let observed = self.observe(request).await?;
        let assignment = assign(request.address, &self.addresses(request, &observed));
        let bind = |operation| -> Action {
            let provider = self.clone();
            Box::new(move |run| Box::pin(async move { provider.execute(operation, run).await }))
        };
        let members = request.lists_members.then(|| self.observed_members(&observed)).flatten();
        let plan = T::plan(self, request, observed, &assignment)?.map(bind);
        Ok((Plan { members, ..plan }, assignment))
    }

    async fn inventory(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        T::inventory(self, services).await
    }

    fn traits(&self) -> Traits {
        T::traits(self)
    }

    fn members(&self, service: &Service, nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>> {
        T::members(self, service, nodes)
    }

    async fn live_member(&self, cluster_id: &str, machines: &[Instance]) -> Result<Option<String>> {
        T::live_member(self, cluster_id, machines).await
    }

    async fn probe(&self) -> Option<Result<()>> {
        T::probe(self).await
    }

    fn forget(&self, service: &Service) {
        T::forget(self, service);
    }
}
