//! What has to work on a real node, from `helm install` to the Go controller's manifest.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use sandbox::objects::{addresses, condition, ingress, is_initialized, merged, text, uid};
use sandbox::{Access, Machine, Options, until};
use serde_json::{Map, Value, json};

use super::control_loops::ControlLoops;
use super::dns::API_HOST;
use super::node::{self, API_CERTIFICATE, Node, Site};
use super::output;
use super::registry::Registry;
use super::release::{CONFIG_FOLDER, PODS, Release, env_entries};
use crate::provider::Provider;

const CONTROLLERS: &str =
    "deployment,replicaset,serviceaccount,root-ca-cert-publisher,garbagecollector,nodelifecycle";
const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";

pub async fn run(provider: Provider, binary: PathBuf) -> Result<()> {
    let start = Instant::now();
    let registry = Registry::with_release(provider, binary).await?;
    let cluster = node::control_plane().await?;
    let cloud = provider.simulator(Options::default(), &cluster).await?;
    let machine = cloud.add_machine("node-1").await?;
    // As a cloud controller first meets a cluster, it has no pod network and no service proxy.
    output(Command::new("ip").args(["address", "add", &machine.address, "dev", "lo"]))?;
    let site = Site {
        command: &|program| Command::new(program),
        kubeconfig: &cluster.admin_kubeconfig(),
        pod_network: None,
    };
    let node = Node::start(&machine, &cloud.node(&machine), &[], site).await?;
    let control_loops =
        ControlLoops::start(&cluster, CONTROLLERS, API_CERTIFICATE.as_ref()).await?;
    let scenario = Scenario {
        release: Release { cluster: &cluster, cloud: &*cloud, chart: &registry.chart },
        provider,
        machine,
        start,
    };
    let outcome = scenario.run().await;
    if outcome.is_err() {
        eprintln!("{}{}", node.logs(), control_loops.logs());
    }
    outcome
}

struct Scenario<'a> {
    release: Release<'a>,
    provider: Provider,
    machine: Machine,
    start: Instant,
}

