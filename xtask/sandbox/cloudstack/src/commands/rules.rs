//! Load balancer rules and their members.

use serde_json::{Value, json};

use super::{addresses, inventory};
use crate::call::{COLUMN_LENGTH, Call, listing};
use crate::fault::{Fault, Response};
use crate::jobs::success;
use crate::{Cloud, FirewallRule, Rule};

/// HAProxy's statistics page listens here on the virtual router.
pub const STATISTICS_PORT: u16 = 8081;

fn render(cloud: &Cloud, id: &str, rule: &Rule) -> Value {
    let is_applied = !rule.members.is_empty() && rule.programmed_cidrs.is_none();
    let state = cloud.state_of(id, if is_applied { "Active" } else { "Add" });
    json!({
        "id": id, "name": rule.name, "description": rule.description, "algorithm": rule.algorithm,
        "protocol": rule.protocol, "publicipid": rule.address, "networkid": rule.network, "state": state,
        "publicip": cloud.addresses.get(&rule.address).map(|address| &address.ip),
        "publicport": rule.public_port.to_string(), "privateport": rule.private_port.to_string(),
        "cidrlist": (!rule.cidrs.is_empty()).then(|| rule.cidrs.join(" ")),
    })
}

/// The column cuts a long list without an error.
fn stored_cidrs(call: &Call, separator: &str) -> Result<Vec<String>, Fault> {
    let text: String = call.cidrs()?.join(separator).chars().take(COLUMN_LENGTH).collect();
    Ok(text.split_whitespace().map(str::to_owned).collect())
}

pub fn existing<'a>(cloud: &'a mut Cloud, id: &str) -> Result<&'a mut Rule, Fault> {
    cloud
        .rules
        .get_mut(id)
        .ok_or_else(|| Fault::parameter(format!("Unable to find load balancer rule {id}")))
}

fn job_result(cloud: &mut Cloud, id: &str) -> Response {
    let rule = existing(cloud, id)?.clone();
    Ok(json!({"loadbalancer": render(cloud, id, &rule)}))
}

pub fn list(cloud: &mut Cloud, call: &Call) -> Response {
    let keyword = call.get("keyword").unwrap_or_default();
    let found = cloud.rules.iter().filter(|(id, rule)| {
        rule.internal_ip.is_none()
            && call.selects("id", id)
            && call.selects("publicipid", &rule.address)
            && (rule.name.contains(keyword)
                || rule.description.as_ref().is_some_and(|text| text.contains(keyword)))
    });
    call.scoped_page(cloud, "loadbalancerrule", found, |(id, rule)| render(cloud, id, rule))
}

