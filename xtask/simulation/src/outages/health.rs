//! Runs the health rule for Argo CD in Lua 5.1, which is the version that Argo CD embeds.

use anyhow::{Result, anyhow, ensure};
use sandbox::objects::{self, condition, merged, text};
use sandbox::yaml_documents;
use serde_json::{Value, json};

const PATCH: &str = include_str!("../../../../deploy/argo-cd-health.yaml");

/// The rule must give this status, and the condition's message.
pub fn expect(service: &Value, expected: &str) -> Result<()> {
    let patch = yaml_documents(PATCH)?;
    let rule = text(&patch[0]["data"]["resource.customizations.health.Service"]);
    let program = format!(
        "local function rule()\n{rule}\nend
         local health = setfenv(rule, {{ obj = {}, ipairs = ipairs }})()
         return health.status .. ': ' .. (health.message or '')",
        literal(service)
    );
    let said: String = mlua::Lua::new().load(program).eval().map_err(|error| anyhow!("{error}"))?;
    let message = text(&condition(service, "LoadBalancerReady")["message"]);
    ensure!(said == format!("{expected}: {message}"), "Argo CD says {said} of {service}");
    Ok(())
}

fn literal(value: &Value) -> String {
    let table = |fields: Vec<String>| format!("{{{}}}", fields.join(", "));
    match value {
        Value::Null => "nil".to_owned(),
        Value::Array(items) => table(items.iter().map(literal).collect()),
        Value::Object(fields) => {
            table(fields.iter().map(|(key, it)| format!("[{key:?}] = {}", literal(it))).collect())
        }
        scalar => scalar.to_string(),
    }
}

#[test]
fn a_service_with_no_condition_of_ours_is_judged_by_its_address() -> Result<()> {
    let served = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}});
    for (patch, expected) in [
        (json!({}), "Progressing"),
        (served, "Healthy"),
        (json!({"spec": {"type": "ClusterIP"}}), "Healthy"),
    ] {
        expect(&merged(objects::service("web"), patch), expected)?;
    }
    Ok(())
}
