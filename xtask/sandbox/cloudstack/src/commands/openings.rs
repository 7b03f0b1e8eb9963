//! Firewall rules of isolated networks, and ACL lists of VPC tiers.

use serde_json::{Value, json};

use super::addresses;
use crate::call::Call;
use crate::fault::{Fault, Response};
use crate::jobs::success;
use crate::{AclItem, Cloud, FirewallRule, Role};

fn cidrs_or(call: &Call, everyone: &[&str]) -> Result<Vec<String>, Fault> {
    Ok(Some(call.cidrs()?)
        .filter(|cidrs| !cidrs.is_empty())
        .unwrap_or_else(|| everyone.iter().map(|&cidr| cidr.into()).collect()))
}

fn render_firewall_rule(cloud: &Cloud, id: &str, rule: &FirewallRule) -> Value {
    let port =
        |port: u16| if cloud.is_at_least(18) { json!(port) } else { json!(port.to_string()) };
    json!({
        "id": id, "ipaddressid": rule.address, "protocol": rule.protocol, "cidrlist": rule.cidrs.join(","),
        "startport": rule.ports.map(|(start, _)| port(start)), "endport": rule.ports.map(|(_, end)| port(end)),
        "state": cloud.state_of(id, "Active"),
    })
}

pub fn firewall_rules(cloud: &mut Cloud, call: &Call) -> Response {
    if let Some(id) = call.get("ipaddressid") {
        addresses::allocated(cloud, id)?;
    }
    let found =
        cloud.firewall.iter().rev().filter(|(id, rule)| {
            call.selects("id", id) && call.selects("ipaddressid", &rule.address)
        });
    call.scoped_page(cloud, "firewallrule", found, |(id, rule)| {
        render_firewall_rule(cloud, id, rule)
    })
}

pub fn create_firewall_rule(cloud: &mut Cloud, call: &Call) -> Response {
    let mut rule = FirewallRule {
        address: call.required("ipaddressid")?.into(),
        protocol: call.required("protocol")?.into(),
        ports: call.port_range()?,
        cidrs: cidrs_or(call, &["0.0.0.0/0"])?,
    };
    rule.cidrs.sort();
    let address = addresses::allocated(cloud, &rule.address)?.clone();
    // In a VPC, which has a firewall from 4.23, the address needs no tier yet.
    let tier =
        cloud.networks.iter().find(|(_, tier)| tier.vpc.is_some() && tier.vpc == address.vpc);
    let network = address.network.or(tier.map(|(id, _)| id.clone()));
    Fault::when(
        !cloud.has_firewall(network.as_ref()),
        "There is no Firewall service in the address's network",
    )?;
    Fault::when(
        !["tcp", "udp", "icmp"].contains(&rule.protocol.as_str()),
        "Protocol is not supported",
    )?;
    let conflicts = |other: &FirewallRule| {
        (&other.address, &other.protocol) == (&rule.address, &rule.protocol)
            && other
                .ports
                .zip(rule.ports)
                .is_some_and(|(theirs, ours)| theirs.0 <= ours.1 && ours.0 <= theirs.1)
            && other.cidrs.iter().any(|cidr| rule.cidrs.contains(cidr))
    };
    if cloud.firewall.values().any(conflicts) {
        return Err(Fault::new(
            537,
            "The range specified conflicts with an existing firewall rule",
        ));
    }
    let id = cloud.new_id();
    let result = json!({"firewallrule": render_firewall_rule(cloud, &id, &rule)});
    let address = rule.address.clone();
    cloud.firewall.insert(id.clone(), rule);
    cloud.start_job(call, Some(id), move |cloud| {
        // The job gives the router every rule of the address.
        cloud.unapplied.retain(|id| cloud.firewall.get(id).is_none_or(|it| it.address != address));
        Ok(result)
    })
}

pub fn delete_firewall_rule(cloud: &mut Cloud, call: &Call) -> Response {
    let id = call.required("id")?.to_owned();
    cloud.revoked.insert(id.clone());
    cloud.start_job(call, None, move |cloud| {
        Fault::when(cloud.firewall.remove(&id).is_none(), "Unable to find firewall rule")?;
        success()
    })
}

pub fn acl_lists(cloud: &mut Cloud, call: &Call) -> Response {
    let found = cloud.acl_lists.iter().filter(|(id, _)| call.selects("id", id));
    call.scoped_page(cloud, "networkacllist", found, |(id, name)| json!({"id": id, "name": name}))
}

fn render_acl_item(cloud: &Cloud, id: &str, item: &AclItem) -> Value {
    json!({
        "id": id, "aclid": item.list, "number": item.number, "protocol": item.protocol, "action": item.action, "traffictype": item.traffic,
        "startport": item.ports.map(|(start, _)| start.to_string()), "endport": item.ports.map(|(_, end)| end.to_string()),
        "cidrlist": item.cidrs.join(","), "reason": item.reason, "state": cloud.state_of(id, "Active"),
    })
}

/// The list that `aclid` names, or that of the tier `networkid`.
fn named_list(cloud: &Cloud, call: &Call) -> Option<String> {
    call.get("aclid")
        .map(str::to_owned)
        .or_else(|| cloud.networks.get(call.get("networkid")?)?.acl.clone())
}

pub fn acl_items(cloud: &mut Cloud, call: &Call) -> Response {
    let list = named_list(cloud, call);
    let selected = |id: &str, item: &AclItem| {
        call.get("id").map_or(Some(&item.list) == list.as_ref(), |wanted| wanted == id)
    };
    let found = cloud.acl_items.iter().rev().filter(|(id, item)| selected(id, item));
    call.scoped_page(cloud, "networkacl", found, |(id, item)| render_acl_item(cloud, id, item))
}

pub fn create_acl_item(cloud: &mut Cloud, call: &Call) -> Response {
    let list =
        named_list(cloud, call).ok_or_else(|| Fault::parameter("Unable to find the ACL list"))?;
    if cloud.global_acl_lists.contains(&list) && cloud.settings.role != Role::RootAdmin {
        return Err(Fault::new(531, "Only a root admin can create rules for a global ACL"));
    }
    let item = AclItem {
        number: cloud.acl_numbers_read.get(&list).map_or(1, |highest| highest + 1),
        list,
        protocol: call.required("protocol")?.into(),
        ports: call.port_range()?,
        action: call.get("action").unwrap_or("Allow").into(),
        traffic: call.get("traffictype").unwrap_or("Ingress").into(),
        cidrs: cidrs_or(call, &["0.0.0.0/0", "::/0"])?,
        reason: call.get("reason").map(str::to_owned),
    };
    let is_default = cloud
        .acl_lists
        .get(&item.list)
        .is_none_or(|name| name == "default_allow" || name == "default_deny");
    Fault::when(is_default, "Default ACL cannot be modified")?;
    let known = ["tcp", "udp", "icmp", "all"].contains(&item.protocol.as_str())
        || item.protocol.parse::<u8>().is_ok();
    Fault::when(!known, "Invalid protocol")?;
    let id = cloud.new_id();
    let result = json!({"networkacl": render_acl_item(cloud, &id, &item)});
    cloud.acl_items.insert(id.clone(), item);
    cloud.start_job(call, Some(id), move |_| Ok(result))
}

pub fn delete_acl_item(cloud: &mut Cloud, call: &Call) -> Response {
    let id = call.required("id")?.to_owned();
    cloud.revoked.insert(id.clone());
    cloud.start_job(call, None, move |cloud| {
        Fault::when(cloud.acl_items.remove(&id).is_none(), "Unable to find network ACL item")?;
        success()
    })
}
