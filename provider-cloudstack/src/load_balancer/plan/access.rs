//! The part of a plan that decides who gets in: what the firewall and a rule's own `cidrlist` each
//! admit, and ACL items.

use std::collections::BTreeMap;

use ccm_core::{Error, Result};

use crate::api::{AclItem, DELETING, Version};
use crate::load_balancer::annotations::SOURCE_CIDRS;
use crate::load_balancer::desired::{Port, PublicPort, Settings, Sources};
use crate::load_balancer::marks::{BaseName, is_acl_reason};
use crate::load_balancer::observe::Topology;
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
    pub fn of(settings: &Settings, topology: &Topology, version: Option<Version>) -> Result<Self> {
        let (ranges, cidrs) = (&settings.source_ranges, &settings.source_cidrs);
        let both = || {
            let problem = format!(
                "no client is in both the source ranges and the annotation {}",
                SOURCE_CIDRS.name()
            );
            ranges
                .intersection(cidrs)
                .ok_or_else(|| Error::invalid(problem).remedy("use only one of them"))
        };
        let (firewall, rule) = match (topology.has_firewall, why_rules_admit_all(topology, version))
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
fn why_rules_admit_all(topology: &Topology, version: Option<Version>) -> Option<Error> {
    let refusal = |culprit: String, remedy: String| {
        Error::invalid(format!(
            "the network has no firewall, and {culprit} cannot restrict a load balancer rule's sources"
        ))
        .remedy(format_args!("{remedy}, or remove the restriction"))
    };
    if let Some(old) = version.filter(|&it| it < CIDRS_ON_CREATE) {
        return Some(refusal(format!("CloudStack {old}"), format!("upgrade to {CIDRS_ON_CREATE}")));
    }
    let providers = topology.network.providers("Lb");
    // `InternalLbVm` serves only internal load balancers, so it says nothing about a public rule.
    let mut public = providers.iter().filter(|&&name| name != "InternalLbVm").peekable();
    let provider = match public.peek() {
        Some(_) => public.find(|name| !APPLY_CIDRS.contains(name))?,
        None => "(unnamed)",
    };
    Some(refusal(
        format!("its load balancer provider {provider:.40}"),
        "use a network with the Firewall service".to_owned(),
    ))
}

pub fn allows(item: &AclItem, port: PublicPort) -> bool {
    port.is(&item.protocol, item.start_port, item.end_port)
        && item.state != DELETING
        && item.action.eq_ignore_ascii_case("Allow")
        && item.traffic.eq_ignore_ascii_case("Ingress")
}

/// The item that the port lacks, if any. Another Service's does not count, since it goes with that one.
pub fn acl_item(
    topology: &Topology,
    items: &[AclItem],
    base: &BaseName,
    port: PublicPort,
) -> Option<Write> {
    let (list, ours) = (topology.acl.as_ref()?, base.acl_reason());
    let counts = |item: &AclItem| {
        allows(item, port) && (item.reason == ours || !is_acl_reason(&item.reason))
    };
    (!items.iter().any(counts))
        .then(|| commands::add_acl_item(list, &topology.network.id, base, port))
}

/// Deletes the items that carry the Service's mark and serve none of `ports`.
pub fn obsolete_acl_items(
    items: &[AclItem],
    base: &BaseName,
    ports: &BTreeMap<u16, Port>,
) -> Vec<Sequence> {
    let ours = base.acl_reason();
    let is_needed = |item: &AclItem| {
        item.state != DELETING
            && ports.get(&item.start_port).is_some_and(|port| port.transport.is(&item.protocol))
    };
    let obsolete = items.iter().filter(|item| item.reason == ours && !is_needed(item));
    obsolete.map(|item| vec![commands::delete_acl_item(item)]).collect()
}
