//! The part of a plan that decides who gets in: firewall rules, ACL items and a rule's own `cidrlist`.

use std::collections::BTreeMap;

use ccm_core::{Error, Protocol, Result, Service};

use super::annotations::SOURCE_CIDRS;
use super::desired::{Desired, Port, Transport};
use super::names::{self, BaseName};
use super::observe::{Site, Topology};
use super::sources::Sources;
use super::step::Step;
use crate::api::{AclItem, FirewallRule, REVOKED, Version};

/// From here on `createLoadBalancerRule` takes `cidrlist`.
const CIDRS_ON_CREATE: Version = Version(4, 18, 0);

/// Whom the firewall and the load balancer rule each admit.
#[derive(Debug, PartialEq, Eq)]
pub struct Filters {
    pub firewall: Sources,
    pub rule: Sources,
}

impl Filters {
    /// Whether [`of`](Self::of) needs the version.
    pub fn depend_on_version(desired: &Desired, topology: &Topology) -> bool {
        !desired.source_cidrs.is_everyone()
            || !(topology.has_firewall || desired.source_ranges.is_everyone())
    }

    /// Where one of the two cannot filter, the other does it all. An ACL never counts, since it
    /// does not apply to load balancer traffic.
    pub fn of(desired: &Desired, topology: &Topology, version: Option<Version>) -> Result<Self> {
        let (ranges, cidrs) = (&desired.source_ranges, &desired.source_cidrs);
        let both = || {
            let problem = format!(
                "no client is in both the source ranges and the annotation {}",
                SOURCE_CIDRS.name()
            );
            ranges
                .intersection(cidrs)
                .ok_or_else(|| Error::invalid(problem).remedy("use only one of them"))
        };
        match (topology.has_firewall, version.filter(|&version| version < CIDRS_ON_CREATE)) {
            (true, None) => Ok(Self { firewall: ranges.clone(), rule: cidrs.clone() }),
            (true, Some(_)) => Ok(Self { firewall: both()?, rule: Sources::everyone() }),
            (false, Some(old)) if !both()?.is_everyone() => Err(Error::invalid(format!(
                "the network has no firewall, and CloudStack {old} cannot restrict a load balancer rule's sources"
            ))
            .remedy(format_args!("upgrade to {CIDRS_ON_CREATE}, or remove the restriction"))),
            (false, _) => Ok(Self { firewall: Sources::everyone(), rule: both()? }),
        }
    }
}

/// The firewall rules for exactly this port. A rule for a range of ports is the operator's.
fn exactly_on(site: &Site, transport: Transport, port: u16) -> impl Iterator<Item = &FirewallRule> {
    site.firewall.iter().filter(move |rule| {
        transport.is(&rule.protocol) && (rule.start_port, rule.end_port) == (port, port)
    })
}

fn close(rule: &FirewallRule, transport: Transport) -> Step {
    Step::CloseFirewall {
        id: rule.id.clone(),
        transport,
        port: rule.start_port,
        cidrs: rule.cidrs.clone(),
    }
}

pub fn close_all(site: &Site, transport: Transport, port: u16) -> impl Iterator<Item = Step> {
    exactly_on(site, transport, port).map(move |rule| close(rule, transport))
}

/// The rules to delete and the one to create, so that the port admits just `sources`.
pub fn firewall(
    site: &Site,
    transport: Transport,
    port: u16,
    sources: &Sources,
) -> (Vec<Step>, Option<Step>) {
    let right = exactly_on(site, transport, port)
        .find(|rule| rule.state != REVOKED && sources.equals(&rule.cidrs));
    let wrong = exactly_on(site, transport, port)
        .filter(|rule| right.is_none_or(|right| right.id != rule.id));
    let opening =
        right.is_none().then(|| Step::OpenFirewall { transport, port, sources: sources.clone() });
    (wrong.map(|rule| close(rule, transport)).collect(), opening)
}

/// A firewall rule for a range of ports that lets in more than `sources` on this one.
pub fn wider_range<'a>(
    site: &'a Site,
    transport: Transport,
    port: u16,
    sources: &Sources,
) -> Option<&'a FirewallRule> {
    site.firewall.iter().find(|rule| {
        let has_port = rule.start_port == 0
            || (rule.start_port < rule.end_port
                && (rule.start_port..=rule.end_port).contains(&port));
        has_port
            && transport.is(&rule.protocol)
            && Sources::listed(&rule.cidrs).is_some_and(|theirs| !sources.covers(&theirs))
    })
}

/// Closes the Service's ports that have no rule behind them, as when one was deleted by hand.
pub fn left_by_deleted_rules(service: &Service, site: &Site) -> Vec<Vec<Step>> {
    let is_bare = |port: u16| {
        site.neighbour_on(port).is_none() && site.rules.iter().all(|rule| rule.public_port != port)
    };
    let bare = service.spec.ports.iter().filter(|port| is_bare(port.port));
    bare.map(|port| {
        let transport =
            if port.protocol == Protocol::Udp { Transport::Udp } else { Transport::Tcp };
        close_all(site, transport, port.port).collect()
    })
    .collect()
}

pub fn allows(item: &AclItem, transport: Transport, port: u16) -> bool {
    transport.is(&item.protocol)
        && (item.start_port, item.end_port) == (port, port)
        && item.action.eq_ignore_ascii_case("Allow")
        && item.traffic.eq_ignore_ascii_case("Ingress")
}

/// The item that the port lacks, if any. Another Service's does not count, since it goes with that one.
pub fn acl_item(
    topology: &Topology,
    items: &[AclItem],
    base: &BaseName,
    transport: Transport,
    port: u16,
) -> Option<Step> {
    let (list, ours) = (topology.acl.clone()?, base.acl_reason());
    let counts = |item: &AclItem| {
        allows(item, transport, port)
            && (item.reason == ours || !names::is_acl_reason(&item.reason))
    };
    (!items.iter().any(counts)).then(|| Step::AddAclItem {
        list,
        network: topology.network.id.clone(),
        transport,
        port,
    })
}

/// Deletes the items that carry the Service's mark and serve none of `ports`.
pub fn obsolete_acl_items(
    items: &[AclItem],
    base: &BaseName,
    ports: &BTreeMap<u16, Port>,
) -> Vec<Vec<Step>> {
    let ours = base.acl_reason();
    let is_needed = |item: &AclItem| {
        ports.get(&item.start_port).is_some_and(|port| port.transport.is(&item.protocol))
    };
    let obsolete = items.iter().filter(|item| item.reason == ours && !is_needed(item));
    obsolete
        .map(|item| vec![Step::DeleteAclItem { id: item.id.clone(), port: item.start_port }])
        .collect()
}
