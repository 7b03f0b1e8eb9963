//! Creating, updating, acting on and deleting resources. A refused request changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::lifecycle::{actions, updating_state};
use super::model::{Kind, Process, Project, Rule, SERVICE, STACK, Service, Stack};
use super::validation::{self, HEALTH_CHECK_PORT, Refusal, SentRule};

pub type Fields = Map<String, Value>;

/// The fields that a client may set besides `name`. Others are dropped without a word.
fn writable(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::Balancer => &["description", "metadata", "scale", "launchConfig", "lbConfig"],
        Kind::External => &["description", "metadata", "externalIpAddresses", "hostname"],
    }
}

impl Project {
    pub fn create_stack(&mut self, sent: &Fields) -> Result<u64, Refusal> {
        let name = validation::stack_name(sent.get("name"))?;
        if self
            .stacks
            .values()
            .any(|stack| stack.state != "removed" && stack.name.eq_ignore_ascii_case(name))
        {
            return Err(Refusal::invalid("NotUnique", "name"));
        }
        let external_id = sent.get("externalId").and_then(Value::as_str).map(str::to_owned);
        let id = self.next_id();
        self.stacks.insert(id, Stack { name: name.to_owned(), external_id, state: "activating" });
        self.start(Process::ActivateStack(id));
        Ok(id)
    }

    pub fn create_service(&mut self, kind: Kind, mut sent: Fields) -> Result<u64, Refusal> {
        let name = validation::service_name(sent.get("name"))?.to_owned();
        let stack = self.usable_stack(sent.get("stackId"))?;
        let given = |field: &str| sent.get(field).is_some_and(|value| !value.is_null());
        let missing = ["launchConfig", "lbConfig"].into_iter().find(|field| !given(field));
        match (kind, missing) {
            (Kind::Balancer, Some(field)) => {
                return Err(Refusal::invalid("MissingRequired", field));
            }
            (Kind::External, _) if given("externalIpAddresses") && given("hostname") => {
                return Err(Refusal::invalid("InvalidOption", "externalIpAddresses"));
            }
            _ => {}
        }
        let starts_on_create = sent.get("startOnCreate") == Some(&Value::Bool(true));
        let key = (stack, name.to_lowercase());
        if self.service_names.contains_key(&key) {
            return Err(Refusal::invalid("NotUnique", "name"));
        }
        let rules = self.admit(kind, &mut sent)?.unwrap_or_default();
        if let Some(Value::Object(launch)) = sent.get_mut("launchConfig") {
            launch.insert(
                "healthCheck".to_owned(),
                json!({"port": HEALTH_CHECK_PORT, "interval": 2000}),
            );
            if let Value::Object(labels) = launch.entry("labels").or_insert(json!({})) {
                labels.insert("io.rancher.container.create_agent".to_owned(), json!("true"));
                labels.insert(
                    "io.rancher.container.agent.role".to_owned(),
                    json!("environmentAdmin"),
                );
            }
            sent.entry("scale").or_insert(json!(1));
        }
        let id = self.next_id();
        self.service_names.insert(key, id);
        let service = Service {
            is_unhealthy: false,
            kind,
            name,
            stack,
            state: "requested",
            message: None,
            starts_on_create,
            fields: sent,
            rules,
            links: BTreeSet::new(),
            fading_links: BTreeSet::new(),
            formerly_ruled: BTreeSet::new(),
            placed_on: Vec::new(),
            started_at: BTreeMap::new(),
            published: Vec::new(),
            epoch: 0,
        };
        self.services.insert(id, service);
        self.begin(id, "registering");
        Ok(id)
    }

    fn usable_stack(&self, sent: Option<&Value>) -> Result<u64, Refusal> {
        let sent =
            sent.and_then(Value::as_str).ok_or(Refusal::invalid("InvalidState", "stackId"))?;
        match STACK.parse(sent).and_then(|id| Some((id, self.stacks.get(&id)?.state))) {
            None => Err(Refusal::invalid("InvalidReference", "stackId")),
            Some((_, "error" | "removing" | "removed")) => {
                Err(Refusal::invalid("InvalidState", "stackId"))
            }
            Some((id, _)) => Ok(id),
        }
    }

