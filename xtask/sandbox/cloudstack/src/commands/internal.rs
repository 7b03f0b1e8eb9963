//! Internal load balancers. The server keeps them as rules, and lists them apart.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::rules::{STATISTICS_PORT, existing};
use crate::call::Call;
use crate::fault::{Fault, Response};
use crate::{Cloud, Rule};

/// The end of the tier that no VM gets an address from.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 1, 250, 1);

impl Cloud {
    pub(crate) fn has_scheme(&self, network: &str, scheme: &str) -> bool {
        self.networks.get(network).is_some_and(|network| network.schemes.contains(scheme))
    }
}

fn render(cloud: &Cloud, id: &str, rule: &Rule) -> Value {
    let member = |id: &String| json!({"id": id, "name": format!("i-2-{}-VM", &id[32..])});
    json!({
        "id": id, "name": rule.name, "description": rule.description, "algorithm": rule.algorithm,
        "networkid": rule.network, "sourceipaddress": rule.internal_ip,
        "loadbalancerrule": [{"sourceport": rule.public_port, "instanceport": rule.private_port, "state": cloud.state_of(id, if rule.members.is_empty() { "Add" } else { "Active" })}],
        "loadbalancerinstance": Vec::from_iter(rule.members.iter().map(member)),
    })
}

pub fn list(cloud: &mut Cloud, call: &Call) -> Response {
    let keyword = call.get("keyword").unwrap_or_default();
    let found = cloud.rules.iter().filter(|(id, rule)| {
        rule.internal_ip.is_some() && call.selects("id", id) && rule.name.contains(keyword)
    });
    call.scoped_page(cloud, "loadbalancer", found, |(id, rule)| render(cloud, id, rule))
}

pub fn create(cloud: &mut Cloud, call: &Call) -> Response {
    let network = call.required("networkid")?;
    Fault::when(
        call.required("scheme")? != "Internal"
            || call.required("sourceipaddressnetworkid")? != network,
        "Only scheme of type Internal is supported",
    )?;
    Fault::when(
        !cloud.has_scheme(network, "Internal"),
        "Scheme Internal is not supported by the network offering",
    )?;
    let ports_on = |ip: &str| {
        Vec::from_iter(
            cloud
                .rules
                .values()
                .filter(|it| it.internal_ip.as_deref() == Some(ip))
                .map(|it| it.public_port),
        )
    };
    let mut pool =
        (0..1024).map(|offset| Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + offset).to_string());
    let ip = call
        .get("sourceipaddress")
        .map(str::to_owned)
        .or_else(|| pool.find(|ip| ports_on(ip).is_empty()));
    let (ip, port) = (
        ip.ok_or_else(|| Fault::new(533, "Unable to acquire Guest IP address"))?,
        call.port("sourceport")?,
    );
    Fault::when(!ip.starts_with("10.1."), "The requested IP is not in the network's CIDR subnet.")?;
    if cloud.vms.values().flat_map(|vm| &vm.nics).any(|(_, taken)| *taken == ip) {
        return Err(Fault::new(533, "Unable to acquire IP address for network"));
    }
    if ports_on(&ip).contains(&port) {
        return Err(Fault::new(
            537,
            format!("The range specified, {port}-{port}, conflicts with a rule"),
        ));
    }
    Fault::when(port == STATISTICS_PORT, "LB service provider cannot support this rule")?;
    let rule = Rule {
        name: call.required("name")?.into(),
        description: call.get("description").map(str::to_owned),
        network: network.into(),
        algorithm: call.required("algorithm")?.into(),
        public_port: port,
        private_port: call.port("instanceport")?,
        internal_ip: Some(ip),
        ..Rule::default()
    };
    let id = cloud.new_id();
    cloud.rules.insert(id.clone(), rule);
    cloud.start_job(call, Some(id.clone()), move |cloud| {
        let rule = existing(cloud, &id)?.clone();
        Ok(json!({"loadbalancer": render(cloud, &id, &rule)}))
    })
}
