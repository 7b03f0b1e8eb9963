//! The tag that names an address. Clouds hold it, so its form never changes.
//!
//! The key holds the whole mark, and the value the time of the allocation. A tag cannot be edited,
//! and in this form a new mark can be written before the old one goes.

use ccm_core::{AddressClaim, AddressMark, Keep};

use crate::api::{Address, Tag};

/// The longest mark brings the key to 254 of the server's 255 characters.
const PREFIX: &str = "ccm.k8s.rs/address/";

/// Leaves out the marks of an earlier allocation. There are two if a change was cut off.
pub fn marks_on(address: &Address) -> impl Iterator<Item = AddressMark> {
    let time = address.allocation().map(|allocation| allocation.time);
    address.tags.iter().filter(move |tag| Some(&tag.value) == time.as_ref()).filter_map(|tag| {
        let mut parts = tag.key.strip_prefix(PREFIX)?.split('/');
        AddressMark::from_values(std::array::from_fn(|_| parts.next()))
    })
}

/// Of two marks, the one that the Service asks for, or else the one that keeps the address.
pub fn mark_on(address: &Address, claim: &AddressClaim) -> Option<AddressMark> {
    marks_on(address)
        .max_by_key(|mark| (claim.is_for(mark), mark.keep != Keep::No || !claim.owns(mark)))
}

/// The key of the tag that holds `mark`.
pub fn key(mark: &AddressMark) -> String {
    format!("{PREFIX}{}", mark.values().join("/"))
}

pub fn tags_on(address: &Address) -> impl Iterator<Item = &Tag> {
    address.tags.iter().filter(|tag| tag.key.starts_with(PREFIX))
}
