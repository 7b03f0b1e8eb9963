//! The notices that fail nothing: each says what was left as it is, and what a person can do.

use ccm_core::{Notice, Service};

use crate::api::{AclItem, FirewallRule};
use crate::load_balancer::annotations::{self, CERTIFICATE};
use crate::load_balancer::marks::{BaseName, OWNER_TAG};

const ADDRESS_KEPT: &str = "PublicAddressKept";
const ADDRESS_UNPROVEN: &str = "PublicAddressUnproven";

pub fn request_ignored(ip: &str, requested: &str) -> Notice {
    let text = format!(
        "the load balancer stays on {ip}; to move it to {requested}, delete and create the Service"
    );
    Notice::warning("LoadBalancerIPIgnored", text)
}

pub fn unproven(ip: &str, base: &BaseName) -> Notice {
    let text = format!(
        "address {ip} appeared when a request of this Service went unanswered, or only the Service's status \
         pointed at it. It is in use, but cannot be shown to be this Service's and will not be released with it; \
         if it is, set its tag {OWNER_TAG} to {}",
        base.as_str()
    );
    Notice::warning(ADDRESS_UNPROVEN, text)
}

pub fn bypassed(rule: &FirewallRule, port: u16) -> Notice {
    let text = format!(
        "firewall rule {} covers a range of ports and admits {} to port {port}, despite the source ranges; \
         narrow or delete it",
        rule.id, rule.cidrs
    );
    Notice::warning("SourceRangesBypassed", text)
}

pub fn suspect(ip: &str) -> Notice {
    let text = format!(
        "address {ip} may have been acquired by a request of this Service that went unanswered; release it if nobody needs it"
    );
    Notice::warning(ADDRESS_UNPROVEN, text)
}

pub fn address_left(ip: &str) -> Notice {
    let text = format!(
        "address {ip} cannot be shown to be this Service's, so it is kept; release it if nobody needs it"
    );
    Notice::warning(ADDRESS_KEPT, text)
}

pub fn address_in_use(ip: &str, other_use: &str) -> Notice {
    let text = format!(
        "address {ip} is kept, since {other_use} is on it; release it when nobody needs it"
    );
    Notice::warning(ADDRESS_KEPT, text)
}

/// The Go controller's ACL items carry no mark, so they look exactly like an operator's.
pub fn acl_item_kept(item: &AclItem) -> Notice {
    let text = format!(
        "ACL item {} for port {} cannot be shown to be this Service's, so it is kept; delete it if nobody needs it",
        item.id, item.start_port
    );
    Notice::warning("NetworkACLKept", text)
}

pub fn acl_read_only(list: &str) -> Notice {
    let text = format!(
        "the key may not add items to ACL list {list}, so the Service's ports get none. \
         An ACL does not filter load balancer traffic"
    );
    Notice::normal("NetworkACLReadOnly", text)
}

/// An item of ours would open the port on every VM of the tier, to sources that nobody has named.
pub fn shut_by_acl(port: u16) -> Notice {
    let text = format!(
        "the tier's ACL list has no item that allows TCP port {port}, so only clients on this tier reach it; add one for the others"
    );
    Notice::warning("NetworkACLBlocks", text)
}

pub fn untaggable(ip: &str, service: Option<&Service>) -> Notice {
    let place = match service.map(annotations::requested) == Some(ip) {
        true => String::new(),
        false => format!("; to use it again, set spec.loadBalancerIP to {ip}"),
    };
    let text = format!(
        "the key may not call createTags, so address {ip} can be kept, but not found or shared by name{place}"
    );
    Notice::warning("AddressNameIgnored", text)
}

pub fn tls_set_by_hand(port: u16) -> Notice {
    let text = format!(
        "the rule of port {port} was switched to ssl by hand, and stays so; to make that part of the Service, set {}",
        CERTIFICATE.name()
    );
    Notice::warning("TLSSetByHand", text)
}
