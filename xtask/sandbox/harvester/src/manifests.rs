//! What is installed before the provider starts: Harvester's CRDs and the roles on both sides.

use std::path::Path;

use anyhow::{Context, Result};
use sandbox::objects::merged;
use serde_json::{Value, json};

const KINDS: [(&str, &str, &str); 3] = [
    ("kubevirt.io", "v1", "VirtualMachine"),
    ("kubevirt.io", "v1", "VirtualMachineInstance"),
    ("loadbalancer.harvesterhci.io", "v1beta1", "LoadBalancer"),
];

/// What Harvester's own controller watches besides.
const CONTROLLERS_KINDS: [(&str, &str, &str, &str); 2] = [
    ("loadbalancer.harvesterhci.io", "v1beta1", "IPPool", "ippools"),
    ("k8s.cni.cncf.io", "v1", "NetworkAttachmentDefinition", "network-attachment-definitions"),
];

/// The CRDs that only Harvester's own controller needs.
pub fn controllers_definitions() -> [Value; 2] {
    CONTROLLERS_KINDS
        .map(|(group, version, kind, plural)| loose_definition(group, version, kind, plural))
}

/// The three CRDs: the published ones under `specs`, or else ones that check only the enums.
pub fn definitions(specs: Option<&Path>) -> Result<Vec<Value>> {
    let definition = |(group, version, kind): (&str, &str, &str)| {
        let plural = format!("{}s", kind.to_lowercase());
        let Some(specs) = specs else {
            return Ok(loose_definition(group, version, kind, &plural));
        };
        let path = specs.join(format!("harvester/{group}_{plural}.yaml"));
        let yaml = std::fs::read_to_string(&path).with_context(|| path.display().to_string())?;
        sandbox::yaml_documents(&yaml)?.pop().context("the file is empty")
    };
    KINDS.into_iter().map(definition).collect()
}

fn loose_definition(group: &str, version: &str, kind: &str, plural: &str) -> Value {
    let open = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
    let mut schema = open.clone();
    if kind == "LoadBalancer" {
        schema["properties"]["spec"] = open;
        schema["properties"]["spec"]["properties"] = json!({
            "ipam": { "type": "string", "enum": ["pool", "dhcp"] },
            "workloadType": { "type": "string", "enum": ["vm", "cluster"] },
        });
    }
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": format!("{plural}.{group}") },
        "spec": {
            "group": group,
            "scope": if kind == "IPPool" { "Cluster" } else { "Namespaced" },
            "names": { "kind": kind, "plural": plural },
            "versions": [{
                "name": version, "served": true, "storage": true,
                "schema": { "openAPIV3Schema": schema },
            }],
        },
    })
}

fn rule(group: &str, resources: &[&str], verbs: &str) -> Value {
    json!({ "apiGroups": [group], "resources": resources, "verbs": Vec::from_iter(verbs.split(' ')) })
}

fn rbac(kind: &str, name: &str, namespace: Option<&str>) -> Value {
    let metadata = merged(json!({ "name": name }), json!({ "namespace": namespace }));
    json!({ "apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": metadata })
}

fn cluster_role(name: &str, rules: &[Value]) -> Value {
    merged(rbac("ClusterRole", name, None), json!({ "rules": rules }))
}

fn binding(role: &str, namespace: Option<&str>, subject: Value) -> Value {
    let kind = if namespace.is_some() { "RoleBinding" } else { "ClusterRoleBinding" };
    let reference =
        json!({ "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role });
    merged(rbac(kind, role, namespace), json!({ "roleRef": reference, "subjects": [subject] }))
}

/// Harvester's role for cloud providers, granted to `user` in these namespaces alone. It has no
/// `patch`.
pub fn host_access(user: &str, namespaces: &[&str]) -> Vec<Value> {
    let role = "harvesterhci.io:cloudprovider";
    let rules = [
        rule(
            "loadbalancer.harvesterhci.io",
            &["loadbalancers"],
            "get list watch create update delete",
        ),
        rule("kubevirt.io", &["virtualmachines", "virtualmachineinstances"], "get list watch"),
    ];
    let granted = namespaces.iter().flat_map(|namespace| {
        [
            json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": namespace } }),
            binding(role, Some(namespace), json!({ "kind": "User", "name": user })),
        ]
    });
    std::iter::once(cluster_role(role, &rules)).chain(granted).collect()
}

/// What the Go controller's chart grants in the guest cluster, which does not let it delete Nodes.
pub fn guest_access(adds_node_deletion: bool) -> String {
    let name = "harvester-cloud-provider";
    let mut rules = vec![
        rule("", &["services", "nodes", "events"], "get list watch create update patch"),
        rule("", &["services/status", "nodes/status"], "update patch"),
        rule("", &["configmaps"], "get list watch create update"),
        rule("coordination.k8s.io", &["leases"], "get create update"),
    ];
    rules.extend(adds_node_deletion.then(|| rule("", &["nodes"], "delete")));
    let account = json!({ "name": name, "namespace": "kube-system" });
    let documents = [
        json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": account }),
        cluster_role(name, &rules),
        binding(name, None, merged(account, json!({ "kind": "ServiceAccount" }))),
    ];
    documents.map(|document| document.to_string()).join("\n---\n")
}
