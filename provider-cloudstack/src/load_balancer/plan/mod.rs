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

use super::marks::{BaseName, owner};
use super::observe::{Observation, Obstacle, Subject};
use super::write::Operation;

const ADDRESS_POLL: Duration = Duration::from_secs(1);

pub fn plan(
    request: &Request<'_>,
    observation: Observation,
    assignment: &Assignment,
) -> Result<Plan<Operation>> {
    let Observation { subject, suspects, tagging, addresses } = observation;
    let chosen = assignment.chosen.and_then(|it| addresses.get(it)).map_or("", |it| it.ip.as_str());
    let plan = match (subject, request.goal.desired()) {
        (Subject::Obstacle(Obstacle::Waiting(why)), _) => {
            Plan::new(Outcome::pending(ADDRESS_POLL, why))
        }
        (Subject::Obstacle(Obstacle::Useless(address)), _) => {
            let (base, tags) = (BaseName::of_goal(request.goal), owner::tags_on(&address));
            let why = "An address that cannot be used is being released";
            Plan::new(Outcome::pending(Duration::ZERO, why))
                .holding(format!("address {}", address.ip))
                .then(removal::release(&base, &address, &tags, tagging))
        }
        (Subject::Remains(remains), _) => removal::plan(request, &remains, assignment, tagging),
        (Subject::Internal(observed), Some(desired)) => {
            internal::plan(request, &desired.service, &observed)
        }
        // Only the target has been read in full, so no other address can be planned for.
        (Subject::Public(observed), _) if observed.target.frontend.address.ip != chosen => {
            let ip = observed.target.frontend.address.ip;
            return Err(Error::transient(format!("address {ip} is not the Service's to use")));
        }
        (Subject::Public(observed), Some(desired)) => {
            public::plan(request, desired, &observed, assignment, tagging.is_allowed)?
        }
        (_, None) => return Err(Error::transient("the observation is for another goal")),
    };
    Ok(plan.with_notices(suspects.iter().map(|ip| notices::suspect(ip))))
}
