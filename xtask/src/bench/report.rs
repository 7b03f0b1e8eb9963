//! The figures of a run, as a table or as JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::args::Args;
use crate::table::table;

/// What was measured of one controller.
pub struct Report {
    title: String,
    /// The label, the value, and how many decimals it deserves.
    figures: Vec<(String, f64, usize)>,
    /// For each step, its cloud calls by operation.
    calls: Vec<(String, BTreeMap<String, usize>)>,
    pub failure: Option<anyhow::Error>,
}

impl Report {
    pub fn new(title: String) -> Self {
        Self { title, figures: Vec::new(), calls: Vec::new(), failure: None }
    }

    pub fn figure(&mut self, label: &str, value: f64, decimals: usize) {
        eprintln!("  {label}: {value:.decimals$}");
        self.figures.push((label.to_owned(), value, decimals));
    }

    pub fn count(&mut self, label: &str, count: usize) {
        self.figure(label, count as f64, 0);
    }

    pub fn time(&mut self, label: &str, time: Duration) {
        self.figure(&format!("{label}, s"), time.as_secs_f64(), 3);
    }

    pub fn calls(&mut self, step: &str, by_operation: BTreeMap<String, usize>) {
        self.count(&format!("{step}: cloud calls"), by_operation.values().sum());
        self.calls.push((step.to_owned(), by_operation));
    }

    fn cell(&self, wanted: &str) -> String {
        let figure = self.figures.iter().find(|(label, ..)| label == wanted);
        figure.map_or("-".to_owned(), |(_, value, decimals)| format!("{value:.decimals$}"))
    }
}

pub fn text(args: &Args, reports: &[Report]) -> String {
    let ((nodes, services), latency) = (args.size(), args.cloud().latency);
    let corner = format!("{nodes} Nodes, {services} Services, {latency:?} a call");
    let mut rows = vec![
        [corner].into_iter().chain(reports.iter().map(|report| report.title.clone())).collect(),
    ];
    for (label, ..) in reports.iter().flat_map(|report| &report.figures) {
        let row: Vec<_> = [label.clone()]
            .into_iter()
            .chain(reports.iter().map(|report| report.cell(label)))
            .collect();
        if !rows.contains(&row) {
            rows.push(row);
        }
    }
    let mut lines = vec![table(&rows)];
    for report in reports {
        let steps: Vec<_> = report.calls.iter().filter(|(_, calls)| !calls.is_empty()).collect();
        lines.extend(steps.first().map(|_| format!("\nCloud calls of {}", report.title)));
        for (step, calls) in steps {
            let calls: Vec<_> =
                calls.iter().map(|(operation, count)| format!("{operation} {count}")).collect();
            lines.push(format!("  {step}: {}", calls.join(", ")));
        }
    }
    lines.join("\n")
}

pub fn json(args: &Args, reports: &[Report]) -> String {
    let describe = |report: &Report| {
        let figures: BTreeMap<_, _> =
            report.figures.iter().map(|(label, value, _)| (label, value)).collect();
        let calls: BTreeMap<_, _> = report.calls.iter().cloned().collect();
        let failure = report.failure.as_ref().map(|error| format!("{error:#}"));
        json!({"controller": report.title, "figures": figures, "calls": calls, "failure": failure})
    };
    let ((nodes, services), runs) = (args.size(), reports.iter().map(describe).collect::<Vec<_>>());
    format!(
        "{:#}",
        json!({"provider": args.provider.name(), "nodes": nodes, "services": services, "runs": runs})
    )
}
