//! The metadata service's tree of values, and how a path is looked up in it.

use serde_json::{Value, json};

use crate::cattle::model::{Host, Project};

const ENVIRONMENT_UUID: &str = "simulated-environment";
const VERSIONS: [&str; 4] = ["2015-07-25", "2015-12-19", "2016-07-29", "latest"];

#[derive(Default)]
pub struct Metadata {
    /// Changes with every reload.
    pub revision: u64,
    /// Hosts of a linked environment, which Cattle's API does not show.
    pub linked_hosts: Vec<Host>,
}

impl Metadata {
    /// The value at `path`, or the message of the 404.
    pub fn lookup(&self, project: &Project, path: &str) -> Result<Value, &'static str> {
        let segments: Vec<&str> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        let Some((version, path)) = segments.split_first() else {
            return Ok(VERSIONS.iter().map(|version| (*version, format!("/{version}"))).collect());
        };
        if !VERSIONS.contains(version) {
            return Err("Invalid version");
        }
        let tree = match path.first() {
            Some(key) => self.branch(project, key).map(|branch| json!({*key: branch})),
            None => ["hosts", "name", "self", "uuid", "version"]
                .into_iter()
                .map(|key| Some((key, self.branch(project, key)?)))
                .collect(),
        };
        tree.and_then(|tree| path.iter().try_fold(tree, |value, key| child(value, key)))
            .ok_or("Not found")
    }

    fn branch(&self, project: &Project, key: &str) -> Option<Value> {
        let shown = project
            .hosts
            .values()
            .filter(|host| host.agent_ip.is_some() && !host.is_leaving_or_removed());
        Some(match key {
            "version" => json!(format!("{}-reload", self.revision)),
            "name" => json!("Default"),
            "uuid" => json!(ENVIRONMENT_UUID),
            // Every caller seems to run on the oldest host.
            "self" => shown.take(1).map(|host| ("host", render(host, ENVIRONMENT_UUID))).collect(),
            "hosts" => {
                let linked =
                    self.linked_hosts.iter().map(|host| render(host, "linked-environment"));
                let mut hosts: Vec<Value> =
                    shown.map(|host| render(host, ENVIRONMENT_UUID)).chain(linked).collect();
                // The order is not fixed, so nobody may compare responses as text.
                let shift = self.revision as usize % hosts.len().max(1);
                hosts.rotate_left(shift);
                if hosts.is_empty() { Value::Null } else { Value::Array(hosts) }
            }
            _ => return None,
        })
    }
}

fn render(host: &Host, environment: &str) -> Value {
    json!({
        "uuid": host.uuid, "name": host.name.as_ref().unwrap_or(&host.hostname), "hostname": host.hostname,
        "agent_ip": host.agent_ip, "state": host.state, "agent_state": host.agent_state, "labels": host.labels,
        "environment_uuid": environment,
    })
}

/// In an array a number is an index, and anything else a name or uuid. A miss is retried in lower case.
fn child(value: Value, key: &str) -> Option<Value> {
    let find = |key: &str| match (&value, key.parse::<usize>()) {
        (Value::Array(items), Ok(index)) => items.get(index),
        (Value::Array(items), Err(_)) => {
            items.iter().find(|item| item["name"] == key || item["uuid"] == key)
        }
        _ => value.get(key),
    };
    find(key).or_else(|| find(&key.to_lowercase())).cloned()
}

/// What a caller gets who does not ask for JSON.
pub fn as_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .map(|(index, item)| format!("{index}={}\n", as_text(&item["name"])))
            .collect(),
        Value::Object(fields) => fields
            .iter()
            .map(|(key, value)| {
                format!("{key}{}\n", if value.is_object() || value.is_array() { "/" } else { "" })
            })
            .collect(),
        scalar => scalar.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_a_host_by_index_name_or_uuid_but_not_by_hostname() {
        let mut project = Project::default();
        assert_eq!(Metadata::default().lookup(&project, "/latest/hosts"), Ok(Value::Null));
        let host = Host { name: Some("db".to_owned()), ..Host::new("web", "192.0.2.11") };
        let uuid = host.uuid.clone();
        project.add_host(host);
        project.add_host(Host { agent_ip: None, ..Host::new("no-address", "") });

        let text =
            |path: &str| Metadata::default().lookup(&project, path).map(|value| as_text(&value));
        for key in ["hosts/0", "hosts/DB", &format!("hosts/{uuid}"), "self/host"] {
            assert_eq!(
                text(&format!("/2016-07-29/{key}/agent_ip")).unwrap(),
                "192.0.2.11",
                "{key}"
            );
        }
        assert_eq!(text("/latest/hosts").unwrap(), "0=db\n");
        assert_eq!(text("/latest/hosts/web"), Err("Not found"));
        assert_eq!(text("/2017-01-01/hosts"), Err("Invalid version"));
    }
}
