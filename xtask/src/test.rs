//! `cargo xtask test`: every test of the workspace, doc tests included, from one build.

use std::path::PathBuf;

use anyhow::{Result, ensure};

/// Runs every test, fetching etcd, kube-apiserver, helm and promtool if they are missing
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Harvester's own load balancer controller, to run in place of the simulated one
    #[arg(long, value_name = "BINARY", requires = "harvester_webhook")]
    harvester_controller: Option<PathBuf>,
    /// The webhook that goes with it
    #[arg(long, value_name = "BINARY", requires = "harvester_controller")]
    harvester_webhook: Option<PathBuf>,
    /// Passed on to `cargo test`, such as part of a test's name
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    cargo_args: Vec<String>,
}

pub async fn run(args: Args) -> Result<()> {
    // Fetching first keeps a slow download from counting against a test's deadline.
    for program in ["etcd", "kube-apiserver", "helm"] {
        sandbox::programs::find(program).await?;
    }
    let mut cargo = crate::cargo();
    // The tests that run promtool have a virtual clock, on which nothing can be fetched.
    cargo.env("PROMTOOL", sandbox::programs::find("promtool").await?);
    // Most tests wait for timers, so more of them than there are cores can run at once.
    let cores = std::thread::available_parallelism()?.get();
    if std::env::var_os("RUST_TEST_THREADS").is_none() {
        cargo.env("RUST_TEST_THREADS", cores.max(5).to_string());
    }
    for (variable, binary) in [
        (sandbox_harvester::CONTROLLER_VARIABLE, args.harvester_controller),
        (sandbox_harvester::WEBHOOK_VARIABLE, args.harvester_webhook),
    ] {
        if let Some(binary) = binary {
            // Each test runs in its own package's folder.
            cargo.env(variable, std::path::absolute(binary)?);
        }
    }
    let status =
        cargo.args(["test", "--workspace", "--no-fail-fast"]).args(args.cargo_args).status()?;
    ensure!(status.success(), "some tests failed");
    Ok(())
}