impl Scenario<'_> {
    async fn run(&self) -> Result<()> {
        self.bootstrap().await?;
        let address = self.serve("web").await?;
        self.passed(&format!("a Service gets the address {address}"));
        self.release.check_as_the_notes_say().await?;
        self.passed("`check` passes in the pod, as the chart's notes run it");
        if self.release.cloud.abilities().credentials {
            self.rotate_credentials().await?;
        }
        self.upgrade(&address).await?;
        if self.provider == Provider::Harvester {
            self.read_host_file().await?;
        }
        self.clean_up("web").await?;
        self.passed("deleting the Service cleans the cloud");
        let pod = self.release.pod().await?;
        self.verify_certificates(&pod).await?;
        self.release.uninstall().await?;
        self.run_go_manifest(&pod).await
    }

    fn passed(&self, what: &str) {
        println!("ok {:>4} s  {what}", self.start.elapsed().as_secs());
    }

    async fn bootstrap(&self) -> Result<()> {
        let (cluster, Machine { name, address, provider_id }) =
            (self.release.cluster, &self.machine);
        let waits =
            |node: &Value| !is_initialized(node) && condition(node, "Ready")["status"] == "False";
        cluster.wait_node(name, "registers, tainted and NotReady", waits).await?;
        self.passed("the kubelet registers a tainted Node with no pod network");

        self.release.deploy("install", json!({})).await?;
        self.release.pod().await?;
        self.passed("`helm install --wait` from the registry gives a Ready pod, which finds the API server by DNS");

        let node = cluster.initialized(name).await?;
        ensure!(node["spec"]["providerID"] == **provider_id, "wrong provider ID: {}", node["spec"]);
        ensure!(
            addresses(&node, "InternalIP") == [address],
            "wrong addresses: {}",
            node["status"]["addresses"]
        );
        self.passed(&format!("the Node is initialised as {provider_id}"));
        Ok(())
    }

    /// Creates a Service, and returns its address once the cloud agrees with it.
    async fn serve(&self, name: &str) -> Result<String> {
        let Release { cluster, cloud, .. } = self.release;
        let service = cluster.add_service(&cloud.service(name)).await?;
        let address = cluster.served(name).await?;
        let balancers = cloud.balancers(&cluster.load_balancer_services().await?).await?;
        let ours =
            balancers.iter().filter(|balancer| balancer.owner.as_deref() == Some(uid(&service)));
        ensure!(
            ours.map(|balancer| balancer.address.as_ref()).eq([Some(&address)]),
            "{address} is not {balancers:?}"
        );
        Ok(address)
    }

    /// Deletes the last Service.
    async fn clean_up(&self, name: &str) -> Result<()> {
        let Release { cluster, cloud, .. } = self.release;
        cluster.remove_service(name).await?;
        until("the cloud is clean", || async {
            let (balancers, leftovers) = (cloud.balancers(&[]).await?, cloud.leftovers().await?);
            ensure!(
                balancers.is_empty() && leftovers.is_empty(),
                "it holds {balancers:?} and {leftovers:?}"
            );
            Ok(true)
        })
        .await
    }

    async fn rotate_credentials(&self) -> Result<()> {
        let Release { cluster, cloud, .. } = self.release;
        let before = self.release.pod().await?;
        cloud.rotate_credentials().await?;
        self.release.deploy("upgrade", json!({})).await?;
        cloud.revoke_old_credentials().await?;
        self.serve("after-rotation").await?;
        cluster.remove_service("after-rotation").await?;
        ensure!(
            uid(&self.release.pod().await?) == uid(&before),
            "new credentials replaced the pod"
        );
        self.passed("new credentials reach the running pod");
        Ok(())
    }

    async fn upgrade(&self, address: &str) -> Result<()> {
        let cluster = self.release.cluster;
        let before = self.release.pod().await?;
        self.release.deploy("upgrade", json!({"logging": {"verbosity": 2}})).await?;
        ensure!(uid(&self.release.pod().await?) != uid(&before), "the upgrade left the old pod");
        // Only the new pod can serve this one, so it has the Lease and has seen the first.
        self.serve("after-upgrade").await?;
        cluster.remove_service("after-upgrade").await?;
        let web = cluster.service("web").await?;
        ensure!(ingress(&web) == [address], "the address became {:?}", ingress(&web));
        self.passed("`helm upgrade` replaces the pod and keeps the address");
        Ok(())
    }

    /// Rancher writes the cloud-config on each host, for root alone.
    async fn read_host_file(&self) -> Result<()> {
        let (Release { cluster, cloud, .. }, path) = (&self.release, "/run/cloud-provider-config");
        let (_, config) = cloud.launch(Path::new(CONFIG_FOLDER), Access::Valid).files.remove(0);
        fs::write(path, config)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        let values = json!({"cloudConfig": {"content": ""}, "cloudConfigPath": path});
        self.release.deploy("upgrade", values).await?;
        let pod = self.release.pod().await?;
        ensure!(
            pod["spec"]["volumes"][0]["hostPath"]["path"] == path,
            "it mounts {}",
            pod["spec"]["volumes"]
        );
        self.serve("from-host-file").await?;
        cluster.remove_service("from-host-file").await?;
        self.passed("the pod reads a cloud-config of mode 0600 from its host");
        Ok(())
    }

    /// A kubeconfig with no authority of its own leaves the decision to the image's CA bundle.
    async fn verify_certificates(&self, controller: &Value) -> Result<()> {
        let cluster = self.release.cluster;
        let identity =
            cluster.sign_in("kube-system", text(&controller["spec"]["serviceAccountName"])).await?;
        let server = format!("https://{API_HOST}:{}", self.release.api_port()?);
        let kubeconfig = sandbox::kubeconfig(&server, "", &identity.token, "default");
        let mut kubeconfig: Value = serde_json::from_str(&kubeconfig)?;
        kubeconfig["clusters"][0]["cluster"] = json!({"server": server});
        fs::write("/run/no-authority.json", kubeconfig.to_string())?;

        let mut spec = one_off(controller);
        mount(&mut spec, "/run/no-authority.json", "/kubeconfig");
        let args = &mut spec["containers"][0]["args"];
        *args =
            [&[json!("check"), json!("--kubeconfig=/kubeconfig")], sandbox::objects::items(args)]
                .concat()
                .into();
        let refused = self.run_to_end("public-roots", &spec).await?;
        let words = text(&refused["message"]);
        ensure!(
            refused["exitCode"] == 1 && words.contains("UnknownIssuer"),
            "an unknown issuer gave {refused}"
        );

        mount(&mut spec, API_CERTIFICATE, "/etc/ssl/certs/ca-certificates.crt");
        let trusted = self.run_to_end("own-roots", &spec).await?;
        ensure!(trusted["exitCode"] == 0, "a trusted issuer gave {trusted}");
        self.passed("the image's CA bundle refuses an unknown issuer, and can be replaced");
        Ok(())
    }

    /// Runs a pod, and returns how its container ended.
    async fn run_to_end(&self, name: &str, spec: &Value) -> Result<Value> {
        let cluster = self.release.cluster;
        cluster.create(PODS, &json!({"metadata": {"name": name}, "spec": spec})).await?;
        let end =
            |pod: &Value| pod["status"]["containerStatuses"][0]["state"]["terminated"].clone();
        Ok(end(&cluster
            .wait_for(&format!("{PODS}/{name}"), "ends", |pod| end(pod).is_object())
            .await?))
    }

    /// The Go controller's command, flags, account and roles, with our image.
    async fn run_go_manifest(&self, controller: &Value) -> Result<()> {
        let Release { cluster, cloud, .. } = self.release;
        let launch = cloud.launch(Path::new(CONFIG_FOLDER), Access::Valid);
        let files: Map<_, _> =
            launch.files.into_iter().map(|(name, content)| (name, content.into())).collect();
        cluster.create(SECRETS, &json!({"metadata": {"name": "go"}, "stringData": files})).await?;
        let mut env = env_entries(&launch.env);
        env.push(json!({"name": "KUBERNETES_SERVICE_HOST", "value": API_HOST}));
        env.push(json!({"name": "KUBERNETES_SERVICE_PORT", "value": self.release.api_port()?.to_string()}));
        let spec = json!({
            "serviceAccountName": cluster.identity(&cloud.rbac()).await?.name,
            "hostNetwork": true,
            "tolerations": [{"operator": "Exists"}],
            "volumes": [{"name": "config", "secret": {"secretName": "go"}}],
            "containers": [{
                "name": "controller",
                "image": controller["spec"]["containers"][0]["image"],
                "command": [crate::image::go_command(self.provider)],
                "args": launch.args,
                "env": env,
                "volumeMounts": [{"name": "config", "mountPath": CONFIG_FOLDER}],
            }],
        });
        cluster.wait_gone(&format!("{PODS}/{}", sandbox::objects::name(controller))).await?;
        cluster.create(PODS, &json!({"metadata": {"name": "go"}, "spec": spec})).await?;
        self.serve("swapped").await?;
        self.clean_up("swapped").await?;
        self.passed("the image also runs under the Go controller's command, flags and RBAC");
        Ok(())
    }
}

/// The controller's pod spec, for a command that runs once beside it.
fn one_off(controller: &Value) -> Value {
    let serves_nothing =
        json!({"ports": null, "startupProbe": null, "livenessProbe": null, "readinessProbe": null});
    let container = merged(controller["spec"]["containers"][0].clone(), serves_nothing);
    merged(
        controller["spec"].clone(),
        json!({"restartPolicy": "Never", "affinity": null, "containers": [container]}),
    )
}

/// Shows the node's `file` at `path` in the container.
fn mount(spec: &mut Value, file: &str, path: &str) {
    let name = file.replace(['/', '.'], "");
    let push = |list: &mut Value, item| list.as_array_mut().map(|list| list.push(item));
    push(&mut spec["volumes"], json!({"name": name, "hostPath": {"path": file}}));
    push(&mut spec["containers"][0]["volumeMounts"], json!({"name": name, "mountPath": path}));
}
