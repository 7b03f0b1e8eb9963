//! Carries out the operator's order for one orphan, through the controller's own planner, guards
//! and executor. It keeps no state, so a command can be cut off and run again.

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
use crate::{Cloud, Error, Goal, Orphan, Outcome, Plan, Read, Result};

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

pub(super) fn note(steps: &mut Vec<String>, step: &String) {
    if !steps.contains(step) {
        steps.push(step.clone());
    }
}

fn route_deletion(cloud: &Cloud, orphan: &Orphan) -> Option<Plan<Action>> {
    Some(route::deletion(cloud.routes.as_ref()?, *orphan.route.clone()?))
}

/// The steps of a removal, with no write.
pub(super) async fn preview(
    survey: &Survey<'_>,
    cloud: &Cloud,
    orphan: &Orphan,
    order: &Order,
) -> Result<Vec<String>> {
    if let Some(plan) = route_deletion(cloud, orphan) {
        return Ok(plan.steps().map(|step| step.description.clone()).collect());
    }
    let (planner, start) =
        (Planner { order: order.clone(), ..survey.planner(cloud)? }, Instant::now());
    loop {
        let (plan, _) = planner.plan(Goal::Discard(orphan), Instant::now(), Read::Normal).await?;
        let steps =
            Vec::from_iter(plan.steps().chain(&plan.later_steps).map(|it| it.description.clone()));
        match plan.outcome {
            Outcome::Pending { why, .. }
                if steps.is_empty() && start.elapsed() > PREVIEW_DEADLINE =>
            {
                return Err(Error::transient(why));
            }
            Outcome::Pending { .. } if steps.is_empty() => sleep(LONGEST_POLL).await,
            _ => return plan.refusals.into_iter().next().map_or(Ok(steps), Err),
        }
    }
}

/// Runs only steps that are among those `shown`, and notes them in `begun`.
pub(super) async fn remove(
    survey: &Survey<'_>,
    cloud: &Cloud,
    orphan: &Orphan,
    order: &Order,
    shown: &[String],
    begun: &mut Vec<String>,
) -> Result<Removal> {
    let (start, mut warning) = (Instant::now(), None);
    survey.setup.fence.open();
    if let Some(plan) = route_deletion(cloud, orphan) {
        say(&step::describe(plan.steps()));
        plan.steps().for_each(|step| note(begun, &step.description));
        return Executor::default().execute(plan).await.map(|_| Removal::Done(None));
    }
    let (planner, executor) =
        (Planner { order: order.clone(), ..survey.planner(cloud)? }, Executor::default());
    let (mut history, mut held) = (History::default(), Held::default());
    loop {
        let goal = Goal::Discard(orphan);
        let mut attempt =
            Attempt::new(&planner, &executor, &mut history, &mut held, goal, Instant::now());
        let plan = attempt.plan(Read::Normal).await?.plan;
        if let Some(step) = plan.steps().find(|step| !shown.contains(&step.description)) {
            return Ok(Removal::Unforeseen(step.description.clone()));
        }
        plan.steps().for_each(|step| note(begun, &step.description));
        let (warned, refusal) =
            (plan.notices().iter().find(|notice| notice.is_warning), plan.refusal());
        warning = warned.map(|notice| notice.message.clone()).or(warning);
        if plan.has_steps() {
            say(&step::describe(plan.steps()));
        }
        match attempt.execute(plan).await? {
            Outcome::Pending { why, .. } if start.elapsed() > DEADLINE => {
                return Err(Error::transient(why).context(format_args!("after {DEADLINE:?}")));
            }
            Outcome::Pending { check_in, .. } => {
                sleep(check_in.max(start.elapsed() / 10).min(LONGEST_POLL)).await;
            }
            _ => return refusal.map_or(Ok(Removal::Done(warning)), Err),
        }
    }
}
