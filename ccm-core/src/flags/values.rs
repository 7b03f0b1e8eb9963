//! The value of every flag, once the command line has been read.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::flag::{Flag, Value, Visibility};

#[derive(Clone, Debug)]
pub(super) struct Setting {
    pub flag: Flag,
    pub value: Value,
    pub given: bool,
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
        self.0.get(name).is_some_and(|setting| setting.given)
    }

    /// The flags that were given but have no effect.
    pub(crate) fn ignored(&self) -> impl Iterator<Item = &'static str> {
        let ignored =
            |setting: &&Setting| setting.given && setting.flag.visibility == Visibility::Ignored;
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
