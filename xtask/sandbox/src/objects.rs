//! Nodes and Services as JSON: making them, and reading what a controller wrote.

use std::collections::BTreeSet;

use serde_json::{Value, json};

/// The taint of a Node that waits for its cloud controller.
pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// The taint of a Node whose machine is off.
pub const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
/// The finalizer of a Service that has a load balancer.
pub const CLEANUP_FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
/// The annotation that names a Service's address.
pub const ADDRESS_NAME: &str = "ccm.k8s.rs/address-name";
/// The annotation that keeps it.
pub const KEEP_ADDRESS: &str = "ccm.k8s.rs/keep-address";
/// The annotation that pauses a Service.
pub const PAUSED: &str = "ccm.k8s.rs/paused";
/// The source range that admits everyone.
pub const EVERYONE: &str = "0.0.0.0/0";

/// A Ready, tainted Node as a kubelet registers it. The images give it a real Node's size.
pub fn node(name: &str) -> Value {
    let image = |i| {
        let names = [
            format!("images.example/app-{i}@sha256:{i:064x}"),
            format!("images.example/app-{i}:v1.{i}.0"),
        ];
        json!({"names": names, "sizeBytes": 50_000_000 + i})
    };
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}},
        "spec": {"taints": [{"key": UNINITIALIZED, "value": "true", "effect": "NoSchedule"}]},
        "status": {
            "capacity": {"cpu": "8", "memory": "32Gi", "pods": "110"},
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
            "addresses": [{"type": "Hostname", "address": name}],
            "images": (0..30).map(image).collect::<Vec<_>>(),
        },
    })
}

/// A LoadBalancer Service in `default` with TCP port 80.
pub fn service(name: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {
            "type": "LoadBalancer",
            "selector": {"app": name},
            "ports": [{"name": "http", "port": 80, "protocol": "TCP"}],
        },
    })
}

/// The port on which every pod of an [`endpoint_slice`] listens.
pub const POD_PORT: u16 = 8080;

/// A pod that serves, as an EndpointSlice shows it.
#[derive(Clone, Debug)]
pub struct Endpoint {
    /// Its IPv4 address.
    pub address: String,
    /// The name of its Node.
    pub node: String,
    /// Whether it has been deleted.
    pub is_terminating: bool,
}

/// The one EndpointSlice of a Service in `default`.
pub fn endpoint_slice(service: &Value, endpoints: &[Endpoint]) -> Value {
    let endpoint = |Endpoint { address, node, is_terminating }: &Endpoint| {
        let conditions =
            json!({"ready": !is_terminating, "serving": true, "terminating": is_terminating});
        json!({"addresses": [address], "nodeName": node, "conditions": conditions})
    };
    let port = |port: &Value| json!({"name": port["name"], "protocol": port["protocol"], "port": POD_PORT});
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name(service), "labels": {"kubernetes.io/service-name": name(service)}},
        "addressType": "IPv4",
        "ports": Value::from_iter(items(&service["spec"]["ports"]).iter().map(port)),
        "endpoints": Value::from_iter(endpoints.iter().map(endpoint)),
    })
}

/// The pod readiness gate.
pub const GATE: &str = "ccm.k8s.rs/load-balancer-ready";

/// A pod with the label `app`, which lists the readiness gate.
pub fn gated_pod(name: &str, app: &str, node: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": app}},
        "spec": {
            "nodeName": node,
            "readinessGates": [{"conditionType": GATE}],
            "containers": [{"name": "web", "image": "registry.example/web"}],
        },
    })
}

/// What a kubelet writes to a pod's status once its containers pass their probes.
pub fn containers_ready() -> Value {
    json!({"status": {"conditions": [{"type": "ContainersReady", "status": "True"}]}})
}

/// Whether a controller has let the pod become Ready.
pub fn is_gate_open(pod: &Value) -> bool {
    condition(pod, GATE)["status"] == "True"
}

/// `base` with a JSON merge patch applied.
pub fn merged(mut base: Value, patch: Value) -> Value {
    let Value::Object(changes) = patch else { return patch };
    let mut fields = base.as_object_mut().map(std::mem::take).unwrap_or_default();
    for (key, change) in changes {
        let old = fields.remove(&key).unwrap_or_default();
        if !change.is_null() {
            fields.insert(key, merged(old, change));
        }
    }
    fields.into()
}

/// The items of an array; none if it is absent.
pub fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

/// The text of a string; empty if it is absent.
pub fn text(string: &Value) -> &str {
    string.as_str().unwrap_or_default()
}

/// An object's name.
pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// An object's UID.
pub fn uid(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

/// Whether a Node has the taint `key`.
pub fn has_taint(node: &Value, key: &str) -> bool {
    items(&node["spec"]["taints"]).iter().any(|taint| taint["key"] == key)
}

/// Whether a Node has lost the [`UNINITIALIZED`] taint.
pub fn is_initialized(node: &Value) -> bool {
    !has_taint(node, UNINITIALIZED)
}

/// Whether a Service has the [`CLEANUP_FINALIZER`].
pub fn has_finalizer(service: &Value) -> bool {
    items(&service["metadata"]["finalizers"]).contains(&CLEANUP_FINALIZER.into())
}

/// A Node's addresses of one type, such as `InternalIP`.
pub fn addresses<'a>(node: &'a Value, kind: &str) -> Vec<&'a str> {
    let all = items(&node["status"]["addresses"]).iter();
    all.filter(|entry| entry["type"] == kind).map(|entry| text(&entry["address"])).collect()
}

/// The IPs or host names in a Service's status.
pub fn ingress(service: &Value) -> Vec<&str> {
    let all = items(&service["status"]["loadBalancer"]["ingress"]).iter();
    all.filter_map(|entry| entry["ip"].as_str().or(entry["hostname"].as_str())).collect()
}

/// A Service's `loadBalancerSourceRanges`, or [`EVERYONE`].
pub fn source_ranges(service: &Value) -> BTreeSet<String> {
    match items(&service["spec"]["loadBalancerSourceRanges"]) {
        [] => [EVERYONE.to_owned()].into(),
        ranges => ranges.iter().map(|range| text(range).to_owned()).collect(),
    }
}

/// The status condition of one type; null if it is absent.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    items(&object["status"]["conditions"])
        .iter()
        .find(|entry| entry["type"] == kind)
        .unwrap_or(&Value::Null)
}
