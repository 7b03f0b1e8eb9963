//! `cargo xtask chaos`: the faults that need real processes, sockets and servers. The simulation has
//! all the others.

mod disruption;
mod replicas;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use sandbox::scenarios::moved_port;
use sandbox::{NODES, Options, Stage, each, until_within};
use serde_json::Value;
use tokio::time::sleep;

use crate::numbered;
use crate::provider::Provider;
use disruption::Disruption;
use replicas::Replicas;

const CLOUD: Options = Options {
    latency: Duration::from_millis(5),
    job_time: Duration::from_millis(50),
    provisioning_time: Duration::from_millis(300),
    has_routes: false,
    has_kube_vip: false,
    has_usual_node_ports: false,
    has_own_control_plane: true,
    has_peer: false,
};
/// Longer than the controller's longest backoff.
const RECOVERY: Duration = Duration::from_secs(330);

/// Runs two real replicas under signals, broken connections and restarts of the API server
#[derive(Debug, clap::Args)]
pub struct Args {
    provider: Provider,
    /// Decides the work and the faults, though not how they interleave [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// How long to inject faults. Each kind comes at least once
    #[arg(long, default_value = "2", value_parser = minutes)]
    minutes: Duration,
    /// How many calls in a hundred meet a broken connection, to the cloud and to the API server
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(..=100))]
    percent: u8,
    /// Only these disruptions, beside the faults of single calls
    #[arg(long, value_delimiter = ',')]
    disruptions: Vec<Disruption>,
    /// Run this controller instead of building one
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

fn minutes(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse::<f64>()? * 60.0)?)
}

pub async fn run(args: Args) -> Result<()> {
    let binary = args.provider.binary(args.binary.as_deref())?;
    let seed = args.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    println!("Chaos on {} with seed {seed}", args.provider.name());
    let stage = args.provider.stage(&binary, CLOUD).await?;
    let mut replicas = Replicas::start(&stage).await?;
    let outcome = exercise(&stage, &mut replicas, &args, fastrand::Rng::with_seed(seed)).await;
    if outcome.is_err() {
        let file = crate::target_dir().join(format!("chaos-{}-{seed}.log", args.provider.name()));
        std::fs::write(&file, replicas.logs())?;
        println!("The controllers' logs are in {}", file.display());
    }
    outcome.map_err(|error| error.context(format!("the run with seed {seed} failed")))
}

async fn exercise(
    stage: &Stage,
    replicas: &mut Replicas<'_>,
    args: &Args,
    mut random: fastrand::Rng,
) -> Result<()> {
    let (cluster, services) = (&stage.cluster, numbered("web", 4));
    let mut nodes = stage.join_all(&numbered("first", 3)).await?.len();
    each(&services, |name| stage.add_service(name, Value::Null)).await?;
    let addresses = each(&services, |name| cluster.served(name)).await?;

    replicas.break_connections(&mut random, args.percent);
    let all = Disruption::value_variants();
    let mut kinds = if args.disruptions.is_empty() { all } else { &args.disruptions }.to_vec();
    random.shuffle(&mut kinds);
    let start = Instant::now();
    for (turn, kind) in kinds.iter().cycle().enumerate() {
        if turn >= kinds.len() && start.elapsed() > args.minutes {
            break;
        }
        let roles = replicas.roles().await?;
        // The disruption comes while the leader works on these changes.
        let service = &services[random.usize(..services.len())];
        cluster.patch_service(service, &moved_port(&cluster.service(service).await?)).await?;
        stage.join(&format!("later-{turn}")).await?;
        nodes += 1;
        sleep(Duration::from_millis(random.u64(..200))).await;
        println!("{:5.1} s  {kind:?}", start.elapsed().as_secs_f64());
        kind.strike(stage, replicas, roles).await?;
    }

    let broken = replicas.heal();
    replicas.roles().await?;
    until_within(RECOVERY, "the load balancers are right", || async {
        let wrong = stage.mismatches().await?;
        ensure!(wrong.is_empty(), "{}", wrong.join("\n"));
        Ok(true)
    })
    .await?;
    let now = each(&services, |name| cluster.served(name)).await?;
    ensure!(now == addresses, "the addresses went from {addresses:?} to {now:?}");
    ensure!(cluster.list(NODES).await?.len() == nodes, "a live machine's Node was deleted");
    replicas.roles().await?;
    stage.expect_no_secret("a log", &replicas.logs())?;
    println!("All is right, after these disruptions and {broken} broken connections.");
    Ok(())
}
