//! Signing in as a service account, with no more rights than a manifest gives it.

use std::path::PathBuf;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::{Backend, ControlPlane};
use crate::objects::{items, name, text};
use crate::until;

const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// A service account's credentials.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The account's namespace.
    pub namespace: String,
    /// The account's name.
    pub name: String,
    /// A bearer token, good for a day.
    pub token: String,
    /// A kubeconfig with that token and namespace. A model writes none, so the path is empty.
    pub kubeconfig: PathBuf,
}

/// The text of a kubeconfig for one server and token.
pub fn kubeconfig(server: &str, ca_pem: &str, token: &str, namespace: &str) -> String {
    let cluster = json!({"server": server, "certificate-authority-data": STANDARD.encode(ca_pem)});
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "sandbox",
        "clusters": [{"name": "sandbox", "cluster": cluster}],
        "users": [{"name": "sandbox", "user": {"token": token}}],
        "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox", "namespace": namespace}}],
    });
    format!("{config:#}\n")
}

/// The objects of a manifest.
pub fn yaml_documents(manifest: &str) -> Result<Vec<Value>> {
    let documents: Vec<Value> =
        serde_saphyr::from_multiple(manifest).context("unreadable manifest")?;
    Ok(documents.into_iter().filter(Value::is_object).collect())
}

impl ControlPlane {
    /// Applies the accounts, roles and bindings of `manifest`, and signs in as its first
    /// ServiceAccount. Other kinds are left out, and missing namespaces are made.
    pub async fn identity(&self, manifest: &str) -> Result<Identity> {
        let mut objects = yaml_documents(manifest)?;
        objects.retain(|object| object["kind"] == "ServiceAccount" || object["apiVersion"] == RBAC);
        for object in &objects {
            if let Some(namespace) = object["metadata"]["namespace"].as_str() {
                self.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})).await?;
            }
            self.apply(object).await?;
        }
        for binding in objects.iter().filter(|object| object["roleRef"].is_object()) {
            self.wait_in_force(binding).await?;
        }
        let account = objects.iter().find(|object| object["kind"] == "ServiceAccount");
        let account = account.context("the manifest has no ServiceAccount")?;
        self.sign_in(account["metadata"]["namespace"].as_str().unwrap_or("default"), name(account))
            .await
    }

    /// A new token for an existing service account.
    pub async fn sign_in(&self, namespace: &str, name: &str) -> Result<Identity> {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token");
        let issued = self.create(&path, &json!({"spec": {"expirationSeconds": 86_400}})).await?;
        let token = text(&issued["status"]["token"]).to_owned();
        let config = kubeconfig(self.url(), self.ca_pem(), &token, namespace);
        let kubeconfig = match &self.0 {
            Backend::Real(real) => {
                real.dir.write(&format!("{namespace}.{name}.kubeconfig"), config)?
            }
            Backend::Model(_) => PathBuf::new(),
        };
        Ok(Identity { namespace: namespace.to_owned(), name: name.to_owned(), token, kubeconfig })
    }

    /// The authoriser works from a cache, so a new binding takes a moment to grant anything.
    async fn wait_in_force(&self, binding: &Value) -> Result<()> {
        let (reference, namespace) = (&binding["roleRef"], &binding["metadata"]["namespace"]);
        let metadata = json!({"name": reference["name"], "namespace": namespace});
        let role = json!({"apiVersion": RBAC, "kind": reference["kind"], "metadata": metadata});
        let role = self.find(&self.path_of(&role).await?).await?.unwrap_or_default();
        let rule = items(&role["rules"]).iter().find(|rule| rule["resources"].is_array());
        let account =
            items(&binding["subjects"]).iter().find(|subject| subject["kind"] == "ServiceAccount");
        let (Some(rule), Some(account)) = (rule, account) else { return Ok(()) };
        let home = account["namespace"].as_str().unwrap_or(text(namespace));
        let review = json!({"spec": {
            "user": format!("system:serviceaccount:{home}:{}", text(&account["name"])),
            "resourceAttributes": {
                "namespace": namespace,
                "group": rule["apiGroups"][0],
                "resource": rule["resources"][0],
                "name": rule["resourceNames"][0],
                "verb": rule["verbs"][0],
            },
        }});
        until(&format!("binding {} is in force", name(binding)), || async {
            let decision =
                self.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review).await?;
            Ok(decision["status"]["allowed"] == true)
        })
        .await
    }
}
