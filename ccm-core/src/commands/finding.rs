//! The result of `check` and `verify`.

use std::fmt::Display;

use serde::Serialize;

use super::survey::Report;
use super::terminal::{Table, Tone};
use crate::Result;

/// The table names this many objects for one check; the JSON has them all.
const ROWS_PER_CHECK: usize = 10;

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

#[derive(Serialize)]
pub(super) struct Findings {
    ok: bool,
    checks: Vec<Finding>,
    #[serde(skip)]
    rows_per_check: usize,
}

impl Findings {
    pub fn new(checks: Vec<Finding>) -> Self {
        Self {
            ok: checks.iter().all(|finding| finding.status != Status::Failed),
            checks,
            rows_per_check: ROWS_PER_CHECK,
        }
    }

    /// With every finding in the table too.
    pub fn unabridged(self) -> Self {
        Self { rows_per_check: usize::MAX, ..self }
    }
}

impl Report for Findings {
    fn to_text(&self) -> String {
        let mut table = Table::new(["RESULT", "CHECK", "DETAIL"]);
        for findings in self.checks.chunk_by(|a, b| a.check == b.check) {
            for Finding { check, status, detail } in findings.iter().take(self.rows_per_check) {
                let (tone, word) = match status {
                    Status::Ok => (Tone::Good, "ok"),
                    Status::Warning => (Tone::Notable, "warning"),
                    Status::Failed => (Tone::Bad, "FAILED"),
                };
                table.row(tone, [word, check, detail]);
            }
            if let Some(rest @ [first, ..]) = findings.get(self.rows_per_check..) {
                table.row(
                    Tone::Plain,
                    ["", first.check, &format!("and {} more, which -o json lists", rest.len())],
                );
            }
        }
        table.render()
    }

    fn exit_code(&self) -> u8 {
        u8::from(!self.ok)
    }
}
