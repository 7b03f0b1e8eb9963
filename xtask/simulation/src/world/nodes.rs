//! What machines, kubelets and their operators do.

use anyhow::Result;
use sandbox::objects::{self, condition, merged, name};
use serde_json::{Value, json};

use super::World;
use crate::keys::{self, annotation};
use crate::oracle::{Machine, is_foreign};
use crate::script::{CLUSTERS, Families, Feature, NodeChange};

const NODE_IP: &str = "alpha.kubernetes.io/provided-node-ip";

pub fn node_name(cluster: usize, number: u8) -> String {
    format!("{}-{number}", CLUSTERS[cluster])
}

impl World<'_> {
    pub(super) async fn change_node(
        &mut self,
        cluster: usize,
        number: u8,
        change: NodeChange,
    ) -> Result<()> {
        let name = node_name(cluster, number);
        let label = |key: &str, is_set: bool| json!({"metadata": {"labels": {key: is_set.then_some("true")}}});
        match change {
            NodeChange::Join(pod_families) => {
                let cloud = self.cloud.add_machine(&name).await?;
                let machine = Machine {
                    cloud,
                    cluster,
                    number,
                    pod_families,
                    is_running: true,
                    is_ready: true,
                };
                self.machines.insert(name, machine);
            }
            NodeChange::JoinForeign { has_id } => {
                let id = json!({"spec": {"providerID": format!("{}{name}", keys::FOREIGN_SCHEME)}});
                let address = json!({"type": "InternalIP", "address": format!("192.0.2.{number}")});
                let node = merged(
                    objects::node(&name),
                    if has_id { id } else { label(keys::UNMANAGED, true) },
                );
                let rest = json!({"spec": {"taints": null}, "status": {"addresses": [address], "images": null}});
                self.clusters[cluster].plane.add_node(&merged(node, rest)).await?;
                self.clusters[cluster].plane.set_ready(&name, number.is_multiple_of(2)).await?;
            }
            _ if !self.machines.contains_key(&name) => return Ok(()),
            NodeChange::Destroy => self.destroy(cluster, &name).await?,
            NodeChange::Readdress => {
                self.oracle.addresses.retired.insert(self.machines[&name].cloud.address.clone());
                let cloud = self.cloud.readdress_machine(&name).await?;
                self.machines.entry(name).and_modify(|machine| machine.cloud = cloud);
                self.publish_files();
            }
            NodeChange::Stop => self.set_state(&name, false, false).await?,
            NodeChange::Unready => self.set_state(&name, true, false).await?,
            NodeChange::Recover => self.set_state(&name, true, true).await?,
            NodeChange::Cordoned(is_set) => {
                self.patch_node(
                    cluster,
                    &name,
                    json!({"spec": {"unschedulable": is_set.then_some(true)}}),
                )
                .await?;
            }
            NodeChange::Excluded(is_set) => {
                self.patch_node(cluster, &name, label(keys::EXCLUDED, is_set)).await?
            }
            NodeChange::InEdgePool(is_set) => {
                self.patch_node(cluster, &name, label(keys::EDGE_POOL, is_set)).await?
            }
        }
        self.report_nodes(cluster).await
    }

    async fn patch_node(&self, cluster: usize, name: &str, patch: Value) -> Result<()> {
        self.clusters[cluster].plane.patch_node(name, &patch).await.map(drop)
    }

    /// A cluster keeps one machine, since a controller that sees none of its own rightly does nothing.
    async fn destroy(&mut self, cluster: usize, name: &str) -> Result<()> {
        let others =
            self.machines.values().filter(|it| it.cluster == cluster && it.cloud.name != name);
        let is_known = |machine: &Machine| {
            self.clusters[cluster]
                .node(&machine.cloud.name)
                .is_some_and(|it| objects::is_initialized(&it))
        };
        if !others.into_iter().any(is_known) {
            return Ok(());
        }
        self.oracle.addresses.retired.extend(self.machines.remove(name).map(|it| it.cloud.address));
        self.cloud.remove_machine(name).await?;
        self.publish_files();
        Ok(())
    }

    async fn set_state(&mut self, name: &str, is_running: bool, is_ready: bool) -> Result<()> {
        let is_running = is_running || !self.cloud.abilities().power_states;
        if self.machines[name].is_running != is_running {
            self.cloud.set_running(name, is_running).await?;
        }
        self.machines
            .entry(name.to_owned())
            .and_modify(|it| (it.is_running, it.is_ready) = (is_running, is_ready));
        Ok(())
    }

    /// Brings the Nodes and the endpoints in line with the machines, as kubelets and the controller
    /// manager do after a change, and after a restore of etcd.
    pub(super) async fn report_nodes(&mut self, index: usize) -> Result<()> {
        let cluster = &self.clusters[index];
        for machine in self.machines.values().filter(|machine| machine.cluster == index) {
            if cluster.node(&machine.cloud.name).is_none() {
                cluster.plane.add_node(&self.new_node(machine)).await?;
            }
        }
        for node in cluster.api.objects("nodes").iter().filter(|node| !is_foreign(node)) {
            let (name, machine) = (name(node), self.machines.get(name(node)));
            let is_ready = machine.is_some_and(|machine| machine.is_ready);
            let is_ours_to_delete =
                node["spec"]["providerID"].is_string() && self.cloud.abilities().removals;
            if machine.is_none() && !is_ours_to_delete {
                cluster.plane.delete_node(name).await?;
            } else if (condition(node, "Ready")["status"] == "True") != is_ready {
                cluster.plane.set_ready(name, is_ready).await?;
            }
            if machine.zip(annotation(node, NODE_IP)).is_some_and(|(it, ip)| it.cloud.address != ip)
            {
                self.patch_node(index, name, json!({"metadata": {"annotations": {NODE_IP: null}}}))
                    .await?;
            }
        }
        self.report_endpoints(index).await
    }

    fn new_node(&self, machine: &Machine) -> Value {
        let Machine { cluster, number, .. } = machine;
        let (v4, v6) = (
            format!("10.{}.{number}.0/24", 244 + cluster),
            format!("fd00:244:0:{cluster}{number:02x}::/64"),
        );
        let networks = self.setup.has(Feature::Routes).then(|| match machine.pod_families {
            Families::V4 => vec![v4],
            Families::V4ThenV6 => vec![v4, v6],
            Families::V6ThenV4 => vec![v6, v4],
        });
        merged(
            self.cloud.node(&machine.cloud),
            json!({"spec": {"podCIDRs": networks}, "status": {"images": null}}),
        )
    }
}
