//! The value of every flag, once the command line has been read.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::flag::{Flag, Value, Visibility};
use crate::{Error, Result};

/// By the name of a flag, the text of each of its uses.
pub(crate) type Given = BTreeMap<String, Vec<String>>;

#[derive(Clone, Debug)]
pub(super) struct Setting {
    flag: Flag,
    value: Value,
    given: Vec<String>,
}

impl Setting {
    pub fn new(flag: Flag, given: Vec<String>) -> Result<Self> {
        let read = |text: &str| {
            flag.read(text).map_err(|why| Error::invalid(format!("--{}: {why}", flag.name)))
        };
        let mut value = read(given.first().map_or(flag.default, String::as_str))?;
        for text in given.iter().skip(1) {
            match (&mut value, read(text)?) {
                (Value::List(entries), Value::List(more)) => entries.extend(more),
                (value, last) => *value = last,
            }
        }
        Ok(Self { flag, value, given })
    }

    fn is_given(&self) -> bool {
        !self.given.is_empty()
    }
}

/// The parsed command line.
///
/// # Panics
///
/// Asking for a flag that was never defined, or as the wrong type, is a bug and panics.
#[derive(Clone, Debug)]
pub struct Flags(pub(super) BTreeMap<&'static str, Setting>);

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
        self.0.get(name).is_some_and(Setting::is_given)
    }

    /// The [inherited](Flag::inherited) flags that were given.
    pub(crate) fn to_inherit(&self) -> Given {
        let settings = self.0.values().filter(|it| it.flag.is_inherited && it.is_given());
        settings.map(|it| (it.flag.name.to_owned(), it.given.clone())).collect()
    }

    /// Takes over those of another process's flags that were not given here, and returns them as
    /// arguments. A flag that only a later release has is left out.
    pub(crate) fn inherit(&mut self, mut theirs: Given) -> Result<Vec<String>> {
        let mut arguments = Vec::new();
        for setting in self.0.values_mut().filter(|it| it.flag.is_inherited && !it.is_given()) {
            let given = theirs.remove(setting.flag.name).unwrap_or_default();
            arguments.extend(given.iter().map(|text| format!("--{}={text}", setting.flag.name)));
            *setting = Setting::new(setting.flag, given)?;
        }
        Ok(arguments)
    }

    /// The flags that were given but have no effect.
    pub(crate) fn ignored(&self) -> impl Iterator<Item = &'static str> {
        let ignored = |setting: &&Setting| {
            setting.is_given() && setting.flag.visibility == Visibility::Ignored
        };
        self.0.values().filter(ignored).map(|setting| setting.flag.name)
    }

    /// The effective values of the given definitions, for `/configz`.
    pub(crate) fn to_json<'a>(&self, flags: impl Iterator<Item = &'a Flag>) -> serde_json::Value {
        let settings = flags
            .filter(|flag| flag.visibility != Visibility::Ignored)
            .filter_map(|flag| self.0.get(flag.name));
        let entry = |Setting { flag, value, .. }: &Setting| match value {
            Value::Duration(duration) => (flag.name.to_owned(), json!(format!("{duration:?}"))),
            value => (flag.name.to_owned(), json!(value)),
        };
        serde_json::Value::Object(settings.map(entry).collect())
    }
}
