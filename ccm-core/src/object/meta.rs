//! What every kind of object has: its place in the API, and its metadata.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use super::labels::Labels;
use crate::text::path_segment;

/// A kind of object that a [`Store`](crate::Store) can watch.
pub trait Object: DeserializeOwned + Send + Sync + 'static {
    /// Where the API serves it.
    const RESOURCE: Resource;

    /// Its metadata.
    fn meta(&self) -> &Meta;

    /// False for an object that a store is to drop as soon as it is read, so that it costs no
    /// memory. The answer must be the same for as long as the object exists.
    fn is_of_interest(&self) -> bool {
        true
    }

    /// Whether this version says nothing that `old` did not, so that no subscriber is told of it. A
    /// restored etcd uses its resource versions again, so a kind that can compare more than its
    /// metadata should.
    fn is_same_as(&self, old: &Self) -> bool {
        self.meta() == old.meta()
    }
}

/// The place of a kind in the Kubernetes API.
#[derive(Clone, Copy, Debug)]
pub struct Resource {
    pub(crate) group: &'static str,
    pub(crate) version: &'static str,
    pub(crate) kind: &'static str,
    pub(crate) plural: &'static str,
}

impl Resource {
    /// The core group is `""`.
    pub const fn new(
        group: &'static str,
        version: &'static str,
        kind: &'static str,
        plural: &'static str,
    ) -> Self {
        Self { group, version, kind, plural }
    }

    /// The URL path of one object, or of the collection when `name` is empty. An empty `namespace`
    /// is for kinds that have none.
    pub fn path(&self, namespace: &str, name: &str) -> String {
        let mut path = match self.group {
            "" => format!("/api/{}", self.version),
            group => format!("/apis/{group}/{}", self.version),
        };
        if !namespace.is_empty() {
            path = format!("{path}/namespaces/{}", path_segment(namespace));
        }
        match name {
            "" => format!("{path}/{}", self.plural),
            name => format!("{path}/{}/{}", self.plural, path_segment(name)),
        }
    }

    pub(crate) fn api_version(&self) -> String {
        if self.group.is_empty() {
            self.version.to_owned()
        } else {
            format!("{}/{}", self.group, self.version)
        }
    }
}

/// An object's `metadata`. Absent text is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct Meta {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
    #[serde(deserialize_with = "null_as_default")]
    pub labels: Labels,
    #[serde(deserialize_with = "null_as_default")]
    pub annotations: BTreeMap<String, String>,
    #[serde(deserialize_with = "exact_list")]
    pub finalizers: Vec<String>,
}

impl Meta {
    /// `namespace/name`, or the name alone for a kind with no namespace.
    pub fn key(&self) -> String {
        if self.namespace.is_empty() {
            self.name.clone()
        } else {
            format!("{}/{}", self.namespace, self.name)
        }
    }

    /// A label's value.
    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.get(name)
    }

    /// An annotation's value.
    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.annotations.get(name).map(String::as_str)
    }

    /// Whether it was deleted and waits only for its finalizers.
    pub fn is_terminating(&self) -> bool {
        self.deletion_timestamp.is_some()
    }
}

/// For `#[serde(deserialize_with)]`: Go servers write an empty list or map as `null`.
pub fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    input: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

/// As [`null_as_default`], without the spare room that a growing list keeps and a cache would hold on to.
pub(super) fn exact_list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    let mut list: Vec<T> = null_as_default(input)?;
    list.shrink_to_fit();
    Ok(list)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Node, Service};

    #[test]
    fn names_stay_inside_their_path_segment() {
        assert_eq!(Node::RESOURCE.path("", ""), "/api/v1/nodes");
        assert_eq!(
            Service::RESOURCE.path("a b", "x/y?z"),
            "/api/v1/namespaces/a%20b/services/x%2Fy%3Fz"
        );
    }
}
