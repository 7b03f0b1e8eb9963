//! The marks that say which Service and cluster a resource was made for. Clouds hold them, so their
//! forms never change.
//!
//! Tags can outlive an address's release, and the next holder then sees them. So the cluster's tag
//! holds the time of the allocation, and tags with another time count for nothing.

use super::base_name::BaseName;
use crate::api::{Address, Rule, Tag};

/// Holds the base name of the Service that the address was acquired for. The server refuses a second
/// tag with the same key, so two Services cannot both claim one address.
pub const OWNER_TAG: &str = "ccm.k8s.rs/load-balancer";
/// `<cluster ID>@<time of the allocation>`. The first release wrote only the owner's tag.
const CLUSTER_TAG: &str = "ccm.k8s.rs/cluster-id";
/// Says that the owner left the address to the Services that share it.
const SHARED_TAG: &str = "ccm.k8s.rs/shared";

/// Ends the owner's tag on an address that is probably, but not provably, the Service's.
const UNPROVEN: &str = "-unproven";

const SERVICE: &str = "Kubernetes Service ";
const IN_CLUSTER: &str = " in cluster ";
const NAMED: &str = " named ";
/// Ends the description of a rule on an address that was not acquired for it.
const BORROWED: &str = " (its address is not released with it)";
/// How much of an operator's own description is kept, in a column of 4,096 characters.
const KEPT_CHARACTERS: usize = 3500;

/// What an address's tags say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner<'a> {
    pub base: &'a str,
    pub is_proven: bool,
    /// Without it, the tag may be an earlier holder's.
    pub cluster: Option<&'a str>,
    pub is_shared: bool,
}

impl<'a> Owner<'a> {
    /// `None` if there are no tags, or only those of an earlier allocation.
    pub fn of(address: &'a Address) -> Option<Self> {
        let (value, allocation) = (address.tag(OWNER_TAG)?, address.allocation()?);
        let cluster = match address.tag(CLUSTER_TAG) {
            Some(mark) => Some(mark.strip_suffix(&allocation.time)?.strip_suffix('@')?),
            None => None,
        };
        let base = value.strip_suffix(UNPROVEN).unwrap_or(value);
        let is_shared = address.tag(SHARED_TAG).is_some();
        Some(Self { base, is_proven: base == value, cluster, is_shared })
    }

    /// The Service as the owner beyond doubt.
    pub fn new(base: &'a BaseName, cluster: &'a str) -> Self {
        Self { base: base.as_str(), is_proven: true, cluster: Some(cluster), is_shared: false }
    }

    /// The tags that say this of the address's present allocation.
    pub fn tags(&self, address: &Address) -> Vec<Tag> {
        let tag = |key: &str, value| Tag { key: key.to_owned(), value };
        let owner = format!("{}{}", self.base, if self.is_proven { "" } else { UNPROVEN });
        let mark = self.cluster.zip(address.allocation());
        let mark =
            mark.map(|(id, allocation)| tag(CLUSTER_TAG, format!("{id}@{}", allocation.time)));
        let shared = self.is_shared.then(|| tag(SHARED_TAG, "true".to_owned()));
        [tag(OWNER_TAG, owner)].into_iter().chain(mark).chain(shared).collect()
    }
}

/// Whether the tags show beyond doubt that the address was acquired for another Service.
pub fn is_anothers(address: &Address, base: &BaseName) -> bool {
    Owner::of(address).is_some_and(|owner| owner.cluster.is_some() && owner.base != base.as_str())
}

/// The address's tags that a controller wrote, whenever and for whomever.
pub fn tags_on(address: &Address) -> Vec<Tag> {
    let is_ours = |tag: &&Tag| [OWNER_TAG, CLUSTER_TAG, SHARED_TAG].contains(&tag.key.as_str());
    address.tags.iter().filter(is_ours).cloned().collect()
}

/// A rule's description, which is the one mark that every role can write. Whatever a person wrote
/// in the `present` one stays in front. The cluster is given by its ID and its name.
pub fn description(
    present: &str,
    service_key: &str,
    (cluster, name): (&str, &str),
    is_borrowed: bool,
) -> String {
    let theirs = present.split(SERVICE).next().unwrap_or_default().trim_end_matches([';', ' ']);
    let separator = if theirs.is_empty() { "" } else { "; " };
    let named = if name.is_empty() { "" } else { NAMED };
    let suffix = if is_borrowed { BORROWED } else { "" };
    format!(
        "{theirs:.KEPT_CHARACTERS$}{separator}{SERVICE}{service_key}{IN_CLUSTER}{cluster}{named}{name}{suffix}"
    )
}

pub fn cluster_of(description: &str) -> Option<&str> {
    let (_, mark) = description.split_once(SERVICE)?;
    mark.split_once(IN_CLUSTER)?.1.split(' ').next()
}

pub fn cluster_name_of(description: &str) -> Option<&str> {
    let (_, mark) = description.split_once(SERVICE)?;
    mark.split_once(NAMED)?.1.split(' ').next()
}

/// The `namespace/name` of the Service that a rule was made for.
pub fn service_of(description: &str) -> Option<&str> {
    description.split_once(SERVICE)?.1.split(' ').next()
}

pub fn is_on_borrowed_address(rule: &Rule) -> bool {
    rule.description.ends_with(BORROWED)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::tests::{BASE, service};

    #[test]
    fn tags_hold_for_one_allocation_in_any_time_zone() {
        let base = BaseName::of(&service(json!({})));
        let allocated = |time: &str| Address { allocated: Some(time.into()), ..Address::default() };
        let owner = Owner::new(&base, "c1");
        let tags = owner.tags(&allocated("2030-01-01T12:00:00+0000"));
        let written: Vec<_> = tags.iter().map(|tag| format!("{}={}", tag.key, tag.value)).collect();
        assert_eq!(
            written,
            [
                &format!("ccm.k8s.rs/load-balancer={BASE}"),
                "ccm.k8s.rs/cluster-id=c1@2030-01-01T12:00:00Z"
            ]
        );
        for (time, holds) in
            [("2030-01-01T13:00:00+0100", true), ("2030-01-01T12:00:01+0000", false)]
        {
            let address = Address { tags: tags.clone(), ..allocated(time) };
            assert_eq!(Owner::of(&address), holds.then_some(owner), "{time}");
        }
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn a_description_reads_back_and_is_written_once(present in r"(Kubernetes Service | in cluster |; |\PC){0,8}", is_borrowed: bool) {
            let rule = Rule { description: description(&present, "a/b", ("c1", "blue"), is_borrowed), ..Rule::default() };
            prop_assert_eq!((cluster_of(&rule.description), is_on_borrowed_address(&rule)), (Some("c1"), is_borrowed));
            prop_assert_eq!(cluster_name_of(&rule.description), Some("blue"));
            prop_assert_eq!(description(&rule.description, "a/b", ("c1", "blue"), is_borrowed), rule.description);
        }
    }
}
