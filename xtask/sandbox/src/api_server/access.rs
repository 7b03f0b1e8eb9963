//! Tokens, RBAC and access reviews. A binding to a group grants nothing.

use std::collections::BTreeMap;

use http::{HeaderMap, StatusCode, header};
use serde_json::{Value, json};

use super::failure::Failure;
use super::kinds::Kind;
use super::request::{Request, Target, Verb};
use super::store::Store;
use crate::objects::{items, text};

/// The token of the user `admin`, who may do anything.
pub const ADMIN_TOKEN: &str = "token-of-admin";
/// The user as whom the API server itself writes.
pub const SERVER: &str = "system:apiserver";
const ADMIN: &str = "admin";

/// The one default role that the controllers' manifests refer to.
pub fn authentication_reader() -> Value {
    json!({
        "metadata": {"name": "extension-apiserver-authentication-reader", "namespace": "kube-system"},
        "rules": [{
            "apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "list", "watch"],
            "resourceNames": ["extension-apiserver-authentication"],
        }],
    })
}

#[derive(Default)]
pub struct Access {
    users_by_token: BTreeMap<String, String>,
    /// What each user may do, until a role or a binding changes.
    grants: BTreeMap<String, Vec<Grant>>,
}

/// A role's rule, in the namespace of its binding. An empty namespace is any.
struct Grant {
    namespace: String,
    verbs: Vec<String>,
    groups: Vec<String>,
    resources: Vec<String>,
    names: Vec<String>,
}

struct Attributes<'a> {
    verb: &'a str,
    group: &'a str,
    resource: &'a str,
    namespace: &'a str,
    name: &'a str,
}

impl Access {
    pub fn authenticate(&self, headers: &HeaderMap) -> Result<String, Failure> {
        let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let token =
            header(header::AUTHORIZATION.as_str()).and_then(|it| it.strip_prefix("Bearer "));
        let user = match token.unwrap_or_default() {
            ADMIN_TOKEN => Some(header("impersonate-user").unwrap_or(ADMIN).to_owned()),
            token => self.users_by_token.get(token).cloned(),
        };
        user.ok_or_else(|| Failure::new(StatusCode::UNAUTHORIZED, "Unauthorized", "Unauthorized"))
    }

    pub fn authorize(&mut self, store: &Store, user: &str, target: &Target) -> Result<(), Failure> {
        if user == ADMIN || target.resource == "selfsubjectaccessreviews" {
            return Ok(());
        }
        // A role that names an object lets a listing select just that one.
        let fields = target.parameter("fieldSelector").unwrap_or_default();
        let name = fields.strip_prefix("metadata.name=").unwrap_or(target.name);
        let (Target { group, namespace, .. }, verb) = (target, target.verb.name());
        let resource = &target.full_resource();
        if self.allows(store, user, &Attributes { verb, group, resource, namespace, name }) {
            return Ok(());
        }
        let scope = match *namespace {
            "" => "at the cluster scope".to_owned(),
            namespace => format!("in the namespace {namespace:?}"),
        };
        let message = format!(
            "{} is forbidden: User {user:?} cannot {verb} resource {resource:?} in API group \
             {group:?} {scope}",
            target.resource
        );
        Err(Failure::new(StatusCode::FORBIDDEN, "Forbidden", message))
    }

    /// The response to a request for a token or an access review, neither of which is stored.
    pub fn review(
        &mut self,
        store: &Store,
        request: &Request,
        body: &Value,
    ) -> Option<Result<Value, Failure>> {
        let (Request { kind, target, user }, spec) = (request, &body["spec"]);
        let user = match (target.verb, target.resource, target.subresource) {
            (Verb::Create, "serviceaccounts", "token") => return Some(self.issue(store, request)),
            (Verb::Create, "selfsubjectaccessreviews", "") => user,
            (Verb::Create, "subjectaccessreviews", "") => text(&spec["user"]),
            _ => return None,
        };
        let [verb, group, resource, subresource, namespace, name] =
            ["verb", "group", "resource", "subresource", "namespace", "name"]
                .map(|field| text(&spec["resourceAttributes"][field]));
        let resource = &Target { resource, subresource, ..Target::default() }.full_resource();
        let attributes = Attributes { verb, group, resource, namespace, name };
        let allowed = user == ADMIN || self.allows(store, user, &attributes);
        Some(Ok(json!({
            "apiVersion": kind.api_version, "kind": kind.name, "metadata": {},
            "spec": spec, "status": {"allowed": allowed},
        })))
    }

    fn issue(&mut self, store: &Store, request: &Request) -> Result<Value, Failure> {
        let Target { namespace, name, .. } = request.target;
        let account = store.get("serviceaccounts", &request.key(name));
        account.ok_or_else(|| Failure::not_found(request.kind, name))?;
        let token = crate::uuid().to_string();
        self.users_by_token.insert(token.clone(), service_account(namespace, name));
        let expiry = format!("{:.0}", crate::now() + std::time::Duration::from_secs(86_400));
        Ok(json!({"metadata": {}, "status": {"token": token, "expirationTimestamp": expiry}}))
    }

    pub fn note_write(&mut self, kind: &Kind) {
        if kind.group == "rbac.authorization.k8s.io" {
            self.forget_grants();
        }
    }

    pub fn forget_grants(&mut self) {
        self.grants.clear();
    }

    fn allows(&mut self, store: &Store, user: &str, asked: &Attributes) -> bool {
        let covers = |list: &[String], item: &str| list.iter().any(|it| it == item || it == "*");
        let grants = self.grants.entry(user.into()).or_insert_with(|| grants(store, user));
        grants.iter().any(|grant| {
            covers(&grant.resources, asked.resource)
                && covers(&grant.verbs, asked.verb)
                && covers(&grant.groups, asked.group)
                && (grant.names.is_empty() || covers(&grant.names, asked.name))
                && (grant.namespace.is_empty() || grant.namespace == asked.namespace)
        })
    }
}

fn service_account(namespace: &str, name: &str) -> String {
    format!("system:serviceaccount:{namespace}:{name}")
}

fn grants(store: &Store, user: &str) -> Vec<Grant> {
    let mut grants = Vec::new();
    for binding in store.all("clusterrolebindings").chain(store.all("rolebindings")) {
        let binding = &*binding.value;
        let (namespace, role) = (text(&binding["metadata"]["namespace"]), &binding["roleRef"]);
        let is_user = |subject: &Value| match text(&subject["kind"]) {
            "ServiceAccount" => {
                let home = subject["namespace"].as_str().unwrap_or(namespace);
                service_account(home, text(&subject["name"])) == user
            }
            kind => kind == "User" && subject["name"] == user,
        };
        let role = match text(&role["kind"]) {
            "Role" => store.get("roles", &format!("{namespace}/{}", text(&role["name"]))),
            _ => store.get("clusterroles", &format!("/{}", text(&role["name"]))),
        };
        let Some(role) = role.filter(|_| items(&binding["subjects"]).iter().any(is_user)) else {
            continue;
        };
        for rule in items(&role.value["rules"]) {
            let [verbs, groups, resources, names] =
                ["verbs", "apiGroups", "resources", "resourceNames"]
                    .map(|field| items(&rule[field]).iter().map(|it| text(it).into()).collect());
            grants.push(Grant { namespace: namespace.into(), verbs, groups, resources, names });
        }
    }
    grants
}
