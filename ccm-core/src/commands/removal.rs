//! Carries out the operator's orders for orphans, through the controller's own planner, guards and
//! executor. It stores nothing, so a command can be cut off and run again.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::survey::Survey;
use super::terminal::say;
use crate::cloud::address::claim::Order;
use crate::controllers::route;
use crate::controllers::service::attempt::{Attempt, History};
use crate::controllers::service::planner::Planner;
use crate::executor::locks::Held;
use crate::executor::{Action, Executor};
use crate::plan::step;
use crate::{Error, Goal, Orphan, Outcome, Plan, Read, Result};

/// The slowest cloud's own tools allow a deletion this long.
const DEADLINE: Duration = Duration::from_secs(15 * 60);
/// How long a preview waits for a cloud that cannot say yet what there is to do.
const PREVIEW_DEADLINE: Duration = Duration::from_secs(30);
pub(super) const LONGEST_POLL: Duration = Duration::from_secs(2);

/// How a removal ended.
pub(super) enum Removal {
    /// With the last of its Warnings, which say what it left and why.
    Done(Option<String>),
    /// It now takes this step, which the preview did not show.
    Unforeseen(String),
}

/// The steps of one command.
#[derive(Default)]
pub(super) struct Steps {
    /// Those of the preview. No other is run.
    pub shown: Vec<String>,
    pub begun: Vec<String>,
    /// Whether the preview has been printed, so that a step is not printed again as it begins.
    pub is_printed: bool,
}

impl Steps {
    fn begin(&mut self, plan: &Plan<Action>) {
        add_new(&mut self.begun, plan.steps().map(|step| &step.description));
        if plan.has_steps() && !self.is_printed {
            say(&step::describe(plan.steps()));
        }
    }
}

pub(super) fn add_new<'a>(steps: &mut Vec<String>, more: impl Iterator<Item = &'a String>) {
    for step in more {
        steps.extend((!steps.contains(step)).then(|| step.clone()));
    }
}

fn route_deletion(survey: &Survey, orphan: &Orphan) -> Option<Plan<Action>> {
    Some(route::deletion(survey.cloud.routes.as_ref()?, *orphan.route.clone()?))
}

/// The steps of a removal, with no write.
pub(super) async fn preview(survey: &Survey, it: &Orphan, order: &Order) -> Result<Vec<String>> {
    if let Some(plan) = route_deletion(survey, it) {
        return Ok(plan.steps().map(|step| step.description.clone()).collect());
    }
    let (planner, start) = (Planner { order: order.clone(), ..survey.planner()? }, Instant::now());
    loop {
        let (plan, _) = planner.plan(Goal::Discard(it), Instant::now(), Read::Normal).await?;
        let steps = plan.steps().chain(&plan.later_steps);
        let steps = Vec::from_iter(steps.map(|step| step.description.clone()));
        match plan.outcome {
            Outcome::Pending { why, .. } if steps.is_empty() => {
                wait(start, PREVIEW_DEADLINE, LONGEST_POLL, why).await?;
            }
            _ => return plan.refusals.into_iter().next().map_or(Ok(steps), Err),
        }
    }
}

pub(super) async fn remove(
    survey: &Survey,
    orphan: &Orphan,
    order: &Order,
    steps: &mut Steps,
) -> Result<Removal> {
    let (start, executor, mut warning) = (Instant::now(), Executor::default(), None);
    survey.setup.fence.open();
    if let Some(plan) = route_deletion(survey, orphan) {
        steps.begin(&plan);
        return executor.execute(plan).await.map(|_| Removal::Done(None));
    }
    let planner = Planner { order: order.clone(), ..survey.planner()? };
    let (mut history, mut held) = (History::default(), Held::default());
    loop {
        let (goal, now) = (Goal::Discard(orphan), Instant::now());
        let mut attempt = Attempt::new(&planner, &executor, &mut history, &mut held, goal, now);
        let plan = attempt.plan(Read::Normal).await?.plan;
        if let Some(step) = plan.steps().find(|step| !steps.shown.contains(&step.description)) {
            return Ok(Removal::Unforeseen(step.description.clone()));
        }
        steps.begin(&plan);
        let (warned, refusal) = (plan.notices().iter().find(|it| it.is_warning), plan.refusal());
        warning = warned.map(|notice| notice.message.clone()).or(warning);
        let Outcome::Pending { check_in, why } = attempt.execute(plan).await? else {
            return refusal.map_or(Ok(Removal::Done(warning)), Err);
        };
        wait(start, DEADLINE, check_in, why).await?;
    }
}

/// Waits for the next plan. Past the deadline it fails, with what is being waited for.
async fn wait(start: Instant, deadline: Duration, check_in: Duration, why: String) -> Result<()> {
    if start.elapsed() > deadline {
        return Err(Error::transient(why).context(format_args!("after {deadline:?}")));
    }
    sleep(check_in.max(start.elapsed() / 10).min(LONGEST_POLL)).await;
    Ok(())
}
