//! Listings of what a controller never changes: the version, projects, VMs, networks and VPCs.

use serde_json::{Value, json};

use crate::call::{Call, listing};
use crate::fault::{Fault, Response};
use crate::{Cloud, Role, Vm};

pub fn capabilities(cloud: &mut Cloud, _: &Call) -> Response {
    Ok(
        json!({"capability": {"cloudstackversion": cloud.settings.version, "dynamicrolesenabled": true}}),
    )
}

pub fn management_servers(cloud: &mut Cloud, _: &Call) -> Response {
    Ok(listing(
        "managementserver",
        1,
        vec![json!({"name": "management-1", "version": cloud.settings.version})],
    ))
}

pub fn projects(cloud: &mut Cloud, call: &Call) -> Response {
    let projects = [(&cloud.project, "cluster"), (&cloud.empty_project, "empty")];
    let found = projects
        .into_iter()
        .filter(|(id, name)| call.selects("id", id) && call.selects("name", name));
    call.page(
        cloud,
        "project",
        found,
        |(id, name)| json!({"id": id, "name": name, "state": "Active"}),
    )
}

pub fn vms(cloud: &mut Cloud, call: &Call) -> Response {
    let ids = call.list("ids");
    Fault::when(
        !ids.is_empty() && call.get("id").is_some(),
        "Specify either id or ids but not both",
    )?;
    let name = call.get("name").map(str::to_lowercase);
    let named = |vm: &Vm| match &name {
        None => true,
        Some(name) if cloud.is_at_least(17) => vm.name.eq_ignore_ascii_case(name),
        Some(name) => vm.name.to_lowercase().contains(name),
    };
    let found = cloud.vms.iter().filter(|(id, vm)| {
        call.selects("id", id) && (ids.is_empty() || ids.contains(id)) && named(vm)
    });
    call.scoped_page(cloud, "virtualmachine", found, |(id, vm)| {
        render_vm(cloud, id, vm, call.get("details").unwrap_or("all"))
    })
}

pub fn render_vm(cloud: &Cloud, id: &str, vm: &Vm, details: &str) -> Value {
    let shows = |detail: &str| details.split(',').any(|asked| asked == detail || asked == "all");
    let nics = vm.nics.iter().enumerate().filter(|_| shows("nics"));
    let nics = nics.map(|(index, (network, ip))| json!({"ipaddress": ip, "ip6address": vm.ipv6.as_ref().filter(|_| index == 0), "networkid": network, "isdefault": index == 0}));
    json!({
        "id": id, "name": vm.name, "displayname": vm.name, "state": vm.state, "zonename": vm.zone,
        "serviceofferingname": shows("servoff").then_some(&vm.offering),
        "hostname": (cloud.settings.role == Role::RootAdmin).then_some("hypervisor-7"),
        "publicip": vm.public_ip, "nic": nics.collect::<Vec<_>>(),
    })
}

pub fn networks(cloud: &mut Cloud, call: &Call) -> Response {
    let found = cloud.networks.iter().filter(|(id, _)| call.selects("id", id));
    call.scoped_page(cloud, "network", found, |(id, network)| {
        let mut capabilities = vec![("LbSchemes", network.schemes.to_owned())];
        if network.schemes.contains("Public") {
            capabilities.push(("SupportedStickinessMethods", super::extras::methods()));
            capabilities.extend(cloud.is_at_least(22).then(|| ("SslTermination", "true".to_owned())));
        }
        let service = |name: &String| {
            let own = capabilities.iter().filter(|_| name == "Lb").map(|(name, value)| json!({"name": name, "value": value}));
            json!({"name": name, "provider": [{"name": network.provider}], "capability": Value::from_iter(own)})
        };
        let services = Value::from_iter(network.services.iter().map(service));
        let acl_name = network.acl.as_ref().and_then(|id| cloud.acl_lists.get(id));
        json!({
            "id": id, "name": "nodes", "type": "Isolated", "cidr": "10.1.0.0/16",
            "vpcid": network.vpc, "service": services,
            "aclid": network.acl, "aclname": acl_name.filter(|_| cloud.is_at_least(18)),
        })
    })
}

pub fn vpcs(cloud: &mut Cloud, call: &Call) -> Response {
    let tiers = cloud.networks.iter().filter_map(|(id, tier)| Some((tier.vpc.as_ref()?, id)));
    let found = tiers.filter(|(vpc, _)| call.selects("id", vpc)).take(1);
    call.scoped_page(cloud, "vpc", found, |(vpc, tier)| {
        let firewall = cloud.has_firewall(Some(tier)).then_some("Firewall");
        let services = ["Lb", "NetworkACL"].into_iter().chain(firewall);
        json!({
            "id": vpc, "service": Value::from_iter(services.map(|name| json!({"name": name}))),
            "vpcofferingconservemode": cloud.is_at_least(23).then_some(cloud.settings.vpc_conserve_mode),
        })
    })
}
