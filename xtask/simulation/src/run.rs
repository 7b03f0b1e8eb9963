//! One run: a script, played on one thread and a virtual clock.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::runtime::{Builder, LocalOptions};
use tokio::time::Instant;

use crate::oracle::{Kind, Violation};
use crate::script::Script;
use crate::trace::{Topic, Trace};
use crate::world::{Failed, World};

pub struct Outcome {
    /// A run ends at its first violations, since later ones may only follow from them.
    pub violations: Vec<Violation>,
    /// By kind.
    pub faults: BTreeMap<String, usize>,
    pub virtual_time: Duration,
    pub trace: Trace,
}

impl Outcome {
    pub fn has(&self, kind: Kind) -> bool {
        self.violations.iter().any(|violation| violation.kind == kind)
    }
}

/// Plays the events whose numbers are in `kept`. The same arguments give the same outcome.
pub fn run(script: &Script, kept: &[usize]) -> Result<Outcome> {
    fastrand::seed(script.setup.seed);
    // Production's runtime looks for events as often.
    let runtime = Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .event_interval(1)
        .build_local(LocalOptions::default())?;
    let played = catch_unwind(AssertUnwindSafe(|| runtime.block_on(play(script, kept))));
    played.map_err(|_| anyhow!("the simulation panicked on seed {}", script.setup.seed))?
}

async fn play(script: &Script, kept: &[usize]) -> Result<Outcome> {
    let (run, trace, start) = (sandbox::Run::begin(), Trace::begin(), Instant::now());
    trace.note(Topic::Script, format!("{:?}", script.setup));
    let mut world = World::new(&script.setup, run.network(), trace.clone()).await?;
    let violations = match world.play(&script.events, kept).await.map_err(anyhow::Error::downcast) {
        Ok(()) => Vec::new(),
        Err(Ok(Failed(violations))) => violations,
        Err(Err(error)) => vec![Kind::BrokenRun.because(format!("{error:#}"))],
    };
    violations
        .iter()
        .for_each(|violation| trace.note(Topic::Script, format!("FAILED {violation}")));
    Ok(Outcome { violations, faults: world.faults(), virtual_time: start.elapsed(), trace })
}
