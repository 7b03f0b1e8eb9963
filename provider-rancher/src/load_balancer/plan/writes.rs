//! Each write with its step, as a person reads it.

use std::sync::Arc;

use ccm_core::{Effect, Step, StepAction, Write, excerpt, first_few};

use super::operation::{Operation, Repairs};
use crate::api::wire::External;
use crate::load_balancer::targets::{Repair, Target};

pub fn on_balancer(action: StepAction, name: &str, description: String) -> Step {
    Step::new(action, format!("balancer {name}"), description)
}

pub fn repair(repairs: Repairs) -> Option<Write<Operation>> {
    let (action, verb) = match repairs.repair {
        Repair::Create => (StepAction::Create, "create and activate"),
        Repair::Readdress => (StepAction::Update, "change the address of"),
        Repair::Activate => (StepAction::Update, "activate"),
        Repair::Mark => (StepAction::Update, "put the cluster ID on"),
    };
    let describe = |it: &Target| match repairs.repair {
        Repair::Create | Repair::Readdress => format!("{} ({})", it.name, it.member.address),
        Repair::Activate | Repair::Mark => it.name.clone(),
    };
    let step = on_externals(action, verb, &repairs.targets, |it| &it.name, describe)?;
    Some(Write::new(Effect::Other, step, Operation::Repair(repairs)))
}

pub fn sweep(balancer: &str, unused: &[Arc<External>]) -> Option<Write<Operation>> {
    let step = on_externals(
        StepAction::Delete,
        "delete unused",
        unused,
        |it| &it.name,
        |it| it.name.clone(),
    )?;
    let (balancer, ids) = (balancer.to_owned(), unused.iter().map(|it| it.id.clone()).collect());
    Some(Write::new(Effect::Other, step, Operation::Sweep { balancer, ids }).locking("sweep"))
}

/// One step for any number of external services.
fn on_externals<T>(
    action: StepAction,
    verb: &str,
    externals: &[T],
    name: impl Fn(&T) -> &String,
    describe: impl Fn(&T) -> String,
) -> Option<Step> {
    let kind = if externals.len() > 1 { "external services" } else { "external service" };
    let resource = format!("{kind} {}", excerpt(&first_few(externals.iter().map(name))));
    let description =
        format!("{verb} {kind} {}", excerpt(&first_few(externals.iter().map(describe))));
    (!externals.is_empty()).then(|| Step::new(action, resource, description))
}