pub fn create(cloud: &mut Cloud, call: &Call) -> Response {
    let rule = Rule {
        name: call.required("name")?.into(),
        description: call.get("description").map(str::to_owned),
        address: call.required("publicipid")?.into(),
        network: call.required("networkid")?.into(),
        algorithm: call.required("algorithm")?.into(),
        protocol: call.get("protocol").map(str::to_owned),
        public_port: call.port("publicport")?,
        private_port: call.port("privateport")?,
        cidrs: stored_cidrs(call, " ")?,
        ..Rule::default()
    };
    let port = rule.public_port;
    let address = addresses::allocated(cloud, &rule.address)?.clone();
    let opens_firewall =
        call.get("openfirewall").map_or(address.vpc.is_none(), |value| value == "true");
    let is_udp =
        rule.protocol.as_ref().is_some_and(|protocol| protocol.eq_ignore_ascii_case("udp"));
    Fault::when(
        call.get("cidrlist").is_some() && !cloud.is_at_least(18),
        "Parameter cidrList is deprecated",
    )?;
    Fault::when(
        opens_firewall && address.vpc.is_some(),
        "Can't have openFirewall=true when IP address belongs to VPC",
    )?;
    Fault::when(
        !["roundrobin", "leastconn", "source"].contains(&rule.algorithm.as_str()),
        "Invalid algorithm",
    )?;
    Fault::when(
        address.network.as_ref().is_some_and(|id| *id != rule.network),
        "The address belongs to another network",
    )?;
    Fault::when(
        cloud.networks.get(&rule.network).is_none_or(|network| network.vpc != address.vpc),
        "The address belongs to another VPC",
    )?;
    Fault::when(
        !cloud.has_service(Some(&rule.network), "Lb") || !cloud.has_scheme(&rule.network, "Public"),
        "LB service is not supported in the network",
    )?;
    Fault::when(
        port == 53 && address.source_nat,
        "Port 53 of the source NAT address is used by the DNS service",
    )?;
    Fault::when(
        port == STATISTICS_PORT || (is_udp && !cloud.settings.udp),
        "LB service provider cannot support this rule",
    )?;
    let taken = cloud
        .rules
        .values()
        .any(|other| other.address == rule.address && other.public_port == port);
    if taken || address.static_nat || address.forwarded_ports.contains(&port) {
        return Err(Fault::new(
            537,
            format!(
                "The range specified, {port}-{port}, conflicts with rule which has {port}-{port}"
            ),
        ));
    }
    // The firewall rules of a VPC belong to no network, so every new rule is on another.
    let is_exclusive =
        address.vpc.is_some() && cloud.is_at_least(23) && !cloud.settings.vpc_conserve_mode;
    if is_exclusive && cloud.firewall.values().any(|it| it.address == rule.address) {
        return Err(Fault::new(
            537,
            "New rule is for a different network than what's specified in a rule - VPC is not using conserve mode",
        ));
    }

    addresses::allocated(cloud, &rule.address)?.network = Some(rule.network.clone());
    if opens_firewall {
        let (id, protocol) = (cloud.new_id(), if is_udp { "udp" } else { "tcp" }.into());
        let cidrs = vec!["0.0.0.0/0".into()];
        cloud.firewall.insert(
            id,
            FirewallRule {
                address: rule.address.clone(),
                protocol,
                ports: Some((port, port)),
                cidrs,
            },
        );
    }
    let id = cloud.new_id();
    cloud.rules.insert(id.clone(), rule);
    cloud.start_job(call, Some(id.clone()), move |cloud| job_result(cloud, &id))
}

pub fn update(cloud: &mut Cloud, call: &Call) -> Response {
    let id = call.required("id")?.to_owned();
    let network = cloud.rules.get(&id).and_then(|rule| cloud.networks.get(&rule.network));
    let is_netris = network.is_some_and(|network| network.provider == "Netris");
    let [name, description, algorithm, protocol] = ["name", "description", "algorithm", "protocol"]
        .map(|field| call.get(field).map(str::to_owned));
    // An older server passes over a parameter that it does not know.
    let cidrs = (call.get("cidrlist").is_some() && cloud.is_at_least(22))
        .then(|| stored_cidrs(call, ","))
        .transpose();
    cloud.start_job(call, None, move |cloud| {
        let cidrs = cidrs?;
        let is_empty = [&name, &description, &algorithm, &protocol].iter().all(|it| it.is_none())
            && cidrs.is_none();
        Fault::when(
            is_netris && (algorithm.is_some() || protocol.as_deref() == Some("tcp-proxy")),
            "An algorithm or the PROXY protocol is not supported for the Netris provider",
        )?;
        let is_new_server = cloud.is_at_least(22);
        let rule = existing(cloud, &id)?;
        // From 4.22 a missing algorithm or protocol counts as a change too.
        let programs_router = match is_new_server {
            true => {
                algorithm.as_ref() != Some(&rule.algorithm)
                    || protocol != rule.protocol
                    || cidrs.as_ref().is_some_and(|cidrs| *cidrs != rule.cidrs)
            }
            false => algorithm.is_some(),
        };
        rule.description = description.or(rule.description.take());
        rule.name = name.unwrap_or_else(|| rule.name.clone());
        rule.algorithm = algorithm.unwrap_or_else(|| rule.algorithm.clone());
        rule.protocol = protocol.or(rule.protocol.take());
        rule.cidrs = cidrs.unwrap_or_else(|| rule.cidrs.clone());
        rule.programmed_cidrs.take_if(|_| programs_router);
        let (has_protocol, is_internal) = (rule.protocol.is_some(), rule.internal_ip.is_some());
        if programs_router {
            cloud.unapplied.remove(&id);
        }
        if programs_router && is_new_server && !has_protocol {
            return Err(Fault::new(530, "The return value of getLbProtocol() is null"));
        }
        if is_empty {
            return Err(Fault::new(530, "Failed to update load balancer rule"));
        }
        if is_internal {
            return Err(Fault::new(530, "The return value of getSourceIpAddressId() is null"));
        }
        job_result(cloud, &id)
    })
}