    /// Checks `sent` and cuts it down to what is stored as it is. Returns the rules, if it has an `lbConfig`.
    fn admit(&self, kind: Kind, sent: &mut Fields) -> Result<Option<Vec<Rule>>, Refusal> {
        sent.retain(|field, _| writable(kind).contains(&field.as_str()));
        sent.get("launchConfig").map(validation::launch_config).transpose()?;
        let Some(config) = sent.get_mut("lbConfig").and_then(Value::as_object_mut) else {
            return Ok(None);
        };
        let rules =
            Option::<Vec<SentRule>>::deserialize(config.remove("portRules").unwrap_or_default())
                .map_err(|_| Refusal::invalid("InvalidFormat", "portRules"))?;
        rules
            .into_iter()
            .flatten()
            .map(|rule| self.check_rule(rule))
            .collect::<Result<_, _>>()
            .map(Some)
    }

    /// Replaces each top-level field that was sent, whole.
    pub fn update_service(&mut self, id: u64, mut sent: Fields) -> Result<(), Refusal> {
        let Service { kind, stack, name, .. } = self.services.get(&id).ok_or(Refusal::NOT_FOUND)?;
        // Only a removed service can have lost its name to another.
        if self.service_names.get(&(*stack, name.to_lowercase())).is_some_and(|it| *it != id) {
            return Err(Refusal::invalid("NotUnique", "name"));
        }
        let rules = self.admit(*kind, &mut sent)?;
        let service = self.services.get_mut(&id).ok_or(Refusal::NOT_FOUND)?;
        let changed = |field: &str| {
            sent.get(field).is_some_and(|value| service.fields.get(field) != Some(value))
        };
        // Cattle compares a nested object with its own typed form, which no request equals.
        let needs_process = ["lbConfig", "launchConfig"].iter().any(|it| sent.contains_key(*it))
            || ["externalIpAddresses", "scale", "metadata"].into_iter().any(changed);
        let process = needs_process
            .then(|| updating_state(service.state).ok_or(Refusal::new(409, "Conflict")));
        let process = process.transpose()?;
        service.fields.extend(sent);
        if let Some(rules) = rules {
            let replaced = std::mem::replace(&mut service.rules, rules);
            service.formerly_ruled.extend(replaced.iter().map(|rule| rule.service));
        }
        if let Some(state) = process {
            self.begin(id, state);
        }
        Ok(())
    }

    /// Runs an action and returns the status of its response.
    pub fn act(&mut self, id: u64, action: &str, sent: &Fields) -> Result<u16, Refusal> {
        let offered = actions(self.services.get(&id).ok_or(Refusal::NOT_FOUND)?).contains(&action);
        match (action, offered) {
            ("setservicelinks", true) => return self.set_links(id, sent).map(|()| 200),
            ("activate", true) => self.begin(id, "activating"),
            ("deactivate", true) => self.begin(id, "deactivating"),
            ("finishupgrade", true) => self.begin(id, "finishing-upgrade"),
            ("activate" | "deactivate" | "finishupgrade", false) => {
                return Err(Refusal::invalid("ActionNotAvailable", "action"));
            }
            _ => return Err(Refusal::invalid("InvalidAction", "action")),
        }
        Ok(202)
    }

    fn set_links(&mut self, id: u64, sent: &Fields) -> Result<(), Refusal> {
        let mut links = BTreeSet::new();
        for link in sent.get("serviceLinks").and_then(Value::as_array).into_iter().flatten() {
            let target = link["serviceId"].as_str().and_then(|id| SERVICE.parse(id));
            let target = target.filter(|id| self.services.get(id).is_some_and(Service::is_live));
            if !links.insert(target.ok_or(Refusal::invalid("InvalidReference", "serviceId"))?) {
                return Err(Refusal::invalid("NotUnique", "serviceId"));
            }
        }
        let service = self.services.get_mut(&id).ok_or(Refusal::NOT_FOUND)?;
        service.fading_links = service.all_links().filter(|link| !links.contains(link)).collect();
        service.links = links;
        self.start(Process::DropLinks(id));
        Ok(())
    }

    pub fn delete_service(&mut self, id: u64) -> Result<(), Refusal> {
        if !self.services.get(&id).ok_or(Refusal::NOT_FOUND)?.is_live() {
            return Err(Refusal::METHOD_NOT_ALLOWED);
        }
        self.begin(id, "removing");
        Ok(())
    }
}
