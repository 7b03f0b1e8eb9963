//! What `verify` creates.

use serde_json::{Map, Value, json};

use super::backend;
use crate::{Error, Flags, Resource, Result};

pub(crate) const NAMESPACES: Resource = Resource::new("", "v1", "Namespace", "namespaces");
pub(super) const PODS: Resource = Resource::new("", "v1", "Pod", "pods");
/// The name of the pod and of the Service.
pub(super) const NAME: &str = "verify";

fn labels() -> Value {
    json!({"app.kubernetes.io/name": "ccm-verify"})
}

pub(super) fn namespace(name: &str) -> Value {
    json!({"metadata": {"name": name, "labels": labels()}})
}

/// It meets the `restricted` Pod Security Standard.
pub(super) fn pod(image: &str, token: &str) -> Value {
    json!({
        "metadata": {"name": NAME, "labels": labels()},
        "spec": {
            "automountServiceAccountToken": false,
            "nodeSelector": {"kubernetes.io/os": "linux"},
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": 65532,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [{
                "name": "backend",
                "image": image,
                "args": ["verify-backend", token],
                "readinessProbe": {"tcpSocket": {"port": backend::PORT}, "periodSeconds": 1},
                "resources": {"requests": {"cpu": "10m", "memory": "16Mi"}},
                "securityContext": {
                    "allowPrivilegeEscalation": false,
                    "readOnlyRootFilesystem": true,
                    "capabilities": {"drop": ["ALL"]},
                },
            }],
        },
    })
}

pub(super) fn ports(port: u16) -> Value {
    json!([{"name": "http", "port": port, "targetPort": backend::PORT}])
}

pub(super) fn service(flags: &Flags, port: u16) -> Result<Value> {
    let mut annotations = Map::new();
    for entry in flags.list("verify-annotations") {
        let wrong =
            || Error::invalid(format!("--verify-annotations: write \"{entry}\" as key=value"));
        let (key, value) = entry.split_once('=').ok_or_else(wrong)?;
        annotations.insert(key.trim().to_owned(), value.into());
    }
    Ok(json!({
        "metadata": {"name": NAME, "labels": labels(), "annotations": annotations},
        "spec": {
            "type": "LoadBalancer",
            "loadBalancerClass": Some(flags.text("load-balancer-class")).filter(|it| !it.is_empty()),
            "selector": labels(),
            "ports": ports(port),
        },
    }))
}
