//! The tag that names an address. Clouds hold it, so its form never changes.
//!
//! The key holds the whole mark, and the value the time of the allocation. A tag cannot be edited,
//! and in this form a new mark can be written before the old one goes.

use ccm_core::{AddressClaim, AddressMark, Keep, is_label_value};

use crate::api::{Address, Tag};

/// The longest mark brings the key to 254 of the server's 255 characters.
const PREFIX: &str = "ccm.k8s.rs/address/";
/// The mark's key has no room for the cluster's name, so a second tag has it. The cluster's ID ends
/// its key.
const CLUSTER_NAME: &str = "ccm.k8s.rs/cluster-name/";

/// Leaves out the marks of an earlier allocation. There are two if a change was cut off.
pub fn marks_on(address: &Address) -> impl Iterator<Item = AddressMark> {
    let time = address.allocation().map(|allocation| allocation.time);
    address.tags.iter().filter(move |tag| Some(&tag.value) == time.as_ref()).filter_map(|tag| {
        let mut parts = tag.key.strip_prefix(PREFIX)?.split('/');
        let mut mark = AddressMark::from_values(std::array::from_fn(|_| parts.next()))?;
        let name = address.tag(&format!("{CLUSTER_NAME}{}", mark.cluster_id));
        mark.cluster_name = name.filter(|it| is_label_value(it)).unwrap_or_default().to_owned();
        Some(mark)
    })
}

/// One mark for each name. Of two with the same name, the one that keeps the address counts.
pub fn names_of(address: &Address) -> impl Iterator<Item = AddressMark> {
    let mut marks = Vec::from_iter(marks_on(address));
    marks.sort_by_key(|mark| (mark.cluster_id.clone(), mark.key(), mark.keep == Keep::No));
    marks.dedup_by_key(|mark| (mark.cluster_id.clone(), mark.key()));
    marks.into_iter()
}

pub fn is_named(address: &Address) -> bool {
    marks_on(address).next().is_some()
}

/// Of two marks, the one that the Service asks for, or else the one that keeps the address.
pub fn mark_on(address: &Address, claim: &AddressClaim) -> Option<AddressMark> {
    marks_on(address)
        .max_by_key(|mark| (claim.is_for(mark), mark.keep != Keep::No || !claim.owns(mark)))
}

/// The tag that holds `mark` for the allocation that was made at `time`, and then the cluster's name.
pub fn tags(mark: &AddressMark, time: String) -> Vec<Tag> {
    let key = format!("{PREFIX}{}", mark.values().join("/"));
    let name =
        Tag { key: format!("{CLUSTER_NAME}{}", mark.cluster_id), value: mark.cluster_name.clone() };
    [Tag { key, value: time }, name].into_iter().filter(|tag| !tag.value.is_empty()).collect()
}

pub fn tags_on(address: &Address) -> Vec<Tag> {
    let is_ours = |tag: &&Tag| tag.key.starts_with(PREFIX) || tag.key.starts_with(CLUSTER_NAME);
    address.tags.iter().filter(is_ours).cloned().collect()
}
