//! Compares what a Service asks for with what the cloud holds. Pure: it makes no call.
//!
//! After any prefix of any lane, no port admits more than the old or the new Service allows: a
//! firewall rule goes before the rule behind it changes, and its successor comes last.

use std::collections::HashMap;

use ccm_core::{Error, Notice, Result, Service};

use super::addresses::Target;
use super::desired::{Desired, Port, Transport, protocol_of};
use super::members::Members;
use super::names::{self, BaseName, Layout, OWNER_TAG};
use super::notices;
use super::observe::{Site, Topology};
use super::openings::{self, Filters};
use super::ownership::Ownership;
use super::step::{NewRule, RuleRef, Script, Step};
use crate::api::{AclItem, Member, REVOKED, Rule, Version};

/// From here on `updateLoadBalancerRule` takes `cidrlist`.
const CIDRS_ON_UPDATE: Version = Version(4, 22, 0);
/// Keeps a request within a management server's default limits on a form and on a job's record.
const VMS_PER_CALL: usize = 1000;

/// Everything that the plan for a live Service rests on.
pub struct Ensure<'a> {
    pub service: &'a Service,
    pub desired: &'a Desired,
    pub members: &'a Members,
    pub topology: &'a Topology,
    pub target: &'a Target,
    /// Other addresses with rules of the Service.
    pub strays: &'a [Site],
    /// The members of the target's rules, by rule id.
    pub present: &'a HashMap<String, Vec<Member>>,
    pub acl_items: &'a [AclItem],
    /// Known whenever a rule has or needs a `cidrlist`.
    pub version: Option<Version>,
}

impl Ensure<'_> {
    pub fn plan(&self) -> Result<(Script, Vec<Notice>)> {
        let empty = Site::default();
        let site = self.target.site().unwrap_or(&empty);
        let base = BaseName::of(self.service);
        let filters = Filters::of(self.desired, self.topology, self.version)?;
        self.check_room(site)?;

        let mut lanes = Vec::new();
        for (&number, &port) in &self.desired.ports {
            lanes.extend(self.port(site, &base, &filters, number, port));
        }
        let obsolete =
            site.rules.iter().filter(|rule| !self.desired.ports.contains_key(&rule.public_port));
        lanes.extend(obsolete.map(|rule| retire(site, rule)));
        lanes.extend(
            self.strays.iter().flat_map(|stray| stray.rules.iter().map(|rule| retire(stray, rule))),
        );
        lanes.extend(openings::obsolete_acl_items(self.acl_items, &base, &self.desired.ports));

        let deletions =
            lanes.iter().flatten().filter(|step| matches!(step, Step::DeleteRule { .. })).count();
        let mut script = Script::default();
        script.then([Vec::from_iter(self.secure_address(&base, deletions >= site.rules.len()))]);
        script.then(lanes);
        Ok((script, notices::for_ensure(self, &filters)))
    }

    fn check_room(&self, site: &Site) -> Result<()> {
        let ip = &site.address.ip;
        if site.network().is_some_and(|network| network != self.topology.network.id) {
            return Err(Error::invalid(format!(
                "address {ip} belongs to another network than the Nodes"
            )));
        }
        // Not `invalid`: nothing tells us when the other rule goes, so it is tried again.
        match self.desired.ports.keys().find_map(|&port| Some((port, site.neighbour_on(port)?))) {
            Some((port, neighbour)) => Err(Error::transient(format!(
                "port {port} of address {ip} is taken by {}",
                neighbour.what
            ))
            .remedy("choose another port or address")),
            None => Ok(()),
        }
    }

    /// An address with no rule and no tag could not be found again after a crash.
    fn secure_address(&self, base: &BaseName, may_be_ruleless: bool) -> Option<Step> {
        let (site, value) = match self.target {
            Target::Missing(wish) => {
                return Some(Step::Acquire {
                    wish: wish.clone(),
                    network: self.topology.network.clone(),
                });
            }
            Target::Recovered(site) => (site, base.unproven_tag()),
            Target::Held(site, Ownership::Ours | Ownership::Advertised) if may_be_ruleless => {
                (site, base.as_str().to_owned())
            }
            Target::Held(..) => return None,
        };
        site.address
            .tag(OWNER_TAG)
            .is_none()
            .then(|| Step::Tag { address: (&site.address).into(), value })
    }

    fn port(
        &self,
        site: &Site,
        base: &BaseName,
        filters: &Filters,
        number: u16,
        port: Port,
    ) -> [Vec<Step>; 2] {
        let on_port: Vec<&Rule> =
            site.rules.iter().filter(|rule| rule.public_port == number).collect();
        let old = on_port.first().copied();
        let protocol = self.desired.protocol(port, old);
        let can_update_cidrs = self.version >= Some(CIDRS_ON_UPDATE);
        let kept = on_port.iter().copied().find(|rule| {
            (rule.state != REVOKED
                && rule.private_port == port.node_port
                && protocol_of(rule) == protocol)
                && (can_update_cidrs || filters.rule.equals(&rule.cidrs))
        });
        // A successor keeps an in-tree name, since that is what leaves the firewall to the operator.
        let same_transport = kept.or(old).filter(|rule| Transport::of(rule) == port.transport);
        let layout =
            same_transport.and_then(|rule| base.layout_of(rule)).unwrap_or(Layout::External);
        let (mut lane, opening) = match layout {
            Layout::InTree if filters.firewall.is_everyone() => (Vec::new(), None),
            _ if self.topology.has_firewall => {
                openings::firewall(site, port.transport, number, &filters.firewall)
            }
            _ => (
                Vec::new(),
                openings::acl_item(self.topology, self.acl_items, base, port.transport, number),
            ),
        };

        for rule in on_port.iter().filter(|rule| kept.is_none_or(|kept| kept.id != rule.id)) {
            lane.extend(if Transport::of(rule) == port.transport {
                vec![delete(rule)]
            } else {
                retire(site, rule)
            });
        }
        let Some(rule) = kept else {
            let name = base.rule_name(layout, protocol, number);
            let is_ours = matches!(
                self.target,
                Target::Missing(_) | Target::Held(_, Ownership::Ours | Ownership::Advertised)
            );
            lane.push(Step::CreateRule(Box::new(NewRule {
                name: name.clone(),
                description: names::rule_description(&self.service.key(), !is_ours),
                algorithm: self.desired.algorithm,
                protocol,
                public_port: number,
                private_port: port.node_port,
                network: self.topology.network.id.clone(),
                sources: filters.rule.clone(),
            })));
            lane.extend(
                self.membership(RuleRef { name, id: None }, &[]).into_iter().chain(opening),
            );
            return [lane, Vec::new()];
        };

        let (id, name, algorithm) = (rule.id.clone(), rule.name.clone(), self.desired.algorithm);
        let sources = (!filters.rule.equals(&rule.cidrs)).then(|| filters.rule.clone());
        if sources.is_some() || rule.algorithm != algorithm {
            lane.push(Step::UpdateRule { id: id.clone(), name: name.clone(), algorithm, sources });
        }
        lane.extend(opening);
        let present = self.present.get(&id).map_or(&[][..], Vec::as_slice);
        [lane, self.membership(RuleRef { name, id: Some(id) }, present)]
    }

    /// New members come before old ones go, so that the rule is never without.
    fn membership(&self, rule: RuleRef, present: &[Member]) -> Vec<Step> {
        let (missing, surplus) = (self.members.missing(present), self.members.surplus(present));
        let assign =
            missing.chunks(VMS_PER_CALL).map(|vms| Step::Assign(rule.clone(), vms.to_vec()));
        assign
            .chain(surplus.chunks(VMS_PER_CALL).map(|vms| Step::Remove(rule.clone(), vms.to_vec())))
            .collect()
    }
}

