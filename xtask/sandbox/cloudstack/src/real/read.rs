//! Reads a real account into the simulator's model, so that one judge serves both.

use anyhow::Result;
use sandbox::each;
use sandbox::objects::{items, text};
use serde_json::Value;

use crate::client::Client;
use crate::plain::Place;
use crate::{Address, AddressState, Cloud, FirewallRule, Rule, Vm};

fn port(value: &Value) -> u16 {
    value.to_string().trim_matches('"').parse().unwrap_or_default()
}

fn string(value: &Value) -> String {
    text(value).to_owned()
}

fn split(list: &Value, separator: char) -> Vec<String> {
    text(list).split(separator).filter(|it| !it.is_empty()).map(str::to_owned).collect()
}

/// Its addresses, rules and firewall rules, and the VMs that are members.
pub async fn load_balancers(owner: &Client, place: &Place) -> Result<Cloud> {
    let mut cloud = Cloud::default();
    if place.vpc.is_some() {
        cloud.use_vpc("custom");
    }
    cloud.addresses.clear();
    for state in ["Allocating", "Allocated", "Releasing"] {
        for it in owner.list(&format!("listPublicIpAddresses&state={state}")).await? {
            let address = Address {
                ip: string(&it["ipaddress"]),
                state: AddressState::Allocated,
                allocated: Some(sandbox::now()),
                source_nat: it["issourcenat"] == true,
                ..Address::default()
            };
            cloud.addresses.insert(string(&it["id"]), address);
        }
    }
    for it in owner.list("listFirewallRules").await?.iter().filter(|it| it["state"] == "Active") {
        let rule = FirewallRule {
            address: string(&it["ipaddressid"]),
            protocol: string(&it["protocol"]),
            ports: Some((port(&it["startport"]), port(&it["endport"]))),
            cidrs: split(&it["cidrlist"], ','),
        };
        cloud.firewall.insert(string(&it["id"]), rule);
    }
    let public = owner.list("listLoadBalancerRules").await?;
    let members = each(&public, async |it| {
        owner.list(&format!("listLoadBalancerRuleInstances&id={}", text(&it["id"]))).await
    });
    for (it, members) in public.iter().zip(members.await?) {
        let rule = Rule {
            address: string(&it["publicipid"]),
            public_port: port(&it["publicport"]),
            cidrs: split(&it["cidrlist"], ' '),
            ..Rule::default()
        };
        add_rule(&mut cloud, it, rule, &members, &it["state"]);
    }
    let internal =
        if place.vpc.is_some() { owner.list("listLoadBalancers").await? } else { vec![] };
    // An internal load balancer lists its members by the hypervisor's names.
    let vms = if internal.is_empty() { vec![] } else { owner.list("listVirtualMachines").await? };
    for it in internal {
        let listener = &it["loadbalancerrule"][0];
        let rule = Rule {
            internal_ip: Some(string(&it["sourceipaddress"])),
            public_port: port(&listener["sourceport"]),
            ..Rule::default()
        };
        let is_member =
            |vm: &&Value| items(&it["loadbalancerinstance"]).iter().any(|it| it["id"] == vm["id"]);
        let members = Vec::from_iter(vms.iter().filter(is_member).cloned());
        add_rule(&mut cloud, &it, rule, &members, &listener["state"]);
    }
    Ok(cloud)
}

/// A rule that the router has not been given counts as having no members.
fn add_rule(cloud: &mut Cloud, listed: &Value, mut rule: Rule, members: &[Value], state: &Value) {
    (rule.name, rule.network) = (string(&listed["name"]), cloud.network.clone());
    for member in members.iter().filter(|_| state == "Active") {
        cloud
            .vms
            .insert(string(&member["id"]), Vm { name: string(&member["name"]), ..Vm::default() });
        rule.members.insert(string(&member["id"]));
    }
    cloud.rules.insert(string(&listed["id"]), rule);
}
