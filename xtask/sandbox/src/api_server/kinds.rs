//! The resources that are served, and their discovery.

use std::fmt;
use std::sync::Arc;

use serde_json::{Value, json};

use super::failure::Failure;
use super::request::Target;
use crate::objects::{items, text};

/// The API version, kind and plural of each built-in resource, and whether it is namespaced.
const BUILT_IN: [(&str, &str, &str, bool); 16] = [
    ("v1", "Service", "services", true),
    ("v1", "Node", "nodes", false),
    ("v1", "Event", "events", true),
    ("v1", "ConfigMap", "configmaps", true),
    ("v1", "Pod", "pods", true),
    ("v1", "Namespace", "namespaces", false),
    ("v1", "ServiceAccount", "serviceaccounts", true),
    ("coordination.k8s.io/v1", "Lease", "leases", true),
    ("discovery.k8s.io/v1", "EndpointSlice", "endpointslices", true),
    ("rbac.authorization.k8s.io/v1", "Role", "roles", true),
    ("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings", true),
    ("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles", false),
    ("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "clusterrolebindings", false),
    ("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews", false),
    ("authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews", false),
    ("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", false),
];

/// A resource. The store tells resources apart by their plural alone.
pub struct Kind {
    pub api_version: String,
    pub group: String,
    pub name: String,
    pub plural: String,
    pub is_namespaced: bool,
    pub is_custom: bool,
    /// Whether the status is written through a subresource of its own.
    pub has_status: bool,
}

impl Kind {
    pub fn has_generation(&self) -> bool {
        self.is_custom || matches!(&*self.plural, "endpointslices" | "pods")
    }

    /// Whether an update that names no resource version is refused.
    pub fn needs_version(&self) -> bool {
        self.is_custom || self.plural == "leases"
    }

    pub fn is_created_by_update(&self) -> bool {
        matches!(&*self.plural, "leases" | "services" | "events")
    }

    fn root(&self) -> String {
        format!("/{}/{}", if self.group.is_empty() { "api" } else { "apis" }, self.api_version)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.group {
            "" => f.write_str(&self.plural),
            group => write!(f, "{}.{group}", self.plural),
        }
    }
}

#[derive(Clone)]
pub struct Kinds(Vec<Arc<Kind>>);

impl Default for Kinds {
    fn default() -> Self {
        let kind = |(api_version, name, plural, is_namespaced): (&str, &str, &str, bool)| Kind {
            api_version: api_version.into(),
            group: api_version.split_once('/').map_or("", |(group, _)| group).into(),
            name: name.into(),
            plural: plural.into(),
            is_namespaced,
            is_custom: false,
            has_status: matches!(plural, "services" | "nodes" | "pods"),
        };
        Self(BUILT_IN.into_iter().map(kind).map(Arc::new).collect())
    }
}

impl Kinds {
    pub fn by_plural(&self, plural: &str) -> Option<Arc<Kind>> {
        self.0.iter().find(|kind| kind.plural == plural).cloned()
    }

    pub fn find(&self, target: &Target) -> Option<Arc<Kind>> {
        let serves = |kind: &&Arc<Kind>| {
            kind.plural == target.resource
                && kind.group == target.group
                && kind.api_version.rsplit('/').next() == Some(target.version)
                && (kind.is_namespaced || target.namespace.is_empty())
                && (kind.has_status || target.subresource != "status")
        };
        self.0.iter().find(serves).cloned()
    }

    /// Serves what a CustomResourceDefinition describes, with no conversion between its versions.
    pub fn define(&mut self, definition: &Value) {
        let (spec, names) = (&definition["spec"], &definition["spec"]["names"]);
        self.0.retain(|kind| !kind.is_custom || names["plural"] != *kind.plural);
        for version in items(&spec["versions"]).iter().filter(|it| it["served"] == true) {
            self.0.push(Arc::new(Kind {
                api_version: format!("{}/{}", text(&spec["group"]), text(&version["name"])),
                group: text(&spec["group"]).into(),
                name: text(&names["kind"]).into(),
                plural: text(&names["plural"]).into(),
                is_namespaced: spec["scope"] == "Namespaced",
                is_custom: true,
                has_status: version["subresources"]["status"].is_object(),
            }));
        }
    }

    /// What is at a path that names no resource.
    pub fn discover(&self, path: &str) -> Result<Value, Failure> {
        if path == "/version" {
            return Ok(json!({"major": "1", "minor": "34", "gitVersion": "v1.34.0"}));
        }
        if path == "/apis" {
            let group = |kind: &Arc<Kind>| json!({"name": kind.group, "versions": [{"groupVersion": kind.api_version}]});
            let mut groups =
                Vec::from_iter(self.0.iter().filter(|it| !it.group.is_empty()).map(group));
            groups.dedup();
            return Ok(json!({"kind": "APIGroupList", "groups": groups}));
        }
        let resource = |kind: &Arc<Kind>| json!({"name": kind.plural, "kind": kind.name, "namespaced": kind.is_namespaced});
        let resources = Vec::from_iter(self.0.iter().filter(|it| it.root() == path).map(resource));
        if resources.is_empty() {
            return Err(Failure::unknown_path());
        }
        Ok(json!({"kind": "APIResourceList", "resources": resources}))
    }
}
