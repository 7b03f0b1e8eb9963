//! `verify`: an acceptance test of whichever controller is running, with real traffic.
//!
//! It writes only to Kubernetes, in a namespace of its own. The cloud's fence stays closed.

pub(crate) mod backend;
pub(super) mod objects;
mod trial;

use self::trial::Trial;
use super::finding::Findings;
use super::survey::{Report, Survey};
use super::terminal::say;
use crate::app::signals::Signals;
use crate::{Error, Result};

pub(super) async fn run(
    survey: &Survey,
    image: Option<String>,
    signals: &Signals,
) -> Result<Report> {
    let prepared = signals.stop.run_until_cancelled(Trial::prepare(survey, image)).await;
    let (mut trial, mut findings) = (prepared.ok_or_else(interrupted)??, Findings::default());
    say(&trial.introduction());
    let result = signals.stop.run_until_cancelled(trial.take_steps(&mut findings)).await;
    if let Err(error) = result.unwrap_or_else(|| Err(interrupted())) {
        findings.fail(trial.step, error);
    }
    say("Cleaning up...");
    let cleaned = signals.hurry.run_until_cancelled(trial.clean_up()).await;
    let cleaned = cleaned.unwrap_or_else(|| Err(interrupted()));
    let remedy = format!("run `kubectl delete namespace {}`", trial.namespace);
    findings.conclude("clean-up", cleaned.map_err(|error| error.remedy(remedy)));
    Ok(findings.report())
}

fn interrupted() -> Error {
    Error::transient("interrupted")
}
