//! The result of `check` and `verify`.

use std::fmt::Display;

use serde::Serialize;
use serde_json::json;

use super::survey::Report;
use super::terminal::{MOST_ROWS, Table, Tone, more};
use crate::Result;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Failed,
}

#[derive(PartialEq, Eq, Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    detail: String,
}

#[derive(Default)]
pub(super) struct Findings(Vec<Finding>);

impl Findings {
    pub fn warn(&mut self, check: &'static str, detail: impl Display) {
        self.0.push(Finding { check, status: Status::Warning, detail: detail.to_string() });
    }

    pub fn fail(&mut self, check: &'static str, detail: impl Display) {
        self.0.push(Finding { check, status: Status::Failed, detail: detail.to_string() });
    }

    /// Ends a check. Its words of success are left out if it has found a problem.
    pub fn conclude(&mut self, check: &'static str, result: Result<String>) {
        match result {
            Err(error) => self.fail(check, error),
            Ok(_) if self.0.iter().any(|it| it.check == check && it.status != Status::Ok) => {}
            Ok(detail) => self.0.push(Finding { check, status: Status::Ok, detail }),
        }
    }

    pub fn is_ok(&self) -> bool {
        self.0.iter().all(|finding| finding.status != Status::Failed)
    }

    pub fn has_warning(&self) -> bool {
        self.0.iter().any(|finding| finding.status == Status::Warning)
    }

    pub fn report(self) -> Report {
        self.report_up_to(MOST_ROWS)
    }

    /// The table has at most this many rows for one check; the JSON has them all.
    pub fn report_up_to(mut self, rows: usize) -> Report {
        self.0.dedup();
        let mut table = Table::new(["RESULT", "CHECK", "DETAIL"]);
        for findings in self.0.chunk_by(|a, b| a.check == b.check) {
            for Finding { check, status, detail } in findings.iter().take(rows) {
                let (tone, word) = match status {
                    Status::Ok => (Tone::Good, "ok"),
                    Status::Warning => (Tone::Notable, "warning"),
                    Status::Failed => (Tone::Bad, "FAILED"),
                };
                table.row(tone, [word, check, detail]);
            }
            if let Some(rest @ [first, ..]) = findings.get(rows..) {
                table.row(Tone::Plain, ["", first.check, &more(rest)]);
            }
        }
        let json = json!({"ok": self.is_ok(), "checks": self.0});
        Report { text: table.render(), json, exit_code: u8::from(!self.is_ok()) }
    }
}
