//! Bounds on what a response may grow to once it is read. Its size in bytes is no such bound: the
//! two bytes `{}` become a whole struct.

use std::hash::{Hash, Hasher};

use ccm_core::{Answer, Error, Result};
use serde::de::DeserializeOwned;

/// A balancer has one object for each node and port, and Cattle's text for this many is over the
/// size limit of a response.
const MAX_OBJECTS: usize = 200_000;
const MAX_VALUES: usize = 2_000_000;
/// A host or an external service takes about 1 KiB.
const MAX_LISTING_MIB: usize = 16;

/// The response as JSON, unless it has too many parts.
pub fn json<T: DeserializeOwned>(response: &Answer) -> Result<T> {
    let over = |limit: usize, unit: &str| {
        Err(Error::transient(format!("the response is over the limit of {limit} {unit}")))
    };
    match count(&response.body) {
        (objects, _) if objects > MAX_OBJECTS => over(MAX_OBJECTS, "objects and lists"),
        (_, values) if values > MAX_VALUES => over(MAX_VALUES, "values"),
        _ => response.json(),
    }
}

/// The objects and lists in JSON text, and its separators.
fn count(text: &[u8]) -> (usize, usize) {
    let (mut objects, mut commas, mut is_quoted, mut is_escaped) = (0, 0, false, false);
    for &byte in text {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => is_quoted = !is_quoted,
            b'{' | b'[' if !is_quoted => objects += 1,
            b',' if !is_quoted => commas += 1,
            _ => {}
        }
    }
    (objects, commas)
}

/// An estimate of the memory that a listing holds. `Hash` is the one derivable way to visit every
/// field of an item.
#[derive(Default)]
pub struct Footprint(usize);

impl Footprint {
    pub fn add(&mut self, item: &impl Hash) -> Result<()> {
        item.hash(self);
        if self.0 > MAX_LISTING_MIB << 20 {
            let message = format!("the listing is over the limit of {MAX_LISTING_MIB} MiB");
            return Err(Error::transient(message));
        }
        Ok(())
    }
}

impl Hasher for Footprint {
    fn write(&mut self, field: &[u8]) {
        // Even an empty field takes room.
        self.0 += field.len() + 16;
    }

    fn finish(&self) -> u64 {
        self.0 as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn punctuation_in_text_does_not_count() {
        assert_eq!(count(br#"{"a":[{},"{[,\",{","\\"],"b":[]}"#), (4, 3));
    }
}
