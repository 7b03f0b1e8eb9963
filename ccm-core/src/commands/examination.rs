//! Compares a Service or a Node with the cloud as it is now, for `status` and `check`.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::leader;
use super::survey::{Survey, UNREAD, each};
use crate::cluster::endpoints::NodeNames;
use crate::controllers::node::observation::{Observation, no_machine};
use crate::controllers::service::members::{Aliases, LeftOut};
use crate::controllers::service::outage;
use crate::controllers::service::ownership::{self, Duty};
use crate::controllers::service::status::{self, DELETING, PAUSED, PROVISIONING};
use crate::text::{age, roughly};
use crate::{
    AddressMark, Desired, Diagnosis, Effect, Hop, Instances, Node, Outcome, Plan, Presence, Result,
    Service, excerpt, first_few,
};

const DRIFTED: &str = "Drifted";
const GATE_CLOSED: &str = "ReadinessGateClosed";
const NO_ENDPOINTS: &str = "NoReadyEndpoints";
const UNINITIALIZED: &str = "Uninitialized";

/// Whether it may pass by itself, or is as its owner wants it.
pub(super) fn is_mild(diagnosis: &Diagnosis) -> bool {
    [PROVISIONING, DELETING, PAUSED, DRIFTED, NO_ENDPOINTS, UNINITIALIZED]
        .contains(&&*diagnosis.reason)
}

/// What is known of one Service.
#[derive(Default)]
pub(super) struct Examination {
    pub service: Arc<Service>,
    /// `None` during a deletion.
    pub desired: Option<Desired>,
    pub left_out: LeftOut,
    pub mark: Option<AddressMark>,
    pub announcer: Option<String>,
    /// Those that the cloud has, if it says so, and whether each is a Node.
    pub members: Option<BTreeMap<String, bool>>,
    /// The Nodes that have a ready endpoint, unless that cannot be read or there is no selector.
    pub endpoints: Option<NodeNames>,
    /// The pods that would be Ready but for our readiness gate.
    pub held_pods: Vec<String>,
    pub warnings: Vec<String>,
    pub problem: Option<Diagnosis>,
}

/// Those that need a person come first. The lack of a leader explains work that is left undone.
pub(super) async fn of_services(
    survey: &Survey,
    only: Option<&str>,
    leader: &Result<String>,
) -> Result<Vec<Examination>> {
    let services = survey.services(|key| only.is_none_or(|only| key == only)).await?;
    let nodes = Aliases::of(&survey.cluster().nodes().all());
    let examine = async |service: Arc<Service>| {
        let mut it = Examination { service, ..Examination::default() };
        if !it.service.spec.selector.is_empty() {
            it.endpoints = survey.endpoints.nodes_of(&it.service).await.ok().flatten();
        }
        let problem = it.diagnose(survey, &nodes, leader).await;
        let problem = problem.unwrap_or_else(|error| Some(Diagnosis::of(&error)));
        it.problem = problem.or(it.lack_of_pods());
        let said = it.problem.as_ref().map_or("", |problem| &problem.message);
        it.warnings.retain(|warning| !said.contains(warning));
        it
    };
    let mut all = each("Services", services, examine).await;
    all.sort_by_key(|it| it.problem.as_ref().map_or(2, |it| u8::from(is_mild(it))));
    Ok(all)
}

impl Examination {
    async fn diagnose(
        &mut self,
        survey: &Survey,
        nodes: &Aliases,
        leader: &Result<String>,
    ) -> Result<Option<Diagnosis>> {
        let (service, planner) = (&self.service, survey.planner()?);
        if ownership::duty(service, &planner.cluster.classes) == Some(Duty::Serve) {
            let mut members = planner.members(service).await?;
            let pods = planner.cluster.pods.of(service).into_iter().filter(|pod| pod.is_waiting());
            self.held_pods = pods.map(|pod| pod.metadata.name.clone()).collect();
            self.left_out = std::mem::take(&mut members.left_out);
            self.desired = Some(planner.desired(service.clone(), members));
        }
        let (plan, assignment) = survey.plan(service, self.desired.as_ref()).await?;
        (self.mark, self.announcer) =
            (assignment.mark, status::announcer(service, plan.announcer.as_deref()));
        self.members =
            plan.members.as_ref().map(|it| it.iter().map(|it| nodes.resolve(it)).collect());
        let warnings = plan.notices().iter().filter(|notice| notice.is_warning);
        self.warnings = warnings.map(|notice| notice.message.clone()).collect();

        // The steps may only come from members that we cannot choose as the controller does.
        let is_unread = plan.notices().iter().any(|it| it.reason == UNREAD);
        let undone = undone(service, &plan).filter(|it| it.0 != Hop::LoadBalancer || !is_unread);
        if ownership::is_paused(service) {
            let waits = undone.map(|(_, what)| format!("; this waits: {what}")).unwrap_or_default();
            let paused = Diagnosis::new(PAUSED, status::pause_reminder(service) + &waits);
            return Ok(Some(self.or_lack_of_members(paused)));
        }
        let undone = undone.map(|(hop, what)| self.explain(hop, &what, leader));
        // Some failures, such as a full address pool, show only on a write. The running controller
        // has left those in the condition.
        let shown = status::shown(service);
        let failure = shown.clone().filter(|it| !is_mild(it));
        Ok(plan.diagnosis().or(failure).or(self.held_by_gate(leader)).or(undone).or(shown))
    }

