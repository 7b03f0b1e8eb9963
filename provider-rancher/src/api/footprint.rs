//! Bounds the memory that a listing holds over all of its pages.

use std::hash::{Hash, Hasher};

use ccm_core::{Error, Result};

/// A host or an external service takes about 1 KiB.
const MAX_LISTING_MIB: usize = 16;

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
