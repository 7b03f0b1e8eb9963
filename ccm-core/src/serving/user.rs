//! A caller's identity.

use serde::{Deserialize, Serialize};
use serde_json::Value;

const AUTHENTICATED: &str = "system:authenticated";

/// Read from a TokenReview and written into a SubjectAccessReview, which name the first field differently.
#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default)]
pub(super) struct User {
    #[serde(rename(deserialize = "username", serialize = "user"))]
    pub(super) name: String,
    pub(super) groups: Vec<String>,
    uid: Option<String>,
    extra: Value,
}

impl User {
    pub(super) fn new(name: String, groups: Vec<String>) -> Self {
        Self { name, groups, ..Self::default() }
    }

    pub(super) fn anonymous() -> Self {
        Self::new("system:anonymous".into(), vec!["system:unauthenticated".into()])
    }

    pub(super) fn authenticated(mut self) -> Self {
        if !self.groups.iter().any(|group| group == AUTHENTICATED) {
            self.groups.push(AUTHENTICATED.into());
        }
        self
    }
}

/// What one kind of credential says about a request.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Credential {
    Good(User),
    Bad,
    /// None was sent, or we have no way to verify it.
    Absent,
}
