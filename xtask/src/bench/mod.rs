//! `cargo xtask bench`: our controller and any peer through the same scenarios, side by side.

mod args;
mod progress;
mod report;
mod run;
mod steady;
mod waves;

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cargo::{Profile, build};
use crate::provider::Provider;
pub use args::Args;
use report::Report;
use run::Run;

pub async fn run(args: Args) -> Result<()> {
    let Some(binary) = &args.binary else { return run_optimised(args.provider) };
    if cfg!(debug_assertions) {
        eprintln!("This xtask is a debug build, so its simulator is slow and inflates the times.");
    }
    let mut contenders = vec![(args.provider.binary_name(), binary, &args.flag[..], true)];
    if let Some(peer) = &args.peer {
        let tuned = ("peer, tuned".to_owned(), peer, &args.peer_flag[..], false);
        contenders.extend((!args.peer_flag.is_empty()).then_some(tuned));
        contenders.push(("peer".to_owned(), peer, &[], false));
    }
    for (_, binary, ..) in &contenders {
        ensure!(binary.is_file(), "there is no program at {}", binary.display());
    }
    let mut reports = Vec::new();
    if args.plain_client {
        eprintln!("Measuring a plain client");
        let stage = args.target.stage(args.provider, binary, args.cloud()).await?;
        let mut report = Report::new("plain client".to_owned());
        report.failure = waves::plain_client(&stage, &args, &mut report).await.err();
        reports.push(report);
        stage.cloud.close().await?;
    }
    for (title, binary, flags, is_ours) in contenders {
        eprintln!("Measuring {title}: {}", binary.display());
        let stage = args.target.stage(args.provider, binary, args.cloud()).await?;
        let mut report = Report::new(title);
        // What was measured before a failure is still worth printing.
        report.failure = Run::measure(&stage, &args, flags, is_ours, &mut report).await.err();
        reports.push(report);
        stage.cloud.close().await?;
    }
    println!(
        "{}",
        if args.json { report::json(&args, &reports) } else { report::text(&args, &reports) }
    );
    reports.into_iter().find_map(|report| report.failure).map_or(Ok(()), Err)
}

/// The simulator shares the processors with the controller, so it must be optimised as well.
fn run_optimised(provider: Provider) -> Result<()> {
    let (binary, xtask) = (crate::image::compile_one(provider)?, build("xtask", Profile::Release)?);
    Err(Command::new(xtask)
        .args(std::env::args_os().skip(1))
        .arg("--binary")
        .arg(binary)
        .exec()
        .into())
}
