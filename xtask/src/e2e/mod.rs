//! `cargo xtask e2e`: a provider's image and chart on a real kubelet and containerd.
//!
//! The command builds the binary, then runs itself again in private namespaces. There it releases
//! both to a real registry, from which Helm and the kubelet pull them.

mod control_loops;
pub mod dns;
mod node;
pub mod registry;
mod release;
mod runtime;
mod scenario;

use std::path::PathBuf;

use anyhow::Result;

pub use self::control_loops::ControlLoops;
pub use self::node::{Node, Site};
pub use self::release::Release;
pub use self::runtime::CNI_PLUGINS;
use crate::image;
use crate::isolation::{self, output};
use crate::provider::Provider;

/// Installs a provider's image and chart on a real kubelet, in private namespaces; needs root
#[derive(Debug, clap::Args)]
pub struct Args {
    provider: Provider,
    /// Pack this static binary instead of building one
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// The binary, which the command passes to itself inside the namespaces
    #[arg(long, hide = true)]
    inside: Option<PathBuf>,
}

pub async fn run(args: Args) -> Result<()> {
    if let Some(binary) = args.inside {
        isolation::furnish()?;
        return scenario::run(args.provider, binary).await;
    }
    isolation::require(&[(registry::PROGRAM, "--version")], registry::PROGRAM, &[]).await?;
    prepare().await?;
    isolation::run_again(&args.binary.map_or_else(|| image::compile_one(args.provider), Ok)?)
}

/// Gets all that a real node needs.
pub async fn prepare() -> Result<()> {
    let tools = [("containerd", "-v"), ("ctr", "-v"), ("runc", "-v")];
    let programs = ["kube-controller-manager", "kube-scheduler", "kubelet", "kubectl", "helm"];
    isolation::require(&tools, "containerd and runc", &programs).await?;
    runtime::build_pause_image()
}
