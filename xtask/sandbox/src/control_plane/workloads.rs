//! Nodes, Services and Events: acting as kubelets and users do, and waiting for the controller.
//! A Service is named `name` if it is in `default`, and otherwise `namespace/name`.

use anyhow::{Context, Result};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::ControlPlane;
use crate::objects::{ingress, is_initialized, text};
use crate::until_ok;

/// The path of the Nodes.
pub const NODES: &str = "/api/v1/nodes";
/// The path of the Services in `default`.
pub const SERVICES: &str = "/api/v1/namespaces/default/services";

/// A Kubernetes Event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// `Normal` or `Warning`.
    pub kind: String,
    /// Such as `EnsuredLoadBalancer`.
    pub reason: String,
    /// The text.
    pub message: String,
}

fn service_path(service: &str) -> String {
    let (namespace, name) = service.split_once('/').unwrap_or(("default", service));
    format!("/api/v1/namespaces/{namespace}/services/{name}")
}

impl ControlPlane {
    /// Registers a Node, such as [`objects::node`](crate::objects::node).
    pub async fn add_node(&self, node: &Value) -> Result<Value> {
        self.create(NODES, node).await
    }

    /// The Node, if it exists.
    pub async fn node(&self, name: &str) -> Result<Option<Value>> {
        self.find(&format!("{NODES}/{name}")).await
    }

    /// Applies a merge patch to a Node.
    pub async fn patch_node(&self, name: &str, patch: &Value) -> Result<Value> {
        self.patch(&format!("{NODES}/{name}"), patch).await
    }

    /// Deletes a Node.
    pub async fn delete_node(&self, name: &str) -> Result<()> {
        self.delete(&format!("{NODES}/{name}")).await
    }

    /// Makes a Node Ready, or `Unknown` as when its kubelet has gone quiet.
    pub async fn set_ready(&self, name: &str, ready: bool) -> Result<()> {
        let (status, reason) =
            if ready { ("True", "KubeletReady") } else { ("Unknown", "NodeStatusUnknown") };
        self.post_condition(name, json!({"type": "Ready", "status": status, "reason": reason}))
            .await
    }

    /// Posts a status that differs only in its time. Times have whole seconds, so a second
    /// heartbeat within one second changes nothing.
    pub async fn heartbeat(&self, name: &str) -> Result<()> {
        self.post_condition(name, json!({"type": "Ready", "lastHeartbeatTime": Time(crate::now())}))
            .await
    }

    async fn post_condition(&self, name: &str, condition: Value) -> Result<()> {
        let patch = json!({"status": {"conditions": [condition]}});
        self.patch_strategic(&format!("{NODES}/{name}/status"), &patch).await.map(drop)
    }

    /// Waits until a Node passes `test`, and returns it.
    pub async fn wait_node(
        &self,
        name: &str,
        what: &str,
        test: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        self.wait_for(&format!("{NODES}/{name}"), what, test).await
    }

    /// Waits until a Node has lost its `uninitialized` taint, and returns it.
    pub async fn initialized(&self, name: &str) -> Result<Value> {
        self.wait_node(name, "is initialised", is_initialized).await
    }

    /// Waits until a Node is gone.
    pub async fn node_gone(&self, name: &str) -> Result<()> {
        self.wait_gone(&format!("{NODES}/{name}")).await
    }

    /// Creates a Service, such as [`objects::service`](crate::objects::service).
    pub async fn add_service(&self, service: &Value) -> Result<Value> {
        let namespace = service["metadata"]["namespace"].as_str().unwrap_or("default");
        self.create(&format!("/api/v1/namespaces/{namespace}/services"), service).await
    }

    /// The Service, which must exist.
    pub async fn service(&self, name: &str) -> Result<Value> {
        self.get(&service_path(name)).await
    }

    /// Every Service of type LoadBalancer.
    pub async fn load_balancer_services(&self) -> Result<Vec<Value>> {
        self.list("/api/v1/services?fieldSelector=spec.type%3DLoadBalancer").await
    }

    /// Applies a merge patch to a Service.
    pub async fn patch_service(&self, name: &str, patch: &Value) -> Result<Value> {
        self.patch(&service_path(name), patch).await
    }

    /// Deletes a Service, and waits until its finalizers have let it go.
    pub async fn remove_service(&self, name: &str) -> Result<()> {
        self.delete(&service_path(name)).await?;
        self.wait_gone(&service_path(name)).await
    }

    /// Waits until a Service passes `test`, and returns it.
    pub async fn wait_service(
        &self,
        name: &str,
        what: &str,
        test: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        self.wait_for(&service_path(name), what, test).await
    }

    /// Waits until a Service has an address, and returns the first.
    pub async fn served(&self, name: &str) -> Result<String> {
        let service = self
            .wait_service(name, "has an address", |service| !ingress(service).is_empty())
            .await?;
        Ok(ingress(&service)[0].to_owned())
    }

    /// The Events about objects of this name, in any namespace.
    pub async fn events(&self, name: &str) -> Result<Vec<Event>> {
        let events = self
            .list(&format!("/api/v1/events?fieldSelector=involvedObject.name%3D{name}"))
            .await?;
        let read = |event: &Value| {
            let [kind, reason, message] =
                ["type", "reason", "message"].map(|field| text(&event[field]).to_owned());
            Event { kind, reason, message }
        };
        // The API server's own allocators now and then warn about a Service that they see half made.
        let is_a_controllers =
            |event: &&Value| !text(&event["reportingComponent"]).ends_with("-repair-controller");
        Ok(events.iter().filter(is_a_controllers).map(read).collect())
    }

    /// Waits for an Event about `name` whose reason or message holds `needle`.
    pub async fn wait_event(&self, name: &str, needle: &str) -> Result<Event> {
        let matches =
            |event: &Event| event.reason.contains(needle) || event.message.contains(needle);
        until_ok(&format!("{name} has an event with {needle:?}"), || async {
            let events = self.events(name).await?;
            events
                .iter()
                .find(|event| matches(event))
                .cloned()
                .with_context(|| format!("it has {events:#?}"))
        })
        .await
    }
}
