//! What the API server fills in, allocates and refuses in a Service. The cluster has both IP
//! families, with IPv4 first.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::store::Store;
use super::validation::{Checked, are_distinct, check, is_subdomain};
use super::write::copy;
use crate::objects::{items, text, uid};

const NODE_PORTS: RangeInclusive<u64> = 30000..=42767;
const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

fn is_balanced(spec: &Value) -> bool {
    spec["type"] == "LoadBalancer"
}

fn has_cluster_ip(spec: &Value) -> bool {
    !spec.is_null() && spec["type"] != "ExternalName"
}

fn may_have_node_ports(spec: &Value) -> bool {
    is_balanced(spec) || spec["type"] == "NodePort"
}

fn gets_node_ports(spec: &Value) -> bool {
    may_have_node_ports(spec) && spec["allocateLoadBalancerNodePorts"] != false
}

fn is_external(spec: &Value) -> bool {
    may_have_node_ports(spec) || (spec["type"] == "ClusterIP" && spec["externalIPs"].is_array())
}

fn has_health_check(spec: &Value) -> bool {
    is_balanced(spec) && spec["externalTrafficPolicy"] == "Local"
}

type Applies = fn(&Value) -> bool;

/// The fields that only some types of Service have.
const TYPE_DEPENDENT: [(&str, Applies); 9] = [
    ("clusterIP", has_cluster_ip),
    ("clusterIPs", has_cluster_ip),
    ("ipFamilies", has_cluster_ip),
    ("ipFamilyPolicy", has_cluster_ip),
    ("internalTrafficPolicy", has_cluster_ip),
    ("externalTrafficPolicy", is_external),
    ("healthCheckNodePort", has_health_check),
    ("allocateLoadBalancerNodePorts", is_balanced),
    ("loadBalancerClass", is_balanced),
];

/// `old` is null for a new Service.
pub fn admit(store: &Store, service: &mut Value, old: &Value) -> Checked {
    if old.is_null() || service["spec"] != old["spec"] {
        let own_uid = uid(service).to_owned();
        let others = store.all("services").filter(|other| uid(&other.value) != own_uid);
        let others = Vec::from_iter(others.map(|other| &other.value["spec"]));
        let (spec, old) = (&mut service["spec"], &old["spec"]);
        check(items(&spec["ports"]).iter().all(Value::is_object), "spec.ports", "no ports")?;
        set_defaults(spec);
        keep_allocations(spec, old);
        drop_type_dependent(spec, old);
        validate(spec, old)?;
        if has_cluster_ip(spec) {
            choose_families(spec, old)?;
            allocate_cluster_ips(spec, old, &others)?;
        }
        allocate_node_ports(spec, &others)?;
    }
    if is_balanced(&old["spec"]) && !is_balanced(&service["spec"]) {
        copy(&mut service["status"], &Value::Null, "loadBalancer");
    }
    validate_source_ranges(service)?;
    admit_status(service)
}

fn set_default(object: &mut Value, field: &str, value: impl Into<Value>) {
    if object[field].is_null() || object[field] == 0 {
        object[field] = value.into();
    }
}

fn ports(spec: &mut Value) -> impl Iterator<Item = &mut Value> {
    spec.get_mut("ports").and_then(Value::as_array_mut).into_iter().flatten()
}

fn node_ports(spec: &Value) -> impl Iterator<Item = u64> {
    items(&spec["ports"]).iter().filter_map(|port| port["nodePort"].as_u64())
}

fn set_defaults(spec: &mut Value) {
    set_default(spec, "type", "ClusterIP");
    set_default(spec, "sessionAffinity", "None");
    if spec["sessionAffinity"] == "ClientIP" {
        set_default(&mut spec["sessionAffinityConfig"]["clientIP"], "timeoutSeconds", 10800);
    } else {
        copy(spec, &Value::Null, "sessionAffinityConfig");
    }
    for port in ports(spec) {
        let number = port["port"].clone();
        set_default(port, "protocol", "TCP");
        set_default(port, "targetPort", number);
        if port["nodePort"] == 0 {
            copy(port, &Value::Null, "nodePort");
        }
    }
    if spec["healthCheckNodePort"] == 0 {
        copy(spec, &Value::Null, "healthCheckNodePort");
    }
    if is_external(spec) {
        set_default(spec, "externalTrafficPolicy", "Cluster");
    }
    if has_cluster_ip(spec) {
        set_default(spec, "internalTrafficPolicy", "Cluster");
    }
    if is_balanced(spec) {
        set_default(spec, "allocateLoadBalancerNodePorts", true);
    }
}

