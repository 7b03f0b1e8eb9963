//! The API server's rules on which fields a Service needs, and which go together. Pure.

use std::collections::BTreeSet;

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::object::SOURCE_RANGES;

/// A fault for each rule that the Service breaks.
pub(super) fn broken(service: &Value) -> Vec<String> {
    let spec = &service["spec"];
    let is_set = |value: &Value| ![Value::Null, json!(""), json!(0), json!([])].contains(value);
    let has = |field: &str| is_set(&spec[field]);
    let (is_balancer, is_inner) =
        (spec["type"] == "LoadBalancer", !has("type") || spec["type"] == "ClusterIP");
    let (is_other, is_local) =
        (is_inner || spec["type"] == "NodePort", spec["externalTrafficPolicy"] == "Local");
    let (is_headless, ports) =
        (spec["clusterIP"] == "None", spec["ports"].as_array().map_or(&[][..], Vec::as_slice));
    let annotations = service["metadata"]["annotations"].as_object().into_iter().flatten();
    let size: usize =
        annotations.map(|(key, it)| key.len() + it.as_str().map_or(0, str::len)).sum();
    let rules = [
        (!is_set(&service["metadata"]["name"]), "metadata.name is missing"),
        ((is_balancer || is_other) && !is_headless && !has("ports"), "spec.ports has no port"),
        (is_headless && !is_inner, "spec.clusterIP is None, which only type: ClusterIP can have"),
        (
            has("clusterIPs") && spec["clusterIPs"][0] != spec["clusterIP"],
            "spec.clusterIPs must begin with spec.clusterIP",
        ),
        (spec["type"] == "ExternalName" && !has("externalName"), "spec.externalName is missing"),
        (
            is_inner && ports.iter().any(|port| is_set(&port["nodePort"])),
            "spec.ports has a nodePort, which needs type: LoadBalancer or NodePort",
        ),
        (
            has("ipFamilies") && spec["ipFamilies"][0] == spec["ipFamilies"][1],
            "spec.ipFamilies has one family twice",
        ),
        (size > 256 << 10, "metadata.annotations are over the limit of 256 KiB"),
        (
            is_other && has("loadBalancerSourceRanges"),
            "spec.loadBalancerSourceRanges needs type: LoadBalancer",
        ),
        (is_other && has("loadBalancerClass"), "spec.loadBalancerClass needs type: LoadBalancer"),
        (
            is_other && has("allocateLoadBalancerNodePorts"),
            "spec.allocateLoadBalancerNodePorts needs type: LoadBalancer",
        ),
        (
            is_inner && has("externalTrafficPolicy") && !has("externalIPs"),
            "spec.externalTrafficPolicy needs type: LoadBalancer or NodePort",
        ),
        (
            has("healthCheckNodePort") && !(is_balancer && is_local),
            "spec.healthCheckNodePort needs type: LoadBalancer and externalTrafficPolicy: Local",
        ),
        (
            spec["ipFamilies"].get(1).is_some()
                && (!has("ipFamilyPolicy") || spec["ipFamilyPolicy"] == "SingleStack"),
            "spec.ipFamilies has two, which needs ipFamilyPolicy: PreferDualStack or RequireDualStack",
        ),
    ];
    let broken = rules.into_iter().filter(|(is_broken, _)| *is_broken).map(|(_, it)| it.to_owned());
    broken.chain(of_ports(ports)).collect()
}

/// The same for the rules that only some supported versions of Kubernetes have.
pub(super) fn broken_on_some_servers(service: &Value) -> Vec<String> {
    let name = service["metadata"]["name"].as_str().unwrap_or_default();
    let digit = "metadata.name begins with a digit, which API servers such as 1.34 refuse";
    let field = service["spec"]["loadBalancerSourceRanges"].as_array().into_iter().flatten();
    let annotation = &service["metadata"]["annotations"][SOURCE_RANGES.name()];
    let ranges = field.chain([annotation]).filter_map(Value::as_str).flat_map(|it| it.split(','));
    let ranges = ranges.filter_map(|it| it.trim().parse::<IpNet>().ok());
    let host_bits = ranges.filter(|it| *it != it.trunc()).map(|it| {
        format!(
            "the source range {it} has host bits, which API servers such as 1.37 refuse; write {} or {}",
            it.trunc(),
            IpNet::from(it.addr())
        )
    });
    name.starts_with(char::is_numeric)
        .then(|| digit.to_owned())
        .into_iter()
        .chain(host_bits)
        .collect()
}

fn of_ports(ports: &[Value]) -> Vec<String> {
    let (mut faults, mut names, mut numbers) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for (index, port) in ports.iter().enumerate() {
        let mut report = |fault: &str| faults.push(format!("spec.ports[{index}].{fault}"));
        match port["name"].as_str().unwrap_or_default() {
            "" if ports.len() > 1 => report("name is missing; name each of several ports"),
            name if !names.insert(name) => report("name is that of an earlier port"),
            _ => {}
        }
        if port["port"].is_null() {
            report("port is missing");
        }
        let protocol = port["protocol"].as_str().filter(|it| !it.is_empty()).unwrap_or("TCP");
        for field in ["port", "nodePort"] {
            let number = port[field].as_u64().filter(|&number| number != 0);
            if number.is_some_and(|number| !numbers.insert((field, number, protocol))) {
                report(&format!("{field} is that of an earlier port with the same protocol"));
            }
        }
    }
    faults
}
