//! Many seeds, on as many threads as there are cores, and what they come to.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use sandbox::lock;
use sha2::{Digest, Sha256};

use crate::oracle::Kind;
use crate::run::{Outcome, run};
use crate::script::Script;

/// The sum of some runs. It does not depend on the order in which they ended.
#[derive(Default)]
pub struct Tally {
    pub faults: BTreeMap<String, usize>,
    pub virtual_time: Duration,
    /// The seeds that failed, by kind.
    pub failures: BTreeMap<Kind, Vec<u64>>,
    digests: BTreeMap<u64, [u8; 32]>,
}

impl Tally {
    pub fn add(&mut self, script: &Script, outcome: &Outcome) {
        let seed = script.setup.seed;
        for (kind, count) in &outcome.faults {
            *self.faults.entry(kind.clone()).or_default() += count;
        }
        self.virtual_time += outcome.virtual_time;
        for violation in &outcome.violations {
            let seeds = self.failures.entry(violation.kind).or_default();
            if let Err(index) = seeds.binary_search(&seed) {
                seeds.insert(index, seed);
            }
        }
        self.digests.insert(seed, outcome.trace.digest());
    }

    pub fn fault_count(&self) -> usize {
        self.faults.values().sum()
    }

    /// Of every trace, in hex.
    pub fn digest(&self) -> String {
        let all = self.digests.values().fold(Sha256::new(), Sha256::chain_update).finalize();
        all[..16].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

pub fn run_all(scripts: impl Iterator<Item = Script> + Send, threads: usize) -> Result<Tally> {
    let (scripts, tally) = (Mutex::new(scripts), Mutex::new(Tally::default()));
    let work = || {
        while let Some(script) = { lock(&scripts).next() } {
            let outcome = run(&script, &script.all())?;
            // A long run shows its failures as they come.
            for violation in &outcome.violations {
                eprintln!("Seed {}: {:.250}", script.setup.seed, violation.to_string());
            }
            lock(&tally).add(&script, &outcome);
        }
        anyhow::Ok(())
    };
    std::thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
        workers
            .into_iter()
            .try_for_each(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    Ok(std::mem::take(&mut lock(&tally)))
}
