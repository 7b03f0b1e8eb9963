//! The last step of the READMEs, with the chart's DaemonSet and a web server as pods on a real kubelet.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use sandbox::objects::{ingress, name};
use sandbox::programs;
use serde_json::{Value, json};

use crate::e2e::{self, CNI_CONFIGS, Site};
use crate::image::{Binary, Contents, File, Image, Name};
use crate::isolation::output;
use crate::traffic::kube_vip::Release;
use crate::traffic::world::World;

const CONTROLLERS: &str =
    "deployment,replicaset,daemonset,endpointslice,serviceaccount,root-ca-cert-publisher";
/// It stands in for nginx, since nothing can be pulled here.
const IMAGE: &str = "localhost/web:1";
const SERVER: &str = r#"
use std::io::{Read, Write};
fn main() {
    for mut client in std::net::TcpListener::bind("0.0.0.0:8080").unwrap().incoming().flatten() {
        client.read(&mut [0; 1024]).and_then(|_| client.write(b"HTTP/1.0 200 OK\r\n\r\nhello")).ok();
    }
}"#;

/// The chart's values for a kube-vip that is mounted into the web server's image, which is not root's.
pub fn values() -> Value {
    let (repository, tag) = IMAGE.split_once(':').unwrap_or_default();
    json!({
        "apiServer": {"host": "127.0.0.1", "port": 6443},
        "kube-vip": {
            "image": {"repository": repository, "tag": tag},
            "securityContext": {"runAsUser": 0},
        },
    })
}

pub async fn run(world: &World, release: &Release, kube_vip: &Path) -> Result<()> {
    let kubelet = start_kubelet(world).await?;
    let outcome = follow_readme(world, release, kube_vip).await;
    outcome.inspect_err(|_| eprintln!("{}\n{}", kubelet.logs(), world.last_words()))
}

async fn follow_readme(world: &World, release: &Release, kube_vip: &Path) -> Result<()> {
    let cluster = world.cluster();
    for object in release.0.iter().filter(|it| name(it).ends_with("kube-vip")) {
        let mut object = object.clone();
        if object["kind"] == "DaemonSet" {
            let (pod, path) = (&mut object["spec"]["template"]["spec"], kube_vip.canonicalize()?);
            pod["volumes"] = json!([{"name": "program", "hostPath": {"path": path}}]);
            pod["containers"][0]["volumeMounts"] =
                json!([{"name": "program", "mountPath": "/program"}]);
        }
        cluster.apply(&object).await?;
    }
    let kubectl = programs::find("kubectl").await?;
    for words in [
        &format!("create deployment web --image={IMAGE}"),
        "expose deployment web --type=LoadBalancer --port=80 --target-port=8080",
        "wait service/web --for=condition=LoadBalancerReady --timeout=5m",
    ] {
        let mut command = tokio::process::Command::new(&kubectl);
        command.env("HOME", "/run").env("KUBECONFIG", cluster.admin_kubeconfig());
        ensure!(command.args(words.split(' ')).status().await?.success(), "kubectl {words} failed");
    }
    let url = format!("http://{}", ingress(&cluster.service("web").await?).concat());
    let curl = async || output(Command::new("curl").args(["--silent", "--max-time", "2", &url]));
    let page = world.until("the address answers", curl).await?;
    ensure!(page == "hello", "it answers {page:?}");
    println!("ok: kube-vip runs as a pod from the chart, and `curl {url}` answers");
    Ok(())
}

/// Only the first Node gets one.
async fn start_kubelet(world: &World) -> Result<e2e::Node> {
    let (cluster, node) = (world.cluster(), &world.nodes[0]);
    let taint = json!({"spec": {"taints": [{"key": "no-kubelet", "effect": "NoSchedule"}]}});
    for other in &world.nodes[1..] {
        cluster.patch_node(other.name(), &taint).await?;
    }
    let ipam =
        json!({"type": "host-local", "subnet": node.pod_range(), "routes": [{"dst": "0.0.0.0/0"}]});
    let network = json!({"cniVersion": "1.0.0", "name": "pods", "type": "ptp", "ipam": ipam});
    fs::create_dir_all(CNI_CONFIGS)?;
    fs::write(Path::new(CNI_CONFIGS).join("pods.conf"), network.to_string())?;
    // The API server's certificate is for 127.0.0.1, so the Node must reach it under that address.
    let rules = format!(
        "table ip api {{
           chain out {{ type nat hook output priority -110; ip daddr 127.0.0.1 tcp dport 6443 dnat to {}; }}
           chain post {{ type nat hook postrouting priority 90; ip saddr 127.0.0.1 tcp dport 6443 masquerade; }}
         }}\n",
        world.network.gateway
    );
    let script = r#"echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet && echo "$0" | nft -f -"#;
    output(node.command("sh").args(["-c", script, &rules]))?;
    let authority = format!("--root-ca-file={}", cluster.dir().join("ca.crt").display());
    let site = Site {
        command: &|program| node.command(program),
        kubeconfig: &world.network.kubeconfig,
        manager_flags: vec![format!("--controllers={CONTROLLERS}"), authority],
    };
    let sample = world.stage.cloud.node(&node.machine);
    e2e::Node::start(&node.machine, &sample, &[build_image()?], site).await
}

fn build_image() -> Result<PathBuf> {
    let [source, program, archive] = ["/run/web.rs", "/run/web", "/run/web.tar"];
    fs::write(source, SERVER)?;
    let flags = ["-Ctarget-feature=+crt-static", "-Cstrip=symbols", "-o", program];
    output(Command::new("rustc").arg(source).args(flags))?;
    let Binary { bytes, architecture } = Binary::read(program.as_ref())?;
    let image = Image::new(Contents {
        architecture,
        files: [("/program".into(), File::Program(bytes))].into(),
        entrypoint: vec!["/program".into()],
        labels: [].into(),
    })?;
    fs::write(archive, image.archive(&Name::parse(Some(IMAGE), "")?)?)?;
    Ok(archive.into())
}
