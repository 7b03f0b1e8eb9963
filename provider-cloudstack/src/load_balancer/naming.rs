//! The tag that names an address. Clouds hold it, so its form never changes.
//!
//! The key holds the whole mark, and the value the time of the allocation. A tag cannot be edited,
//! and in this form a new mark can be written before the old one goes.

use ccm_core::{AddressClaim, AddressMark, Notice, Service};

use super::annotations;
use super::operation::{Operation, Sequence};
use super::ownership::Ownership;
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
    marks_on(address).max_by_key(|mark| (claim.is_for(mark), claim.outlives(mark)))
}

/// The writes after which `mark` is the address's only one.
pub fn retag(address: &Address, mark: &AddressMark) -> Sequence {
    let Some(allocation) = address.allocation() else { return Vec::new() };
    let key = format!("{PREFIX}{}", mark.values().join("/"));
    let wanted = Tag { key, value: allocation.time.clone() };
    let others = tags_on(address).filter(|tag| **tag != wanted).cloned();
    let (in_the_way, old): (Vec<_>, Vec<_>) = others.partition(|tag| tag.key == wanted.key);
    let untag =
        |tags: Vec<Tag>| (!tags.is_empty()).then(|| Operation::Untag(allocation.clone(), tags));
    let tag =
        (!address.tags.contains(&wanted)).then(|| Operation::Tag(allocation.clone(), vec![wanted]));
    [untag(in_the_way), tag, untag(old)].into_iter().flatten().collect()
}

pub fn tags_on(address: &Address) -> impl Iterator<Item = &Tag> {
    address.tags.iter().filter(|tag| tag.key.starts_with(PREFIX))
}

/// What decides the marks of a Service's addresses.
#[derive(Clone, Copy)]
pub struct Naming<'a> {
    pub service: &'a Service,
    pub claim: &'a AddressClaim,
    /// The address that has the Service's name, if one was looked for and found.
    pub named: Option<&'a Address>,
    pub may_tag: bool,
}

impl Naming<'_> {
    /// The mark that the address should have, and why the Service cannot have its wish.
    pub fn mark_for(
        &self,
        address: &Address,
        ownership: Ownership,
    ) -> (Option<AddressMark>, Option<Notice>) {
        let present = mark_on(address, self.claim);
        let is_borrowed = !(ownership.may_release() || ownership == Ownership::Advertised);
        let is_taken = self.named.is_some_and(|named| named.id != address.id);
        let (mark, notice) = self.claim.mark(present.as_ref(), is_borrowed, is_taken);
        (
            mark.clone(),
            notice.or_else(|| (mark != present && !self.may_tag).then(|| self.untaggable(address))),
        )
    }

    fn untaggable(&self, Address { ip, .. }: &Address) -> Notice {
        let place = match annotations::requested(self.service) == *ip {
            true => String::new(),
            false => format!("; to use it again, set spec.loadBalancerIP to {ip}"),
        };
        let text = format!(
            "the key may not call createTags, so address {ip} can be kept, but not found or shared by name{place}"
        );
        Notice::warning("AddressNameIgnored", text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_mark_is_written_before_the_old_one_goes_and_the_longest_fits_a_key() {
        let (id, name) = ("c".repeat(36), "n".repeat(63));
        let mark =
            |keep| AddressMark::from_values([&*id, &name, &name, &name, keep].map(Some)).unwrap();
        let mut address =
            Address { allocated: Some("2030-01-01T12:00:00+0000".into()), ..Address::default() };
        for wanted in [mark("asked"), mark("always")] {
            for operation in retag(&address.clone(), &wanted) {
                match operation {
                    Operation::Tag(_, tags) => address.tags.extend(tags),
                    Operation::Untag(_, tags) => address.tags.retain(|tag| !tags.contains(tag)),
                    other => panic!("{other:?}"),
                }
                assert!(marks_on(&address).any(|it| it == wanted));
            }
            assert_eq!(Vec::from_iter(marks_on(&address)), [wanted]);
            assert!(address.tags[0].key.len() <= 255);
        }
        address.allocated = Some("2030-01-01T12:00:01+0000".into());
        assert_eq!(marks_on(&address).count(), 0);
    }
}
