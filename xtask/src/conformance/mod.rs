//! `cargo xtask conformance`: Kubernetes' own load balancer tests, against our image and chart.
//!
//! The cluster is that of `traffic`, with the kubelets, the registry and the release of `e2e`.

mod runner;
mod specs;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use sandbox::objects::text;
use sandbox::{ControlPlane, programs};
use serde_json::{Value, json};

use self::runner::{Runner, Verdict};
use crate::e2e::registry::{self, Registry};
use crate::e2e::{Release, dns};
use crate::provider::Provider;
use crate::table::table;
use crate::traffic::kubelets::{self, Kubelets};
use crate::traffic::{self, Cloud, Contender, Daemons, Timing, World};
use crate::{image, isolation};

const NODES: usize = 2;
const TIMING: Timing = Timing { job: Duration::from_secs(1), grace: Duration::ZERO };

/// Runs Kubernetes' own load balancer tests against a provider's image and chart; needs root
#[derive(Debug, clap::Args)]
pub struct Args {
    provider: Provider,
    /// Kubernetes' e2e.test
    #[arg(long, value_name = "BINARY")]
    e2e_test: PathBuf,
    /// An image that the tests need, such as agnhost, as `docker save` writes it; may be repeated
    #[arg(long, value_name = "ARCHIVE", required = true)]
    image: Vec<PathBuf>,
    /// The kube-vip that announces the addresses of Harvester and darvaza
    #[arg(long, value_name = "BINARY", required_if_eq_any = [("provider", "harvester"), ("provider", "darvaza")])]
    kube_vip: Option<PathBuf>,
    /// Run only the specs whose title has this text, even if a rule of the cloud excludes them; may be repeated
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// How many specs run at once
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..=16))]
    parallel: u8,
    /// Pack this static binary instead of building one
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// In place of our chart, run another controller with the same flags, such as the Go one
    #[arg(long, value_name = "BINARY", conflicts_with = "binary")]
    peer: Option<PathBuf>,
    /// The controller, which the command passes to itself inside the namespaces
    #[arg(long, hide = true)]
    inside: Option<PathBuf>,
}

pub async fn run(args: Args) -> Result<()> {
    let Some(binary) = &args.inside else { return isolation::run_again(&prepare(&args).await?) };
    isolation::furnish()?;
    let world =
        &mut World::start(Cloud::of(args.provider), TIMING, Contender::peer(binary)).await?;
    while world.nodes.len() > NODES {
        world.remove_node(NODES).await?;
    }
    let (mut images, mut _daemons) = (args.image.clone(), None);
    if let Some(program) = &args.kube_vip {
        traffic::start_router(world, false)?;
        match args.peer {
            Some(_) => _daemons = Some(Daemons::with_one_leader(world, program).await?),
            None => images.push(kubelets::kube_vip_image(args.provider, program).await?),
        }
    }
    serve_names(world).await?;
    let kubelets = Kubelets::start(world, NODES, &images).await?;
    let outcome = async {
        let _registry = match args.peer {
            Some(_) => None,
            None => Some(install(world, binary, args.kube_vip.is_some()).await?),
        };
        run_specs(world, &args).await
    };
    let outcome = outcome.await;
    std::fs::write(log_folder(&args)?.join("cluster.log"), kubelets.logs() + &world.last_words())?;
    outcome
}

/// Fetches and builds what the run needs while there is a network, and returns the controller.
async fn prepare(args: &Args) -> Result<PathBuf> {
    traffic::require_tools().await?;
    isolation::require(&[(registry::PROGRAM, "--version")], registry::PROGRAM, &[]).await?;
    kubelets::prepare().await?;
    let mut given = args.peer.iter().chain(&args.binary);
    for file in given.clone().chain(&args.image).chain(&args.kube_vip).chain([&args.e2e_test]) {
        ensure!(file.is_file(), "there is no file {}", file.display());
    }
    specs::list(&args.e2e_test, &args.only)?;
    specs::require_agnhost(&args.e2e_test, &args.image)?;
    args.binary.as_deref().map(image::Binary::read).transpose()?;
    println!("The logs go to {}", log_folder(args)?.display());
    given.next().cloned().map_or_else(|| image::compile_one(args.provider), Ok)
}

