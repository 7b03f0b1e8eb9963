//! Resources as the API shows them.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::lifecycle::actions;
use super::model::{HOST, Host, Kind, PROJECT_ID, Project, SERVICE, STACK, Service, Stack};

const REMOVED_AT: &str = "2020-06-30T00:00:00Z";

/// The schema ids that have a collection, with its path.
const COLLECTIONS: [(&str, &str); 7] = [
    ("externalService", "externalservices"),
    ("host", "hosts"),
    ("ipAddress", "ipaddresses"),
    ("loadBalancerService", "loadbalancerservices"),
    ("service", "services"),
    ("setting", "settings"),
    ("stack", "stacks"),
];

/// Renders the resources of a project, with links under `base`.
pub struct View<'a> {
    pub project: &'a Project,
    pub base: &'a str,
    /// Whether the caller's role has methods and actions that write.
    pub may_write: bool,
}

/// A balancer's bulk is typed, because a tree of values for thousands of rules would be what a benchmark measures.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct BalancerBody<'a> {
    #[serde(flatten)]
    rest: Value,
    lb_config: ConfigBody<'a>,
    linked_services: Option<BTreeMap<&'a str, String>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ConfigBody<'a> {
    #[serde(flatten)]
    rest: Value,
    port_rules: Vec<RuleBody<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase", tag = "type", rename = "portRule")]
struct RuleBody<'a> {
    source_port: u16,
    target_port: u16,
    protocol: &'a str,
    service_id: String,
    backend_name: Option<&'a str>,
}