/// The plan for a Service that needs no load balancer any more. It reads no setting that can be invalid.
pub fn removal(
    service: &Service,
    sites: &[(Site, Ownership)],
    acl_items: &[AclItem],
) -> (Script, Vec<Notice>) {
    let base = BaseName::of(service);
    // Only a rule shows which tier's ACL list to look in, so the items go before the rules.
    let mut first = openings::obsolete_acl_items(acl_items, &base, &Default::default());
    let (mut lanes, mut last, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
    for (site, ownership) in sites {
        let (address, tag) = (&site.address, site.address.tag(OWNER_TAG));
        let mut own: Vec<_> = site.rules.iter().map(|rule| retire(site, rule)).collect();
        warnings.extend(
            site.rules.iter().filter_map(|rule| notices::unmarked_acl_item(acl_items, rule)),
        );
        match ownership {
            Ownership::Ours => {
                own.extend(openings::left_by_deleted_rules(service, site));
                // With the tag, a retry finds the address although its rules are gone.
                first.push(Vec::from_iter(
                    tag.is_none().then(|| Step::Tag {
                        address: address.into(),
                        value: base.as_str().into(),
                    }),
                ));
                match other_use(site, &own) {
                    None => last.push(vec![Step::Release(address.into())]),
                    Some(what) => warnings.push(notices::address_in_use(&address.ip, &what)),
                }
            }
            Ownership::Advertised | Ownership::Unproven => {
                warnings.push(notices::address_left(&address.ip))
            }
            Ownership::Borrowed if tag == Some(base.as_str()) => {
                last.push(vec![Step::Untag(address.into())])
            }
            Ownership::Borrowed => {}
        }
        lanes.extend(own);
    }
    let mut script = Script::default();
    [first, lanes, last].into_iter().for_each(|phase| script.then(phase));
    (script, warnings)
}

/// What would still be on the address after `lanes`.
fn other_use(site: &Site, lanes: &[Vec<Step>]) -> Option<String> {
    let is_closed = |id: &str| {
        lanes
            .iter()
            .flatten()
            .any(|step| matches!(step, Step::CloseFirewall { id: closed, .. } if closed == id))
    };
    let firewall_rule = site
        .firewall
        .iter()
        .find(|rule| !is_closed(&rule.id))
        .map(|rule| format!("firewall rule {}", rule.id));
    site.neighbours.first().map(|neighbour| neighbour.what.clone()).or(firewall_rule)
}

/// The opening goes first: until the rule is gone, it shows whose the opening is.
fn retire(site: &Site, rule: &Rule) -> Vec<Step> {
    openings::close_all(site, Transport::of(rule), rule.public_port).chain([delete(rule)]).collect()
}

fn delete(rule: &Rule) -> Step {
    Step::DeleteRule { id: rule.id.clone(), name: rule.name.clone() }
}
