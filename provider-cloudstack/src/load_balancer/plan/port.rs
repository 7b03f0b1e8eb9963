//! The writes for the ports of a public load balancer.
//!
//! After any prefix of any sequence, no port admits more than the old or the new Service allows: a
//! wider firewall rule goes before the rule behind it changes, and its successor comes last. A rule
//! gets its first members only once its CIDRs have been read back.

use ccm_core::{Desired, Effect, Error, Request, Result, ServicePort, first_few};

use super::access::{self, Filters};
use super::firewall::{self, Behind};
use crate::api::{CONSERVE_REMEDY, DELETING, Policy, Rule, Version};
use crate::load_balancer::desired::{PublicPort, SSL, Sources, Stickiness, protocol_of};
use crate::load_balancer::marks::{BaseName, Layout, owner};
use crate::load_balancer::observe::{Frontend, Ownership, Public};
use crate::load_balancer::write::{
    AddressRef, NewRule, Operation, RuleRef, Sequence, Write, commands,
};

/// From here on `updateLoadBalancerRule` is known to take `protocol`.
const PROTOCOL_ON_UPDATE: Version = Version(4, 18, 0);
/// From here on it takes `cidrlist`.
const CIDRS_ON_UPDATE: Version = Version(4, 22, 0);

/// What the plans for all ports of one Service rest on.
pub struct Ports<'a> {
    pub request: &'a Request<'a>,
    pub desired: &'a Desired,
    pub base: &'a BaseName,
    pub observed: &'a Public,
    pub frontend: &'a Frontend,
    pub address: AddressRef,
    /// Whether the address goes with the Service.
    pub owns_address: bool,
    /// The effect of a rule on a new port, which may be what moves the Service to this address.
    pub new_port: Effect,
}

