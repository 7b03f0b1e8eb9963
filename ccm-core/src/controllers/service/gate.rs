//! The pod readiness gate: a pod that lists it becomes Ready once its load balancers lead to its Node.
//!
//! Only a `Local` Service holds a pod back, since any member of another leads to every pod. The
//! pod's Node is chosen as a member before the pod is Ready, so the two never wait for each other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::sleep;

use super::ownership::{self, Duty};
use super::status::{self, SERVED_CLASS};
use crate::cluster::endpoints::NodeNames;
use crate::cluster::pods::{GATE, Pod, is_local_balancer};
use crate::plan::INVALID_CONFIGURATION;
use crate::sync::Watched;
use crate::{Backoff, Change, Cluster, Context, Patch, Permission, Result, Service};

const LOSS: &str = "a pod that lists our readiness gate never becomes Ready";
pub(crate) const PERMISSIONS: [Permission; 2] = [
    Permission::new(&["list", "watch"], "", "pods").optional(LOSS),
    Permission::new(&["patch"], "", "pods/status").optional(LOSS),
];
const RETRY: Backoff =
    Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(10) };

/// By Service, the Nodes of its gated pods that need no further change in the cloud. Each is a
/// member, or cannot become one.
#[derive(Default)]
pub(super) struct Gates(Watched<BTreeMap<String, NodeNames>>);

impl Gates {
    /// Says that the cloud has the members that were chosen for pods on these Nodes.
    pub fn open(&self, key: &str, nodes: NodeNames) {
        if self.0.locked().get(key).map_or(nodes.is_empty(), |open| *open == nodes) {
            return;
        }
        self.0.update(|open| match nodes.is_empty() {
            true => drop(open.remove(key)),
            false => drop(open.insert(key.to_owned(), nodes)),
        });
    }

    /// Says that the members are about to change, and that only these Nodes are sure to stay.
    pub fn close_all_but(&self, key: &str, nodes: &NodeNames) {
        let staying = self.0.locked().get(key).map(|open| open & nodes);
        self.open(key, staying.unwrap_or_default());
    }

    /// Opens the gate of each pod that no load balancer holds back. It never returns.
    pub async fn run(&self, context: &Context, uses_members: bool) {
        let (cluster, mut failures) = (context.cluster(), 0);
        let (mut pods, mut services) = (cluster.pods.store.changes(), cluster.services().changes());
        loop {
            let opened = self.0.changed();
            while pods.try_recv().is_ok() || services.try_recv().is_ok() {}
            if self.release_pods(context, uses_members).await {
                failures = 0;
                tokio::select! {
                    biased;
                    _ = pods.recv() => {}
                    () = relevant_change(cluster, &mut services) => {}
                    () = opened => {}
                }
            } else {
                failures += 1;
                sleep(RETRY.after(failures)).await;
            }
        }
    }

    /// Returns whether every write succeeded.
    async fn release_pods(&self, context: &Context, uses_members: bool) -> bool {
        let (cluster, mut has_succeeded) = (context.cluster(), true);
        for pod in cluster.pods.waiting() {
            let (ours, others): (Vec<_>, Vec<_>) = cluster
                .pods
                .services_of(&pod)
                .into_iter()
                .partition(|it| ownership::duty(it, &cluster.classes) == Some(Duty::Serve));
            // A controller of ours for another class of Services sees to the pods of those.
            let is_anothers = |it: &Arc<Service>| {
                SERVED_CLASS.get(&it.metadata).is_some() && !cluster.classes.covers(it)
            };
            let is_held = match ours.is_empty() {
                true => others.iter().any(is_anothers),
                false => uses_members && ours.iter().any(|service| self.holds(service, &pod)),
            };
            if !is_held && let Err(error) = release(cluster, &pod).await {
                context.log.failure(context.name, &pod.metadata.key(), &error);
                has_succeeded = false;
            }
        }
        has_succeeded
    }

    fn holds(&self, service: &Service, pod: &Pod) -> bool {
        let is_refused =
            status::condition(service).is_some_and(|it| it.reason == INVALID_CONFIGURATION);
        let has_node = |open: &NodeNames| pod.serves_on().is_some_and(|node| open.contains(node));
        !is_refused
            && !ownership::is_paused(service)
            && !self.0.locked().get(&service.key()).is_some_and(has_node)
    }
}

/// Waits for a change of a Service that selects a waiting pod, or did so until then.
async fn relevant_change(cluster: &Cluster, services: &mut UnboundedReceiver<Change<Service>>) {
    let selects = |service: &Arc<Service>| {
        is_local_balancer(service) && cluster.pods.of(service).iter().any(|pod| pod.is_waiting())
    };
    // The store outlives the controller, so the channel never closes.
    while services.recv().await.is_some_and(|it| !it.old.iter().chain(&it.new).any(selects)) {}
}

async fn release(cluster: &Cluster, pod: &Pod) -> Result<()> {
    let patch = json!({"status": {"conditions": [{
        "type": GATE,
        "status": "True",
        "reason": "NothingToWaitFor",
        "message": "No load balancer needs a further change for this pod",
        "lastTransitionTime": format!("{:.0}", crate::now()),
    }]}});
    match cluster.pods.store.patch_status(pod, Patch::Strategic(patch)).await {
        Err(error) if !error.is_not_found() => Err(error.context("opening the readiness gate")),
        _ => Ok(()),
    }
}
