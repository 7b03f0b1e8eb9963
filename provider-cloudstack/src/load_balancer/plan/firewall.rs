//! The firewall rules of a port, and how they change with no gap.
//!
//! A rule cannot be edited, and the server refuses a second rule on a port if it repeats a CIDR
//! string of the first. The two halves of a range are other strings. So a temporary rule of halves
//! admits the clients of both lists while the old rule goes and the new one comes.

use std::collections::BTreeSet;

use ccm_core::{Effect, Service};
use ipnet::IpNet;

use crate::api::{DELETING, FirewallRule, Rule, UNAPPLIED};
use crate::load_balancer::desired::{PublicPort, Sources, entries};
use crate::load_balancer::observe::Frontend;
use crate::load_balancer::write::{AddressRef, Operation, Sequence, Write, commands};

fn close_all(frontend: &Frontend, port: PublicPort) -> Sequence {
    let address = AddressRef::of(&frontend.address);
    port.rules_in(&frontend.firewall).map(|rule| address.close(rule, port, true)).collect()
}

/// Closes a rule's port and deletes it. The firewall rule goes first, since only the rule behind it
/// shows whose it is.
pub fn retire(frontend: &Frontend, rule: &Rule) -> Sequence {
    let mut sequence = close_all(frontend, PublicPort::of(rule));
    sequence.push(commands::delete_rule(rule));
    sequence
}

/// Whether the port's firewall rules admit all of `sources` already.
pub fn admits(frontend: &Frontend, port: PublicPort, sources: &Sources) -> bool {
    let present = port.rules_in(&frontend.firewall).filter(|rule| rule.state != DELETING);
    present.filter_map(|rule| Sources::listed(&rule.cidrs)).any(|it| it.covers(sources))
}

/// What happens to the load balancer rule behind a port while its firewall rules change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Behind {
    /// It goes on admitting the same clients.
    Same,
    /// Its own CIDRs change, which the old firewall rule was not written for.
    NewSources,
    /// It is new or replaced, so there is no traffic to keep.
    NotServing,
    /// It is new or replaced, and the server takes it only while the address has no firewall rule.
    NeedsNone,
}

/// What comes before and after a change of the port's rule, so that the port admits just `sources`.
/// `listed` is how the Service spells them.
pub fn plan(
    frontend: &Frontend,
    address: &AddressRef,
    port: PublicPort,
    sources: &Sources,
    listed: &[IpNet],
    behind: Behind,
) -> (Sequence, Sequence) {
    let effect = if admits(frontend, port, sources) { Effect::Other } else { Effect::Opens };
    // The server would refuse to repeat these, whose clients get in already.
    let ranges =
        range_rules(frontend, port).filter(|it| it.start_port != 0 && it.state != DELETING);
    let theirs = BTreeSet::from_iter(ranges.flat_map(|it| entries(&it.cidrs)).map(str::to_owned));
    let rest = sources.ranges().iter().copied().filter(|it| !theirs.contains(&it.to_string()));
    let rest = Vec::from_iter(rest);
    let present = || port.rules_in(&frontend.firewall);
    if rest.is_empty() {
        return (present().map(|rule| address.close(rule, port, false)).collect(), Vec::new());
    }
    let (open, sources) = (address.open(effect, port, &rest), &Sources::new(rest));
    let right = present().filter(|_| behind != Behind::NeedsNone).find(|rule| {
        let is_applied = ![DELETING, UNAPPLIED].contains(&rule.state.as_str());
        is_applied && sources.equals(&rule.cidrs) && !is_temporary(rule, listed)
    });
    let wrong = present().filter(|rule| right.is_none_or(|right| right.id != rule.id));
    let (before, mut after) = match right {
        Some(_) => (wrong.map(|rule| address.close(rule, port, false)).collect(), Vec::new()),
        None if matches!(behind, Behind::NotServing | Behind::NeedsNone) => {
            (close_all(frontend, port), vec![open])
        }
        None => replace(address, &Vec::from_iter(wrong), open, port, sources, behind, theirs),
    };
    if !sources.is_everyone() && before.len() + after.len() > 0 {
        let verify = Operation::VerifyFirewall(address.id.clone(), port, sources.clone());
        after.push(Write::bookkeeping(verify));
    }
    (before, after)
}

