//! Command-line flags: one table drives the parser, `--help`, `/configz` and the reference page.

pub(crate) mod common;
pub(crate) mod parser;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use self::parser::Section;
use crate::config::{parse_bool, parse_duration};
use crate::{Error, Profile, Result};

/// Every flag of a binary: the provider's, those added to its builder, and the framework's with the
/// provider's defaults.
pub(crate) fn sections(profile: &Profile, added: &[Section]) -> Result<Vec<Section>> {
    let mut sections =
        vec![Section::new("Cloud", common::CLOUD), Section::new(profile.title, &profile.flags)];
    sections.extend_from_slice(added);
    sections.extend([
        Section::new("Kubernetes", common::KUBERNETES),
        Section::new("Controllers", common::CONTROLLERS),
        Section::new("Leader election", common::ELECTION),
        Section::new("Health and metrics", crate::serving::FLAGS),
        Section::new("Output", common::OUTPUT),
        Section::new("Accepted for compatibility", common::IGNORED),
    ]);
    let mut names = std::collections::HashSet::new();
    for flag in sections.iter_mut().flat_map(|section| &mut section.flags) {
        if !names.insert(flag.name) {
            return Err(Error::invalid(format!("--{} is defined twice", flag.name)));
        }
        if let Some((_, default)) = profile.defaults.iter().find(|(name, _)| *name == flag.name) {
            flag.default = default;
        }
    }
    match profile.defaults.iter().find(|(name, _)| !names.contains(name)) {
        Some((name, _)) => Err(Error::invalid(format!(
            "the provider gives a default to --{name}, which is no flag"
        ))),
        None => Ok(sections),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Text,
    Boolean,
    Integer,
    Number,
    Duration,
    List,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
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
    pub(crate) standing: Standing,
    pub(crate) short: Option<char>,
}

impl Flag {
    const fn new(
        kind: Kind,
        name: &'static str,
        default: &'static str,
        help: &'static str,
    ) -> Self {
        Self { name, kind, default, help, standing: Standing::Everyday, short: None }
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
        Self { standing: Standing::Advanced, ..self }
    }

    /// Marks a flag that is accepted only so that old command lines work. Using it is logged.
    #[must_use]
    pub(crate) const fn ignored(self) -> Self {
        Self { standing: Standing::Ignored, ..self }
    }

    pub(crate) const fn short(self, letter: char) -> Self {
        Self { short: Some(letter), ..self }
    }

    fn read(&self, text: &str) -> Result<Value, String> {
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

#[derive(Clone, Debug, PartialEq)]
enum Value {
    Text(String),
    Boolean(bool),
    Integer(i64),
    Number(f64),
    Duration(Duration),
    List(Vec<String>),
}

#[derive(Clone, Debug)]
struct Setting {
    flag: Flag,
    value: Value,
    given: bool,
}

/// The parsed command line.
///
/// # Panics
///
/// Asking for a flag that was never defined, or as the wrong type, is a bug and panics.
#[derive(Clone, Debug)]
pub struct Flags(BTreeMap<&'static str, Setting>);

macro_rules! accessor {
    ($(#[$doc:meta])* $visibility:vis $method:ident, $variant:ident($value:ident) => $result:expr, $type:ty) => {
        $(#[$doc])*
        $visibility fn $method(&self, name: &str) -> $type {
            match self.0.get(name).map(|setting| &setting.value) {
                Some(Value::$variant($value)) => $result,
                _ => panic!("--{name} is not defined with Flag::{}", stringify!($method)),
            }
        }
    };
}

impl Flags {
    accessor!(/** The value of a [`Flag::text`]. */ pub text, Text(value) => value, &str);
    accessor!(/** The value of a [`Flag::boolean`]. */ pub boolean, Boolean(value) => *value, bool);
    accessor!(/** The value of a [`Flag::integer`]. */ pub integer, Integer(value) => *value, i64);
    accessor!(/** The value of a [`Flag::number`]. */ pub(crate) number, Number(value) => *value, f64);
    accessor!(/** The value of a [`Flag::duration`]. */ pub duration, Duration(value) => *value, Duration);
    accessor!(/** The entries of a [`Flag::list`]. */ pub list, List(value) => value, &[String]);

    /// Whether the flag was on the command line.
    pub(crate) fn is_given(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|setting| setting.given)
    }

    /// The flags that were given but have no effect.
    pub(crate) fn ignored(&self) -> impl Iterator<Item = &'static str> {
        let ignored =
            |setting: &&Setting| setting.given && setting.flag.standing == Standing::Ignored;
        self.0.values().filter(ignored).map(|setting| setting.flag.name)
    }

    /// The effective values of the given definitions, for `/configz`.
    pub(crate) fn to_json<'a>(&self, flags: impl Iterator<Item = &'a Flag>) -> serde_json::Value {
        let settings = flags
            .filter(|flag| flag.standing != Standing::Ignored)
            .filter_map(|flag| self.0.get(flag.name));
        let entry = |setting: &Setting| {
            let value = match &setting.value {
                Value::Text(text) => text.as_str().into(),
                Value::Boolean(boolean) => (*boolean).into(),
                Value::Integer(integer) => (*integer).into(),
                Value::Number(number) => (*number).into(),
                Value::Duration(duration) => format!("{duration:?}").into(),
                Value::List(list) => list.as_slice().into(),
            };
            (setting.flag.name.to_owned(), value)
        };
        serde_json::Value::Object(settings.map(entry).collect())
    }
}
