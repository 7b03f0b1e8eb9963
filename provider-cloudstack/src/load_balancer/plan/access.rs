//! The part of a plan that decides who gets in: what the firewall and a rule's own `cidrlist` each
//! admit, and ACL items.

use ccm_core::{Error, Result};

use crate::api::{AclItem, DELETING, Network, Version};
use crate::load_balancer::annotations::SOURCE_CIDRS;
use crate::load_balancer::desired::{PublicPort, Settings, Sources};
use crate::load_balancer::marks::{BaseName, is_acl_reason};
use crate::load_balancer::write::{Sequence, Write, commands};

/// From here on `createLoadBalancerRule` takes `cidrlist`.
const CIDRS_ON_CREATE: Version = Version(4, 18, 0);
/// The providers of the service `Lb` that apply a rule's `cidrlist`. NSX only stores it.
const APPLY_CIDRS: [&str; 3] = ["VirtualRouter", "VpcVirtualRouter", "Netris"];
/// The server cuts a rule's `cidrlist` here without an error, which can turn `/25` into `/2`.
const LONGEST_CIDR_LIST: usize = 255;

/// Whom the firewall and the load balancer rule each admit.
#[derive(Debug, PartialEq, Eq)]
pub struct Filters {
    pub firewall: Sources,
    pub rule: Sources,
}

impl Filters {
    /// Where one of the two cannot filter, the other does it all. An ACL never counts, since it
    /// does not apply to load balancer traffic.
    pub fn of(settings: &Settings, network: &Network, version: Option<Version>) -> Result<Self> {
        let (ranges, cidrs) = (&settings.source_ranges, &settings.source_cidrs);
        let both = || {
            let name = SOURCE_CIDRS.name();
            let problem =
                format!("no client is in both the source ranges and the annotation {name}");
            ranges.intersection(cidrs).ok_or(Error::invalid(problem).remedy("use only one of them"))
        };
        let (firewall, rule) = match (network.has_firewall(), why_rules_admit_all(network, version))
        {
            (true, None) => (ranges.clone(), cidrs.clone()),
            (true, Some(_)) => (both()?, Sources::everyone()),
            (false, Some(refusal)) if !both()?.is_everyone() => return Err(refusal),
            (false, _) => (Sources::everyone(), both()?),
        };
        let length = rule.to_string().len();
        if length > LONGEST_CIDR_LIST {
            return Err(Error::invalid(format!(
                "even when merged, the allowed sources take {length} characters, and a load balancer rule holds {LONGEST_CIDR_LIST}"
            ))
            .remedy("list fewer, wider ranges"));
        }
        Ok(Self { firewall, rule })
    }
}

/// Why a rule's `cidrlist` would keep nobody out, as the refusal for a network with no firewall.
fn why_rules_admit_all(network: &Network, version: Option<Version>) -> Option<Error> {
    let refusal = |culprit: String, remedy: String| {
        Error::invalid(format!(
            "the network has no firewall, and {culprit} cannot restrict a load balancer rule's sources"
        ))
        .remedy(format_args!("{remedy}, or remove the restriction"))
    };
    if let Some(old) = version.filter(|&it| it < CIDRS_ON_CREATE) {
        return Some(refusal(format!("CloudStack {old}"), format!("upgrade to {CIDRS_ON_CREATE}")));
    }
    let mut providers = network.lb_providers();
    // `InternalLbVm` serves only internal load balancers, so it says nothing about a public rule.
    providers.retain(|name| *name != "InternalLbVm");
    let unable = providers.iter().copied().find(|name| !APPLY_CIDRS.contains(name));
    let provider = if providers.is_empty() { "(unnamed)" } else { unable? };
    let remedy = "use a network with the Firewall service".to_owned();
    Some(refusal(format!("its load balancer provider {provider:.40}"), remedy))
}

pub fn allows(item: &AclItem, port: PublicPort) -> bool {
    port.is(&item.protocol, item.start_port, item.end_port) && is_allowance(item)
}

/// Whether the item lets anyone reach a TCP port, alone or among others.
pub fn lets_in(item: &AclItem, port: u16) -> bool {
    ["tcp", "6", "all"].iter().any(|name| item.protocol.eq_ignore_ascii_case(name))
        && (item.start_port == 0 || (item.start_port..=item.end_port).contains(&port))
        && is_allowance(item)
}

fn is_allowance(item: &AclItem) -> bool {
    item.state != DELETING
        && item.action.eq_ignore_ascii_case("Allow")
        && item.traffic.eq_ignore_ascii_case("Ingress")
}

/// The item that the port lacks, if any. Another Service's does not count, since it goes with that one.
pub fn acl_item(
    network: &Network,
    items: &[AclItem],
    base: &BaseName,
    port: PublicPort,
) -> Option<Write> {
    let (list, ours) =
        (network.acl.as_ref().filter(|_| !network.has_firewall())?, base.acl_reason());
    let counts = |item: &AclItem| {
        allows(item, port) && (item.reason == ours || !is_acl_reason(&item.reason))
    };
    (!items.iter().any(counts)).then(|| commands::add_acl_item(list, &network.id, base, port))
}

/// Deletes the items that carry the Service's mark and serve none of `ports`.
pub fn obsolete_acl_items(
    items: &[AclItem],
    base: &BaseName,
    ports: &[PublicPort],
) -> Vec<Sequence> {
    let ours = base.acl_reason();
    let is_needed = |item: &AclItem| {
        let serves = |port: &PublicPort| port.is(&item.protocol, item.start_port, item.start_port);
        item.state != DELETING && ports.iter().any(serves)
    };
    let obsolete = items.iter().filter(|item| item.reason == ours && !is_needed(item));
    obsolete.map(|item| vec![commands::delete_acl_item(item)]).collect()
}
