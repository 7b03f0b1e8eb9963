//! Walks JSON one member at a time. A tree of it could take thirty times the response's size.

use std::fmt;

use ccm_core::{Error, Result, excerpt};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

pub fn unexpected(why: impl fmt::Display) -> Error {
    Error::transient(format!("unexpected response: {}", excerpt(&why.to_string())))
}

pub fn parse<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Result<T> {
    serde_json::from_str(value.get()).map_err(unexpected)
}

/// Visits each field of an object, or each element of an array under an empty name.
pub fn walk<'a>(
    value: &'a RawValue,
    visit: impl FnMut(&str, &'a RawValue) -> Result<()>,
) -> Result<()> {
    let mut walker = Walker { visit, result: Ok(()) };
    let read = value.deserialize_any(&mut walker);
    walker.result.and(read.map_err(unexpected))
}

struct Walker<F> {
    visit: F,
    result: Result<()>,
}

impl<'a, F: FnMut(&str, &'a RawValue) -> Result<()>> Visitor<'a> for &mut Walker<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut fields: A) -> Result<(), A::Error> {
        while self.result.is_ok()
            && let Some((name, value)) = fields.next_entry::<String, &RawValue>()?
        {
            self.result = (self.visit)(&name, value);
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut elements: A) -> Result<(), A::Error> {
        while self.result.is_ok()
            && let Some(value) = elements.next_element()?
        {
            self.result = (self.visit)("", value);
        }
        Ok(())
    }
}
