//! A plan's writes, as a person reads them.

use ccm_core::{Step, StepAction, excerpt, first_few};

use super::edits::{Delta, Edits};
use crate::api::wire::External;
use crate::load_balancer::names::STACK;
use crate::load_balancer::targets::{Repair, Target};

fn balancer(name: &str) -> String {
    format!("balancer {name}")
}

pub fn creation(name: &str, has_stack: bool, image: &str, ports: &[String]) -> Vec<Step> {
    let stack = Step::create(format!("stack {STACK}"), format!("create stack {STACK}"));
    let description =
        format!("create balancer {name} from {}, publishing {}", excerpt(image), ports.join(", "));
    let balancer = Step::create(balancer(name), description);
    (!has_stack).then_some(stack).into_iter().chain([balancer]).collect()
}

/// The steps for a balancer and its targets.
pub fn update(name: &str, targets: &[Target], edits: &Edits) -> Vec<Step> {
    let [mut create, mut readdress, mut activate, mut mark] = [const { Vec::new() }; 4];
    for target in targets {
        let (name, address) = (&*target.name, Some(target.member.address));
        match target.repair() {
            Some(Repair::Create) => create.push((name, address)),
            Some(Repair::Readdress(_)) => readdress.push((name, address)),
            Some(Repair::Activate(_)) => activate.push((name, None)),
            Some(Repair::Mark(_)) => mark.push((name, None)),
            None => {}
        }
    }
    let edit = |description| Step::update(balancer(name), description);
    let set = |what, delta: Delta| edit(format!("set the {what} of {name}: {delta}"));
    let publish = |ports: &[String]| edit(format!("publish {} on {name}", ports.join(", ")));
    let steps = [
        on_externals(StepAction::Create, "create and activate", &create),
        on_externals(StepAction::Update, "change the address of", &readdress),
        on_externals(StepAction::Update, "activate", &activate),
        on_externals(StepAction::Update, "put the cluster ID on", &mark),
        edits.links.map(|delta| set("service links", delta)),
        edits.rules.map(|delta| set("port rules", delta).disruptive(edits.closes_port)),
        edits.ports.as_deref().map(|ports| publish(ports).disruptive(edits.closes_port)),
        edits.mark.then(|| edit(format!("put the cluster ID on balancer {name}"))),
        edits.activate.then(|| edit(format!("activate balancer {name}"))),
    ];
    steps.into_iter().flatten().collect()
}

pub fn deletion(name: &str) -> Step {
    Step::delete(balancer(name), format!("delete balancer {name}")).disruptive(true)
}

pub fn sweep(unused: &[&External]) -> Option<Step> {
    let names: Vec<_> = unused.iter().map(|external| (external.name.as_str(), None)).collect();
    on_externals(StepAction::Delete, "delete unused", &names)
}

/// One step for any number of external services, each with its new address if it gets one.
fn on_externals(
    action: StepAction,
    verb: &str,
    externals: &[(&str, Option<std::net::IpAddr>)],
) -> Option<Step> {
    let kind = if externals.len() > 1 { "external services" } else { "external service" };
    let names = excerpt(&first_few(externals.iter().map(|(name, _)| name)));
    let addressed = externals.iter().map(|(name, address)| {
        address.map_or_else(|| (*name).to_owned(), |address| format!("{name} ({address})"))
    });
    let description = format!("{verb} {kind} {}", excerpt(&first_few(addressed)));
    (!externals.is_empty()).then(|| Step::new(action, format!("{kind} {names}"), description))
}
