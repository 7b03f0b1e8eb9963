//! `cargo xtask simulate`: builds and runs the program in `xtask/simulation`.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo::{Profile, build};

/// Runs the real controllers on a virtual clock, under work and faults that a seed decides
#[derive(Debug, clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// The simulation's own, which `--help` lists
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

pub fn run(Args { arguments }: &Args) -> Result<()> {
    let is_optimised = arguments.iter().any(|argument| argument == "--release");
    let program =
        build("simulation", if is_optimised { Profile::Release } else { Profile::Debug })?;
    // A run meets thousands of errors, and a backtrace for each would cost more than all the rest.
    let failure = Command::new(program).args(arguments).env("RUST_LIB_BACKTRACE", "0").exec();
    Err(failure).context("cannot start the simulation")
}