    /// Only a controller opens the readiness gate, so a rollout stands still while none leads.
    fn held_by_gate(&self, leader: &Result<String>) -> Option<Diagnosis> {
        let cause = format!("the readiness gate holds back pod {}", first_few(&self.held_pods));
        let message = format!("no controller of this release leads, so {cause}");
        (leader::is_absent(leader) && !self.held_pods.is_empty())
            .then(|| Diagnosis { hop: Hop::Endpoints, ..Diagnosis::new(GATE_CLOSED, message) })
    }

    /// Says why `what` is still to do.
    fn explain(&self, hop: Hop, what: &str, leader: &Result<String>) -> Diagnosis {
        let (reason, remedy) = match self.desired {
            Some(_) if status::is_served(&self.service) => {
                (DRIFTED, "the next drift check does that")
            }
            Some(_) => (PROVISIONING, "if that lasts, read the Service's events"),
            None => (DELETING, "if that lasts, read the Service's events"),
        };
        let message = match leader::is_absent(leader) {
            true => format!("no controller of this release leads; still to do: {what}"),
            false => format!("still to do: {what}; {remedy}"),
        };
        let it = Diagnosis { hop, ..Diagnosis::new(reason, message) };
        if (reason, hop) == (DRIFTED, Hop::LoadBalancer) { self.or_lack_of_members(it) } else { it }
    }

    /// A pause or a drift is an outage once it has left the load balancer with no Node.
    fn or_lack_of_members(&self, lesser: Diagnosis) -> Diagnosis {
        let has_none = self.members.as_ref().is_some_and(|it| it.values().all(|is_node| !is_node));
        if !has_none || self.service.ingress().is_empty() || self.desired.is_none() {
            return lesser;
        }
        outage::members_missing(&lesser.message)
    }

    /// The condition speaks of the load balancer, and so does not say this.
    fn lack_of_pods(&self) -> Option<Diagnosis> {
        let selector =
            self.service.spec.selector.iter().map(|(key, value)| format!("{key}={value}"));
        let cause = format!("no ready pod has the labels {}", first_few(selector));
        let remedy = "check the Service's selector, and the pods' readiness";
        let has_none = self.endpoints.as_ref()?.is_empty();
        has_none.then(|| Diagnosis::outage(Hop::Endpoints, NO_ENDPOINTS, cause, remedy))
    }
}

/// What separates the Service from its goal, in the words of a step.
fn undone<O>(service: &Service, plan: &Plan<O>) -> Option<(Hop, String)> {
    let steps = first_few(plan.steps().map(|step| &step.description));
    Some(match plan.outcome() {
        _ if plan.has(Effect::gives_address) => (Hop::Address, steps),
        _ if plan.has(Effect::lets_traffic_in) => (Hop::Ports, steps),
        _ if plan.has_steps() => (Hop::LoadBalancer, steps),
        Outcome::Pending { why, .. } => (Hop::LoadBalancer, format!("wait ({why})")),
        Outcome::Removed => (Hop::LoadBalancer, "remove the finalizer".to_owned()),
        Outcome::Delegated { to } if service.ingress().is_empty() => {
            (Hop::Announcer, format!("wait for {to} to announce the address"))
        }
        Outcome::Delegated { .. } => return None,
        Outcome::Ready(ingress) => (
            Hop::Address,
            status::describe_write(service, &status::changed_ingress(service, ingress)?),
        ),
    })
}

/// What is wrong with a Node, given what the cloud knows of it.
pub(super) async fn of_node(
    survey: &Survey,
    instances: &dyn Instances,
    node: &Node,
    presence: &Result<Presence>,
) -> Option<Diagnosis> {
    let remedy = match presence {
        Ok(Presence::Found(_)) => {
            let observation =
                Observation::make(instances, survey.flags(), node, survey.since).await;
            if let Err(error) = observation.and_then(|it| it.steps(node)) {
                return Some(Diagnosis::of(&error));
            }
            "if that lasts, check that the controller leads and read the Node's events".to_owned()
        }
        Ok(Presence::NotOurs) if node.is_unmanaged() => {
            format!("it is unmanaged, so remove either the taint or the label {}", Node::UNMANAGED)
        }
        Ok(Presence::NotOurs) => format!(
            "its provider ID {} is another provider's, so start that one's controller, or register \
             the Node again without the ID",
            excerpt(&node.spec.provider_id)
        ),
        Ok(Presence::Unlisted | Presence::Gone) => return Some(Diagnosis::of(&no_machine(node))),
        Err(error) => return Some(Diagnosis::of(error)),
    };
    let age = roughly(age(node.metadata.creation_timestamp.as_deref()));
    let message = format!("it still has the taint {} after {age}; {remedy}", Node::UNINITIALIZED);
    node.is_uninitialized().then(|| Diagnosis::new(UNINITIALIZED, message))
}
