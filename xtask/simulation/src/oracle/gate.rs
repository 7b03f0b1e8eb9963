//! When a pod's readiness gate may open, and that it does in the end.

use sandbox::objects::{is_gate_open, uid};
use serde_json::Value;

use super::exposure::of_block;
use super::violation::{Kind, Violation};
use super::want::Want;
use super::{Oracle, TIME_TO_NOTICE, View};
use crate::keys::{key_of, node_of, service_of};
use crate::script::{CLUSTERS, Feature};

impl Oracle<'_> {
    /// A controller has just let a pod become Ready.
    pub fn saw_gate_open(&mut self, view: &View, cluster: usize, pod: &Value) {
        let Some(service) = selecting(view, cluster, pod) else { return };
        let Some((want, edited_at)) = self.wants.get(uid(service)) else { return };
        let Some(machine) = view.machines.get(node_of(pod)) else { return };
        let changed_at = self.nodes_changed_at[cluster].max(*edited_at);
        // The gate does not read the cloud again, so it cannot know of a change by hand.
        let could_know =
            view.clusters[cluster].nodes.iter().all(|it| self.node_difference(view, it).is_none())
                && changed_at.elapsed() > TIME_TO_NOTICE
                && self.blind_until < changed_at
                && !self.setup.has(Feature::Drift);
        let address = machine.cloud.address.as_str();
        let must_wait = want.is_local
            && want.is_servable()
            && view.members(cluster, service, want).required.contains(address);
        let mut listeners = of_block(&view.listeners, want.block);
        let lacking =
            listeners.find(|it| it.targets.iter().all(|it| it.ip().to_string() != address));
        if let Some(listener) = lacking.filter(|_| could_know && must_wait) {
            let (cluster, pod, port) = (CLUSTERS[cluster], key_of(pod), listener.address);
            let what =
                format!("{cluster} pod {pod} may be Ready, but {port} does not lead to {address}");
            self.violations.push(Kind::GateEarly.because(what));
        }
    }

    pub(super) fn gate_difference(
        &self,
        view: &View,
        cluster: usize,
        pod: &Value,
    ) -> Option<Violation> {
        let is_starved = |service| {
            self.is_starved(&view.members(cluster, service, &Want::of(service, self.setup)))
        };
        let what = format!("{} pod {} is still held back", CLUSTERS[cluster], key_of(pod));
        (!is_gate_open(pod) && !selecting(view, cluster, pod).is_some_and(is_starved))
            .then(|| Kind::GateStuck.because(what))
    }
}

fn selecting<'a>(view: &'a View, cluster: usize, pod: &Value) -> Option<&'a Value> {
    view.clusters[cluster].services.iter().map(|it| &**it).find(|it| key_of(it) == service_of(pod))
}
