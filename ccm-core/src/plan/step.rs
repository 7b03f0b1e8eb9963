//! A write as people see it.

use serde::Serialize;

/// What a step does to its resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub enum StepAction {
    Create,
    Update,
    Delete,
}

/// One write of a plan, as people see it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
#[must_use]
pub struct Step {
    /// What it does.
    pub action: StepAction,
    /// The kind of resource, then its name if it has one: `firewall rule 80/TCP`.
    pub resource: String,
    /// The line that people read: `open 80/TCP to 192.0.2.0/24`. An update names what differs.
    pub description: String,
    /// Whether an address changes, a port is interrupted or a Node is deleted.
    #[serde(rename = "disruptive")]
    pub is_disruptive: bool,
}

impl Step {
    /// A step that disrupts nothing.
    pub fn new(
        action: StepAction,
        resource: impl Into<String>,
        description: impl Into<String>,
    ) -> Self {
        let (resource, description) = (resource.into(), description.into());
        Self { action, resource, description, is_disruptive: false }
    }

    /// A step that creates `resource`.
    pub fn create(resource: impl Into<String>, description: impl Into<String>) -> Self {
        Self::new(StepAction::Create, resource, description)
    }

    /// A step that changes `resource` in place.
    pub fn update(resource: impl Into<String>, description: impl Into<String>) -> Self {
        Self::new(StepAction::Update, resource, description)
    }

    /// A step that deletes `resource`.
    pub fn delete(resource: impl Into<String>, description: impl Into<String>) -> Self {
        Self::new(StepAction::Delete, resource, description)
    }

    /// Says whether it is [disruptive](Self::is_disruptive).
    pub fn disruptive(self, is_disruptive: bool) -> Self {
        Self { is_disruptive, ..self }
    }
}

/// The steps' descriptions, for a log line or a message.
pub(crate) fn describe<'a>(steps: impl IntoIterator<Item = &'a Step>) -> String {
    steps.into_iter().map(|step| step.description.as_str()).collect::<Vec<_>>().join("; ")
}