/// An update that leaves out what the server allocated keeps it.
fn keep_allocations(spec: &mut Value, old: &Value) {
    let allocated: [(&str, Applies); 3] = [
        ("clusterIP", has_cluster_ip),
        ("clusterIPs", has_cluster_ip),
        ("healthCheckNodePort", has_health_check),
    ];
    for (field, applies) in allocated {
        if applies(old) && applies(spec) && spec.get(field).is_none() {
            copy(spec, old, field);
        }
    }
    if gets_node_ports(old) && gets_node_ports(spec) {
        let named = Vec::from_iter(node_ports(spec).map(Value::from));
        for port in ports(spec).filter(|port| port.get("nodePort").is_none()) {
            let is_its =
                |it: &&Value| it["name"] == port["name"] && !named.contains(&it["nodePort"]);
            let before = items(&old["ports"]).iter().find(is_its);
            copy(port, before.unwrap_or(&Value::Null), "nodePort");
        }
    }
}

/// A change of type drops the fields that no longer apply, unless the update changes them too.
fn drop_type_dependent(spec: &mut Value, old: &Value) {
    let mut dropped = TYPE_DEPENDENT.to_vec();
    dropped.retain(|(field, applies)| applies(old) && !applies(spec) && spec[field] == old[field]);
    for (field, _) in dropped {
        copy(spec, &Value::Null, field);
    }
    let are_old = node_ports(spec).all(|port| node_ports(old).any(|old| old == port));
    if may_have_node_ports(old) && !may_have_node_ports(spec) && are_old {
        ports(spec).for_each(|port| copy(port, &Value::Null, "nodePort"));
    }
}

fn validate(spec: &Value, old: &Value) -> Checked {
    let ports = items(&spec["ports"]);
    let needs_ports = has_cluster_ip(spec) && spec["clusterIP"] != "None";
    let is_valid = |port: &Value| {
        port["port"].as_u64().is_some_and(|number| (1..=65535).contains(&number))
            && matches!(text(&port["protocol"]), "TCP" | "UDP" | "SCTP")
            && port["name"].as_str().map_or(ports.len() == 1, is_subdomain)
            && (port["nodePort"].is_null() || may_have_node_ports(spec))
    };
    check(!needs_ports || !ports.is_empty(), "spec.ports", "is required")?;
    check(ports.iter().all(is_valid), "spec.ports", "has a bad name, number or protocol")?;
    let are_unique = are_distinct(ports, &["name"]) && are_distinct(ports, &["port", "protocol"]);
    check(are_unique, "spec.ports", "must be unique")?;
    for (field, applies) in TYPE_DEPENDENT {
        check(spec[field].is_null() || applies(spec), field, "does not apply to this type")?;
    }
    let immutable: [(&str, Applies); 3] = [
        ("clusterIP", has_cluster_ip),
        ("healthCheckNodePort", has_health_check),
        ("loadBalancerClass", is_balanced),
    ];
    for (field, applies) in immutable {
        let is_kept = !applies(old) || !applies(spec) || spec[field] == old[field];
        check(is_kept, field, "may not change once set")?;
    }
    let is_reachable = !may_have_node_ports(spec) || spec["clusterIP"] != "None";
    check(is_reachable, "spec.clusterIPs", "may not be None for this type")
}

fn family(address: &Value) -> &'static str {
    if text(address).contains(':') { "IPv6" } else { "IPv4" }
}

fn choose_families(spec: &mut Value, old: &Value) -> Checked {
    let policy = old["ipFamilyPolicy"].as_str().unwrap_or("SingleStack");
    set_default(spec, "ipFamilyPolicy", policy);
    let is_single = spec["ipFamilyPolicy"] == "SingleStack";
    for field in ["ipFamilies", "clusterIPs"] {
        let given = spec.get(field).map_or(0, |list| items(list).len());
        if is_single && given == 2 && spec[field] == old[field] {
            spec[field] = json!([old[field][0]]);
        } else {
            check(!is_single || given < 2, field, "needs a dual-stack ipFamilyPolicy")?;
            let drops_one = given == 1 && items(&old[field]).len() == 2;
            check(is_single || !drops_one, field, "needs SingleStack to release a family")?;
        }
    }
    let mut families = spec.get("ipFamilies").map_or(&[][..], items).to_vec();
    if families.is_empty() {
        families.push(family(spec.get("clusterIP").unwrap_or(&Value::Null)).into());
    }
    if !is_single && families.len() == 1 {
        families.push(if families[0] == "IPv4" { "IPv6" } else { "IPv4" }.into());
    }
    let names = Vec::from_iter(families.iter().map(text));
    let is_valid = matches!(names[..], ["IPv4" | "IPv6"] | ["IPv4", "IPv6"] | ["IPv6", "IPv4"]);
    check(is_valid, "spec.ipFamilies", "must name each family at most once")?;
    let keeps_first = !has_cluster_ip(old) || families[0] == old["ipFamilies"][0];
    check(keeps_first, "spec.ipFamilies[0]", "may not change once set")?;
    spec["ipFamilies"] = families.into();
    Ok(())
}

