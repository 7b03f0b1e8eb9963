//! Real kubelets on the Nodes of a world, and what a chart's pods need in order to run there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use sandbox::objects::{items, text};
use sandbox::{Access, yaml_documents};
use serde_json::json;

use super::kube_vip::Release;
use super::world::World;
use crate::e2e::{self, CNI_PLUGINS, ControlLoops, Site};
use crate::image::{File, digest, pack};
use crate::isolation::output;
use crate::provider::Provider;

const CONTROLLERS: &str = "deployment,replicaset,daemonset,endpoint,endpointslice,namespace,\
                           garbagecollector,serviceaccount,root-ca-cert-publisher";

/// Gets all that they need, while there is a network.
pub async fn prepare() -> Result<()> {
    let has_plugins = Path::new(CNI_PLUGINS).join("ptp").is_file();
    ensure!(has_plugins, "this needs the package containernetworking-plugins");
    e2e::prepare().await
}

pub struct Kubelets {
    pub nodes: Vec<e2e::Node>,
    control_loops: ControlLoops,
}

impl Kubelets {
    /// Gives the first `count` Nodes a kubelet that has these images, and a pod network.
    pub async fn start(world: &World, count: usize, images: &[PathBuf]) -> Result<Self> {
        let (cluster, gateway) = (world.cluster(), world.network.gateway);
        let api_server = json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "namespace": "default",
                "name": "kubernetes",
                "labels": {"kubernetes.io/service-name": "kubernetes"},
            },
            "addressType": "IPv4",
            "endpoints": [{"addresses": [gateway]}],
            "ports": [{"name": "https", "port": 6443}],
        });
        cluster.apply(&api_server).await?;
        let mut nodes = Vec::new();
        for node in &world.nodes[..count] {
            let site = Site {
                command: &|program| node.command(program),
                kubeconfig: &world.network.kubeconfig,
                pod_network: Some((node.pod_range(), gateway)),
            };
            let sample = world.stage.cloud.node(&node.machine);
            nodes.push(e2e::Node::start(&node.machine, &sample, images, site).await?);
        }
        let authority = cluster.dir().join("ca.crt");
        Ok(Self {
            nodes,
            control_loops: ControlLoops::start(cluster, CONTROLLERS, &authority).await?,
        })
    }

    /// The last words of every program and container, to explain a failure.
    pub fn logs(&self) -> String {
        self.nodes.iter().map(e2e::Node::logs).chain([self.control_loops.logs()]).collect()
    }
}

/// Takes the world's controller and its account away, and has the Nodes wait to be initialised again.
pub async fn make_way_for_chart(world: &mut World) -> Result<()> {
    world.controller = None;
    let (cluster, cloud) = (world.cluster(), &world.stage.cloud);
    for object in yaml_documents(&cloud.rbac())? {
        cluster.delete(&cluster.path_of(&object).await?).await?;
    }
    for node in &world.nodes {
        let taints = cloud.node(&node.machine)["spec"]["taints"].take();
        cluster.patch_node(node.name(), &json!({"spec": {"taints": taints}})).await?;
    }
    Ok(())
}

/// Leads the Nodes to the simulator, and to `more` ports of the gateway's loopback. The simulator's
/// certificate names no other address.
pub fn share_loopback(world: &World, more: &[&str]) -> Result<()> {
    let (launch, gateway) =
        (world.stage.cloud.launch("/".as_ref(), Access::Valid), world.network.gateway);
    let texts = launch.files.iter().chain(&launch.env).map(|(_, text)| text.as_str());
    let after_host =
        texts.chain(more.iter().copied()).flat_map(|it| it.split("127.0.0.1:").skip(1));
    let ports = after_host.filter_map(|rest| rest.split(|it: char| !it.is_ascii_digit()).next());
    let ports = Vec::from_iter(BTreeSet::from_iter(ports)).join(", ");
    if ports.is_empty() {
        return Ok(());
    }
    let redirect = |mut shell: Command, hook, from: &str, to: &str| {
        let rules = format!(
            "table ip loopback {{
               chain to {{ type nat hook {hook} priority -110; ip daddr {from} tcp dport {{ {ports} }} dnat to {to}; }}
               chain from {{ type nat hook postrouting priority 90; ip daddr {gateway} tcp dport {{ {ports} }} masquerade; }}
             }}\n"
        );
        let script =
            r#"echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet && echo "$0" | nft -f -"#;
        output(shell.args(["-c", script, &rules])).map(drop)
    };
    for node in &world.nodes {
        redirect(node.command("sh"), "output", "127.0.0.1", &gateway.to_string())?;
    }
    redirect(Command::new("sh"), "prerouting", &gateway.to_string(), "127.0.0.1")
}

/// The image that the provider's chart names for kube-vip, made of this program.
pub async fn kube_vip_image(provider: Provider, program: &Path) -> Result<PathBuf> {
    let release = Release::render(provider, json!({})).await?;
    image_of(program, text(&items(&release.pod("DaemonSet")?["containers"])[0]["image"]))
}

/// An archive as `docker save` writes it, with a program of any size and the libraries that it needs.
pub fn image_of(program: &Path, name: &str) -> Result<PathBuf> {
    let mut files = BTreeMap::from([("/program".into(), File::Program(fs::read(program)?))]);
    // `ldd` fails on a static program.
    let libraries = output(Command::new("ldd").arg(program)).unwrap_or_default();
    for path in libraries.split_whitespace().filter(|word| word.starts_with('/')) {
        files.insert(path.into(), File::Program(fs::read(path)?));
    }
    let layer = pack(&files)?;
    let config = json!({
        "os": "linux",
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "config": {"Entrypoint": ["/program"]},
        "rootfs": {"type": "layers", "diff_ids": [digest(&layer)]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
    let parts = [
        ("manifest.json", manifest.to_string().into()),
        ("config.json", config.to_string().into()),
        ("layer.tar", layer),
    ];
    let archive = PathBuf::from(format!("/run/{}.tar", name.replace('/', "_")));
    fs::write(&archive, pack(&parts.map(|(path, data)| (path.into(), File::Data(data))).into())?)?;
    Ok(archive)
}
