//! Tells whether a value has changed, without keeping a copy. A hash is never stored.

use std::hash::{DefaultHasher, Hash, Hasher};

pub(crate) fn hash(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
