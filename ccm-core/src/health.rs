//! The named checks behind `/healthz`, `/livez` and `/readyz`.

use std::sync::{Arc, Mutex};

use crate::sync::Locked;

/// The question that a check answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Probe {
    /// Would a restart help? Asked by `/healthz` and `/livez`.
    Liveness,
    /// Is it doing its job? Asked by `/readyz`, which runs the liveness checks too.
    Readiness,
}

struct Check {
    name: String,
    probe: Probe,
    run: Box<dyn Fn() -> Result<(), String> + Send>,
}

#[derive(Clone, Default)]
pub(crate) struct Health(Arc<Mutex<Vec<Check>>>);

impl Health {
    /// Checks of one name are reported as one, which fails if any of them does.
    pub fn add(
        &self,
        name: &str,
        probe: Probe,
        run: impl Fn() -> Result<(), String> + Send + 'static,
    ) {
        self.0.locked().push(Check { name: name.to_owned(), probe, run: Box::new(run) });
    }

    /// Each check's name and verdict, in the order they were added.
    pub fn run(&self, probe: Probe) -> Vec<(String, Result<(), String>)> {
        let mut verdicts: Vec<(String, Result<(), String>)> = Vec::new();
        for check in self
            .0
            .locked()
            .iter()
            .filter(|check| check.probe == Probe::Liveness || check.probe == probe)
        {
            match verdicts.iter_mut().find(|(name, _)| *name == check.name) {
                Some((_, verdict @ Ok(()))) => *verdict = (check.run)(),
                Some(_) => {}
                None => verdicts.push((check.name.clone(), (check.run)())),
            }
        }
        verdicts
    }
}
