//! The commands that the server knows.

mod addresses;
mod extras;
mod internal;
mod inventory;
mod openings;
mod routes;
mod rules;

use crate::call::Call;
use crate::fault::Response;
use crate::{Cloud, jobs};

type Handler = fn(&mut Cloud, &Call) -> Response;

pub(crate) fn handler(cloud: &Cloud, command: &str) -> Option<Handler> {
    Some(match command {
        "listCapabilities" => inventory::capabilities,
        "listManagementServersMetrics" if cloud.is_at_least(17) => inventory::management_servers,
        "listProjects" => inventory::projects,
        "listVirtualMachines" => inventory::vms,
        "listNetworks" => inventory::networks,
        "listVPCs" => inventory::vpcs,
        "listPublicIpAddresses" => addresses::list,
        "associateIpAddress" => addresses::associate,
        "disassociateIpAddress" => addresses::disassociate,
        "listPortForwardingRules" => addresses::forwarding_rules,
        "createTags" => addresses::create_tags,
        "deleteTags" => addresses::delete_tags,
        "listLoadBalancerRules" => rules::list,
        "createLoadBalancerRule" => rules::create,
        "updateLoadBalancerRule" => rules::update,
        "deleteLoadBalancerRule" => rules::delete,
        "listLoadBalancerRuleInstances" => rules::members,
        "assignToLoadBalancerRule" => rules::assign,
        "removeFromLoadBalancerRule" => rules::remove,
        "listFirewallRules" => openings::firewall_rules,
        "createFirewallRule" => openings::create_firewall_rule,
        "deleteFirewallRule" => openings::delete_firewall_rule,
        "listNetworkACLLists" => openings::acl_lists,
        "listNetworkACLs" => openings::acl_items,
        "createNetworkACL" => openings::create_acl_item,
        "deleteNetworkACL" => openings::delete_acl_item,
        "listLoadBalancers" => internal::list,
        "createLoadBalancer" => internal::create,
        "deleteLoadBalancer" => rules::delete,
        "listLBStickinessPolicies" => extras::policies,
        "createLBStickinessPolicy" => extras::create_policy,
        "deleteLBStickinessPolicy" => extras::delete_policy,
        "listSslCerts" => extras::certificates,
        "assignCertToLoadBalancer" => extras::bind,
        "listStaticRoutes" => routes::list,
        "createStaticRoute" => routes::create,
        "deleteStaticRoute" => routes::delete,
        "queryAsyncJobResult" => jobs::query,
        _ => return None,
    })
}

pub(crate) fn changes_state(command: &str) -> bool {
    !command.starts_with("list") && command != "queryAsyncJobResult"
}