/// `taken` are the CIDRs that others have on this port.
fn replace(
    address: &AddressRef,
    old: &[&FirewallRule],
    open: Write,
    port: PublicPort,
    sources: &Sources,
    behind: Behind,
    mut taken: BTreeSet<String>,
) -> (Sequence, Sequence) {
    taken.extend(sources.ranges().iter().map(IpNet::to_string));
    let may_stay = |rule: &&FirewallRule| {
        let is_harmless = |theirs| behind == Behind::Same || sources.covers(&theirs);
        rule.state != DELETING
            && !entries(&rule.cidrs).any(|entry| taken.contains(entry))
            && Sources::listed(&rule.cidrs).is_some_and(is_harmless)
    };
    let (staying, leaving): (Vec<&FirewallRule>, Vec<_>) = old.iter().copied().partition(may_stay);
    taken.extend(old.iter().flat_map(|rule| entries(&rule.cidrs)).map(str::to_owned));

    let admitted = |rule: &&FirewallRule| Sources::listed(&rule.cidrs);
    let held: Vec<IpNet> =
        staying.iter().filter_map(admitted).flat_map(|it| it.ranges().to_vec()).collect();
    let held = IpNet::aggregate(&held);
    let in_both = leaving.iter().filter_map(|rule| admitted(rule)?.intersection(sources));
    let (mut temporary, mut has_gap) = (Vec::new(), false);
    let mut unspelled = IpNet::aggregate(&in_both.flat_map(|it| it.ranges().to_vec()).collect());
    while let Some(range) = unspelled.pop() {
        if held.iter().any(|around| around.contains(&range)) {
            continue;
        }
        match (taken.contains(&range.to_string()), range.subnets(range.prefix_len() + 1)) {
            (false, _) => temporary.push(range),
            (true, Ok(halves)) => unspelled.extend(halves),
            // A single address has no other spelling, and a wider range would admit a stranger.
            (true, Err(_)) => has_gap = true,
        }
    }
    temporary.sort_unstable();

    let mut before = Vec::from_iter(leaving.iter().map(|rule| address.close(rule, port, has_gap)));
    let mut after = vec![open];
    after.extend(staying.iter().map(|rule| address.close(rule, port, false)));
    if !temporary.is_empty() {
        let [open, close] = address.open_temporarily(port, &temporary);
        before.insert(0, open);
        after.push(close);
    }
    (before, after)
}

/// Whether it holds both halves of a range that the Service does not list that way.
fn is_temporary(rule: &FirewallRule, listed: &[IpNet]) -> bool {
    let ranges: BTreeSet<IpNet> = entries(&rule.cidrs).filter_map(|it| it.parse().ok()).collect();
    let mut wholes = BTreeSet::new();
    ranges.iter().filter(|range| !listed.contains(range)).any(|it| !wholes.insert(it.supernet()))
}

/// A firewall rule for a range of ports that lets in more than `sources` on this one.
pub fn wider_range<'a>(
    frontend: &'a Frontend,
    port: PublicPort,
    sources: &Sources,
) -> Option<&'a FirewallRule> {
    let is_wider =
        |rule: &&FirewallRule| Sources::listed(&rule.cidrs).is_some_and(|it| !sources.covers(&it));
    range_rules(frontend, port).find(is_wider)
}

/// The operator's firewall rules for all ports, or for a range of them with this one in it.
fn range_rules(frontend: &Frontend, port: PublicPort) -> impl Iterator<Item = &FirewallRule> {
    frontend.firewall.iter().filter(
        move |FirewallRule { start_port: start, end_port: end, protocol, .. }| {
            let has_port = *start == 0 || (start < end && (*start..=*end).contains(&port.number));
            has_port && protocol.eq_ignore_ascii_case(port.transport())
        },
    )
}

/// Closes the Service's ports that have no rule behind them, as when one was deleted by hand.
pub fn left_by_deleted_rules(service: &Service, frontend: &Frontend) -> Vec<Sequence> {
    let ports = service.spec.ports.iter().map(PublicPort::asked);
    let replaced = PublicPort::being_replaced(service);
    close_bare(frontend, ports.filter(|port| !replaced.contains(port)))
}

/// The first port of each firewall rule. Any of them may be one that a Service has left open.
pub fn open_ports(frontend: &Frontend) -> BTreeSet<PublicPort> {
    let port =
        |it: &FirewallRule| PublicPort { is_udp: it.protocol == "udp", number: it.start_port };
    frontend.firewall.iter().map(port).filter(|port| port.number != 0).collect()
}

/// Closes those of `ports` that have no rule behind them.
pub fn close_bare(
    frontend: &Frontend,
    ports: impl IntoIterator<Item = PublicPort>,
) -> Vec<Sequence> {
    let is_bare = |port: &PublicPort| {
        frontend.rules_on(port.number).next().is_none()
            && !frontend.neighbours.iter().any(|it| it.ports.contains(&port.number))
    };
    let sequences = ports.into_iter().filter(is_bare).map(|port| close_all(frontend, port));
    sequences.filter(|sequence| !sequence.is_empty()).collect()
}
