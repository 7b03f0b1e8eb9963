//! Reads a YAML cloud-config into a typed value.
//!
//! A config may hold secrets, so an error gives the line and the cause but never a value. Keys are
//! case-sensitive, a repeated key is an error, and an unquoted `1` or `true` reads as text where
//! text is wanted. A key left without a value is null: make its field an `Option`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{DeserializeError, DuplicateKeyPolicy, NonFiniteFloatPolicy};

use crate::Error;
use crate::panics::contain;

const MAX_ALIASES: usize = 10_000;
const CONFIG: Dialect = Dialect { depth: 32, nodes: 500_000, is_kubectl: false };
/// A custom resource's schema is deep and large.
const MANIFESTS: Dialect = Dialect { depth: 100, nodes: 2_000_000, is_kubectl: true };

#[derive(Clone, Copy)]
struct Dialect {
    depth: usize,
    /// Bounds the keys and values, with their aliases expanded.
    nodes: usize,
    /// Whether the last of a repeated key counts and `010` is 8, as in kubectl.
    is_kubectl: bool,
}

/// Parses one YAML document. One that is empty, or only comments, gives `T::default()`. Empty
/// documents beside it, as after a closing `---`, are skipped.
///
/// The message of a `Deserialize` implementation of your own is passed on as it is.
pub fn parse<T: DeserializeOwned + Default>(text: &str) -> Result<T, Error> {
    let mut documents = documents(text, CONFIG)?.into_iter();
    match (documents.next(), documents.next()) {
        (first, None) => Ok(first.unwrap_or_default()),
        _ => Err(Error::invalid("more than one document; remove the second ---")),
    }
}

/// Every document of a file of Kubernetes objects.
pub(crate) fn manifests(text: &str) -> Result<Vec<serde_json::Value>, Error> {
    documents(text, MANIFESTS)
}

fn documents<T: DeserializeOwned>(text: &str, dialect: Dialect) -> Result<Vec<T>, Error> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: dialect.depth,
            max_aliases: MAX_ALIASES,
            max_documents: dialect.nodes,
            max_events: dialect.nodes * 2,
            max_nodes: dialect.nodes,
            // One anchor shared by every entry of a long list is ordinary use.
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: dialect.nodes },
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        duplicate_keys: if dialect.is_kubectl { DuplicateKeyPolicy::LastWins } else { DuplicateKeyPolicy::Error },
        legacy_octal_numbers: dialect.is_kubectl,
        emit_comments: false,
        with_snippet: false,
    };
    contain(|| {
        serde_saphyr::from_multiple_with_options::<T>(text, options).map_err(|error| {
            Error::invalid(match error.location() {
                Some(place) => format!("line {}: {}", place.line(), cause(&error, dialect)),
                None => cause(&error, dialect),
            })
        })
    })
}

/// Collects the keys that a struct has no field for. Declare it with `#[serde(flatten)]`.
///
/// To refuse such keys instead, use `#[serde(deny_unknown_fields)]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct UnknownKeys(BTreeMap<String, IgnoredAny>);

impl UnknownKeys {
    /// The keys in order, each after `prefix`, such as `"global."`.
    pub fn with_prefix<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = String> + 'a {
        self.0.keys().map(move |key| format!("{prefix}{}", printable(key)))
    }
}

/// A mistyped line can make a value part of its key (`token:abc: `), so a key is cut at the first
/// character that no key of ours has.
fn printable(key: &str) -> String {
    let is_plain = |c: &char| c.is_alphanumeric() || "-_./".contains(*c);
    let plain: String = key.chars().take_while(is_plain).take(64).collect();
    if plain.len() < key.len() { format!("{plain}...") } else { plain }
}

