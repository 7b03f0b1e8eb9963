//! Log set-up from `-v` and `--logging-format`.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use crate::host::if_simulated;
use crate::text::LogLines;
use crate::{Error, Flags, Result};

/// Libraries that log URLs, headers or bodies, any of which can hold a secret.
const SILENCED: [&str; 7] =
    ["kube_client", "reqwest", "hyper", "hyper_util", "h2", "rustls", "tower"];

/// A command that prints a report logs nothing unless `-v` asks for it.
pub(super) fn start(flags: &Flags, is_report: bool) -> Result<()> {
    let level = match flags.integer("v") {
        5.. => LevelFilter::TRACE,
        3.. => LevelFilter::DEBUG,
        _ if is_report => LevelFilter::OFF,
        _ => LevelFilter::INFO,
    };
    if_simulated!(process => process.start_log(level));
    let lines = fmt::layer().with_target(false).with_writer(|| LogLines(std::io::stderr()));
    let lines = match flags.text("logging-format") {
        "text" => lines.boxed(),
        "json" => lines.json().flatten_event(true).boxed(),
        other => {
            return Err(Error::invalid(format!(
                "--logging-format: \"{other}\" is neither text nor json"
            )));
        }
    };
    // A program that embeds us may have a subscriber of its own.
    let _ = tracing_subscriber::registry().with(lines).with(targets(level)).try_init();
    Ok(())
}

pub(crate) fn targets(level: LevelFilter) -> Targets {
    Targets::new().with_default(level).with_targets(SILENCED.map(|it| (it, LevelFilter::OFF)))
}
