//! A selector of Nodes by their labels, as `kubectl` reads one.

use crate::Node;
use crate::text::Clipped;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Term {
    key: String,
    value: Option<String>,
    is_negated: bool,
}

impl Term {
    pub fn admits(&self, node: &Node) -> bool {
        let label = node.metadata.label(&self.key);
        let matches =
            label.is_some_and(|label| self.value.as_ref().is_none_or(|value| value == label));
        matches != self.is_negated
    }
}

pub(super) fn parse(text: &str) -> Result<Vec<Term>, String> {
    let is_label_text =
        |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    let parse_term = |entry: &str| {
        let (key, value, is_negated) = match (entry.split_once("!="), entry.split_once('=')) {
            (Some((key, value)), _) => (key, Some(value), true),
            (None, Some((key, value))) => {
                (key, Some(value.strip_prefix('=').unwrap_or(value)), false)
            }
            (None, None) => {
                (entry.strip_prefix('!').unwrap_or(entry), None, entry.starts_with('!'))
            }
        };
        let (key, value) = (key.trim(), value.map(str::trim));
        if key.is_empty() || !is_label_text(key) || !value.is_none_or(is_label_text) {
            return Err(format!(
                "\"{}\" is none of key=value, key!=value, key and !key",
                Clipped(entry, 80)
            ));
        }
        Ok(Term { key: key.to_owned(), value: value.map(str::to_owned), is_negated })
    };
    text.split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(parse_term).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::node;

    #[test]
    fn a_selector_reads_as_kubectls_does() {
        let edge = node(json!({"metadata": {"labels": {"role": "edge", "ssd": ""}}}));
        let admits = |text| parse(text).unwrap().iter().all(|term| term.admits(&edge));
        for text in ["", "role=edge", " role == edge , ssd", "role!=db", "zone!=a", "!zone", "ssd="]
        {
            assert!(admits(text), "{text}");
        }
        for text in ["role=db", "role=edge,zone", "!ssd", "role!=edge"] {
            assert!(!admits(text), "{text}");
        }
        for text in ["role in (a,b)", "=a", "role=\"edge\"", "!", "role: edge"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
