//! A cluster of four Nodes behind a gateway, one controller, and the one Service of a scenario.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox::objects::{self, addresses, merged};
use sandbox::{Access, ControlPlane, Controller, Options, Stage};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::client::Client;
use super::cloud::Cloud;
use super::gateway::Gateway;
use super::network::{Network, Node, ip};
use super::pod::Pod;
use crate::provider::Provider;

pub const SERVICE: &str = "web";
/// One client in each range that a scenario may list.
pub const CLIENTS: [(&str, [u8; 4]); 3] = [
    ("192.0.2.0/24", [192, 0, 2, 7]),
    ("198.51.100.0/24", [198, 51, 100, 7]),
    ("203.0.113.0/24", [203, 0, 113, 7]),
];
const NODES: usize = 4;
const BALANCER_HOSTS: usize = 32;
const PODS: &str = "/api/v1/namespaces/default/pods";

/// The charts grant these, and the Go controllers' roles do not.
const ENDPOINT_RIGHTS: &str = "
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: endpoints}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [''], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [''], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: endpoints}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: endpoints}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: 'system:serviceaccounts'}]
";

#[derive(Clone)]
pub struct Contender {
    pub title: &'static str,
    pub binary: PathBuf,
    /// False for one that ours is only compared with.
    pub is_judged: bool,
    pub flags: Vec<String>,
}

impl Contender {
    pub fn peer(binary: &Path) -> Self {
        Self { title: "peer", binary: binary.to_owned(), is_judged: false, flags: Vec::new() }
    }

    pub fn listing_every_node(binary: &Path) -> Self {
        let flags = ["--drain-cordoned-nodes=false", "--follow-endpoints=false"].map(String::from);
        Self { title: "ccm, every Node", flags: flags.into(), ..Self::peer(binary) }
    }

    pub fn ours(binary: &Path) -> Self {
        Self { title: "ccm", is_judged: true, ..Self::peer(binary) }
    }
}

#[derive(Clone, Copy)]
pub struct Timing {
    pub job: Duration,
    pub grace: Duration,
}

pub struct World {
    pub cloud: Cloud,
    pub timing: Timing,
    pub contender: Contender,
    pub controller: Option<Controller>,
    pub pods: Vec<Pod>,
    pub nodes: Vec<Node>,
    pub gateway: Gateway,
    pub network: Network,
    pub stage: Arc<Stage>,
    /// The Service as it was last written.
    service: Value,
    nodes_made: u8,
    pods_made: u8,
}

impl World {
    pub async fn start(cloud: Cloud, timing: Timing, contender: Contender) -> Result<Self> {
        let options = Options {
            job_time: timing.job,
            has_kube_vip: true,
            has_usual_node_ports: true,
            has_routes: cloud.has_routes,
            ..Options::default()
        };
        let stage: Arc<Stage> = cloud.provider.stage(&contender.binary, options).await?.into();
        stage.cluster.identity(&(stage.cloud.rbac() + ENDPOINT_RIGHTS)).await?;
        let router = stage.cloud.add_machine("gateway").await?.address.parse()?;
        // Rancher puts a balancer on the first host that has its ports free. The gateway takes that
        // host's address, so the host must not be a Node.
        if cloud.provider == Provider::Rancher {
            for number in 0..BALANCER_HOSTS {
                stage.cloud.add_machine(&format!("gateway-{number}")).await?;
            }
        }
        let lag = if cloud.lags { timing.job } else { Duration::ZERO };
        let mut world = Self {
            cloud,
            timing,
            contender,
            controller: None,
            pods: Vec::new(),
            nodes: Vec::new(),
            gateway: Gateway::start(stage.clone(), cloud.uses_haproxy, lag),
            network: Network::start(&stage.cluster, router).await?,
            stage,
            service: Value::Null,
            nodes_made: 0,
            pods_made: 0,
        };
        world.reset().await?;
        Ok(world)
    }

    pub fn cluster(&self) -> &ControlPlane {
        &self.stage.cluster
    }

    pub fn spawn(&self, contender: &Contender, flags: &[&str]) -> Result<Controller> {
        let mut invocation = self.stage.invocation(Access::Valid).args(&["--leader-elect=false"]);
        invocation.binary.clone_from(&contender.binary);
        invocation.args.extend(contender.flags.iter().cloned());
        invocation.args(flags).spawn()
    }

    /// Leaves the contender running, with four Nodes and no Service.
    pub async fn reset(&mut self) -> Result<()> {
        self.gateway.check().await.context("the data path has stopped")?;
        if self.controller.is_none() {
            self.controller = Some(self.spawn(&self.contender, &[])?);
        }
        let path = format!("{}/{SERVICE}", sandbox::SERVICES);
        self.cluster().delete(&path).await?;
        let is_gone = async || {
            ensure!(self.cluster().find(&path).await?.is_none(), "it is not");
            Ok(())
        };
        self.until("the Service is gone", is_gone).await?;
        self.pods.clear();
        while self.nodes.len() > NODES {
            self.remove_node(NODES).await?;
        }
        while self.nodes.len() < NODES {
            self.add_node().await?;
        }
        Ok(())
    }

    pub async fn add_node(&mut self) -> Result<()> {
        self.nodes_made += 1;
        let name = format!("node-{}", self.nodes_made);
        let machine = self.stage.join(&name).await?;
        let has_address = |node: &Value| !addresses(node, "InternalIP").is_empty();
        self.cluster().wait_node(&name, "has an address", has_address).await?;
        let node = self.network.connect(machine, self.nodes_made).await?;
        if !self.cloud.has_routes {
            ip(&format!("route replace {} via {}", node.pod_range(), node.machine.address))?;
        }
        self.nodes.push(node);
        Ok(())
    }

