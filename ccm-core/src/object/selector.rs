//! A selector of objects by their labels, as `kubectl` reads one.

use std::str::FromStr;

use crate::text::Clipped;
use crate::{Error, Meta, Result};

/// A label selector such as `role=edge,zone in (a,b),!spare`. The empty one selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(Vec<Term>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Term {
    key: String,
    /// With none, any value will do.
    values: Vec<String>,
    is_negated: bool,
}

impl Selector {
    #[cfg(test)]
    pub(crate) const EVERYTHING: Self = Self(Vec::new());

    /// Whether the object's labels meet every term.
    pub fn matches(&self, object: &Meta) -> bool {
        self.0.iter().all(|Term { key, values, is_negated }| {
            let is_listed = |label: &str| values.is_empty() || values.iter().any(|it| it == label);
            object.label(key).is_some_and(is_listed) != *is_negated
        })
    }
}

impl FromStr for Selector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut is_in_set = false;
        let is_separator = |c: char| {
            is_in_set = (is_in_set || c == '(') && c != ')';
            c == ',' && !is_in_set
        };
        let entries = text.split(is_separator).map(str::trim).filter(|entry| !entry.is_empty());
        let refusal = |entry| {
            let forms = "key=value, key!=value, key in (a,b), key notin (a,b), key and !key";
            Error::invalid(format!("\"{}\" is none of {forms}", Clipped(entry, 80)))
        };
        entries
            .map(|entry| parse_term(entry).ok_or_else(|| refusal(entry)))
            .collect::<Result<_>>()
            .map(Self)
    }
}

fn parse_term(entry: &str) -> Option<Term> {
    let set = entry.strip_suffix(')').and_then(|it| it.split_once('('));
    let (key, values, is_negated) = match (set, entry.split_once("!="), entry.split_once('=')) {
        (Some((head, values)), ..) => match head.split_whitespace().collect::<Vec<_>>()[..] {
            [key, operator @ ("in" | "notin")] => {
                (key, values.split(',').collect(), operator == "notin")
            }
            _ => return None,
        },
        (_, Some((key, value)), _) => (key, vec![value], true),
        (.., Some((key, value))) => (key, vec![value.strip_prefix('=').unwrap_or(value)], false),
        _ => (entry.strip_prefix('!').unwrap_or(entry), Vec::new(), entry.starts_with('!')),
    };
    let (key, values) =
        (key.trim().to_owned(), Vec::from_iter(values.iter().map(|it| it.trim().to_owned())));
    let is_label_text =
        |text: &String| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    (!key.is_empty() && is_label_text(&key) && values.iter().all(is_label_text)).then_some(Term {
        key,
        values,
        is_negated,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::node;

    #[test]
    fn a_selector_reads_as_kubectls_does() {
        let edge = node(json!({"metadata": {"labels": {"role": "edge", "ssd": ""}}}));
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&edge.metadata);
        for text in [
            "",
            "role=edge",
            " role == edge , ssd",
            "role!=db",
            "zone!=a",
            "!zone",
            "ssd=",
            "role in (db, edge),ssd",
            "zone notin (a)",
        ] {
            assert!(matches(text), "{text}");
        }
        for text in [
            "role=db",
            "role=edge,zone",
            "!ssd",
            "role!=edge",
            "role notin (a,edge)",
            "zone in (a)",
        ] {
            assert!(!matches(text), "{text}");
        }
        for text in ["role in (a,b", "role of (a)", "=a", "role=\"edge\"", "!", "role: edge"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