fn cause(error: &DeserializeError, dialect @ Dialect { depth, nodes, .. }: Dialect) -> String {
    use DeserializeError as E;
    let too_large = || format!("more than {nodes} keys and values, counting aliases");
    match error {
        E::AliasError { error, .. } => cause(error, dialect),
        E::Message { msg, .. } => msg.clone(),
        // The scanner puts what it found after a backtick.
        E::ExternalMessage { msg, .. } => {
            let problem = msg.split('`').next().unwrap_or_default().trim_end_matches([':', ' ']);
            format!("not valid YAML ({problem}); check the indentation and the quotes")
        }
        E::DuplicateMappingKey { key, .. } => {
            format!("the key {} is given twice; keep one", printable(key.as_deref().unwrap_or("")))
        }
        E::SerdeUnknownField { field, expected, .. } => {
            format!("unknown key {}; the keys here are {}", printable(field), expected.join(", "))
        }
        E::SerdeMissingField { field, .. } => format!("the key {field} is missing"),
        E::SerdeUnknownVariant { expected, .. } => {
            format!("expected one of {}", expected.join(", "))
        }
        E::SerdeInvalidType { expected, .. }
        | E::SerdeInvalidValue { expected, .. }
        | E::SerdeInvalidLength { expected, .. } => format!("expected {expected}"),
        E::Unexpected { expected: "mapping start", .. } => {
            "expected `key: value` lines, with a plain space after each colon".to_owned()
        }
        E::Unexpected { expected: "sequence start", .. } => "expected a list".to_owned(),
        E::Unexpected { expected, .. } => format!("expected {expected}"),
        E::InvalidScalar { ty, .. } => format!("expected a value of type {ty}"),
        E::NullIntoString { .. } => "the value is missing".to_owned(),
        E::UnknownAnchor { .. } => "unknown alias; quote a value that starts with *".to_owned(),
        E::Budget { breach: BudgetBreach::Depth { .. }, .. } => {
            format!("nested more than {depth} levels deep")
        }
        E::Budget { breach: BudgetBreach::Aliases { .. }, .. } => {
            format!("more than {MAX_ALIASES} aliases")
        }
        E::Budget { .. } | E::AliasReplayLimitExceeded { .. } => too_large(),
        _ => "not valid YAML for this file".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default, Deserialize)]
    #[serde(default)]
    struct Sample {
        name: Option<String>,
        port: u16,
        list: Vec<String>,
        strict: Option<Strict>,
        #[serde(flatten)]
        unknown: UnknownKeys,
    }

    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Strict {
        id: String,
    }

    fn refusal(text: &str) -> String {
        parse::<Sample>(text).unwrap_err().to_string()
    }

    #[test]
    fn reads_a_file_however_it_was_saved() {
        for text in [
            "name: a\nstrict:\n  id: 007\n",
            "\u{feff}name: a\r\nstrict:\r\n    id: '007'\r\n",
            "---\n# note\nname :   \"a\"  # why\n\nstrict: {id: 007}",
            "---\n---\nname: a\nstrict: {id: 007}\n---\n# end\n",
            r#"{"name": "a", "strict": {"id": "007"}}"#,
        ] {
            let sample: Sample = parse(text).unwrap();
            assert_eq!(sample.name.as_deref(), Some("a"), "{text:?}");
            assert_eq!(sample.strict.unwrap().id, "007", "{text:?}");
        }
    }

    #[test]
    fn an_empty_document_is_the_default() {
        for text in ["", "\n", "# nothing\n", "---\n", "name:\n"] {
            let sample: Sample = parse(text).unwrap();
            assert_eq!((sample.name, sample.port, sample.list.len()), (None, 0, 0), "{text:?}");
        }
    }

    #[test]
    fn names_unknown_keys() {
        let sample: Sample = parse("Name: a\nother: {x: [.inf]}\ntoken:hunter2: x\n").unwrap();
        let keys: Vec<_> = sample.unknown.with_prefix("top.").collect();
        assert_eq!(keys, ["top.Name", "top.other", "top.token..."]);
    }

    #[test]
    fn errors_give_line_and_cause_but_no_value() {
        for (text, expected) in [
            ("name: a\nport: hunter2\n", "line 2: expected a value of type u16"),
            ("name: a\nname: hunter2\n", "line 2: the key name is given twice"),
            ("name: a\nlist: hunter2\n", "line 2: expected a list"),
            ("name:hunter2\n", "line 1: expected `key: value` lines"),
            ("name: *hunter2\n", "line 1: unknown alias"),
            ("name: \"hunter2\n", "not valid YAML"),
            ("strict:\n  di: hunter2\n", "line 2: unknown key di; the keys here are id"),
            ("name: a\n---\nname: hunter2\n", "more than one document"),
        ] {
            let message = refusal(text);
            assert!(message.contains(expected) && !message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn refuses_deep_nesting_and_exploding_aliases_by_name() {
        let deep = format!("x: {}{}", "[".repeat(40), "]".repeat(40));
        assert!(refusal(&deep).contains("more than 32 levels"));

        let mut exploding = "a0: &a0 [x, x]\n".to_owned();
        for level in 1..12 {
            let items = format!("*a{}, ", level - 1).repeat(9);
            exploding += &format!("a{level}: &a{level} [{items}]\n");
        }
        assert!(refusal(&exploding).contains("more than 500000 keys and values"));
    }
}
