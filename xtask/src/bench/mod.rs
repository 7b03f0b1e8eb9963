//! `cargo xtask bench`: our controller and any peer through the same scenarios, side by side.

mod progress;
mod report;
mod run;
mod steady;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use sandbox::Options;

use crate::cargo::{Profile, build};
use crate::provider::Provider;
use report::Report;
use run::Run;

/// Measures the release binary, and a peer, against a real API server and the simulator
#[derive(Debug, clap::Args)]
pub struct Args {
    provider: Provider,
    /// Another controller with the same flags, such as the Go one
    #[arg(long, value_name = "BINARY")]
    peer: Option<PathBuf>,
    /// A flag for the peer, as in --peer-flag=--kube-api-qps=1000; may be repeated
    #[arg(long, value_name = "FLAG", requires = "peer", allow_hyphen_values = true)]
    peer_flag: Vec<String>,
    /// Measure this controller instead of building one
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// A flag for our controller; may be repeated
    #[arg(long, allow_hyphen_values = true)]
    flag: Vec<String>,
    /// [default: 200; darvaza 1000]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=5000))]
    nodes: Option<u16>,
    /// [default: 100; Rancher 20, darvaza 500]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1000))]
    services: Option<u16>,
    /// What to measure after the Nodes and Services are brought up
    #[arg(long, value_delimiter = ',', default_value = "floor,one-service,join,plan,restart")]
    scenarios: Vec<Scenario>,
    /// Milliseconds added to every cloud call [default: 20; Harvester 0, being a real API server]
    #[arg(long)]
    latency_ms: Option<u64>,
    /// Milliseconds that an asynchronous job takes
    #[arg(long, default_value_t = 200)]
    job_ms: u64,
    /// Seconds that a new load balancer takes to become ready
    #[arg(long, default_value_t = 0)]
    provisioning_seconds: u64,
    /// Seconds that `idle` and `churn` last
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
    /// Seconds between two status posts of a Node in `idle`, if the API server keeps up
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    heartbeat_seconds: u64,
    /// Seconds allowed for each step
    #[arg(long, default_value_t = 900)]
    limit: u64,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

/// They run in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Scenario {
    /// Only the bring-up
    None,
    /// The time that a plain client needs for the Nodes' writes
    Floor,
    /// Five Services, one at a time
    OneService,
    /// One Node joins
    Join,
    /// 100 Nodes join at once
    JoinMany,
    /// `plan` on the converged cluster
    Plan,
    /// Nodes send heartbeats, and nothing changes
    Idle,
    /// Nodes and Services come and go
    Churn,
    /// A restart, and a new Service right after another
    Restart,
    /// SIGTERM to the leader of two replicas
    Failover,
    /// Everything above
    All,
}

impl Args {
    fn wants(&self, scenario: Scenario) -> bool {
        self.scenarios.contains(&scenario) || self.scenarios.contains(&Scenario::All)
    }

    /// How many Nodes and Services.
    fn size(&self) -> (usize, usize) {
        let (nodes, services) = match self.provider {
            Provider::Darvaza => (1000, 500),
            Provider::Rancher => (200, 20),
            _ => (200, 100),
        };
        (self.nodes.unwrap_or(nodes).into(), self.services.unwrap_or(services).into())
    }

    fn cloud(&self) -> Options {
        let latency = if self.provider == Provider::Harvester { 0 } else { 20 };
        Options {
            latency: Duration::from_millis(self.latency_ms.unwrap_or(latency)),
            job_time: Duration::from_millis(self.job_ms),
            provisioning_time: Duration::from_secs(self.provisioning_seconds),
        }
    }
}

pub async fn run(args: Args) -> Result<()> {
    let Some(binary) = &args.binary else { return run_optimised(args.provider) };
    if cfg!(debug_assertions) {
        eprintln!("This xtask is a debug build, so its simulator is slow and inflates the times.");
    }
    let ours = (args.provider.binary_name(), binary, &args.flag, true);
    let peer = args.peer.as_ref().map(|peer| ("peer".to_owned(), peer, &args.peer_flag, false));
    let contenders: Vec<_> = [ours].into_iter().chain(peer).collect();
    for (_, binary, ..) in &contenders {
        ensure!(binary.is_file(), "there is no program at {}", binary.display());
    }
    let mut reports = Vec::new();
    for (title, binary, flags, is_ours) in contenders {
        eprintln!("Measuring {}", binary.display());
        let stage = args.provider.stage(binary, args.cloud()).await?;
        let mut report = Report::new(title);
        // What was measured before a failure is still worth printing.
        report.failure = Run::measure(&stage, &args, flags, is_ours, &mut report).await.err();
        reports.push(report);
    }
    println!(
        "{}",
        if args.json { report::json(&args, &reports) } else { report::text(&args, &reports) }
    );
    reports.into_iter().find_map(|report| report.failure).map_or(Ok(()), Err)
}

/// The simulator shares the processors with the controller, so it must be optimised as well.
fn run_optimised(provider: Provider) -> Result<()> {
    let (binary, xtask) =
        (build(&provider.binary_name(), Profile::Release)?, build("xtask", Profile::Release)?);
    Err(Command::new(xtask)
        .args(std::env::args_os().skip(1))
        .arg("--binary")
        .arg(binary)
        .exec()
        .into())
}
