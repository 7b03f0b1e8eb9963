//! The reference pages, in Markdown, from the same tables that the program runs on.

use std::fmt::Write;

use crate::config::Annotation;
use crate::controllers::service::lint::common_annotations;
use crate::flags::Visibility;
use crate::metrics::{Kind, names};
use crate::{Flag, Metric, Profile};

/// What every binary shares.
pub(super) fn common() -> String {
    let mut page = String::from("## Flags\n");
    let sections = crate::flags::sections(&Profile::default(), &[]).unwrap_or_default();
    for section in &sections {
        page += &flag_table(&format!("### {}", section.title), &section.flags);
    }
    let ignored = sections
        .iter()
        .flat_map(|section| &section.flags)
        .filter(|flag| flag.visibility == Visibility::Ignored);
    let ignored: Vec<String> = ignored.map(|flag| format!("`--{}`", flag.name)).collect();
    let _ = writeln!(page, "\n### Accepted, with no effect\n\n{}.", ignored.join(", "));
    page + &annotation_table(&common_annotations()) + &metric_table(names::ALL)
}

/// What one provider adds.
pub(super) fn provider(profile: &Profile) -> String {
    let defaults =
        profile.defaults.iter().map(|(flag, value)| [format!("`--{flag}`"), code(value)]);
    let page = [
        flag_table("## Flags", &profile.flags),
        table("## Changed defaults", ["Flag", "Default"], defaults),
        annotation_table(&profile.annotations),
        metric_table(&profile.metrics),
    ];
    page.concat().trim_start().to_owned()
}

fn flag_table(heading: &str, flags: &[Flag]) -> String {
    let row = |flag: &Flag| {
        [
            format!("`--{}`", flag.name),
            flag.kind.placeholder().to_lowercase(),
            code(flag.default),
            flag.help.replace('*', "\\*"),
        ]
    };
    table(
        heading,
        ["Flag", "Type", "Default", "Meaning"],
        flags.iter().filter(|flag| flag.visibility != Visibility::Ignored).map(row),
    )
}

fn annotation_table(annotations: &[Annotation]) -> String {
    let row = |annotation: &Annotation| {
        let names: Vec<String> = annotation.names().map(code).collect();
        [
            names.join(" or "),
            annotation.values.into(),
            annotation.default.into(),
            annotation.help.into(),
        ]
    };
    table(
        "## Annotations",
        ["Annotation", "Values", "Default", "Meaning"],
        annotations.iter().map(row),
    )
}

fn metric_table(metrics: &[Metric]) -> String {
    let row = |metric: &Metric| {
        let kind = match metric.kind {
            Kind::Counter => "counter",
            Kind::Gauge => "gauge",
            Kind::Histogram(_) => "histogram",
        };
        let labels: Vec<String> = metric.labels.iter().map(|label| code(label)).collect();
        [code(metric.name), kind.into(), labels.join(", "), metric.help.into()]
    };
    table("## Metrics", ["Metric", "Type", "Labels", "Meaning"], metrics.iter().map(row))
}

/// Nothing at all when there are no rows.
fn table<const N: usize>(
    heading: &str,
    columns: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows: String = rows
        .map(|cells| format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | ")))
        .collect();
    if rows.is_empty() {
        return rows;
    }
    format!("\n{heading}\n\n| {} |\n|{}\n{rows}", columns.join(" | "), " --- |".repeat(N))
}

fn code(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("`{text}`") }
}