fn allocate_cluster_ips(spec: &mut Value, old: &Value, others: &[&Value]) -> Checked {
    let given = &*spec;
    let mut addresses = items(&given["clusterIPs"]).to_vec();
    if addresses.is_empty() {
        addresses.extend(given.get("clusterIP").cloned());
    }
    if given["clusterIP"] != "None" {
        let is_free =
            |it: &Value| !others.iter().any(|spec| items(&spec["clusterIPs"]).contains(it));
        for (index, wanted) in items(&given["ipFamilies"]).iter().enumerate() {
            while addresses.len() == index {
                let host = fastrand::u16(256..u16::MAX);
                let address = match text(wanted) {
                    "IPv4" => json!(Ipv4Addr::from_bits(0x0a60_0000 + u32::from(host))),
                    _ => json!(format!("fd00:96::{host:x}")),
                };
                addresses.extend(is_free(&address).then_some(address));
            }
            let address = &addresses[index];
            let is_its = items(&old["clusterIPs"]).contains(address) || is_free(address);
            check(is_its && wanted == family(address), "spec.clusterIPs", "cannot be allocated")?;
        }
    }
    spec["clusterIP"] = addresses[0].clone();
    spec["clusterIPs"] = addresses.into();
    Ok(())
}

fn allocate_node_ports(spec: &mut Value, others: &[&Value]) -> Checked {
    let all = |spec| node_ports(spec).chain(Value::as_u64(&spec["healthCheckNodePort"]));
    let mut taken = Vec::from_iter(others.iter().copied().flat_map(all));
    let named = Vec::from_iter(all(spec));
    let are_free = named.iter().all(|port| NODE_PORTS.contains(port) && !taken.contains(port));
    check(are_free, "spec.ports", "provided port is already allocated, or out of range")?;
    taken.extend(named);
    let mut allocate = || loop {
        let port = fastrand::u64(NODE_PORTS);
        if !taken.contains(&port) {
            taken.push(port);
            break Value::from(port);
        }
    };
    if gets_node_ports(spec) {
        for index in 0..items(&spec["ports"]).len() {
            let ports = items(&spec["ports"]);
            if ports[index]["nodePort"].is_null() {
                // One port number has one node port, whatever its protocols.
                let twins = ports.iter().filter(|it| it["port"] == ports[index]["port"]);
                let shared = twins.filter_map(|it| it.get("nodePort")).next().cloned();
                spec["ports"][index]["nodePort"] = shared.unwrap_or_else(&mut allocate);
            }
        }
    }
    if has_health_check(spec) && spec.get("healthCheckNodePort").is_none() {
        spec["healthCheckNodePort"] = allocate();
    }
    Ok(())
}

fn validate_source_ranges(service: &Value) -> Checked {
    let (spec, annotation) = (&service["spec"], &service["metadata"]["annotations"][SOURCE_RANGES]);
    let mut ranges = Vec::from_iter(items(&spec["loadBalancerSourceRanges"]).iter().map(text));
    let is_given = !ranges.is_empty() || annotation.is_string();
    check(!is_given || is_balanced(spec), "spec.loadBalancerSourceRanges", "needs LoadBalancer")?;
    if ranges.is_empty() && !text(annotation).trim().is_empty() {
        ranges.extend(text(annotation).split(','));
    }
    let are_valid = ranges.iter().all(|range| range.trim().parse::<ipnet::IpNet>().is_ok());
    check(are_valid, "spec.loadBalancerSourceRanges", "must be a list of CIDRs")
}

fn admit_status(service: &mut Value) -> Checked {
    let is_balanced = is_balanced(&service["spec"]);
    set_default(&mut service["status"], "loadBalancer", json!({}));
    let ingress = service["status"]["loadBalancer"].get_mut("ingress");
    for entry in ingress.and_then(Value::as_array_mut).into_iter().flatten() {
        let [ip, hostname] = ["ip", "hostname"].map(|field| entry.get(field).map(text));
        let is_address = |text: &str| text.parse::<IpAddr>().is_ok();
        let is_valid = ip.map_or(entry.get("ipMode").is_none(), is_address)
            && hostname.is_none_or(|name| is_subdomain(name) && !is_address(name));
        check(is_balanced, "status.loadBalancer.ingress", "may only be used with LoadBalancer")?;
        check(is_valid, "status.loadBalancer.ingress", "must be an IP address or a DNS name")?;
        if ip.is_some() {
            set_default(entry, "ipMode", "VIP");
        }
    }
    Ok(())
}