pub fn delete(cloud: &mut Cloud, call: &Call) -> Response {
    let id = call.required("id")?.to_owned();
    existing(cloud, &id)?;
    cloud.revoked.insert(id.clone());
    cloud.start_job(call, None, move |cloud| {
        let address = existing(cloud, &id)?.address.clone();
        cloud.rules.remove(&id);
        // An address of a VPC leaves its tier with its last rule.
        if cloud.rules.values().all(|rule| rule.address != address)
            && let Some(address) = cloud.addresses.get_mut(&address).filter(|it| it.vpc.is_some())
        {
            address.network = None;
        }
        success()
    })
}

/// Never paged, as on the real server.
pub fn members(cloud: &mut Cloud, call: &Call) -> Response {
    let members = cloud.rules.get(call.required("id")?).into_iter().flat_map(|rule| &rule.members);
    let shown: Vec<_> = members
        .filter_map(|id| cloud.vms.get_key_value(id))
        .filter(|(_, vm)| {
            !["Destroyed", "Expunging", "Error", "Unknown"].contains(&vm.state.as_str())
        })
        .map(|(id, vm)| inventory::render_vm(cloud, id, vm, "all"))
        .collect();
    Ok(listing("loadbalancerruleinstance", shown.len(), shown))
}

fn rule_and_vms(call: &Call) -> Result<(String, Vec<String>), Fault> {
    let (id, vms) = (call.required("id")?, call.list("virtualmachineids"));
    Fault::when(vms.is_empty(), "Both instanceids and vmidipmap can't be null")?;
    Ok((id.to_owned(), vms))
}

pub fn assign(cloud: &mut Cloud, call: &Call) -> Response {
    let (id, vms) = rule_and_vms(call)?;
    cloud.start_job(call, None, move |cloud| {
        if cloud.is_at_least(23) {
            existing(cloud, &id)?;
        }
        // The command hides the reason of every other failure.
        let failure = || Fault::new(530, "Failed to assign load balancer rule");
        let rule = cloud.rules.get_mut(&id).ok_or_else(failure)?;
        let can_join = |id: &String| {
            let vm =
                cloud.vms.get(id).filter(|vm| !["Destroyed", "Expunging"].contains(&&*vm.state));
            vm.is_some_and(|vm| vm.nics.iter().any(|(network, _)| *network == rule.network))
                && !rule.members.contains(id)
        };
        if !vms.iter().all(can_join) {
            return Err(failure());
        }
        rule.members.extend(vms);
        cloud.unapplied.remove(&id);
        success()
    })
}

pub fn remove(cloud: &mut Cloud, call: &Call) -> Response {
    let (id, vms) = rule_and_vms(call)?;
    cloud.start_job(call, None, move |cloud| {
        let members = &mut existing(cloud, &id)?.members;
        for vm in &vms {
            members.remove(vm);
        }
        cloud.unapplied.remove(&id);
        success()
    })
}
