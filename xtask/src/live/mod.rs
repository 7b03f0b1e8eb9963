//! `cargo xtask live`: the controller on a cloud that we do not simulate, under a local control plane.

mod existing;
mod test_server;

use std::path::PathBuf;

use anyhow::Result;

use crate::provider::Provider;

/// Runs the shared scenarios on a test server, or one load balancer's life in a cloud-config's cloud
#[derive(Debug, clap::Args)]
pub struct Args {
    provider: Provider,
    /// Run this controller instead of building one
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    #[command(flatten)]
    test_server: test_server::Flags,
    /// Create, edit and delete one load balancer in this cloud
    #[arg(long, value_name = "PATH", requires = "machines")]
    #[arg(required_unless_present = "server", conflicts_with = "server")]
    cloud_config: Option<PathBuf>,
    /// Machines of that cloud, each of which gets a Node
    #[arg(requires = "cloud_config")]
    machines: Vec<String>,
}

pub async fn run(args: Args) -> Result<()> {
    if let Some(seeds) = &args.test_server.differential {
        return test_server::compare(args.provider, &args.test_server, seeds).await;
    }
    let binary = args.provider.binary(args.binary.as_deref())?;
    match &args.cloud_config {
        Some(config) => existing::exercise(&binary, config, &args.machines).await,
        None => test_server::run(args.provider, &binary, &args.test_server).await,
    }
}
