//! Checks requests and responses against CloudStack 4.18's own description of its API, when
//! `CCM_SPECS_DIR` holds it as `cloudstack/listApis.json`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use sandbox::objects::{items, text};
use serde_json::Value;

/// Every command that runs as a job takes these, so they are part of no description.
const ENVELOPE: [&str; 7] =
    ["command", "apikey", "response", "signature", "signatureversion", "expires", "customjobid"];

/// The description is an excerpt, which leaves out the commands with these words.
const UNDESCRIBED: [&str; 6] =
    ["VPCs", "PortForwarding", "StaticRoute", "Stickiness", "Cert", "listLoadBalancers"];

/// Added in 4.22.
const NEWER_PARAMETER: (&str, &str) = ("updateLoadBalancerRule", "cidrlist");

pub(crate) struct Spec(Value);

impl Spec {
    pub fn from_environment() -> Result<Option<Self>> {
        let Some(dir) = sandbox::env_var("CCM_SPECS_DIR") else { return Ok(None) };
        let path = Path::new(&dir).join("cloudstack/listApis.json");
        let bytes = std::fs::read(&path).with_context(|| format!("reading {}", path.display()))?;
        Ok(Some(Self(serde_json::from_slice(&bytes)?)))
    }

    pub fn check(
        &self,
        command: &str,
        parameters: &[(String, String)],
        response: &Value,
    ) -> Result<()> {
        let is_internal = ["createLoadBalancer", "deleteLoadBalancer"].contains(&command);
        if is_internal || UNDESCRIBED.iter().any(|word| command.contains(word)) {
            return Ok(());
        }
        let api = items(&self.0["api"])
            .iter()
            .find(|api| api["name"] == command)
            .context("unknown command")?;
        let sent = || {
            parameters
                .iter()
                .filter_map(|(name, value)| Some((name.split('[').next()?.to_lowercase(), value)))
        };
        for (name, value) in sent().filter(|(name, _)| {
            !ENVELOPE.contains(&name.as_str()) && (command, name.as_str()) != NEWER_PARAMETER
        }) {
            let described =
                find(&api["params"], &name).with_context(|| format!("unknown parameter {name}"))?;
            let fits = described["type"] != "string"
                || described["length"].as_u64() >= Some(value.len() as u64);
            ensure!(fits, "parameter {name} is too long");
        }
        for required in
            items(&api["params"]).iter().filter(|parameter| parameter["required"] == true)
        {
            ensure!(
                sent().any(|(name, _)| name == text(&required["name"])),
                "missing parameter {}",
                required["name"]
            );
        }

        // The description gives a rule's members in a shape that no server sends.
        let listed = command != "listLoadBalancerRuleInstances";
        let entities = fields(response)
            .flat_map(|(_, wrapped)| fields(wrapped))
            .flat_map(|(_, list)| items(list));
        for (name, _) in entities.take(3).filter(|_| listed).flat_map(fields) {
            ensure!(find(&api["response"], name).is_some(), "unknown field {name} in the response");
        }
        Ok(())
    }
}

fn find<'a>(descriptions: &'a Value, name: &str) -> Option<&'a Value> {
    items(descriptions).iter().find(|description| description["name"] == name)
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}
