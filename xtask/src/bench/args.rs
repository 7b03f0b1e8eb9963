//! What to measure.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use sandbox::Options;

use crate::provider::Provider;
use crate::target::Target;

/// Measures the binary that is shipped, and a peer, against a real API server and a cloud
#[derive(Debug, clap::Args)]
pub struct Args {
    pub provider: Provider,
    #[command(flatten)]
    pub target: Target,
    /// Also measure a plain client that makes the same writes one at a time
    #[arg(long)]
    pub plain_client: bool,
    /// Another controller with the same flags, such as the Go one
    #[arg(long, value_name = "BINARY")]
    pub peer: Option<PathBuf>,
    /// Also measure the peer with this flag, as in --peer-flag=--kube-api-qps=1000; may be repeated
    #[arg(long, value_name = "FLAG", requires = "peer", allow_hyphen_values = true)]
    pub peer_flag: Vec<String>,
    /// Measure this controller instead of building one
    #[arg(long, value_name = "PATH")]
    pub binary: Option<PathBuf>,
    /// A flag for our controller; may be repeated
    #[arg(long, allow_hyphen_values = true)]
    pub flag: Vec<String>,
    /// [default: 200; darvaza 1000]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=5000))]
    pub nodes: Option<u16>,
    /// [default: 100; Rancher 20, darvaza 500]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=5000))]
    pub services: Option<u16>,
    /// Give every Service an address of each IP family
    #[arg(long)]
    pub dual_stack: bool,
    /// Give every Node a pod network, and have the controller route it
    #[arg(long)]
    pub routes: bool,
    /// What to measure after the Nodes and Services are brought up
    #[arg(long, value_delimiter = ',', default_value = "floor,one-service,join,plan,restart")]
    pub scenarios: Vec<Scenario>,
    /// Milliseconds added to every cloud call [default: 20; 0 for Harvester and a real server]
    #[arg(long)]
    pub latency_ms: Option<u64>,
    /// Milliseconds that an asynchronous job takes
    #[arg(long, default_value_t = 200)]
    pub job_ms: u64,
    /// Seconds that a new load balancer takes to become ready
    #[arg(long, default_value_t = 0)]
    pub provisioning_seconds: u64,
    /// Seconds that `idle` and `churn` last
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..))]
    pub seconds: u64,
    /// Seconds between two status posts of a Node in `idle`, if the API server keeps up
    #[arg(long, default_value = "10", value_parser = period)]
    pub heartbeat_seconds: Duration,
    /// Seconds allowed for each step
    #[arg(long, default_value_t = 900)]
    pub limit: u64,
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,
}

fn period(text: &str) -> anyhow::Result<Duration> {
    let period = Duration::try_from_secs_f64(text.parse()?)?;
    anyhow::ensure!(period >= Duration::from_millis(100), "the least is 0.1");
    Ok(period)
}

/// They run in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// Only the bring-up
    None,
    /// The time that a plain client needs for the Nodes' writes
    Floor,
    /// Five Services, one at a time
    OneService,
    /// One Service of 12 ports
    Ports,
    /// One Node joins
    Join,
    /// A new Service, just after a Node has joined
    Backlog,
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
    /// Every Service is deleted
    Delete,
    /// Ten times, as many Services as at first are created and deleted
    Bursts,
    /// Everything above
    All,
}

impl Args {
    pub fn wants(&self, scenario: Scenario) -> bool {
        self.scenarios.contains(&scenario) || self.scenarios.contains(&Scenario::All)
    }

    /// How many Nodes and Services.
    pub fn size(&self) -> (usize, usize) {
        let (nodes, services) = match self.provider {
            Provider::Darvaza => (1000, 500),
            Provider::Rancher => (200, 20),
            _ => (200, 100),
        };
        (self.nodes.unwrap_or(nodes).into(), self.services.unwrap_or(services).into())
    }

    pub fn cloud(&self) -> Options {
        let is_real = self.provider == Provider::Harvester || self.target.server.is_some();
        let latency = if is_real { 0 } else { 20 };
        Options {
            latency: Duration::from_millis(self.latency_ms.unwrap_or(latency)),
            job_time: Duration::from_millis(self.job_ms),
            provisioning_time: Duration::from_secs(self.provisioning_seconds),
            has_routes: self.routes,
            has_peer: self.peer.is_some(),
            ..Options::default()
        }
    }
}
