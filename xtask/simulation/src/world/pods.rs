//! What the scheduler, the kubelets and the EndpointSlice controller do for the Services' pods.

use anyhow::Result;
use sandbox::objects::{self, Endpoint, endpoint_slice, is_gate_open, items, name};
use serde_json::{Value, json};

use super::World;
use super::nodes::node_name;
use super::services::metadata;
use crate::keys::{key_of, namespace, node_of, service_of};
use crate::script::Key;

impl World<'_> {
    pub(super) async fn move_pods(&mut self, cluster: usize, key: Key, nodes: &[u8]) -> Result<()> {
        self.clusters[cluster].pods.insert(key, nodes.to_vec());
        self.report_endpoints(cluster).await
    }

    /// A pod is an endpoint only while its Node is Ready, and once its gate is open.
    pub(super) async fn report_endpoints(&self, index: usize) -> Result<()> {
        let cluster = &self.clusters[index];
        for (key, numbers) in &cluster.pods {
            let machines =
                numbers.iter().filter_map(|it| self.machines.get(&node_name(index, *it)));
            let mut endpoints =
                Vec::from_iter(machines.filter(|it| it.is_ready).map(|it| Endpoint {
                    address: format!("10.244.{}.5", it.number),
                    node: it.cloud.name.clone(),
                    is_terminating: false,
                }));
            let owner = json!({"metadata": metadata(key)});
            if self.setup.has_gates {
                let ready = self.run_pods(index, &owner, &endpoints).await?;
                endpoints.retain(|endpoint| ready.contains(&endpoint.node));
            }
            let slice = endpoint_slice(&owner, &endpoints);
            let all = format!(
                "/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices",
                namespace(&owner)
            );
            match cluster.api.objects("endpointslices").iter().find(|slice| key_of(slice) == *key) {
                None => drop(cluster.plane.create(&all, &slice).await?),
                Some(old) if items(&old["endpoints"]) == items(&slice["endpoints"]) => {}
                Some(_) => {
                    drop(cluster.plane.patch(&format!("{all}/{}", name(&owner)), &slice).await?)
                }
            }
        }
        Ok(())
    }

    /// Leaves `owner` with one pod for each endpoint, and returns the Nodes of those that are Ready.
    async fn run_pods(
        &self,
        index: usize,
        owner: &Value,
        wanted: &[Endpoint],
    ) -> Result<Vec<String>> {
        let (cluster, all) =
            (&self.clusters[index], format!("/api/v1/namespaces/{}/pods", namespace(owner)));
        let mut pods = cluster.api.objects("pods");
        pods.retain(|pod| service_of(pod) == key_of(owner));
        let is_wanted = |pod: &Value| wanted.iter().any(|it| it.node == node_of(pod));
        for pod in pods.iter().filter(|pod| !is_wanted(pod)) {
            cluster.plane.delete(&format!("{all}/{}", name(pod))).await?;
        }
        for Endpoint { node, .. } in wanted {
            let pod = objects::gated_pod(&format!("{}-{node}", name(owner)), name(owner), node);
            if cluster.plane.find(&format!("{all}/{}", name(&pod))).await?.is_none() {
                cluster.plane.create(&all, &pod).await?;
                let status = format!("{all}/{}/status", name(&pod));
                cluster.plane.patch(&status, &objects::containers_ready()).await?;
            }
        }
        Ok(pods.iter().filter(|pod| is_gate_open(pod)).map(|pod| node_of(pod).to_owned()).collect())
    }
}