fn log_folder(args: &Args) -> Result<PathBuf> {
    let name =
        format!("{}{}", args.provider.name(), if args.peer.is_some() { "-peer" } else { "" });
    let folder = crate::target_dir().join("conformance").join(name);
    Ok(std::fs::create_dir_all(&folder).map(|()| folder)?)
}

/// Stands in for the cluster's DNS, which two specs use to reach a Service by its name.
async fn serve_names(world: &World) -> Result<()> {
    async fn cluster_ip(cluster: ControlPlane, name: String) -> Option<Ipv4Addr> {
        let (name, namespace) = name.strip_suffix(".svc.cluster.local")?.split_once('.')?;
        let path = format!("/api/v1/namespaces/{namespace}/services/{name}");
        text(&cluster.find(&path).await.ok()??["spec"]["clusterIP"]).parse().ok()
    }
    let cluster = world.cluster().clone();
    dns::serve(world.network.gateway, move |name| cluster_ip(cluster.clone(), name)).await
}

async fn install(world: &mut World, binary: &Path, has_kube_vip: bool) -> Result<Registry> {
    let registry = Registry::with_release(world.cloud.provider, binary.to_owned()).await?;
    kubelets::make_way_for_chart(world).await?;
    kubelets::share_loopback(world, &[registry::ADDRESS])?;
    let mut values = json!({"apiServer": null});
    if has_kube_vip {
        values["kube-vip"] = json!({"enabled": true});
    }
    let release =
        Release { cluster: world.cluster(), cloud: &world.stage.cloud, chart: &registry.chart };
    release.deploy("install", values).await?;
    for node in &world.nodes {
        world.cluster().initialized(node.name()).await?;
    }
    Ok(registry)
}

/// e2e.test ignores `tls-server-name`, and the API server's certificate lacks the gateway's address.
fn for_clients(kubeconfig: &Path) -> Result<PathBuf> {
    let mut config: Value = serde_json::from_slice(&std::fs::read(kubeconfig)?)?;
    let entry = &mut config["clusters"][0]["cluster"];
    *entry = json!({"server": entry["server"], "insecure-skip-tls-verify": true});
    let copy = kubeconfig.with_extension("on-client");
    Ok(std::fs::write(&copy, config.to_string()).map(|()| copy)?)
}

async fn run_specs(world: &mut World, args: &Args) -> Result<()> {
    let titles = specs::list(&args.e2e_test, &args.only)?;
    let rule =
        |title: &str| specs::excluded_by(args.provider, title).filter(|_| args.only.is_empty());
    let runner = Runner {
        program: &args.e2e_test,
        kubectl: &programs::find("kubectl").await?,
        kubeconfig: &for_clients(&world.network.kubeconfig)?,
        logs: &log_folder(args)?,
        clients: (0..args.parallel).map(runner::add_client).collect::<Result<_>>()?,
    };
    let to_run = titles.iter().map(String::as_str).filter(|title| rule(title).is_none());
    let (last, first): (Vec<_>, Vec<_>) =
        to_run.partition(|title| specs::needs_one_node(args.provider, title));
    let mut verdicts = runner.run_all(first).await?;
    let cordon = json!({"spec": {"unschedulable": true}});
    world.cluster().patch_node(world.nodes[1].name(), &cordon).await?;
    verdicts.extend(runner.run_all(last).await?);
    world.gateway.check().await?;

    let mut rows = vec![vec!["Spec".to_owned(), "Result".to_owned()]];
    for title in &titles {
        let verdict = verdicts.get(title.as_str()).map(Verdict::to_string);
        let excluded = || format!("not run: {}", rule(title).unwrap_or_default());
        rows.push(vec![specs::shorten(title), verdict.unwrap_or_else(excluded)]);
    }
    println!("\n{}", table(&rows));
    let failed = verdicts.values().filter(|it| **it != Verdict::Passed).count();
    ensure!(failed == 0, "{failed} of {} specs have not passed", verdicts.len());
    Ok(())
}
