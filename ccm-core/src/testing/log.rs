//! Sends each log line to the standard error of the simulated process that wrote it.
//!
//! One subscriber serves them all, since making a new one makes `tracing` visit every call site.

use std::io::{self, Write};
use std::sync::Once;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use super::process::{State, current_process};
use crate::app::logging::targets;
use crate::text::LogLines;

impl State {
    pub fn start_log(&self, level: LevelFilter) -> crate::Result<()> {
        static INSTALLED: Once = Once::new();
        if self.stderr.is_some() {
            self.log_level.get_or_init(|| level);
            INSTALLED.call_once(install);
        }
        Ok(())
    }
}

fn install() {
    let is_wanted = dynamic_filter_fn(|event, _| {
        current_process().is_some_and(|it| it.log_level.get().is_some_and(|it| event.level() <= it))
    });
    let lines = fmt::layer().without_time().with_target(false).with_writer(|| LogLines(Stderr));
    let filtered = tracing_subscriber::registry().with(lines).with(is_wanted);
    // A test may have a subscriber of its own.
    let _ = filtered.with(targets(LevelFilter::TRACE)).try_init();
}

struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        current_process().inspect(|process| process.say(String::from_utf8_lossy(line).trim()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
