//! Load balancers: observe and plan, then apply. The controller applies what `plan` prints.

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::json;
use tokio::time::Instant;

use crate::{
    AddressClaim, Error, Instance, Node, Orphan, Outcome, Patch, Plan, Result, Service, Store,
};

/// The cloud's load balancers. Calls for one Service never overlap.
#[async_trait]
pub trait LoadBalancers: Send + Sync + 'static {
    /// What [`apply`](Self::apply) needs in order to carry out a plan.
    type Change: Send + 'static;

    /// Compares the Service with the cloud. It writes nothing.
    async fn plan_ensure(&self, request: &Request<'_>) -> Result<Plan<Self::Change>>;

    /// Finds what is left of the Service in the cloud. It writes nothing, and must not depend on
    /// the Service's annotations being valid. With nothing left it settles on [`Outcome::Removed`].
    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<Self::Change>>;

    /// Carries out a plan, or its first part and then answers [`Outcome::Pending`]. It may be cut
    /// off at any point; the next plan starts from what it finds.
    async fn apply(&self, service: &mut ServiceHandle, change: Self::Change) -> Result<Outcome>;

    /// Resources under our names or marks that belong to none of `services`, the cluster's
    /// LoadBalancer Services and those still being cleaned up, and every named address. Only the
    /// `cleanup` command deletes one.
    async fn orphans(&self, _services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        Ok(Vec::new())
    }

    /// The name of a machine that exists and that a load balancer with this cluster ID sends traffic
    /// to. `machines` is a fresh listing. While there is one, `cleanup --cluster-id` does not take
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

    /// False if a read always shows every earlier write, so that one look proves that a load
    /// balancer is gone. Otherwise it takes two, some time apart, and so does a change that comes
    /// right after a write.
    fn reads_may_lag(&self) -> bool {
        true
    }

    /// True if it makes use of [`Request::is_routine`], which is never set otherwise.
    fn lists_for_routine(&self) -> bool {
        false
    }

    /// False for a cloud that carries no traffic: it gets no members, and Node changes cost nothing.
    fn uses_members(&self) -> bool {
        true
    }

    /// The most members that one load balancer can have, which is the default of `--max-members`.
    fn max_members(&self) -> Option<usize> {
        None
    }

    /// Chooses the members from the Nodes that the Service's node selector admits. Options such
    /// as `--max-members` may narrow the choice. A change of the members, or of a member's provider
    /// ID or addresses, causes a new plan.
    fn members(&self, _service: &Service, mut nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>> {
        nodes.retain(|node| node.may_be_member());
        nodes
    }
}

/// What to plan for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Request<'a> {
    /// The newest known state of the Service.
    pub service: &'a Service,
    /// The Nodes to send traffic to, sorted by name. Empty for a deletion.
    pub members: &'a [Arc<Node>],
    /// A shared listing begun at or after this is recent enough. It lies after the end of the
    /// Service's last [`apply`](LoadBalancers::apply).
    pub since: Instant,
    /// Whether every served Service is being checked now, as after a restart, so that one listing of
    /// all load balancers pays. Any plan but a settled one is then made again without this.
    pub is_routine: bool,
    /// This cluster's ID, a UUID. Put it on what you create, and on what you adopt when you write
    /// to it anyway. Find a Service's resources by the Service, never by this mark.
    pub cluster_id: &'a str,
    /// Whether a missing mark is by itself a reason to write: `--mark-existing`.
    pub marks_existing: bool,
    /// Whether every member has a ready endpoint of the Service, as long as any Node has one.
    pub follows_endpoints: bool,
    /// What it asks of its address, on a cloud [that names them](crate::Profile::with_named_addresses).
    pub address: &'a AddressClaim,
}

/// The Service being worked on, and the way to write on it without queueing it again.
pub struct ServiceHandle {
    /// As it was read, plus our own edits. Others' edits are left out, so that they are noticed.
    pub(crate) service: Service,
    /// `None` when the Service no longer exists, so that edits stay local.
    pub(crate) store: Option<Store<Service>>,
}

impl ServiceHandle {
    /// The Service that was planned for, with the edits made through this handle.
    pub fn service(&self) -> &Service {
        &self.service
    }

