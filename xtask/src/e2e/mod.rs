//! `cargo xtask e2e`: a provider's image and chart on a real kubelet and containerd.
//!
//! The command builds the image, then runs itself again in private namespaces, where nothing can
//! reach the outside and every process ends with the first.

mod dns;
mod isolation;
mod node;
mod release;
mod runtime;
mod scenario;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::image;
use crate::provider::Provider;

/// Installs a provider's image and chart on a real kubelet, in private namespaces; needs root
#[derive(Debug, clap::Args)]
pub struct Args {
    provider: Provider,
    /// Pack this static binary instead of building one
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// The image's archive, which the command passes to itself inside the namespaces
    #[arg(long, hide = true)]
    inside: Option<PathBuf>,
}

pub async fn run(args: Args) -> Result<()> {
    if let Some(archive) = &args.inside {
        isolation::furnish()?;
        return scenario::run(args.provider, archive).await;
    }
    isolation::check_requirements().await?;
    let archive = image::build(args.provider, args.binary).await?;
    runtime::build_pause_image()?;
    isolation::run_again(&archive)
}

/// Runs a program to its end, and returns what it printed.
fn output(command: &mut Command) -> Result<String> {
    let output =
        command.output().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    ensure!(output.status.success(), "{command:?} failed:\n{out}{err}");
    Ok(out.into_owned())
}
