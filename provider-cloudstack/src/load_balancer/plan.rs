//! Compares what a Service asks for with what the cloud holds. Pure: it makes no call.
//!
//! After any prefix of any sequence, no port admits more than the old or the new Service allows: a
//! wider firewall rule goes before the rule behind it changes, and its successor comes last. A rule
//! gets its first members only once its CIDRs have been read back.

use std::collections::HashMap;

use ccm_core::{AddressMark, Error, Ingress, Notice, Request, Result};

use super::access::{self, Filters};
use super::addresses::Target;
use super::desired::{Desired, Port, PublicPort, Transport, protocol_of};
use super::extras::{Attached, SSL};
use super::firewall::{self, Behind};
use super::marks::{self, Owner};
use super::members::Members;
use super::names::{BaseName, Layout};
use super::naming::{self, Naming};
use super::notices;
use super::observe::{Frontend, Topology};
use super::operation::{Acquisition, NewRule, Operation, Phases, RuleRef, RuleUpdate, Sequence};
use super::ownership::Ownership;
use super::removal::{delete, retire};
use crate::api::{AclItem, Address, DELETING, Member, Rule, Version};

/// From here on `updateLoadBalancerRule` takes `cidrlist`.
const CIDRS_ON_UPDATE: Version = Version(4, 22, 0);

/// Everything that the plan for a live Service rests on.
pub struct Ensure<'a> {
    pub request: &'a Request<'a>,
    pub base: BaseName,
    pub desired: &'a Desired,
    pub filters: Filters,
    pub members: &'a Members,
    pub topology: &'a Topology,
    pub target: &'a Target,
    /// Other addresses with rules of the Service.
    pub strays: &'a [Frontend],
    /// The members of the target's rules, by rule id.
    pub present: &'a HashMap<String, Vec<Member>>,
    pub attached: &'a Attached,
    pub acl_items: &'a [AclItem],
    /// Known whenever a rule has or needs a `cidrlist`.
    pub version: Option<Version>,
    pub naming: Naming<'a>,
    pub may_edit_acl: bool,
}

