//! The writes that bring Cattle in line with a goal. Nothing here does I/O.
//!
//! A plan has the writes that Cattle's states allow now, and is pending until Cattle has carried
//! them out.

#[cfg(test)]
mod fuzz;
mod haproxy;
pub mod operation;
mod routing;
mod state;
#[cfg(test)]
mod tests;
mod update;
mod writes;

use std::time::Duration;

use ccm_core::{
    Desired, Effect, Error, Notice, Outcome, Plan, Request, Result, ServicePort, Step, StepAction,
    Write, excerpt, first_few,
};
use serde_json::json;
use tokio::time::Instant;

use self::operation::{CHECK_IN, Operation};
use self::update::Update;
use super::names::STACK;
use super::observe::Observed;
use super::spec::Port;
use crate::api::wire::{Metadata, Resource};

/// `timeout` is how long Cattle may stay in one stage of a change.
pub fn plan(
    request: &Request<'_>,
    mut observed: Observed,
    taken_ports: &[ServicePort],
    timeout: Duration,
) -> Result<Plan<Operation>> {
    let Some(desired) = request.goal.desired() else { return Ok(deletion(observed)) };
    let (refusal, notice) = left_out(&observed);
    let (refusals, notices) = (
        [observed.spec.refusal.clone(), refusal],
        [notice, unprobed(desired), observed.spec.notice()],
    );
    let plan = match observed.balancer.take() {
        None => creation(observed, request, timeout),
        Some(balancer) => {
            observed.spec.ports.retain(|it| !taken_ports.iter().any(|taken| taken.port == it.port));
            let is_restricted = desired.unread_restriction.is_some();
            let Request { cluster_id, marks_existing, .. } = *request;
            let outage = state::outage(&balancer).filter(|_| !desired.service.ingress().is_empty());
            let update = Update { observed, balancer, cluster_id, marks_existing, is_restricted };
            update.plan(timeout, desired.unread_restriction.as_ref())?.with_outages(outage)
        }
    };
    Ok(plan.refusing(refusals.into_iter().flatten()).with_notices(notices.into_iter().flatten()))
}

/// What to say of the Nodes that cannot be members.
fn left_out(observed: &Observed) -> (Option<Error>, Option<Notice>) {
    let nodes = first_few(&observed.left_out);
    if observed.keeps_members {
        let message = format!("no node can be a member, so the members stay as they are: {nodes}");
        return (Some(Error::transient(message).with_reason("NoEligibleNodes")), None);
    }
    let notice = Notice::warning("NodesLeftOut", format!("Left out of the balancer: {nodes}"));
    (None, (!nodes.is_empty()).then_some(notice))
}

fn unprobed(desired: &Desired) -> Option<Notice> {
    let message = "externalTrafficPolicy is Local, but Rancher balancers do not probe healthCheckNodePort, \
        so connections sent to a node with no pod will fail; leave --follow-endpoints on, and let \
        the controller watch EndpointSlices";
    let is_local = desired.service.spec.external_traffic_policy == "Local";
    (is_local && !desired.follows_endpoints)
        .then(|| Notice::warning("HealthCheckNodePortIgnored", message))
}

/// Cattle takes no link or rule until it has registered the balancer, so the next plan has those.
fn creation(observed: Observed, request: &Request<'_>, timeout: Duration) -> Plan<Operation> {
    let Observed { name, stack, image, spec, listed_at, .. } = observed;
    let pending =
        |why: String| Plan::new(Outcome::pending(CHECK_IN, &why)).in_transition(why, timeout);
    if let Some(stack) = stack.as_ref().filter(|stack| !stack.is_live()) {
        return pending(excerpt(&format!("stack {} is {}", stack.name, stack.state)));
    }
    let create_stack = stack.is_none().then(|| {
        let step = Step::create(format!("stack {STACK}"), format!("create stack {STACK}"));
        Write::new(
            Effect::Other,
            step,
            Operation::CreateStack(listed_at.unwrap_or_else(Instant::now)),
        )
    });
    let (image, ports) = (image.unwrap_or_default(), Port::all_published(&spec.ports));
    let description =
        format!("create balancer {name} from {}, publishing {}", excerpt(&image), ports.join(", "));
    let step = writes::on_balancer(StepAction::Create, &name, description);
    let plan = pending(format!("balancer {name} is registering"));
    let [cluster_id, cluster_name] =
        [request.cluster_id, request.cluster_name].map(|it| Some(it.into()));
    let body = json!({
        "name": name, "metadata": Metadata { cluster_id, cluster_name }, "lbConfig": {},
        "launchConfig": {"imageUuid": format!("docker:{image}"), "ports": ports},
    });
    let create = Operation::CreateBalancer(stack.map(|it| it.id), body);
    // Cattle chooses the host, so an earlier balancer's address cannot be asked for.
    plan.then(create_stack).then([Write::new(Effect::Acquires, step, create)])
}

fn deletion(Observed { name, balancer, unused, .. }: Observed) -> Plan<Operation> {
    let sweep = writes::sweep(&name, &unused);
    let delete = balancer.filter(Resource::is_live).map(|balancer| {
        let step =
            writes::on_balancer(StepAction::Delete, &name, format!("delete balancer {name}"));
        Write::new(Effect::Other, step.disruptive(true), Operation::Delete(name, balancer.links))
    });
    Plan::new(Outcome::Removed).then(delete).then(sweep)
}
