//! Objects of which we manage only a part. A PUT replaces an object whole, so the rest must go back
//! as it was read.

use std::collections::BTreeMap;
use std::ops::Deref;

use ccm_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

/// The fields in `T`, and the text that they were read from.
#[derive(Debug, Default)]
pub struct Partial<T> {
    known: T,
    as_read: Option<Box<RawValue>>,
}

impl<T> Partial<T> {
    /// The same text as another type. A failure's cause may quote the object, whose settings may be
    /// secret, so the message leaves it out.
    pub fn reread<'a, U: Deserialize<'a>>(&'a self) -> Result<U> {
        let problem = "a setting in Cattle's response is not the object that was expected";
        let text = self.as_read.as_deref().map_or("{}", RawValue::get);
        serde_json::from_str(text).map_err(|cause| Error::transient(problem).with_source(cause))
    }

    /// The object as it was read, but for one field.
    pub fn with(&self, field: &str, value: impl Serialize) -> Result<Box<RawValue>> {
        self.with_all([(field, &*to_json(value)?)])
    }

    /// The object as it was read, but for these fields.
    pub fn with_all<'a>(
        &'a self,
        new: impl IntoIterator<Item = (&'a str, &'a RawValue)>,
    ) -> Result<Box<RawValue>> {
        let mut fields: BTreeMap<Box<str>, &RawValue> = self.reread()?;
        fields.extend(new.into_iter().map(|(field, value)| (field.into(), value)));
        to_json(fields)
    }
}

pub fn to_json(value: impl Serialize) -> Result<Box<RawValue>> {
    to_raw_value(&value).map_err(Error::from_source)
}

impl<T> Deref for Partial<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.known
    }
}

impl<T> From<T> for Partial<T> {
    fn from(known: T) -> Self {
        Self { known, as_read: None }
    }
}

impl<'de, T: DeserializeOwned + Default> Deserialize<'de> for Partial<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let Some(as_read) = Option::<Box<RawValue>>::deserialize(from)? else {
            return Ok(Self::default());
        };
        let known = serde_json::from_str(as_read.get()).map_err(serde::de::Error::custom)?;
        Ok(Self { known, as_read: Some(as_read) })
    }
}

impl<T: Serialize> Serialize for Partial<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match &self.as_read {
            Some(as_read) => as_read.serialize(to),
            None => self.known.serialize(to),
        }
    }
}
