//! `cargo xtask test`: every test of the workspace, doc tests included, from one build.

use anyhow::{Result, ensure};

/// Runs every test, fetching etcd, kube-apiserver and helm if they are missing
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Passed on to `cargo test`, such as part of a test's name
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    cargo_args: Vec<String>,
}

pub async fn run(args: Args) -> Result<()> {
    // Fetching first keeps a slow download from counting against a test's deadline.
    for program in ["etcd", "kube-apiserver", "helm"] {
        sandbox::programs::find(program).await?;
    }
    let status = crate::cargo()
        .args(["test", "--workspace", "--no-fail-fast"])
        .args(args.cargo_args)
        .status()?;
    ensure!(status.success(), "some tests failed");
    Ok(())
}
