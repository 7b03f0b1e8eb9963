//! `cargo xtask simulate`: the real controllers on a virtual clock, under seeded work and faults.
//!
//! A seed gives a [`script`]. The [`world`] plays it, the [`oracle`] judges what the controllers
//! do, and a failure is [shrunk](shrink) to the events that it needs.

mod batch;
mod keys;
#[cfg(test)]
mod manifests;
mod oracle;
#[cfg(test)]
mod outages;
mod provider;
#[cfg(test)]
mod regressions;
mod run;
mod script;
mod shrink;
#[cfg(test)]
mod tests;
mod trace;
mod world;

use std::io::Write;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::batch::{Tally, run_all};
use crate::oracle::Kind;
use crate::provider::Provider;
use crate::run::run;
use crate::script::{Action, Feature, Script};

/// Runs the real controllers on a virtual clock, under work and faults that a seed decides
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask simulate")]
struct Args {
    provider: Provider,
    /// Run this seed [default: a random one]
    #[arg(long, conflicts_with = "seeds")]
    seed: Option<u64>,
    /// Run the seeds from A up to, but not including, B
    #[arg(long, value_name = "A..B", value_parser = range)]
    seeds: Option<Range<u64>>,
    /// Of those seeds, run only the ones that have all of these features
    #[arg(
        long,
        value_name = "FEATURES",
        value_delimiter = ',',
        requires = "seeds",
        conflicts_with = "seed"
    )]
    with: Vec<Feature>,
    /// Play only the seed's events with these numbers, and print the timeline
    #[arg(long, value_delimiter = ',', num_args = 0.., requires = "seed", conflicts_with = "seeds")]
    events: Option<Vec<usize>>,
    /// Print each seed's events, and run nothing
    #[arg(long)]
    list: bool,
    /// Print the whole trace, with every request and log line
    #[arg(long, conflicts_with = "seeds")]
    trace: bool,
    /// List the seeds that fail, and shrink none
    #[arg(long)]
    no_shrink: bool,
    /// How many seeds run at once [default: the number of cores]
    #[arg(long)]
    jobs: Option<NonZeroUsize>,
    /// Have `cargo xtask` use an optimised build
    #[arg(long)]
    release: bool,
}

fn range(text: &str) -> Result<Range<u64>> {
    let (start, end) = text.split_once("..").context("write two numbers, such as 0..100")?;
    let range = start.parse()?..end.parse()?;
    ensure!(!range.is_empty(), "the second number must be the larger");
    Ok(range)
}

fn main() -> ExitCode {
    match simulate(&Args::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// True if it passed. Standard output depends on the arguments alone, so times go to standard error.
fn simulate(args: &Args) -> Result<bool> {
    let seed = args.seed.unwrap_or_else(|| fastrand::u64(..1 << 32));
    let seeds = args.seeds.clone().unwrap_or(seed..seed.saturating_add(1));
    let scripts = seeds.map(|seed| Script::new(args.provider, seed));
    let mut scripts = scripts.filter(|it| args.with.iter().all(|feature| it.setup.has(*feature)));
    if args.list {
        scripts
            .try_for_each(|script| std::io::stdout().write_all(script.to_string().as_bytes()))?;
        return Ok(true);
    }
    let start = Instant::now();
    let jobs = args.jobs.map_or_else(std::thread::available_parallelism, Ok)?;
    let tally = match args.seeds {
        Some(_) => run_all(scripts, jobs.get())?,
        None => run_one(args, &Script::new(args.provider, seed))?,
    };
    let speed = speed(&tally, start.elapsed());

    for (&kind, seeds) in &tally.failures {
        println!(
            "Seeds that fail with {kind}: {}, from {:?}",
            seeds.len(),
            &seeds[..seeds.len().min(20)]
        );
        if args.events.is_none() && !args.no_shrink {
            explain(&Script::new(args.provider, seeds[0]), kind)?;
        }
    }
    tally.faults.iter().for_each(|(kind, count)| println!("{count:9}  {kind}"));
    eprintln!("{speed}");
    println!("{} faults\ntrace {}", tally.fault_count(), tally.digest());
    Ok(tally.failures.is_empty())
}

fn run_one(args: &Args, script: &Script) -> Result<Tally> {
    let (seed, count) = (script.setup.seed, script.events.len());
    let kept = args.events.clone().unwrap_or_else(|| script.all());
    ensure!(
        kept.iter().all(|number| *number < count),
        "seed {seed} has only {count} events, which are numbered from 0"
    );
    println!("Seed {seed} on {}, with {} of its {count} events", args.provider, kept.len());
    let (outcome, mut tally) = (run(script, &kept)?, Tally::default());
    if args.trace {
        println!("{}", outcome.trace.in_full());
    } else if args.events.is_some() {
        println!("{}", outcome.trace.timeline());
    }
    tally.add(script, &outcome);
    Ok(tally)
}

/// Shrinks a failure, and prints its timeline and the command that replays it.
fn explain(script: &Script, kind: Kind) -> Result<()> {
    let fails = |kept: &[usize]| Ok(run(script, kept)?.has(kind));
    // Many failures need no fault, and a run without any is the cheapest to repeat.
    let mut calm = script.all();
    calm.retain(|number| !matches!(script.events[*number].action, Action::Disrupt(_)));
    let kept = shrink::shrink(if fails(&calm)? { calm } else { script.all() }, fails)?;
    println!("\n{}", run(script, &kept)?.trace.timeline());
    println!(
        "Replay {kind} with:\n  {}\n",
        replay_command(script.setup.provider, script.setup.seed, &kept)
    );
    Ok(())
}

fn replay_command(provider: Provider, seed: u64, kept: &[usize]) -> String {
    let events = Vec::from_iter(kept.iter().map(ToString::to_string)).join(",");
    format!("cargo xtask simulate {provider} --seed {seed} --events {events}")
}

fn speed(tally: &Tally, wall_time: Duration) -> String {
    let hourly =
        |time: Duration| tally.fault_count() as f64 * 3600.0 / time.as_secs_f64().max(0.01);
    let hours = tally.virtual_time.as_secs_f64() / 3600.0;
    let by_wall = format!(
        "{hours:.1} simulated hours took {wall_time:.1?}: {:.0} faults an hour",
        hourly(wall_time)
    );
    match cpu_time() {
        Some(cpu) => format!(
            "{by_wall}. They took {cpu:.1?} of CPU time: {:.0} faults an hour on each core",
            hourly(cpu)
        ),
        None => by_wall,
    }
}

/// Only Linux has this file, which counts user and system time in hundredths of a second.
fn cpu_time() -> Option<Duration> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let times = stat.rsplit(')').next()?.split_whitespace().skip(11).take(2);
    Some(Duration::from_millis(times.map(|it| it.parse::<u64>().ok()).sum::<Option<u64>>()? * 10))
}
