//! What a plan tells the Service's owner.

use crate::text::one_line;

/// Something to tell the Service's owner that fails nothing. It becomes an event when it first
/// appears; a restart or a drift check that changes nothing does not repeat it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Notice {
    /// Whether the event is a Warning.
    pub is_warning: bool,
    /// The event's reason, in UpperCamelCase.
    pub reason: &'static str,
    /// The event's message.
    pub message: String,
}

impl Notice {
    /// A Normal event.
    pub fn normal(reason: &'static str, message: impl Into<String>) -> Self {
        Self { is_warning: false, reason, message: one_line(message.into()) }
    }

    /// A Warning event.
    pub fn warning(reason: &'static str, message: impl Into<String>) -> Self {
        Self { is_warning: true, reason, message: one_line(message.into()) }
    }
}
