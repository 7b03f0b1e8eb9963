//! One flag's definition, and how its text is read.

use std::time::Duration;

use serde::Serialize;

use crate::config::{parse_bool, parse_duration};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Text,
    Boolean,
    Integer,
    Number,
    Duration,
    List,
}

impl Kind {
    pub(crate) fn placeholder(self) -> &'static str {
        match self {
            Self::Text => "TEXT",
            Self::Boolean => "BOOL",
            Self::Integer | Self::Number => "N",
            Self::Duration => "DURATION",
            Self::List => "LIST",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Visibility {
    /// Shown by `--help`.
    Everyday,
    /// Shown by `--help-all`.
    Advanced,
    /// Parsed so that a Go controller's command line works, then logged as having no effect.
    Ignored,
}

/// The definition of one flag. Names have no leading dashes; defaults are written as a user would.
#[derive(Clone, Copy, Debug)]
pub struct Flag {
    pub(crate) name: &'static str,
    pub(crate) kind: Kind,
    pub(crate) default: &'static str,
    pub(crate) help: &'static str,
    pub(crate) visibility: Visibility,
    pub(crate) short: Option<char>,
    pub(crate) is_inherited: bool,
}

impl Flag {
    const fn new(
        kind: Kind,
        name: &'static str,
        default: &'static str,
        help: &'static str,
    ) -> Self {
        let visibility = Visibility::Everyday;
        Self { name, kind, default, help, visibility, short: None, is_inherited: false }
    }

    /// Any text. The last use wins.
    pub const fn text(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self::new(Kind::Text, name, default, help)
    }

    /// `--name` or `--name=false`. As in Go, it never takes the next word.
    pub const fn boolean(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self::new(Kind::Boolean, name, default, help)
    }

    /// A whole number.
    pub const fn integer(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self::new(Kind::Integer, name, default, help)
    }

    /// A number that may have a fraction.
    pub(crate) const fn number(
        name: &'static str,
        default: &'static str,
        help: &'static str,
    ) -> Self {
        Self::new(Kind::Number, name, default, help)
    }

    /// A Go duration, such as `1m30s`.
    pub const fn duration(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self::new(Kind::Duration, name, default, help)
    }

    /// A comma list. The first use replaces the default and later ones append.
    pub const fn list(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self::new(Kind::List, name, default, help)
    }

    /// Leaves the flag out of the short `--help`.
    #[must_use]
    pub const fn advanced(self) -> Self {
        Self { visibility: Visibility::Advanced, ..self }
    }

    /// Has the leader note the flag on its Lease, where `status`, `check` and `plan` find it. It
    /// suits a flag that bears on a plan, and is neither a secret nor a path.
    #[must_use]
    pub const fn inherited(self) -> Self {
        Self { is_inherited: true, ..self }
    }

    /// Marks a flag that is accepted only so that old command lines work. Using it is logged.
    #[must_use]
    pub(crate) const fn ignored(self) -> Self {
        Self { visibility: Visibility::Ignored, ..self }
    }

    pub(crate) const fn short(self, letter: char) -> Self {
        Self { short: Some(letter), ..self }
    }

    pub(super) fn read(&self, text: &str) -> Result<Value, String> {
        Ok(match self.kind {
            Kind::Text => Value::Text(text.to_owned()),
            Kind::Boolean => Value::Boolean(parse_bool(text).map_err(|error| error.to_string())?),
            Kind::Integer => Value::Integer(parse_integer(text).ok_or("write a whole number")?),
            Kind::Number => Value::Number(
                text.parse().ok().filter(|n: &f64| n.is_finite()).ok_or("write a number")?,
            ),
            Kind::Duration => {
                Value::Duration(parse_duration(text).map_err(|error| error.to_string())?)
            }
            Kind::List => Value::List(split_list(text).ok_or("a quote is not closed")?),
        })
    }
}

/// Go reads integer flags with their base prefix, where a leading zero means octal.
fn parse_integer(text: &str) -> Option<i64> {
    let text = text.to_ascii_lowercase().replace('_', "");
    let prefixed =
        [("0x", 16), ("0b", 2), ("0o", 8), ("0", 8)].into_iter().find_map(|(prefix, base)| {
            Some((text.strip_prefix(prefix).filter(|digits| !digits.is_empty())?, base))
        });
    let (digits, base) = prefixed.unwrap_or((&text, 10));
    i64::from_str_radix(digits, base).ok()
}

/// One line of CSV: an entry in double quotes may hold commas.
fn split_list(text: &str) -> Option<Vec<String>> {
    if text.is_empty() {
        return Some(Vec::new());
    }
    let (mut entries, mut entry, mut quoted) = (Vec::new(), String::new(), false);
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '"' if quoted && characters.next_if_eq(&'"').is_some() => entry.push('"'),
            '"' => quoted = !quoted,
            ',' if !quoted => entries.push(std::mem::take(&mut entry)),
            other => entry.push(other),
        }
    }
    entries.push(entry);
    (!quoted).then_some(entries)
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub(super) enum Value {
    Text(String),
    Boolean(bool),
    Integer(i64),
    Number(f64),
    Duration(Duration),
    List(Vec<String>),
}
