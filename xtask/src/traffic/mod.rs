//! `cargo xtask traffic`: real packets through a simulated cloud's load balancers, and a count of
//! the requests that each change costs.
//!
//! The command runs itself again in private namespaces. There the clients, the load balancers and
//! the control plane share one network namespace, and each Node has its own, with a real kube-proxy.

mod announced;
mod behaviours;
mod changes;
mod client;
mod cloud;
mod features;
mod gateway;
mod haproxy;
mod kube_vip;
pub mod kubelets;
mod network;
pub mod pod;
mod proxy;
mod scenario;
mod verify;
mod world;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;

pub use self::cloud::Cloud;
pub use self::kube_vip::{Daemons, start_router};
pub use self::network::ip;
use self::scenario::{Outcome, Scenario};
pub use self::world::{Contender, Timing, World};
use crate::provider::Provider;
use crate::table::table;
use crate::{image, isolation};

/// Counts the requests that each change loses, with a real kube-proxy; needs root
#[derive(Debug, clap::Args)]
pub struct Args {
    provider: Provider,
    /// Run only these scenarios
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<Scenario>,
    /// How long a change takes in the cloud
    #[arg(long, value_name = "SECONDS", default_value_t = 1)]
    job_seconds: u64,
    /// How long a terminating pod goes on serving, and a cordoned Node stays up
    #[arg(long, value_name = "SECONDS", default_value_t = 5)]
    grace_seconds: u64,
    /// Also run ours with draining and following off, so that it lists every Node
    #[arg(long)]
    every_node: bool,
    /// Also run another controller with the same flags, such as the Go one, and take over from it
    #[arg(long, value_name = "BINARY")]
    peer: Option<PathBuf>,
    /// Run this controller instead of building one
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// In place of the scenarios, test the `verify` command on a real kubelet
    #[arg(long, conflicts_with_all = ["only", "every_node"])]
    verify: bool,
    /// In place of the scenarios, send packets by the cloud's routes and through its other kinds of load balancer
    #[arg(long, conflicts_with_all = ["only", "every_node", "verify", "peer"])]
    features: bool,
    /// The kube-vip that announces the addresses of Harvester and darvaza
    #[arg(long, value_name = "BINARY", required_if_eq_any = [("provider", "harvester"), ("provider", "darvaza")])]
    kube_vip: Option<PathBuf>,
    #[command(flatten)]
    announced: announced::Options,
    /// What was built, which the command passes to itself inside the namespaces
    #[arg(long, hide = true)]
    inside: Option<PathBuf>,
}

pub async fn run(args: Args) -> Result<()> {
    let cloud = Cloud::of(args.provider);
    let Some(binary) = &args.inside else { return isolation::run_again(&prepare(&args).await?) };
    isolation::furnish()?;
    let ours = Contender::ours(binary);
    let peer = args.peer.as_deref().map(Contender::peer);
    let timing = Timing {
        job: Duration::from_secs(args.job_seconds),
        grace: Duration::from_secs(args.grace_seconds),
    };
    if let Some(kube_vip) = &args.kube_vip {
        return announced::run(cloud, timing, binary, kube_vip, &args.announced).await;
    }
    if args.features {
        return features::run(
            World::start(Cloud { has_routes: true, ..cloud }, timing, ours).await?,
        )
        .await;
    }
    if args.verify {
        let world = World::start(cloud, timing, peer.unwrap_or(ours)).await?;
        return verify::run(world, binary).await;
    }

    let predecessor = peer.clone().unwrap_or_else(|| Contender::listing_every_node(binary));
    let every_node = args.every_node.then(|| Contender::listing_every_node(binary));
    let scenarios = if args.only.is_empty() { Scenario::value_variants() } else { &args.only };
    let mut outcomes: Vec<Vec<Outcome>> = scenarios.iter().map(|_| Vec::new()).collect();
    let (mut heading, mut failed) = (vec!["Requests lost".to_owned()], Vec::new());
    for contender in peer.into_iter().chain(every_node).chain([ours]) {
        println!("== {}", contender.title);
        heading.push(contender.title.to_owned());
        let mut world = World::start(cloud, timing, contender).await?;
        for (scenario, row) in scenarios.iter().zip(&mut outcomes) {
            let start = Instant::now();
            let outcome = scenario.run(&mut world, &predecessor).await?;
            println!("{:>4} s  {}: {outcome:#}", start.elapsed().as_secs(), scenario.title());
            if world.contender.is_judged && !scenario.accepts(&outcome, timing, row) {
                failed.push(scenario.title());
            }
            if let Outcome::Failed(_) = outcome {
                eprintln!("{}", world.last_words());
            }
            row.push(outcome);
        }
    }
    let mut rows = vec![heading];
    for (scenario, row) in scenarios.iter().zip(outcomes) {
        rows.push(
            [scenario.title()].into_iter().chain(row.iter().map(Outcome::to_string)).collect(),
        );
    }
    println!("\n{}", table(&rows));
    ensure!(failed.is_empty(), "these failed: {}", failed.join("; "));
    Ok(())
}

pub async fn require_tools() -> Result<()> {
    let tools = [("haproxy", "-v"), ("nft", "-v"), ("nsenter", "-V")];
    isolation::require(&tools, "haproxy and nftables", &["kube-proxy", "helm"]).await
}

/// Fetches and builds what the run needs while there is a network, and returns the controller.
async fn prepare(args: &Args) -> Result<PathBuf> {
    require_tools().await?;
    for program in args.peer.iter().chain(&args.binary).chain(&args.kube_vip) {
        ensure!(program.is_file(), "there is no program at {}", program.display());
    }
    let binary = match args.binary.as_deref() {
        None if args.verify => image::compile_one(args.provider)?,
        given => args.provider.binary(given)?,
    };
    if args.verify || args.announced.as_pod {
        kubelets::prepare().await?;
    }
    if args.verify {
        image::build(args.provider, binary.clone()).await?;
    }
    Ok(binary)
}
