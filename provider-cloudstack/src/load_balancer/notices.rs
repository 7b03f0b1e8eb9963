//! The Warnings that fail nothing: each says what was left as it is, and what a person can do.

use ccm_core::Notice;

use super::addresses::Target;
use super::desired::Transport;
use super::names::{BaseName, OWNER_TAG};
use super::openings::{self, Filters};
use super::plan::Ensure;
use crate::api::{AclItem, Rule};

const ADDRESS_KEPT: &str = "PublicAddressKept";
const ADDRESS_UNPROVEN: &str = "PublicAddressUnproven";

pub fn for_ensure(ensure: &Ensure<'_>, filters: &Filters) -> Vec<Notice> {
    let desired = ensure.desired;
    let mut notices: Vec<_> =
        desired.warnings.iter().map(|text| Notice::warning("AmbiguousAnnotation", text)).collect();
    notices.extend(ensure.strays.iter().map(|stray| address_left(&stray.address.ip)));
    let Some(site) = ensure.target.site() else { return notices };
    let (ip, base) = (&site.address.ip, BaseName::of(ensure.service));

    if let Some(requested) = desired.requested.as_ref().filter(|requested| *requested != ip) {
        let text = format!(
            "the load balancer stays on {ip}; to move it to {requested}, delete and create the Service"
        );
        notices.push(Notice::warning("LoadBalancerIPIgnored", text));
    }
    if matches!(ensure.target, Target::Recovered(_))
        || site.address.tag(OWNER_TAG) == Some(&base.unproven_tag())
    {
        let text = format!(
            "address {ip} appeared when a request of this Service went unanswered. It is in use, but cannot be shown \
             to be this Service's and will not be released with it; if it is, set its tag {OWNER_TAG} to {}",
            base.as_str()
        );
        notices.push(Notice::warning(ADDRESS_UNPROVEN, text));
    }
    for (&number, port) in &desired.ports {
        if let Some(rule) = openings::wider_range(site, port.transport, number, &filters.firewall) {
            let text = format!(
                "firewall rule {} covers a range of ports and admits {} to port {number}, despite the source ranges; \
                 narrow or delete it",
                rule.id, rule.cidrs
            );
            notices.push(Notice::warning("SourceRangesBypassed", text));
        }
    }
    notices
}

pub fn suspect(ip: &String) -> Notice {
    let text = format!(
        "address {ip} may have been acquired by a request of this Service that went unanswered; release it if nobody needs it"
    );
    Notice::warning(ADDRESS_UNPROVEN, text)
}

pub fn address_left(ip: &str) -> Notice {
    Notice::warning(
        ADDRESS_KEPT,
        format!(
            "address {ip} cannot be shown to be this Service's, so it is kept; release it if nobody needs it"
        ),
    )
}

pub fn address_in_use(ip: &str, other_use: &str) -> Notice {
    Notice::warning(
        ADDRESS_KEPT,
        format!(
            "address {ip} is kept, since {other_use} is on it; release it when nobody needs it"
        ),
    )
}

/// The Go controller's ACL items carry no mark, so they look exactly like an operator's.
pub fn unmarked_acl_item(items: &[AclItem], rule: &Rule) -> Option<Notice> {
    let item = items.iter().find(|item| {
        item.reason.is_empty() && openings::allows(item, Transport::of(rule), rule.public_port)
    })?;
    let text = format!(
        "ACL item {} for port {} cannot be shown to be this Service's, so it is kept; delete it if nobody needs it",
        item.id, item.start_port
    );
    Some(Notice::warning("NetworkACLKept", text))
}
