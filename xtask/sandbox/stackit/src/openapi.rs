//! Checks requests and answers against STACKIT's OpenAPI documents, when `CCM_SPECS_DIR` has them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};

use axum::http::StatusCode;
use axum::http::request::Parts;
use jsonschema::Validator;
use sandbox::lock;
use sandbox::objects::{items, text};
use serde_json::{Value, json};

use crate::template::captures;

/// An object has the fields of both of these schemas, so neither may refuse further ones.
const HALVES: [&str; 2] = ["BaseSecurityGroupRule", "SecurityGroupRuleProtocol"];

pub(crate) struct Documents {
    documents: [Value; 2],
    /// By document and schema, since compiling one is slow.
    validators: Mutex<HashMap<(usize, String), Arc<Validator>>>,
}

/// The published documents. If the variable is set they must be there.
pub(crate) fn documents() -> Option<&'static Documents> {
    static DOCUMENTS: LazyLock<Option<Documents>> = LazyLock::new(|| {
        let folder = Path::new(&std::env::var_os("CCM_SPECS_DIR")?).join("stackit");
        let load = |name| {
            let bytes = std::fs::read(folder.join(name)).expect("CCM_SPECS_DIR has STACKIT's API");
            serde_json::from_slice(&bytes).expect("an OpenAPI document is JSON")
        };
        Some(Documents::new(["load-balancer.json", "iaas.json"].map(load)))
    });
    sandbox::env_var("CCM_SPECS_DIR").and_then(|_| DOCUMENTS.as_ref())
}

impl Documents {
    fn new(mut documents: [Value; 2]) -> Self {
        // The documents allow any further field, which would let a misspelt one pass.
        for document in &mut documents {
            let schemas = document["components"]["schemas"].as_object_mut().into_iter().flatten();
            for (name, schema) in schemas.filter(|(_, schema)| schema["properties"].is_object()) {
                if schema["additionalProperties"].is_null() && !HALVES.contains(&name.as_str()) {
                    schema["additionalProperties"] = false.into();
                }
            }
        }
        Self { documents, validators: Mutex::default() }
    }

    /// Checks one exchange: path, parameters, both bodies and the status.
    pub fn check(
        &self,
        request: &Parts,
        body: &[u8],
        status: StatusCode,
        answer: &[u8],
    ) -> Result<(), String> {
        let (index, path) = self.find_path(request.uri.path()).ok_or("the path is unknown")?;
        let operation = &path[request.method.as_str().to_lowercase()];
        let declared = items(&operation["parameters"]).iter().map(|it| self.resolve(index, it));
        let declared: Vec<_> = declared.map(|parameter| text(&parameter["name"])).collect();
        for (name, _) in form_urlencoded::parse(request.uri.query().unwrap_or("").as_bytes()) {
            if !declared.contains(&&*name) {
                return Err(format!("the parameter {name} is unknown"));
            }
        }
        self.validate(index, &operation["requestBody"], body)?;
        let responses = &operation["responses"];
        let response = responses.get(status.as_str()).or(responses.get("default"));
        self.validate(index, response.ok_or(format!("{status} is not declared"))?, answer)
    }

    fn find_path(&self, path: &str) -> Option<(usize, &Value)> {
        self.documents.iter().enumerate().find_map(|(index, document)| {
            let mut paths = document["paths"].as_object()?.iter();
            Some((index, paths.find(|(template, _)| captures(template, path).is_some())?.1))
        })
    }

    fn resolve<'a>(&'a self, index: usize, value: &'a Value) -> &'a Value {
        let pointer = value["$ref"].as_str().and_then(|it| it.strip_prefix('#'));
        pointer.and_then(|pointer| self.documents[index].pointer(pointer)).unwrap_or(value)
    }

    /// Checks `body` against the JSON schema of a request or response, if it has one.
    fn validate(&self, index: usize, message: &Value, body: &[u8]) -> Result<(), String> {
        let schema = &self.resolve(index, message)["content"]["application/json"]["schema"];
        if schema.is_null() {
            return Ok(());
        }
        let compile = || {
            let root =
                json!({"allOf": [schema], "components": self.documents[index]["components"]});
            Arc::new(jsonschema::draft4::new(&root).expect("the published schema compiles"))
        };
        let key = (index, schema.to_string());
        let validator = lock(&self.validators).entry(key).or_insert_with(compile).clone();
        let instance = serde_json::from_slice(body).map_err(|error| error.to_string())?;
        validator.validate(&instance).map_err(|error| format!("{}: {error}", error.instance_path()))
    }
}

#[cfg(test)]
mod tests {
    use axum::http::Request;

    use super::*;

    #[test]
    fn finds_each_kind_of_violation() {
        let thing = json!({"$ref": "#/components/schemas/Thing"});
        let message = json!({"content": {"application/json": {"schema": thing}}});
        let put = json!({"requestBody": message, "responses": {"200": message}});
        let document = json!({
            "paths": {"/things/{id}": {"put": put}},
            "components": {"schemas": {"Thing": {"properties": {"port": {"maximum": 65535}}}}},
        });
        let documents = Documents::new([document.clone(), document]);
        let check = |uri: &str, body: &str, status: u16, answer: &str| {
            let (request, ()) = Request::put(uri).body(()).unwrap().into_parts();
            documents.check(
                &request,
                body.as_bytes(),
                status.try_into().unwrap(),
                answer.as_bytes(),
            )
        };
        assert_eq!(check("/things/a", r#"{"port": 80}"#, 200, "{}"), Ok(()));
        assert!(check("/others/a", "{}", 200, "{}").is_err());
        assert!(check("/things/a?force=true", "{}", 200, "{}").is_err());
        assert!(check("/things/a", r#"{"port": 70000}"#, 200, "{}").is_err());
        assert!(check("/things/a", "{}", 404, "{}").is_err());
        assert!(check("/things/a", "{}", 200, r#"{"prot": 80}"#).is_err());
    }
}