impl Ensure<'_> {
    pub fn phases(&self) -> Result<Phases> {
        let empty = Frontend::default();
        let frontend = self.target.frontend().unwrap_or(&empty);
        self.check_room(frontend)?;

        let (ports, mut sequences) = (&self.desired.ports, Vec::new());
        for (&number, &port) in ports {
            sequences.extend(self.port(frontend, number, port));
        }
        let obsolete = frontend.rules.iter().filter(|rule| !ports.contains_key(&rule.public_port));
        sequences.extend(obsolete.map(|rule| retire(frontend, rule)));
        let is_deletion =
            |operation: &&Operation| matches!(operation, Operation::DeleteRule { .. });
        let may_be_ruleless =
            sequences.iter().flatten().filter(is_deletion).count() >= frontend.rules.len();
        for stray in self.strays {
            sequences.extend(stray.rules.iter().map(|rule| retire(stray, rule)));
        }
        sequences.extend(access::obsolete_acl_items(self.acl_items, &self.base, ports));
        Ok(Phases::default()
            .then([self.secure_address(may_be_ruleless), self.rename(&frontend.address)])
            .then(sequences))
    }

    pub fn notices(&self) -> Vec<Notice> {
        let desired = self.desired;
        let mut told = desired.notices();
        told.extend(self.strays.iter().map(|stray| notices::address_left(&stray.address.ip)));
        let lacks_item = desired.public_ports().any(|port| self.missing_acl_item(port).is_some());
        let read_only = self.topology.acl.as_deref().filter(|_| lacks_item && !self.may_edit_acl);
        told.extend(read_only.map(notices::acl_read_only));
        let Target::Held(frontend, ownership) = self.target else { return told };

        told.extend(self.mark().1);
        told.extend(desired.extras.notices(self.request.service, &frontend.rules));
        let ip = &frontend.address.ip;
        let other = desired.requested.as_ref().filter(|requested| *requested != ip);
        told.extend(other.map(|requested| notices::request_ignored(ip, requested)));
        told.extend(
            (*ownership == Ownership::Recovered).then(|| notices::unproven(ip, &self.base)),
        );
        told.extend(desired.public_ports().filter_map(|port| {
            let rule = firewall::wider_range(frontend, port, &self.filters.firewall)?;
            Some(notices::bypassed(rule, port.number))
        }));
        told
    }

    /// Whether any port will send the PROXY protocol.
    pub fn is_proxied(&self) -> bool {
        let mut ports = self.desired.ports.iter();
        ports.any(|(&number, &port)| self.protocol(number, port) == "tcp-proxy")
    }

    /// Where the load balancer serves already, if each port has a rule with members.
    pub fn serving_at(&self) -> Vec<Ingress> {
        let is_served =
            |&number: &u16| self.rules_on(number).any(|rule| !self.members_of(rule).is_empty());
        let serves = self.desired.ports.keys().all(is_served);
        Vec::from_iter(serves.then(|| self.desired.ingress(self.target.ip(), self.is_proxied())))
    }

    /// Whether the address goes with the Service.
    pub fn owns_address(&self) -> bool {
        match self.target {
            Target::Missing(acquisition) => !matches!(acquisition, Acquisition::Reserved(_)),
            Target::Held(_, ownership) => {
                matches!(ownership, Ownership::Ours | Ownership::Advertised)
            }
        }
    }

    /// The mark that the address should have, and why the Service cannot have its wish.
    pub fn mark(&self) -> (Option<AddressMark>, Option<Notice>) {
        match self.target {
            Target::Held(frontend, ownership) => {
                self.naming.mark_for(&frontend.address, *ownership)
            }
            Target::Missing(_) => self.naming.claim.mark(None, !self.owns_address(), false),
        }
    }

    fn rename(&self, address: &Address) -> Sequence {
        let mark = self.mark().0.filter(|_| self.naming.may_tag);
        mark.map(|mark| naming::retag(address, &mark)).unwrap_or_default()
    }

    fn protocol(&self, number: u16, port: Port) -> &'static str {
        let present = self.rules_on(number).next();
        match port.transport == Transport::Tcp
            && self.desired.extras.ends_tls(self.request.service, number, present)
        {
            true => SSL,
            false => self.desired.protocol(port, present),
        }
    }

    fn rules_on(&self, number: u16) -> impl Iterator<Item = &Rule> {
        let rules = self.target.frontend().into_iter().flat_map(|frontend| &frontend.rules);
        rules.filter(move |rule| rule.public_port == number)
    }

    fn members_of(&self, rule: &Rule) -> &[Member] {
        self.present.get(&rule.id).map_or(&[], Vec::as_slice)
    }

    fn missing_acl_item(&self, port: PublicPort) -> Option<Operation> {
        access::acl_item(self.topology, self.acl_items, &self.base, port)
    }

    fn check_room(&self, frontend: &Frontend) -> Result<()> {
        let (ip, network) = (&frontend.address.ip, &self.topology.network);
        if frontend.address.is_outside(network)
            || frontend.network().is_some_and(|id| id != network.id)
        {
            return Err(Error::invalid(format!(
                "address {ip} belongs to another network than the Nodes"
            )));
        }
        // Not `invalid`: nothing tells us when the other rule goes, so it is tried again.
        match self.desired.ports.keys().find_map(|&port| Some((port, frontend.neighbour_on(port)?)))
        {
            Some((port, neighbour)) => Err(Error::transient(format!(
                "port {port} of address {ip} is taken by {}",
                neighbour.what
            ))
            .remedy("choose another port or address")
            .with_reason("PortConflict")),
            None => Ok(()),
        }
    }

    /// An address with no rule and no tag could not be found again after a crash.
    fn secure_address(&self, may_be_ruleless: bool) -> Sequence {
        match self.target {
            Target::Missing(acquisition) => {
                vec![Operation::Acquire(acquisition.clone(), self.topology.network.clone())]
            }
            Target::Held(frontend, ownership) => {
                let is_proven = self.owns_address();
                let is_due =
                    self.naming.may_tag && (may_be_ruleless || self.request.marks_existing);
                if !is_due || !(is_proven || *ownership == Ownership::Recovered) {
                    return Vec::new();
                }
                let owner = Owner { is_proven, ..Owner::new(&self.base, self.request.cluster_id) };
                Operation::retag(&frontend.address, owner)
            }
        }
    }

    /// The changes to the port itself, and those to its members.
    fn port(&self, frontend: &Frontend, number: u16, port: Port) -> [Sequence; 2] {
        let (public, old) =
            (PublicPort { transport: port.transport, number }, self.rules_on(number).next());
        let protocol = self.protocol(number, port);
        let kept = self.rules_on(number).find(|rule| self.can_keep(rule, port, protocol));
        // A successor keeps an in-tree name, since that is what leaves the firewall to the operator.
        let same_transport = kept.or(old).filter(|rule| Transport::of(rule) == port.transport);
        let layout =
            same_transport.and_then(|rule| self.base.layout_of(rule)).unwrap_or(Layout::External);
        let (mut sequence, opening) = match layout {
            Layout::InTree if self.filters.firewall.is_everyone() => (Vec::new(), Vec::new()),
            _ if self.topology.has_firewall => {
                let listed = self.request.service.source_ranges().unwrap_or_default();
                let behind = match kept.filter(|rule| !self.members_of(rule).is_empty()) {
                    Some(rule) if self.filters.rule.equals(&rule.cidrs) => Behind::Same,
                    Some(_) => Behind::NewSources,
                    None => Behind::NotServing,
                };
                firewall::plan(frontend, public, &self.filters.firewall, &listed, behind)
            }
            _ => (
                Vec::new(),
                Vec::from_iter(self.missing_acl_item(public).filter(|_| self.may_edit_acl)),
            ),
        };
        for rule in self.rules_on(number).filter(|rule| kept.is_none_or(|kept| kept.id != rule.id))
        {
            let keeps_opening = Transport::of(rule) == port.transport;
            sequence.extend(if keeps_opening {
                vec![delete(rule)]
            } else {
                retire(frontend, rule)
            });
        }

        let name = kept.map_or_else(
            || self.base.rule_name(layout, if protocol == SSL { "tcp" } else { protocol }, number),
            |rule| rule.name.clone(),
        );
        let rule = RuleRef { name, id: kept.map(|rule| rule.id.clone()) };
        sequence.extend(match kept {
            Some(kept) => self
                .update(kept)
                .map(|update| Operation::UpdateRule(rule.clone(), Box::new(update))),
            None => Some(Operation::CreateRule(Box::new(NewRule {
                name: rule.name.clone(),
                description: self.description(""),
                algorithm: self.desired.algorithm,
                protocol,
                public_port: number,
                private_port: port.node_port,
                network: self.topology.network.id.clone(),
                sources: self.filters.rule.clone(),
            }))),
        });
        let sources = &self.filters.rule;
        if !sources.is_everyone() && kept.is_none_or(|kept| !sources.equals(&kept.cidrs)) {
            sequence.push(Operation::VerifyRule(rule.clone(), sources.clone()));
        }
        sequence.extend(self.desired.extras.plan(self.attached, &rule, number, protocol, old));
        let present = kept.map_or(&[][..], |kept| self.members_of(kept));
        let mut membership = self.members.changes(&rule, present);
        if present.is_empty() {
            sequence.append(&mut membership);
        }
        sequence.extend(opening);
        [sequence, membership]
    }

    /// Whether the rule is right, or an update can make it so.
    fn can_keep(&self, rule: &Rule, port: Port, protocol: &str) -> bool {
        // An update stores a list with commas. HAProxy rejects those, and with them the one file that
        // holds every rule of the router. We send no such update, so a rule with our mark is
        // spared: on a server that lists every rule with commas, it would be replaced without end.
        let has_commas = rule.cidrs.contains(',') && marks::cluster_of(&rule.description).is_none();
        let can_update_sources =
            self.version >= Some(CIDRS_ON_UPDATE) && self.filters.rule.is_one_range();
        let has_sources = self.filters.rule.equals(&rule.cidrs);
        rule.state != DELETING
            && rule.private_port == port.node_port
            && protocol_of(rule) == protocol
            && if has_sources { !has_commas } else { can_update_sources }
            && (rule.algorithm == self.desired.algorithm || self.topology.can_update_algorithm)
    }

    fn update(&self, rule: &Rule) -> Option<RuleUpdate> {
        let algorithm =
            Some(self.desired.algorithm).filter(|algorithm| rule.algorithm != *algorithm);
        let sources = (!self.filters.rule.equals(&rule.cidrs)).then(|| self.filters.rule.clone());
        let is_marked = marks::cluster_of(&rule.description) == Some(self.request.cluster_id);
        let description = (!is_marked).then(|| self.description(&rule.description));
        let mut unchanged = Vec::new();
        if algorithm.is_none() && sources.is_none() {
            if is_marked || !self.request.marks_existing {
                return None;
            }
            // A mark alone should not reprogram the router.
            if self.topology.can_update_algorithm {
                unchanged = vec![
                    ("algorithm", rule.algorithm.clone()),
                    ("protocol", rule.protocol.clone()),
                ];
                unchanged.retain(|(_, value)| !value.is_empty());
            }
        }
        Some(RuleUpdate { algorithm, sources, description, unchanged })
    }

    fn description(&self, present: &str) -> String {
        let Request { service, cluster_id, .. } = self.request;
        marks::description(present, &service.key(), cluster_id, !self.owns_address())
    }
}
