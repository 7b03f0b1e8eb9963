//! What a real server's stack holds, in the terms of the shared scenarios.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use sandbox::Balancer;
use sandbox::objects::{items, text};
use serde_json::Value;

use crate::client::Client;
use crate::custom_config::CustomConfig;
use crate::simulator::owner_of;

pub struct Stack {
    hosts: Vec<Value>,
    pub services: Vec<Value>,
}

impl Stack {
    /// A service that is being removed counts as gone, since nothing can stop that.
    pub async fn read(client: &Client, name: &str) -> Result<Self> {
        let mut services = Vec::new();
        for stack in client.list("stacks", &format!("name={name}")).await? {
            let filters = format!("stackId={}&state_ne=removing", text(&stack["id"]));
            services.extend(client.list("services", &filters).await?);
        }
        Ok(Self { hosts: client.list("hosts", "").await?, services })
    }

    pub fn balancers(&self, services: &[Value]) -> Vec<Balancer> {
        let describe = |balancer: &Value| {
            let (name, endpoints) = (text(&balancer["name"]), items(&balancer["publicEndpoints"]));
            let host = endpoints.first().and_then(|it| self.host("id", &it["hostId"]));
            let ports = BTreeSet::from_iter(endpoints.iter().filter_map(|it| port(&it["port"])));
            Balancer {
                name: name.to_owned(),
                owner: owner_of(name, services),
                address: host.map(|host| text(&host["agentIpAddress"]).to_owned()),
                members: Some(self.members(balancer, &ports)),
                sources: CustomConfig::of(balancer.get("lbConfig")).sources_of(&ports),
                ports: Some(ports),
            }
        };
        self.of_type("loadBalancerService").map(describe).collect()
    }

    /// The external services that no balancer uses.
    pub fn leftovers(&self) -> Vec<String> {
        let used = Vec::from_iter(self.services.iter().flat_map(|service| {
            let links =
                service["linkedServices"].as_object().into_iter().flat_map(|it| it.values());
            links.chain(rules(service).iter().map(|rule| &rule["serviceId"]))
        }));
        let unused = self.of_type("externalService").filter(|it| !used.contains(&&it["id"]));
        unused.map(|it| text(&it["name"]).to_owned()).collect()
    }

    /// The destinations that every port forwards to.
    fn members(&self, balancer: &Value, published: &BTreeSet<u16>) -> BTreeSet<String> {
        let mut by_port = BTreeMap::from_iter(published.iter().map(|it| (Some(*it), [].into())));
        for rule in rules(balancer) {
            let members: &mut BTreeSet<_> = by_port.entry(port(&rule["sourcePort"])).or_default();
            members.extend(self.destination(&rule["serviceId"]));
        }
        by_port.into_values().reduce(|common, more| &common & &more).unwrap_or_default()
    }

    /// A machine's name, or else a bare address.
    fn destination(&self, id: &Value) -> Option<String> {
        let external =
            self.services.iter().find(|it| it["id"] == *id && it["state"] == "active")?;
        let address = &external["externalIpAddresses"][0];
        let host = self.host("agentIpAddress", address);
        Some(text(host.map_or(address, |host| &host["hostname"])).to_owned())
    }

    fn host(&self, field: &str, value: &Value) -> Option<&Value> {
        self.hosts.iter().find(|host| host[field] == *value)
    }

    fn of_type(&self, schema: &str) -> impl Iterator<Item = &Value> {
        self.services.iter().filter(move |service| service["type"] == schema)
    }
}

pub fn rules(balancer: &Value) -> &[Value] {
    items(&balancer["lbConfig"]["portRules"])
}

fn port(number: &Value) -> Option<u16> {
    number.as_u64()?.try_into().ok()
}
