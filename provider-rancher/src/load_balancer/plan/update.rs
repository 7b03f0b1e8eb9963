//! The plan for a balancer that exists.

use std::collections::BTreeSet;
use std::mem::take;
use std::time::Duration;

use ccm_core::{Effect, Error, Outcome, Plan, Result, StepAction, Write};
use tokio::time::Instant;

use super::haproxy::Revision;
use super::operation::{CHECK_IN, Operation, Repairs};
use super::routing::{Delta, Routing};
use super::{state, writes};
use crate::api::Fields;
use crate::api::wire::Balancer;
use crate::load_balancer::observe::Observed;
use crate::load_balancer::spec::Port;
use crate::load_balancer::targets::{self, Repair};

pub struct Update<'a> {
    pub observed: Observed,
    pub balancer: Balancer,
    pub cluster_id: &'a str,
    pub marks_existing: bool,
    /// Whether the Service has a restriction that cannot be read, so that nothing may open.
    pub is_restricted: bool,
}

impl Update<'_> {
    /// `unread` is the refusal for a port that stays closed, or a range that stays narrow.
    pub fn plan(mut self, timeout: Duration, unread: Option<&Error>) -> Result<Plan<Operation>> {
        let (Observed { name, spec, targets, spares, .. }, balancer) =
            (&self.observed, &self.balancer);
        let (ports, closed): (Vec<_>, Vec<_>) =
            spec.ports.iter().partition(|port| !self.is_restricted || is_forwarded(port, balancer));
        let (routing, linked) = match self.observed.keeps_members {
            true => (
                Routing::keeping(ports, balancer.members()),
                Routing::keeping(Vec::new(), balancer.consumed()),
            ),
            false => (
                Routing::new(ports, targets),
                Routing::new(Vec::new(), targets.iter().chain(spares)),
            ),
        };
        let (stage, why) = state::waiting_for(targets, balancer);
        let (serving_at, ingress) = (state::serving_at(balancer), state::addresses(balancer));
        // An external service is swept only once no link to it shows.
        let is_settled = state::is_serving(&routing.ports, targets, balancer)
            && self.observed.dropped_links.is_empty();
        let is_stopped = balancer.state == "inactive";
        let revision =
            Revision::new(&balancer.lb_config.config, spec, &routing.ports, !self.is_restricted);
        let unread =
            unread.filter(|_| !closed.is_empty() || is_stopped || revision.is_held_back).cloned();
        let held =
            closed.iter().filter(|_| unread.is_some()).map(|it| ccm_core::held_back(it.port));
        let unread = Vec::from_iter(unread.clone().into_iter().chain(held));
        let may_write = targets::accepts_updates(balancer) && !self.observed.is_target_swept;
        let may_repair =
            !self.observed.is_target_swept && (may_write || state::is_mid_upgrade(balancer));
        let may_edit = may_write && state::can_route(targets, balancer);
        let sweep = writes::sweep(name, &self.observed.unused);

        let (repairs, edits) = (self.repairs(), self.edits(routing, linked, revision)?);
        let plan = if is_settled && repairs.is_empty() && edits.is_empty() {
            Plan::new(Outcome::Ready(ingress)).then(sweep)
        } else {
            Plan::new(Outcome::pending(CHECK_IN, why))
                .then_each(repairs.into_iter().filter(|_| may_repair))
                .then(edits.into_iter().filter(|_| may_edit))
        };
        let plan = plan.provisional(self.observed.lacks_spare);
        Ok(plan.in_transition(stage, timeout).serving_at(serving_at).refusing(unread))
    }

    fn repairs(&self) -> Vec<Vec<Write<Operation>>> {
        let Observed { targets, spares, listed_at, .. } = &self.observed;
        let write = |repair| {
            let all = targets.iter().chain(spares);
            let needy = all.filter(|it| it.repair(self.marks_existing) == Some(repair));
            writes::repair(Repairs {
                repair,
                targets: needy.cloned().collect(),
                stack: self.balancer.stack_id.clone(),
                cluster_id: self.cluster_id.to_owned(),
                observed_at: listed_at.unwrap_or_else(Instant::now),
            })
        };
        let all = [Repair::Create, Repair::Readdress, Repair::Activate, Repair::Mark];
        all.into_iter().filter_map(write).map(|write| vec![write]).collect()
    }

    /// The writes to the balancer itself, in order. `linked` has the spares too.
    fn edits(
        &mut self,
        routing: Routing,
        linked: Routing,
        revision: Revision,
    ) -> Result<Vec<Write<Operation>>> {
        let (Observed { name, dropped_links, .. }, balancer) = (&self.observed, &mut self.balancer);
        let step = |description| writes::on_balancer(StepAction::Update, name, description);
        let (mut links, mut rules) =
            (linked.compare_links(balancer, dropped_links), routing.compare_rules(balancer));
        let (ports, present) = (Port::all_published(&routing.ports), &balancer.launch_config.ports);
        // A balancer that published no port would not show its host, so it only loses its rules.
        let publishes =
            !ports.is_empty() && BTreeSet::from_iter(&ports) != BTreeSet::from_iter(present);
        let Revision { text, changes: purposes, widens, .. } = revision;
        let opens = widens || !routing.ports.iter().all(|port| is_open(port, balancer));
        let may_start = !self.is_restricted && !ports.is_empty();
        // Each update puts off the start of a balancer that carries no traffic yet. So its members
        // wait until it does, or Nodes that keep joining would keep it from ever starting.
        let is_starting = may_start && state::serving_at(balancer).is_empty();
        let has_its_ports =
            !publishes && balancer.lb_config.port_rules.iter().all(|it| routing.has_port(it));
        if is_starting && has_its_ports && !opens && text.is_none() && rules.kept > 0 {
            (links, rules) = (Delta::default(), Delta::default());
        }
        let metadata = balancer.metadata.marked(self.cluster_id)?;
        let marks = self.marks_existing && metadata.is_some();
        let changes = [
            rules.is_change().then(|| format!("set the port rules of {name}: {rules}")),
            publishes.then(|| format!("publish {} on {name}", ports.join(", "))),
            text.is_some().then(|| {
                let purposes = Vec::from_iter(purposes.iter().map(|it| format!(" to {it}")));
                format!("edit the custom haproxy.cfg of {name}{}", purposes.join(" and"))
            }),
            marks.then(|| format!("put the cluster ID on balancer {name}")),
        ];
        let changes = Vec::from_iter(changes.into_iter().flatten());

        let mut edits = Vec::new();
        if links.is_change() {
            let set = Operation::SetLinks {
                balancer: name.clone(),
                action: balancer.actions.set_links.take(),
                dropped: linked.unwanted_links(balancer),
                routing: linked,
            };
            let step = step(format!("set the service links of {name}: {links}"));
            edits.push(Write::new(Effect::Other, step, set));
        }
        if !changes.is_empty() {
            let step = step(changes.join(", and ")).disruptive(routing.closes_port(balancer));
            let mut fields = Fields::from_iter(metadata.map(|it| ("metadata", it)));
            if publishes {
                fields.insert("launchConfig", balancer.launch_config.with("ports", ports)?);
            }
            // A port and its source ranges come in one write, so the port is never open to all.
            let rules = (rules.is_change() || text.is_some())
                .then(|| (take(&mut balancer.lb_config), routing, text));
            let update = Operation::Update(take(&mut balancer.links), fields, rules);
            edits.push(Write::new(if opens { Effect::Opens } else { Effect::Other }, step, update));
        } else if may_start && balancer.state == "inactive" {
            let activate = Operation::Activate(balancer.actions.activate.take());
            let step = step(format!("activate balancer {name}"));
            edits.push(Write::new(Effect::Opens, step, activate));
        }
        Ok(edits)
    }
}

/// Whether the balancer publishes the port, and has rules for it unless it has no members.
fn is_open(port: &Port, balancer: &Balancer) -> bool {
    let is_published = balancer.launch_config.ports.contains(&port.published());
    (is_published && balancer.linked_services.is_empty()) || is_forwarded(port, balancer)
}

/// Whether a client can reach a member on the port now.
fn is_forwarded(port: &Port, balancer: &Balancer) -> bool {
    balancer.launch_config.ports.contains(&port.published())
        && balancer.lb_config.port_rules.iter().any(|it| it.source_port == u32::from(port.port))
}
