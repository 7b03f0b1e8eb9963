//! One line of the `check` command.

use std::fmt::Display;

use serde::Serialize;

use crate::Result;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    Warning,
    Failed,
}

#[derive(PartialEq, Eq, Serialize)]
pub(super) struct Finding {
    pub check: &'static str,
    pub status: Status,
    pub detail: String,
}

impl Finding {
    pub fn ok(check: &'static str, detail: impl Display) -> Self {
        Self { check, status: Status::Ok, detail: detail.to_string() }
    }

    pub fn warning(check: &'static str, detail: impl Display) -> Self {
        Self { status: Status::Warning, ..Self::ok(check, detail) }
    }

    pub fn failed(check: &'static str, detail: impl Display) -> Self {
        Self { status: Status::Failed, ..Self::ok(check, detail) }
    }

    pub fn of(check: &'static str, result: Result<String>) -> Self {
        result.map_or_else(|error| Self::failed(check, error), |detail| Self::ok(check, detail))
    }
}