    /// Sets or, for `None`, removes annotations. Nothing is written if all of them hold already.
    pub async fn annotate(&mut self, annotations: &[(&str, Option<&str>)]) -> Result<()> {
        self.edit(annotations, &[]).await
    }

    /// As [`annotate`](Self::annotate), for annotations and labels in one write. It goes through
    /// `services/status`, which every controller's role may patch.
    pub async fn edit(
        &mut self,
        annotations: &[(&str, Option<&str>)],
        labels: &[(&str, Option<&str>)],
    ) -> Result<()> {
        let mut edited = self.service.metadata.clone();
        for (map, edits) in [(&mut edited.annotations, annotations), (&mut edited.labels, labels)] {
            for &(key, value) in edits {
                match value {
                    Some(value) => map.insert(key.to_owned(), value.to_owned()),
                    None => map.remove(key),
                };
            }
        }
        if edited != self.service.metadata {
            let object = |edits: &[(&str, Option<&str>)]| {
                serde_json::Value::from_iter(edits.iter().copied())
            };
            let patch =
                json!({"metadata": {"annotations": object(annotations), "labels": object(labels)}});
            self.write(Patch::Merge(patch))
                .await
                .map_err(|error| error.context("annotating the Service"))?;
            self.service.metadata = edited;
        }
        Ok(())
    }

    /// Returns the Service as the API server now has it, if it is there.
    pub(crate) async fn write(&self, patch: Patch) -> Result<Option<Arc<Service>>> {
        let Some(store) = &self.store else { return Ok(None) };
        store.patch_status(&self.service, patch).await.map(Some)
    }
}

pub(crate) type AnyChange = Box<dyn Any + Send>;

/// [`LoadBalancers`] with its change type hidden, so that the controllers are compiled once.
#[async_trait]
pub(crate) trait AnyLoadBalancers: Send + Sync {
    async fn plan_ensure(&self, request: &Request<'_>) -> Result<Plan<AnyChange>>;
    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<AnyChange>>;
    async fn apply(&self, service: &mut ServiceHandle, change: AnyChange) -> Result<Outcome>;
    async fn orphans(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>>;
    async fn live_member(&self, cluster_id: &str, machines: &[Instance]) -> Result<Option<String>>;
    async fn probe(&self) -> Option<Result<()>>;
    fn reads_may_lag(&self) -> bool;
    fn lists_for_routine(&self) -> bool;
    fn uses_members(&self) -> bool;
    fn max_members(&self) -> Option<usize>;
    fn members(&self, service: &Service, nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>>;
}

#[async_trait]
impl<T: LoadBalancers> AnyLoadBalancers for T {
    async fn plan_ensure(&self, request: &Request<'_>) -> Result<Plan<AnyChange>> {
        Ok(LoadBalancers::plan_ensure(self, request)
            .await?
            .map(|change| Box::new(change) as AnyChange))
    }

    async fn plan_delete(&self, request: &Request<'_>) -> Result<Plan<AnyChange>> {
        Ok(LoadBalancers::plan_delete(self, request)
            .await?
            .map(|change| Box::new(change) as AnyChange))
    }

    async fn apply(&self, service: &mut ServiceHandle, change: AnyChange) -> Result<Outcome> {
        let change = change
            .downcast()
            .map_err(|_| Error::transient("the plan was made by another provider"))?;
        LoadBalancers::apply(self, service, *change).await
    }

    async fn orphans(&self, services: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        LoadBalancers::orphans(self, services).await
    }

    async fn live_member(&self, cluster_id: &str, machines: &[Instance]) -> Result<Option<String>> {
        LoadBalancers::live_member(self, cluster_id, machines).await
    }

    async fn probe(&self) -> Option<Result<()>> {
        LoadBalancers::probe(self).await
    }

    fn reads_may_lag(&self) -> bool {
        LoadBalancers::reads_may_lag(self)
    }

    fn lists_for_routine(&self) -> bool {
        LoadBalancers::lists_for_routine(self)
    }

    fn uses_members(&self) -> bool {
        LoadBalancers::uses_members(self)
    }

    fn max_members(&self) -> Option<usize> {
        LoadBalancers::max_members(self)
    }

    fn members(&self, service: &Service, nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>> {
        LoadBalancers::members(self, service, nodes)
    }
}
