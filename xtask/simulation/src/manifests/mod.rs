//! Manifests, from a pull request to the cloud: each provider's whole program, in memory.

mod gate;
mod ingress;
mod members;

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use ccm_core::testing::{Exit, Host, Process};
use sandbox::objects::{Endpoint, condition, endpoint_slice};
use sandbox::{Access, ControlPlane, Options, Run, Scratch, Simulator, kubeconfig};
use serde_json::Value;

use crate::provider::Provider;

const FILES: &str = "/simulated/ccm";
const NODE: &str = "worker";
/// Longer than any simulated cloud takes to serve a Service.
const SETTLING: Duration = Duration::from_secs(90);

/// A cluster with one Node, its cloud, and a machine on which the provider's program can run.
struct Site {
    provider: Provider,
    cluster: ControlPlane,
    cloud: Box<dyn Simulator>,
    host: Host,
    flags: Vec<String>,
    /// The path of the cloud-config on that machine.
    config: String,
    manifests: Scratch,
    _run: Run,
}

impl Site {
    async fn new(provider: Provider) -> Result<Self> {
        let (run, cluster) = (Run::begin(), ControlPlane::in_memory()?);
        let options = Options { has_own_control_plane: true, ..Options::default() };
        let cloud = provider.start_cloud(options, 2, &cluster).await?;
        let machine = cloud.add_machine(NODE).await?;
        cluster.add_node(&cloud.node(&machine)).await?;
        let launch = cloud.launch(Path::new(FILES), Access::Valid);
        let host = Host::new(run.network(), sandbox::now());
        let host =
            launch.env.into_iter().fold(host, |host, (key, value)| host.with_env(key, value));
        let config = format!("{FILES}/{}", launch.files[0].0);
        launch
            .files
            .into_iter()
            .for_each(|(name, text)| host.write_file(format!("{FILES}/{name}"), text));
        let access = kubeconfig(cluster.url(), cluster.ca_pem(), cluster.admin_token(), "default");
        host.write_file("/kubeconfig", access);
        let flags = [launch.args, vec!["--kubeconfig=/kubeconfig".to_owned()]].concat();
        let manifests = Scratch::new()?;
        Ok(Self { provider, cluster, cloud, host, flags, config, manifests, _run: run })
    }

    fn start(&self, words: &[&str]) -> Process {
        let flags = self.flags.iter().map(String::as_str);
        self.host.start(self.provider.app(), words.iter().copied().chain(flags))
    }

    /// It returns once the Node can be a member.
    async fn start_controller(&self) -> Result<Process> {
        let controller = self.start(&["--leader-elect=false"]);
        self.cluster.initialized(NODE).await.map(|_| controller)
    }

    /// Runs a command on a file of these manifests.
    async fn run(&self, words: &[&str], manifests: &[&Value]) -> Result<Exit> {
        let text = String::from_iter(manifests.iter().map(|it| format!("---\n{it}\n")));
        let file = format!("--filename={}", self.manifests.write("all.yaml", text)?.display());
        Ok(self.start(&[words, &[&file]].concat()).await)
    }

    /// The output of such a command, whose exit code must be `code`.
    async fn gate(&self, words: &[&str], manifests: &[&Value], code: u8) -> Result<String> {
        let exit = self.run(words, manifests).await?;
        ensure!(
            exit.code == code,
            "{}: {words:?} should end with {code}: {exit:#?}",
            self.provider
        );
        Ok(exit.stdout)
    }

    /// Creates a Service that has a ready pod, and returns it once the controller has had its time.
    async fn create(&self, manifest: &Value) -> Result<Value> {
        let service = self.cluster.add_service(manifest).await?;
        let pod =
            Endpoint { address: "10.244.0.5".into(), node: NODE.into(), is_terminating: false };
        let slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
        self.cluster.create(slices, &endpoint_slice(&service, &[pod])).await?;
        tokio::time::sleep(SETTLING).await;
        self.cluster.service(sandbox::objects::name(&service)).await
    }

    async fn warnings(&self, name: &str) -> Result<Vec<String>> {
        let events = self.cluster.events(name).await?.into_iter();
        Ok(events.filter(|it| it.kind == "Warning").map(|it| it.message).collect())
    }
}

fn is_ready(service: &Value) -> bool {
    condition(service, "LoadBalancerReady")["status"] == "True"
}
