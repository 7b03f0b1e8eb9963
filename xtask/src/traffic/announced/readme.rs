//! A provider's README, run as it is written, with the chart's pods on a real kubelet.
//!
//! Only its placeholders are filled in: the chart's location, and Harvester's address and
//! credentials. Nothing can be pulled here, so each image is made of the program that it would hold.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use sandbox::objects::{name, text};
use sandbox::{Access, programs, yaml_documents};

use crate::chart::package;
use crate::e2e::registry;
use crate::isolation::output;
use crate::provider::Provider;
use crate::traffic::kubelets::{self, Kubelets, image_of, kube_vip_image};
use crate::traffic::network::{BRIDGE, ip};
use crate::traffic::world::World;

/// The reader's working folder, which also holds the programs on their `PATH`.
const HOME: &str = "/run/home";
const NGINX: &str = "docker.io/library/nginx:latest";
const SERVER: &str = r#"
use std::io::{Read, Write};
fn main() {
    for mut client in std::net::TcpListener::bind("0.0.0.0:80").unwrap().incoming().flatten() {
        client.read(&mut [0; 1024]).and_then(|_| client.write(b"HTTP/1.0 200 OK\r\n\r\nhello")).ok();
    }
}"#;
/// What darvaza's guide to migration asks for beside a cloud's controller.
const BESIDE: &str = r#"
helm install darvaza ./ccm-darvaza.tgz --namespace kube-system --wait \
  --set kube-vip.enabled=true,loadBalancers.class=example.com/lan,loadBalancers.ignoreClassless=true \
  --set-json 'darvaza={"nodeSelector": "metal", "pools": [{"name": "lan", "addresses": ["192.0.2.100"]}]}'
kubectl expose deployment web --name=lan --type=LoadBalancer --port=80 \
  --overrides='{"spec": {"loadBalancerClass": "example.com/lan"}}'
kubectl wait service/lan --for=condition=LoadBalancerReady --timeout=2m
curl --retry 5 --retry-connrefused http://192.0.2.100
curl "http://$(kubectl get service web -o jsonpath='{.status.loadBalancer.ingress[0].ip}')"
"#;

/// `beside` is a darvaza to install afterwards.
pub async fn run(mut world: World, kube_vip: &Path, beside: Option<&Path>) -> Result<()> {
    let own = (world.cloud.provider, world.contender.binary.clone());
    let mut images = vec![build_web_server()?];
    for (provider, binary) in
        beside.map(|it| (Provider::Darvaza, it.into())).into_iter().chain([own])
    {
        images.extend(publish(provider, &binary, kube_vip).await?);
    }
    let kubelet = start_kubelet(&mut world, &images).await?;
    let node = &world.nodes[0];
    // The kubelet always asks a registry for the tag `latest`.
    let _registry = registry::serve(node.command(registry::PROGRAM)).await?;
    let mirrored = NGINX.replace("docker.io", registry::ADDRESS);
    let push = ["images", "push", "--plain-http", &mirrored, NGINX];
    output(kubelet.nodes[0].runtime.ctr(node.command("ctr")).args(push))?;

    let outcome = async {
        curl_answers(&world, &script(&world)?, "hello")?;
        println!("ok: the README ends in a `curl` that answers");
        if beside.is_some() {
            curl_answers(&world, BESIDE, "hellohello")?;
            println!("ok: darvaza installs beside it, and each serves");
        }
        for pod in world.cluster().list("/api/v1/pods").await? {
            let restarts = &pod["status"]["containerStatuses"][0]["restartCount"];
            ensure!(restarts == 0, "pod {} has restarted", name(&pod));
        }
        Ok(())
    };
    outcome.await.inspect_err(|_| eprintln!("{}", kubelet.logs()))
}

fn curl_answers(world: &World, script: &str, page: &str) -> Result<()> {
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(HOME).stderr(Stdio::inherit());
    shell.env("HOME", HOME).env("PATH", format!("{HOME}:{}", env::var("PATH")?));
    let printed = output(shell.env("KUBECONFIG", world.cluster().admin_kubeconfig()))?;
    ensure!(printed.ends_with(page), "it ends in {printed}");
    Ok(())
}

/// Saves the README's cloud-config, and returns its commands up to the `curl`.
fn script(world: &World) -> Result<String> {
    let provider = world.cloud.provider.name();
    let readme = fs::read_to_string(crate::root().join(format!("docs/{provider}/README.md")))?;
    let mut script = String::new();
    for block in readme.replace("\n   ", "\n").split("```").skip(1).step_by(2) {
        match block.split_once('\n').context("a code block of one line")? {
            ("yaml", config) if provider == "darvaza" => {
                fs::write(format!("{HOME}/cloud-config.yaml"), config)?;
            }
            ("yaml", config) => fs::write(format!("{HOME}/cloud-config"), fill_in(world, config)?)?,
            (_, commands) => script += commands,
        }
        if script.contains("curl ") {
            let chart = format!("oci://registry.example/team/charts/ccm-{provider}");
            return Ok(script.replace(&chart, &format!("./ccm-{provider}.tgz")));
        }
    }
    anyhow::bail!("the README has no curl")
}

/// Gives Harvester's kubeconfig the simulator's address and credentials, and leads the Node there.
fn fill_in(world: &World, template: &str) -> Result<String> {
    let launch = world.stage.cloud.launch(HOME.as_ref(), Access::Valid);
    let real = yaml_documents(&launch.files[0].1)?.remove(0);
    let cluster = &real["clusters"][0]["cluster"];
    kubelets::share_loopback(world, &[])?;
    Ok(template
        .replace("https://harvester.example:6443", text(&cluster["server"]))
        .replace("TOKEN", text(&real["users"][0]["user"]["token"]))
        .replace("BASE64", text(&cluster["certificate-authority-data"])))
}

/// Puts a provider's chart and the programs where the reader finds them, and returns the chart's images.
async fn publish(provider: Provider, binary: &Path, kube_vip: &Path) -> Result<[PathBuf; 2]> {
    let (home, title) = (Path::new(HOME), provider.binary_name());
    let repository = format!("registry.example/team/{title}");
    fs::create_dir_all(home)?;
    fs::write(home.join(format!("{title}.tgz")), package::provider(provider.name(), &repository)?)?;
    fs::copy(binary, home.join(title))?;
    for program in ["helm", "kubectl"] {
        if !home.join(program).exists() {
            std::os::unix::fs::symlink(programs::find(program).await?, home.join(program))?;
        }
    }
    let ours = format!("{repository}:{}", env!("CARGO_PKG_VERSION"));
    Ok([image_of(binary, &ours)?, kube_vip_image(provider, kube_vip).await?])
}

/// Leaves one Node, which waits to be initialised, and gives it a kubelet and a pod network.
async fn start_kubelet(world: &mut World, images: &[PathBuf]) -> Result<Kubelets> {
    while world.nodes.len() > 1 {
        world.remove_node(1).await?;
    }
    kubelets::make_way_for_chart(world).await?;
    // darvaza's README has its pool there.
    ip("route delete local 192.0.2.0/24 dev lo")?;
    ip(&format!("route add 192.0.2.0/24 dev {BRIDGE}"))?;
    Kubelets::start(world, 1, images).await
}

fn build_web_server() -> Result<PathBuf> {
    let [source, program] = ["/run/web.rs", "/run/web"];
    fs::write(source, SERVER)?;
    output(Command::new("rustc").args([source, "-Cstrip=symbols", "-o", program]))?;
    image_of(program.as_ref(), NGINX)
}
