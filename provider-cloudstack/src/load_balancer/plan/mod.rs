//! Compares a goal with an observation, and gives the writes. Nothing here makes a call.

mod access;
mod firewall;
mod internal;
mod notices;
mod port;
mod public;
mod removal;

use std::time::Duration;

use ccm_core::{Assignment, Error, Outcome, Plan, Request, Result};

use super::annotations::ACQUIRING_SINCE;
use super::marks::{BaseName, Owner, owner};
use super::observe::{Observation, Obstacle, Subject, Tagging};
use super::write::{Operation, Write, tags};

const ADDRESS_POLL: Duration = Duration::from_secs(1);

pub fn plan(
    request: &Request<'_>,
    observation: Observation,
    assignment: &Assignment,
) -> Result<Plan<Operation>> {
    let Observation { subject, suspects, tagging, addresses } = observation;
    let chosen = assignment.chosen.and_then(|it| addresses.get(it)).map_or("", |it| it.ip.as_str());
    let plan = match (subject, request.goal.desired()) {
        (Subject::Obstacle(obstacle), _) => return Ok(clear(request, obstacle, tagging)),
        (Subject::Remains(remains), _) => removal::plan(request, &remains, assignment, tagging),
        (Subject::Internal(observed), Some(desired)) => {
            internal::plan(request, &desired.service, &observed)
        }
        // Only the target has been read in full, so no other address can be planned for.
        (Subject::Public(observed), _) if observed.target.ip() != chosen => {
            let ip = observed.target.ip();
            return Err(Error::transient(format!("address {ip} is not the Service's to use")));
        }
        (Subject::Public(observed), Some(desired)) => {
            public::plan(request, desired, &observed, assignment, tagging.is_allowed)?
        }
        (_, None) => return Err(Error::transient("the observation is for another goal")),
    };
    Ok(plan.with_notices(suspects.iter().map(|ip| notices::suspect(ip))))
}

/// The plan that has to come before the one for the goal.
fn clear(request: &Request<'_>, obstacle: Obstacle, tagging: Tagging) -> Plan<Operation> {
    let base = BaseName::of_goal(request.goal);
    let plan = |why: &str, ip: &str| {
        Plan::new(Outcome::pending(Duration::ZERO, why)).holding(format!("address {ip}"))
    };
    match obstacle {
        Obstacle::Waiting(why) => Plan::new(Outcome::pending(ADDRESS_POLL, why)),
        Obstacle::Stuck(address) => {
            let forget = Operation::Annotate(vec![(ACQUIRING_SINCE.name(), None)]);
            plan("An unusable address is being released", &address.ip)
                .then(removal::release(&base, &address, &owner::tags_on(&address), tagging))
                .then(request.goal.service().map(|_| Write::bookkeeping(forget)))
        }
        Obstacle::Recovered(address) => {
            let owner = Owner { is_proven: false, ..Owner::new(&base, request.cluster_id) };
            plan("The address of an unanswered request is being claimed", &address.ip)
                .then(tags::set_owner(&address, owner).into_iter().filter(|_| tagging.is_allowed))
                .then(removal::remember(&base, &address, false))
        }
    }
}
