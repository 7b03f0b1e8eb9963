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
    let names = repairs.targets.iter().map(|it| &it.name);
    let step = on_externals(action, verb, names, first_few(repairs.targets.iter().map(describe)))?;
    Some(Write::new(Effect::Other, step, Operation::Repair(repairs)))
}

pub fn sweep(balancer: &str, unused: &[Arc<External>]) -> Option<Write<Operation>> {
    let names = || unused.iter().map(|it| &it.name);
    let step = on_externals(StepAction::Delete, "delete unused", names(), first_few(names()))?;
    let ids = unused.iter().map(|it| it.id.clone()).collect();
    Some(Write::new(Effect::Other, step, Operation::Sweep(balancer.into(), ids)).locking("sweep"))
}

/// One step for any number of external services, or `None` for none.
fn on_externals<'a>(
    action: StepAction,
    verb: &str,
    names: impl ExactSizeIterator<Item = &'a String>,
    details: String,
) -> Option<Step> {
    let count = names.len();
    let kind = if count > 1 { "external services" } else { "external service" };
    let resource = format!("{kind} {}", excerpt(&first_few(names)));
    (count > 0).then(|| Step::new(action, resource, format!("{verb} {kind} {}", excerpt(&details))))
}