impl Ports<'_> {
    /// The sequences that serve the Service's ports and retire all others, and what is refused.
    /// Neighbours have the `taken` ports.
    pub fn plan(&self, taken: &[ServicePort]) -> (Vec<Sequence>, Vec<Error>) {
        let (settings, frontend) = (&self.observed.settings, self.frontend);
        let (mut sequences, mut refusals) = (Vec::new(), Vec::from_iter(settings.refusals()));
        let mut restriction = settings.unmet_restriction.clone();
        let filters = self.filters().unwrap_or_else(|error| {
            refusals.push(restriction.insert(error).clone());
            Filters { firewall: Sources::everyone(), rule: Sources::everyone() }
        });
        for (&number, port) in &settings.ports {
            // A port that is to end TLS is not opened in plain text.
            let is_refused =
                taken.iter().any(|it| it.port == number) || settings.extras.refuses(number);
            if is_refused && frontend.rules_on(number).next().is_none() {
                continue;
            }
            let mut writes = self.sequences(port, Some(&filters.firewall), &filters.rule);
            let opens = writes.iter().flatten().any(|write| write.effect != Effect::Other);
            if let Some(error) = restriction.as_ref().filter(|_| opens) {
                refusals.extend([error.clone(), ccm_core::held_back(number)]);
                writes = self.no_wider(port, &filters);
            }
            if let Some(old) = self.irreplaceable(number, &writes[0]) {
                let problem = format!(
                    "the rule of port {number} has to be replaced, but a VPC that is not in conserve mode takes no new rule \
                     on an address that has firewall rules"
                );
                refusals.push(Error::transient(problem).remedy(CONSERVE_REMEDY));
                writes = self.keep_up(old, &filters.firewall);
            }
            sequences.extend(writes.into_iter().filter(|sequence| !sequence.is_empty()));
        }
        let obsolete =
            frontend.rules.iter().filter(|it| !settings.ports.contains_key(&it.public_port));
        sequences.extend(obsolete.map(|rule| firewall::retire(frontend, rule)));
        (sequences, refusals)
    }

    pub fn filters(&self) -> Result<Filters> {
        Filters::of(&self.observed.settings, &self.observed.network, self.observed.version)
    }

    /// Whether any port will send the PROXY protocol.
    pub fn is_proxied(&self) -> bool {
        self.observed.settings.public_ports().any(|port| self.protocol(port) == "tcp-proxy")
    }

    /// Whether each port has a rule with members already.
    pub fn are_served(&self) -> bool {
        let has_members = |rule: &Rule| !rule.members.is_empty();
        self.observed.settings.ports.keys().all(|&it| self.frontend.rules_on(it).any(has_members))
    }

    /// As [`sequences`](Self::sequences), but each filter stays as it is unless `filters` narrows it.
    fn no_wider(&self, port: &ServicePort, filters: &Filters) -> [Sequence; 2] {
        let (public, rules) = (PublicPort::asked(port), || self.frontend.rules_on(port.port));
        let old = rules().find(|rule| PublicPort::of(rule) == public);
        let Some(present) = old.and_then(|rule| Sources::listed(&rule.cidrs)) else {
            return [rules().flat_map(|it| firewall::retire(self.frontend, it)).collect(), vec![]];
        };
        let firewall =
            Some(&filters.firewall).filter(|it| firewall::admits(self.frontend, public, it));
        let sources = if present.covers(&filters.rule) { &filters.rule } else { &present };
        self.sequences(port, firewall, sources)
    }

    /// The port's rule, if `writes` delete it and the server would then refuse its successor.
    fn irreplaceable(&self, port: u16, writes: &Sequence) -> Option<&Rule> {
        let deletes = |command, id: &str| {
            writes.iter().any(|it| it.operation.subject_of(command) == Some(id))
        };
        let creates =
            writes.iter().any(|it| it.operation.subject_of("createLoadBalancerRule").is_some());
        let stays_open =
            self.frontend.firewall.iter().any(|it| !deletes("deleteFirewallRule", &it.id));
        let is_refused = self.observed.network.needs_rules_first() && creates && stays_open;
        self.frontend.rules_on(port).next().filter(|_| is_refused)
    }

    /// Leaves a rule as it is, but for its members and a narrower firewall.
    fn keep_up(&self, rule: &Rule, firewall: &Sources) -> [Sequence; 2] {
        let port = PublicPort::of(rule);
        let narrows = !firewall.is_everyone() && firewall::admits(self.frontend, port, firewall);
        let (before, after) =
            if narrows { self.open(port, firewall, Behind::Same) } else { Default::default() };
        let members = RuleRef::new(rule.name.clone(), Some(rule))
            .set_members(&self.observed.members, &rule.members);
        [before.into_iter().chain(after).collect(), self.in_turn(&rule.name, members)]
    }

    /// A Node's arrival changes every rule. A `Local` Service goes ahead of that, since its pods are
    /// waiting, and only a virtual router is known to have a queue.
    fn in_turn(&self, rule: &str, changes: Sequence) -> Sequence {
        let providers = self.observed.network.lb_providers();
        let has_router = providers.iter().any(|it| it.ends_with("VirtualRouter"));
        match has_router && !self.desired.service.is_local() {
            true => commands::in_turn(rule, changes),
            false => changes,
        }
    }

    fn protocol(&self, port: PublicPort) -> &'static str {
        self.observed.settings.protocol(port, self.frontend.rules_on(port.number).next())
    }

    pub fn missing_acl_item(&self, port: PublicPort) -> Option<Write> {
        access::acl_item(&self.observed.network, &self.observed.acl_items, self.base, port)
    }

    /// The changes to the port itself, and those to its members. With no `firewall` sources,
    /// the firewall and the ACL list are left as they are.
    fn sequences(
        &self,
        port: &ServicePort,
        firewall: Option<&Sources>,
        sources: &Sources,
    ) -> [Sequence; 2] {
        let (Public { settings, network, members, .. }, frontend) = (self.observed, self.frontend);
        let (public, rules) = (PublicPort::asked(port), || frontend.rules_on(port.port));
        let protocol = self.protocol(public);
        let kept = rules().find(|it| self.can_keep(it, port, protocol, sources));
        let old = kept.or(rules().next()).filter(|it| PublicPort::of(it) == public);
        // A successor keeps an in-tree name, since that is what leaves the firewall to the operator.
        let layout = old.and_then(|rule| self.base.layout_of(rule)).unwrap_or(Layout::External);
        let firewall = firewall.filter(|it| layout != Layout::InTree || !it.is_everyone());
        let present = kept.map_or(&[][..], |kept| &kept.members);
        let behind = match kept.filter(|_| !present.is_empty()) {
            Some(rule) if sources.equals(&rule.cidrs) => Behind::Same,
            Some(_) => Behind::NewSources,
            None if kept.is_none() && network.needs_rules_first() => Behind::NeedsNone,
            None => Behind::NotServing,
        };
        let (mut sequence, opening) =
            firewall.map(|it| self.open(public, it, behind)).unwrap_or_default();
        for rule in rules().filter(|it| kept.is_none_or(|kept| kept.id != it.id)) {
            match PublicPort::of(rule) == public {
                true => sequence.push(commands::delete_rule(rule)),
                false => sequence.extend(firewall::retire(frontend, rule)),
            }
        }

        let name =
            self.base.rule_name(layout, if protocol == SSL { "tcp" } else { protocol }, port.port);
        let same = kept.filter(|it| protocol_of(it) == protocol);
        let rule = RuleRef::new(same.map_or(name, |it| it.name.clone()), kept);
        let effect = match old.map(|it| Sources::listed(&it.cidrs)) {
            None => self.new_port,
            Some(Some(admitted)) if admitted.covers(sources) => Effect::Other,
            Some(_) => Effect::Opens,
        };
        let (description, algorithm) = (self.description(""), settings.algorithm);
        let new = NewRule { name: &rule.name, description, algorithm, port, network: &network.id };
        sequence.extend(match kept {
            Some(kept) => {
                self.update(&rule, kept, protocol, sources).map(|write| Write { effect, ..write })
            }
            None => Some(new.public(effect, &self.address, protocol, sources)),
        });
        if !sources.is_everyone() && kept.is_none_or(|kept| !sources.equals(&kept.cidrs)) {
            let verify = Operation::VerifyRule(rule.id.clone(), sources.clone());
            sequence.push(Write::bookkeeping(verify));
        }
        sequence.extend(self.bind(&rule, port.port, kept, old).filter(|_| protocol == SSL));
        sequence.extend(self.stick(
            &rule,
            settings.extras.stickiness_for(port, protocol == SSL),
            kept,
            old,
        ));
        let mut membership = rule.set_members(members, present);
        if present.is_empty() {
            sequence.append(&mut membership);
        }
        sequence.extend(opening);
        [sequence, self.in_turn(&rule.name, membership)]
    }

    /// What comes before and after a change of the port's rule, so that the port lets `sources` in.
    fn open(&self, port: PublicPort, sources: &Sources, behind: Behind) -> (Sequence, Sequence) {
        if self.observed.network.has_firewall() {
            let listed = self.desired.source_ranges.as_deref().unwrap_or_default();
            return firewall::plan(self.frontend, &self.address, port, sources, listed, behind);
        }
        let item = self.missing_acl_item(port).filter(|_| self.observed.may_edit_acl);
        (Vec::new(), Vec::from_iter(item))
    }

    /// Netris refuses any algorithm in an update.
    fn can_update_algorithm(&self) -> bool {
        !self.observed.network.lb_providers().contains(&"Netris")
    }

    /// Whether the rule is right, or an update can make it so.
    fn can_keep(&self, rule: &Rule, port: &ServicePort, protocol: &str, sources: &Sources) -> bool {
        let Public { settings, version, .. } = self.observed;
        // An update stores a list with commas. HAProxy rejects those, and with them the one file that
        // holds every rule of the router. We send no such update, so a rule with our mark is
        // spared: on a server that lists every rule with commas, it would be replaced without end.
        let has_commas = rule.cidrs.contains(',') && owner::cluster_of(&rule.description).is_none();
        let can_update_sources = *version >= Some(CIDRS_ON_UPDATE) && sources.ranges().len() == 1;
        let is_switchable = |protocol: &str| ["tcp", "tcp-proxy"].contains(&protocol);
        let can_update_protocol = *version >= Some(PROTOCOL_ON_UPDATE)
            && is_switchable(protocol)
            && is_switchable(&protocol_of(rule));
        rule.state != DELETING
            && rule.private_port == port.node_port
            && (protocol_of(rule) == protocol || can_update_protocol)
            && if sources.equals(&rule.cidrs) { !has_commas } else { can_update_sources }
            && (rule.algorithm == settings.algorithm || self.can_update_algorithm())
    }

    /// An older server reprograms the router if it is sent an algorithm. A newer one does unless it
    /// is sent both the algorithm and the protocol that it has, and then fails if the rule has none.
    fn update(
        &self,
        rule: &RuleRef,
        present: &Rule,
        protocol: &str,
        sources: &Sources,
    ) -> Option<Write> {
        let algorithm = self.observed.settings.algorithm;
        let new_protocol = Some(protocol).filter(|it| protocol_of(present) != *it);
        let sources = Some(sources).filter(|it| !it.equals(&present.cidrs));
        let mut fields = Vec::new();
        fields.extend((present.algorithm != algorithm).then(|| format!("algorithm {algorithm}")));
        fields.extend(new_protocol.map(|protocol| format!("protocol {protocol}")));
        fields.extend(sources.map(|sources| format!("CIDRs {sources}")));
        fields.extend(present.is_unapplied().then(|| "apply it to the router".to_owned()));
        let is_marked = owner::cluster_of(&present.description) == Some(self.request.cluster_id);
        // Once the Service is gone, only the description tells `cleanup` that the address is to stay.
        let Public { settings, target, .. } = self.observed;
        let is_pinned = target.ownership == Ownership::Borrowed
            && settings.requested.as_ref() == Some(&self.frontend.address.ip);
        let is_outdated = is_marked
            && (is_pinned || self.owns_address)
            && owner::is_on_borrowed_address(present) == self.owns_address;
        let sent_protocol = match (fields.is_empty(), present.protocol.as_str()) {
            (true, _) if !is_outdated && (is_marked || !self.request.marks_existing) => {
                return None;
            }
            (true, stored) => {
                Some(stored).filter(|it| !it.is_empty() && self.can_update_algorithm())
            }
            (false, "") => Some(protocol),
            (false, _) => new_protocol,
        };
        fields.extend((!is_marked).then(|| "the cluster's ID in its description".to_owned()));
        let fate = if self.owns_address { "goes with it" } else { "stays" };
        fields
            .extend(is_outdated.then(|| format!("say in its description that the address {fate}")));
        let command = rule
            .command("updateLoadBalancerRule", "id")
            .with_text("algorithm", self.can_update_algorithm().then_some(algorithm))
            .with_text("protocol", sent_protocol)
            .with_text("name", new_protocol.map(|_| &rule.name))
            .with_text("cidrlist", sources)
            .with_text(
                "description",
                (!is_marked || is_outdated).then(|| self.description(&present.description)),
            );
        let fields = first_few(fields);
        Some(rule.update(command, format!("update rule {}: {fields}", rule.name)))
    }

    /// A successor inherits the `old` rule's certificate, unless the Service names one.
    fn bind(
        &self,
        rule: &RuleRef,
        port: u16,
        kept: Option<&Rule>,
        old: Option<&Rule>,
    ) -> Option<Write> {
        let [bound, inherited] = [kept, old].map(|rule| rule?.certificate.as_ref());
        let wanted = self.observed.settings.extras.certificate_for(port).or(inherited)?;
        (bound != Some(wanted)).then(|| rule.bind(wanted, bound.is_some()))
    }

    /// While the annotation is refused, a successor inherits the `old` rule's policy.
    fn stick(
        &self,
        rule: &RuleRef,
        wanted: Option<&Stickiness>,
        kept: Option<&Rule>,
        old: Option<&Rule>,
    ) -> Sequence {
        let extras = &self.observed.settings.extras;
        let mut present = kept.iter().flat_map(|it| &it.policies);
        let is_ours = |policy: &&Policy| commands::is_managed(policy);
        match wanted {
            _ if extras.stickiness_refusal.is_some() => {
                let inherited = old.iter().filter(|_| kept.is_none()).flat_map(|it| &it.policies);
                inherited.filter(is_ours).map(|it| rule.stick(&it.method, &it.params)).collect()
            }
            Some(wanted) if present.any(|it| wanted.is(it)) => Vec::new(),
            Some(wanted) => vec![rule.stick(wanted.method, &wanted.parameters)],
            None => present.filter(is_ours).map(|it| rule.unstick(&it.id)).collect(),
        }
    }

    fn description(&self, present: &str) -> String {
        let cluster = (self.request.cluster_id, self.request.cluster_name);
        owner::description(present, &self.desired.service.key(), cluster, !self.owns_address)
    }
}