impl View<'_> {
    pub fn schemas(&self) -> Vec<String> {
        let schema = |(id, path): &(&str, &str)| {
            let (of_collection, of_resource): (&[_], &[_]) =
                if self.may_write && !matches!(*id, "ipAddress" | "setting") {
                    (&["GET", "POST"], &["GET", "PUT", "DELETE"])
                } else {
                    (&["GET"], &["GET"])
                };
            let body = json!({
                "id": id, "type": "schema", "links": {"collection": format!("{}/{path}", self.base)},
                "collectionMethods": of_collection, "resourceMethods": of_resource,
            });
            body.to_string()
        };
        COLLECTIONS.iter().map(schema).collect()
    }

    pub fn host(&self, id: u64, host: &Host) -> String {
        let url = format!("{}/hosts/{}", self.base, HOST.format(id));
        let balancers = self.project.services.iter().filter(|(_, it)| it.placed_on.contains(&id));
        let endpoints: Vec<Value> = balancers
            .flat_map(|(row, it)| endpoints(id, &host.agent_ip, Some(*row), &it.published))
            .chain(endpoints(id, &host.agent_ip, None, &host.ports))
            .collect();
        let body = json!({
            "publicEndpoints": (!endpoints.is_empty()).then_some(endpoints),
            "id": HOST.format(id), "type": "host", "accountId": PROJECT_ID, "uuid": host.uuid, "name": host.name,
            "hostname": host.hostname, "state": if host.state == "active" { &host.agent_state } else { &host.state },
            "agentState": host.agent_state, "agentIpAddress": host.agent_ip,
            "labels": (!host.labels.is_empty()).then_some(&host.labels),
            "removed": host.is_removed().then_some(REMOVED_AT), "transitioning": "no", "transitioningMessage": null,
            "actions": {}, "links": {"ipAddresses": format!("{url}/ipaddresses"), "self": url},
        });
        body.to_string()
    }

    pub fn addresses(host: &Host) -> Vec<String> {
        let row = |(index, (address, state)): (usize, &(String, String))| {
            let removed = (state == "removed").then_some(REMOVED_AT);
            let id = format!("1ia{index}");
            json!({"id": id, "type": "ipAddress", "address": address, "state": state, "removed": removed}).to_string()
        };
        host.addresses.iter().enumerate().map(row).collect()
    }

    pub fn setting(name: &str, value: &str) -> String {
        json!({"id": name, "type": "activeSetting", "name": name, "value": value, "activeValue": value}).to_string()
    }

    pub fn stack(&self, id: u64, stack: &Stack) -> String {
        let url = format!("{}/stacks/{}", self.base, STACK.format(id));
        let mut body = common(STACK.format(id), "stack", &stack.name, stack.state, None);
        body["externalId"] = json!(stack.external_id);
        body["links"] = json!({"services": format!("{url}/services"), "self": url});
        body.to_string()
    }

    pub fn service(&self, id: u64, service: &Service) -> String {
        let url = format!("{}/{}/{}", self.base, service.kind.collection(), SERVICE.format(id));
        let message = service.message.as_deref();
        let mut body = common(
            SERVICE.format(id),
            service.kind.schema(),
            &service.name,
            service.state,
            message,
        );
        body["stackId"] = json!(STACK.format(service.stack));
        body["actions"] = actions(service)
            .into_iter()
            .filter(|_| self.may_write)
            .map(|action| (action, format!("{url}/?action={action}")))
            .collect();
        body["links"] = json!({
            "consumedservices": format!("{url}/consumedservices"),
            "consumedbyservices": format!("{url}/consumedbyservices"),
            "self": url,
        });
        for (field, value) in service.fields.iter().filter(|(field, _)| *field != "lbConfig") {
            body[field] = value.clone();
        }
        match service.kind {
            Kind::External => body.to_string(),
            Kind::Balancer => self.balancer(id, service, body),
        }
    }

    fn balancer(&self, id: u64, service: &Service, mut rest: Value) -> String {
        let is_stopped = service.state == "inactive";
        let hosts =
            service.started_at.iter().filter(|it| is_stopped || service.placed_on.contains(it.0));
        let endpoints =
            hosts.flat_map(|(row, address)| endpoints(*row, address, Some(id), &service.published));
        let is_unhealthy = service.is_unhealthy || service.placed_on.is_empty();
        rest["healthState"] = json!(if is_unhealthy { "unhealthy" } else { "healthy" });
        rest["publicEndpoints"] =
            json!(Some(endpoints.collect::<Vec<_>>()).filter(|list| !list.is_empty()));
        let link =
            |row| Some((self.project.services.get(&row)?.name.as_str(), SERVICE.format(row)));
        let links: BTreeMap<_, _> = service.all_links().filter_map(link).collect();
        let rules = service.rules.iter().map(|rule| RuleBody {
            source_port: rule.source_port,
            target_port: rule.target_port,
            protocol: rule.protocol,
            service_id: SERVICE.format(rule.service),
            backend_name: rule.backend_name.as_deref(),
        });
        let config = service.fields.get("lbConfig").filter(|config| config.is_object());
        let body = BalancerBody {
            rest,
            lb_config: ConfigBody {
                rest: config.cloned().unwrap_or(json!({})),
                port_rules: rules.collect(),
            },
            linked_services: Some(links).filter(|links| !links.is_empty()),
        };
        serde_json::to_string(&body).expect("both flattened values are objects")
    }
}

/// The entries of `publicEndpoints` for one container, which may be no service's.
fn endpoints(
    row: u64,
    address: &Option<String>,
    service: Option<u64>,
    ports: &[u16],
) -> impl Iterator<Item = Value> {
    ports.iter().map(move |port| {
        json!({
            "type": "publicEndpoint", "ipAddress": address, "port": port, "hostId": HOST.format(row),
            "instanceId": format!("1i{}{row}", service.unwrap_or(0)), "serviceId": service.map(|id| SERVICE.format(id)),
        })
    })
}

fn common(id: String, schema: &str, name: &str, state: &str, message: Option<&str>) -> Value {
    let moving = !matches!(state, "active" | "inactive" | "upgraded" | "removed" | "error");
    json!({
        "id": id, "type": schema, "accountId": PROJECT_ID, "name": name, "state": state,
        "removed": (state == "removed").then_some(REMOVED_AT),
        "transitioning": if moving { "yes" } else { "no" },
        "transitioningMessage": moving.then(|| message.unwrap_or("In Progress")),
    })
}