    pub async fn remove_node(&mut self, index: usize) -> Result<()> {
        let node = self.nodes.remove(index);
        self.cluster().delete_node(node.name()).await?;
        self.stage.cloud.remove_machine(node.name()).await
    }

    /// Creates the Service, with a pod on each of these Nodes, and waits until it has settled.
    pub async fn deploy(&mut self, patch: Value, nodes: &[usize]) -> Result<Client> {
        let mut sample = self.stage.cloud.service(SERVICE);
        sample["spec"]["selector"].take();
        self.service = merged(sample, patch);
        for &node in nodes {
            self.start_pod(node).await?;
        }
        self.cluster().add_service(&self.service).await?;
        let address =
            self.until("the Service has an address", async || self.address().await).await?;
        let port = &self.service["spec"]["ports"][0];
        let number = port["port"].as_u64().context("no port")?.try_into()?;
        let mut client = Client::new(CLIENTS[0].1.into(), SocketAddr::new(address, number));
        if port["protocol"] == "UDP" {
            client = client.over_udp().await?;
        }
        self.until("the Service responds", async || client.request().await).await?;
        self.quiet().await;
        self.gateway.restart_checks().await;
        Ok(client)
    }

    pub async fn address(&self) -> Result<IpAddr> {
        let service = self.cluster().service(SERVICE).await?;
        Ok(objects::ingress(&service).first().context("it has no address")?.parse()?)
    }

    pub async fn edit(&mut self, patch: Value) -> Result<Value> {
        self.service = self.cluster().patch_service(SERVICE, &patch).await?;
        Ok(self.service.clone())
    }

    pub async fn edit_spec(&mut self, spec: Value) -> Result<Value> {
        self.edit(json!({"spec": spec})).await
    }

    pub async fn start_pod(&mut self, node: usize) -> Result<()> {
        self.pods_made += 1;
        let pod = Pod::start(&self.nodes[node], self.pods_made, self.cluster().dir()).await?;
        if self.has_gate() {
            self.pass_gate(&pod).await?;
        }
        self.pods.push(pod);
        self.publish().await
    }

    /// A Service has a selector only if its pods list the readiness gate.
    fn has_gate(&self) -> bool {
        self.service["spec"]["selector"].is_object()
    }

    /// Creates the pod's object, and waits until its gate opens. Other pods may exit meanwhile.
    async fn pass_gate(&mut self, pod: &Pod) -> Result<()> {
        let objects::Endpoint { address, node, .. } = &pod.endpoint;
        let (path, deadline) = (format!("{PODS}/{address}"), Instant::now() + self.patience());
        self.cluster().create(PODS, &objects::gated_pod(address, SERVICE, node)).await?;
        self.cluster().patch(&format!("{path}/status"), &objects::containers_ready()).await?;
        while !self.cluster().find(&path).await?.is_some_and(|pod| objects::is_gate_open(&pod)) {
            ensure!(Instant::now() < deadline, "the gate of pod {address} has not opened");
            self.stop_pods_until(Some(Instant::now())).await?;
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    /// Marks the oldest pod that is ready as terminating.
    pub async fn terminate_pod(&mut self) -> Result<()> {
        let pod = self.pods.iter_mut().find(|pod| !pod.endpoint.is_terminating);
        let pod = pod.context("no pod is ready")?;
        (pod.endpoint.is_terminating, pod.exits_at) =
            (true, Some(Instant::now() + self.timing.grace));
        let path = format!("{PODS}/{}", pod.endpoint.address);
        if self.has_gate() {
            self.cluster().delete(&path).await?;
        }
        self.publish().await
    }

    pub fn next_exit(&self) -> Option<Instant> {
        self.pods.first()?.exits_at
    }

    /// Stops each terminating pod at its time, unless that is after `limit`.
    pub async fn stop_pods_until(&mut self, limit: Option<Instant>) -> Result<()> {
        while let Some(exit) = self.next_exit().filter(|at| limit.is_none_or(|it| *at <= it)) {
            tokio::time::sleep_until(exit).await;
            self.stop_pod().await?;
        }
        Ok(())
    }

    /// The oldest pod leaves the EndpointSlice, and exits a moment later.
    pub async fn stop_pod(&mut self) -> Result<()> {
        let _pod = self.pods.remove(0);
        self.publish().await?;
        sleep(Duration::from_millis(300)).await;
        Ok(())
    }

    async fn publish(&self) -> Result<()> {
        let endpoints: Vec<_> = self.pods.iter().map(|pod| pod.endpoint.clone()).collect();
        self.cluster().apply(&objects::endpoint_slice(&self.service, &endpoints)).await.map(drop)
    }

    /// Waits until the controller has written nothing for longer than a job and its polling take.
    pub async fn quiet(&self) {
        let writes = || self.stage.cloud.traffic().writes().len();
        loop {
            let before = writes();
            sleep(self.timing.job * 2 + Duration::from_secs(1)).await;
            if writes() == before {
                return;
            }
        }
    }

    /// As long as ten jobs and some slack take.
    fn patience(&self) -> Duration {
        self.timing.job * 10 + Duration::from_secs(30)
    }

    /// Repeats `attempt` until it succeeds.
    pub async fn until<T>(&self, what: &str, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        sandbox::until_ok_within(self.patience(), what, || attempt()).await
    }

    pub fn last_words(&self) -> String {
        let log = self.controller.as_ref().map(|controller| controller.log_tail(15));
        format!("{:#?}\n{}", self.stage.cloud.listeners(), log.unwrap_or_default())
    }
}
