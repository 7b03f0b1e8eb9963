//! The writes for the ports of a public load balancer.
//!
//! After any prefix of any sequence, no port admits more than the old or the new Service allows: a
//! wider firewall rule goes before the rule behind it changes, and its successor comes last. A rule
//! gets its first members only once its CIDRs have been read back.

use ccm_core::{Desired, Effect, Error, Request, Result, ServicePort, first_few};

use super::access::{self, Filters};
use super::firewall::{self, Behind};
use crate::api::{DELETING, Member, Policy, Rule, Version};
use crate::load_balancer::desired::{Port, PublicPort, SSL, Sources, Transport, protocol_of};
use crate::load_balancer::marks::{BaseName, Layout, owner};
use crate::load_balancer::observe::{Frontend, Public};
use crate::load_balancer::write::{
    AddressRef, NewRule, Operation, POLICY_NAME, RuleRef, Sequence, Write, commands,
};

/// From here on `updateLoadBalancerRule` takes `cidrlist`.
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
        for (&number, &port) in &settings.ports {
            // A port that is to end TLS is not opened in plain text.
            let is_refused =
                taken.iter().any(|it| it.port == number) || settings.extras.refuses(number);
            if is_refused && frontend.rules_on(number).next().is_none() {
                continue;
            }
            let mut writes = self.sequences(number, port, Some(&filters.firewall), &filters.rule);
            let opens = writes.iter().flatten().any(|write| write.effect != Effect::Other);
            if let Some(error) = restriction.as_ref().filter(|_| opens) {
                refusals.extend([error.clone(), ccm_core::held_back(number)]);
                writes = self.no_wider(number, port, &filters);
            }
            sequences.extend(writes.into_iter().filter(|sequence| !sequence.is_empty()));
        }
        let obsolete =
            frontend.rules.iter().filter(|it| !settings.ports.contains_key(&it.public_port));
        sequences.extend(obsolete.map(|rule| firewall::retire(frontend, rule)));
        (sequences, refusals)
    }

    pub fn filters(&self) -> Result<Filters> {
        Filters::of(&self.observed.settings, &self.observed.topology, self.observed.version)
    }

    /// Whether any port will send the PROXY protocol.
    pub fn is_proxied(&self) -> bool {
        let mut ports = self.observed.settings.ports.iter();
        ports.any(|(&number, &port)| self.protocol(number, port) == "tcp-proxy")
    }

    /// Whether each port has a rule with members already.
    pub fn are_served(&self) -> bool {
        let has_members = |rule| !self.members_of(rule).is_empty();
        self.observed.settings.ports.keys().all(|&it| self.frontend.rules_on(it).any(has_members))
    }

    /// As [`sequences`](Self::sequences), but each filter stays as it is unless `filters` narrows it.
    fn no_wider(&self, number: u16, port: Port, filters: &Filters) -> [Sequence; 2] {
        let public = PublicPort { transport: port.transport, number };
        let old = self.frontend.rules_on(number).find(|rule| Transport::of(rule) == port.transport);
        let Some(present) = old.and_then(|rule| Sources::listed(&rule.cidrs)) else {
            let rules = self.frontend.rules_on(number);
            return [
                rules.flat_map(|it| firewall::retire(self.frontend, it)).collect(),
                Vec::new(),
            ];
        };
        let firewall =
            Some(&filters.firewall).filter(|it| firewall::admits(self.frontend, public, it));
        let sources = if present.covers(&filters.rule) { &filters.rule } else { &present };
        self.sequences(number, port, firewall, sources)
    }

    fn protocol(&self, number: u16, port: Port) -> &'static str {
        let (present, settings) = (self.frontend.rules_on(number).next(), &self.observed.settings);
        let ends_tls =
            port.transport == Transport::Tcp && settings.extras.ends_tls(number, present);
        if ends_tls { SSL } else { settings.protocol(port, present) }
    }

    fn members_of(&self, rule: &Rule) -> &[Member] {
        self.observed.present.get(&rule.id).map_or(&[], Vec::as_slice)
    }

    pub fn missing_acl_item(&self, port: PublicPort) -> Option<Write> {
        access::acl_item(&self.observed.topology, &self.observed.acl_items, self.base, port)
    }

    /// The changes to the port itself, and those to its members. With no `firewall` sources,
    /// the firewall and the ACL list are left as they are.
    fn sequences(
        &self,
        number: u16,
        port: Port,
        firewall: Option<&Sources>,
        sources: &Sources,
    ) -> [Sequence; 2] {
        let (Public { settings, topology, members, .. }, frontend) = (self.observed, self.frontend);
        let (public, protocol) =
            (PublicPort { transport: port.transport, number }, self.protocol(number, port));
        let kept = frontend.rules_on(number).find(|it| self.can_keep(it, port, protocol, sources));
        let old = kept
            .or(frontend.rules_on(number).next())
            .filter(|it| Transport::of(it) == port.transport);
        // A successor keeps an in-tree name, since that is what leaves the firewall to the operator.
        let layout = old.and_then(|rule| self.base.layout_of(rule)).unwrap_or(Layout::External);
        let present = kept.map_or(&[][..], |kept| self.members_of(kept));
        let (mut sequence, opening) =
            match firewall.filter(|it| layout != Layout::InTree || !it.is_everyone()) {
                None => Default::default(),
                Some(firewall) if topology.has_firewall => {
                    let listed = self.desired.source_ranges.as_deref().unwrap_or_default();
                    let behind = match kept.filter(|_| !present.is_empty()) {
                        Some(rule) if sources.equals(&rule.cidrs) => Behind::Same,
                        Some(_) => Behind::NewSources,
                        None => Behind::NotServing,
                    };
                    firewall::plan(frontend, &self.address, public, firewall, listed, behind)
                }
                Some(_) => (
                    Vec::new(),
                    Vec::from_iter(
                        self.missing_acl_item(public).filter(|_| self.observed.may_edit_acl),
                    ),
                ),
            };
        for rule in frontend.rules_on(number).filter(|it| kept.is_none_or(|kept| kept.id != it.id))
        {
            match Transport::of(rule) == port.transport {
                true => sequence.push(commands::delete_rule(rule)),
                false => sequence.extend(firewall::retire(frontend, rule)),
            }
        }

        let new_name =
            || self.base.rule_name(layout, if protocol == SSL { "tcp" } else { protocol }, number);
        let rule =
            RuleRef::new(kept.map_or_else(new_name, |it| it.name.clone()), kept.map(|it| &it.id));
        let effect = match old.map(|it| Sources::listed(&it.cidrs)) {
            None => self.new_port,
            Some(Some(admitted)) if admitted.covers(sources) => Effect::Other,
            Some(_) => Effect::Opens,
        };
        let new = || NewRule {
            name: &rule.name,
            description: self.description(""),
            algorithm: settings.algorithm,
            port: number,
            node_port: port.node_port,
            network: &topology.network.id,
        };
        sequence.extend(match kept {
            Some(kept) => self.update(&rule, kept, sources).map(|write| Write { effect, ..write }),
            None => Some(new().public(effect, &self.address, protocol, sources)),
        });
        if !sources.is_everyone() && kept.is_none_or(|kept| !sources.equals(&kept.cidrs)) {
            sequence
                .push(Write::bookkeeping(Operation::VerifyRule(rule.id.clone(), sources.clone())));
        }
        sequence.extend(self.bind(&rule, number, kept, old).filter(|_| protocol == SSL));
        sequence.extend(self.stick(&rule, kept, old));
        let mut membership = rule.set_members(members, present);
        if present.is_empty() {
            sequence.append(&mut membership);
        }
        sequence.extend(opening);
        [sequence, membership]
    }

    /// Whether the rule is right, or an update can make it so.
    fn can_keep(&self, rule: &Rule, port: Port, protocol: &str, sources: &Sources) -> bool {
        let Public { settings, topology, version, .. } = self.observed;
        // An update stores a list with commas. HAProxy rejects those, and with them the one file that
        // holds every rule of the router. We send no such update, so a rule with our mark is
        // spared: on a server that lists every rule with commas, it would be replaced without end.
        let has_commas = rule.cidrs.contains(',') && owner::cluster_of(&rule.description).is_none();
        let can_update_sources = *version >= Some(CIDRS_ON_UPDATE) && sources.is_one_range();
        rule.state != DELETING
            && rule.private_port == port.node_port
            && protocol_of(rule) == protocol
            && if sources.equals(&rule.cidrs) { !has_commas } else { can_update_sources }
            && (rule.algorithm == settings.algorithm || topology.can_update_algorithm)
    }

    fn update(&self, rule: &RuleRef, present: &Rule, sources: &Sources) -> Option<Write> {
        let algorithm =
            Some(self.observed.settings.algorithm).filter(|it| present.algorithm != *it);
        let sources = Some(sources).filter(|it| !it.equals(&present.cidrs));
        let is_marked = owner::cluster_of(&present.description) == Some(self.request.cluster_id);
        let mut command = rule
            .command("updateLoadBalancerRule", "id")
            .with_text("algorithm", algorithm)
            .with_text("cidrlist", sources)
            .with_text("description", (!is_marked).then(|| self.description(&present.description)));
        if algorithm.is_none() && sources.is_none() {
            if is_marked || !self.request.marks_existing {
                return None;
            }
            // The server takes the absence of these for a change, and would reprogram the router.
            for (name, value) in
                [("algorithm", &present.algorithm), ("protocol", &present.protocol)]
            {
                let is_sent = self.observed.topology.can_update_algorithm && !value.is_empty();
                command = command.with_text(name, is_sent.then_some(value));
            }
        }
        let fields = [
            algorithm.map(|algorithm| format!("algorithm {algorithm}")),
            sources.map(|sources| format!("CIDRs {sources}")),
            (!is_marked).then(|| "the cluster's ID in its description".to_owned()),
        ];
        Some(rule.update(
            command,
            format!("update rule {}: {}", rule.name, first_few(fields.iter().flatten())),
        ))
    }

    /// A successor inherits the `old` rule's certificate, unless the Service names one.
    fn bind(
        &self,
        rule: &RuleRef,
        port: u16,
        kept: Option<&Rule>,
        old: Option<&Rule>,
    ) -> Option<Write> {
        let bound_to = |rule: Option<&Rule>| self.observed.attached.certificates.get(&rule?.id);
        let wanted = self.observed.settings.extras.certificate_for(port).or(bound_to(old))?;
        (bound_to(kept) != Some(wanted)).then(|| rule.bind(wanted, bound_to(kept).is_some()))
    }

    /// While the annotation is refused, a successor inherits the `old` rule's policy.
    fn stick(&self, rule: &RuleRef, kept: Option<&Rule>, old: Option<&Rule>) -> Sequence {
        let Public { attached, settings, .. } = self.observed;
        let policies = |rule: Option<&Rule>| {
            rule.and_then(|it| attached.policies.get(&it.id)).into_iter().flatten()
        };
        let is_ours = |policy: &&Policy| policy.name == POLICY_NAME;
        match &settings.extras.stickiness {
            _ if settings.extras.stickiness_refusal.is_some() => {
                let inherited = policies(old.filter(|_| kept.is_none())).filter(is_ours);
                inherited.map(|it| rule.stick(&it.method, &it.params)).collect()
            }
            Some(wanted) if policies(kept).any(|it| wanted.is(it)) => Vec::new(),
            Some(wanted) => vec![rule.stick(wanted.method, &wanted.parameters)],
            None => policies(kept).filter(is_ours).map(|it| rule.unstick(&it.id)).collect(),
        }
    }

    fn description(&self, present: &str) -> String {
        owner::description(
            present,
            &self.desired.service.key(),
            (self.request.cluster_id, self.request.cluster_name),
            !self.owns_address,
        )
    }
}
